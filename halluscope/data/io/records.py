"""The types that the readers share."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from halluscope.data.example import Example
from halluscope.data.io.schema import Columns, format_names
from halluscope.errors import HalluscopeError


class Record(NamedTuple):
    """The cells of an input row, by column name. An unreadable row has an `error` and keeps its position."""

    where: str
    cells: dict[str, Any]
    error: str | None = None
    example: Example | None = None  # Set if the input row was an `Example`.


@dataclass
class ReadOptions:
    """The arguments of `load_examples` that the readers need. `applied` names those that a reader used."""

    columns: Columns
    encoding: str | None = None
    config: str | None = None
    split: str | None = None
    streaming: bool = False
    applied: set[str] = field(default_factory=set)

    def select_split(self, names: list[str], source: str, noun: str) -> str:
        """Return the requested one of a source's splits, sheets or parts, or its only one."""
        self.applied.add("split")
        if self.split in names or (self.split is None and len(names) == 1):
            return self.split or names[0]
        cause = f"has several {noun}" if self.split is None else f"has no {self.split!r} among its {noun}"
        raise HalluscopeError(
            f"{source} {cause}: {format_names(names)}. Select one with --split NAME (in Python, split=)."
        )
