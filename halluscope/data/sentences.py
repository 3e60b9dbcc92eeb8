"""Sentence boundaries, as character ranges of the user's own string."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from jaxtyping import Int
lazy from sentencex import get_sentence_boundaries

Ranges = Int[np.ndarray, "range 2"]  # `[start, end)` character offsets

# A line break before a lowercase letter is a hard wrap. Any other ends a heading or a list item.
_LINE_END = re.compile(r"[\r\n](?!\s*[a-z])")
_LIST_NUMBER = re.compile(r"\W*\d+\. *")
_FIELD_SEPARATOR, _ENCLOSING_MARK = re.compile(r""", (?=["'{])"""), re.compile(r"""["'“”()\[\]{}]""")
_MAX_SENTENCE_LENGTH = 400
_WORD = re.compile(r"\w")


def find_sentences(text: str, boundaries: Sequence[int] = ()) -> Ranges:
    """Return the range of each sentence that has a word, without surrounding whitespace.

    Args:
        text: The text to split.
        boundaries: Offsets that no sentence crosses, such as the start of each passage.
    """
    edges = {0, len(text), *boundaries, *(match.end() for match in _LINE_END.finditer(text))}
    ranges = []
    for offset, line_end in pairwise(sorted(edges)):
        start = offset
        for end in _find_sentence_ends(text[offset:line_end], offset):
            content = text[start:end]
            if end < line_end and _LIST_NUMBER.fullmatch(content):
                continue
            if _WORD.search(content):
                ranges.append((end - len(content.lstrip()), start + len(content.rstrip())))
            start = end
    return np.array(ranges, dtype=np.int64).reshape(-1, 2)


def _find_sentence_ends(line: str, offset: int) -> Iterator[int]:
    """The segmenter keeps a quotation or a JSON record whole, so a long one is segmented again, unquoted."""
    for sentence in get_sentence_boundaries("en", line):
        parts, start = [sentence], offset
        if len(sentence["text"]) > _MAX_SENTENCE_LENGTH:
            unquoted = _ENCLOSING_MARK.sub(" ", _FIELD_SEPARATOR.sub("\n\n", sentence["text"]))
            parts, start = get_sentence_boundaries("en", unquoted), offset + sentence["start_index"]
        yield from (start + part["end_index"] for part in parts)


def find_answer_sentences(answer: str, offsets: Ranges) -> Ranges:
    """Return at least one sentence of the part of `answer` that the tokens at `offsets` cover."""
    start = offsets[0, 0]  # A reasoning model's thoughts precede the tokens.
    sentences = start + find_sentences(answer[start:])
    return sentences if len(sentences) else np.array([[start, len(answer)]])


def assign_to_sentences(ends: Int[np.ndarray, " token"], sentences: Ranges) -> Int[np.ndarray, " token"]:
    """Return the index of the sentence in which, or after which, each token ends."""
    return (sentences[:, 0].searchsorted(ends) - 1).clip(0)
