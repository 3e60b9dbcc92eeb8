"""Reducers, and the features that are declared with them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from model.reference import EXAMPLES, compute_error, make_token_feature

from halluscope import HalluscopeError
from halluscope.model import Feature, Last, Max, Mean, Signal, Window
from halluscope.model.engine import features
from halluscope.probes.pooling import SoftWindow


def find_best_window(values):
    means = [values[start : start + 3].mean(0) for start in range(max(1, len(values) - 2))]
    return max(means, key=torch.sum)


FORMULAS = {
    Mean(): lambda values: values.mean(0),
    Max(): lambda values: values.amax(0),
    Last(): lambda values: values[-1],
    Window(3): find_best_window,
}


@pytest.mark.parametrize("reducer", FORMULAS, ids=repr)
@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(sizes=st.lists(st.integers(1, 5), min_size=1, max_size=6), shape=st.sampled_from([(), (3,), (2, 3)]))
def test_incremental_updates_give_the_formula_over_everything_so_far(reducer, sizes, shape):
    values = torch.randn(sum(sizes), *shape, generator=torch.Generator().manual_seed(sum(sizes)))
    states, state, seen = [], None, 0
    for chunk in values.split(sizes):
        state, seen = reducer.update(state, chunk), seen + len(chunk)
        states.append((state, seen))
    for state, seen in states:  # read only now, to show that later updates left them alone
        torch.testing.assert_close(reducer.value(state), FORMULAS[reducer](values[:seen]))
    torch.testing.assert_close(reducer(values), FORMULAS[reducer](values))


def test_a_mean_accumulates_in_float32():
    values = torch.full((1000, 2), 100.0, dtype=torch.float16)
    assert values.sum(0).isinf().all()
    assert Mean()(values).tolist() == [100.0, 100.0]


def test_a_window_must_hold_a_token():
    with pytest.raises(HalluscopeError, match="at least 1"):
        Window(0)


@pytest.mark.parametrize("reducer", FORMULAS, ids=repr)
@pytest.mark.parametrize("transform", [None, lambda resid: resid[:, 0].relu()], ids=["raw", "transformed"])
def test_extraction_transforms_each_token_and_then_reduces_each_answer(
    model, reducer, transform, monkeypatch
):
    monkeypatch.setattr(features, "_TRANSFORM_TOKENS", 10)
    feature, raw = Feature(Signal("resid_post", [2, 0]), reducer, transform), make_token_feature("resid_post")
    tokens = model.extract(EXAMPLES, [raw], keep=False)
    answers = tokens[raw][:, [2, 0]].split(tokens.lengths.tolist())
    expected = torch.stack([FORMULAS[reducer](transform(a) if transform else a) for a in answers])
    assert compute_error(model.extract(EXAMPLES, [feature], keep=False)[feature], expected) < 1e-4


def test_a_transform_may_read_several_signals(model):
    change = Feature((Signal("resid_post", [1]), Signal("resid_pre", [1])), Mean(), torch.sub)
    attention, mlp = (Feature(Signal(kind, [1]), Mean()) for kind in ("attn_out", "mlp_out"))
    read = model.extract(EXAMPLES, [change, attention, mlp], keep=False)
    assert compute_error(read[change], read[attention] + read[mlp]) < 1e-4


def test_several_signals_need_a_transform():
    with pytest.raises(HalluscopeError, match="transform"):
        Feature((Signal("resid_post"), Signal("resid_pre")), Mean())


def test_take_and_split_batches_keep_the_rows_in_order(model):
    read = model.extract(EXAMPLES)
    assert torch.equal(read.take([6, 0, 0]).resid_mean, read.resid_mean[[6, 0, 0]])
    batches = list(read.split_batches(10))
    assert len(batches) > 1
    assert torch.equal(torch.cat([batch.lookback for batch in batches]), read.lookback)


def test_a_feature_that_was_not_extracted_raises(model):
    with pytest.raises(HalluscopeError, match="z.0.tokens was not extracted"):
        model.extract(EXAMPLES, keep=False)[make_token_feature("z")]


def test_an_unknown_signal_or_layer_is_named(model):
    with pytest.raises(HalluscopeError, match="Unknown signal 'residual'"):
        Signal("residual")
    with pytest.raises(HalluscopeError, match="position must be"):
        Signal("z", position="start")
    with pytest.raises(HalluscopeError, match="last layer only"):
        Signal("final", [1, 2])
    with pytest.raises(HalluscopeError, match=r"'final' in layers \[3\] only"):
        model.extract(EXAMPLES, [make_token_feature("final", [1])])
    for layers in ([4], [-5], []):
        with pytest.raises(HalluscopeError, match="layers 0 to 3"):
            model.extract(EXAMPLES, [make_token_feature("resid_post", layers)])


@pytest.mark.parametrize("token_count", [1, 3, 4, 17])
def test_a_soft_window_is_the_log_sum_exp_of_the_window_means(token_count):
    values = torch.randn(token_count, 5, generator=torch.Generator().manual_seed(0)).requires_grad_()
    reducer, state = SoftWindow(4, 0.5), None
    for token in values.split(1):
        state = reducer.update(state, token)
    means = torch.stack([values[i : i + 4].sum(1).mean() for i in range(max(1, token_count - 3))])
    expected = 0.5 * (means / 0.5).exp().sum().log()
    for actual in (reducer(values).sum(), reducer.value(state).sum()):
        torch.testing.assert_close(actual, expected)
        gradients = [torch.autograd.grad(x, values, retain_graph=True)[0] for x in (actual, expected)]
        torch.testing.assert_close(*gradients)
    assert (expected > means.max() + 0.01) == (token_count > 4)
