import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import halluscope as hs
from halluscope.data.contradictions import sample_edit
from halluscope.data.example import check_example

DOCUMENT = (
    "The bridge opened in 1974 after a long delay. Its designer, Ines Moreau, lived in Lyon for years. "
    "Lorries are not allowed on the upper deck. Nothing here offers anything for an edit."
)


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("It cost 2,500 crowns.", {f"It cost 2,{digit}00 crowns." for digit in "12346789"}),
        ("She met Ines Moreau there.", {"She met Karl there."}),
        ("Dogs aren't allowed.", {"Dogs are allowed."}),
        ("It cannot fly.", {"It can fly."}),
        ("The shop was open.", {"The shop was not open."}),
        ("1. Paris looks lovely at 10:30.", set()),
    ],
)
def test_the_possible_edits(sentence, expected):
    rng = np.random.default_rng(0)
    edits = {sample_edit(sentence, ["Karl", "Moreau"], rng) for _ in range(100)} - {None}
    assert {sentence[:start] + text + sentence[end:] for start, end, text in edits} == expected


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.text(max_size=80), st.integers(0, 1000))
def test_a_pair_differs_exactly_in_its_span(noise, seed):
    examples = hs.create_contradictions([f"{DOCUMENT}\n{noise}"], pairs=5, seed=seed)
    assert 4 <= len(examples) <= 10
    for truthful, edited in zip(examples[::2], examples[1::2], strict=True):
        ((start, end),) = edited.spans
        assert truthful.hallucinated is False and edited.hallucinated and truthful.answer != edited.answer
        assert truthful.answer.startswith(edited.answer[:start]) and truthful.answer.endswith(
            edited.answer[end:]
        )
        assert edited.answer[start:end].strip() == edited.answer[start:end]
        check_example(edited)


def test_a_long_document_is_split_into_independent_passages():
    text = " ".join(f"Room {number} of the hotel was painted last year." for number in range(400))
    examples = hs.create_contradictions(pd.Series([text, text]))
    contexts = list(dict.fromkeys(example.context for example in examples))
    assert " ".join(contexts) == text and max(map(len, contexts)) <= 1500
    assert len(set(examples.group_ids)) == len(contexts) == 13
    assert examples == hs.create_contradictions([text]) != hs.create_contradictions([text], seed=1)


@pytest.mark.parametrize("documents", [DOCUMENT, [DOCUMENT, None], pd.DataFrame({"text": [DOCUMENT]}), 3])
def test_documents_must_be_a_list_of_texts(documents):
    with pytest.raises(hs.HalluscopeError, match="list of texts"):
        hs.create_contradictions(documents)


def test_documents_with_nothing_to_edit_are_refused():
    with pytest.raises(hs.HalluscopeError, match="no sentence"):
        hs.create_contradictions(["", "Too short."])
