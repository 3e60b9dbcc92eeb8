"""Shared prefixes are computed once, and change no result."""

import copy
import gc

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from model import reference
from model.reference import EXAMPLES, PASSAGE, compute_error, make_token_feature
from transformers import DynamicCache

from halluscope import Example, HalluscopeError, HookedModel
from halluscope.model import Feature, Mean, Signal, Tokens
from halluscope.model.engine.batching import get_pass_budget, plan_batches
from halluscope.model.engine.runners import FusedRunner
from halluscope.model.tokens import ANSWER, CONTEXT, CUE, PROMPT_END

FEATURES = [make_token_feature(kind) for kind in ("resid_post", "lookback", "lookback_own", "likelihood")]


def make_tokens(context, cue, answer):
    roles = [CONTEXT] * len(context) + [CUE] * (len(cue) - 1) + [PROMPT_END] + [ANSWER] * len(answer)
    ids = torch.tensor(context + cue + answer)
    return Tokens(ids, np.array(roles, dtype=np.int8), np.zeros((0, 2)), len(context), len(context + cue))


# Two token ids make prefixes collide often, also where the same ids play different roles.
id_lists = st.lists(st.sampled_from([10, 11]), min_size=1, max_size=4)
forests = st.lists(st.builds(make_tokens, id_lists, id_lists, id_lists), min_size=1, max_size=7).flatmap(
    lambda texts: st.permutations(texts + texts[:2])
)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_5_text", "bloom", "bridge"])
@settings(max_examples=20, derandomize=True, database=None, deadline=None)
@given(texts=forests, budget=st.sampled_from([1, 2, 3, 5, 8, 13, 256]))
def test_shared_equals_unshared_for_any_tree_order_duplicates_and_budget(
    load_pair, load_bridge, kind, texts, budget
):
    model, hf_model = (load_bridge("llama"), load_pair("llama")[1]) if kind == "bridge" else load_pair(kind)
    model = copy.copy(model)
    model.batch_tokens = budget
    actual = model.read(texts, FEATURES, keep=False)
    expected = [reference.compute_signals(hf_model, tokens) for tokens in texts]
    for feature in FEATURES:
        assert (
            compute_error(actual[feature], torch.cat([row[feature.signal.kind] for row in expected])) < 1e-4
        )


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=12), budget=st.integers(1, 30)
)
def test_a_batch_ends_with_the_item_that_fills_it(sizes, budget):
    expected, total = [], budget
    for index, (size, prefix) in enumerate(sizes):
        if total >= budget:
            expected.append([])
            total = prefix
        expected[-1].append(index)
        total += size
    own, prefixes = np.array(sizes, dtype=int).reshape(-1, 2).T
    assert [batch.tolist() for batch in plan_batches(own, budget, own + prefixes)] == expected


@pytest.mark.parametrize(("free_bytes", "expected"), [(2**40, 8192), (3 * 3000 * 2**20, 2048), (0, 256)])
def test_a_gpus_budget_follows_its_free_memory(monkeypatch, free_bytes, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, 2**40))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    assert get_pass_budget(torch.device("cuda"), 2**20) == expected


def test_the_budget_is_halved_until_a_pass_fits_in_memory(fresh_model, monkeypatch):
    expected, run, limit = fresh_model.extract(EXAMPLES, keep=False), FusedRunner.run, 40

    def run_within_limit(runner, batch):
        if len(batch.positions) > limit:
            raise torch.OutOfMemoryError
        return run(runner, batch)

    monkeypatch.setattr(FusedRunner, "run", run_within_limit)
    assert compute_error(fresh_model.extract(EXAMPLES, keep=False).resid_mean, expected.resid_mean) < 1e-4
    limit = 0
    with pytest.raises(HalluscopeError, match="out of memory"):
        fresh_model.extract(EXAMPLES, keep=False)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gemma4_text", "qwen3_5_text", "bloom"])
def test_features_do_not_depend_on_their_batch(load_pair, kind, monkeypatch):
    model, _ = load_pair(kind)
    alone = [model.extract([example], keep=False) for example in EXAMPLES]
    monkeypatch.setattr(model, "batch_tokens", 17)
    together = model.extract(EXAMPLES, keep=False)
    assert compute_error(together.resid_mean, torch.cat([row.resid_mean for row in alone])) < 1e-4
    assert compute_error(together.lookback, torch.cat([row.lookback for row in alone])) < 1e-4


@pytest.mark.parametrize("budget", [7, 256])
def test_each_distinct_prefix_is_computed_once_within_the_budget(model, record_passes, budget, monkeypatch):
    monkeypatch.setattr(model, "batch_tokens", budget)
    with record_passes() as shapes:
        texts = model.extract(EXAMPLES, keep=False).tokens
    prefixes = {tuple(t.ids[:end].tolist()) for t in texts for end in range(1, len(t.ids) + 1)}
    assert sum(rows * length for rows, length in shapes) == len(prefixes)
    assert shapes[:-1] == [(1, budget)] * (len(shapes) - 1)


