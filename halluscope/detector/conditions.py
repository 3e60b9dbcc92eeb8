"""The inputs that a calibration group covers, and the choice of groups from a training set."""

import copy
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Int

from halluscope.data import Example, Examples
from halluscope.detector.calibration import Mask
from halluscope.detector.inputs import get_passage, get_scored_text

type PassageKind = Literal["prose", "record"]
type AnswerKind = Literal["text", "yes_no"]

_RECORD_KEY = re.compile(r"""["']\w[^"'\n]{0,40}["']\s*:""")
_MIN_RECORD_KEY_COUNT, _MAX_CHARACTERS_PER_KEY = 2, 400
_YES_OR_NO = re.compile(r"[\W_]*(yes|no)[\W_]*", re.IGNORECASE)
_TAG_OR_CITATION = re.compile(r"</?\w+>|\[\d+\]")
_MIN_GROUP_SIZES = {False: 120, True: 30}  # Answers of each label, for a calibration group of their own.
_MIN_SHORT_PASSAGE_COUNT = 30
_MIN_KIND_COUNT, _MIN_KIND_FRACTION = 20, 0.1  # A kind of passage that reaches either is covered.
_LENGTH_FACTOR = 4  # Widens the range of the training answers' lengths in both directions.
_MAX_IGNORED_MIN_LENGTH, _LOWEST_MAX_LENGTH = 20, 300


@dataclass(frozen=True)
class InputCondition:
    """Lengths are inclusive character counts, and None accepts any length or kind.

    An input without a passage has a passage length of 0. The answer's length and kind are those of its
    claims: "yes_no" is a bare yes or no, and "text" is any other answer.
    """

    min_passage_length: int = 0
    max_passage_length: int | None = None
    passage_kind: PassageKind | None = None
    min_answer_length: int = 0
    max_answer_length: int | None = None
    answer_kind: AnswerKind | None = None

    def compare_with(self, passage: str, claims: str) -> tuple[bool, bool, bool, bool]:
        """Whether each property matches, in order of importance."""
        return (
            _is_in_range(len(passage), self.min_passage_length, self.max_passage_length),
            self.answer_kind is None or self.answer_kind == detect_answer_kind(claims),
            self.passage_kind is None or detect_passage_kind(passage) in (None, self.passage_kind),
            _is_in_range(len(claims), self.min_answer_length, self.max_answer_length),
        )


def detect_passage_kind(passage: str) -> PassageKind | None:
    """A record is JSON or a Python literal, which is recognized by the density of its quoted keys."""
    if not passage:
        return None
    min_key_count = max(_MIN_RECORD_KEY_COUNT, len(passage) / _MAX_CHARACTERS_PER_KEY)
    return "record" if "{" in passage and len(_RECORD_KEY.findall(passage)) >= min_key_count else "prose"


def detect_answer_kind(claims: str) -> AnswerKind:
    return "yes_no" if _YES_OR_NO.fullmatch(_TAG_OR_CITATION.sub("", claims)) else "text"


def describe_input(example: Example) -> str:
    """A phrase such as "with a record", which completes "an answer"."""
    phrases = {None: "without a passage", "prose": "with a passage", "record": "with a record"}
    phrase = phrases[detect_passage_kind(get_passage(example))]
    is_yes_or_no = detect_answer_kind(get_scored_text(example.answer).text) == "yes_no"
    return f"of a bare yes or no {phrase}" if is_yes_or_no else phrase


def assign_group(conditions: Mapping[str, InputCondition], example: Example) -> tuple[str, bool]:
    """Return the first group that covers `example` and True, or else the closest group and False."""
    passage, claims = get_passage(example), get_scored_text(example.answer).text
    matches = {name: condition.compare_with(passage, claims) for name, condition in conditions.items()}
    name = max(matches, key=matches.__getitem__)
    return name, all(matches[name])


