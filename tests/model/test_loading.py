"""Names, directories, precision, placement, and models that the user already holds."""

import copy
import json
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import huggingface_hub
import pytest
import tiny
import torch
import transformer_lens
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from model import reference
from model.reference import EXAMPLES, compute_error, make_token_feature
from safetensors.torch import load_file, save_file
from tqdm import tqdm
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM

from halluscope import HalluscopeError, HookedModel, progress
from halluscope.model.engine.attention import AttentionSettings, compute_pattern
from halluscope.model.loading import get_default_dtype
from halluscope.model.record import create_model_record, load_matching_model

LENS_3 = version("transformer-lens").startswith("3.")
FEATURES = [make_token_feature(kind) for kind in ("resid_post", "lookback", "likelihood", "z", "mlp_out")]


def compute_max_error(model, other, features=FEATURES):
    actual, expected = (each.extract(EXAMPLES, features) for each in (model, other))
    return max(compute_error(actual[feature], expected[feature]) for feature in features)


def accepts(model, other):
    """Whether a detector that was saved with `model` loads with `other`."""
    record = json.loads(json.dumps(create_model_record(model, Path.cwd())))
    try:
        return load_matching_model(record, Path.cwd(), other, {}) is other
    except HalluscopeError as error:
        assert "does not match" in str(error)
        return False


@pytest.mark.parametrize(
    ("checkpoint", "native", "expected"),
    [
        (torch.bfloat16, True, torch.bfloat16),
        (torch.bfloat16, False, torch.float32),
        (torch.float16, True, torch.float32),
        (torch.float32, True, torch.float32),
    ],
)
def test_a_cpu_keeps_bfloat16_only_where_it_is_native(
    save_tiny_model, tmp_path, monkeypatch, checkpoint, native, expected
):
    directory = shutil.copytree(save_tiny_model("llama"), tmp_path / "model")
    reference.load_model(save_tiny_model("llama")).to(checkpoint).save_pretrained(directory)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert HookedModel(directory, device="cpu").dtype == expected


@pytest.mark.parametrize(
    ("kind", "stored", "expected"),
    [
        ("gpt_oss", torch.bfloat16, torch.bfloat16),
        ("qwen3_5", torch.bfloat16, torch.bfloat16),
        ("gpt_oss", torch.float16, torch.float32),
        ("gpt_neox", torch.bfloat16, torch.float32),
    ],
)
def test_a_dtype_that_the_top_level_config_lacks_is_found(
    save_tiny_model, tmp_path, monkeypatch, kind, stored, expected
):
    directory = shutil.copytree(save_tiny_model(kind), tmp_path / "model")
    reference.load_model(directory).to(stored).save_pretrained(directory)
    settings = json.loads((directory / "config.json").read_text())
    settings.get("text_config", {})["dtype"] = settings.pop("dtype")
    (directory / "config.json").write_text(json.dumps(settings))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert HookedModel(directory, device="cpu").dtype == expected


def test_a_chat_template_that_only_the_processor_has_is_used(save_tiny_model, tmp_path):
    directory = shutil.copytree(save_tiny_model("mistral3"), tmp_path / "model")
    assert HookedModel(directory).template == "plain"
    (directory / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT_TEMPLATE}))
    model = HookedModel(directory)
    assert model.tokenizer.decode(model.encode("Who?", "Me.").ids).endswith("assistant\nMe.")


def test_a_window_that_the_architecture_ignores_is_ignored(tmp_path):
    directory = tiny.save("llama", tmp_path, sliding_window=8)
    errors = reference.compute_signal_errors(
        HookedModel(directory), reference.load_model(directory), ["resid_post"]
    )
    assert errors["resid_post"] < 1e-4


def test_loading_shows_only_our_progress_bars(save_tiny_model, monkeypatch):
    directory, logging = save_tiny_model("llama"), transformers.utils.logging
    bars, initialize = [], tqdm.__init__
    monkeypatch.setattr(
        tqdm, "__init__", lambda bar, *a, **k: bars.append((type(bar), k["desc"])) or initialize(bar, *a, **k)
    )
    logging.enable_progress_bar()
    try:
        HookedModel(directory)
        assert not huggingface_hub.utils.are_progress_bars_disabled()
    finally:
        logging.disable_progress_bar()
    assert bars == [(progress.ProgressBar, "Loading the model"), (progress.ProgressBar, "Loading weights")]


