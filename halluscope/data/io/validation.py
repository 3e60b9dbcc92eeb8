"""Checks on the first rows of a source, which find a wrong layout before any row is converted."""

import re
from statistics import median_high

from halluscope.data.io.cells import get_document_text, parse_literal, to_passages
from halluscope.data.io.layouts import Row, create_ambiguity_error
from halluscope.data.io.schema import SCHEMA, format_mapping, get_field, normalize_name
from halluscope.errors import InputError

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


def check_layout(preview: list[Row], *, answered: bool) -> Row | None:
    """Return the first row whose columns are valid. Raise if there is none, or if a field is ambiguous."""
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
        return row
    if errors:
        raise InputError(errors[0])
    return None


def check_unread_columns(rows: list[Row], *, answered: bool) -> None:
    """Raise if a column that would be left unread is likely to be the answer, the context or the question."""
    mapping = rows[0].columns.mapping
    resolved = {**row.candidates for row in rows}
    used = {*names for names in resolved.values()} | {path.partition(".")[0] for path in mapping.values()}
    unread = {name: normalize_name(name) for row in rows for name in row.record.cells if name not in used}

    def list_values(name: str) -> list[object]:
        return [row.cells[name] for row in rows if row.cells.get(name) not in (None, "", "[]", [])]

    def is_boolean(name: str) -> bool:
        return {str(value).lower() for value in list_values(name)} in ({"true"}, {"false"}, {"true", "false"})

    if answered and "answer" in resolved and "answer" not in mapping:
        # Only `label_generations`' flag is exempt: any other Boolean column may hold yes-or-no answers.
        texts = {name: key for name, key in unread.items() if not (key == "generated" and is_boolean(name))}
        _check_answer_column(resolved, texts)

    has_question = bool(resolved.keys() & {"question", "messages"})
    lacks_question = not (has_question or "question" in mapping or rows[0].is_statement)
    lacks_context = "context" not in mapping and not any(map(list_values, resolved.get("context", ())))
    for name, key in unread.items():
        is_passage_name = bool(
            _POSSIBLE_PASSAGE.search(key) or (not has_question and key in ("text", "body"))
        )
        if lacks_context and _contains_passages(list_values(name), is_passage_name):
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


def _check_answer_column(resolved: dict[str, list[str]], unread: dict[str, str]) -> None:
    """Raise if the answer's column may hold the gold text, and another column the model's."""
    answer_key = normalize_name(resolved["answer"][0])
    alternatives = [
        name
        for name, key in unread.items()
        if _POSSIBLE_ANSWER.search(key) or key.endswith(answer_key)
        if not get_field(name) and not key.startswith(_NON_ANSWER_PREFIXES)
    ]
    if "right_answer" not in resolved:
        alternatives += resolved.get("hallucinated_answer", [])
    if alternatives and answer_key in ("answer", "summary"):
        raise create_ambiguity_error("answer", [*resolved["answer"], *alternatives])


def _contains_passages(values: list[object], is_passage_name: bool) -> bool:
    if is_passage_name:
        return _contains_prose(values)
    items = [*value for value in map(parse_literal, values) if isinstance(value, list)]
    texts = list(map(get_document_text, items))
    return all(texts) and _contains_prose([*texts])


def _contains_prose(values: list[object]) -> bool:
    """Return whether a typical value is a sentence, as opposed to an id, a URL or a category."""
    texts = [*filter(None, to_passages(value)) for value in values if isinstance(value, str | list | dict)]
    word_counts = [
        _MIN_PROSE_WORDS if text.endswith("?") else len(_WORD.findall(text[:200])) for text in texts
    ]
    return median_high(word_counts or [0]) >= _MIN_PROSE_WORDS


def describe_columns(row: Row, *, labelled: bool) -> str:
    """Return which column of a valid row is read as which field."""
    fields = ["question", "answer", "context", "system", "history", "messages", "group"]
    fields += row.contrast or ()
    fields += [row.label_field or "", "spans"] if labelled else []
    used = {field: row.candidates[field] for field in SCHEMA if field in fields and row.has_field(field)}
    pairs = ", ".join(f"{field}={' or '.join(map(repr, names))}" for field, names in used.items())
    return pairs if "context" in used or "messages" in used else f"{pairs}; no context"
