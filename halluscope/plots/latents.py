"""Figures of SAE latents."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from halluscope.plots.canvas import Figure, Panel, Spec, build_figure
from halluscope.plots.panels import (
    MAX_POINTS,
    build_class_histogram,
    build_interval_panel,
    build_row_axis,
    build_scatter_trace,
    build_text_trace,
    describe_sampling,
    sample_rows,
)
from halluscope.plots.point_labels import build_point_labels
from halluscope.plots.style import BLACK, GRAY, HALLUCINATED_COLOR, MONO_FONT, TRUTHFUL_COLOR
from halluscope.plots.text import (
    NAME_COLUMNS,
    Labels,
    escape_text,
    format_latent_name,
    format_latent_names,
    format_token,
    get_latent_label,
    truncate_line,
    truncate_text,
    wrap_text,
)
from halluscope.plots.token_text import COLUMN_COUNT, build_token_text_panel, extract_peak_window

NO_LATENTS_MESSAGE = "No latent has an effect in this direction."
_SIGNIFICANCE_LEVEL = 0.05
_EFFECT_TITLE = "adjusted effect (standard deviations)"
_CATEGORY_MARKERS: dict[str, Spec] = {
    "q ≥ 0.05": {"color": GRAY, "symbol": "circle-open"},
    "red flag": {"color": HALLUCINATED_COLOR, "symbol": "diamond"},
    "truthful": {"color": TRUTHFUL_COLOR},
    "shortcut": {"color": BLACK, "symbol": "x"},
    "one topic": {"color": BLACK, "symbol": "square-open"},
}
_MAX_LABELS_PER_SIDE = 5
_NAME_WIDTH, _LINE_HEIGHT = 32, 18  # columns; pixels


def ranking(top: pd.DataFrame, labels: Labels | None = None) -> Figure:
    """Plot each latent's effect with its 95% interval.

    Args:
        top: `Ranking.top()` or `Detector.red_flags()`.
        labels: Latent names, keyed by index or by (dictionary, index).
    """
    names = format_latent_names(top.to_dict("records"), labels)
    estimates = top[["effect", "low", "high"]]
    panel = build_interval_panel(names, estimates, _categorize_latents(top), _CATEGORY_MARKERS, _EFFECT_TITLE)
    panel.vertical_lines, panel.x_axis["rangemode"] = [0], "tozero"
    lines = [
        wrap_text(truncate_line(names[row], 2 * _NAME_WIDTH + 16), _NAME_WIDTH)
        for row in panel.y_axis["tickvals"]
    ]
    panel.y_axis["ticktext"] = ["<br>".join(name_lines) for name_lines in lines]
    panel.height = max(panel.height, len(lines) * (4 + _LINE_HEIGHT * max(map(len, lines), default=1)))
    is_truthful = len(top) and (top.effect < 0).all()
    title = "Latents correlated with truthful answers" if is_truthful else "Red-flag latents"
    notes = ["Lines are 95% intervals." if len(top) else NO_LATENTS_MESSAGE]
    if top.shortcut.any():
        notes.append("Shortcut: length, negation or wording explains over half of the unadjusted effect.")
    if "one topic" in _categorize_latents(top):
        notes.append("One topic: most of the effect is lost outside one task or topic.")
    caption = "The further a latent is from zero, the more its activation differs on errors."
    return build_figure(title, panel, notes=notes, caption=caption)


def volcano(table: pd.DataFrame, labels: Labels | None = None) -> Figure:
    """Plot each latent's effect against its q-value.

    Args:
        table: `Ranking.table`.
        labels: Latent names, keyed by index or by (dictionary, index). These latents are labeled first.
    """
    keys = table[["dictionary", "latent"]].to_dict("records")
    table = table.reset_index(drop=True).assign(
        significance=lambda rows: np.log10(1 / rows.q_value.clip(lower=1e-300)),
        magnitude=lambda rows: rows.effect.abs(),
        custom_label=[get_latent_label(key, labels) for key in keys],
        has_label=lambda rows: rows.custom_label.notna(),
    )
    table["is_top"] = table.index.isin(_find_top_latents(table))
    table = table.sort_values(["has_label", "is_top", "significance", "magnitude"], ascending=False)
    rows = pd.concat([table[: MAX_POINTS // 2], sample_rows(table[MAX_POINTS // 2 :], MAX_POINTS // 2)])
    names = format_latent_names(rows.filter(NAME_COLUMNS).to_dict("records"), labels)
    rows["hover_text"] = [
        f"{escape_text(name)}<br>effect {effect:z.2f}, q {q_value:.2g}"
        for name, effect, q_value in zip(names, rows.effect, rows.q_value, strict=True)
    ]
    rows["category"] = _categorize_latents(rows)
    traces = []
    for category, marker in _CATEGORY_MARKERS.items():
        if len(group := rows[rows.category == category]):
            style = marker | {"size": 6, "opacity": 0.7}
            traces.append(
                build_scatter_trace(group.effect, group.significance, group.hover_text, style, name=category)
            )
    x_limit = 1.3 * table.magnitude.to_numpy().max(initial=0) or 1
    y_limit = 1.12 * table.significance.to_numpy().max(initial=2)
    panel = Panel(
        traces,
        300,
        x_axis={"title": _EFFECT_TITLE, "range": [-x_limit, x_limit]},
        y_axis={"title": "−log<sub>10</sub> q", "range": [-0.03 * y_limit, y_limit]},
        vertical_lines=[0],
        horizontal_lines=[-np.log10(_SIGNIFICANCE_LEVEL)],
    )
    candidates = rows[rows.has_label | rows.is_top | (rows.q_value < _SIGNIFICANCE_LEVEL)]
    named = candidates.groupby(candidates.effect > 0).head(_MAX_LABELS_PER_SIDE)
    # A latent's own label is too long to place beside its point, so only the hover text has it.
    texts = [
        truncate_line(row["custom_label"], 24)
        if row["has_label"]
        else format_latent_name(row | {"label": "", "top_tokens": None})
        for row in named.to_dict("records")
    ]
    points, anchors = (subset[["effect", "significance"]].to_numpy(float) for subset in (rows, named))
    panel.traces += build_point_labels(panel, points, anchors, texts)
    notes = describe_sampling(len(table), "latents, including the strongest")
    caption = (
        "Each point is a latent: those on the right are more active on errors, and those above "
        "the horizontal line are statistically significant."
    )
    return build_figure("Effect size and significance", panel, notes=notes, caption=caption)


def latent(
    statistics: Mapping[str, Any],
    peaks: pd.DataFrame,
    examples: pd.DataFrame,
    output_tokens: pd.DataFrame,
    causal: pd.DataFrame | None = None,
    label: str | None = None,
) -> Figure:
    """Plot the dashboard of one latent.

    Args:
        statistics: `Latent.statistics`.
        peaks: `Latent.peaks`.
        examples: `Latent.examples()`.
        output_tokens: `Latent.output_tokens()`.
        causal: `Latent.causal`, if the causal test has been run.
        label: The latent's name in the title, in place of its own label.
    """
    panels = []
    if len(examples):
        x_axis = {"title": "peak activation"}
        histogram = build_class_histogram(peaks.activation, peaks.hallucinated, x_axis, peaks.activation > 0)
        histogram.title = "Nonzero peak activations, by class"
        panels += [_build_examples_panel(examples), histogram]
    panels.append(_build_output_tokens_panel(output_tokens))
    if causal is not None:
        panels.append(_build_causal_panel(causal))
    title = format_latent_name(statistics, {statistics["latent"]: label} if label else None, qualified=True)
    notes = [format_latent_statistics(statistics)]
    notes += [] if causal is None else [summarize_causal_test(causal)]
    return build_figure(title, *panels, notes=notes)


def format_effect(statistics: Mapping[str, Any]) -> str:
    return "{effect:+z.2f}\u00a0[{low:+z.2f},\u00a0{high:+z.2f}]".format_map(statistics)


def format_latent_statistics(statistics: Mapping[str, Any]) -> str:
    if "effect" not in statistics:
        return "The latent fires too rarely to be ranked."
    template = (
        ", q = {q_value:.2g}, AUROC {auroc:.2f}. Fires in {rate_hallucinated:.1%} of hallucinated answers "
        "and {rate_truthful:.1%} of truthful ones."
    )
    if statistics["shortcut"]:
        template += " A shortcut, explained most by: {explained_by}."
    if statistics["specific_to"]:
        template += " Specific to one topic: {specific_to}."
    if statistics["label_score"] > 0:
        template += " Label score {label_score:.2f}."
    return f"Effect {format_effect(statistics)}{template.format_map(statistics)}"


def summarize_causal_test(table: pd.DataFrame) -> str:
    """Return the conclusion of `Latent.causal_test` in one sentence."""
    row, controls = table[~table.control].iloc[0], table.change[table.control]
    action = "Ablating the latent" if row.factor == 0 else f"Scaling the latent by {row.factor:g}"
    verb = "raises" if row.low > 0 else "lowers" if row.high < 0 else "does not clearly change"
    comparison = "with no control latents"
    if len(controls):
        low, high = controls.min(), controls.max()
        relation = "above" if row.change > high else "below" if row.change < low else "within"
        control_range = (
            f"{len(controls)} control latent{'s' * (len(controls) > 1)} ({low:+z.4f} to {high:+z.4f})"
        )
        comparison = f"which is {relation} the range of {control_range}"
        if row.low <= 0 <= row.high:  # An estimate that may be zero is not ranked against the controls.
            comparison = f"tested beside {control_range}"
    return (
        f"{action} {verb} the model's preference for true answers on {row.questions:,} questions "
        f"({row.change:+z.4f} nats per token, 95% interval {row.low:+z.4f} to {row.high:+z.4f}), "
        f"{comparison}."
    )


def _categorize_latents(table: pd.DataFrame) -> list[str]:
    not_significant, red_flag, truthful, shortcut, specific = _CATEGORY_MARKERS
    is_specific = table.get("specific_to", "") != ""
    conditions = [table.shortcut, table.q_value >= _SIGNIFICANCE_LEVEL, is_specific, table.effect > 0]
    return np.select(conditions, [shortcut, not_significant, specific, red_flag], truthful).tolist()


def _find_top_latents(table: pd.DataFrame) -> pd.Index:
    """Return the row that `Ranking.top` lists first in each direction."""
    ranked = table[(table.survives > 0) & (table.specific_to == "")] if "survives" in table else table
    by_magnitude = ranked.sort_values("magnitude", ascending=False, kind="stable")
    return by_magnitude.groupby(by_magnitude.effect > 0).head(1).index


def _build_examples_panel(examples: pd.DataFrame) -> Panel:
    tokens, values = [], []
    for row in examples.itertuples():
        window, activations = extract_peak_window(row.tokens, row.activations, 2 * COLUMN_COUNT - 16)
        caption = f"{'✗' if row.hallucinated else '✓'} {truncate_line(row.question, COLUMN_COUNT - 3)}\n"
        captions = [caption]
        if context := getattr(row, "context", None):
            captions.append(f"  {truncate_line(f'Passage: {context}', COLUMN_COUNT - 3)}\n")
        tokens += [*captions, *window, "\n"]
        values += [*[np.nan] * len(captions), *activations, np.nan]
    panel = build_token_text_panel(tokens, values, "activation", examples.activation.max())
    panel.title = "Top examples (✗ hallucinated, ✓ truthful)"
    return panel


def split_output_tokens(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the promoted and the suppressed rows of `Latent.output_tokens()`, each strongest first."""
    half = len(table) // 2
    return table[:half], table[half:][::-1]


