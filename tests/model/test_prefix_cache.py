"""A repeated system prompt or passage is computed once, and no result depends on earlier calls."""

import pytest
import tiny
import torch
from model import reference
from model.reference import PASSAGE, compute_error, make_token_feature

import halluscope as hs
from halluscope.model import Feature, Signal, Steering
from halluscope.model.engine import runners
from halluscope.model.generation import generate_answers
from halluscope.model.sampling import Sampler

SYSTEM = "You answer in a few words, from the passage only, and say when it has no answer."
FIRST, SECOND = (
    hs.Example(question, answer, PASSAGE * 5, system=SYSTEM)
    for question, answer in [("Where?", "In the city."), ("When was it?", "In 1851.")]
)
KINDS = ["resid_post", "lookback", "likelihood"]
RESID = make_token_feature("resid_post")


def read(model, example, feature=RESID):
    return model.read(model.encode_many([example]), [feature], keep=False)[feature]


def count_tokens(shapes):
    return sum(rows * length for rows, length in shapes)


@pytest.mark.parametrize(
    "kind", ["llama", "gpt2", "gemma2", "gemma4_text", "gpt_oss", "qwen3_5_text", "bloom"]
)
def test_cached_prefixes_give_the_reference_signals_and_the_uncached_bits(load_pair, kind):
    (model, hf_model), features = load_pair(kind), list(map(make_token_feature, KINDS))
    first, second = model.encode_many([FIRST, SECOND])
    model.forget()
    uncached = model.read([second], features, keep=False)
    model.forget()
    model.read([first], [make_token_feature("z", [1])], keep=False)
    model.read([first], [RESID], keep=False)
    cached, expected = model.read([second], features, keep=False), reference.compute_signals(hf_model, second)
    for feature in features:
        assert torch.equal(cached[feature], uncached[feature])
        assert compute_error(cached[feature], expected[feature.signal.kind]) < 1e-4
    pattern = reference.compute_activations(hf_model, second.ids)["pattern"]
    rows = pattern[:, :, second.answer_start - 1 : -1, : second.answer_start]
    assert compute_error(model.inspect_attention(SECOND).answer_rows, rows) < 1e-4


def test_the_system_prompt_and_the_passage_are_computed_once(fresh_model, record_passes):
    model, without_passage = fresh_model, hs.Example("Who?", "Me.", system=SYSTEM)
    read(model, FIRST)
    for example, suffix in [(SECOND, "\n\nWhen was it?<|im_end|>"), (without_passage, "Who?<|im_end|>")]:
        with record_passes() as shapes:
            read(model, example, make_token_feature("resid_pre", [2]))
            model.inspect_attention(example)
            generate_answers(model, [example], 1, [Sampler()])
        (text,), (count,) = model.encode_many([example]), {length for _, length in shapes[:2]}
        assert len(shapes) == 3 and count_tokens(shapes) == 3 * count - text.answer_length
        assert model.tokenizer.decode(text.ids[-count:]).lstrip(" ").startswith(suffix)


def test_a_batch_uses_only_the_prefix_that_all_its_texts_share(load_pair, monkeypatch):
    model, hf_model = load_pair("llama")
    monkeypatch.setattr(model, "batch_tokens", 16)
    for others in ([SECOND], [SECOND, hs.Example("Who?", "Me.", system=SYSTEM)], [hs.Example("Who?", "Me.")]):
        assert max(reference.compute_signal_errors(model, hf_model, KINDS, [FIRST, *others]).values()) < 1e-4


@pytest.mark.parametrize("change", ["weights", "edit", "hook", "intervention"])
def test_a_changed_model_reads_no_cached_prefix(save_tiny_model, change):
    def read_changed(model):
        vector, name = torch.ones(tiny.D_MODEL), "blocks.0.hook_resid_post"
        if change == "weights":
            model.backend.hf_model.model.layers[0].mlp.down_proj.weight.data[3] += 1
        elif change == "hook":
            model.lens.add_hook(name, lambda resid, hook: resid + vector)
        signal = Signal("resid_post", intervention=Steering(vector, 0) if change == "intervention" else None)
        with model.edit([(name, lambda resid: resid + vector)] if change == "edit" else []):
            return read(model, SECOND, Feature(signal, None))

    warm, cold = (hs.HookedModel(save_tiny_model("llama")) for _ in range(2))
    before = read(warm, SECOND)
    assert (
        torch.equal(after := read_changed(warm), read_changed(cold)) and compute_error(after, before) > 0.01
    )
    if change in ("edit", "intervention"):
        assert torch.equal(read(warm, SECOND), before)


def test_the_least_recently_used_prefix_is_evicted(fresh_model, record_passes, monkeypatch):
    examples = [hs.Example("Who?", "Me.", f"{index} {PASSAGE * 5}") for index in range(3)]
    (length,) = fresh_model.encode_many(examples)[0].prefix_ends
    monkeypatch.setattr(runners, "PREFIX_CACHE_BYTES", 2.5 * length * tiny.N_LAYERS * tiny.D_MODEL * 4)
    pass_counts = []
    for index in (0, 1, 0, 2, 0, 1):
        with record_passes() as shapes:
            read(fresh_model, examples[index])
        pass_counts.append(len(shapes))
    assert pass_counts == [2, 2, 1, 2, 1, 2]
