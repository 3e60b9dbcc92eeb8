"""Passes that run out of memory or overflow give the right result, or an error that names the cause."""

import pytest
import tiny
import torch
from model import reference
from model.reference import EXAMPLES, PASSAGE, compute_error

import halluscope as hs
from halluscope.model import view
from halluscope.model.engine.runners import FusedRunner
from halluscope.model.generation import generate_answers
from halluscope.model.gradients import build_gradient_batches
from halluscope.model.sampling import Sampler

VECTOR = torch.linspace(-1, 1, tiny.D_MODEL)


def compute_steering_gradient(model):
    vector = VECTOR.clone().requires_grad_()
    (batch,) = build_gradient_batches(model, model.encode_many(EXAMPLES[:3] + EXAMPLES[4:6]), [1])
    (batch.compute_final_states(1, vector) @ VECTOR).square().sum().backward(inputs=[vector])
    return vector.grad


def generate_code_points(model):
    ((answer,),) = generate_answers(model, [hs.Example("Who?", "", PASSAGE)], 4, [Sampler()])
    return torch.tensor(list(map(ord, answer))).float()


CALLS = {
    "extract": lambda model: model.extract(EXAMPLES, keep=False).resid_mean,
    "inspect": lambda model: model.inspect(EXAMPLES[3]).pattern,
    "inspect_attention": lambda model: model.inspect_attention(EXAMPLES[3]).answer_rows,
    "generate": generate_code_points,
    "steering": compute_steering_gradient,
}


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")])
@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_pass_is_retried_with_fewer_tokens(fresh_model, monkeypatch, name, error):
    expected, run, limit, failures = CALLS[name](fresh_model), FusedRunner.run, 45, []

    def run_within_limit(runner, batch):
        if len(batch.positions) > limit:
            failures.append(batch)
            raise error
        return run(runner, batch)

    monkeypatch.setattr(FusedRunner, "run", run_within_limit)
    assert compute_error(CALLS[name](fresh_model), expected) < 1e-4 and failures
    limit = 0
    with pytest.raises(hs.HalluscopeError, match="out of memory"):
        CALLS[name](fresh_model)


@pytest.mark.parametrize("name", sorted(CALLS.keys() - {"steering"}))
def test_an_output_that_is_not_finite_raises(model, name):
    hooks = [("blocks.0.hook_resid_post", lambda resid: resid * torch.inf)]
    with model.edit(hooks), pytest.raises(hs.HalluscopeError, match="not finite"):
        CALLS[name](model)


def test_attention_scores_beyond_float16_give_finite_patterns(save_tiny_model):
    hf_model = reference.load_model(save_tiny_model("llama"))
    attention = hf_model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.weight.data *= 300
    exact = hs.HookedModel(hf_model).inspect(EXAMPLES[0], layers=[0]).pattern
    model = hs.HookedModel(hf_model.half())
    assert (model.inspect(EXAMPLES[0], layers=[0]).pattern - exact).abs().mean() < 0.01
    assert model.inspect_attention(EXAMPLES[0]).answer_rows.isfinite().all()


def test_features_computed_under_autocast_are_cached_apart(fresh_model):
    examples = [hs.Example("Who?", "Me.", PASSAGE * 6)]
    with torch.autocast("cpu", torch.bfloat16):
        rounded = fresh_model.extract(examples).resid_mean
    exact = fresh_model.extract(examples).resid_mean
    assert torch.equal(exact, fresh_model.extract(examples, keep=False).resid_mean)
    assert not torch.equal(exact, rounded)


def test_answer_attention_takes_memory_linear_in_the_answer(model, monkeypatch):
    example, sizes, run = hs.Example("Who?", "7" * 400), [], FusedRunner.run
    expected = model.inspect_attention(example)

    def run_and_measure(runner, batch):
        captured = run(runner, batch)
        sizes.append(sum(values.nbytes for values in captured.values()))
        return captured

    monkeypatch.setattr(view, "_PASS_PATTERN_BYTES", 2**20)
    monkeypatch.setattr(FusedRunner, "run", run_and_measure)
    rows = model.inspect_attention(example).answer_rows
    assert rows.shape[2:] == (400, expected.tokens.answer_start) and max(sizes) <= 2**20 < sum(sizes)
    assert compute_error(rows, expected.answer_rows) < 1e-4
