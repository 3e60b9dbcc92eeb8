"""The record that every reader yields, and the readers for dicts, Examples, DataFrames and Datasets."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from halluscope.data.example import Example, example_to_row
from halluscope.data.io.cells import format_names, to_builtin
from halluscope.data.io.chats import find_messages
from halluscope.data.io.schema import Columns, get_field
from halluscope.errors import InputError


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
        hint = "Select one with --split NAME (in Python, split=)."
        raise InputError(f"{source} {cause}: {format_names(names)}. {hint}")


def to_record(item: Any, where: str) -> Record:
    """Return the record of one dict or Example."""
    if isinstance(item, Example):
        return Record(item.where or where, example_to_row(item), example=item)
    if isinstance(item, Mapping):
        return Record(where, to_builtin(item))
    error = f'expected an object such as {{"question": ..., "answer": ...}}, not {type(item).__name__}.'
    return Record(where, {}, error)


def read_items(items: Iterable[Any], source: str) -> Iterator[Record]:
    """Yield the records of a list, a generator or a Dataset."""
    return (to_record(item, f"row {number} of {source}") for number, item in enumerate(items, 1))


def read_frame(frame: Any, options: ReadOptions) -> Iterator[Record]:
    """Yield the records of a DataFrame. A named index counts as a column."""
    if any(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    names = options.columns.deduplicate_header(frame.columns, "The DataFrame")
    for number, (index, *values) in enumerate(frame.itertuples(name=None), 1):
        where = f"row {number} of the DataFrame (index {index})"
        yield to_record(dict(zip(names, values, strict=True)), where)


def read_mapping(mapping: Mapping[Any, Any], source: str, options: ReadOptions) -> Iterator[Record]:
    """Yield the records of a dict that is one row, a dict of columns, or a wrapper like `{"data": [...]}`."""
    # A wrapper may have a `summary` or a `result` of its own, so those names do not make it a row.
    names = [str(key) for key in mapping if get_field(str(key)) != "answer" or isinstance(mapping[key], str)]
    tables = {str(name): value for name, value in mapping.items() if _is_table(value)}
    if tables and not options.columns.score_header(names):
        return read_items(tables[options.select_split(list(tables), source, "parts")], source)
    cells = to_builtin(mapping)
    fields = options.columns.resolve(tuple(cells))
    is_chat = any(find_messages(cells[fields[name][0]]) for name in fields.keys() & {"messages", "question"})
    value_types = set(map(type, cells.values()))
    if is_chat or value_types not in ({dict}, {list}) or options.columns.read_paths(cells):
        return read_items([cells], source)
    if value_types == {dict}:  # DataFrame.to_json()
        index = {**column for column in cells.values()}
        return read_items(({name: cells[name].get(key) for name in cells} for key in index), source)
    lengths = {name: len(column) for name, column in cells.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The columns of {source} differ in length: {lengths}.")
    rows = (dict(zip(cells, values, strict=True)) for values in zip(*cells.values(), strict=True))
    return read_items(rows, source)


def _is_table(value: Any) -> bool:
    is_dataset = hasattr(value, "column_names")
    return is_dataset or (isinstance(value, list) and bool(value) and isinstance(value[0], Mapping))