def _build_output_tokens_panel(table: pd.DataFrame) -> Panel:
    promoted, suppressed = split_output_tokens(table)
    traces: list[Spec] = []
    for rows, color, side in ((promoted, "#F0B98D", "right"), (suppressed, "#9CCBE8", "left")):
        texts = [escape_text(f" {truncate_text(format_token(token), 25)} ") for token in rows.token]
        y = np.arange(len(rows))
        bars = {"type": "bar", "orientation": "h", "x": rows.logit, "y": y, "marker": {"color": color}}
        traces.append(bars | {"hoverinfo": "x"})
        traces.append(build_text_trace(np.zeros(len(rows)), y, texts, f"middle {side}", family=MONO_FONT))
    x_limit = 1.05 * table.logit.abs().max() or 1
    return Panel(
        traces,
        20 * len(promoted),
        "Suppressed and promoted output tokens",
        x_axis={"title": "direct effect on the logit", "range": [-x_limit, x_limit]},
        y_axis=build_row_axis([""] * len(promoted))[0],
        left_margin=20,
        vertical_lines=[0],
    )


def _build_causal_panel(table: pd.DataFrame) -> Panel:
    markers: dict[str, Spec] = {
        "this latent": {"color": TRUTHFUL_COLOR, "symbol": "diamond", "size": 11},
        "controls": {"color": GRAY},
    }
    kinds = np.where(table.control, "controls", "this latent").tolist()
    names = [f"#{index}" for index in table.latent]
    x_title = "change in preference for true answers (nats per token)"
    panel = build_interval_panel(names, table[["change", "low", "high"]], kinds, markers, x_title)
    factor, question_count = table.factor.iloc[0], table.questions.iloc[0]
    intervention = "ablated" if factor == 0 else f"scaled by {factor:g}"
    panel.title = f"Causal test: latent {intervention}, on {question_count} questions"
    panel.vertical_lines = [0]
    return panel
