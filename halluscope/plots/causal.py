"""Figures of causal estimates, interventions and replication."""

import numpy as np
import pandas as pd

from halluscope.plots.canvas import Figure, Panel, Spec, build_figure
from halluscope.plots.panels import (
    MAX_POINTS,
    build_interval_panel,
    build_row_axis,
    build_scatter_trace,
    describe_sampling,
    sample_rows,
)
from halluscope.plots.point_labels import build_point_labels
from halluscope.plots.style import BLACK, GRAY, HALLUCINATED_COLOR, SERIES_COLORS, TRUTHFUL_COLOR
from halluscope.plots.text import (
    NAME_COLUMNS,
    Labels,
    escape_text,
    format_latent_name,
    format_latent_names,
    truncate_line,
)

_LABELS_PER_RANKING = 3
_METRIC_TITLES = {
    "preference": "Preference for true answers (nats per token)",
    "pair_accuracy": "Fraction of pairs that prefer the true answer",
    "accuracy": "Accuracy of generated answers",
    "kl": "KL divergence on unrelated text (nats per token)",
}
_REPLICATION_MARKERS: dict[str, Spec] = {
    "original": {"color": GRAY},
    "replicated": {"color": HALLUCINATED_COLOR, "symbol": "diamond"},
    "not replicated": {"color": BLACK, "symbol": "circle-open"},
}


def plot_causal_scatter(
    table: pd.DataFrame, correlated: pd.Index, causal: pd.Index, labels: Labels | None = None
) -> Figure:
    """Plot each latent's correlational effect against its estimated causal effect.

    Args:
        table: `Ranking.causal_table`.
        correlated: The index of the top rows by `effect`.
        causal: The index of the top rows by `causal`.
        labels: Latent names, keyed by index or by (dictionary, index).
    """
    others = sample_rows(table.drop(correlated.union(causal)), MAX_POINTS)
    square = {"color": SERIES_COLORS[2], "size": 8, "symbol": "square"}
    groups = [
        ("other", others, {"color": GRAY, "size": 5, "opacity": 0.35}),
        ("top by correlation", table.loc[correlated], square),
        ("top by cause", table.loc[causal], {"color": HALLUCINATED_COLOR, "size": 8, "symbol": "diamond"}),
    ]
    traces = [
        build_scatter_trace(rows.effect, rows.causal_effect, _format_names(rows, labels), marker, name=name)
        for name, rows, marker in groups
    ]
    panel = Panel(
        traces,
        320,
        x_axis={"title": "correlational effect (standard deviations)", "range": _pad_range(table.effect)},
        y_axis={"title": "estimated gain from ablation", "range": _pad_range(table.causal_effect)},
        left_margin=80,
        vertical_lines=[0],
        horizontal_lines=[0],
    )
    named = table.loc[correlated[:_LABELS_PER_RANKING].union(causal[:_LABELS_PER_RANKING])]
    texts = [truncate_line(format_latent_name(row, labels), 24) for row in named.to_dict("records")]
    drawn = pd.concat(rows for _, rows, _ in groups)
    points, anchors = (rows[["effect", "causal_effect"]].to_numpy(float) for rows in (drawn, named))
    panel.traces += build_point_labels(panel, points, anchors, texts)
    notes = ["The gain is in the preference for true answers, in nats per token."]
    notes += describe_sampling(len(table), "latents, including the top ones")
    return build_figure("Correlation with errors against causal effect", panel, notes=notes)


def plot_attribution(table: pd.DataFrame, by: str) -> Figure:
    """Plot one bar for each row of `compute_attribution`'s table, whose parts are of kind `by`."""
    hover_texts = [f"{escape_text(row.part)}: {row.effect:+z.4f}" for row in table.itertuples()]
    bars = {"type": "bar", "orientation": "h", "x": table.effect, "y": np.arange(len(table))}
    bars["marker"] = {"color": np.where(table.effect > 0, HALLUCINATED_COLOR, TRUTHFUL_COLOR).tolist()}
    y_axis, left_margin = build_row_axis(table.part.tolist())
    panel = Panel(
        [bars | {"hovertext": hover_texts, "hoverinfo": "text"}],
        20 * max(2, len(table)),
        x_axis={"title": "estimated effect (nats per token)"},
        y_axis=y_axis,
        left_margin=left_margin,
        vertical_lines=[0],
    )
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
        traces = []
        for name, columns, color, shift in series:
            values, lows, highs = rows[columns].to_numpy(float).T
            error_bars = {"array": highs - values, "arrayminus": values - lows, "color": color, "width": 0}
            texts = [
                f"{name}: {x:+z.3f} [{low:+z.3f}, {high:+z.3f}]"
                for x, low, high in zip(values, lows, highs, strict=True)
            ]
            options: Spec = {"error_y": error_bars, "mode": "lines+markers"}
            if not panels:  # One legend entry for each series.
                options["name"] = name
            marker = {"color": color, "size": 8}
            traces.append(build_scatter_trace(rows.strength + shift, values, texts, marker, **options))
        title = _METRIC_TITLES[metric]
        panels.append(Panel(traces, 110, title, dict(x_axis), {"title": "change"}, 72, horizontal_lines=[0]))
    return build_figure(description, *panels, notes=["Lines are 95% intervals."])


def plot_replication(table: pd.DataFrame, title: str, labels: Labels | None = None) -> Figure:
    """Plot each latent's original effect above its effect in the replication.

    Args:
        table: The table of `Ranking.check_replication` or `match_latents`.
        title: The figure title.
        labels: Latent names, keyed by index or by (dictionary, index).
    """
    names, kinds, estimates = [], [], []
    records = table.to_dict("records")
    for name, row in zip(format_latent_names(records, labels), records, strict=True):
        match = {key.removeprefix("match_"): row[key] for key in row if key.startswith("match_")}
        names += [name, f"r = {row['correlation']:z.2f}: {format_latent_name(match)}" if match else ""]
        kinds += ["original", "replicated" if row["replicated"] else "not replicated"]
        prefixes = "", "match_" if match else "new_"
        estimates += [[row[prefix + column] for column in ("effect", "low", "high")] for prefix in prefixes]
    intervals = pd.DataFrame(estimates, columns=range(3))
    panel = build_interval_panel(
        names, intervals, kinds, _REPLICATION_MARKERS, "effect (standard deviations)"
    )
    panel.vertical_lines, panel.x_axis["rangemode"] = [0], "tozero"
    return build_figure(title, panel, notes=["Lines are 95% intervals."])


def _format_names(rows: pd.DataFrame, labels: Labels | None) -> list[str]:
    records = rows.filter(NAME_COLUMNS).to_dict("records")
    return list(map(escape_text, format_latent_names(records, labels)))


def _pad_range(values: pd.Series) -> list[float]:
    low, high = min(values.min(), 0), max(values.max(), 0)
    padding = 0.12 * (high - low) or 1
    return [low - padding, high + padding]
