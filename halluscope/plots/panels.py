"""The traces, axes and panels that several figures share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from halluscope.errors import InputError
from halluscope.plots.canvas import Panel, Spec
from halluscope.plots.style import (
    BLUE_SCALE,
    CLASS_STYLES,
    COLORBAR_WIDTH,
    DIVERGING_SCALE,
    FONT_SIZE,
    LINE_HEIGHT,
    MONO_CHAR_WIDTH,
    MONO_FONT,
    PADDING,
    SANS_CHAR_WIDTH,
    WIDTH,
    ColorScale,
)
from halluscope.plots.text import escape_text, format_token, get_display_width, truncate_line, truncate_text

MAX_POINTS = 3000  # More points overlap and slow the browser.
_MAX_ROW_LABELS, _MAX_CELLS_WITH_HOVER_TEXT = 48, 30_000


def validate_choice(value: str, options: Sequence[str], parameter: str) -> None:
    if value not in options:
        raise InputError(f"There is no {parameter} {value!r}. Choose from {', '.join(options)}.")


def sample_rows(table: pd.DataFrame, max_rows: int = MAX_POINTS) -> pd.DataFrame:
    return table if len(table) <= max_rows else table.sample(max_rows, random_state=0)


def describe_sampling(row_count: int, noun: str) -> list[str]:
    """Return the note for a figure that draws only `MAX_POINTS` of its rows, or no note."""
    return [f"Points: {MAX_POINTS:,} of the {row_count:,} {noun}."] if row_count > MAX_POINTS else []


def build_scatter_trace(
    x: ArrayLike, y: ArrayLike, hover_texts: Sequence[str], marker: Spec, **options: Any
) -> Spec:
    """`hover_texts` must already be escaped."""
    position = {"x": np.asarray(x, np.float32), "y": np.asarray(y, np.float32)}
    hover = {"hovertext": np.array(hover_texts, object), "hoverinfo": "text"}
    return {"type": "scatter", "mode": "markers", "marker": marker} | position | hover | options


def build_text_trace(
    x: ArrayLike, y: ArrayLike, texts: Sequence[str], position: str = "middle center", **font: str
) -> Spec:
    """`texts` must already be escaped."""
    style = {"textposition": position, "textfont": font, "hoverinfo": "skip", "cliponaxis": False}
    return {"type": "scatter", "mode": "text", "x": np.asarray(x), "y": np.asarray(y), "text": texts} | style


def build_line_trace(x: ArrayLike, y: ArrayLike, style: Spec, name: str = "", **options: Any) -> Spec:
    trace = {"type": "scatter", "mode": "lines", "x": np.asarray(x), "y": np.asarray(y), "line": style}
    trace["hovertemplate"] = f"{escape_text(name)} (%{{x:.3~g}}, %{{y:.3f}})<extra></extra>"
    return trace | ({"name": escape_text(name)} if name else {}) | options


def build_row_axis(names: Sequence[object], max_width: int = 30) -> tuple[Spec, int]:
    """Return a top-down axis with one row per name, and the left margin that its labels require."""
    step = 2 * math.ceil(len(names) / _MAX_ROW_LABELS) if len(names) > _MAX_ROW_LABELS else 1
    labels = [truncate_line(name, max_width) for name in names[::step]]
    axis = {
        "tickvals": list(range(0, len(names), step)),
        "ticktext": list(map(escape_text, labels)),
        "range": [max(1, len(names)) - 0.5, -0.5],
        "showgrid": False,
        "ticklabelstandoff": 4,
    }
    widths = [get_display_width(label) + 0.45 * sum(map(str.isupper, label)) for label in labels]
    return axis, round(SANS_CHAR_WIDTH * max(widths, default=0)) + 2 * PADDING


def build_token_axis(tokens: Sequence[str], axis_width: int) -> tuple[Spec, int]:
    """Return an axis with one column per token, and the bottom margin that its labels require.

    Coordinates are positions, so repeated tokens keep separate columns. The token text is shown if it fits
    in `axis_width` pixels.
    """
    axis = {"range": [-0.5, len(tokens) - 0.5], "showgrid": False}
    column_width = axis_width / len(tokens)
    if column_width < FONT_SIZE:
        return axis | {"title": "token position"}, 52
    labels = [truncate_text(format_token(token), 12) for token in tokens]
    axis |= {
        "tickvals": list(range(len(labels))),
        "ticktext": list(map(escape_text, labels)),
        "tickfont": {"family": MONO_FONT},
    }
    label_width = round(MONO_CHAR_WIDTH * max(map(get_display_width, labels)))
    if label_width + PADDING <= column_width:
        return axis | {"tickangle": 0}, LINE_HEIGHT + 2 * PADDING
    return axis | {"tickangle": -90}, label_width + 2 * PADDING


def build_interval_panel(
    names: Sequence[object],
    estimates: pd.DataFrame,
    kinds: Sequence[str],
    markers: dict[str, Spec],
    x_title: str,
) -> Panel:
    """Draw one row per name. `estimates` has three columns: the value and its lower and upper bounds."""
    values, lows, highs = estimates.to_numpy(float).T
    hover_texts = [
        f"{escape_text(name)}<br>{value:.3g} [{low:.3g}, {high:.3g}]"
        for name, value, low, high in zip(names, values, lows, highs, strict=True)
    ]
    traces = []
    for kind, marker in markers.items():
        if rows := [index for index, row_kind in enumerate(kinds) if row_kind == kind]:
            error_bars = {"array": (highs - values)[rows], "arrayminus": (values - lows)[rows]}
            options: Spec = {"error_x": error_bars | {"color": marker["color"], "thickness": 1.5, "width": 0}}
            if len(markers) > 1:
                options["name"] = escape_text(kind)
            texts = [hover_texts[index] for index in rows]
            traces.append(build_scatter_trace(values[rows], rows, texts, {"size": 9} | marker, **options))
    y_axis, left_margin = build_row_axis(names, 34)
    height = 22 * max(2, len(names))
    return Panel(traces, height, x_axis={"title": x_title}, y_axis=y_axis, left_margin=left_margin)


def build_colorbar_trace(scale: ColorScale, low: float, high: float) -> Spec:
    """Return a standalone colorbar, independent of the trace type that draws the cells."""
    ticks = np.interp([1e-6, 0.5, 1 - 1e-6], [0, 1], [low, high])  # Plotly may drop a tick at an endpoint.
    labels = [f"{float(f'{value:.2g}'):zg}".replace("-", "−") for value in (low, (low + high) / 2, high)]
    colorbar = {"thickness": 10, "outlinewidth": 0, "tickvals": ticks, "ticktext": labels}
    marker = {"color": [low], "colorscale": scale, "cmin": low, "cmax": high}
    marker |= {"showscale": True, "colorbar": colorbar}
    return {"type": "scatter", "mode": "markers", "x": [None], "y": [None], "marker": marker}


def build_heatmap_traces(
    values: Float[np.ndarray, "row column"],
    hover_template: str,
    center: float | None,
    limit: float | None = None,
    **options: Any,
) -> list[Spec]:
    """Return the cells and their colorbar, over `center ± limit`, or [0, `limit`] if `center` is None."""
    origin = center or 0
    limit = limit or float(np.nanmax(np.abs(values - origin), initial=0)) or 1.0
    low, high = (0, limit) if center is None else (origin - limit, origin + limit)
    trace: Spec = {
        "type": "heatmap",
        "meta": "cells",  # Tells `vectorize_heatmaps` that the coordinates are integers from 0.
        "z": values.astype(np.float32),
        "colorscale": BLUE_SCALE if center is None else DIVERGING_SCALE,
        "zmin": low,
        "zmax": high,
        "showscale": False,
        "hovertemplate": f"{hover_template}: %{{z:.3~g}}<extra></extra>",
    } | options
    return [trace, build_colorbar_trace(trace["colorscale"], low, high)]


def build_token_heatmap(
    values: Float[np.ndarray, "row token"],
    names: Sequence[str],
    tokens: Sequence[str],
    center: float | None,
    **options: Any,
) -> Panel:
    """Draw one row per name and one column per token. `options` go to `build_heatmap_traces`."""
    hover_template = "token %{x}, row %{y}"
    if values.size <= _MAX_CELLS_WITH_HOVER_TEXT:
        column_texts = np.array([f"{i}: {escape_text(token)}<br>" for i, token in enumerate(tokens)], object)
        row_texts = np.array([[escape_text(name)] for name in names], object)
        options["text"], hover_template = column_texts + row_texts, "%{text}"
    options.setdefault("ygap", int(len(values) <= _MAX_ROW_LABELS))
    y_axis, left_margin = build_row_axis(names, 20)
    x_axis, bottom_margin = build_token_axis(tokens, WIDTH - left_margin - COLORBAR_WIDTH)
    traces = build_heatmap_traces(values, hover_template, center, **options)
    height = (LINE_HEIGHT - 2) * min(max(len(values), 4), _MAX_ROW_LABELS)
    return Panel(traces, height, "", x_axis, y_axis, left_margin, COLORBAR_WIDTH, bottom_margin)


def build_class_histogram(
    values: pd.Series, hallucinated: pd.Series, x_axis: Spec, mask: ArrayLike = True
) -> Panel:
    """Draw the fraction of each class per bin. Values outside `mask` count only in the denominator."""
    edges, traces = np.histogram_bin_edges(values[mask & values.notna()], 30), []
    for label, name, color in CLASS_STYLES:
        in_class = hallucinated == label
        counts, _ = np.histogram(values[in_class & mask], edges)
        traces.append(
            {
                "type": "bar",
                "name": name,
                "x": (edges[1:] + edges[:-1]) / 2,
                "y": counts / max(1, in_class.sum()),
                "width": np.diff(edges),
                "marker": {"color": color, "opacity": 0.6},
                "hovertemplate": f"%{{y:.1%}} of {name} answers near %{{x:.3~g}}<extra></extra>",
            }
        )
    y_axis = {"tickformat": ".2~%", "nticks": 4, "title": "answers"}
    return Panel(traces, 110, x_axis=x_axis, y_axis=y_axis, left_margin=76)
