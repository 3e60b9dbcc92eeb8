"""One canonical form for texts that look the same, so that they score the same."""

import re
import unicodedata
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
