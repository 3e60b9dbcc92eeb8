import pytest
import torch
from model.reference import compute_overlap

import halluscope as hs

OVERLAP = hs.Feature(hs.Signal("overlap"), None)
PASSAGE = "The river is long, and the city on the river is old."
EXAMPLES = [
    hs.Example("Which river?", "the city on the river is long and the book is a book", PASSAGE),
    hs.Example("Which river?", "the city is old 語", PASSAGE),
    hs.Example("Who?", "the city on the river"),
]


@pytest.mark.parametrize("batch_tokens", [7, 768])
def test_overlap_equals_a_search_and_needs_no_forward_pass(save_tiny_model, record_passes, batch_tokens):
    model = hs.HookedModel(save_tiny_model("llama"), batch_tokens=batch_tokens)
    with record_passes() as shapes:
        features = model.extract(EXAMPLES, [OVERLAP])
    expected = torch.tensor([*compute_overlap(model, text) for text in features.tokens])
    assert not shapes and torch.equal(features[OVERLAP][:, 0].bool(), expected)
    assert expected.any(0).all() and not expected.all(0).any()
