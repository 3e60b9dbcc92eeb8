"""Rankings that compare tokens, on synthetic activations with known answers."""

from itertools import product

import numpy as np
import pytest
from sae_helpers import WordFeatures

import halluscope as hs
from halluscope.red_flags.design import build_design
from halluscope.red_flags.statistics import compute_latent_effects

WORDS = ["".join(letters) for letters in product("bcdfg", "aeiou", "klmnp", "aeiou")]  # four characters each


def get_segment_texts(examples, design):
    pieces = [
        e.answer[start:end]
        for e, text in zip(examples, WordFeatures(examples).tokens, strict=True)
        for start, end in text.offsets
    ]
    texts = [
        "".join(pieces[index] for index in np.flatnonzero(row)).strip() for row in design.segments.toarray()
    ]
    return {(text, bool(label)) for text, label in zip(texts, design.labels, strict=True)}


@pytest.mark.parametrize(
    ("truthful", "wrong", "spans", "expected"),
    [
        ("It is in Peru today", "It is in Chile today", None, {("Peru", False), ("Chile", True)}),
        ("It is in Peru", "It is not in Peru", None, {("in", False), ("not in", True)}),
        ("It is in Peru", "It is in Peru and Chile", None, {("Peru", False), ("Peru and Chile", True)}),
        ("It is in Peru", "It is near Chile", ((11, 16),), {("in Peru", False), ("Chile", True)}),
        (
            "In Peru",
            "Ask in Chile now",
            ((7, 12),),
            {("In Peru", False), ("Ask in now", False), ("Chile", True)},
        ),
    ],
)
def test_spans_and_minimal_pairs_select_the_tokens_to_compare(truthful, wrong, spans, expected):
    examples = hs.Examples(
        hs.Example(f"Q{index}?", answer, hallucinated=label, spans=spans if label else None)
        for index in range(6)
        for answer, label in ((truthful, False), (wrong, True))
    )
    assert get_segment_texts(examples, build_design(examples, WordFeatures(examples), ())) == expected


def test_statements_without_a_question_are_paired_within_their_group():
    examples = hs.Examples(
        hs.Example("", f"{city} is in {country}", hallucinated=country == "Chile", group=city)
        for city in WORDS[:6]
        for country in ("Peru", "Chile")
    )
    design = build_design(examples, WordFeatures(examples), ())
    assert get_segment_texts(examples, design) == {("Peru", False), ("Chile", True)}


def test_unlocated_errors_are_compared_as_whole_answers():
    examples = hs.Examples(
        hs.Example(f"Q{i // 2}?", " ".join(WORDS[4 * i : 4 * i + 4]), hallucinated=i % 2 == 1)
        for i in range(20)
    )
    assert build_design(examples, WordFeatures(examples), ()).segments is None
    for unit, message in (("token", "requires spans or minimal pairs"), ("word", "unit must be")):
        with pytest.raises(hs.HalluscopeError, match=message):
            build_design(examples, WordFeatures(examples), (), unit)


def create_span_examples(rng, question_count, length):
    """Each wrong answer has one marked word. Also returns whether each token is marked."""
    examples, is_marked = [], np.zeros((2 * question_count, length), dtype=bool)
    for row in range(2 * question_count):
        position = int(rng.integers(length))
        is_marked[row, position] = row % 2
        spans = ((5 * position, 5 * position + 4),) * (row % 2)
        examples.append(hs.Example(f"Q{row // 2}?", " ".join(rng.choice(WORDS, length)), spans=spans))
    return hs.Examples(examples), is_marked.ravel()


def test_tokens_reveal_a_latent_that_long_answers_dilute():
    rng = np.random.default_rng(0)
    examples, is_marked = create_span_examples(rng, 60, 150)
    features, values = WordFeatures(examples), rng.random((len(is_marked), 50)) < 0.05
    values[:, 0] |= is_marked & (rng.random(len(is_marked)) < 0.7)
    activations = features.create_activations(values * rng.uniform(1, 2, values.shape))
    by_token, by_answer = (
        compute_latent_effects(activations, build_design(examples, features, (), unit))
        for unit in (None, "answer")
    )
    column = activations.tokens[:, [0]].toarray()[:, 0]
    expected = (column[is_marked].mean() - column[~is_marked].mean()) / column.std()
    assert by_token.index[by_token.q_value < 0.05].tolist() == [0] and by_answer.q_value[0] > 0.05
    assert by_token.raw_effect[0] == pytest.approx(expected, rel=0.02)


def test_latents_that_ignore_the_spans_are_rarely_discovered():
    examples, is_marked = create_span_examples(np.random.default_rng(0), 60, 60)
    features = WordFeatures(examples)
    design, discovery_count = build_design(examples, features, ()), 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        values = (rng.random((len(is_marked), 60)) < np.geomspace(0.002, 0.2, 60)) * rng.exponential(
            size=(len(is_marked), 60)
        )
        discovery_count += (
            compute_latent_effects(features.create_activations(values), design).q_value.min() < 0.05
        )
    assert discovery_count <= 2


def test_a_minimal_pair_cancels_a_latent_for_the_kind_of_word():
    rng, rows = np.random.default_rng(0), []
    for index in range(80):
        words = rng.choice(WORDS, 8, replace=False)
        for label in (False, True):
            answer = " ".join([*words[:3], words[6 + label], *words[3:6]])
            rows.append(hs.Example(f"Q{index}?", answer, hallucinated=label))
    examples, values = hs.Examples(rows), np.zeros((160, 7, 2))
    values[:, 3, 0], values[1::2, 3, 1] = rng.uniform(1, 2, 160), rng.uniform(1, 2, 80)
    features = WordFeatures(examples)
    table = compute_latent_effects(
        features.create_activations(values.reshape(-1, 2)), build_design(examples, features, ())
    )
    assert table.q_value[0] > 0.05 > table.q_value[1]
