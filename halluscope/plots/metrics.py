"""Figures of an evaluation."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
import pandas as pd

from halluscope.plots.canvas import Figure, Panel, Spec, build_figure
from halluscope.plots.panels import (
    build_interval_panel,
    build_line_trace,
    build_scatter_trace,
    build_text_trace,
    validate_choice,
)
from halluscope.plots.style import (
    BLACK,
    CLASS_STYLES,
    GRAY,
    PADDING,
    REFERENCE_LINE,
    SERIES_COLORS,
    TRUTHFUL_COLOR,
)
from halluscope.plots.text import escape_text, format_column_name, format_example_hover, truncate_line

_KIND_MARKERS: dict[str, Spec] = {
    "detector": {"color": BLACK, "symbol": "diamond", "size": 11},
    "probe": {"color": TRUTHFUL_COLOR},
    "baseline": {"color": GRAY, "symbol": "square-open"},
}
_UNIT_AXIS = {"range": [-0.02, 1.02], "dtick": 0.2}
_INTERVAL_NOTE = "Lines are 95% intervals, from resampling questions."
_MAX_GROUPS, _MAX_CURVE_POINTS = 40, 400


def comparison(table: pd.DataFrame, metric: str = "auroc", title: str = "Probes and baselines") -> Figure:
    """Plot one metric of each score, with its 95% interval.

    Args:
        table: `Evaluation.table` or `Evaluation.token_table`.
        metric: A column of `table` that has `_low` and `_high` bounds.
        title: The figure title.
    """
    validate_choice(metric, [name.removesuffix("_low") for name in table if name.endswith("_low")], "metric")
    kinds = list(table.get("kind", np.where(table.index == "risk", "detector", "baseline")))
    estimates = _select_estimates(table, metric)
    panel = build_interval_panel(
        list(table.index), estimates, kinds, _KIND_MARKERS, format_column_name(metric)
    )
    panel.vertical_lines = [0.5] if metric in ("auroc", "pair_accuracy") else []
    caption = "The further right a point is, the better that score ranks hallucinated above truthful text."
    return build_figure(title, panel, notes=[_INTERVAL_NOTE], caption=caption)


def roc(curves: pd.DataFrame) -> Figure:
    """Plot the ROC curve of each score.

    Args:
        curves: `Evaluation.curves`.
    """
    traces = [_build_diagonal(), *_build_curve_traces(curves, "false_alarm_rate", "recall", "linear")]
    x_axis, y_axis = _UNIT_AXIS | {"title": "false-alarm rate"}, _UNIT_AXIS | {"title": "recall"}
    caption = (
        "Each curve shows the fraction of hallucinated answers that are flagged (recall) against the "
        "fraction of truthful ones that are, as the threshold varies; the top left corner is perfect."
    )
    return build_figure("ROC", Panel(traces, 300, x_axis=x_axis, y_axis=y_axis), caption=caption)


def precision_recall(curves: pd.DataFrame) -> Figure:
    """Plot the precision-recall curve of each score.

    Args:
        curves: `Evaluation.curves`.
    """
    x_axis, y_axis = _UNIT_AXIS | {"title": "recall"}, _UNIT_AXIS | {"title": "precision"}
    traces = _build_curve_traces(
        curves.assign(precision=curves.precision.bfill()), "recall", "precision", "vh"
    )
    panel = Panel(traces, 300, x_axis=x_axis, y_axis=y_axis, horizontal_lines=[curves.precision.iloc[-1]])
    note = "The dotted line is the fraction of hallucinated answers."
    caption = (
        "Each curve shows the fraction of flagged answers that are hallucinated (precision) against the "
        "fraction of hallucinated answers that are flagged (recall), as the threshold varies."
    )
    return build_figure("Precision and recall", panel, notes=[note], caption=caption)


def calibration(reliability: pd.DataFrame) -> Figure:
    """Plot the reliability diagram, and the answer count of each bin.

    Args:
        reliability: `Evaluation.reliability`.
    """
    hover_texts = [
        f"{row.answers:,} answers at risk {row.risk:.2f}: {row.observed:.2f} observed"
        for row in reliability.itertuples()
    ]
    marker = {"color": BLACK, "size": 8}
    curve = build_scatter_trace(
        reliability.risk, reliability.observed, hover_texts, marker, mode="lines+markers"
    )
    diagram = Panel(
        [_build_diagonal(), curve],
        240,
        x_axis=_UNIT_AXIS | {"showticklabels": False},
        y_axis=_UNIT_AXIS | {"title": "fraction hallucinated"},
        bottom_margin=8,
    )
    bars = {"type": "bar", "x": reliability.risk, "y": reliability.answers, "width": 0.03}
    counts = Panel(
        [bars | {"marker": {"color": GRAY}, "hoverinfo": "y"}],
        64,
        x_axis=_UNIT_AXIS | {"title": "Risk Score", "matches": "x"},
        y_axis={"title": "answers", "nticks": 3},
    )
    note = "The dotted line is perfect calibration."
    caption = (
        "If the risk is an accurate probability, 70% of the answers with a risk of 0.7 are hallucinated, "
        "and the points lie on the diagonal."
    )
    return build_figure("Calibration", diagram, counts, notes=[note], caption=caption)


def breakdown(table: pd.DataFrame) -> Figure:
    """Plot the AUROC of the Risk Score for each value of a column.

    Args:
        table: `Evaluation.by(column)`.
    """
    largest_groups = table.dropna(subset="auroc").nlargest(_MAX_GROUPS, "answers")
    rows = largest_groups.sort_values("auroc", ascending=False)
    names = [f"{truncate_line(value, 23)} ({count:,})" for value, count in rows.answers.items()]
    estimates = _select_estimates(rows, "auroc")
    panel = build_interval_panel(names, estimates, [""] * len(rows), {"": {"color": BLACK}}, "AUROC")
    panel.vertical_lines = [0.5]
    notes = [_INTERVAL_NOTE, "Answer counts are in parentheses. An interval needs 5 questions."]
    if omitted_count := len(table) - len(rows):
        notes.append(f"Omitted: {omitted_count:,} values with one class or the fewest answers.")
    caption = "The detector's AUROC in each subset of the test answers, where 0.5 is chance and 1 is perfect."
    return build_figure(f"The Risk Score by {table.index.name}", panel, notes=notes, caption=caption)


def mistakes(table: pd.DataFrame) -> Figure:
    """Plot the risk and the text of each miss and false alarm.

    Args:
        table: `Evaluation.mistakes(k)`.
    """
    rows, traces = table.reset_index(drop=True), []
    marker_y = rows.index + 0.42
    for (label, _, color), name in zip(CLASS_STYLES, ("false alarm", "miss"), strict=True):
        in_class = (rows.hallucinated == label).to_numpy()
        hover_texts = [
            f"risk {row.risk:.3f}<br>{format_example_hover(row.question, row.answer)}"
            for row in rows[in_class].itertuples()
        ]
        marker = {"color": color, "size": 10, "symbol": "diamond" if label else "circle"}
        x, y = rows.risk[in_class], marker_y[in_class]
        traces.append(build_scatter_trace(x, y, hover_texts, marker, name=name))
    for offset, column, color in ((-0.24, "question", GRAY), (0.1, "answer", BLACK)):
        texts = [escape_text(truncate_line(text, 64)) for text in rows[column]]
        traces.append(
            build_text_trace([-0.02] * len(rows), rows.index + offset, texts, "middle right", color=color)
        )
    panel = Panel(
        traces,
        54 * max(1, len(rows)),
        x_axis=_UNIT_AXIS | {"title": "Risk Score", "showgrid": False},
        y_axis={"range": [len(rows) - 0.4, -0.5], "tickvals": marker_y, "showticklabels": False},
        left_margin=PADDING,
    )
    return build_figure("Misses and false alarms" if len(rows) else "No miss or false alarm", panel)


def _select_estimates(table: pd.DataFrame, metric: str) -> pd.DataFrame:
    return table[[metric, f"{metric}_low", f"{metric}_high"]]


def _build_diagonal() -> Spec:
    return build_line_trace([0, 1], [0, 1], REFERENCE_LINE)


def _build_curve_traces(curves: pd.DataFrame, x_column: str, y_column: str, shape: str) -> list[Spec]:
    styles: dict[str, Iterator[Spec]] = {
        "detector": cycle([{"color": BLACK, "width": 3}]),
        "probe": cycle([{"color": color, "width": 1.5} for color in SERIES_COLORS]),
        "baseline": cycle([{"color": GRAY, "width": 1.5, "dash": d} for d in ("dot", "dashdot", "dash")]),
    }
    traces = []
    for (name, kind), curve in curves.groupby(["name", "kind"], sort=False):
        rows = curve.iloc[np.unique(np.linspace(0, len(curve) - 1, _MAX_CURVE_POINTS).round().astype(int))]
        style = next(styles.get(kind, styles["baseline"])) | {"shape": shape}
        zorder = int(kind == "detector")
        traces.append(build_line_trace(rows[x_column], rows[y_column], style, str(name), zorder=zorder))
    return traces
