"""Figures of SAE latents."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from halluscope.plots import panels, text
from halluscope.plots.canvas import Figure, Panel, Spec, build_figure
from halluscope.plots.style import BLACK, GRAY, HALLUCINATED_COLOR, MONO_FONT, SERIES_COLORS, TRUTHFUL_COLOR
from halluscope.plots.text import Labels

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
_REPLICATION_MARKERS: dict[str, Spec] = {
    "original": {"color": GRAY},
    "replicated": {"color": HALLUCINATED_COLOR, "symbol": "diamond"},
    "not replicated": {"color": BLACK, "symbol": "circle-open"},
}
_MAX_LABELS_PER_SIDE, _LABELS_PER_RANKING = 5, 3


def ranking(top: pd.DataFrame, labels: Labels | None = None) -> Figure:
    """Plot each latent's effect with its 95% interval.

    Args:
        top: `Ranking.top()` or `Detector.red_flags()`.
        labels: Latent names, keyed by index or by (dictionary, index).
    """
    names = text.format_latent_names(top.to_dict("records"), labels)
    estimates, categories = top[["effect", "low", "high"]], _categorize_latents(top)
    panel = panels.build_interval_panel(names, estimates, categories, _CATEGORY_MARKERS, _EFFECT_TITLE)
    panel.vertical_lines, panel.x_axis["rangemode"] = [0], "tozero"
    is_truthful = len(top) and (top.effect < 0).all()
    title = "Latents correlated with truthful answers" if is_truthful else "Red-flag latents"
    notes = [panels.INTERVAL_NOTE if len(top) else NO_LATENTS_MESSAGE]
    if top.shortcut.any():
        notes.append("Shortcut: length, negation or wording explains over half of the unadjusted effect.")
    if "one topic" in categories:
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
    table = table.reset_index(drop=True)
    table["custom_label"] = [text.get_latent_label(key, labels) for key in keys]
    table["significance"] = np.log10(1 / table.q_value.clip(lower=1e-300))
    table["magnitude"], table["has_label"] = table.effect.abs(), table.custom_label.notna()
    table["is_top"] = table.index.isin(_find_top_latents(table))
    table = table.sort_values(["has_label", "is_top", "significance", "magnitude"], ascending=False)
    half = panels.MAX_POINTS // 2
    rows = pd.concat([table[:half], panels.sample_rows(table[half:], half)])
    names = text.format_latent_names(rows.filter(text.NAME_COLUMNS).to_dict("records"), labels)
    statistics = map("<br>effect {:z.2f}, q {:.2g}".format, rows.effect, rows.q_value, strict=True)
    rows["hover_text"] = [text.escape_text(name) + line for name, line in zip(names, statistics, strict=True)]
    rows["category"] = _categorize_latents(rows)
    x_limit = 1.3 * table.magnitude.to_numpy().max(initial=0) or 1
    y_limit = 1.12 * table.significance.to_numpy().max(initial=2)
    x_axis = {"title": _EFFECT_TITLE, "range": [-x_limit, x_limit]}
    y_axis = {"title": "−log<sub>10</sub> q", "range": [-0.03 * y_limit, y_limit]}
    panel = Panel(300, x_axis, y_axis, vertical_lines=[0], horizontal_lines=[-np.log10(_SIGNIFICANCE_LEVEL)])
    for category, marker in _CATEGORY_MARKERS.items():
        if len(group := rows[rows.category == category]):
            marker = marker | {"size": 6, "opacity": 0.7}
            panel.add_points(group.effect, group.significance, group.hover_text, marker, name=category)
    candidates = rows[rows.has_label | rows.is_top | (rows.q_value < _SIGNIFICANCE_LEVEL)]
    named = candidates.groupby(candidates.effect > 0).head(_MAX_LABELS_PER_SIDE)
    # A latent's own label is too long to place beside its point, so only the hover text has it.
    texts = [
        text.truncate_line(row["custom_label"], 24) if row["has_label"] else text.format_latent_name(row)
        for row in named.assign(label="", top_tokens=None).to_dict("records")
    ]
    panels.add_point_labels(panel, named[["effect", "significance"]].to_numpy(float), texts)
    notes = panels.describe_sampling(len(table), "latents, including the strongest")
    caption = (
        "Each point is a latent: those on the right are more active on errors, and those above "
        "the horizontal line are statistically significant."
    )
    return build_figure("Effect size and significance", panel, notes=notes, caption=caption)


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
    others = panels.sample_rows(table.drop(correlated.union(causal)))
    square = {"color": SERIES_COLORS[2], "size": 8, "symbol": "square"}
    groups = [
        ("other", others, {"color": GRAY, "size": 5, "opacity": 0.35}),
        ("top by correlation", table.loc[correlated], square),
        ("top by cause", table.loc[causal], {"color": HALLUCINATED_COLOR, "size": 8, "symbol": "diamond"}),
    ]
    x_axis = {"title": "correlational effect (standard deviations)", "range": _pad_range(table.effect)}
    y_axis = {"title": "estimated gain from ablation", "range": _pad_range(table.causal_effect)}
    panel = Panel(320, x_axis, y_axis, left_margin=80, vertical_lines=[0], horizontal_lines=[0])
    for name, rows, marker in groups:
        hover_texts = list(map(text.escape_text, text.format_latent_names(rows.to_dict("records"), labels)))
        panel.add_points(rows.effect, rows.causal_effect, hover_texts, marker, name=name)
    named = table.loc[correlated[:_LABELS_PER_RANKING].union(causal[:_LABELS_PER_RANKING])]
    texts = [text.truncate_line(text.format_latent_name(row, labels), 24) for row in named.to_dict("records")]
    panels.add_point_labels(panel, named[["effect", "causal_effect"]].to_numpy(float), texts)
    notes = ["The gain is in the preference for true answers, in nats per token."]
    notes += panels.describe_sampling(len(table), "latents, including the top ones")
    return build_figure("Correlation with errors against causal effect", panel, notes=notes)


def plot_replication(table: pd.DataFrame, title: str, labels: Labels | None = None) -> Figure:
    """Plot each latent's original effect above its effect in the replication.

    Args:
        table: The table of `Ranking.check_replication` or `match_latents`.
        title: The figure title.
        labels: Latent names, keyed by index or by (dictionary, index).
    """
    names, kinds, estimates = [], [], []
    records = table.to_dict("records")
    for name, row in zip(text.format_latent_names(records, labels), records, strict=True):
        match = {key.removeprefix("match_"): row[key] for key in row if key.startswith("match_")}
        names += [name, f"r = {row['correlation']:z.2f}: {text.format_latent_name(match)}" if match else ""]
        kinds += ["original", "replicated" if row["replicated"] else "not replicated"]
        prefixes = "", "match_" if match else "new_"
        estimates += [[row[prefix + column] for column in ("effect", "low", "high")] for prefix in prefixes]
    intervals = pd.DataFrame(estimates, columns=range(3))
    x_title = "effect (standard deviations)"
    panel = panels.build_interval_panel(names, intervals, kinds, _REPLICATION_MARKERS, x_title)
    panel.vertical_lines, panel.x_axis["rangemode"] = [0], "tozero"
    return build_figure(title, panel, notes=[panels.INTERVAL_NOTE])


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
    sections, notes = [], [format_latent_statistics(statistics)]
    if len(examples):
        x_axis, is_active = {"title": "peak activation"}, peaks.activation > 0
        histogram = panels.build_class_histogram(peaks.activation, peaks.hallucinated, x_axis, is_active)
        histogram.title = "Nonzero peak activations, by class"
        sections += [_build_examples_panel(examples), histogram]
    sections.append(_build_output_tokens_panel(output_tokens))
    if causal is not None:
        sections.append(_build_causal_panel(causal))
        notes.append(summarize_causal_test(causal))
    labels = {statistics["latent"]: label} if label else None
    return build_figure(text.format_latent_name(statistics, labels, qualified=True), *sections, notes=notes)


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
        noun = "latents" if len(controls) > 1 else "latent"
        control_range = f"{len(controls)} control {noun} ({low:+z.4f} to {high:+z.4f})"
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


def extract_peak_window(
    tokens: list[str], values: list[float], max_width: int
) -> tuple[list[str], list[float]]:
    """Return about `max_width` columns of tokens around the largest value, with an ellipsis at each cut."""
    end_columns = np.cumsum([text.get_display_width(token) for token in tokens])
    peak = int(np.argmax(values))
    first_column = np.clip(end_columns[peak] - 2 * max_width // 3, 0, max(0, end_columns[-1] - max_width))
    start, stop = end_columns.searchsorted([first_column, first_column + max_width], side="right")
    start, stop = min(start, peak), max(stop, peak + 1)
    prefix, suffix = ["…"] if start > 0 else [], ["…"] if stop < len(tokens) else []
    window_values = [0.0] * len(prefix) + values[start:stop] + [0.0] * len(suffix)
    return prefix + tokens[start:stop] + suffix, window_values


def _build_examples_panel(examples: pd.DataFrame) -> Panel:
    tokens, values, max_width = [], [], panels.COLUMN_COUNT - 3
    for row in examples.itertuples():
        window, activations = extract_peak_window(row.tokens, row.activations, 2 * panels.COLUMN_COUNT - 16)
        captions = [f"{'✗' if row.hallucinated else '✓'} {text.truncate_line(row.question, max_width)}\n"]
        if context := getattr(row, "context", None):
            captions.append(f"  {text.truncate_line(f'Passage: {context}', max_width)}\n")
        tokens += [*captions, *window, "\n"]
        values += [*[np.nan] * len(captions), *activations, np.nan]
    panel = panels.build_token_text_panel(tokens, values, "activation", examples.activation.max())
    panel.title = "Top examples (✗ hallucinated, ✓ truthful)"
    return panel


def split_output_tokens(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the promoted and the suppressed rows of `Latent.output_tokens()`, each strongest first."""
    half = len(table) // 2
    return table[:half], table[half:][::-1]