def test_an_alibi_model_is_read_in_padded_batches(load_pair, record_passes):
    model, _ = load_pair("bloom")
    with record_passes() as shapes:
        texts = model.extract(EXAMPLES[:5], keep=False).tokens
    assert shapes == [(5, max(len(t.ids) for t in texts))]


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_no_layer_past_the_last_one_read_is_run(load_pair, kind):
    model, fired = load_pair(kind)[0], set()
    watchers = [(f"blocks.{i}.hook_resid_post", lambda _, i=i: fired.add(i)) for i in range(tiny.N_LAYERS)]
    with model.edit(watchers):
        model.extract(EXAMPLES, [make_token_feature("resid_post", [1])], keep=False)
    assert fired == {0, 1}


def test_logits_are_computed_only_for_rows_that_predict_an_answer(model, monkeypatch):
    rows, logits = [], model.backend.compute_logits
    monkeypatch.setattr(
        model.backend, "compute_logits", lambda x, fused: rows.append(len(x)) or logits(x, fused)
    )
    features = model.extract(
        [Example("Where?", "In the city.", PASSAGE)], [make_token_feature("likelihood")], keep=False
    )
    assert sum(rows) == features.lengths.sum()


def test_the_kv_cache_holds_only_the_current_path(model, monkeypatch):
    held, run = [], FusedRunner.run
    monkeypatch.setattr(
        FusedRunner,
        "run",
        lambda self, batch: held.append(len(self._keys[0].rows) if self._keys else 0) or run(self, batch),
    )
    monkeypatch.setattr(model, "batch_tokens", 32)
    texts = model.extract([Example(f"Who is {i}?", f"It is {i}.") for i in range(40)], keep=False).tokens
    assert len(held) > 10
    assert 0 < max(held) < max(len(t.ids) for t in texts)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_memory_stays_flat_across_calls(load_pair, kind):
    model, _ = load_pair(kind)

    def count_live_tensors(call):
        model.inspect("Who?", f"Number {call}.")
        features = model.extract(EXAMPLES, keep=False)
        assert not features.resid_mean.requires_grad
        del features
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    gc.collect()
    gc.disable()  # activations must be freed at once, not when a reference cycle is next collected
    try:
        counts = [count_live_tensors(call) for call in range(3)]
    finally:
        gc.enable()
    assert counts[2] == counts[1]


@pytest.mark.parametrize("kind", ["llama", "bloom"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.02), ("bfloat16", 0.1)])
def test_half_precision_gives_float32_features_near_the_exact_ones(
    load_pair, save_tiny_model, kind, dtype, tolerance
):
    half = HookedModel(save_tiny_model(kind), dtype).extract(EXAMPLES)
    exact = load_pair(kind)[0].extract(EXAMPLES)
    assert half.pooled.dtype == half.lookback.dtype == torch.float32
    assert 0 < compute_error(half.pooled, exact.pooled) < tolerance
    assert compute_error(half.lookback, exact.lookback) < tolerance


def test_padding_that_overflows_does_not_reach_the_real_tokens(save_tiny_model):
    model = HookedModel(save_tiny_model("bloom"))
    texts = [make_tokens([10, 11], [12], [13] * length) for length in (1, 9)]
    expected = model.read(texts, [make_token_feature("resid_post")])[make_token_feature("resid_post")]
    with torch.no_grad():
        model.backend.hf_model.get_input_embeddings().weight[:10] = (
            torch.inf
        )  # every token that a pad might be
    assert torch.equal(
        model.read(texts, [make_token_feature("resid_post")])[make_token_feature("resid_post")], expected
    )


def test_a_feature_that_is_not_finite_raises(model):
    with (
        model.edit([("blocks.1.hook_resid_post", lambda resid: resid * torch.inf)]),
        pytest.raises(HalluscopeError, match="finite"),
    ):
        model.extract(EXAMPLES)


def test_a_bridge_that_drops_its_kv_cache_is_refused(load_bridge, monkeypatch):
    model, examples = load_bridge("llama"), [Example("Why?", "Because.")]
    monkeypatch.setattr(model, "batch_tokens", 4)
    first = Feature(Signal("resid_pre", [0]), Mean())  # its pass ends before any attention
    assert model.extract(examples, [first], keep=False)[first].isfinite().all()
    monkeypatch.setattr(DynamicCache, "update", lambda self, keys, values, *_, **__: (keys, values))
    with pytest.raises(HalluscopeError, match="did not keep"):
        model.extract(examples, keep=False)
