"""The panels and point labels that several figures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from einops import rearrange
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from halluscope.errors import InputError
from halluscope.plots import style
from halluscope.plots.canvas import MAX_ROW_LABELS, Panel, Spec
from halluscope.plots.text import escape_text, format_token, get_display_width, truncate_line, truncate_text

MAX_POINTS = 3000  # More points overlap and slow the browser.
COLUMN_COUNT = int(
    (style.WIDTH - style.PADDING - style.COLORBAR_WIDTH) / style.MONO_CHAR_WIDTH
)  # Of wrapped token text.
INTERVAL_NOTE = "Lines are 95% intervals."
_MAX_CELLS_WITH_HOVER_TEXT = 30_000
_EMPTY_TOKEN_WIDTH = 0.2  # Columns for a token that holds only some of a character's bytes.
_GRID_STEP, _CLEARANCE = 6, 5  # Pixels.
_POINT_OVERLAP_COST, _LABEL_OVERLAP_COST = 1e3, 1e6  # In pixels of distance from the labeled point.


def validate_choice(value: str, options: Sequence[str], parameter: str) -> None:
    if value not in options:
        raise InputError(f"There is no {parameter} {value!r}. Choose from {', '.join(options)}.")


def sample_rows(table: pd.DataFrame, max_rows: int = MAX_POINTS) -> pd.DataFrame:
    return table if len(table) <= max_rows else table.sample(max_rows, random_state=0)


def describe_sampling(row_count: int, noun: str) -> list[str]:
    """Return the note for a figure that draws only `MAX_POINTS` of its rows, or no note."""
    return [f"Points: {MAX_POINTS:,} of the {row_count:,} {noun}."] if row_count > MAX_POINTS else []


def build_integer_axis(title: str, max_value: float) -> Spec:
    return {"title": title} | ({"dtick": 1} if max_value <= 8 else {})


def build_interval_panel(
    names: Sequence[object], estimates: pd.DataFrame, kinds: ArrayLike, markers: dict[str, Spec], x_title: str
) -> Panel:
    """Draw one row per name. `estimates` has three columns: the value and its lower and upper bounds."""
    panel = Panel(22 * max(2, len(names)), {"title": x_title})
    panel.set_row_axis(names, 34)
    for kind, marker in markers.items():
        if rows := np.flatnonzero(np.asarray(kinds, object) == kind).tolist():
            values, lows, highs = estimates.to_numpy(float)[rows].T
            texts = [
                f"{escape_text(names[row])}<br>{value:.3g} [{low:.3g}, {high:.3g}]"
                for row, value, low, high in zip(rows, values, lows, highs, strict=True)
            ]
            errors: Spec = {"array": highs - values, "arrayminus": values - lows, "color": marker["color"]}
            errors |= {"thickness": 1.5, "width": 0}
            name = kind if len(markers) > 1 else ""
            panel.add_points(values, rows, texts, {"size": 9} | marker, name=name, error_x=errors)
    return panel


def build_token_heatmap(
    values: Float[np.ndarray, "row token"], names: Sequence[str], tokens: Sequence[str], **options: Any
) -> Panel:
    """Draw one row per name and one column per token. `options` go to `Panel.add_heatmap`."""
    hover: Spec = {"hovertemplate": "token %{x}, row %{y}"}
    if values.size <= _MAX_CELLS_WITH_HOVER_TEXT:
        column_texts = np.array([f"{i}: {escape_text(token)}<br>" for i, token in enumerate(tokens)], object)
        row_texts = np.array([[escape_text(name)] for name in names], object)
        hover = {"text": column_texts + row_texts, "hovertemplate": "%{text}"}
    options.setdefault("ygap", int(len(values) <= MAX_ROW_LABELS))
    panel = Panel((style.LINE_HEIGHT - 2) * min(max(len(values), 4), MAX_ROW_LABELS))
    panel.add_heatmap(values, **hover, **options)
    panel.set_row_axis(names, 20)
    _set_token_axis(panel, tokens)
    return panel


def _set_token_axis(panel: Panel, tokens: Sequence[str]) -> None:
    """Coordinates are positions, so repeated tokens keep separate columns. Token text is shown if it fits."""
    panel.x_axis = {"range": [-0.5, len(tokens) - 0.5], "showgrid": False}
    column_width = panel.width / len(tokens)
    if column_width < style.FONT_SIZE:
        panel.x_axis["title"] = "token position"
        return
    labels = [truncate_text(format_token(token), 12) for token in tokens]
    label_width = round(style.MONO_CHAR_WIDTH * max(map(get_display_width, labels)))
    is_horizontal = label_width + style.PADDING <= column_width
    panel.x_axis |= {"tickvals": list(range(len(labels))), "ticktext": list(map(escape_text, labels))}
    panel.x_axis |= {"tickfont": {"family": style.MONO_FONT}, "tickangle": 0 if is_horizontal else -90}
    panel.bottom_margin = (style.LINE_HEIGHT if is_horizontal else label_width) + 2 * style.PADDING


def build_class_histogram(
    values: pd.Series, hallucinated: pd.Series, x_axis: Spec, mask: ArrayLike = True
) -> Panel:
    """Draw the fraction of each class per bin. Values outside `mask` count only in the denominator."""
    panel = Panel(110, x_axis, {"tickformat": ".2~%", "nticks": 4, "title": "answers"}, left_margin=76)
    edges = np.histogram_bin_edges(values[mask & values.notna()], 30)
    centers = (edges[1:] + edges[:-1]) / 2
    for label, name, color in style.CLASS_STYLES:
        in_class = hallucinated == label
        fractions = np.histogram(values[in_class & mask], edges)[0] / max(1, in_class.sum())
        options: Spec = {"width": np.diff(edges), "marker": {"color": color, "opacity": 0.6}}
        template = f"%{{y:.1%}} of {name} answers near %{{x:.3~g}}<extra></extra>"
        panel.add_trace("bar", centers, fractions, name, hovertemplate=template, **options)
    return panel


def build_token_text_panel(
    tokens: Sequence[str],
    values: ArrayLike,
    name: str,
    limit: float,
    scale: style.ColorScale = style.ORANGE_SCALE,
) -> Panel:
    """Color each token from 0 to `limit`. A token whose value is NaN is a gray caption with no box."""
    values = np.asarray(values, float)
    has_box = ~np.isnan(values)
    labels = [
        truncate_line(token if boxed else token.rstrip("\n"), COLUMN_COUNT)
        for token, boxed in zip(tokens, has_box, strict=True)
    ]
    widths = np.array([get_display_width(label) or _EMPTY_TOKEN_WIDTH for label in labels])
    columns, rows = compute_token_layout(tokens, widths)
    line_count = max(3, int(rows.max(initial=0)) + 1)
    panel = Panel((style.LINE_HEIGHT + 2) * line_count, left_margin=style.PADDING, bottom_margin=16)
    panel.x_axis = {"visible": False, "fixedrange": True, "range": [0, COLUMN_COUNT]}
    panel.y_axis = panel.x_axis | {"range": [line_count - 0.5, -0.5]}
    # Explicit colors, because Plotly.js logs a warning for each bar with a numeric color.
    marker = {"color": style.sample_colors(values[has_box] / limit, scale), "line": {"width": 0}}
    hover_texts = [
        f"{escape_text(tokens[i])}<br>{name} {values[i]:.3g}" for i in np.flatnonzero(has_box).tolist()
    ]
    options: Spec = {"orientation": "h", "width": 0.9, "hovertext": hover_texts, "hoverinfo": "text"}
    panel.add_trace("bar", widths[has_box], rows[has_box], base=columns[has_box], marker=marker, **options)
    texts = np.array([label.replace(" ", "\u00a0") for label in labels], object)
    centers = columns + widths / 2
    for mask, color in ((has_box, style.BLACK), (~has_box, style.GRAY)):
        panel.add_texts(centers[mask], rows[mask], texts[mask], family=style.MONO_FONT, color=color)
    panel.add_colorbar(scale, 0, limit)
    return panel


def compute_token_layout(
    tokens: Sequence[str], widths: Float[np.ndarray, " token"]
) -> tuple[Float[np.ndarray, " token"], Int[np.ndarray, " token"]]:
    """Return each token's column and row. Lines break after a newline, and between words if possible."""
    starts_word = np.array([token[:1].isspace() for token in tokens], bool)
    starts_word[1:] |= np.array([token[-1:].isspace() for token in tokens[:-1]], bool)
    starts_word[:1] = True
    word_ids = np.cumsum(starts_word) - 1
    word_widths = np.bincount(word_ids, widths)[word_ids]
    required_widths = np.where(starts_word & (word_widths <= COLUMN_COUNT), word_widths, widths)
    columns, rows, column, row = [], [], 0.0, 0
    for token, width, required_width in zip(tokens, widths, required_widths, strict=True):
        if column and column + required_width > COLUMN_COUNT:
            column, row = 0.0, row + 1
        columns.append(column)
        rows.append(row)
        column = COLUMN_COUNT if "\n" in token else column + width
    return np.array(columns), np.array(rows)


