"""Escaping, truncation and wrapping of text for figures."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import wcwidth

type Labels = Mapping[Any, str]  # Latent names, keyed by index or by (dictionary, index).

NAME_COLUMNS = ["dictionary", "latent", "label", "supervised", "top_tokens"]  # read by `format_latent_name`
# Plotly interprets tags, entities, $TeX$ and %{templates} in every string.
_PLOTLY_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;", "%": "&#37;"})
_CONTROL_PICTURES = {code: 0x2400 + code for code in range(32)} | str.maketrans("\n\t", "↵⇥")
_MAX_CODE_POINTS_PER_COLUMN = 8  # Bounds the length of text made of zero-width characters.


def replace_control_characters(text: object) -> str:
    """Return `text` on one line, with a visible symbol for each control character."""
    return str(text).translate(_CONTROL_PICTURES)


def escape_text(text: object) -> str:
    """Return `text` in a form that Plotly displays literally."""
    return replace_control_characters(text).translate(_PLOTLY_ESCAPES)


def get_display_width(text: str) -> int:
    """Return the column count in a monospace font: 2 for CJK and emoji, 0 for a combining mark."""
    return wcwidth.width(text, control_codes="ignore")


def truncate_text(text: str, max_width: int) -> str:
    """Return `text` within `max_width` columns, ending with an ellipsis if it was truncated."""
    prefix = text[: _MAX_CODE_POINTS_PER_COLUMN * max_width]
    if prefix == text and get_display_width(text) <= max_width:
        return text
    return wcwidth.clip(prefix, 0, max_width - 1, fillchar="", tabsize=0, control_codes="ignore") + "…"


def truncate_line(text: object, max_width: int) -> str:
    """Return `text` on one line of at most `max_width` columns."""
    return truncate_text(replace_control_characters(text), max_width)


def wrap_text(text: str, max_width: int) -> list[str]:
    """Return lines of at most `max_width` columns, escaped for Plotly."""
    text = replace_control_characters(text)
    is_one_line = 0 < get_display_width(text) <= max_width  # Skips `wrap` for most hover labels.
    return list(map(escape_text, [text] if is_one_line else wcwidth.wrap(text, max_width)))


def format_example_hover(question: str, answer: str) -> str:
    lines = f"Q: {truncate_text(question, 110)}", f"A: {truncate_text(answer, 220)}"
    return "<br>".join([*wrap_text(line, 56) for line in lines])


def format_token(token: str) -> str:
    """Return a standalone label for `token`. A whitespace or empty token gets a visible symbol."""
    return replace_control_characters(token).strip() or "␣" * min(len(token), 3) or "…"


def get_latent_label(row: Mapping[Any, Any], labels: Labels | None) -> str | None:
    return labels.get((row["dictionary"], row["latent"]), labels.get(row["latent"])) if labels else None


def format_latent_name(
    row: Mapping[Any, Any], labels: Labels | None = None, *, qualified: bool = False
) -> str:
    """Return the index, the label, a mark if it is supervised, and if `qualified` the dictionary name.

    `labels` overrides the row's `label`. A latent without either is named by its `top_tokens`.
    """
    label, top_tokens = get_latent_label(row, labels) or row.get("label"), row.get("top_tokens")
    if not (isinstance(label, str) and label):
        label = " | ".join(map(format_token, top_tokens[:3])) if isinstance(top_tokens, list) else ""
    mark = " [supervised]" if row.get("supervised") in (True,) else ""  # A merged row may have NaN.
    name = f"#{int(row['latent'])}{mark} {label}".strip()
    return f"{name} ({row['dictionary']})" if qualified else name


def format_latent_names(rows: Sequence[Mapping[Any, Any]], labels: Labels | None = None) -> list[str]:
    """Return each row's name, qualified if `rows` span several dictionaries."""
    qualified = len({row.get("dictionary") for row in rows}) > 1
    return [format_latent_name(row, labels, qualified=qualified) for row in rows]


def format_column_name(column: object) -> str:
    return re.sub(r"\b(auroc|f1|l0)\b", lambda word: word[0].upper(), str(column).replace("_", " "))
