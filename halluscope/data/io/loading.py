"""The two ways to read examples: all at once and all valid, or one row at a time for scoring."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import replace
from typing import Any

from halluscope.data.dataset import Examples
from halluscope.data.example import Example, check_example
from halluscope.data.io.cells import RowError, join_passages, to_builtin, to_passages
from halluscope.data.io.labels import LabelMap, LabelMeans, LabelParser, UnknownLabelError
from halluscope.data.io.layouts import Row
from halluscope.data.io.objects import to_record
from halluscope.data.io.records import ReadOptions
from halluscope.data.io.schema import Columns
from halluscope.data.io.sources import list_sources, open_rows
from halluscope.data.io.validation import check_unread_columns
from halluscope.errors import HalluscopeError
from halluscope.progress import track_progress

type InputRow = tuple[dict[str, Any], Example | HalluscopeError]

_MAX_ERRORS_SHOWN = 5


def load_examples(
    source: Any,
    *,
    columns: Mapping[str, str | None] | None = None,
    label_means: LabelMeans | None = None,
    label_map: LabelMap | None = None,
    labelled: bool = True,
    encoding: str | None = None,
    config: str | None = None,
    split: str | None = None,
) -> Examples:
    """Read and validate examples, in the order given.

    Args:
        source: A built-in set such as "starter", "truthfulqa", a Hub dataset id, the path of a CSV, TSV,
            Excel, JSON, JSON Lines or Parquet file or of a dataset directory, a DataFrame, a Dataset, dicts
            or `Examples`. A list of these is concatenated.
        columns: Field to column name or path, such as `{"answer": "reply.choices.0.text"}`. None as a value
            declares that the field has no column. The names in docs/data.md need no mapping.
        label_means: What 1 or true means in a column that is only called `label`.
        label_map: Label word to True (hallucinated), False (truthful) or None (unlabelled).
        labelled: If False, as for scoring, the label and span columns are left unread in `extra`.
        encoding: The encoding of text files. The default is UTF-8.
        config: The configuration of a Hub dataset.
        split: The split of a dataset, the sheet of a workbook or the part of a JSON file, if it has several.

    Raises:
        HalluscopeError: Names the first invalid rows and their causes.
    """
    labels = LabelParser(label_means, label_map)
    dropped_count = sum(each.dropped for each in list_sources(source) if isinstance(each, Examples))

    def convert_row(row: Row) -> list[Example]:
        nonlocal dropped_count
        examples, contradiction_count = row.build_examples(labels if labelled else None)
        dropped_count += contradiction_count
        for example in examples:
            check_example(example)
        return examples

    rows = open_rows(source, ReadOptions(Columns(columns), encoding, config, split), labels)
    results = convert_rows(rows, convert_row)
    if not results and not isinstance(source, Examples):
        name = source if isinstance(source, str | os.PathLike) else "the data"
        raise HalluscopeError(f"There are no examples in {name}.")
    rule = source.rule if isinstance(source, Examples) else None
    return Examples(results, dropped=dropped_count, rule=rule)


def build_example(
    question: Any, answer: Any = None, context: Any = None, *, answered: bool = True
) -> Example:
    """Return an example without validating it: the model validates every example that it encodes.

    Args:
        question: Text, None for a statement, an `Example`, a row or chat messages.
        answer: If given, replaces the answer that `question` holds.
        context: If given, replaces the context that `question` holds.
        answered: False for a prompt whose answer is still to be generated.
    """
    if isinstance(question, list | tuple):
        question = {"messages": question}
    elif hasattr(question, "to_dict") and getattr(question, "ndim", 0) == 1:  # A DataFrame's row.
        question = question.to_dict()
    try:
        if isinstance(question, Mapping):
            row = Row(to_record(question, ""), Columns(None if context is None else {"context": None}))
            reads_answer = answered and answer is None
            check_unread_columns([row], answered=reads_answer)
            example = row.build_example(answered=reads_answer)
        else:
            example = (
                question
                if isinstance(question, Example)
                else Example("" if question is None else question, "")
            )
        if context is not None:
            example = replace(example, **join_passages(to_passages(to_builtin(context))))
    except RowError as error:
        raise HalluscopeError(str(error)) from None
    if answer is not None or not answered:
        example = replace(example, answer=answer if answered else "", hallucinated=None, spans=None)
    return example


def convert_rows[T](rows: Iterable[Row], convert_row: Callable[[Row], list[T]]) -> list[T]:
    """Convert every row, or raise one error that names the first row with each cause."""
    results: list[T] = []
    error_count = 0
    locations: dict[str, str] = {}  # Cause -> its first row.
    unknown_labels: dict[str, dict[str | float, str]] = {}  # Column -> word -> its first row.
    for row in track_progress(rows, name="Checking", unit="row"):
        where = row.record.where
        try:
            results += convert_row(row)
        except UnknownLabelError as error:
            error_count += 1
            unknown_labels.setdefault(error.column, {}).setdefault(error.words[0], where)
        except (RowError, HalluscopeError) as error:
            error_count += 1
            if len(locations) < _MAX_ERRORS_SHOWN:
                locations.setdefault(str(error).removeprefix(f"{where}: "), where)
    for column, words in unknown_labels.items():
        locations[str(UnknownLabelError(column, words))] = next(iter(words.values()))
    lines = [f"{where}: {cause}" for cause, where in locations.items()]
    if error_count > len(lines):
        lines.append(f"In all, {error_count:,} rows are invalid.")
    if lines:
        raise HalluscopeError("\n".join(lines))
    return results


def read_rows(
    source: Any,
    *,
    columns: Mapping[str, str | None] | None = None,
    encoding: str | None = None,
    config: str | None = None,
    split: str | None = None,
) -> Iterator[InputRow]:
    """Stream `(input row, example)` for scoring, ignoring labels. An invalid row has an error as its example.

    CSV, JSON Lines and Parquet are read in constant memory. A row that holds truthful and hallucinated
    answers is yielded once for each, with `answer` and `hallucinated` added. An error of the whole source
    still raises. The arguments are those of `load_examples`.
    """
    rows = open_rows(source, ReadOptions(Columns(columns), encoding, config, split, streaming=True))
    return (*_convert_unlabelled(row) for row in rows)


def _convert_unlabelled(row: Row) -> Iterator[InputRow]:
    cells = row.record.cells
    try:
        examples, _ = row.build_examples()
    except RowError as error:
        yield cells, HalluscopeError(f"{row.record.where}: {error}")
        return
    for example in examples:
        added = {"answer": example.answer, "hallucinated": example.hallucinated} if row.contrast else {}
        output = {f"{name}_original" if name in added else name: cells[name] for name in cells} | added
        try:
            check_example(example)
        except HalluscopeError as error:
            yield output, error
        else:
            yield output, example