def add_point_labels(panel: Panel, anchors: Float[np.ndarray, "label 2"], texts: Sequence[str]) -> None:
    """Add leader lines and labels, each at the grid position nearest to its anchor that overlaps nothing.

    `anchors` are in data coordinates. `panel` must have only points, and a `range` on both axes.
    """
    points = np.vstack([np.empty((0, 2)), *(np.c_[trace["x"], trace["y"]] for trace in panel.traces)])
    origin, end = np.array([panel.x_axis["range"], panel.y_axis["range"]]).T
    size = np.array([panel.width, panel.height])
    pixels_per_unit = size / (end - origin)
    point_pixels = np.unique(((points - origin) * pixels_per_unit / 2).round() * 2, axis=0)
    grid = rearrange(np.mgrid[: size[0] : _GRID_STEP, : size[1] : _GRID_STEP], "xy x y -> (x y) xy")
    centers, half_sizes, leader_lines = np.empty((0, 2)), np.empty((0, 2)), []
    for anchor, text in zip((anchors - origin) * pixels_per_unit, texts, strict=True):
        half_size = np.array([(get_display_width(text) + 1) * style.SANS_CHAR_WIDTH, style.FONT_SIZE]) / 2
        candidates = grid[((grid >= half_size) & (grid <= size - half_size)).all(axis=1)]
        costs = (
            np.linalg.norm(candidates - anchor, axis=1)
            + _POINT_OVERLAP_COST * _find_overlaps(candidates, point_pixels, half_size + _CLEARANCE)
            + _LABEL_OVERLAP_COST * _find_overlaps(candidates, centers, half_size + half_sizes + 2)
        )
        center = candidates[costs.argmin()]
        centers, half_sizes = np.vstack([centers, center]), np.vstack([half_sizes, half_size])
        leader_lines += [anchor, np.clip(anchor, center - half_size, center + half_size), [np.nan, np.nan]]
    line_x, line_y = (np.reshape(leader_lines, (-1, 2)) / pixels_per_unit + origin).T
    text_x, text_y = (centers / pixels_per_unit + origin).T
    panel.add_line(line_x, line_y, {"color": style.GRAY, "width": 0.7}, hoverinfo="skip", hovertemplate=None)
    panel.add_texts(text_x, text_y, texts)


def _find_overlaps(
    candidates: Float[np.ndarray, "candidate 2"],
    obstacles: Float[np.ndarray, "obstacle 2"],
    min_offsets: Float[np.ndarray, "*obstacle 2"],
) -> Bool[np.ndarray, " candidate"]:
    """Return whether each candidate is within `min_offsets` of some obstacle on both axes."""
    x_overlaps, y_overlaps = (
        np.abs(candidates[:, [axis]] - obstacles[:, axis]) < min_offsets[..., axis] for axis in (0, 1)
    )
    return (x_overlaps & y_overlaps).any(axis=1)
