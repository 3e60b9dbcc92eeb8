"""Gradient passes equal autograd through plain `transformers`."""

import numpy as np
import pytest
import tiny
import torch
from model import reference
from model.reference import EXAMPLES, compute_error

from halluscope.model.gradients import build_gradient_batches, freeze_parameters

KINDS = ["llama", "gpt2", "gemma2", "gemma4_text", "gpt_oss", "qwen3_5_text", "bloom", "bridge"]
VECTOR = torch.randn(tiny.D_MODEL, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=KINDS)
def models(request, load_pair, load_bridge):
    return (
        (load_bridge("llama"), load_pair("llama")[1])
        if request.param == "bridge"
        else load_pair(request.param)
    )


def run_with_offset(hf_model, ids, offset):
    """The output, with `offset` added to the output of block 1."""

    def add(module, inputs, output):
        return (output[0] + offset, *output[1:]) if isinstance(output, tuple) else output + offset

    with reference.find_blocks(hf_model)[1].register_forward_hook(add):
        return hf_model(ids[None], use_cache=False, output_hidden_states=True)


def test_final_states_and_their_gradient_to_the_steering_vector(models):
    (model, hf_model), vector = models, VECTOR.clone().requires_grad_()
    texts = model.encode_many(EXAMPLES)
    with freeze_parameters(model):
        for batch in build_gradient_batches(model, texts, [1, 2]):
            actual = batch.compute_final_states(1, vector)
            expected = torch.stack(
                [
                    run_with_offset(hf_model, texts[row].ids, vector).hidden_states[-1][0, -1]
                    for row in batch.rows
                ]
            )
            gradients = [
                torch.autograd.grad((states @ VECTOR).sum(), vector)[0] for states in (actual, expected)
            ]
            assert compute_error(actual.detach(), expected.detach()) < 1e-4
            assert compute_error(*gradients) < 1e-3


def test_a_shared_rows_gradient_is_the_sum_over_its_texts(models):
    model, hf_model = models
    texts = model.encode_many(EXAMPLES)
    for batch in build_gradient_batches(model, texts):
        weights = np.linspace(-1, 2, len(batch.rows))
        result = batch.compute_activation_gradients([("resid_post", 1)], weights)
        expected = torch.zeros_like(result.gradients["resid_post", 1])
        for text, weight, rows, actual in zip(
            batch.texts, weights, result.text_rows, result.log_probs, strict=True
        ):
            offset = torch.zeros(len(text.ids), tiny.D_MODEL, requires_grad=True)
            log_probs = (
                run_with_offset(hf_model, text.ids, offset)
                .logits[0, text.answer_start - 1 : -1]
                .log_softmax(-1)
            )
            mean = log_probs.gather(1, text.ids[text.answer_start :, None]).mean()
            expected[rows] += weight * torch.autograd.grad(mean, offset)[0]
            resid = reference.compute_activations(hf_model, text.ids)["resid_post"][1]
            assert float(actual) == pytest.approx(mean.item(), abs=1e-4)
            assert compute_error(result.activations["resid_post", 1][rows], resid) < 1e-4
        assert compute_error(result.gradients["resid_post", 1].flatten(), expected.flatten()) < 1e-3
