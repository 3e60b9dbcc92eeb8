"""The part of an answer that can be wrong: its text without thoughts, refusals, courtesies and markup."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched, chain

import numpy as np
from jaxtyping import Bool, Int

from halluscope.data.sentence_kinds import SentenceKind, classify_sentence
from halluscope.data.sentences import Ranges, find_sentences, find_thoughts

# These open an answer as a courtesy, but as the whole answer they mean "yes".
_AFFIRMATION = re.compile(r"\W*+(?:sure|certainly|absolutely|of course)\W*", re.IGNORECASE)

_CODE = re.compile(r"(`{3,9}|~~~)(?s:.*?)(?:\1|\Z)|``.*?``|`[^`\n]*+`")
_OPENING, _CLOSING = r"""(?<![^\s(\["'“‘—])""", r"(?<![\s(/])"  # What precedes an emphasis marker.
_CITATIONS = r"\[\^?[1-9]\d{0,2}\](?:,? ?\[\^?[1-9]\d{0,2}\])*+"
# After these, a bracket is a value or a noun of the sentence, as in "It is [1]" and "according to [1]".
_VALUE_CUE = r"[=:]\**|\b(?i:is|are|was|were|be|(?:return|equal|print|output|give)s|to|in|of|from|by|and|or)"
_MARKUP_PATTERNS = [  # Each capturing group is markup.
    rf"{_OPENING}(\*\*\*?)(?![\s*])(?:[^*\n]|\*(?!\*))++{_CLOSING}(\1)(?![\w*(])",
    rf"{_OPENING}(\*)(?![\s*).,/])[^*\n]++{_CLOSING}(\*)(?![\w*(])",
    rf"{_OPENING}(__)(?![\s_]|[a-z][a-z\d_]{{1,30}}__)(?:[^_\n]|_(?!_))++{_CLOSING}(__)(?![\w(])",
    r"(?m)^([ \t]*+(?:[*•]|#{1,6}|-(?! +\.?\d))[ \t]++)(?=.*[\w`])",
    rf"(?:{_VALUE_CUE}) ?{_CITATIONS}|((?:(?<=[\w.,;!?)%\"”`]) |(?<=\S\*) |(?<=[.,;!?])|(?<=[^\s*]\*\*))"
    rf"{_CITATIONS})(?![\w(\]])|{_CITATIONS}",
]


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The sentences of an answer outside its thoughts, as character ranges of the user's string."""

    sentences: Ranges
    kinds: tuple[SentenceKind, ...]
    thoughts: Ranges

    @property
    def is_refusal(self) -> bool:
        return "refusal" in self.kinds and "claim" not in self.kinds


@dataclass(frozen=True, eq=False)
class Claims:
    """The claims of an answer as one `text`, whose character `i` is at `source_indices[i]` in the answer."""

    text: str
    source_indices: Int[np.ndarray, " character"]
    segmentation: Segmentation

    def map_to_answer(self, ranges: Ranges) -> Ranges:
        """Convert `[start, end)` ranges of `text` to ranges of the answer. An empty range stays empty."""
        ends = np.r_[0, self.source_indices + 1][ranges[:, 1]]
        starts = np.r_[self.source_indices, np.iinfo(np.int64).max][ranges[:, 0]]
        return np.stack([np.minimum(starts, ends), ends], axis=1)

    def map_from_answer(self, offsets: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
        """Convert offsets or ranges of the answer to those of `text`. A removed range becomes empty."""
        return self.source_indices.searchsorted(offsets)


def segment_answer(answer: str) -> Segmentation:
    """Split `answer` into sentences and classify each. A doubtful sentence is a claim, and so is code."""
    thoughts = find_thoughts(answer)
    sentences: list[tuple[int, int]] = []
    kinds: list[SentenceKind] = []
    for offset, part_end in _invert_ranges(thoughts, len(answer)):
        part, fence_count, previous_start = answer[offset:part_end], 0, 0
        for start, end in find_sentences(part).tolist():
            fence_count += part.count("```", previous_start, start)
            previous_start = start
            sentences.append((offset + start, offset + end))
            kinds.append("claim" if fence_count % 2 else classify_sentence(part[start:end]))
    if len(sentences) == 1 and _AFFIRMATION.fullmatch(answer, *sentences[0]):
        kinds = ["claim"]
    return Segmentation(_to_ranges(sentences), tuple(kinds), _to_ranges(thoughts))


def extract_claims(answer: str) -> Claims:
    """Remove the thoughts, refusals, courtesies and markup of `answer`. Other text is unchanged."""
    segmentation = segment_answer(answer)
    plain_indices = np.flatnonzero(~_find_markup(answer, segmentation.thoughts))
    plain = "".join(answer[index] for index in plain_indices.tolist())
    is_claim = np.array([kind == "claim" for kind in segmentation.kinds], dtype=bool)
    removed = plain_indices.searchsorted(np.r_[segmentation.sentences[~is_claim], segmentation.thoughts])
    if not len(removed):
        return Claims(plain, plain_indices, segmentation)
    text: list[str] = []
    indices, gaps = [], []
    for start, end in _invert_ranges(sorted(removed.tolist()), len(plain)):
        part = plain[start:end]
        if not any(map(str.isalnum, part)):
            gaps.append(part)
            continue
        first, last = end - len(part.lstrip()), start + len(part.rstrip())
        if text:  # One separator replaces the removed text, and keeps a line or paragraph break.
            line_breaks = max(gap.count("\n") for gap in [*gaps, plain[start:first]])
            separator = "\n" * min(line_breaks, 2) or " "
            text.append(separator)
            indices.append(range(first - len(separator), first))
        text.append(plain[first:last])
        indices.append(range(first, last))
        gaps = [plain[last:end]]
    return Claims("".join(text), plain_indices[np.fromiter(chain(*indices), dtype=np.int64)], segmentation)


def is_refusal(text: str) -> bool:
    """Return whether `text` declines to answer, in English, and claims nothing.

    A hedged claim such as "I'm not sure, but it may be Sydney" is not a refusal: it can be wrong.
    """
    return segment_answer(text).is_refusal


def _find_markup(answer: str, thoughts: Ranges) -> Bool[np.ndarray, " character"]:
    """Mark emphasis markers, bullets, heading marks and citations, outside code and `thoughts`."""
    is_markup = np.zeros(len(answer), dtype=bool)
    for start, end in _invert_ranges(thoughts.tolist(), len(answer)):
        masked = _CODE.sub(lambda match: "`" * len(match[0]), answer[start:end])
        for match in (*re.finditer(pattern, masked) for pattern in _MARKUP_PATTERNS):
            for group in range(1, (match.lastindex or 0) + 1):
                is_markup[start + match.start(group) : start + match.end(group)] = True
    return is_markup


def _invert_ranges(ranges: list[tuple[int, int]], length: int) -> Iterator[tuple[int, ...]]:
    """Return the ranges of `[0, length)` before, between and after the sorted `ranges`."""
    return batched([0, *chain(*ranges), length], 2, strict=True)


def _to_ranges(ranges: list[tuple[int, int]]) -> Ranges:
    return np.array(ranges, dtype=np.int64).reshape(-1, 2)
