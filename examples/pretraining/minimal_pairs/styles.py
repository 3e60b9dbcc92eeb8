"""Markdown, lists, tables and citations, chosen without reference to the label."""

import random
import re

from .pairs import PLACEHOLDERS

type Replacement = tuple[int, int, str]

ABBREVIATIONS = str.split("""
    Mr Mrs Ms Dr St Jr Sr No Inc Co Corp Ltd Lt Gen Col Sgt Rev Prof Sen Gov Rep Mt vs
""")
SENTENCE_BOUNDARY = re.compile(
    "".join(rf"(?<!\b{word}\.)" for word in ABBREVIATIONS)
    + rf"(?<!\b[A-Za-z]\.)(?<=[.!?]) +(?=[A-Z0-9$£€\"{PLACEHOLDERS}])|\s*\n\s*"
)
WORD = re.compile(rf"[$£€]?[\w{PLACEHOLDERS}]+(?:[-'’.,:/][\w{PLACEHOLDERS}]+)*%?")
HEADINGS = ["Summary", "Answer", "Key points", "Details", "Overview", "In short", "What to know", "Result"]
TABLE_HEADERS = [("Item", "Details"), ("Topic", "Answer"), ("Point", "Notes"), ("Field", "Description")]
CITATIONS = [" [{}]", " [{}]", "[{}]", " [^{}]", " (source {})", " [doc {}]", " (Passage {})", "【{}】"]
LAYOUT_WEIGHTS = {"plain": 10, "paragraphs": 1, "bullets": 3, "numbered": 1.5, "table": 1.2}


def find_sentences(text: str) -> list[tuple[int, int]]:
    """Return the [start, end) offsets of the sentences and lines of `text`."""
    bounds = [
        0,
        *(offset for match in SENTENCE_BOUNDARY.finditer(text) for offset in match.span()),
        len(text),
    ]
    return [(start, end) for start, end in zip(bounds[::2], bounds[1::2], strict=True) if start < end]


def sample_emphasis(text: str, start: int, end: int, marker: str, rng: random.Random) -> list[Replacement]:
    """Emphasize one to three words of a sentence, preferring numbers and alternatives."""
    words = list(WORD.finditer(text, start, end))
    if not words:
        return []
    weights = [
        12 if re.search(rf"[\d{PLACEHOLDERS}]", word[0]) else min(len(word[0]), 6) / 3 for word in words
    ]
    first = rng.choices(range(len(words)), weights)[0]
    last = min(first + rng.choice([0, 0, 1, 1, 2]), len(words) - 1)
    if re.search(r"[,;:.()]\s|[()]", text[words[first].end() : words[last].start()]):
        last = first
    return [(offset, offset, marker) for offset in (words[first].start(), words[last].end())]


def sample_style(
    text: str,
    sentences: list[tuple[int, int]],
    rng: random.Random,
    labels: list[str] | None = None,
    passage_number: int = 1,
) -> list[Replacement]:
    """Return ordered replacements that insert markup and alter only the whitespace between sentences."""
    layout = rng.choices(list(LAYOUT_WEIGHTS), list(LAYOUT_WEIGHTS.values()))[0]
    if "\n" in text or (len(sentences) == 1 and rng.random() < 0.7):
        layout = "plain"
    marker = rng.choice(["**"] * 8 + ["*", "`"]) if rng.random() < 0.3 and "*" not in text else ""
    citation = rng.choice(CITATIONS).format(passage_number) if rng.random() < 0.15 else ""
    bullet = rng.choice(["- ", "- ", "* ", "• "])
    label_format = rng.choice(["", "", "**{}:** ", "{}: ", "**{}** – "]) if labels else ""

    heading = ""
    if rng.random() < (0.04 if layout == "plain" else 0.3):
        heading = rng.choice(["## {}\n\n", "### {}\n", "**{}**\n\n", "{}:\n"]).format(rng.choice(HEADINGS))
    if layout == "table":
        left, right = rng.choice(TABLE_HEADERS)
        heading += f"| {left if labels else '#'} | {right} |\n| --- | --- |\n"
    replacements = [(0, 0, heading)]
    for index, (start, end) in enumerate(sentences):
        label = labels[index] if labels else str(index + 1)
        prefix = {
            "plain": "",
            "paragraphs": label_format.format(label),
            "bullets": bullet + label_format.format(label),
            "numbered": f"{index + 1}. " + label_format.format(label),
            "table": f"| {label} | ",
        }[layout]
        if index and layout != "plain":
            replacements.append((sentences[index - 1][1], start, "\n\n" if layout == "paragraphs" else "\n"))
        replacements.append((start, start, prefix))
        if marker and (len(sentences) == 1 or rng.random() < 0.7):
            replacements += sample_emphasis(text, start, end, marker, rng)
        if citation and (index == len(sentences) - 1 or rng.random() < 0.7):
            offset = end - (text[end - 1] == ".")
            replacements.append((offset, offset, citation))
        if layout == "table":
            replacements.append((end, end, " |"))
    return replacements


def apply_replacements(text: str, replacements: list[Replacement]) -> str:
    for start, end, inserted in reversed(replacements):
        text = text[:start] + inserted + text[end:]
    return text


def restyle_row(row: dict, rng: random.Random) -> dict:
    """Return a copy of `row` with markup in its answer and with its `spans` moved to the same words.

    The markup does not depend on the spans. A span that crosses inserted markup includes that markup.
    """
    answer = row["answer"]
    sentences = find_sentences(answer)
    styled, replacements = answer, []
    while sentences and styled == answer:
        replacements = sample_style(answer, sentences, rng)
        styled = apply_replacements(answer, replacements)

    def shift_index(index: int) -> int:
        return index + sum(len(text) - (end - start) for start, end, text in replacements if end <= index)

    restyled = {**row, "answer": styled}
    if row.get("spans") is not None:
        restyled["spans"] = [[shift_index(start), shift_index(end - 1) + 1] for start, end in row["spans"]]
    return restyled
