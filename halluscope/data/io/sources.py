"""Conversion of any source to a stream of rows, with the options validated against it."""

import logging
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

lazy import datasets

from halluscope.data.builtin import STARTER_PATH
from halluscope.data.builtin.general import load_general_pairs
from halluscope.data.example import Example
from halluscope.data.io.files import is_file_name, read_file, read_standard_input
from halluscope.data.io.labels import LabelParser
from halluscope.data.io.layouts import Row
from halluscope.data.io.records import ReadOptions, Record, read_frame, read_items, read_mapping
from halluscope.data.io.schema import format_mapping, format_names
from halluscope.data.io.validation import check_layout, describe_columns
from halluscope.errors import InputError
from halluscope.progress import show_activity

_PREVIEW_ROWS = 100  # Inspected to distinguish a wrong layout from a few invalid rows.
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_TRUTHFULQA_ID = "truthfulqa/truthful_qa"
_TRUTHFULQA_CONFIG = "generation"
_TRUTHFULQA_HINT = "\nDownload TruthfulQA.csv from https://github.com/sylinrl/TruthfulQA and pass that file."
_logger = logging.getLogger("halluscope.data")


def list_sources(source: Any) -> list[Any]:
    """Return the items of a list of sources, or a list of the one source."""
    is_list = isinstance(source, list | tuple) and source and all(map(_is_source, source))
    return list(source) if is_list else [source]


@show_activity("Opening the data")
def open_rows(
    source: Any, options: ReadOptions, labels: LabelParser | None = None, *, answered: bool = True
) -> Iterator[Row]:
    """Open a source or a list of them. An error of a whole source, such as a missing column, raises now."""
    streams, previews = [], []
    for each in list_sources(source):
        records = _read_records(each, options)
        head = list(islice(records, _PREVIEW_ROWS))
        # Combined sources need not name their columns alike.
        columns = options.columns.restrict({**Row(record, options.columns).cells for record in head})
        previews.append([Row(record, columns) for record in head])
        columns.requires_question = any(
            row.cells[name] not in (None, "")
            for row in previews[-1]
            for name in row.candidates.get("question", ())
        )
        streams.append(map(Row, chain(head, records), repeat(columns)))

    _check_options([*preview for preview in previews], options, labels)
    for preview in previews:
        if row := check_layout(preview, answered=answered):
            name = row.record.where.partition(" of ")[2]
            _logger.info("Columns of %s: %s", name, describe_columns(row, labelled=labels is not None))
    return _report_notices(chain(*streams))


def _check_options(preview: list[Row], options: ReadOptions, labels: LabelParser | None) -> None:
    """Raise for an option that applies to none of the sources."""
    for name, value in {"config": options.config, "split": options.split}.items():
        if value is not None and name not in options.applied:
            raise InputError(f"--{name} {value} does not apply: the data has no {name}s to select from.")
    if not (names := {**row.record.cells for row in preview}):
        return
    for field, column in options.columns.mapping.items():
        if not any(field in row.columns.mapping for row in preview):
            raise InputError(
                f"There is no column {column!r} to use as the {field} among {format_names(names)}."
            )
    label_fields = {row.label_field for row in preview} - {None}
    hint = f"among {format_names(names)}. Omit it, or name the column with {format_mapping('label')}."
    if labels and labels.label_means and not label_fields & {"label", labels.label_means}:
        raise InputError(
            f"--label-means {labels.label_means} describes a column named 'label', and none is in use {hint}"
        )
    if labels and labels.label_map and not label_fields:
        raise InputError(f"--label-map describes a label column, and there is none {hint}")


def _report_notices(rows: Iterator[Row]) -> Iterator[Row]:
    """Yield the rows, then warn once for each notice that their conversion recorded."""
    notices: dict[str, tuple[int, str]] = {}
    for row in rows:
        yield row
        for notice in row.notices:
            count, first = notices.get(notice, (0, row.record.where))
            notices[notice] = count + 1, first
    for notice, (count, first) in notices.items():
        message = f"{notice}: {count:,} {'row' if count == 1 else 'rows'}, starting with {first}."
        warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parents[2]),), stacklevel=2)


