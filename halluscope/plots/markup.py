"""HTML fragments. Every value that is not `Markup` is escaped."""

from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
import pandas as pd
from markupsafe import Markup, escape
from numpy.typing import ArrayLike

from halluscope.plots.text import format_column_name, format_token, truncate_text

# Colors are inherited or translucent, to suit both light and dark themes.
_CSS = Markup("""
.halluscope{line-height:1.5;max-width:72em;overflow-wrap:break-word}
.halluscope p{margin:.5em 0;padding:0}
.halluscope .hs-scroll{overflow-x:auto;contain:inline-size}
div.halluscope div.hs-scroll table{border-collapse:collapse;margin:.6em 0;color:inherit;table-layout:auto}
div.halluscope div.hs-scroll table :is(td,th){text-align:left;vertical-align:top;padding:.25em .7em;
 max-width:34em;border-bottom:1px solid #8884;font-variant-numeric:tabular-nums}
div.halluscope .hs-scroll code{background:#8883;color:inherit;padding:0 .25em;white-space:pre}
.halluscope summary{cursor:pointer;display:list-item}
.halluscope td summary{white-space:nowrap}
.halluscope tr:not(:has(details[open])) + .hs-expansion{display:none}
.halluscope .hs-expansion div{contain:inline-size;max-width:85vw}
.halluscope figure{margin:1em 0}
.halluscope figcaption{opacity:.75;margin-bottom:.4em}
.halluscope dl{margin:.5em 0;font-size:.93em;opacity:.85}
div.halluscope dl :is(dt,dd){display:inline;float:none;margin:0;padding:0;font-weight:normal}
div.halluscope dl dt{font-weight:bold}
.halluscope mark{background:rgba(230,105,10,.55);color:inherit}
.halluscope td > .hs-example{min-width:11em;margin:0}
.halluscope .hs-text{white-space:pre-wrap}
.halluscope .hs-answer{font-size:1.1em;line-height:1.8}
.halluscope .hs-note{opacity:.75}
.halluscope p:is(.hs-success,.hs-warning){border-left:4px solid #0072B2;background:#0072B218;
 padding:.5em .8em}
.halluscope p.hs-warning{border-color:#E69F00;background:#E69F0022}
""")


def render_tag(name: str, *children: object, kind: str = "", **attributes: object) -> Markup:
    """Return an element. `kind` adds the class `hs-{kind}`."""
    attributes = ({"class": f"hs-{kind}"} if kind else {}) | attributes
    attribute_text = Markup().join(Markup(' {}="{}"').format(*item) for item in attributes.items())
    return Markup("<{0}{1}>{2}</{0}>").format(name, attribute_text, Markup().join(map(escape, children)))


def render_card(*children: object) -> Markup:
    """Return a complete display with its styles. The `_ignore` classes stop MathJax from parsing `$`."""
    classes = {"class": "halluscope tex2jax_ignore mathjax_ignore"}
    return render_tag("div", render_tag("style", _CSS), *children, **classes)


def render_title(text: str) -> Markup:
    return render_tag("p", render_tag("b", text))


def render_note(text: str) -> Markup:
    return render_tag("p", text, kind="note")


def render_warning(text: str) -> Markup:
    return render_tag("p", text, kind="warning")


def render_details(summary: object, *children: object) -> Markup:
    return render_tag("details", render_tag("summary", summary), *children)


def render_captioned(caption: str, content: Markup) -> Markup:
    """Return a table or a figure under its caption."""
    return render_tag("figure", render_tag("figcaption", caption), content)


def render_definitions(definitions: Mapping[str, str]) -> Markup:
    entry = Markup("<div><dt>{}: </dt><dd>{}</dd></div>")
    return render_tag("dl", *(entry.format(term, text) for term, text in definitions.items()))


def render_shaded_tokens(
    tokens: Sequence[str], values: ArrayLike, max_value: float = 1.0, underlined: ArrayLike = False
) -> Markup:
    """Return text in which each token is shaded by its value, from 0 to `max_value`."""
    token_values, spans = np.asarray(values, float), []
    opacities = 0.7 * np.clip(token_values / max_value, 0, 1) ** 1.5
    borders = np.where(np.broadcast_to(underlined, len(tokens)), ";border-bottom:2px solid", "")
    for token, value, opacity, border in zip(tokens, token_values, opacities, borders, strict=True):
        style = f"background:rgba(230,105,10,{opacity:.2f}){border}"
        spans.append(render_tag("span", token, title=f"{value:.3f}", style=style))
    return render_tag("span", *spans, kind="text")


def render_token_boundaries(tokens: Sequence[str], start: int) -> Markup:
    """Return text with alternating token backgrounds. Tooltips give positions, counted from `start`."""
    spans = (
        render_tag("span", token.replace("\n", "↵\n"), title=i, style=f"background:#888{3 if i % 2 else 0}")
        for i, token in enumerate(tokens, start)
    )
    return render_tag("span", *spans, kind="text")


def render_table(rows: pd.DataFrame, *, index: bool = False, expansions: Sequence[Markup] = ()) -> Markup:
    """Return `rows` as a table.

    Args:
        rows: The cells. A list is shown as tokens, and `Markup` is included unchanged.
        index: Whether to show the index as the first column.
        expansions: For each row, full-width content that a click on its first cell shows below it.
    """
    names = list(map(format_column_name, ["", *rows] if index else rows))
    body = []
    for number, row in enumerate(rows.itertuples(index=index)):
        cells, expansion = list(map(_render_cell, row)), expansions[number] if expansions else ""
        cells[0] = render_details(cells[0]) if expansion else cells[0]
        body.append(render_tag("tr", *(render_tag("td", cell) for cell in cells)))
        if expansion:
            content = render_tag("td", render_tag("div", expansion), colspan=len(names))
            body.append(render_tag("tr", content, kind="expansion"))
    header = render_tag("thead", render_tag("tr", *(render_tag("th", name) for name in names)))
    return render_tag("div", render_tag("table", header, render_tag("tbody", *body)), kind="scroll")


def render_key_values(values: Mapping[str, object]) -> Markup:
    row = Markup("<tr><th>{}</th><td>{}</td></tr>")
    body = render_tag("tbody", *(row.format(key, _render_cell(value)) for key, value in values.items()))
    return render_tag("div", render_tag("table", body), kind="scroll")


def _render_cell(value: object) -> str:
    if isinstance(value, Markup):
        return value
    if isinstance(value, list):
        return Markup(" ").join(render_tag("code", format_token(token)) for token in value)
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if value is None or value is pd.NA or value != value:
        return ""
    if isinstance(value, int | np.integer):
        return str(value)
    if isinstance(value, Real):
        return f"{value:z#.3g}".rstrip(".")
    return render_tag("span", truncate_text(str(value), 600), kind="text")
