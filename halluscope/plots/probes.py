"""Figures of fitted probes, and of sweeps over layers."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
import pandas as pd

from halluscope.plots import panels
from halluscope.plots.canvas import Figure, Panel, Spec, build_figure
from halluscope.plots.style import BLACK, CLASS_STYLES, GRAY, HALLUCINATED_COLOR, SERIES_COLORS
from halluscope.plots.text import format_example_hover

# The title, note and color scale center of each value that `heads` can plot.
_HEAD_HEATMAPS = {
    "auroc": ("AUROC of each head's lookback ratio", "Below 0.5, the ratio is lower in errors.", 0.5),
    "weight": ("Lookback probe weights", "Per standard deviation of the head's ratio.", 0.0),
    "ratio": ("Lookback ratio", "The mean of the two class means.", None),
    "difference": ("Lookback ratio: hallucinated − truthful", "The difference of the class means.", 0.0),
}
_HEAD_CAPTIONS = {
    "auroc": "Each cell shows how well one head's lookback ratio alone detects errors, where 0.5 is chance.",
    "weight": "Each cell shows how much one head's lookback ratio raises (orange) or lowers (blue) the risk.",
    "ratio": "Each cell is one attention head's lookback ratio: near 1 it attends to the prompt, and near 0 "
    "to the answer so far.",
    "difference": "Blue heads attend less to the prompt in hallucinated answers than in truthful ones, and "
    "orange heads attend more.",
}


def truth_direction(table: pd.DataFrame) -> Figure:
    """Plot the scores in `Detector.truth_direction(examples)` by class, with random vertical jitter."""
    answers, centroids = table[table.kind == "answer"], table[table.kind == "centroid"]
    rows = panels.sample_rows(answers)
    class_indices = rows.hallucinated.map({False: 0, True: 1}).fillna(2).astype(int)
    jitter = np.random.default_rng(0).uniform(-0.36, 0.36, len(rows))
    names = ["truthful", "hallucinated", "no label"][: max(2, class_indices.max() + 1)]
    histogram = panels.build_class_histogram(answers.x, answers.hallucinated, {"showticklabels": False})
    histogram.bottom_margin = 4
    ticks = {"tickvals": [0, 1, 2], "ticktext": names, "tickangle": -90}
    x_axis = {"title": "cosine to centroid: hallucinated − truthful", "matches": "x"}
    y_axis = ticks | {"showgrid": False, "range": [-0.5, len(names) - 0.5]}
    strip_plot = Panel(100 * len(names), x_axis, y_axis, left_margin=histogram.left_margin)
    centroids = centroids.assign(y=centroids.hallucinated)
    _add_answers(strip_plot, rows.assign(y=class_indices + jitter), centroids)
    notes = ["The stars are the centroids.", *panels.describe_sampling(len(answers), "answers")]
    caption = (
        "Each point is a test answer, further right if the model's internal state is closer to the mean "
        "state (centroid) of hallucinated training answers than to that of truthful ones."
    )
    title = "Answers along the truth direction"
    return build_figure(title, histogram, strip_plot, notes=notes, caption=caption)


def layers(by_layer: pd.DataFrame, selected_layers: Sequence[int] = ()) -> Figure:
    """Plot the out-of-fold AUROC of each layer.

    Args:
        by_layer: `LinearProbe.by_layer`.
        selected_layers: The layers to highlight as the probe's input.
    """
    panel = Panel(240, panels.build_integer_axis("layer", by_layer.layer.max()), {"title": "AUROC"})
    panel.add_line(by_layer.layer, by_layer.auroc, {"color": BLACK}, mode="lines+markers")
    if len(rows := by_layer[by_layer.layer.isin(selected_layers)]):
        marker = {"color": HALLUCINATED_COLOR, "size": 12, "symbol": "diamond"}
        panel.add_points(rows.layer, rows.auroc, [], marker, name="selected", hoverinfo="skip")
    note = "Out of fold on the training set, from the mean resid_post."
    caption = "Each point shows how well a linear classifier detects errors from one layer of the model."
    return build_figure("AUROC by layer", panel, notes=[note], caption=caption)


def plot_layer_sweep(table: pd.DataFrame) -> Figure:
    """Plot the AUROC in `sweep_layers`'s table against the layer, with one line and band per position."""
    x_axis = panels.build_integer_axis("layer", table.layer.max())
    panel = Panel(280, x_axis, {"title": "held-out AUROC"}, horizontal_lines=[0.5])
    band: Spec = {"fill": "toself", "opacity": 0.15, "hoverinfo": "skip", "hovertemplate": None}
    for (position, rows), color in zip(table.groupby("position", sort=False), cycle(SERIES_COLORS)):
        outline = [*rows.layer, *rows.layer[::-1]], [*rows.low, *rows.high[::-1]]
        panel.add_line(*outline, {"width": 0}, fillcolor=color, **band)
        line, marker = {"color": color}, {"size": 5}
        panel.add_line(rows.layer, rows.auroc, line, position, mode="lines+markers", marker=marker)
    return build_figure("AUROC by layer and position", panel, notes=["Bands are 95% intervals."])


