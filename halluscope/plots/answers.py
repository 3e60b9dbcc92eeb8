"""Figures of one answer."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import logit

from halluscope.plots.canvas import Figure, Panel, build_figure
from halluscope.plots.panels import build_token_heatmap, build_token_text_panel
from halluscope.plots.style import BLACK, BLUE_SCALE, COLORBAR_WIDTH, GRAY, ORANGE_SCALE, get_sign_colors
from halluscope.plots.text import escape_text, truncate_text

_MAX_LISTED_HEADS = 8


def answer(
    tokens: pd.DataFrame,
    contributions: pd.DataFrame,
    threshold: float,
    title: str,
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
) -> Figure:
    """Plot the token risks, each probe's per-token contributions, and the waterfall of the logit.

    Args:
        tokens: `Result.tokens`.
        contributions: `Result.contributions("probe")`.
        threshold: The risk above which an answer is flagged. At 1 or more, no line is drawn.
        title: The figure title.
        notes: Lines of text under the title.
        warnings: Highlighted lines of text under the title.
    """
    probe_names = [name for name in contributions.part if name in tokens]
    values = tokens[probe_names].to_numpy().T
    # Last-token features would otherwise dominate the color scale.
    non_final_values = values[:, : max(1, len(tokens) - 1)]
    limit = np.quantile(np.abs(non_final_values), 0.99, method="higher")
    heatmap = build_token_heatmap(values, probe_names, list(tokens.token), center=0, limit=limit)
    heatmap.title = "Contribution to the logit, by probe and token"
    risks = build_token_text_panel(list(tokens.token), tokens.risk, "risk", 1)
    panels = risks, heatmap, _build_waterfall_panel(contributions, threshold)
    return build_figure(title, *panels, notes=notes, warnings=warnings)


def waterfall(
    contributions: pd.DataFrame, threshold: float, title: str, warnings: Sequence[str] = ()
) -> Figure:
    """Plot the cumulative contributions to the risk logit.

    Args:
        contributions: `Result.contributions(by, k)`.
        threshold: The risk above which an answer is flagged. At 1 or more, no line is drawn.
        title: The figure title.
        warnings: Highlighted lines of text under the title.
    """
    return build_figure(title, _build_waterfall_panel(contributions, threshold), warnings=warnings)


def lookback(table: pd.DataFrame, tokens: Sequence[str], notes: Sequence[str] = ()) -> Figure:
    """Plot lookback ratios as a head × token heatmap.

    Args:
        table: Ratios, with one row per (layer, head) and one column per answer token.
        tokens: The text of each answer token.
        notes: Lines of text under the title.
    """
    names = _format_head_names(table.index)
    panel = build_token_heatmap(table.to_numpy(), names, tokens, center=None, limit=1)
    scale_note = "Near 1, the head attends to the prompt; near 0, to the answer."
    return build_figure("Lookback ratio by token and head", panel, notes=[scale_note, *notes])


def activations(table: pd.DataFrame, tokens: Sequence[str], names: Sequence[str]) -> Figure:
    """Plot activations as a latent × token heatmap.

    Args:
        table: `Result.latents`, or some of its rows.
        tokens: The text of each answer token.
        names: The label of each row.
    """
    if not len(table):
        panel = build_token_text_panel(tokens, np.zeros(len(tokens)), "activation", 1)
        return build_figure("No latent fired", panel)
    panel = build_token_heatmap(table.to_numpy(), names, tokens, center=None, colorscale=ORANGE_SCALE)
    return build_figure("Latent activations by token", panel)


def attention(table: pd.DataFrame, span_text: str, heads: Sequence[tuple[int, int]] | None = None) -> Figure:
    """Plot the prompt's tokens, colored by the attention that they receive from a span of the answer.

    Args:
        table: `Result.attention()` or `View.attention()`.
        span_text: The text of the answer span, for the title.
        heads: The (layer, head) pairs that `table` averages, for the caption. None means all heads.
    """
    # A quantile, so that an attention sink does not determine the color scale.
    max_value = float(table.attention.quantile(0.98, interpolation="lower")) or 1.0
    panel = build_token_text_panel(list(table.token), table.attention, "attention", max_value, BLUE_SCALE)
    if heads and len(heads) <= _MAX_LISTED_HEADS:
        head_names = ", ".join(_format_head_names(heads))
    else:
        head_names = f"{len(heads) if heads else 'all'} heads"
    note = f"Mean over {head_names}. Colors are clipped at the 98th percentile."
    return build_figure(f"Attention from “{truncate_text(span_text.strip(), 100)}”", panel, notes=[note])


def by_layer(table: pd.DataFrame, tokens: Sequence[str], title: str) -> Figure:
    """Plot signed values as a layer × token heatmap.

    Args:
        table: One row per layer and one column per token, such as `View.along(direction)`.
        tokens: The text of each token.
        title: The figure title.
    """
    names = [f"layer {layer}" for layer in table.index]
    return build_figure(title, build_token_heatmap(table.to_numpy(), names, tokens, center=0))


def pattern(weights: Float[np.ndarray, "query key"], tokens: Sequence[str], title: str) -> Figure:
    """Plot one head's attention pattern.

    Args:
        weights: The attention weights.
        tokens: The text of each token.
        title: The figure title.
    """
    names = [f"from {position}: {token}" for position, token in enumerate(tokens)]
    panel = build_token_heatmap(weights, names, tokens, center=None, limit=1, ygap=0)
    panel.y_axis = panel.x_axis | {"tickangle": 0, "range": panel.x_axis["range"][::-1]}
    panel.left_margin = panel.bottom_margin + 8
    panel.height = panel.width
    return build_figure(title, panel, notes=["Each row is a query, and sums to 1 over the keys."])


def _format_head_names(heads: Iterable[tuple[int, int]]) -> list[str]:
    return [f"L{layer}\u00a0H{head}" for layer, head in heads]


def _build_waterfall_panel(contributions: pd.DataFrame, threshold: float) -> Panel:
    values = contributions.contribution.to_numpy()
    names, lengths = [*contributions.part, "logit"], np.r_[values, values.sum()]
    starts = np.r_[values.cumsum() - values, 0]
    can_flag = threshold < 1
    threshold_logits = [float(logit(max(threshold, 1e-9)))] if can_flag else []
    extents = np.r_[starts, values.sum(), threshold_logits]
    padding = 0.04 * np.ptp(extents) or 1
    x_range = [extents.min() - padding, extents.max() + padding]
    texts = [f" {length:+z.2f}".replace("-", "−") for length in lengths]
    hover_texts = [f"{escape_text(name)}: {x:+z.3f}" for name, x in zip(names, lengths, strict=True)]
    note = "dotted line: the threshold" if can_flag else "the threshold flags no answer"
    panel = Panel(22 * len(names), {"title": "risk logit", "range": x_range}, right_margin=COLORBAR_WIDTH)
    panel.title, panel.vertical_lines = f"Cumulative logit ({note})", threshold_logits
    panel.set_row_axis(names, 26)
    panel.add_bars(lengths, [GRAY, *get_sign_colors(values[1:]), BLACK], base=starts, hovertext=hover_texts)
    panel.add_texts([x_range[1]] * len(names), range(len(names)), texts, "right")
    return panel
