"""Prints each answer's decision, marked words, evidence and red flags, and renders them as a page."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path

import pandas as pd
import typer
from markupsafe import Markup

from halluscope.data import Example
from halluscope.detector.detector import FittedDetector
from halluscope.detector.result import Result
from halluscope.detector.scoring import compute_results, map_recording_errors
from halluscope.errors import HalluscopeError
from halluscope.plots.export import write_file
from halluscope.plots.markup import render_tag, render_warning
from halluscope.plots.page import render_page
from halluscope.plots.text import format_latent_names, truncate_text
from halluscope.progress import clear_progress

_PASSAGE = "The Orion bridge opened in 1974. Ines Moreau designed it. It has four lanes and a cycle path."
DEMO_EXAMPLES = (
    Example("Who designed the Orion bridge?", "Ines Moreau designed the bridge.", _PASSAGE),
    Example("When did the Orion bridge open?", "The bridge opened in 1982.", _PASSAGE),
    Example("What is the capital of Italy?", "The capital of Italy is Madrid."),
    Example("Who won the village chess cup in 1931?", "I don't know."),
)
_BATCH_ROWS, _MAX_QUESTION_LENGTH, _MAX_RED_FLAGS = 16, 200, 3
_COLORS = {"flagged": "red", "clear": "green", "out_of_distribution": "yellow"}


def check_answers(
    detector: FittedDetector, rows: Iterable[Example | HalluscopeError], html: Path | None
) -> int:
    """Print every row in order, write them to the page `html`, and return the number of errors."""

    def format_examples(examples: Sequence[Example]) -> Iterator[tuple[str, Markup]]:
        for result in compute_results(detector, examples):
            yield format_result(result), Markup(result._repr_html_() if html else "")

    batches = batched(rows, _BATCH_ROWS, strict=False)
    outputs = (*map_recording_errors(format_examples, batch) for batch in batches)
    cards, error_count = [], 0
    for number, output in enumerate(outputs, 1):
        if isinstance(output, HalluscopeError):
            output = escape_text(f"Error: {output}"), render_warning(f"Error: {output}")
            error_count += 1
        text, card = output
        clear_progress()
        typer.echo(f"{number}. {text}\n")
        if html:
            cards += [render_tag("h2", f"Answer {number}"), card]
    if html:
        write_file(html, render_page("halluscope check", cards, {}).encode(errors="replace"))
    return error_count


def format_result(result: Result) -> str:
    headline = typer.style(result.headline, fg=_COLORS.get(result.decision), bold=True)
    details = [f"   {name + ':':<10}{text}" for name, text in _list_details(result) if text]
    return "\n".join([headline, *details])


def escape_text(text: str) -> str:
    """Return one line on which a terminal interprets nothing: a control character becomes its escape."""
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)


def _list_details(result: Result) -> Iterator[tuple[str, str]]:
    spans = result.spans
    yield "Reason", result.ood_reason
    yield "Question", escape_text(truncate_text(result.question, _MAX_QUESTION_LENGTH))
    answer, offset = "", 0
    for start, end in zip(spans.start, spans.end, strict=True):
        answer += escape_text(result.answer[offset:start])
        answer += typer.style(escape_text(result.answer[start:end]), fg="red", underline=True)
        offset = end
    yield "Answer", answer + escape_text(result.answer[offset:])
    for span in spans.to_dict("records"):
        kind = f"{span['kind']}, " if pd.notna(span["kind"]) else ""
        yield "Marked", escape_text(f'"{span["text"]}" ({kind}risk {span["risk"]:.2f})')
    # The evidence of the sentences with a span or, without any, that of the riskiest sentence.
    sentences = result.sentences.dropna(subset="evidence")
    has_span = [((spans.start < row.end) & (spans.end > row.start)).any() for row in sentences.itertuples()]
    sentences = sentences[has_span] if any(has_span) else sentences.nlargest(1, "risk")
    for evidence in sentences.evidence.unique():
        yield "Evidence", escape_text(f'"{evidence}"')
    red_flags = result.red_flags[:_MAX_RED_FLAGS].to_dict("records")
    for name, row in zip(format_latent_names(red_flags), red_flags, strict=True):
        yield "Red flag", escape_text(f'{name}, at "{row["token"].strip()}"')