def heads(table: pd.DataFrame, value: str = "auroc", feature: str = "predicting") -> Figure:
    """Plot one statistic of the lookback ratios as a head × layer heatmap.

    Args:
        table: `LookbackProbe.heads`.
        value: "auroc", "weight", "ratio" (the mean of the class means) or "difference" (of the class means).
        feature: A value of the `feature` column: "predicting" or "own".
    """
    panels.validate_choice(value, list(_HEAD_HEATMAPS), "value")
    panels.validate_choice(feature, list(table.feature.unique()), "feature")
    rows = table[table.feature == feature].eval("ratio = (truthful + hallucinated) / 2")
    rows["difference"] = rows.hallucinated - rows.truthful
    title, note, center = _HEAD_HEATMAPS[value]
    grid = rows.pivot(index="head", columns="layer", values=value)
    grid = grid.reindex(columns=range(grid.columns.max() + 1))  # A layer that is not read stays blank.
    x_axis, y_axis = (
        panels.build_integer_axis(name, count) | {"range": [-0.5, count - 0.5], "showgrid": False}
        for name, count in (("layer", len(grid.columns)), ("head", len(grid)))
    )
    panel = Panel(int(np.clip(16 * len(grid), 140, 380)), x_axis, y_axis, left_margin=52)
    panel.add_heatmap(grid.to_numpy(), center, hovertemplate="layer %{x}, head %{y}")
    title = title if feature == "predicting" else f"{title} ({feature})"
    return build_figure(title, panel, notes=[note], caption=_HEAD_CAPTIONS[value])


def training(curve: pd.DataFrame) -> Figure:
    """Plot the validation AUROC and the losses of each training run in `SteeringProbe.curve`."""
    aurocs = Panel(160, {"showticklabels": False}, {"title": "validation AUROC"}, bottom_margin=8)
    step_axis = panels.build_integer_axis("step", curve.step.max()) | {"matches": "x"}
    losses = Panel(160, step_axis, {"title": "loss"})
    runs = curve.groupby(["stage", "layer", "strength"], sort=False)
    for ((stage, layer, strength), run), color in zip(runs, cycle(SERIES_COLORS)):
        name, line = f"{stage}, layer {layer}, strength {strength:g}", {"color": color}
        options: Spec = {"connectgaps": True, "legendgroup": name}
        with_markers: Spec = options | {"mode": "lines+markers", "marker": {"size": 4}}
        aurocs.add_line(run.step, run.validation_auroc, line, name, **with_markers)
        losses.add_line(run.step, run.validation_loss, line, **with_markers)
        losses.add_line(run.step, run.loss, line | {"dash": "dot"}, **options)
    selected, star = curve[curve.chosen], {"symbol": "star", "size": 16, "color": BLACK}
    aurocs.add_points(selected.step, selected.validation_auroc, ["selected"] * len(selected), star)
    note = "Solid: validation. Dotted: training. Star: the selected step."
    caption = (
        "The steering vector is added to the model's state and trained to separate hallucinated from "
        "truthful answers, so the AUROC should rise as the loss falls."
    )
    return build_figure("Training the steering vector", aurocs, losses, notes=[note], caption=caption)


def sphere(table: pd.DataFrame) -> Figure:
    """Plot `SteeringProbe.sphere`'s normalized final states before and after steering, on equal axes."""
    x_limit, y_limit = (1.15 * table[axis].abs().max() or 1 for axis in ("x", "y"))
    x_axis = {"title": "truthful centroid → hallucinated centroid", "range": [-x_limit, x_limit]}
    y_axis = {"title": "first residual PC", "range": [-y_limit, y_limit]}
    views: list[Panel] = []
    for view, rows in table.groupby("view", sort=False):
        answers = panels.sample_rows(rows[rows.kind == "answer"], panels.MAX_POINTS // 2)
        panel = Panel(200, x_axis, y_axis, f"{str(view).capitalize()} steering", left_margin=76)
        _add_answers(panel, answers, rows[rows.kind == "centroid"], show_legend=not views)
        views.append(panel)
    notes = ["Each panel has its own projection. The stars are the centroids."]
    notes += panels.describe_sampling((table.kind == "answer").sum(), "states")
    return build_figure("Final states on the unit sphere", *views, notes=notes)


def _add_answers(
    panel: Panel, table: pd.DataFrame, centroids: pd.DataFrame, show_legend: bool = False
) -> None:
    size, opacity = (6, 0.7) if len(table) < 500 else (4, 0.45)
    groups = [(table.hallucinated == label, name, color) for label, name, color in CLASS_STYLES]
    groups.append((table.hallucinated.isna(), "no label", GRAY))
    for (mask, name, color), symbol in zip(groups, ("circle", "diamond", "square"), strict=True):
        if len(rows := table[mask]):
            marker = {"color": color, "size": size, "opacity": opacity, "symbol": symbol}
            hover_texts = list(map(format_example_hover, rows.question, rows.answer, strict=True))
            panel.add_points(rows.x, rows.y, hover_texts, marker, name=name if show_legend else "")
    _, names, colors = zip(*(CLASS_STYLES[int(label)] for label in centroids.hallucinated), strict=True)
    star = {"symbol": "star", "size": 22, "color": colors, "line": {"color": BLACK, "width": 1.5}}
    panel.add_points(centroids.x, centroids.y, [f"{name} centroid" for name in names], star)