def split_rows_by_group(
    conditions: Mapping[str, InputCondition], examples: Sequence[Example]
) -> dict[str, Int[np.ndarray, " row"]]:
    """Return the rows that each group covers."""
    assignments = [assign_group(conditions, example) for example in examples]
    return {name: np.flatnonzero([pair == (name, True) for pair in assignments]) for name in conditions}


def select_group_conditions(examples: Examples) -> dict[str, InputCondition]:
    """Separate passages, then bare yes or no answers, then records, where both parts are large enough."""
    broad_conditions = _split_by_passage_length(examples)
    conditions: dict[str, InputCondition] = {}
    for name, rows in split_rows_by_group(broad_conditions, examples).items():
        condition, members, subgroups = broad_conditions[name], examples[rows], {}
        yes_or_no = copy.replace(condition, answer_kind="yes_no")
        min_length = max(1, condition.min_passage_length)
        record = copy.replace(condition, passage_kind="record", min_passage_length=min_length)
        for kind, subcondition in {"yes or no": yes_or_no, "record": record}.items():
            is_covered = _find_covered_rows(subcondition, members)
            if _can_form_group(members[is_covered]) and _can_form_group(members[~is_covered]):
                subgroups[f"{name} ({kind})"] = narrow_condition(subcondition, members[is_covered])
                members = members[~is_covered]
        conditions |= {name: narrow_condition(condition, members), **subgroups}
    return conditions


def narrow_condition(condition: InputCondition, examples: Examples) -> InputCondition:
    """Restrict `condition` to the kinds and lengths of input that are common in `examples`."""
    counts = Counter(detect_passage_kind(get_passage(example)) for example in examples)
    min_count = min(_MIN_KIND_COUNT, _MIN_KIND_FRACTION * len(examples))
    kinds = [kind for kind in counts if kind and counts[kind] >= min_count]
    claims = [get_scored_text(example.answer).text for example in examples]
    shortest, longest = np.quantile(list(map(len, claims)), [0.01, 0.99])
    min_length = int(shortest / _LENGTH_FACTOR)
    narrowed = InputCondition(
        min_passage_length=max(condition.min_passage_length, 1 if counts[None] < min_count else 0),
        max_passage_length=condition.max_passage_length if kinds else 0,
        passage_kind=kinds[0] if len(kinds) == 1 else None,
        min_answer_length=min_length if min_length > _MAX_IGNORED_MIN_LENGTH else 0,
        max_answer_length=max(_LOWEST_MAX_LENGTH, int(longest * _LENGTH_FACTOR)),
        answer_kind=Counter(map(detect_answer_kind, claims)).most_common(1)[0][0],
    )
    # A class that consists of uncommon input must stay, since a calibration requires both.
    return narrowed if len(set(examples.labels[_find_covered_rows(narrowed, examples)])) == 2 else condition


def _split_by_passage_length(examples: Examples) -> dict[str, InputCondition]:
    """Many passages that are shorter than any with spans are another data set.

    One set of weights cannot suit both, so they join the answers without a passage, if enough others remain.
    """
    lengths = np.array([len(get_passage(example)) for example in examples])
    shortest = max(1, int(min(lengths[[bool(example.spans) for example in examples]], default=0)))
    short_count = ((lengths > 0) & (lengths < shortest)).sum()
    for min_length in [shortest, 1] if short_count >= _MIN_SHORT_PASSAGE_COUNT else [1]:
        is_long = lengths >= min_length
        if _can_form_group(examples[is_long]) and _can_form_group(examples[~is_long]):
            return {
                "without a passage": InputCondition(max_passage_length=min_length - 1),
                "with a passage": InputCondition(min_passage_length=min_length),
            }
    return {"all": InputCondition()}


def _can_form_group(examples: Examples) -> bool:
    return all((examples.labels == label).sum() >= size for label, size in _MIN_GROUP_SIZES.items())


def _find_covered_rows(condition: InputCondition, examples: Examples) -> Mask:
    return np.array([assign_group({"": condition}, example)[1] for example in examples], dtype=bool)


def _is_in_range(value: int, minimum: int, maximum: int | None) -> bool:
    return minimum <= value and (maximum is None or value <= maximum)
