"""What a detector reads of an example: the answer's claims, and the passage."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby

import numpy as np
from jaxtyping import Bool, Float, Int

from halluscope.data import Example, Examples, check_example
from halluscope.data.claims import Claims, extract_claims
from halluscope.data.matching import extract_content_words
from halluscope.data.normalization import normalize_text
from halluscope.data.sentences import Ranges
from halluscope.detector.ensemble import PerToken
from halluscope.errors import InputError
from halluscope.probes.spans import score_words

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
        """Convert token ranges in `text` to ranges in `answer`. None extends over a removed sentence."""
        starts, ends = self.claims.map_to_answer(offsets).T
        limits = np.r_[self._removed_starts, len(self.answer)][self._find_segments(starts)]
        return np.c_[starts, np.minimum(ends, limits)].clip(0, len(self.answer))

    def find_spans(
        self, offsets: Ranges, risks: Float[np.ndarray, " token"], threshold: float
    ) -> list[tuple[int, int, str, float]]:
        """The range in `answer`, the text and the maximum risk of each run of words with risk ≥ `threshold`.

        `offsets` are the tokens' ranges in `text`. A run crosses removed markup, but no removed sentence.
        """
        words, word_risks = score_words(self.text, offsets, risks)
        words, spans = self.claims.map_to_answer(words), []
        keys = list(zip(word_risks >= threshold, self._find_segments(words[:, 0]), strict=True))
        for (is_risky, _), run in groupby(range(len(words)), keys.__getitem__):
            if is_risky and self.has_claim:
                indices = list(run)
                start, end = int(words[indices[0], 0]), int(words[indices[-1], 1])
                spans.append((start, end, self.answer[start:end], float(word_risks[indices].max())))
        return spans

    @cached_property
    def _removed_starts(self) -> Int[np.ndarray, " removed"]:
        """The sorted offsets in `answer` of the thoughts and sentences that `text` lacks."""
        starts = [start for start, _, kind in self.sentences if kind != "claim" and self.has_claim]
        return np.sort(np.r_[starts, self.claims.segmentation.thoughts[:, 0]]).astype(int)

    def _find_segments(self, offsets: Int[np.ndarray, " item"]) -> Int[np.ndarray, " item"]:
        """The number of removed thoughts and sentences that start at or before each offset of `answer`."""
        return self._removed_starts.searchsorted(offsets, side="right")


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


def select_excerpt(example: Example, ranges: Ranges) -> Example:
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
