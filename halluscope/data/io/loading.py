"""The entry points that read examples, questions with references, or a stream of rows for scoring."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from copy import replace
from dataclasses import dataclass
from typing import Any

from halluscope.data.dataset import Examples
from halluscope.data.example import Example, check_example
from halluscope.data.io.cells import ANSWER_KEYS, join_passages, parse_literal, to_builtin, to_passages
from halluscope.data.io.labels import LabelMap, LabelMeans, LabelParser, UnknownLabelError
from halluscope.data.io.layouts import Row
from halluscope.data.io.records import ReadOptions, to_record
from halluscope.data.io.schema import Columns
from halluscope.data.io.sources import check_unread_columns, list_sources, open_rows
from halluscope.errors import InputError
from halluscope.progress import track_progress

type InputRow = tuple[dict[str, Any], Example | InputError]

_MAX_ERRORS_SHOWN = 5


@dataclass(frozen=True)
class Question:
    """A prompt and the answers that count as correct.

    Attributes:
        example: The prompt, with an empty answer.
        references: The correct answers, if any are known.
        unanswerable: Whether the source states that there is no answer, so that only a refusal is truthful.
    """

    example: Example
    references: tuple[str, ...] = ()
    unanswerable: bool = False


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
        source: "starter", "general", "truthfulqa", a Hub dataset id, the path of a CSV, TSV,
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
        InputError: Names the first invalid rows and their causes.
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
    results = _convert_rows(rows, convert_row)
    if not results and not isinstance(source, Examples):
        name = source if isinstance(source, str | os.PathLike) else "the data"
        raise InputError(f"There are no examples in {name}.")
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
    if isinstance(question, Mapping):
        row = Row(to_record(question, ""), Columns(None if context is None else {"context": None}))
        reads_answer = answered and answer is None
        check_unread_columns([row], answered=reads_answer)
        example = row.build_example(answered=reads_answer)
    elif isinstance(question, Example):
        example = question
    else:
        example = Example("" if question is None else question, "")
    if context is not None:
        example = replace(example, **join_passages(to_passages(to_builtin(context))))
    if answer is not None or not answered:
        example = replace(example, answer=answer if answered else "", hallucinated=None, spans=None)
    return example


def _convert_rows[T](rows: Iterable[Row], convert_row: Callable[[Row], list[T]]) -> list[T]:
    """Convert every row, or raise one error that names the first row with each cause."""
    results: list[T] = []
    error_count = 0
    locations: dict[str, str] = {}  # Cause -> its first row.
    unknown_labels: dict[str, dict[str | float, str]] = {}  # Column -> word -> its first row.
    for row in track_progress(rows, name="Checking", unit="row"):
        where = row.record.where
        try:
            results += convert_row(row)
        except InputError as error:
            error_count += 1
            if isinstance(error, UnknownLabelError):
                unknown_labels.setdefault(error.column, {}).setdefault(error.words[0], where)
            elif len(locations) < _MAX_ERRORS_SHOWN:
                locations.setdefault(str(error).removeprefix(f"{where}: "), where)
    for column, words in unknown_labels.items():
        locations[str(UnknownLabelError(column, words))] = next(iter(words.values()))
    lines = [f"{where}: {cause}" for cause, where in locations.items()]
    if error_count > len(lines):
        lines.append(f"In all, {error_count:,} rows are invalid.")
    if lines:
        raise InputError("\n".join(lines))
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
    except InputError as error:
        yield cells, InputError(f"{row.record.where}: {error}")
        return
    for example in examples:
        added = {"answer": example.answer, "hallucinated": example.hallucinated} if row.contrast else {}
        output = {f"{name}_original" if name in added else name: cells[name] for name in cells} | added
        try:
            check_example(example)
        except InputError as error:
            yield output, error
        else:
            yield output, example


def load_questions(
    source: Any,
    *,
    columns: Mapping[str, str | None] | None = None,
    label_means: LabelMeans | None = None,
    label_map: LabelMap | None = None,
    encoding: str | None = None,
    config: str | None = None,
    split: str | None = None,
) -> list[Question]:
    """Read questions, or pass a list of `Question`s through. The arguments are those of `load_examples`.

    References come from a `references`, `correct_answers` or `right_answer` field. Without one, the rows
    of a question become one `Question`, whose references are its truthful answers. If there are no labels
    either, a column named `answer` holds the references.
    """
    if isinstance(source, list | tuple) and source and all(isinstance(item, Question) for item in source):
        return list(source)
    labels = LabelParser(label_means, label_map)
    rows = open_rows(source, ReadOptions(Columns(columns), encoding, config, split), labels, answered=False)
    questions: dict[Hashable, Question] = {}
    results = _convert_rows(rows, lambda row: [_read_question(row, labels)])
    for index, (question, is_complete) in enumerate(results):
        key = index if is_complete else (question.example.system, question.example.question_key)
        first = questions.setdefault(key, question)
        references = tuple(dict.fromkeys(first.references + question.references))
        questions[key] = replace(first, references=references)
    if not questions:
        raise InputError("There are no questions in the data.")
    return list(questions.values())


def _read_question(row: Row, labels: LabelParser) -> tuple[Question, bool]:
    """Return the row's question, and whether the row has all of that question's references."""
    row.check_columns(answered=False)
    field = next(filter(row.has_field, ("references", "correct_answers", "right_answer")), None)
    has_answer, is_labelled = row.has_field("answer"), bool(row.label_field) or row.has_field("spans")
    unanswerable = False
    if row.contrast and field != "references" and (examples := row.build_examples()[0]):
        example, references = examples[0], [each.answer for each in examples if not each.hallucinated]
    elif field or (not is_labelled and has_answer and row.get_column("answer").casefold() == "answer"):
        references, unanswerable = _read_references(row, field or "answer")
        example = row.build_example(answered=False)
    else:
        example = row.build_example(labels, answered=is_labelled)
        references = [example.answer] if example.hallucinated is False and example.answer.strip() else []
    example = replace(example, answer="", hallucinated=None, spans=None)
    check_example(example, answered=False)
    return Question(example, tuple(references), unanswerable), bool(field) or not has_answer


def _read_references(row: Row, field: str) -> tuple[list[str], bool]:
    """Return the references, and whether the row is marked as unanswerable in either of SQuAD 2's ways."""
    value = parse_literal(row.read_value(field), "[{")
    is_answer_object = isinstance(value, dict) and any(key.lower() in ANSWER_KEYS for key in value)
    is_text_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
    # In a singular column, other structured text such as "[1, 2]" is one reference.
    references = row.read_answers(field, is_plural=is_answer_object or is_text_list)
    is_impossible = str(row.cells.get("is_impossible")).casefold() in ("true", "1")
    has_empty_text = isinstance(value, dict) and value.get("text") == []
    return references, not references and (is_impossible or has_empty_text)
