"""Figures of attributions, interventions and comparisons of evaluations."""

import numpy as np
import pandas as pd

from halluscope.plots.canvas import Figure, Panel, Spec, build_figure
from halluscope.plots.panels import INTERVAL_NOTE, build_interval_panel
from halluscope.plots.style import BLACK, GRAY, TRUTHFUL_COLOR, get_sign_colors
from halluscope.plots.text import escape_text

_METRIC_TITLES = {
    "preference": "Preference for true answers (nats per token)",
    "pair_accuracy": "Fraction of pairs that prefer the true answer",
    "accuracy": "Accuracy of generated answers",
    "kl": "KL divergence on unrelated text (nats per token)",
}


def plot_attribution(table: pd.DataFrame, by: str) -> Figure:
    """Plot one bar for each row of `compute_attribution`'s table, whose parts are of kind `by`."""
    hover_texts = [f"{escape_text(row.part)}: {row.effect:+z.4f}" for row in table.itertuples()]
    panel = Panel(20 * max(2, len(table)), {"title": "estimated effect (nats per token)"}, vertical_lines=[0])
    panel.set_row_axis(table.part.tolist())
    panel.add_bars(table.effect, get_sign_colors(table.effect), hovertext=hover_texts)
    return build_figure(f"Attribution by {by}", panel, notes=["Positive parts favor the wrong answer."])


def plot_intervention(table: pd.DataFrame, description: str) -> Figure:
    """Plot each metric of `run_intervention`'s table against the strength, with its controls."""
    panels: list[Panel] = []
    offset = 0.012 * (np.ptp(table.strength) or 1)  # separates overlapping intervals
    series = [("intervention", ["change", "low", "high"], TRUTHFUL_COLOR, -offset)]
    if table.control.notna().any():
        series.append(("controls", ["control", "control_low", "control_high"], GRAY, offset))
    ticks = sorted(set(table.strength))
    x_range = [ticks[0] - 8 * offset, ticks[-1] + 8 * offset]
    x_axis = {"title": "strength", "tickvals": ticks, "range": x_range}
    for metric, rows in table.sort_values("strength", kind="stable").groupby("metric", sort=False):
        panel = Panel(110, x_axis, {"title": "change"}, _METRIC_TITLES[metric], 72, horizontal_lines=[0])
        for name, columns, color, shift in series:
            values, lows, highs = rows[columns].to_numpy(float).T
            error_bars = {"array": highs - values, "arrayminus": values - lows, "color": color, "width": 0}
            texts = [
                f"{name}: {x:+z.3f} [{low:+z.3f}, {high:+z.3f}]"
                for x, low, high in zip(values, lows, highs, strict=True)
            ]
            # Only the first panel has a legend.
            options: Spec = {"error_y": error_bars, "mode": "lines+markers", "name": "" if panels else name}
            panel.add_points(rows.strength + shift, values, texts, {"color": color, "size": 8}, **options)
        panels.append(panel)
    return build_figure(description, *panels, notes=[INTERVAL_NOTE])


def plot_evaluation_comparison(table: pd.DataFrame) -> Figure:
    """Plot each AUROC in `compare_evaluations`'s table, and its paired difference from the first."""
    names, others = table["name"].tolist(), table[1:]
    markers: dict[str, Spec] = {"reference": {"color": GRAY}, "other": {"color": BLACK}}
    kinds = ["reference", *["other"] * len(others)]
    levels = build_interval_panel(names, table[["auroc", "low", "high"]], kinds, markers, "AUROC")
    estimates = others[["difference", "difference_low", "difference_high"]]
    del markers["reference"]
    differences = build_interval_panel(names[1:], estimates, kinds[1:], markers, "difference in AUROC")
    differences.title, differences.left_margin = f"Paired difference from {names[0]}", levels.left_margin
    differences.vertical_lines, differences.x_axis["rangemode"] = [0], "tozero"
    return build_figure("AUROC on the same answers", levels, differences, notes=[INTERVAL_NOTE])
