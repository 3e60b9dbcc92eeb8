"""Serializes a document's lines as prose, a page, a transcript or a tool result."""

import csv
import io
import json
import random
import re

RECORD_FORMATS = [
    "json",
    "json",
    "json",
    "compact",
    "compact",
    "yaml",
    "csv",
    "table",
    "logfmt",
    "python",
    "xml",
]
PASSAGE_LABELS = ["", "", "[{}] ", "Passage {}: ", "Document {}:\n", "Source {}\n", "passage {}:"]


def capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def format_text(genre: str, title: str, lines: list[tuple[str, str]], rng: random.Random) -> str:
    """Join (topic, text) lines. The number of calls to `rng` does not depend on the lines."""
    heading = rng.choice(["", "", "{}\n", "# {}\n", "Title: {}\n"]).format(capitalize_first(title))
    layout = rng.choice(["prose"] * 5 + ["paragraphs"] * 2 + ["bullets", "sections", "clauses"])
    texts = [text for _, text in lines]
    if genre in ("chat", "log"):
        return "\n".join(texts)
    if genre == "email":
        return (
            (" " if layout == "prose" else "\n").join(texts).replace("\n ", "\n").replace(" \n", "\n").strip()
        )
    if layout == "paragraphs":
        return heading + "\n".join(" ".join(texts[index : index + 3]) for index in range(0, len(texts), 3))
    if layout == "prose" or genre != "policy":
        return heading + " ".join(texts)
    if layout == "sections":
        texts = [f"{capitalize_first(topic)}: {text}" if topic else text for topic, text in lines]
    else:
        texts = [f"- {text}" if layout == "bullets" else f"{i}. {text}" for i, text in enumerate(texts, 1)]
    return heading + "\n".join(texts)


def parse_value(text: str):
    if re.fullmatch(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?", text):
        return json.loads(text)
    return text.split("; ") if "; " in text else text


def nest_fields(fields: list[tuple[str, str]]) -> dict:
    """Convert keys such as `a.b` into nested objects."""
    record = {}
    for key, text in fields:
        parent, _, child = key.rpartition(".")
        (record.setdefault(parent, {}) if parent else record)[child] = parse_value(text)
    return record


def format_yaml(record: dict) -> list[str]:
    lines = []
    for key, value in record.items():
        if isinstance(value, dict):
            lines += [f"{key}:", *(f"  {line}" for line in format_yaml(value))]
        else:
            lines.append(f"{key}: {value if isinstance(value, str) else json.dumps(value)}")
    return lines


def format_records(name: str, records: list[list[tuple[str, str]]], rng: random.Random) -> str:
    """Serialize records, each a list of (key, text) with the same keys."""
    record_format = rng.choice(RECORD_FORMATS)
    prefix = rng.choice(
        ["", "", "", "Tool result:\n", f"get_{name} returned:\n", f"Output of lookup_{name}:\n"]
    )
    wrapper = rng.choice(["", "", "data", "result", name])
    if rng.random() < 0.2:
        records = [[(re.sub("_(.)", lambda m: m[1].upper(), key), text) for key, text in r] for r in records]
    objects = [nest_fields(record) for record in records]
    payload = objects[0] if len(objects) == 1 else objects
    payload = {wrapper: payload} if wrapper else payload
    rows = [[key for key, _ in records[0]], *([text for _, text in record] for record in records)]
    match record_format:
        case "json" | "compact":
            body = json.dumps(payload, indent=2 if record_format == "json" else None, ensure_ascii=False)
        case "python":
            body = repr(payload)
        case "yaml":
            body = "\n---\n".join("\n".join(format_yaml(record)) for record in objects)
        case "csv":
            buffer = io.StringIO()
            csv.writer(buffer, lineterminator="\n").writerows(rows)
            body = buffer.getvalue().strip()
        case "table":
            rows = [["Field", "Value"], *records[0]] if len(records) == 1 else rows
            rows.insert(1, ["---"] * len(rows[0]))
            body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        case "logfmt":
            body = "\n".join(
                " ".join(f'{key}="{text}"' if " " in text else f"{key}={text}" for key, text in record)
                for record in records
            )
        case _:
            elements = ("".join(f"  <{key}>{text}</{key}>\n" for key, text in record) for record in records)
            body = "\n".join(f"<{name}>\n{element}</{name}>" for element in elements)
    return prefix + body


def join_passages(passage: str, distractors: list[str], index: int, label: str) -> str:
    passages = [*distractors[:index], passage, *distractors[index:]]
    return "\n\n".join(label.format(number) + text for number, text in enumerate(passages, 1))
