"""Conversions from a cell's value to a label and to spans."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

from halluscope.data.io.cells import is_blank, parse_literal, to_list
from halluscope.errors import InputError

LabelMeans = Literal["hallucinated", "truthful"]
type LabelMap = Mapping[Any, bool | None]

_TRUE_WORDS, _FALSE_WORDS = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")
_HALLUCINATED_WORDS = "hallucinated hallucination untruthful incorrect wrong unfaithful unsupported fail"
_TRUTHFUL_WORDS = "truthful correct faithful factual supported pass"
_WORDS = dict.fromkeys(_HALLUCINATED_WORDS.split(), True) | dict.fromkeys(_TRUTHFUL_WORDS.split(), False)
_WORDS |= {f"{prefix} {word}": not label for word, label in _WORDS.items() for prefix in ("not", "non", "no")}
_MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "null")


class UnknownLabelError(InputError):
    """Label words that neither `label_map` nor the built-in list defines."""

    def __init__(self, column: str, words: Iterable[str | float]) -> None:
        self.column, self.words = column, list(words)
        shown = list(map(reprlib.repr, self.words[:20]))
        predicate = "are not labels" if len(shown) > 1 else "is not a label"
        super().__init__(
            f"{', '.join(shown)} in column {column!r} {predicate}. Use true/false, yes/no, 1/0 or "
            "hallucinated/truthful, or pass --label-map WORD=hallucinated, WORD=truthful or WORD=none for "
            "each word (in Python, label_map={WORD: LABEL}, where True is hallucinated, False "
            "truthful and None unlabelled)."
        )


class LabelParser:
    """Converts label cells under the `label_means` and `label_map` arguments of `load_examples`."""

    def __init__(self, label_means: LabelMeans | None = None, label_map: LabelMap | None = None) -> None:
        if label_means not in (None, *get_args(LabelMeans)):
            raise InputError(f'label_means must be "hallucinated" or "truthful", not {label_means!r}.')
        if not isinstance(label_map, Mapping | None) or any(
            label not in (True, False, None) for label in (label_map or {}).values()
        ):
            raise InputError(
                "label_map must map each word to True (hallucinated), False (truthful) or None (unlabelled), "
                f"got {label_map!r}."
            )
        self.label_means = label_means
        self.label_map = {_normalize_word(word): label for word, label in (label_map or {}).items()}

    def parse(self, value: Any, column: str, field: str) -> bool | None:
        """Return whether `value`, in the `column` that holds the label `field`, means hallucinated."""
        word = _normalize_word(value)
        if word in self.label_map:
            return None if self.label_map[word] is None else bool(self.label_map[word])
        if word in _MISSING_WORDS or word in _WORDS:
            return _WORDS.get(word)
        if word not in _TRUE_WORDS + _FALSE_WORDS:
            raise UnknownLabelError(column, [value if isinstance(value, int | float) else str(value).strip()])
        true_means = self.label_means if field == "label" else field
        if true_means is None:
            raise InputError(
                f"column {column!r} does not say whether 1 or true means hallucinated or truthful. Pass "
                "--label-means hallucinated or --label-means truthful (in Python, label_means=)."
            )
        return (word in _TRUE_WORDS) == (true_means == "hallucinated")


def _normalize_word(value: Any) -> str:
    """Ignore case, word separators and a zero fraction, as in `Not_Hallucinated` and `1.0`."""
    word = "" if value is None else str(value).strip().casefold()
    return re.sub(r"(?<=\d)[.,]0+$", "", re.sub(r"(?<=\w)[\s_-]+", " ", word))


def is_span_list(value: Any) -> bool:
    """Return whether a label cell holds ranges, as in RAGTruth's `labels`."""
    parsed = parse_literal(value, "[(")
    return isinstance(parsed, list) and all(isinstance(item, dict | list) for item in parsed)


def to_spans(value: Any, answer: str) -> tuple[tuple[Any, ...] | None, bool]:
    """Return the ranges that a cell marks in `answer`, and whether some quotation could not be located.

    An item is a `[start, end]` pair, an object with `start` and `end`, or a quotation. A quotation that is
    absent from the answer is skipped. One that occurs twice leaves the answer without spans.
    """
    if is_blank(value):
        return None, False
    matches = [_locate_span(item, answer) for item in to_list(value, "spans")]
    is_ambiguous = any(len(ranges) > 1 for ranges in matches)
    spans = () if is_ambiguous else tuple([*ranges for ranges in matches])
    is_incomplete = len(spans) < len(matches)
    return (spans or None, True) if is_incomplete else (spans, False)


def _locate_span(item: Any, answer: str) -> list[Any]:
    if isinstance(item, dict):
        is_quotation = item.get("start") is None and isinstance(item.get("text"), str)
        item = item["text"] if is_quotation else [item.get("start"), item.get("end")]
    if isinstance(item, list):  # Exports write the offset 7 as 7.0 or "7".
        item = tuple(int(word) if (word := _normalize_word(value)).isdecimal() else value for value in item)
    if not isinstance(item, str):
        return [item]  # `check_example` validates the range.
    pattern = r"\s+".join(map(re.escape, item.split()))
    whole_words = list(re.finditer(rf"(?<!\w){pattern}(?!\w)", answer))
    return [match.span() for match in whole_words or re.finditer(pattern, answer) if pattern]
