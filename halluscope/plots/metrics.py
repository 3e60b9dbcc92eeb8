"""Figures of an evaluation."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
import pandas as pd

from halluscope.plots import style
from halluscope.plots.canvas import Figure, Panel, Spec, build_figure
from halluscope.plots.panels import build_interval_panel, validate_choice
from halluscope.plots.text import format_column_name, format_example_hover, truncate_line

_KIND_MARKERS: dict[str, Spec] = {
    "detector": {"color": style.BLACK, "symbol": "diamond", "size": 11},
    "probe": {"color": style.TRUTHFUL_COLOR},
    "baseline": {"color": style.GRAY, "symbol": "square-open"},
}
_UNIT_AXIS = {"range": [-0.02, 1.02], "dtick": 0.2}
_RESAMPLING_NOTE = "Lines are 95% intervals, from resampling questions."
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
    estimates, x_title = table[[metric, f"{metric}_low", f"{metric}_high"]], format_column_name(metric)
    panel = build_interval_panel(list(table.index), estimates, kinds, _KIND_MARKERS, x_title)
    panel.vertical_lines = [0.5] if metric in ("auroc", "pair_accuracy") else []
    caption = "The further right a point is, the better that score ranks hallucinated above truthful text."
    return build_figure(title, panel, notes=[_RESAMPLING_NOTE], caption=caption)


def roc(curves: pd.DataFrame) -> Figure:
    """Plot the ROC curve of each score in `curves`, which is `Evaluation.curves`."""
    panel = Panel(300, _UNIT_AXIS | {"title": "false-alarm rate"}, _UNIT_AXIS | {"title": "recall"})
    panel.add_line([0, 1], [0, 1], style.REFERENCE_LINE)
    _add_curves(panel, curves, "false_alarm_rate", "recall", "linear")
    caption = (
        "Each curve shows the fraction of hallucinated answers that are flagged (recall) against the "
        "fraction of truthful ones that are, as the threshold varies; the top left corner is perfect."
    )
    return build_figure("ROC", panel, caption=caption)


def precision_recall(curves: pd.DataFrame) -> Figure:
    """Plot the precision-recall curve of each score in `curves`, which is `Evaluation.curves`."""
    panel = Panel(300, _UNIT_AXIS | {"title": "recall"}, _UNIT_AXIS | {"title": "precision"})
    panel.horizontal_lines = [curves.precision.iloc[-1]]
    _add_curves(panel, curves.assign(precision=curves.precision.bfill()), "recall", "precision", "vh")
    note = "The dotted line is the fraction of hallucinated answers."
    caption = (
        "Each curve shows the fraction of flagged answers that are hallucinated (precision) against the "
        "fraction of hallucinated answers that are flagged (recall), as the threshold varies."
    )
    return build_figure("Precision and recall", panel, notes=[note], caption=caption)


def calibration(reliability: pd.DataFrame) -> Figure:
    """Plot `Evaluation.reliability` as a reliability diagram, with the answer count of each bin."""
    hover_texts = [
        f"{row.answers:,} answers at risk {row.risk:.2f}: {row.observed:.2f} observed"
        for row in reliability.itertuples()
    ]
    y_axis, marker = _UNIT_AXIS | {"title": "fraction hallucinated"}, {"color": style.BLACK, "size": 8}
    diagram = Panel(240, _UNIT_AXIS | {"showticklabels": False}, y_axis, bottom_margin=8)
    diagram.add_line([0, 1], [0, 1], style.REFERENCE_LINE)
    diagram.add_points(reliability.risk, reliability.observed, hover_texts, marker, mode="lines+markers")
    x_axis = _UNIT_AXIS | {"title": "Risk Score", "matches": "x"}
    counts = Panel(64, x_axis, {"title": "answers", "nticks": 3})
    bars: Spec = {"width": 0.03, "marker": {"color": style.GRAY}, "hoverinfo": "y"}
    counts.add_trace("bar", reliability.risk, reliability.answers, **bars)
    note = "The dotted line is perfect calibration."
    caption = (
        "If the risk is an accurate probability, 70% of the answers with a risk of 0.7 are hallucinated, "
        "and the points lie on the diagonal."
    )
    return build_figure("Calibration", diagram, counts, notes=[note], caption=caption)


def breakdown(table: pd.DataFrame) -> Figure:
    """Plot the AUROC of the Risk Score for each value in `table`, which is `Evaluation.by(column)`."""
    largest_groups = table.dropna(subset="auroc").nlargest(_MAX_GROUPS, "answers")
    rows = largest_groups.sort_values("auroc", ascending=False)
    names = [f"{truncate_line(value, 23)} ({count:,})" for value, count in rows.answers.items()]
    estimates = rows[["auroc", "auroc_low", "auroc_high"]]
    panel = build_interval_panel(names, estimates, [""] * len(rows), {"": {"color": style.BLACK}}, "AUROC")
    panel.vertical_lines = [0.5]
    notes = [_RESAMPLING_NOTE, "Answer counts are in parentheses. An interval needs 5 questions."]
    if omitted_count := len(table) - len(rows):
        notes.append(f"Omitted: {omitted_count:,} values with one class or the fewest answers.")
    caption = "The detector's AUROC in each subset of the test answers, where 0.5 is chance and 1 is perfect."
    return build_figure(f"The Risk Score by {table.index.name}", panel, notes=notes, caption=caption)


def mistakes(table: pd.DataFrame) -> Figure:
    """Plot the risk and the text of each miss and false alarm in `Evaluation.mistakes(k)`."""
    rows = table.reset_index(drop=True)
    x_axis = _UNIT_AXIS | {"title": "Risk Score", "showgrid": False}
    y_axis = {"range": [len(rows) - 0.4, -0.5], "tickvals": rows.index + 0.42, "showticklabels": False}
    panel = Panel(54 * max(1, len(rows)), x_axis, y_axis, left_margin=style.PADDING)
    for (label, _, color), name in zip(style.CLASS_STYLES, ("false alarm", "miss"), strict=True):
        group = rows[rows.hallucinated == label]
        hover_texts = [
            f"risk {row.risk:.3f}<br>{format_example_hover(row.question, row.answer)}"
            for row in group.itertuples()
        ]
        marker = {"color": color, "size": 10, "symbol": "diamond" if label else "circle"}
        panel.add_points(group.risk, group.index + 0.42, hover_texts, marker, name=name)
    for offset, column, color in ((-0.24, "question", style.GRAY), (0.1, "answer", style.BLACK)):
        texts = [truncate_line(text, 64) for text in rows[column]]
        panel.add_texts([-0.02] * len(rows), rows.index + offset, texts, "right", color=color)
    return build_figure("Misses and false alarms" if len(rows) else "No miss or false alarm", panel)


def _add_curves(panel: Panel, curves: pd.DataFrame, x_column: str, y_column: str, shape: str) -> None:
    dashes = "dot", "dashdot", "dash"
    styles: dict[str, Iterator[Spec]] = {
        "detector": cycle([{"color": style.BLACK, "width": 3}]),
        "probe": cycle([{"color": color, "width": 1.5} for color in style.SERIES_COLORS]),
        "baseline": cycle([{"color": style.GRAY, "width": 1.5, "dash": dash} for dash in dashes]),
    }
    for (name, kind), curve in curves.groupby(["name", "kind"], sort=False):
        rows = curve.iloc[np.unique(np.linspace(0, len(curve) - 1, _MAX_CURVE_POINTS).round().astype(int))]
        line = next(styles.get(kind, styles["baseline"])) | {"shape": shape}
        panel.add_line(rows[x_column], rows[y_column], line, str(name), zorder=int(kind == "detector"))