def test_the_fused_norm_keeps_accelerates_hook(load_pair, monkeypatch):
    hf_model, calls = copy.deepcopy(load_pair("llama")[1]), []

    class RecordingHook(ModelHook):
        def post_forward(self, module, output):
            calls.append(module)
            return output

    add_hook_to_module(hf_model.model.norm, RecordingHook())
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.Parameter, "is_cuda", True)
        model = HookedModel(hf_model)
    assert compute_max_error(model, load_pair("llama")[0]) < 1e-4
    assert set(calls) == {model.backend.fused.model.model.norm}


def test_attention_sinks_move_to_the_device_of_the_scores():
    states = torch.zeros(1, 2, 3, 4, device="meta")
    settings = AttentionSettings(1.0, sinks=torch.zeros(2))
    assert compute_pattern(states, states, states[:, :1, :, :3], settings).is_meta


@pytest.mark.parametrize("native", [True, False])
def test_a_gpu_keeps_the_checkpoints_dtype_where_it_is_native(monkeypatch, native):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    chosen = [
        get_default_dtype(d, torch.device("cuda"))
        for d in (None, torch.float32, torch.float16, torch.bfloat16)
    ]
    assert chosen == [
        torch.float32,
        torch.float32,
        torch.float16,
        torch.bfloat16 if native else torch.float32,
    ]


def test_an_unknown_model_is_named(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(HalluscopeError, match="Could not load the model 'nobody/no-such-model'"):
        HookedModel("nobody/no-such-model")


@pytest.mark.parametrize(
    ("pattern", "content"),
    [
        ("config.json", None),
        ("config.json", "{"),
        ("*.safetensors", None),
        ("*.safetensors", "cut"),
        ("tokenizer*", None),
    ],
)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_damaged_directory_is_named(save_tiny_model, tmp_path, kind, pattern, content):
    directory = shutil.copytree(save_tiny_model(kind), tmp_path / "damaged")
    for path in directory.glob(pattern):
        path.unlink() if content is None else path.write_text(content)
    with pytest.raises(HalluscopeError, match="Could not load the model .*damaged"):
        HookedModel(directory)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int4"}, "Unknown dtype 'int4'"),
        ({"device": "abacus"}, "device 'abacus' is not available"),
        ({"device": "cuda:99"}, "device 'cuda:99' is not available"),
        ({"batch_tokens": 0}, "at least 1"),
    ],
)
def test_a_wrong_option_is_named(save_tiny_model, options, message):
    with pytest.raises(HalluscopeError, match=message):
        HookedModel(save_tiny_model("llama"), **options)


def test_a_checkpoint_with_wrong_keys_is_refused_and_they_are_named(save_tiny_model, tmp_path):
    path = shutil.copytree(save_tiny_model("llama"), tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({f"module.{name}": tensor for name, tensor in tensors.items()}, path, {"format": "pt"})
    with pytest.raises(HalluscopeError, match="missing keys.*lm_head.weight"):
        HookedModel(path.parent)
    del tensors["model.layers.2.self_attn.k_proj.weight"]
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(HalluscopeError, match="1 missing keys.*layers.2.self_attn.k_proj"):
        HookedModel(path.parent)


def test_a_loaded_model_must_be_a_language_model_and_takes_no_loading_options(load_pair):
    model, hf_model = load_pair("llama")
    with pytest.raises(HalluscopeError, match="got a LlamaModel"):
        HookedModel(hf_model.model)
    with pytest.raises(HalluscopeError, match="only to a model given by name"):
        HookedModel(model.lens, dtype="float16")


@pytest.mark.parametrize("kind", tiny.MULTIMODAL)
def test_loading_a_multimodal_checkpoint_starts_no_installer(save_tiny_model, monkeypatch, kind):
    tiny.require_lens(kind)
    commands = []
    monkeypatch.setattr(
        subprocess.Popen, "__init__", lambda self, command, *_, **__: commands.append(command)
    )
    assert HookedModel(save_tiny_model(kind), device="cpu").lens(torch.tensor([[10, 11]])).isfinite().all()
    assert commands == []


@pytest.mark.parametrize(
    "offloaded", [["model.layers.1", "model.layers.2"], ["model.embed_tokens", "model.norm", "lm_head"]]
)
@pytest.mark.skipif(LENS_3, reason="TransformerLens 3 refuses to offload to disk")
def test_a_model_that_is_partly_offloaded_gives_the_same_results(model, save_tiny_model, offloaded):
    parts = ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"]
    parts += [f"model.layers.{i}" for i in range(tiny.N_LAYERS)]
    device_map = {part: "disk" if part in offloaded else "cpu" for part in parts}
    split = HookedModel(save_tiny_model("llama"), device_map=device_map)
    assert compute_max_error(split, model) < 1e-4
    assert accepts(split, model)
    assert split.get_weights_digest() == model.get_weights_digest()
    assert split.backend.select_layout([10]) == {10: "fused"}
    direction = torch.arange(float(tiny.D_MODEL))
    assert (
        compute_error(split.backend.apply_logit_lens(direction), model.backend.apply_logit_lens(direction))
        < 1e-4
    )
    assert any(weight.is_meta for weight in split.backend.root.parameters())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "qwen3_5_text", "bloom"])
