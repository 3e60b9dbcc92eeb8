"""`transformers` and PEFT objects, adapter directories and quantized models."""

import copy
from types import SimpleNamespace

import pytest
import synthetic
import tiny
import torch
from model import reference
from model.reference import EXAMPLES, compute_error, compute_signal_errors
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM

import halluscope as hs

KINDS = ["resid_post", "lookback", "likelihood"]
TARGETS = {"llama": ["q_proj", "v_proj", "down_proj"], "gpt2": ["c_attn"], "bloom": ["query_key_value"]}


def add_lora(directory, kind="llama", seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = LoraConfig(
            r=2, target_modules=TARGETS[kind], init_lora_weights=False, fan_in_fan_out=kind == "gpt2"
        )
        return get_peft_model(reference.load_model(directory), config).eval()


def describe(hf_model):
    modules = [
        (type(m), m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in hf_model.modules()
    ]
    weights = [
        (name, w.data_ptr(), w.requires_grad, w.grad, float(w.detach().sum()))
        for name, w in hf_model.named_parameters()
    ]
    return (
        modules,
        weights,
        list(hf_model.state_dict()),
        hf_model.config._attn_implementation,
        hf_model.config.to_dict(),
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_the_users_model_and_tokenizer_stay_unchanged(save_tiny_model, kind):
    hf_model, tokenizer = AutoModelForCausalLM.from_pretrained(save_tiny_model(kind)), tiny.tokenizer()
    ids = torch.tensor([[10, 11, 12]])
    logits = hf_model(ids).logits
    before = describe(hf_model.train()), tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token
    model = hs.HookedModel(hf_model, tokenizer=tokenizer)
    assert (
        max(compute_signal_errors(model, reference.load_model(save_tiny_model(kind)), KINDS).values()) < 1e-4
    )
    detector = hs.Detector(model, ["centroid", hs.SteeringProbe([1], [5.0], max_steps=2)]).fit(
        synthetic.examples(25)
    )
    detector.generate("Who?", max_new_tokens=2), model.lens(ids)
    assert (describe(hf_model), tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token) == before
    assert torch.equal(hf_model.eval()(ids).logits, logits)


def test_no_weight_matrix_is_duplicated(save_tiny_model):
    hf_model = reference.load_model(save_tiny_model("llama"))
    model, addresses = hs.HookedModel(hf_model), {weight.data_ptr() for weight in hf_model.parameters()}
    for wrapped in (model.backend.fused.model, model.lens):
        assert {weight.data_ptr() for weight in wrapped.parameters() if weight.ndim > 1} <= addresses


def test_a_model_without_a_name_needs_a_tokenizer(save_tiny_model):
    config = copy.deepcopy(reference.load_model(save_tiny_model("llama")).config)
    config.name_or_path = ""
    with pytest.raises(hs.HalluscopeError, match="tokenizer="):
        hs.HookedModel(AutoModelForCausalLM.from_config(config))


@pytest.mark.parametrize("kind", TARGETS)
def test_an_adapters_effect_is_in_the_features_and_in_the_lens(save_tiny_model, load_pair, kind):
    peft_model = add_lora(save_tiny_model(kind), kind)
    before, model = describe(peft_model), hs.HookedModel(peft_model)
    merged = add_lora(save_tiny_model(kind), kind).merge_and_unload()
    assert max(compute_signal_errors(model, merged, KINDS).values()) < 1e-4
    assert min(compute_signal_errors(model, load_pair(kind)[1], KINDS).values()) > 1e-3
    with model.edit([("blocks.1.attn.hook_pattern", lambda _: None)]):  # only the lens has this hook
        view = model.inspect(EXAMPLES[0])
    assert (
        compute_error(view.resid_post, reference.compute_activations(merged, view.tokens.ids)["resid_post"])
        < 1e-4
    )
    assert describe(peft_model) == before


def test_later_changes_to_the_adapter_are_followed(save_tiny_model, load_pair):
    peft_model = add_lora(save_tiny_model("llama"))
    model, base = hs.HookedModel(peft_model), load_pair("llama")[0].extract(EXAMPLES).resid_mean
    adapted = model.extract(EXAMPLES).resid_mean
    with peft_model.disable_adapter():
        assert compute_error(model.extract(EXAMPLES).resid_mean, base) < 1e-4
    peft_model.merge_adapter()
    assert compute_error(model.extract(EXAMPLES).resid_mean, adapted) < 1e-4 < compute_error(adapted, base)


def test_hooks_on_the_lens_are_never_dropped_silently(save_tiny_model):
    peft_model = add_lora(save_tiny_model("llama"))
    model = hs.HookedModel(peft_model)
    with model.steer(torch.ones(tiny.D_MODEL), 1):
        steered = model.extract(EXAMPLES).resid_mean
        peft_model(torch.tensor([[10, 11]]), output_hidden_states=True)  # installs hooks of `transformers`
        assert torch.equal(model.extract(EXAMPLES).resid_mean, steered)
        with peft_model.disable_adapter(), pytest.raises(hs.HalluscopeError, match="lens had hooks"):
            model.extract(EXAMPLES)


def test_a_detector_loads_only_with_the_adapter_that_it_was_fitted_on(save_tiny_model, tmp_path):
    peft_model, test = add_lora(save_tiny_model("llama")), synthetic.examples(3, seed=1)
    detector = hs.Detector(peft_model, "centroid").fit(synthetic.examples(12))
    detector.save(tmp_path / "detector")
    peft_model.save_pretrained(tmp_path / "adapter")
    from_directory = hs.Detector.load(tmp_path / "detector", tmp_path / "adapter")
    assert from_directory.score_many(test).risk.tolist() == pytest.approx(
        detector.score_many(test).risk.tolist(), abs=1e-5
    )
    from_directory.save(tmp_path / "again")
    assert hs.Detector.load(tmp_path / "again").score(test[0]).risk == from_directory.score(test[0]).risk
    with pytest.raises(hs.HalluscopeError, match="in memory.*model="):
        hs.Detector.load(tmp_path / "detector")
    for other in (save_tiny_model("llama"), add_lora(save_tiny_model("llama"), seed=1)):
        with pytest.raises(hs.HalluscopeError, match="weights differ"):
            hs.Detector.load(tmp_path / "detector", other)
    with peft_model.disable_adapter(), pytest.raises(hs.HalluscopeError, match="adapter"):
        hs.Detector.load(tmp_path / "detector", peft_model)


def test_an_adapter_that_is_not_in_the_layers_is_refused(save_tiny_model):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(hs.HalluscopeError, match="PROMPT_TUNING"):
        hs.HookedModel(get_peft_model(reference.load_model(save_tiny_model("llama")), config))


class Int8Linear(torch.nn.Module):
    """A linear layer with integer weights and a scale for each row, as quantization libraries store it."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("scale", linear.weight.detach().abs().amax(1, keepdim=True) / 127)
        self.weight = torch.nn.Parameter((linear.weight.detach() / self.scale).round().to(torch.int8), False)

    def forward(self, inputs):
        return inputs @ (self.weight * self.scale).T


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_a_quantized_model_fits_saves_and_loads(save_tiny_model, tmp_path, kind):
    def quantize():
        hf_model = reference.load_model(save_tiny_model(kind))
        for name, module in list(hf_model.model.named_modules()):
            if isinstance(module, torch.nn.Linear):
                hf_model.model.set_submodule(name, Int8Linear(module))
        return hf_model

    detector = hs.Detector(quantize()).fit(synthetic.examples(12))
    assert max(compute_signal_errors(detector.model, quantize(), KINDS).values()) < 1e-4
    detector.save(tmp_path)
    assert (
        hs.Detector.load(tmp_path, quantize()).score("Who?", "Me.").risk == detector.score("Who?", "Me.").risk
    )
    with pytest.raises(hs.HalluscopeError, match="does not match"):
        hs.Detector.load(tmp_path, save_tiny_model(kind))


@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["lm_head", "embed_tokens"]}, {"trainable_token_indices": list(range(300))}],
)
def test_an_adapter_with_whole_modules_or_trained_tokens_is_followed(save_tiny_model, tmp_path, options):
    config = LoraConfig(r=2, target_modules=["q_proj"], **options)
    peft_model = get_peft_model(reference.load_model(save_tiny_model("llama")), config).eval()
    peft_model.add_adapter("second", config)
    for weight in peft_model.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.2, generator=torch.Generator().manual_seed(0))
    model, merged = hs.HookedModel(peft_model), copy.deepcopy(peft_model).merge_and_unload()
    peft_model.save_pretrained(tmp_path, selected_adapters=["default"])
    for each in (model, hs.HookedModel(tmp_path)):
        assert max(compute_signal_errors(each, merged, KINDS).values()) < 1e-4
    with (
        model.steer(torch.zeros(tiny.D_MODEL), 1),
        model.edit([("blocks.1.attn.hook_pattern", lambda _: None)]),
    ):
        assert max(compute_signal_errors(model, merged, KINDS).values()) < 1e-4
    digest = model.get_weights_digest()
    peft_model.set_adapter("second")
    assert model.get_weights_digest() != digest
    assert min(compute_signal_errors(model, merged, KINDS).values()) > 1e-3


def test_an_activated_lora_is_refused(save_tiny_model, tmp_path):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[2])
    peft_model = get_peft_model(reference.load_model(save_tiny_model("llama")), config)
    peft_model.save_pretrained(tmp_path)
    for source in (peft_model, tmp_path):
        with pytest.raises(hs.HalluscopeError, match="activated LoRA"):
            hs.HookedModel(source)


def test_expert_weights_in_plain_attributes_are_shared_and_checksummed(save_tiny_model):
    hf_model = reference.load_model(save_tiny_model("gpt_oss"))
    blocks, scales = torch.zeros(2, 4, 4, dtype=torch.uint8)
    experts = hf_model.model.layers[0].mlp.experts
    experts.packed = SimpleNamespace(storage=SimpleNamespace(data=blocks))
    experts.precision = SimpleNamespace(weight_scale=SimpleNamespace(storage=SimpleNamespace(data=scales)))
    model = hs.HookedModel(hf_model)
    copied, digests = model.backend.fused.blocks[0].mlp.experts, {model.get_weights_digest()}
    assert copied.packed.storage.data is blocks and copied.precision.weight_scale.storage.data is scales
    for tensor in (blocks, scales):
        tensor[0, 1] = 1
        digests.add(model.get_weights_digest())
    assert len(digests) == 3
