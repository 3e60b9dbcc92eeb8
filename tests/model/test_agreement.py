"""Our batched, shared, hooked features equal what plain `transformers` gives one text at a time."""

from dataclasses import replace

import pytest
import tiny
import torch
from model import reference
from model.reference import EXAMPLES, PASSAGE, compute_error, compute_signal_errors, make_token_feature

from halluscope import Example, HalluscopeError, HookedModel
from halluscope.model import Feature, Last, Max, Mean, Signal
from halluscope.model.engine.backend import MASKED_MODEL_TYPES
from halluscope.model.engine.fused_model import FUSED_MODEL_TYPES
from halluscope.model.hooks import HOOK_NAMES

PARALLEL_KINDS = ("gpt_neox", "phi")


def get_signal_kinds(kind):
    return HOOK_NAMES.keys() - ({"resid_mid"} if kind in PARALLEL_KINDS else set())


def test_every_fused_architecture_has_a_tiny_model():
    assert set(tiny.KINDS) - {"bloom"} == FUSED_MODEL_TYPES


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_every_signal_of_every_token_equals_the_reference(load_pair, kind):
    model, hf_model = load_pair(kind)
    assert model.backend.select_layout([100]) == {100: "padded" if kind == "bloom" else "fused"}
    errors = compute_signal_errors(model, hf_model, get_signal_kinds(kind))
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


@pytest.mark.parametrize("kind", sorted(MASKED_MODEL_TYPES))
def test_a_users_bridge_gives_the_same_signals(load_pair, load_bridge, kind):
    assert load_bridge(kind).backend.select_layout([10]) == {10: "masked"}
    errors = compute_signal_errors(load_bridge(kind), load_pair(kind)[1], get_signal_kinds(kind))
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "qwen3_5_text"])
@pytest.mark.parametrize("budget", [150, 512])
def test_a_long_passage_equals_the_reference(load_pair, kind, budget, monkeypatch):
    model, hf_model = load_pair(kind)
    monkeypatch.setattr(model, "batch_tokens", budget)
    examples = [Example("Where?", answer, PASSAGE * 9) for answer in ("In the city.", "By the river. " * 3)]
    assert (
        max(
            compute_signal_errors(
                model, hf_model, ["resid_post", "lookback"], [*EXAMPLES, *examples]
            ).values()
        )
        < 1e-4
    )


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_prompt_end_signals_are_those_of_the_prompts_last_token(load_pair, kind):
    model, hf_model = load_pair(kind)
    resid, likelihood = (Signal(name, position="prompt_end") for name in ("resid_post", "likelihood"))
    features = [Feature(resid, Mean()), Feature(resid, Max(), torch.neg), Feature(likelihood, Last())]
    prompts = model.encode_prompts(EXAMPLES)
    expected = [reference.compute_activations(hf_model, prompt.ids) for prompt in prompts]
    states = torch.stack([row["resid_post"][:, -1] for row in expected])
    following = torch.distributions.Categorical(logits=torch.stack([row["logits"][-1] for row in expected]))
    answered = model.extract(EXAMPLES, [*features, Feature(resid, None)], keep=False)
    for actual in (answered, model.read(prompts, features, keep=False)):
        assert compute_error(actual[features[0]], states) < 1e-4
        assert compute_error(actual[features[1]], -states) < 1e-4
        uncertainty = torch.stack([-following.logits.amax(-1), following.entropy()], dim=1)
        assert compute_error(actual[features[2]][:, 0], uncertainty) < 1e-4
    assert (
        compute_error(
            answered[Feature(resid, None)], states.repeat_interleave(torch.tensor(answered.lengths), 0)
        )
        < 1e-4
    )


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "bloom"])
def test_answer_attention_has_the_predicting_rows_and_no_others(load_pair, kind, record_passes, monkeypatch):
    model, hf_model = load_pair(kind)
    monkeypatch.setattr(model, "batch_tokens", 40)
    with record_passes() as shapes:
        attention = model.inspect_attention(EXAMPLES[6], [1, 2])
    pattern = reference.compute_activations(hf_model, attention.tokens.ids)["pattern"]
    assert (
        compute_error(
            attention.answer_rows,
            pattern[1:3, :, attention.tokens.answer_start - 1 : -1, : attention.tokens.answer_start],
        )
        < 1e-4
    )
    assert kind == "bloom" or max(length for _, length in shapes) == 40


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_5_text", "bloom"])
def test_pooled_features_are_means_over_the_answer(load_pair, kind):
    model, hf_model = load_pair(kind)
    features = model.extract(EXAMPLES, keep=False)
    expected = [reference.compute_signals(hf_model, tokens) for tokens in features.tokens]
    means = torch.stack([row["resid_post"].mean(0) for row in expected])
    assert compute_error(features.resid_mean, means) < 1e-4
    assert compute_error(features.pooled, means[:, -4:].flatten(1)) < 1e-4
    assert compute_error(features.lookback, torch.stack([row["lookback"].mean(0) for row in expected])) < 1e-4


@pytest.mark.parametrize("kind", tiny.KINDS)
@pytest.mark.parametrize(
    "hooks", [[], [("blocks.1.attn.hook_pattern", lambda _: None)]], ids=["fused", "lens"]
)
def test_inspect_gives_the_whole_activations_and_causal_patterns(load_pair, kind, hooks):
    tiny.require_lens(kind)
    model, hf_model = load_pair(kind)
    with model.edit(hooks):
        view = model.inspect(EXAMPLES[3])
    expected = reference.compute_activations(hf_model, view.tokens.ids)
    assert compute_error(view.resid_post, expected["resid_post"][view.layers]) < 1e-4
    assert compute_error(view.pattern, expected["pattern"]) < 1e-4
    assert (
        compute_error(
            view.lookback.permute(2, 0, 1), reference.compute_signals(hf_model, view.tokens)["lookback"]
        )
        < 1e-4
    )
    assert view.pattern.shape[1] == tiny.N_HEADS
    assert not view.pattern.triu(1).any()


