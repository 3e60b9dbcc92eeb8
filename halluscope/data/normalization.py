"""Canonical forms and hash keys of texts, so that texts that look the same are scored and split alike."""

import hashlib
import re
import unicodedata
from functools import lru_cache
from itertools import islice

import numpy as np
from jaxtyping import Int

_ZERO_WIDTH = "\u00ad\u200b\u2060\ufeff"
_BLANK = rf"[\s{_ZERO_WIDTH}]"
_INLINE_BLANK = rf"(?:[^\S\r\n]|[{_ZERO_WIDTH}])"
# The lookbehinds start a match only at the start of a run, which keeps the search linear.
_REMOVED = re.compile(
    rf"\A{_BLANK}++|(?<!{_BLANK}){_BLANK}++\Z|(?<!{_INLINE_BLANK}){_INLINE_BLANK}++(?=[\r\n])"
    rf"|\r(?=\n)|[{_ZERO_WIDTH}]"
)
_SPACES = "\u00a0\u1680\u202f\u205f" + "".join(map(chr, range(0x2000, 0x200B)))
_REPLACED = str.maketrans(dict.fromkeys(_SPACES, " ") | {"\r": "\n"})
_DASH = re.compile("[\u2010-\u2015\u2212]")
_SPACE_OUTSIDE_NUMBERS = re.compile(r"(?<!\d) | (?!\d)")
# Operators, brackets and symbols carry meaning, so they are not listed.
_MARK = r"""[-.,;:!?¿¡'"`‘’‚‛ʼ“”„«»‹›。、「」『』؟،؛।]"""
# Group 1 is retained: a separator between digits, a minus sign, and the operator "!=".
_PUNCTUATION = re.compile(rf"((?<=\d){_MARK}++(?=\d)|-(?=\d)|!(?==))|{_MARK}")


def normalize_text(text: str) -> str:
    """Return `text` in NFC, with `\\n` line endings and ASCII spaces.

    Surrounding whitespace, whitespace at the end of a line and zero-width characters are removed.
    """
    return unicodedata.normalize("NFC", _REMOVED.sub("", text).translate(_REPLACED))


def map_normalized_offsets(text: str, offsets: Int[np.ndarray, " offset"]) -> Int[np.ndarray, " offset"]:
    """Convert end offsets in `normalize_text(text)` to end offsets in `text`.

    An offset inside a grapheme that normalization changed moves to the end of that grapheme.
    """
    if normalize_text(text) == text:
        return offsets
    is_kept = np.ones(len(text), dtype=bool)
    for match in _REMOVED.finditer(text):
        is_kept[match.start() : match.end()] = False
    kept_ends = iter((np.flatnonzero(is_kept) + 1).tolist())
    source_ends = [0]
    for grapheme in map(str, unicodedata.iter_graphemes(_REMOVED.sub("", text).translate(_REPLACED))):
        ends = list(islice(kept_ends, len(grapheme)))
        composed = unicodedata.normalize("NFC", grapheme)
        source_ends += ends if composed == grapheme else ends[-1:] * len(composed)
    return np.take(source_ends, offsets, mode="clip")


def hash_values(*values: str) -> str:
    """Return a 16-character digest of `values`."""
    return hashlib.blake2b(ascii(values).encode(), digest_size=8).hexdigest()


@lru_cache(maxsize=1024)
def compute_text_key(text: str | None) -> str:
    """Return a digest that ignores spacing, case, Unicode form and punctuation, or "" for blank text."""
    # NFKC would expand an acute accent that is typed as an apostrophe into a space and a combining mark.
    folded = unicodedata.normalize("NFKC", normalize_text(text or "").replace("´", "'")).casefold()
    compact = _SPACE_OUTSIDE_NUMBERS.sub("", " ".join(_DASH.sub("-", folded).split()))
    return hash_values(_PUNCTUATION.sub(r"\1", compact) or compact) if compact else ""
