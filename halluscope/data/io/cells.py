"""Conversions from a cell's value to text, passages and lists of answers."""

import ast
import json
import math
import re
import reprlib
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from halluscope.data.example import MAX_CHARACTERS
from halluscope.errors import InputError

ANSWER_KEYS = ("text", "value", "aliases")  # In SQuAD's and TriviaQA's answer objects.
_PASSAGE_SEPARATOR = "\n\n"
_TEXT_KEYS = ("page_content", "pageContent", "text", "content", "passage", "snippet")
_METADATA_KEY = re.compile(
    r"id$|score|meta|embedding|^(title|type|ur[il]|link|source|rank|index|page|distance|has_?answer)$", re.I
)
# NumPy prints no commas between items, and prints a nested array as `array([...], dtype=...)`.
_NUMPY_TOKEN = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\]})\d])(\s++(?=['"\[{\d]|array))?"""
    r"""|array(?=\()|,\s*+dtype=[\w'<]+|\s"""
)


def to_builtin(value: Any) -> Any:
    """Return the value in built-in types, with None for every kind of missing value."""
    if value is None or type(value) in (str, int, bool):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    elif hasattr(value, "model_dump"):  # Pydantic, such as LangChain's documents and messages.
        value = value.model_dump()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [to_builtin(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): to_builtin(item) for key, item in value.items()}
    pandas = sys.modules.get("pandas")
    return None if pandas and (value is pandas.NA or value is pandas.NaT) else value


def is_blank(value: Any) -> bool:
    """Return whether the value is None or whitespace."""
    return value is None or (isinstance(value, str) and not value.strip())


def parse_literal(value: Any, openers: str = "[({") -> Any:
    """Return the list or dict that text spells in JSON, Python or NumPy syntax, or else `value` itself."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(tuple(openers)):
        return value
    if len(text) > 2 * MAX_CHARACTERS:
        raise InputError(f"a cell has {len(text):,} characters, over the limit of {MAX_CHARACTERS:,}.")
    for parse in (json.loads, _parse_python):
        try:
            parsed = to_builtin(parse(text))
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            continue
        return parsed if isinstance(parsed, list | dict) else value
    return value


def _parse_python(text: str) -> Any:
    source = _NUMPY_TOKEN.sub(lambda m: (m[1] or " ").replace("\n", "\\n") + ("," if m[2] else ""), text)
    return ast.literal_eval(source)


def to_text(value: Any, name: str) -> str:
    """Return text unchanged, and a number as it was written."""
    if value is None:
        return ""
    if not isinstance(value, str | int | float | Decimal):
        is_nested = isinstance(value, dict | list)
        hint = f" Map a nested value by its path: --column {name}=COLUMN.KEY." if is_nested else ""
        raise InputError(f"the {name} must be text, not {type(value).__name__}: {reprlib.repr(value)}.{hint}")
    return str(value)


def to_json(value: Any) -> str:
    """Return JSON text without ASCII escapes."""
    return json.dumps(value, ensure_ascii=False, default=str)


def format_names(names: Iterable[str]) -> str:
    """Return a truncated list of names, for error messages."""
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"


def to_list(value: Any, name: str) -> list[Any]:
    """Return a list, which a cell may hold as text."""
    if not isinstance(parsed := parse_literal(value), list):
        raise InputError(f"the {name} must be a JSON list, not {reprlib.repr(value)}.")
    return parsed


def to_passages(value: Any, name: str = "context") -> list[str]:
    """Return the passages in text, a document, a record or a list of these, or [] if all are blank.

    A blank entry becomes "", so that each passage keeps its index in the list.
    """
    parsed = parse_literal(value, "[(")
    if isinstance(parsed, list) and not any(isinstance(item, int | float) for item in parsed):
        value = parsed  # "[1]" is a citation, not a list.
    items = value if isinstance(value, list) else [value]
    passages = [_format_passage(item, name) for item in items]
    return [text if text.strip() else "" for text in passages] if any(map(str.strip, passages)) else []


def get_document_text(value: Any) -> str | None:
    """Return the title and text of an object whose other keys are only metadata, or else None."""
    if not isinstance(value, dict):
        return None
    value = value.get("kwargs", value) if "lc" in value else value  # LangChain's serialized form.
    key = next((key for key in _TEXT_KEYS if isinstance(value.get(key), str)), None)
    if key is None or not all(name == key or _METADATA_KEY.search(name) for name in value):
        return None
    return f"{value['title']}\n{value[key]}" if value.get("title") else value[key]


def _format_passage(value: Any, name: str) -> str:
    if not isinstance(value, dict | list):
        return to_text(value, name)
    if (text := get_document_text(value)) is not None:
        return text
    return to_json(value) if value else ""


def join_passages(passages: list[str]) -> dict[str, Any]:
    """Return the `context` and `passage_spans` of an example with these passages."""
    context, spans, start = _PASSAGE_SEPARATOR.join(filter(None, passages)), [], 0
    for passage in passages:
        spans.append((start, start + len(passage)))
        if passage:
            start = min(start + len(passage) + len(_PASSAGE_SEPARATOR), len(context))
    return {"context": context or None, "passage_spans": tuple(spans)}


def to_answers(value: Any, name: str, *, is_plural: bool) -> list[str]:
    """Return the distinct answers in a cell. If `is_plural`, text holds a list or `;`-separated answers."""
    if is_plural and isinstance(value, str):
        parsed = parse_literal(value, "[{")
        value = value.split(";") if isinstance(parsed, str) else parsed
    answers = (to_text(item, name).strip() for item in _flatten_answers(value))
    return list(dict.fromkeys(filter(None, answers)))


def _flatten_answers(value: Any) -> list[Any]:
    if isinstance(value, dict):
        lowercase = {key.lower(): item for key, item in value.items()}
        value = [lowercase[key] for key in ANSWER_KEYS if key in lowercase] or value
    return [*_flatten_answers(item) for item in value] if isinstance(value, list) else [value]
