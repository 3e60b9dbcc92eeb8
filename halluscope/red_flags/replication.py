"""Tests whether ranked latents recur on other data, or in another dictionary."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy import sparse, stats

from halluscope import plots

type Mask = Bool[np.ndarray, " example"]

_SIGNIFICANCE_LEVEL = 0.05
_MIN_CORRELATION = 0.5
_ESTIMATE_COLUMNS = ["effect", "low", "high"]
_LATENT_COLUMNS = ["dictionary", "latent", "label", "supervised", "top_tokens", *_ESTIMATE_COLUMNS]


@dataclass(frozen=True, eq=False, repr=False)
class Replication(plots.TableResult):
    """One row for each top latent, with its second estimate and whether it is `replicated`."""

    title: str

    def plot(self, *, labels: plots.Labels | None = None) -> plots.Figure:
        """Plot both estimates of each latent. `labels` maps latents to display names."""
        return plots.plot_replication(self.table, self.title, labels)


def compare_effects(top: pd.DataFrame, other: pd.DataFrame, question_count: int) -> Replication:
    """Test each row of `top` in `other`, a ranking table of the same dictionaries on independent data."""
    new = other.reindex(top.index)
    table = top[_LATENT_COLUMNS].join(new[_ESTIMATE_COLUMNS].add_prefix("new_"))
    table["new_q_value"] = _compute_directional_q_values(top, new)
    table["replicated"] = table.new_q_value < _SIGNIFICANCE_LEVEL
    summary = (
        f"{table.replicated.sum()} of {len(table)} latents replicate on {question_count:,} other questions "
        f"(q < {_SIGNIFICANCE_LEVEL}), and {(table.effect * table.new_effect > 0).sum()} keep their sign."
    )
    return Replication(table.reset_index(drop=True), summary, "Effects on the original and on other examples")


def match_by_correlation(
    top: pd.DataFrame, candidates: pd.DataFrame, peaks: list[sparse.csc_array], is_selection: Mask
) -> Replication:
    """Match each row of `top` to a row of `candidates`. `peaks` has an example × row matrix for each."""
    top_peaks, candidate_peaks = peaks
    selection, measurement = np.flatnonzero(is_selection), np.flatnonzero(~is_selection)
    best = _correlate_columns(top_peaks[selection], candidate_peaks[selection]).argmax(1)
    matches = candidates.iloc[best].set_axis(top.index)
    table = top[_LATENT_COLUMNS].join(matches[_LATENT_COLUMNS].add_prefix("match_"))
    correlations = _correlate_columns(top_peaks[measurement], candidate_peaks[measurement][:, best])
    table["correlation"] = correlations.diagonal()
    table["match_q_value"] = _compute_directional_q_values(top, matches)
    is_similar = table.correlation >= _MIN_CORRELATION
    table["replicated"] = is_similar & (table.match_q_value < _SIGNIFICANCE_LEVEL)
    summary = (
        f"{is_similar.sum()} of {len(table)} latents have a match with a correlation of at least "
        f"{_MIN_CORRELATION}, and {table.replicated.sum()} of those matches have a significant effect of the "
        "same sign."
    )
    return Replication(table.reset_index(drop=True), summary, "Effects of latents and of their matches")


def _compute_directional_q_values(expected: pd.DataFrame, rows: pd.DataFrame) -> Float[np.ndarray, " latent"]:
    """One-sided tests in the expected direction, under Benjamini-Hochberg. An unranked latent gets 1."""
    has_expected_sign = expected.effect.to_numpy() * rows.effect.to_numpy() > 0
    p_values = np.where(has_expected_sign, rows.p_value / 2, 1 - rows.p_value / 2)
    return stats.false_discovery_control(np.nan_to_num(p_values, nan=1))


def _correlate_columns(first: sparse.sparray, second: sparse.sparray) -> Float[np.ndarray, "first second"]:
    """Pearson correlations, and zero for a constant column. Only `first` is made dense."""
    centered, second = first.toarray().astype(float), second.astype(float)
    centered -= centered.mean(0)
    squared_norms = second.power(2).sum(0) - second.sum(0) ** 2 / second.shape[0]
    norm_products = np.outer(np.linalg.norm(centered, axis=0), np.sqrt(squared_norms.clip(0)))
    return (centered.T @ second) / np.where(norm_products > 1e-9, norm_products, np.inf)
