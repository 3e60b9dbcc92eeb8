"""Panels, and their vertical layout in a figure. Plotly is imported when the first figure is built."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from html import unescape
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
lazy import plotly.graph_objects as go

from halluscope.plots import style
from halluscope.plots.text import escape_text, get_display_width, truncate_line, wrap_text
lazy from halluscope.plots.notebook import NotebookFigure

type Figure = go.Figure
type Spec = dict[str, Any]  # Plotly's JSON for a trace, an axis or a layout.

MAX_ROW_LABELS = 48
_TEXT_WIDTH = style.WIDTH - 2 * style.PADDING
_MAX_COLUMNS = int(_TEXT_WIDTH / style.SANS_CHAR_WIDTH)
_MAX_BOLD_COLUMNS = int(_MAX_COLUMNS / 1.15)
_LEGEND_GAP = 8  # The top tick label extends half a line above the plot area.


@dataclass
class Panel:
    """One pair of axes. Sizes are in pixels, and named traces appear in a legend.

    Titles, names and drawn texts are plain text. Hover texts are markup, so the caller escapes them.
    """

    height: int
    x_axis: Spec = field(default_factory=dict)
    y_axis: Spec = field(default_factory=dict)
    title: str = ""
    left_margin: int = 64
    right_margin: int = 20
    bottom_margin: int = 52
    vertical_lines: Sequence[float] = ()
    horizontal_lines: Sequence[float] = ()
    traces: list[Spec] = field(default_factory=list)

    @property
    def width(self) -> int:
        return style.WIDTH - self.left_margin - self.right_margin

    @property
    def top_margin(self) -> int:
        title_height = style.LINE_HEIGHT * len(wrap_text(self.title, _MAX_COLUMNS))
        return title_height + _estimate_legend_height(self) + 6

    @property
    def outer_height(self) -> int:
        return self.top_margin + self.height + self.bottom_margin

    def add_trace(self, kind: str, x: ArrayLike, y: ArrayLike, name: str = "", **options: Any) -> None:
        legend = {"name": escape_text(name)} if name else {}
        self.traces.append({"type": kind, "x": np.asarray(x), "y": np.asarray(y)} | legend | options)

    def add_points(
        self, x: ArrayLike, y: ArrayLike, hover_texts: Sequence[str], marker: Spec, **options: Any
    ) -> None:
        defaults: Spec = {"mode": "markers", "hovertext": np.array(hover_texts, object), "hoverinfo": "text"}
        x, y = np.asarray(x, np.float32), np.asarray(y, np.float32)
        self.add_trace("scatter", x, y, marker=marker, **defaults | options)

    def add_line(self, x: ArrayLike, y: ArrayLike, line: Spec, name: str = "", **options: Any) -> None:
        template = f"{escape_text(name)} (%{{x:.3~g}}, %{{y:.3f}})<extra></extra>"
        options = {"mode": "lines", "line": line, "hovertemplate": template} | options
        self.add_trace("scatter", x, y, name, **options)

    def add_texts(
        self, x: ArrayLike, y: ArrayLike, texts: Iterable[str], side: str = "center", **font: str
    ) -> None:
        options: Spec = {"mode": "text", "text": list(map(escape_text, texts)), "textfont": font}
        options |= {"textposition": f"middle {side}", "hoverinfo": "skip", "cliponaxis": False}
        self.add_trace("scatter", x, y, **options)

    def add_bars(self, lengths: ArrayLike, color: str | list[str], **options: Any) -> None:
        """Add one horizontal bar to each row."""
        options = {"orientation": "h", "marker": {"color": color}, "hoverinfo": "text"} | options
        self.add_trace("bar", lengths, np.arange(np.size(lengths)), **options)

    def add_colorbar(self, scale: style.ColorScale, low: float, high: float) -> None:
        """Add a standalone colorbar, independent of the trace type that draws the cells."""
        ticks = np.interp([1e-6, 0.5, 1 - 1e-6], [0, 1], [low, high])  # Plotly may drop an endpoint's tick.
        labels = [f"{float(f'{value:.2g}'):zg}".replace("-", "−") for value in (low, (low + high) / 2, high)]
        colorbar = {"thickness": 10, "outlinewidth": 0, "tickvals": ticks, "ticktext": labels}
        marker: Spec = {"color": [low], "colorscale": scale, "cmin": low, "cmax": high}
        marker |= {"showscale": True, "colorbar": colorbar}
        self.traces.append({"type": "scatter", "mode": "markers", "x": [None], "y": [None], "marker": marker})
        self.right_margin = style.COLORBAR_WIDTH

    def add_heatmap(
        self, values: Float[np.ndarray, "row column"], center: float | None, limit: float = 0, **options: Any
    ) -> None:
        """Add cells and their colorbar, over `center ± limit`, or [0, `limit`] if `center` is None."""
        origin = center or 0
        limit = limit or float(np.nanmax(np.abs(values - origin), initial=0)) or 1.0
        low, high = (0, limit) if center is None else (origin - limit, origin + limit)
        scale = options.pop("colorscale", style.BLUE_SCALE if center is None else style.DIVERGING_SCALE)
        options["hovertemplate"] += ": %{z:.3~g}<extra></extra>"
        # `meta` tells `vectorize_heatmaps` that the coordinates are integers from 0.
        cells: Spec = {"type": "heatmap", "meta": "cells", "z": values.astype(np.float32), "showscale": False}
        self.traces.append(cells | {"colorscale": scale, "zmin": low, "zmax": high} | options)
        self.add_colorbar(scale, low, high)

    def set_row_axis(self, names: Sequence[object], max_width: int = 30) -> None:
        """Set a top-down axis with one row per name, and the margin and height that its labels require."""
        step = 2 * math.ceil(len(names) / MAX_ROW_LABELS) if len(names) > MAX_ROW_LABELS else 1
        labels = [wrap_text(truncate_line(name, 5 * max_width // 2), max_width) for name in names[::step]]
        ticks: Spec = {
            "tickvals": list(range(0, len(names), step)),
            "ticktext": list(map("<br>".join, labels)),
        }
        self.y_axis = {"range": [max(1, len(names)) - 0.5, -0.5], "showgrid": False, "ticklabelstandoff": 4}
        self.y_axis |= ticks
        lines = [unescape(line) for label in labels for line in label]
        widths = [get_display_width(line) + 0.45 * sum(map(str.isupper, line)) for line in lines]
        self.left_margin = round(style.SANS_CHAR_WIDTH * max(widths, default=0)) + 2 * style.PADDING
        if (line_count := max(map(len, labels), default=1)) > 1:
            self.height = max(self.height, len(labels) * (4 + 18 * line_count))


def build_figure(
    title: str, *panels: Panel, notes: Sequence[str] = (), warnings: Sequence[str] = (), caption: str = ""
) -> Figure:
    """Stack `panels` from top to bottom, under a header of plain-text `title`, `warnings` and `notes`.

    `caption` is not drawn: the report prints it next to the figure.
    """
    body_height = sum(panel.outer_height for panel in panels)
    layout: Spec = {"annotations": [], "shapes": [], "showlegend": True, "template": style.TEMPLATE}
    traces, panel_top = [], body_height
    for number, panel in enumerate(panels, 1):
        suffix = str(number) if number > 1 else ""
        plot_top = panel_top - panel.top_margin
        x_domain = [panel.left_margin / style.WIDTH, 1 - panel.right_margin / style.WIDTH]
        y_domain = [(plot_top - panel.height) / body_height, plot_top / body_height]
        layout[f"xaxis{suffix}"] = panel.x_axis | {"domain": x_domain, "anchor": f"y{suffix}"}
        layout[f"yaxis{suffix}"] = panel.y_axis | {"domain": y_domain, "anchor": f"x{suffix}"}
        legend_position = {"x": style.PADDING / style.WIDTH, "y": (plot_top + _LEGEND_GAP) / body_height}
        layout[f"legend{suffix}"] = legend_position | {"orientation": "h", "yanchor": "bottom"}
        layout["shapes"] += _build_reference_lines(panel, suffix)
        if panel.title:
            layout["annotations"].append(_build_panel_title(panel.title, panel_top / body_height))
        colorbar_length = min(panel.height, 200) / body_height
        colorbar = {"x": x_domain[1], "y": y_domain[1], "yanchor": "top", "len": colorbar_length, "ypad": 0}
        traces += [_bind_trace(trace, suffix, colorbar) for trace in panel.traces]
        panel_top -= panel.outer_height

    lines = _wrap_header([title], "font-weight:bold", _MAX_BOLD_COLUMNS)
    lines += _wrap_header(warnings, f"color:{style.WARNING_COLOR};font-weight:bold", _MAX_BOLD_COLUMNS)
    lines += _wrap_header(notes, f"color:{style.GRAY}", _MAX_COLUMNS)
    header_height = round(1.3 * style.FONT_SIZE * len(lines)) + 2 * style.PADDING
    height = body_height + header_height
    title_y = 1 - (style.PADDING + style.FONT_SIZE) / height
    position: Spec = {"x": style.PADDING / style.WIDTH, "y": title_y, "yanchor": "bottom"}
    layout["title"] = position | {"text": "<br>".join(lines), "font": {"size": style.FONT_SIZE}}
    layout["margin"] = {"l": 0, "r": 0, "b": 0, "t": header_height, "autoexpand": False}
    layout |= {"width": style.WIDTH, "height": height, "meta": {"caption": caption}}
    return NotebookFigure(traces, layout)


def _wrap_header(texts: Sequence[str], css: str, max_width: int) -> list[str]:
    return [f'<span style="{css}">{line}</span>' for text in texts for line in wrap_text(text, max_width)]


def _bind_trace(trace: Spec, suffix: str, colorbar: Spec) -> Spec:
    """Attach `trace` to the axes, legend and colorbar position of its panel."""
    bindings: Spec = {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}", "legend": f"legend{suffix}"}
    if "colorbar" in (marker := trace.get("marker", {})):
        bindings["marker"] = marker | {"colorbar": marker["colorbar"] | colorbar}
    return {"showlegend": "name" in trace} | trace | bindings


def _estimate_legend_height(panel: Panel) -> int:
    """Plotly uses one row if the entries fit, and otherwise columns as wide as the widest entry."""
    names = [unescape(trace["name"]) for trace in panel.traces if "name" in trace]
    if not names:
        return 0
    widths = [get_display_width(name) * style.SANS_CHAR_WIDTH + 38 for name in names]
    column_count = len(names) if sum(widths) <= _TEXT_WIDTH else max(1, int(_TEXT_WIDTH / max(widths)))
    return 22 * math.ceil(len(names) / column_count) + 10 + _LEGEND_GAP


def _build_reference_lines(panel: Panel, suffix: str) -> list[Spec]:
    line: Spec = {"type": "line", "line": style.REFERENCE_LINE}
    vertical = line | {"xref": f"x{suffix}", "yref": f"y{suffix} domain", "y0": 0, "y1": 1}
    horizontal = line | {"yref": f"y{suffix}", "xref": f"x{suffix} domain", "x0": 0, "x1": 1}
    lines = [vertical | {"x0": x, "x1": x} for x in panel.vertical_lines]
    return lines + [horizontal | {"y0": y, "y1": y} for y in panel.horizontal_lines]


def _build_panel_title(title: str, y: float) -> Spec:
    position = {"xref": "paper", "yref": "paper", "x": style.PADDING / style.WIDTH, "y": y}
    alignment = {"xanchor": "left", "yanchor": "top", "showarrow": False, "align": "left", "borderpad": 0}
    return position | alignment | {"text": "<br>".join(wrap_text(title, _MAX_COLUMNS))}