def test_inspect_keeps_only_the_layers_asked_for(model):
    everything, some = model.inspect("Who?", "Me."), model.inspect("Who?", "Me.", layers=[-1, 1])
    assert some.layers == [3, 1]
    assert torch.equal(some.resid_post, everything.resid_post[[3, 1]])
    assert torch.equal(some.pattern, everything.pattern[[3, 1]])


def test_pooled_takes_the_last_four_layers_of_a_deeper_model(tmp_path):
    features = HookedModel(tiny.save("llama", tmp_path, num_hidden_layers=6)).extract(EXAMPLES)
    assert torch.equal(features.pooled, features.resid_mean[:, 2:].flatten(1))


@pytest.mark.parametrize("shift", [{"answer_start": -1}, {"context_end": -1}])
def test_the_comparison_notices_a_boundary_that_is_one_token_off(load_pair, shift):
    model, hf_model = load_pair("llama")
    tokens = model.encode_many(EXAMPLES)[0]
    wrong = replace(tokens, **{name: getattr(tokens, name) + by for name, by in shift.items()})
    assert (
        compute_error(
            model.extract(EXAMPLES).lookback[0],
            reference.compute_signals(hf_model, wrong)["lookback"].mean(0),
        )
        > 1e-3
    )


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gemma3_text"])
def test_the_sliding_window_is_applied_exactly_where_it_starts_to_matter(
    load_pair, load_bridge, kind, monkeypatch
):
    (model, hf_model), bridge = load_pair(kind), load_bridge(kind)
    prompt_length = model.encode("Who?", "1").answer_start + 1
    examples = [Example("Who?", "1" * (tiny.WINDOW - prompt_length + extra)) for extra in (-1, 0, 1)]
    lengths = [len(tokens.ids) for tokens in model.encode_many(examples)]
    assert lengths == [tiny.WINDOW - 1, tiny.WINDOW, tiny.WINDOW + 1]
    assert list(bridge.backend.select_layout(lengths).values()) == ["masked", "masked", "padded"]
    for wrapped in (model, bridge):
        assert compute_signal_errors(wrapped, hf_model, ["resid_post"], examples)["resid_post"] < 1e-4
        monkeypatch.setattr(wrapped.backend, "architecture", replace(model.architecture, sliding_window=None))
        assert compute_signal_errors(wrapped, hf_model, ["resid_post"], examples)["resid_post"] > 1e-3


def test_rotary_frequencies_that_follow_the_length_do_not_leak_between_texts(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    directory = tiny.save("phi3", tmp_path, rope_parameters=rope, original_max_position_embeddings=64)
    assert (
        compute_signal_errors(HookedModel(directory), reference.load_model(directory), ["resid_post"])[
            "resid_post"
        ]
        < 1e-4
    )


def test_parallel_blocks_have_no_resid_mid(load_pair):
    with pytest.raises(HalluscopeError, match="hook_resid_mid"):
        load_pair("gpt_neox")[0].extract(EXAMPLES, [make_token_feature("resid_mid")])


def test_the_models_own_earlier_turns_are_not_grounding(load_pair):
    model, hf_model = load_pair("llama")
    example = Example(
        "And of Italy?", "Rome.", history=(("user", "Capital of France?"), ("assistant", "777"))
    )
    tokens = model.encode_many([example])[0]
    text = model.decode_tokens(tokens.ids[: tokens.context_end].tolist())
    grounding = [position for position, piece in enumerate(text) if piece != "7"]
    assert len(grounding) == len(text) - 3
    actual = model.extract([example], [make_token_feature("lookback")])[make_token_feature("lookback")]
    assert compute_error(actual, reference.compute_signals(hf_model, tokens, grounding)["lookback"]) < 1e-4
    assert compute_error(actual, reference.compute_signals(hf_model, tokens)["lookback"]) > 1e-3


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "llama", "gemma2"])
def test_the_logit_lens_is_the_unembedding_of_a_direction_through_the_final_gain(load_pair, kind):
    model, hf_model = load_pair(kind)
    direction = torch.randn(tiny.D_MODEL, generator=torch.Generator().manual_seed(0))
    norm = [module for module in hf_model.modules() if "Norm" in type(module).__name__][-1]
    centered = direction - direction.mean() if isinstance(norm, torch.nn.LayerNorm) else direction
    gain = norm.weight + 1 if kind == "gemma2" else norm.weight
    expected = (
        hf_model.get_output_embeddings().weight @ (gain * centered / centered.square().mean().sqrt())
    ).detach()
    actual = model.backend.apply_logit_lens(direction)
    assert not actual.requires_grad
    assert compute_error(actual, expected - expected.mean()) < 1e-4


@pytest.mark.real
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_equal_the_reference(name):
    model = HookedModel(name, dtype="float32", batch_tokens=64)
    kinds = ["resid_post", "lookback", "likelihood", "z", "mlp_out"]
    assert max(compute_signal_errors(model, reference.load_model(name), kinds, EXAMPLES[:5]).values()) < 1e-3
