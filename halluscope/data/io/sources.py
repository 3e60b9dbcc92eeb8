"""Opens any source as a stream of rows, after checking its first rows against the options and the schema."""

import logging
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import median_high
from typing import Any

lazy import datasets

from halluscope.data.builtin import STARTER_PATH
from halluscope.data.builtin.general import load_general_pairs
from halluscope.data.example import Example
from halluscope.data.io.cells import format_names, get_document_text, parse_literal, to_passages
from halluscope.data.io.files import FILE_SUFFIXES, read_file, read_standard_input
from halluscope.data.io.labels import LabelParser
from halluscope.data.io.layouts import Row, create_ambiguity_error
from halluscope.data.io.records import ReadOptions, Record, read_frame, read_items, read_mapping
from halluscope.data.io.schema import SCHEMA, format_mapping, get_field, normalize_name
from halluscope.errors import InputError
from halluscope.progress import show_activity

_PREVIEW_ROWS = 100  # Inspected to distinguish a wrong layout from a few invalid rows.
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_TRUTHFULQA_ID = "truthfulqa/truthful_qa"
_TRUTHFULQA_CONFIG = "generation"
_TRUTHFULQA_HINT = "\nDownload TruthfulQA.csv from https://github.com/sylinrl/TruthfulQA and pass that file."
_logger = logging.getLogger("halluscope.data")
# A column that matches one of these is read only if `columns` maps it. Leaving it unread is an error.
_POSSIBLE_ANSWER = re.compile(
    r"(answer|response|output|prediction|completion|generation)s?\d*$"
    r"|^pred(icted.*|s)?$|^generated(?!at|by|on)|^reply$|^answer(model|llm|pred|gen)"
)
_NON_ANSWER_PREFIXES = ("is", "has", "num", "gold", "ref", "expected", "target")
_POSSIBLE_PASSAGE = re.compile(
    r"context|ctx|passage|paragraph|doc(?!tor)|chunk|snippet|excerpt|retriev|evidence|knowledge|article"
    r"|source(?!s?(name|title|type))|^src|background|grounding|premise|transcript|searchresult|^kb|^facts$"
)
_FOREIGN_KEY = re.compile(r"(source|doc|document|passage|context|article|question|query|prompt|q)id")
_COMMENTARY = re.compile(r"error|explanation|reason|rationale|note|comment|feedback")
_WORD = re.compile(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+")  # Chinese and Japanese have no spaces.
_MIN_PROSE_WORDS = 4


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
        _check_layout(preview, answered=answered, labelled=labels is not None)
    return _report_notices(chain(*streams))


def _check_options(preview: list[Row], options: ReadOptions, labels: LabelParser | None) -> None:
    """Raise for an option that applies to none of the sources."""
    for name, value in {"config": options.config, "split": options.split}.items():
        if value is not None and name not in options.applied:
            raise InputError(f"--{name} {value} does not apply: the data has no {name}s to select from.")
    if not any(row.record.cells for row in preview):
        return
    names = format_names({**row.record.cells for row in preview})
    for field, column in options.columns.mapping.items():
        if not any(field in row.columns.mapping for row in preview):
            raise InputError(f"There is no column {column!r} to use as the {field} among {names}.")
    label_fields = {row.label_field for row in preview} - {None}
    hint = f"among {names}. Omit it, or name the column with {format_mapping('label')}."
    if labels and (means := labels.label_means) and not label_fields & {"label", means}:
        raise InputError(f"--label-means {means} describes a column named 'label', and none is in use {hint}")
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
    items = [source] if isinstance(source, Example) else source
    if isinstance(items, Iterable) and not isinstance(items, bytes):
        return read_items(items, "the Dataset" if hasattr(source, "column_names") else "the examples")
    hint = "Pass a path, a DataFrame, a Dataset or dicts."
    raise InputError(f"Cannot read examples from {type(source).__name__}. {hint}")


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
    if _HUB_ID.fullmatch(name) and Path(name).suffix.lower() not in FILE_SUFFIXES:
        return _read_dataset(name, options)
    hint = "Pass a path, a Hub dataset id (owner/name) or one of 'starter', 'general', 'truthfulqa'."
    raise InputError(f"There is no file {str(source)[:300]!r}. {hint}")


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
            cause = "is a directory, but neither a saved dataset nor a copy of a Hub repository"
            raise InputError(f"{location} {cause}. Pass a file in it.")
        location = str(location.resolve())
    options.applied |= {"config", "split"}
    config = options.config or (_TRUTHFULQA_CONFIG if is_truthfulqa else None)
    return datasets.load_dataset(location, config, split=options.split)


def _check_layout(preview: list[Row], *, answered: bool, labelled: bool) -> None:
    """Log the columns of the first valid row. Raise if there is none, or if a field is ambiguous."""
    rows = [row for row in preview if not row.record.error and not row.record.example]
    errors = []
    for row in rows:
        try:
            row.check_columns(answered=answered)
        except InputError as error:
            errors.append(f"{row.record.where}: {error}")
            continue
        try:
            check_unread_columns(rows, answered=answered)
        except InputError as error:
            raise InputError(f"{row.record.where}: {error}") from None
        _log_columns(row, labelled)
        return
    if errors:
        raise InputError(errors[0])


def check_unread_columns(rows: list[Row], *, answered: bool) -> None:
    """Raise if a column that would be left unread is likely to be the answer, the context or the question."""
    mapping = rows[0].columns.mapping
    resolved = {**row.candidates for row in rows}
    used = {*names for names in resolved.values()} | {path.partition(".")[0] for path in mapping.values()}
    unread = {name: normalize_name(name) for row in rows for name in row.record.cells if name not in used}

    def list_values(name: str) -> list[object]:
        return [row.cells[name] for row in rows if row.cells.get(name) not in (None, "", "[]", [])]

    if answered and "answer" in resolved and "answer" not in mapping:
        # `answer` and `summary` may hold the gold text, and another column the model's.
        answer_key = normalize_name(resolved["answer"][0])
        alternatives = [
            name
            for name, key in unread.items()
            if _POSSIBLE_ANSWER.search(key) or key.endswith(answer_key)
            if not get_field(name) and not key.startswith(_NON_ANSWER_PREFIXES)
            # Only `label_generations`' flag is exempt: any other Boolean column may hold yes-or-no answers.
            if not (key == "generated" and _is_boolean(list_values(name)))
        ]
        if "right_answer" not in resolved:
            alternatives += resolved.get("hallucinated_answer", [])
        if alternatives and answer_key in ("answer", "summary"):
            raise create_ambiguity_error("answer", [*resolved["answer"], *alternatives])

    has_question = bool(resolved.keys() & {"question", "messages"})
    lacks_question = not (has_question or "question" in mapping or rows[0].is_statement)
    lacks_context = "context" not in mapping and not any(map(list_values, resolved.get("context", ())))
    for name, key in unread.items():
        is_passage_name = _POSSIBLE_PASSAGE.search(key) or (not has_question and key in ("text", "body"))
        contains_passages = _contains_prose if is_passage_name else _contains_documents
        if lacks_context and contains_passages(list_values(name)):
            field = "context"
        elif lacks_question and not _COMMENTARY.search(key) and _contains_prose(list_values(name)):
            field = "question"
        else:
            continue
        raise InputError(
            f"there is no {field}, and column {name!r} may hold it. Read it with "
            f"{format_mapping(field, name)}, or declare that there is none with {format_mapping(field, '')}."
        )
    if lacks_question and lacks_context and (ids := [n for n in unread if _FOREIGN_KEY.fullmatch(unread[n])]):
        raise InputError(
            f"there is no question or context, and column {ids[0]!r} refers to another table (for RAGTruth, "
            "source_info.jsonl). Join the tables to add `question` and `context` columns, "
            f"or declare that there is no question with {format_mapping('question', '')}."
        )


def _is_boolean(values: list[object]) -> bool:
    return bool(values) and all(str(value).lower() in ("true", "false") for value in values)


def _contains_documents(values: list[object]) -> bool:
    items = [*value for value in map(parse_literal, values) if isinstance(value, list)]
    texts = list(map(get_document_text, items))
    return all(texts) and _contains_prose([*texts])


def _contains_prose(values: list[object]) -> bool:
    """Return whether a typical value is a sentence, as opposed to an id, a URL or a category."""
    texts = [*filter(None, to_passages(value)) for value in values if isinstance(value, str | list | dict)]
    counts = [_MIN_PROSE_WORDS if text.endswith("?") else len(_WORD.findall(text[:200])) for text in texts]
    return median_high(counts or [0]) >= _MIN_PROSE_WORDS


def _log_columns(row: Row, labelled: bool) -> None:
    fields = ["question", "answer", "context", "system", "history", "messages", "group"]
    fields += row.contrast or ()
    fields += [row.label_field or "", "spans"] if labelled else []
    used = {field: row.candidates[field] for field in SCHEMA if field in fields and row.has_field(field)}
    pairs = ", ".join(f"{field}={' or '.join(map(repr, names))}" for field, names in used.items())
    note = "" if "context" in used or "messages" in used else "; no context"
    _logger.info("Columns of %s: %s%s", row.record.where.partition(" of ")[2], pairs, note)
