"""Figures of fitted probes."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
import pandas as pd

from halluscope.plots.canvas import Figure, Panel, Spec, build_figure
from halluscope.plots.panels import (
    MAX_POINTS,
    build_class_histogram,
    build_heatmap_traces,
    build_line_trace,
    build_scatter_trace,
    describe_sampling,
    sample_rows,
    validate_choice,
)
from halluscope.plots.style import (
    BLACK,
    CLASS_STYLES,
    COLORBAR_WIDTH,
    GRAY,
    HALLUCINATED_COLOR,
    SERIES_COLORS,
)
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
    """Plot the centroid probe's scores by class. The vertical position within a class is random jitter.

    Args:
        table: `Detector.truth_direction(examples)`.
    """
    answers, centroids = table[table.kind == "answer"], table[table.kind == "centroid"]
    rows = sample_rows(answers)
    class_indices = rows.hallucinated.map({False: 0, True: 1}).fillna(2).astype(int)
    jitter = np.random.default_rng(0).uniform(-0.36, 0.36, len(rows))
    traces = _build_answer_traces(rows.assign(y=class_indices + jitter))
    traces.append(_build_centroid_trace(centroids.assign(y=centroids.hallucinated)))
    names = ["truthful", "hallucinated", "no label"][: max(2, class_indices.max() + 1)]
    histogram = build_class_histogram(answers.x, answers.hallucinated, {"showticklabels": False})
    histogram.bottom_margin = 4
    ticks = {"tickvals": [0, 1, 2], "ticktext": names, "tickangle": -90}
    strip_plot = Panel(
        traces,
        100 * len(names),
        x_axis={"title": "cosine to centroid: hallucinated − truthful", "matches": "x"},
        y_axis=ticks | {"showgrid": False, "range": [-0.5, len(names) - 0.5]},
        left_margin=histogram.left_margin,
    )
    notes = ["The stars are the centroids.", *describe_sampling(len(answers), "answers")]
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
    traces = [build_line_trace(by_layer.layer, by_layer.auroc, {"color": BLACK}, mode="lines+markers")]
    if len(rows := by_layer[by_layer.layer.isin(selected_layers)]):
        marker = {"color": HALLUCINATED_COLOR, "size": 12, "symbol": "diamond"}
        traces.append(
            build_scatter_trace(rows.layer, rows.auroc, [], marker, name="selected", hoverinfo="skip")
        )
    x_axis = _build_integer_axis("layer", by_layer.layer.max())
    panel = Panel(traces, 240, x_axis=x_axis, y_axis={"title": "AUROC"})
    note = "Out of fold on the training set, from the mean resid_post."
    caption = "Each point shows how well a linear classifier detects errors from one layer of the model."
    return build_figure("AUROC by layer", panel, notes=[note], caption=caption)


def heads(table: pd.DataFrame, value: str = "auroc", feature: str = "predicting") -> Figure:
    """Plot one statistic of the lookback ratios as a head × layer heatmap.

    Args:
        table: `LookbackProbe.heads`.
        value: "auroc", "weight", "ratio" (the mean of the class means) or "difference" (of the class means).
        feature: A value of the `feature` column: "predicting" or "own".
    """
    validate_choice(value, list(_HEAD_HEATMAPS), "value")
    validate_choice(feature, list(table.feature.unique()), "feature")
    rows = table[table.feature == feature]
    rows = rows.assign(
        ratio=(rows.truthful + rows.hallucinated) / 2, difference=rows.hallucinated - rows.truthful
    )
    title, note, center = _HEAD_HEATMAPS[value]
    grid = rows.pivot(index="head", columns="layer", values=value)
    grid = grid.reindex(columns=range(grid.columns.max() + 1))  # A layer that is not read stays blank.
    x_axis, y_axis = (
        _build_integer_axis(name, count) | {"range": [-0.5, count - 0.5], "showgrid": False}
        for name, count in (("layer", len(grid.columns)), ("head", len(grid)))
    )
    traces = build_heatmap_traces(grid.to_numpy(), "layer %{x}, head %{y}", center)
    height = int(np.clip(16 * len(grid), 140, 380))
    panel = Panel(traces, height, x_axis=x_axis, y_axis=y_axis, left_margin=52, right_margin=COLORBAR_WIDTH)
    title = title if feature == "predicting" else f"{title} ({feature})"
    return build_figure(title, panel, notes=[note], caption=_HEAD_CAPTIONS[value])


def training(curve: pd.DataFrame) -> Figure:
    """Plot the validation AUROC and the losses of each training run of the steering vector.

    Args:
        curve: `SteeringProbe.curve`.
    """
    runs = curve.groupby(["stage", "layer", "strength"], sort=False)
    loss_traces, auroc_traces = [], []
    for ((stage, layer, strength), run), color in zip(runs, cycle(SERIES_COLORS)):
        name, style = f"{stage}, layer {layer}, strength {strength:g}", {"color": color}
        options: Spec = {"connectgaps": True, "legendgroup": name}
        with_markers: Spec = options | {"mode": "lines+markers", "marker": {"size": 4}}
        auroc_traces.append(build_line_trace(run.step, run.validation_auroc, style, name, **with_markers))
        loss_traces.append(build_line_trace(run.step, run.validation_loss, style, **with_markers))
        loss_traces.append(build_line_trace(run.step, run.loss, style | {"dash": "dot"}, **options))
    selected, star = curve[curve.chosen], {"symbol": "star", "size": 16, "color": BLACK}
    auroc_traces.append(
        build_scatter_trace(selected.step, selected.validation_auroc, ["selected"] * len(selected), star)
    )
    auroc_axis = {"title": "validation AUROC"}
    step_axis = _build_integer_axis("step", curve.step.max()) | {"matches": "x"}
    return build_figure(
        "Training the steering vector",
        Panel(auroc_traces, 160, x_axis={"showticklabels": False}, y_axis=auroc_axis, bottom_margin=8),
        Panel(loss_traces, 160, x_axis=step_axis, y_axis={"title": "loss"}),
        notes=["Solid: validation. Dotted: training. Star: the selected step."],
        caption="The steering vector is added to the model's state and trained to separate hallucinated from "
        "truthful answers, so the AUROC should rise as the loss falls.",
    )


def sphere(table: pd.DataFrame) -> Figure:
    """Plot the normalized final states before and after steering, with the same axis ranges.

    Args:
        table: `SteeringProbe.sphere(model, examples)`.
    """
    x_limit, y_limit = (1.15 * table[axis].abs().max() or 1 for axis in ("x", "y"))
    x_axis = {"title": "truthful centroid → hallucinated centroid", "range": [-x_limit, x_limit]}
    y_axis = {"title": "first residual PC", "range": [-y_limit, y_limit]}
    panels: list[Panel] = []
    for view, rows in table.groupby("view", sort=False):
        answers = sample_rows(rows[rows.kind == "answer"], MAX_POINTS // 2)
        traces = _build_answer_traces(answers, show_legend=not panels)
        traces.append(_build_centroid_trace(rows[rows.kind == "centroid"]))
        panels.append(
            Panel(traces, 200, f"{str(view).capitalize()} steering", x_axis, y_axis, left_margin=76)
        )
    notes = ["Each panel has its own projection. The stars are the centroids."]
    notes += describe_sampling((table.kind == "answer").sum(), "states")
    return build_figure("Final states on the unit sphere", *panels, notes=notes)


def _build_answer_traces(table: pd.DataFrame, show_legend: bool = False) -> list[Spec]:
    size, opacity = (6, 0.7) if len(table) < 500 else (4, 0.45)
    groups = [(table.hallucinated == label, name, color) for label, name, color in CLASS_STYLES]
    groups.append((table.hallucinated.isna(), "no label", GRAY))
    traces = []
    for (mask, name, color), symbol in zip(groups, ("circle", "diamond", "square"), strict=True):
        if len(rows := table[mask]):
            marker = {"color": color, "size": size, "opacity": opacity, "symbol": symbol}
            hover_texts = list(map(format_example_hover, rows.question, rows.answer, strict=True))
            options = {"name": name} if show_legend else {}
            traces.append(build_scatter_trace(rows.x, rows.y, hover_texts, marker, **options))
    return traces


def _build_centroid_trace(centroids: pd.DataFrame) -> Spec:
    _, names, colors = zip(*(CLASS_STYLES[int(label)] for label in centroids.hallucinated), strict=True)
    marker = {"symbol": "star", "size": 22, "color": colors, "line": {"color": BLACK, "width": 1.5}}
    return build_scatter_trace(centroids.x, centroids.y, [f"{name} centroid" for name in names], marker)


def _build_integer_axis(title: str, max_value: float) -> Spec:
    return {"title": title} | ({"dtick": 1} if max_value <= 8 else {})
