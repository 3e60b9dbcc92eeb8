"""Conversions between character spans and token labels or risks."""

import numpy as np
from jaxtyping import Bool, Float, Int
from sklearn.metrics import precision_recall_curve

from halluscope.data import Example, Examples
from halluscope.model import Tokens

MIN_ANNOTATED_QUESTIONS = 5


def has_enough_spans(examples: Examples) -> bool:
    """Whether enough independent questions have a span to train a token-level probe."""
    annotated_groups = examples.group_ids[[bool(example.spans) for example in examples]]
    return len(set(annotated_groups)) >= MIN_ANNOTATED_QUESTIONS


def get_character_labels(example: Example) -> Bool[np.ndarray, " character"] | None:
    """Whether each character is in a span. None if the answer's errors are not annotated."""
    if example.spans is None and example.hallucinated is not False:
        return None
    labels = np.zeros(len(example.answer), dtype=bool)
    for start, end in example.spans or ():
        labels[start:end] = True
    return labels


def get_token_labels(example: Example, text: Tokens) -> Bool[np.ndarray, " token"] | None:
    """Whether each token overlaps a span. None if the answer's errors are not annotated."""
    if (character_labels := get_character_labels(example)) is None:
        return None
    cumulative, (starts, ends) = np.r_[0, character_labels.cumsum()], text.offsets.T
    starts = np.minimum(starts, ends - 1).clip(0)  # Several tokens may share one character.
    return cumulative[ends] > cumulative[starts]


def find_spans(
    answer: str, offsets: Int[np.ndarray, "token 2"], risks: Float[np.ndarray, " token"], threshold: float
) -> list[tuple[int, int, str, float]]:
    """(start, end, text, maximum risk) of each run of tokens with risk ≥ `threshold`, whitespace stripped."""
    is_risky, spans = risks >= threshold, []
    # Two tokens are not adjacent if a sentence that is no claim lies between them.
    is_joined = is_risky[1:] & is_risky[:-1] & (offsets[1:, 0] <= offsets[:-1, 1])
    firsts, lasts = (
        np.flatnonzero(is_risky & ~x) for x in (np.r_[False, is_joined], np.r_[is_joined, False])
    )
    for first, stop in zip(firsts, lasts + 1, strict=True):
        text = answer[offsets[first, 0] : offsets[stop - 1, 1]].lstrip()
        start, text = int(offsets[stop - 1, 1]) - len(text), text.rstrip()
        if text:
            spans.append((start, start + len(text), text, float(risks[first:stop].max())))
    return spans


def find_best_f1_threshold(scores: Float[np.ndarray, " token"], labels: Bool[np.ndarray, " token"]) -> float:
    precision, recall, thresholds = precision_recall_curve(labels, scores)
    half_f1 = precision * recall / (precision + recall + 1e-12)
    return float(thresholds[half_f1[:-1].argmax()])
