"""On a CPU, bfloat16 attention runs as matrix products. It equals float32 attention up to rounding."""

import pytest
import torch
from model.reference import PASSAGE, compute_error, make_token_feature

from halluscope import Example, HookedModel
from halluscope.model.engine import attention

# Only layer 0 is compared: its inputs differ by one rounding, which later layers of a random model amplify.
FEATURES = [make_token_feature(kind) for kind in ("z", "lookback")]
TOLERANCE = 0.05


@pytest.fixture(scope="module")
def models(save_tiny_model):
    return [HookedModel(save_tiny_model("llama"), dtype, "cpu") for dtype in ("bfloat16", "float32")]


def compute_max_error(models, answer_repeats):
    answers = [text * answer_repeats for text in ("In the city. ", "By the river. ")]
    examples = [Example("Where?", answer, PASSAGE * 4) for answer in answers]
    actual, expected = (model.extract(examples, FEATURES, keep=False) for model in models)
    assert actual.tokens[0].answer_start > 2 * attention._BLOCK_ROWS
    assert actual.lengths.sum() > attention._BLOCK_ROWS
    return max(compute_error(actual[feature][:, 0], expected[feature][:, 0]) for feature in FEATURES)


@pytest.mark.parametrize("answer_repeats", [8, 24], ids=["masked blocks", "chains"])
def test_bfloat16_products_equal_float32_attention(models, answer_repeats, monkeypatch):
    chain_shapes, attend = [], attention._attend_chain_by_products

    def attend_and_record(query, key, value, scale):
        chain_shapes.append((len(query), key.shape[1]))
        return attend(query, key, value, scale)

    monkeypatch.setattr(attention, "_attend_chain_by_products", attend_and_record)
    assert compute_max_error(models, answer_repeats) < TOLERANCE
    assert any(row_count > attention._BLOCK_ROWS for row_count, _ in chain_shapes)
    if answer_repeats == 24:  # a chain of several blocks continues the shared prefix
        assert any(attention._BLOCK_ROWS < row_count < key_count for row_count, key_count in chain_shapes)


def test_the_comparison_detects_a_missing_causal_mask(models, monkeypatch):
    monkeypatch.setattr(
        torch.Tensor,
        "triu_",
        lambda tensor, diagonal: tensor.zero_() if tensor.dtype == torch.bfloat16 else tensor.triu(diagonal),
    )
    assert compute_max_error(models, 24) > TOLERANCE