def _is_source(item: Any) -> bool:
    """Return whether an item of a list is a source of its own, as opposed to a row."""
    if isinstance(item, list | tuple):
        return all(isinstance(row, Mapping | Example) for row in item)
    return isinstance(item, os.PathLike | Iterable) and not isinstance(item, Mapping)


def _read_records(source: Any, options: ReadOptions) -> Iterator[Record]:
    if isinstance(source, str | os.PathLike):
        return _read_named_source(source, options)
    if hasattr(source, "itertuples"):
        return read_frame(source, options)
    if isinstance(source, Mapping):
        return read_mapping(source, "the dict", options)
    if isinstance(source, Example):
        return read_items([source], "the examples")
    if isinstance(source, Iterable) and not isinstance(source, bytes):
        return read_items(source, "the Dataset" if hasattr(source, "column_names") else "the examples")
    raise InputError(
        f"Cannot read examples from {type(source).__name__}. Pass a path, a DataFrame, a Dataset or dicts."
    )


def _read_named_source(source: str | os.PathLike[str], options: ReadOptions) -> Iterator[Record]:
    name = source if isinstance(source, str) else ""
    match name.casefold():
        case "-":
            return read_standard_input(options)
        case "starter":
            return read_file(STARTER_PATH, ReadOptions(options.columns))
        case "general":
            return read_items(load_general_pairs(), "the general set")
        case "truthfulqa":
            return _read_dataset(_TRUTHFULQA_ID, options)
    path = Path(source).expanduser()
    if os.path.exists(path):
        return _read_dataset(path, options) if path.is_dir() else read_file(path, options)
    if _HUB_ID.fullmatch(name) and not is_file_name(name):
        return _read_dataset(name, options)
    raise InputError(
        f"There is no file {str(source)[:300]!r}. Pass a path, a Hub dataset id (owner/name) or one of "
        "'starter', 'general', 'truthfulqa'."
    )


def _read_dataset(location: str | Path, options: ReadOptions) -> Iterator[Record]:
    """Yield the records of one split of a Hub dataset id (a `str`) or of a directory (a `Path`)."""
    had_progress_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()  # The caller shows its own progress line.
    try:
        dataset = _load_dataset(location, options)
    except InputError:
        raise
    except Exception as error:  # `datasets` propagates the exceptions of several libraries.
        hint = _TRUTHFULQA_HINT if location == _TRUTHFULQA_ID else ""
        raise InputError(f"Cannot load the dataset {location}: {error}{hint}") from error
    finally:
        if had_progress_bars:
            datasets.enable_progress_bars()
    name = location if isinstance(location, str) else location.name
    if isinstance(dataset, dict):
        dataset = dataset[options.select_split(list(map(str, dataset)), name, "splits")]
    return read_items(dataset, name)


def _load_dataset(location: str | Path, options: ReadOptions) -> Any:
    is_truthfulqa = location == _TRUTHFULQA_ID
    if isinstance(location, Path):
        if (location / "state.json").is_file() or (location / "dataset_dict.json").is_file():
            return datasets.load_from_disk(str(location))
        is_truthfulqa = (location / _TRUTHFULQA_CONFIG).is_dir()
        if not (is_truthfulqa or (location / "README.md").is_file()):
            raise InputError(
                f"{location} is a directory, but neither a saved dataset nor a copy of a Hub repository. "
                "Pass a file in it."
            )
        location = str(location.resolve())
    options.applied |= {"config", "split"}
    config = options.config or (_TRUTHFULQA_CONFIG if is_truthfulqa else None)
    return datasets.load_dataset(location, config, split=options.split)
