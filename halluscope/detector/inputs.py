"""What a detector reads of an example: the answer's claims, and the passage."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from jaxtyping import Bool, Int

from halluscope.data import Example, Examples, check_example
from halluscope.data.claims import Claims, extract_claims
from halluscope.data.matching import extract_content_words
from halluscope.data.normalization import normalize_text
from halluscope.data.sentences import Ranges
from halluscope.detector.ensemble import PerToken
from halluscope.errors import InputError

_PLACEHOLDER = "."  # A forward pass requires at least one answer token.
_MIN_SHARED_WORD_COUNT, _MIN_SHARED_WORD_FRACTION = 2, 1 / 3


@dataclass(frozen=True, eq=False)
class ScoredText:
    """The text that the model reads in place of `answer`.

    It is the claims. An answer without any has no risk, and is read without its thoughts.
    """

    answer: str
    claims: Claims
    has_claim: bool

    @property
    def text(self) -> str:
        return self.claims.text

    @cached_property
    def sentences(self) -> list[tuple[int, int, str]]:
        """The range in `answer` and the kind of each sentence. A claim without a word is one sentence."""
        segmentation = self.claims.segmentation
        if self.has_claim and not segmentation.kinds:
            return [(0, len(self.answer), "claim")]
        return list(zip(*segmentation.sentences.T.tolist(), segmentation.kinds, strict=True))

    @property
    def is_claim(self) -> Bool[np.ndarray, " sentence"]:
        return np.array([kind == "claim" for _, _, kind in self.sentences], dtype=bool)

    @property
    def claim_ranges(self) -> Ranges:
        """The range in `text` of each claim, or all of `text` if there is none."""
        ranges = [(start, end) for start, end, kind in self.sentences if kind == "claim"]
        return self.claims.map_from_answer(np.array(ranges)) if ranges else np.array([[0, len(self.text)]])

    def contains_claim_at(self, offset: int) -> bool:
        """Whether the character of `answer` at `offset` is part of the claims."""
        return self.has_claim and offset in self.claims.source_indices

    def map_token_offsets(self, offsets: Ranges) -> Ranges:
        """Convert token ranges in `text` to ranges in `answer`. No range extends over removed text."""
        starts, ends = self.claims.map_to_answer(offsets).T
        return np.c_[starts, np.minimum(ends, starts + np.diff(offsets)[:, 0])].clip(0, len(self.answer))


@dataclass(frozen=True)
class ChunkedContext:
    """The reading of a context that exceeds the model's context length.

    Attributes:
        chunks: The character range of each chunk.
        excerpts: For each claim, the ranges of the context that it was read against.
        surprisal: The negative log-probability of the claims under those excerpts.
    """

    chunks: Ranges
    excerpts: list[Ranges]
    surprisal: float


@dataclass(frozen=True)
class Reading:
    """The per-token values of one example's `ScoredText`. `offsets` are the tokens' ranges in that text."""

    example: Example
    offsets: Ranges
    values: PerToken
    chunked_context: ChunkedContext | None = None


@lru_cache(maxsize=4096)
def get_scored_text(answer: str) -> ScoredText:
    claims = extract_claims(answer)
    if normalize_text(claims.text):
        return ScoredText(answer, claims, has_claim=True)
    is_visible = np.ones(len(answer), dtype=bool)
    for start, end in claims.segmentation.thoughts:
        is_visible[start:end] = False
    indices = np.flatnonzero(is_visible)
    if not normalize_text(text := "".join(answer[index] for index in indices)):
        text, indices = _PLACEHOLDER, np.array([len(answer)])
    return ScoredText(answer, Claims(text, indices, claims.segmentation), has_claim=False)


def reduce_to_claims(example: Example) -> Example:
    """Return `example` with its `ScoredText` as the answer, and with its spans in that text."""
    scored = get_scored_text(example.answer)
    if scored.text == example.answer:
        return example
    spans = example.spans
    if spans:
        ranges = scored.claims.map_from_answer(np.array(spans)).tolist()
        spans = tuple((start, end) for start, end in ranges if start < end)
    return copy.replace(example, answer=scored.text, spans=spans)


def find_claim_rows(examples: Iterable[Example]) -> Bool[np.ndarray, " example"]:
    return np.array([get_scored_text(example.answer).has_claim for example in examples], dtype=bool)


def select_claims(examples: Examples) -> Examples:
    """Return the examples that have a claim, each reduced to its claims."""
    for example in examples:
        check_example(example)
    selected = Examples(map(reduce_to_claims, examples[find_claim_rows(examples)]), rule=examples.rule)
    for label, name in enumerate(["truthful", "hallucinated"]):
        if label in examples.labels and label not in selected.labels:
            raise InputError(f"No {name} answer makes a claim. Refusals and courtesies are not scored.")
    return selected


def select_excerpt(example: Example, ranges: Int[np.ndarray, "range 2"]) -> Example:
    """Return `example` with the concatenation of `ranges` of its context."""
    context = "".join((example.context or "")[start:end] for start, end in ranges)
    return copy.replace(example, context=context, passage_spans=())


def get_passage(example: Example) -> str:
    """Return the context, else a system message that is a document, else "".

    A document differs from an instruction in that it has many of the words of the question and the claims.
    """
    if example.has_context or not example.system:
        return (example.context or "") if example.has_context else ""
    words = set(extract_content_words(f"{example.question}\n{get_scored_text(example.answer).text}"))
    shared_count = len(words.intersection(extract_content_words(example.system)))
    is_document = shared_count >= max(_MIN_SHARED_WORD_COUNT, _MIN_SHARED_WORD_FRACTION * len(words))
    return example.system if is_document else ""
