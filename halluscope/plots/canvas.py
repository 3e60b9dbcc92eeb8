"""Vertical layout of panels in a figure. Plotly is imported when the first figure is built."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import unescape
from typing import Any

lazy import plotly.graph_objects as go

from halluscope.plots.style import (
    FONT_SIZE,
    GRAY,
    LINE_HEIGHT,
    PADDING,
    REFERENCE_LINE,
    SANS_CHAR_WIDTH,
    TEMPLATE,
    WARNING_COLOR,
    WIDTH,
)
from halluscope.plots.text import get_display_width, wrap_text
lazy from halluscope.plots.notebook import NotebookFigure

type Figure = go.Figure
type Spec = dict[str, Any]  # Plotly's JSON for a trace, an axis or a layout.

_TEXT_WIDTH = WIDTH - 2 * PADDING
_MAX_COLUMNS = int(_TEXT_WIDTH / SANS_CHAR_WIDTH)
_MAX_BOLD_COLUMNS = int(_MAX_COLUMNS / 1.15)
_LEGEND_GAP = 8  # The top tick label extends half a line above the plot area.


@dataclass
class Panel:
    """One pair of axes. Sizes are in pixels, `title` is plain text, and named traces appear in a legend."""

    traces: list[Spec]
    height: int
    title: str = ""
    x_axis: Spec = field(default_factory=dict)
    y_axis: Spec = field(default_factory=dict)
    left_margin: int = 64
    right_margin: int = 20
    bottom_margin: int = 52
    vertical_lines: Sequence[float] = ()
    horizontal_lines: Sequence[float] = ()

    @property
    def width(self) -> int:
        return WIDTH - self.left_margin - self.right_margin

    @property
    def top_margin(self) -> int:
        return LINE_HEIGHT * len(wrap_text(self.title, _MAX_COLUMNS)) + _estimate_legend_height(self) + 6

    @property
    def outer_height(self) -> int:
        return self.top_margin + self.height + self.bottom_margin


def build_figure(
    title: str, *panels: Panel, notes: Sequence[str] = (), warnings: Sequence[str] = (), caption: str = ""
) -> Figure:
    """Stack `panels` from top to bottom, under a header of plain-text `title`, `warnings` and `notes`.

    `caption` is not drawn: the report prints it next to the figure.
    """
    body_height = sum(panel.outer_height for panel in panels)
    layout: Spec = {"annotations": [], "shapes": [], "showlegend": True, "template": TEMPLATE}
    traces, panel_top = [], body_height
    for number, panel in enumerate(panels, 1):
        suffix = str(number) if number > 1 else ""
        plot_top = panel_top - panel.top_margin
        x_domain = [panel.left_margin / WIDTH, 1 - panel.right_margin / WIDTH]
        y_domain = [(plot_top - panel.height) / body_height, plot_top / body_height]
        layout[f"xaxis{suffix}"] = panel.x_axis | {"domain": x_domain, "anchor": f"y{suffix}"}
        layout[f"yaxis{suffix}"] = panel.y_axis | {"domain": y_domain, "anchor": f"x{suffix}"}
        legend_position = {"x": PADDING / WIDTH, "y": (plot_top + _LEGEND_GAP) / body_height}
        layout[f"legend{suffix}"] = legend_position | {"orientation": "h", "yanchor": "bottom"}
        layout["shapes"] += _build_reference_lines(panel, suffix)
        if panel.title:
            layout["annotations"].append(_build_panel_title(panel.title, panel_top / body_height))
        colorbar_length = min(panel.height, 200) / body_height
        colorbar = {"x": x_domain[1], "y": y_domain[1], "yanchor": "top", "len": colorbar_length, "ypad": 0}
        traces += [_bind_trace(trace, suffix, colorbar) for trace in panel.traces]
        panel_top -= panel.outer_height

    lines = _format_header_lines(title, warnings, notes)
    header_height = round(1.3 * FONT_SIZE * len(lines)) + 2 * PADDING
    height = body_height + header_height
    layout["title"] = {
        "text": "<br>".join(lines),
        "font": {"size": FONT_SIZE},
        "x": PADDING / WIDTH,
        "y": 1 - (PADDING + FONT_SIZE) / height,
        "yanchor": "bottom",
    }
    layout["margin"] = {"l": 0, "r": 0, "b": 0, "t": header_height, "autoexpand": False}
    return NotebookFigure(traces, layout | {"width": WIDTH, "height": height, "meta": {"caption": caption}})


def get_caption(figure: Figure) -> str:
    """Return the caption in `layout.meta`, which a custom probe's figure may lack."""
    meta = figure.layout.meta
    return meta.get("caption", "") if isinstance(meta, dict) else ""


def _format_header_lines(title: str, warnings: Sequence[str], notes: Sequence[str]) -> list[str]:
    blocks = [
        ([title], "font-weight:bold", _MAX_BOLD_COLUMNS),
        (warnings, f"color:{WARNING_COLOR};font-weight:bold", _MAX_BOLD_COLUMNS),
        (notes, f"color:{GRAY}", _MAX_COLUMNS),
    ]
    return [
        f'<span style="{style}">{line}</span>'
        for texts, style, max_width in blocks
        for text in texts
        for line in wrap_text(text, max_width)
    ]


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
    widths = [get_display_width(name) * SANS_CHAR_WIDTH + 38 for name in names]
    column_count = len(names) if sum(widths) <= _TEXT_WIDTH else max(1, int(_TEXT_WIDTH / max(widths)))
    return 22 * math.ceil(len(names) / column_count) + 10 + _LEGEND_GAP


def _build_reference_lines(panel: Panel, suffix: str) -> list[Spec]:
    line = {"type": "line", "line": REFERENCE_LINE}
    vertical = line | {"xref": f"x{suffix}", "yref": f"y{suffix} domain", "y0": 0, "y1": 1}
    horizontal = line | {"yref": f"y{suffix}", "xref": f"x{suffix} domain", "x0": 0, "x1": 1}
    return [
        *(vertical | {"x0": x, "x1": x} for x in panel.vertical_lines),
        *(horizontal | {"y0": y, "y1": y} for y in panel.horizontal_lines),
    ]


def _build_panel_title(title: str, y: float) -> Spec:
    position = {"xref": "paper", "yref": "paper", "x": PADDING / WIDTH, "y": y}
    style = {"xanchor": "left", "yanchor": "top", "showarrow": False, "align": "left", "borderpad": 0}
    return position | style | {"text": "<br>".join(wrap_text(title, _MAX_COLUMNS))}
