"""A data set: examples in order, with their splits and contrastive pairs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from html import escape
from itertools import product
from pathlib import PurePath
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from halluscope.data import splits
from halluscope.data.example import FIELDS, Example, LinkKeys, compute_link_keys, example_to_row
from halluscope.data.splits import Ids, Labels, SplitRule
from halluscope.errors import InputError

_CLASS_NAMES = ("truthful", "hallucinated")


class Pair(NamedTuple):
    """Two answers to the same question."""

    truthful: Example
    hallucinated: Example


class Examples(Sequence[Example]):
    """An immutable list of examples. Index it like a NumPy array, and combine two with `+`.

    Args:
        examples: The rows.
        dropped: The number of answers that were omitted because the source lists them as true and false.
        rule: The rule of the split that produced these rows. By default it is derived from the rows.
    """

    def __init__(
        self, examples: Iterable[Example] = (), *, dropped: int = 0, rule: SplitRule | None = None
    ) -> None:
        self._rows, self.dropped, self.rule = tuple(examples), dropped, rule
        for row in self._rows:
            if not isinstance(row, Example):
                raise InputError(f"Expected an Example, not {type(row).__name__}. Use load_examples.")

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Example]:
        return iter(self._rows)

    @overload
    def __getitem__(self, index: int | np.integer) -> Example: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | NDArray[Any] | pd.Series) -> Examples: ...
    def __getitem__(self, index: Any) -> Example | Examples:
        if isinstance(index, int | np.integer):
            return self._rows[index]
        if isinstance(index, str):
            raise InputError(f"Examples are indexed by row. For a column, use .to_pandas()[{index!r}].")
        if isinstance(index, slice):
            return Examples(self._rows[index], rule=self.rule)
        indices = np.arange(len(self))[np.asarray(index)] if len(index) else np.arange(0)
        return Examples((self._rows[i] for i in indices), rule=self.rule)

    def __add__(self, other: Examples) -> Examples:
        if not isinstance(other, Examples):
            return NotImplemented
        rule = self.rule if self.rule == other.rule else None
        return Examples(self._rows + other._rows, dropped=self.dropped + other.dropped, rule=rule)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Examples) and self._rows == other._rows

    @property
    def labels(self) -> Labels:
        """1 for hallucinated, 0 for truthful and NaN for unlabelled."""
        return np.array([row.hallucinated for row in self], dtype=np.float64)

    @property
    def question_ids(self) -> Ids:
        """Equal for rows with the same `question_key`."""
        return self._question_ids.copy()

    @property
    def group_ids(self) -> Ids:
        """Equal for rows that stay together in cross-validation and resampling, and in every split."""
        return self._fold_groups[1].copy()

    @cached_property
    def link_keys(self) -> frozenset[str]:
        """The keys that link rows. An example is held out from this set if it has none of them."""
        rule = self.rule or self._holdout_groups[0]
        return frozenset({*rule.select_links(keys) for keys in self._row_keys})

    @property
    def split_rule(self) -> str:
        """One sentence that names the rule of the split that produced this set, or that `split` will use."""
        return (self.rule or self._holdout_groups[0]).describe()

    @property
    def source_names(self) -> list[str]:
        """The files and datasets that the rows were read from, without their directories."""
        sources = dict.fromkeys(row.where.partition(" of ")[2] for row in self)
        # The location of an in-memory row is a phrase, such as "row 1 of the DataFrame".
        return [PurePath(source).name for source in sources if source and not source.startswith("the ")]

    def split(self, test_size: float = 0.2, seed: int = 0) -> tuple[Examples, Examples]:
        """Return `(train, test)`, each in the original order, with no linked rows on different sides.

        Args:
            test_size: The fraction of rows to hold out.
            seed: The seed of the assignment.
        """
        if not 0 <= test_size < 1:
            raise InputError(f"test_size must be a fraction in [0, 1), got {test_size}.")
        if test_size == 0:
            return self[:], Examples()
        rule, group_ids = self._holdout_groups
        parts = splits.assign_stratified_groups(group_ids, self.labels, [1 - test_size, test_size], seed)
        return self._partition(parts == 1, rule)

    def folds(self, k: int = 5, seed: int = 0) -> Ids:
        """Return each row's fold, from 0 to `k - 1`. Groups stay whole and classes roughly balanced.

        Args:
            k: The number of folds.
            seed: The seed of the assignment.
        """
        if k < 2:
            raise InputError(f"Cross-validation needs at least 2 folds, got {k}.")
        return splits.assign_stratified_groups(self.group_ids, self.labels, [1 / k] * k, seed)

    def split_folds(self, k: int = 5, seed: int = 0) -> list[tuple[Examples, Examples]]:
        """Return `(train, test)` for each of `folds(k, seed)`, as `split` does for one holdout."""
        folds = self.folds(k, seed)
        return [self._partition(folds == fold, self._fold_groups[0]) for fold in range(k)]

    def select_labelled(self) -> Examples:
        """Return the rows that have a label. Both classes must be among them."""
        labels = self.labels
        if np.isnan(labels).all():
            raise InputError("The examples have no labels. Add a column named `hallucinated`.")
        for label, name in enumerate(_CLASS_NAMES):
            if label not in labels:
                raise InputError(f"There is only one class: none of the {len(self):,} examples is {name}.")
        return self[~np.isnan(labels)] if np.isnan(labels).any() else self

    def assign_training_folds(self, seed: int = 0) -> Ids:
        """Return the five folds of the labelled rows, or raise if they are too few to fit a detector."""
        labelled = self.select_labelled()
        folds = labelled.folds(5, seed)
        for label, name in enumerate(_CLASS_NAMES):
            if (fold_count := len(set(folds[labelled.labels == label]))) < 3:
                raise InputError(
                    f"Too few questions have a {name} answer: cross-validation needs them in at least 3 of "
                    f"its 5 folds, and they are in {fold_count}."
                )
        return folds

    def pairs(self) -> list[Pair]:
        """Return every combination of a truthful and a hallucinated answer to the same question."""
        answers: dict[int, tuple[list[Example], list[Example]]] = defaultdict(lambda: ([], []))
        for question_id, row in zip(self.question_ids.tolist(), self, strict=True):
            if row.hallucinated is not None:
                answers[question_id][int(row.hallucinated)].append(row)
        return [Pair(*pair) for classes in answers.values() for pair in product(*classes)]

    def to_pandas(self) -> pd.DataFrame:
        """Return a row for each example, which `load_examples` reads back. Unused columns are omitted."""
        rows = [example_to_row(row) for row in self]
        used = {**row for row in rows}
        fields = [name for name in FIELDS if name in used or name in ("question", "answer", "hallucinated")]
        names = dict.fromkeys([*fields, *used])
        return pd.DataFrame({name: [row.get(name) for row in rows] for name in names})

    def __repr__(self) -> str:
        return f"Examples({self._summarize()})"

    def _repr_html_(self) -> str:
        table = self[:5].to_pandas().map(_truncate_cell).to_html(border=0)
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(self._summarize())}</p>{table}</div>'

    @cached_property
    def _question_ids(self) -> Ids:
        return splits.factorize(row.question_key for row in self)

    @cached_property
    def _row_keys(self) -> list[LinkKeys]:
        return list(map(compute_link_keys, self))

    @cached_property
    def _holdout_groups(self) -> tuple[SplitRule, Ids]:
        return splits.select_rule(self._row_keys, self.labels, splits.HOLDOUT, self.rule)

    @cached_property
    def _fold_groups(self) -> tuple[SplitRule, Ids]:
        return splits.select_rule(self._row_keys, self.labels, splits.CROSS_VALIDATION, self.rule)

    def _partition(self, is_test: NDArray[np.bool_], rule: SplitRule) -> tuple[Examples, Examples]:
        return Examples(self[~is_test], rule=rule), Examples(self[is_test], rule=rule)

    def _summarize(self) -> str:
        labels = self.labels
        counts = {
            "hallucinated": (labels == 1).sum(),
            "truthful": (labels == 0).sum(),
            "unlabelled": np.isnan(labels).sum(),
            "dropped as both true and false": self.dropped,
        }
        total = f"{len(self):,} answers to {len(np.unique(self.question_ids)):,} questions"
        return ", ".join([total, *(f"{count:,} {name}" for name, count in counts.items() if count)])


def find_marked_rows(examples: Examples, column: str) -> NDArray[np.bool_]:
    """Return whether each example's extra `column` is true, also as the text that a saved file has."""
    return np.array([str(row.extra.get(column)).lower() == "true" for row in examples], dtype=bool)


def _truncate_cell(value: object) -> str:
    text = str(value)
    return text if len(text) <= 120 else text[:119] + "…"