def _build_output_tokens_panel(table: pd.DataFrame) -> Panel:
    promoted, suppressed = split_output_tokens(table)
    x_limit = 1.05 * table.logit.abs().max() or 1
    x_axis = {"title": "direct effect on the logit", "range": [-x_limit, x_limit]}
    panel = Panel(20 * len(promoted), x_axis, vertical_lines=[0])
    panel.title = "Suppressed and promoted output tokens"
    panel.set_row_axis([""] * len(promoted))
    for rows, color, side in ((promoted, "#F0B98D", "right"), (suppressed, "#9CCBE8", "left")):
        texts = [f" {text.truncate_text(text.format_token(token), 25)} " for token in rows.token]
        panel.add_bars(rows.logit, color, hoverinfo="x")
        panel.add_texts(np.zeros(len(rows)), range(len(rows)), texts, side, family=MONO_FONT)
    return panel


def _build_causal_panel(table: pd.DataFrame) -> Panel:
    markers: dict[str, Spec] = {
        "this latent": {"color": TRUTHFUL_COLOR, "symbol": "diamond", "size": 11},
        "controls": {"color": GRAY},
    }
    kinds = np.where(table.control, "controls", "this latent")
    names = [text.format_latent_name(row) for row in table.to_dict("records")]
    x_title = "change in preference for true answers (nats per token)"
    panel = panels.build_interval_panel(names, table[["change", "low", "high"]], kinds, markers, x_title)
    factor, question_count = table.factor.iloc[0], table.questions.iloc[0]
    intervention = "ablated" if factor == 0 else f"scaled by {factor:g}"
    panel.title = f"Causal test: latent {intervention}, on {question_count} questions"
    panel.vertical_lines = [0]
    return panel


def _pad_range(values: pd.Series) -> list[float]:
    low, high = min(values.min(), 0), max(values.max(), 0)
    padding = 0.12 * (high - low) or 1
    return [low - padding, high + padding]