def test_a_fingerprint_ignores_the_dtype_but_not_the_weights(load_pair, save_tiny_model, tmp_path, kind):
    model, half = load_pair(kind)[0], HookedModel(save_tiny_model(kind), "bfloat16")
    other = HookedModel(tiny.save(kind, tmp_path, seed=1))
    assert accepts(model, half) and accepts(half, model)
    assert not accepts(model, other) and not accepts(half, other)


def test_two_half_precisions_of_one_checkpoint_match(save_tiny_model, tmp_path):
    half = HookedModel(save_tiny_model("llama"), "bfloat16")
    assert accepts(half, HookedModel(save_tiny_model("llama"), "float16"))
    assert not accepts(half, HookedModel(tiny.save("llama", tmp_path, seed=1), "float16"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_change_to_one_value_of_any_weight_is_refused(load_pair, save_tiny_model, dtype):
    hf_model = reference.load_model(save_tiny_model("llama")).to(dtype)
    other, record = HookedModel(hf_model), create_model_record(load_pair("llama")[0], Path.cwd())
    for weight in hf_model.parameters():
        original = weight.data.clone()
        weight.data.view(-1)[-3] += 0.1
        with pytest.raises(HalluscopeError, match="its weights differ"):
            load_matching_model(record, Path.cwd(), other, {})
        weight.data.copy_(original)
    assert load_matching_model(record, Path.cwd(), other, {}) is other


@pytest.mark.parametrize(
    "setting", [{"rope_parameters": {"rope_type": "default", "rope_theta": 5e4}}, {"hidden_act": "gelu"}]
)
def test_another_configuration_is_refused(load_pair, tmp_path, setting):
    assert not accepts(
        load_pair("llama")[0], HookedModel(tiny.save("llama", tmp_path, **setting), "bfloat16")
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_bridge_matches_its_checkpoint_unless_its_weights_differ(load_pair, save_tiny_model, kind):
    bridge = HookedModel(TransformerBridge.boot_transformers(str(save_tiny_model(kind)), device="cpu"))
    assert accepts(load_pair(kind)[0], bridge) and accepts(bridge, load_pair(kind)[0])
    bridge.lens.blocks[2].attn.k.weight.data.mul_(1.2)
    assert not accepts(load_pair(kind)[0], bridge)


def test_the_record_has_no_absolute_path_and_still_finds_the_model(model, tmp_path, monkeypatch):
    for home in (Path(model.name).parent, tmp_path / "elsewhere"):
        monkeypatch.setenv("HOME", str(home))
        record = create_model_record(model, tmp_path / "detector")
        assert str(Path(model.name).parent) not in json.dumps(record)
        assert load_matching_model(record, tmp_path / "detector", None, {}).name == model.name
    with pytest.raises(HalluscopeError, match="model is not at .* model="):
        load_matching_model(record, tmp_path / "moved" / "detector", None, {})


@pytest.mark.real
def test_the_revision_of_a_real_model_is_resolved_to_a_commit():
    assert (
        len(create_model_record(HookedModel("EleutherAI/pythia-70m-deduped"), Path.cwd())["revision"]) == 40
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "mistral"])
def test_a_bridge_around_an_sdpa_model_in_training_mode_gives_true_patterns(load_pair, save_tiny_model, kind):
    hf_model = AutoModelForCausalLM.from_pretrained(save_tiny_model(kind), attn_implementation="sdpa").train()
    wrapped = HookedModel(
        TransformerBridge.boot_transformers(str(save_tiny_model(kind)), hf_model=hf_model, device="cpu")
    )
    model, _ = load_pair(kind)
    assert compute_max_error(wrapped, model) < 1e-4
    assert compute_error(wrapped.inspect("Who?", "Me.").pattern, model.inspect("Who?", "Me.").pattern) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_processing_a_bridges_weights_is_noticed_and_keeps_its_predictions(load_pair, save_tiny_model, kind):
    model, raw = HookedModel(save_tiny_model(kind), device="cpu"), load_pair(kind)[0]
    model.extract(EXAMPLES, FEATURES)
    model.lens.enable_compatibility_mode(disable_warnings=True)
    assert [each.backend.is_processed for each in (raw, model)] == [False, True]
    assert (
        compute_max_error(model, raw, [make_token_feature("lookback"), make_token_feature("likelihood")])
        < 1e-4
    )
    assert compute_max_error(model, raw, [make_token_feature("z" if kind == "gpt2" else "final")]) > 0.01


@pytest.mark.skipif(not LENS_3, reason="needs TransformerLens 3")
class TestHookedTransformer:
    @pytest.fixture
    def convert(self, load_pair):
        """A function that gives the weights of a tiny model to a HookedTransformer."""
        from transformer_lens.pretrained import weight_conversions

        def convert(kind):
            model, hf_model = load_pair(kind)
            llama = {
                "d_mlp": 64,
                "act_fn": "silu",
                "gated_mlp": True,
                "normalization_type": "RMS",
                "final_rms": True,
                "eps": 1e-6,
                "n_key_value_heads": 2,
                "positional_embedding_type": "rotary",
            }
            config = transformer_lens.HookedTransformerConfig(
                n_layers=tiny.N_LAYERS,
                d_model=tiny.D_MODEL,
                d_head=tiny.D_MODEL // tiny.N_HEADS,
                n_ctx=tiny.N_CTX,
                d_vocab=hf_model.config.vocab_size,
                device="cpu",
                **(llama if kind == "llama" else {"act_fn": "gelu_new"}),
            )
            lens = transformer_lens.HookedTransformer(config, tokenizer=model.tokenizer)
            weights = getattr(weight_conversions, f"convert_{kind}_weights")(hf_model, config)
            lens.load_state_dict(lens.fill_missing_keys(weights), strict=False)
            return lens

        return convert

    @pytest.mark.parametrize("kind", ["llama", "gpt2"])
    def test_it_gives_the_same_features_and_fingerprint_as_a_bridge(self, load_pair, convert, kind):
        model, bridge = HookedModel(convert(kind)), load_pair(kind)[0]
        assert compute_max_error(model, bridge) < 1e-4
        assert (
            compute_error(model.inspect("Who?", "Me.").pattern, bridge.inspect("Who?", "Me.").pattern) < 1e-4
        )
        assert accepts(model, bridge)
        assert not model.backend.is_processed
        direction = torch.arange(float(tiny.D_MODEL))
        assert (
            compute_error(
                model.backend.apply_logit_lens(direction), bridge.backend.apply_logit_lens(direction)
            )
            < 1e-4
        )
        with model.steer(direction, 1), bridge.steer(direction, 1):
            assert compute_max_error(model, bridge) < 1e-4

    def test_it_is_read_in_padded_batches_and_cached(self, convert, record_passes):
        model = HookedModel(convert("gpt2"))
        with record_passes() as shapes:
            model.extract(EXAMPLES[:5])
            model.extract(EXAMPLES[:5])
        assert [rows for rows, _ in shapes] == [5]

    def test_a_users_hook_on_it_is_obeyed_and_kept(self, convert):
        model = HookedModel(convert("gpt2"))
        assert model.extract(EXAMPLES).resid_mean[:, -1].all()
        model.lens.add_hook("blocks.3.hook_resid_post", lambda resid, hook: 0 * resid)
        for _ in range(2):
            assert not model.extract(EXAMPLES).resid_mean[:, -1].any()

    def test_processed_weights_are_noticed(self, load_pair, convert):
        model = HookedModel(convert("gpt2"))
        raw = model.extract(EXAMPLES).pooled
        model.lens.process_weights_()
        assert model.backend.is_processed
        assert (
            compute_max_error(
                model,
                load_pair("gpt2")[0],
                [make_token_feature("lookback"), make_token_feature("likelihood")],
            )
            < 1e-4
        )
        assert compute_error(model.extract(EXAMPLES).pooled, raw) > 0.01

    @pytest.mark.real
    def test_the_real_gpt2_equals_the_reference(self):
        lens = transformer_lens.HookedTransformer.from_pretrained_no_processing("gpt2", device="cpu")
        features, hf_model = (
            HookedModel(lens).extract(EXAMPLES[:3], FEATURES),
            reference.load_model("openai-community/gpt2"),
        )
        expected = [reference.compute_signals(hf_model, tokens) for tokens in features.tokens]
        for feature in FEATURES:
            assert (
                compute_error(features[feature], torch.cat([row[feature.signal.kind] for row in expected]))
                < 1e-3
            )
