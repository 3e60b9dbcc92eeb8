"""The sentences and `<think>` blocks of a text, as character ranges of the user's own string."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from jaxtyping import Int
lazy from sentencex import get_sentence_boundaries

Ranges = Int[np.ndarray, "range 2"]  # `[start, end)` character offsets

# A line break before a lowercase letter is a hard wrap. Any other ends a heading or a list item.
_LINE_END = re.compile(r"[\r\n]\s*+(?P<wrapped>(?=[a-z]))?")
_LIST_NUMBER = re.compile(r"\W*+\d++\.")
_FIELD_SEPARATOR, _ENCLOSING_MARK = re.compile(r""", (?=["'{])"""), re.compile(r"""["'“”()\[\]{}]""")
_MAX_SENTENCE_LENGTH = 400
_WORD, _NON_SPACE = re.compile(r"\w"), re.compile(r"\S")
# The segmenter ends a sentence before its closing emphasis, and before an emoji that belongs to it.
_SENTENCE_SUFFIX = re.compile(
    r"(?<!\s)(?:[*_~]++(?!\w))?(?: ?[\u200d\ufe0f\u263a\u2764\U0001f300-\U0001faff])*+"
)
_UNICODE_SPACE = re.compile(r"[^\S\x00-\x7f]")  # The segmenter can panic on a multibyte space.
_WINDOW_LENGTH = 20_000  # The segmenter is quadratic in the number of quotations that it receives.
_MARKER = re.compile(r"</?think>|^[ \t]*```", re.MULTILINE)
_QUOTED_TAG = re.compile(r"""(?<=[`"'“‘])</?think>[`"'”’]|(?<=`)</?think>|</think>`(?!`)""")
_SENTENCE_INITIAL_TAG = re.compile(r"(?:^|(?<=[.!?>\ufeff]))[ \t]*+<think>", re.MULTILINE)
# These are words of a sentence, as in "<think> opens the block" and "It ends with </think>."
_MENTIONED_OPENING_TAG = re.compile(r"<think>(?: [a-z(]|(?:\.\.\.|…)</think> [a-z])")
_MENTIONED_CLOSING_TAG = re.compile(
    r"(?<=[\w,:] |.\()</think>(?: [a-z(]|[.,;:)]|\s*+\Z)|(?:\A|(?<=\.\.\.)|(?<=…))</think> [a-z]"
)


def find_sentences(text: str, boundaries: Sequence[int] = ()) -> Ranges:
    """Return the range of each sentence that has a word, without surrounding whitespace.

    No sentence crosses one of the offsets in `boundaries`, such as the start of each passage.
    """
    line_ends = (match.start() + 1 for match in _LINE_END.finditer(text) if match["wrapped"] is None)
    ranges = []
    for offset, line_end in pairwise(sorted({0, len(text), *boundaries, *line_ends})):
        start = offset
        for segment_end in _find_sentence_ends(text[offset:line_end], offset):
            end = start + len(text[start:segment_end].rstrip())
            if suffix := _SENTENCE_SUFFIX.match(text, end, line_end):
                end = suffix.end()
            content = text[start:end]
            if _LIST_NUMBER.fullmatch(content) and _NON_SPACE.search(text, end, line_end):
                continue
            if _WORD.search(content):
                ranges.append((end - len(content.lstrip()), end))
            start = max(end, segment_end)
    return np.array(ranges, dtype=np.int64).reshape(-1, 2)


def _find_sentence_ends(line: str, offset: int) -> Iterator[int]:
    """The segmenter keeps a quotation or a JSON record whole, so a long one is segmented again, unquoted."""
    for start, end in pairwise([0, *_segment_text(line)]):
        if end - start > _MAX_SENTENCE_LENGTH:
            unquoted = _ENCLOSING_MARK.sub(" ", _FIELD_SEPARATOR.sub("\n\n", line[start:end]))
            yield from (offset + start + part_end for part_end in _segment_text(unquoted))
        else:
            yield offset + end


def _segment_text(text: str) -> Iterator[int]:
    """Yield the segmenter's sentence ends. Each window starts at the previous one's last sentence."""
    text, start = _UNICODE_SPACE.sub(" ", text), 0
    while start < len(text):
        window = text[start : start + _WINDOW_LENGTH]
        ends = [start + sentence["end_index"] for sentence in get_sentence_boundaries("en", window)]
        if start + len(window) == len(text):
            yield from [*ends[:-1], len(text)]
            return
        yield from ends[:-1]
        start = max([start + _WINDOW_LENGTH // 2, *ends[:-1]])


def assign_to_sentences(ends: Int[np.ndarray, " token"], sentences: Ranges) -> Int[np.ndarray, " token"]:
    """Return the index of the sentence in which, or after which, each token ends."""
    return (sentences[:, 0].searchsorted(ends) - 1).clip(0)


def find_thoughts(answer: str) -> list[tuple[int, int]]:
    """Return the `[start, end)` range of each thought block, with its tags.

    An unclosed block extends to the end. If the first tag is a closing one, the prompt opened the block, so
    it extends from the start. A tag in quotes, in code or in the middle of a sentence is ordinary text.
    """
    if "think>" not in answer:
        return []
    opening_ends = {match.end() for match in _SENTENCE_INITIAL_TAG.finditer(answer)}
    blocks = []
    start: int | None = 0
    # A tentative block counts only if a closing tag that is not a mere mention ends it.
    is_tentative, is_in_code = True, False
    for marker in _MARKER.finditer(answer):
        is_in_thought = start is not None and not is_tentative
        if is_in_code or marker[0].endswith("```"):
            is_in_code ^= marker[0].endswith("```") and not is_in_thought
        elif _QUOTED_TAG.match(answer, marker.start()):
            continue
        elif marker[0] == "</think>":
            is_closing = is_in_thought or not _MENTIONED_CLOSING_TAG.match(answer, marker.start())
            if start is not None and is_closing:
                blocks.append((start, marker.end()))
            start = None
        elif not is_in_thought:
            start = marker.start() if marker.end() in opening_ends else None
            is_tentative = bool(_MENTIONED_OPENING_TAG.match(answer, marker.start()))
    return blocks if start is None or is_tentative else [*blocks, (start, len(answer))]
