"""Conversions between character spans and token labels or risks."""

import re

import numpy as np
from jaxtyping import Bool, Float, Int
from sklearn.metrics import precision_recall_curve

from halluscope.data import Example, Examples
from halluscope.model import Tokens

MIN_ANNOTATED_QUESTIONS = 5
_CJK = r"\u3040-\u9fff"  # These scripts have no spaces, so each character counts as a word.
_LETTERS = rf"(?:[^\W_{_CJK}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0e7f])+"  # \w omits combining marks.
_SIGN, _CONNECTOR = r"(?<!\w)[-−+](?=[$€£¥]?\d)", r"['’._-]|(?<=\d)[,:/](?=\d)"
_WORD = re.compile(rf"[{_CJK}]|(?:{_SIGN})?[$€£¥]?{_LETTERS}(?:(?:{_CONNECTOR}){_LETTERS})*%?")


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


def score_words(
    text: str, offsets: Int[np.ndarray, "token 2"], risks: Float[np.ndarray, " token"]
) -> tuple[Int[np.ndarray, "word 2"], Float[np.ndarray, " word"]]:
    """The range of each word or number, such as "don't" or "$3.50", and the maximum risk of its tokens."""
    words = [match.span() for match in _WORD.finditer(text)] or [(0, len(text))]
    character_risks = np.zeros(len(text))
    for (start, end), risk in zip(offsets.tolist(), risks, strict=True):
        characters = slice(max(0, min(start, end - 1)), end)  # Several tokens may share one character.
        character_risks[characters] = np.maximum(character_risks[characters], risk)
    return np.array(words), np.array([character_risks[start:end].max() for start, end in words])


def find_best_f1_threshold(scores: Float[np.ndarray, " token"], labels: Bool[np.ndarray, " token"]) -> float:
    precision, recall, thresholds = precision_recall_curve(labels, scores)
    half_f1 = precision * recall / (precision + recall + 1e-12)
    return float(thresholds[half_f1[:-1].argmax()])
