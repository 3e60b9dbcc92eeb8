"""The common interface of analysis results: a table, a summary sentence and a figure."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import pandas as pd

from halluscope.plots.canvas import Figure
from halluscope.plots.markup import render_card, render_note, render_table, render_tag

_MAX_DISPLAYED_ROWS = 24


@dataclass(frozen=True, eq=False, repr=False)
class TableResult(ABC):
    """A result whose other attributes and items delegate to `table`.

    Attributes:
        table: The data.
        summary: The conclusion, in one sentence.
    """

    table: pd.DataFrame
    summary: str

    @abstractmethod
    def plot(self) -> Figure:
        """Plot `table`."""

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, key: Any) -> Any:
        return self.table[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "table":
            raise AttributeError(name)
        return getattr(self.table, name)

    def __repr__(self) -> str:
        rows = self.table.to_string(index=False, max_rows=_MAX_DISPLAYED_ROWS, float_format="{:z.3f}".format)
        return f"{rows}\n\n{self.summary}"

    def _repr_html_(self) -> str:
        parts = [render_table(self.table.head(_MAX_DISPLAYED_ROWS))]
        if len(self) > _MAX_DISPLAYED_ROWS:
            parts.append(render_note(f"The first {_MAX_DISPLAYED_ROWS} of {len(self):,} rows of .table."))
        return render_card(*parts, render_tag("p", self.summary))
