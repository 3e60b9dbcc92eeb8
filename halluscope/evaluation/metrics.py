"""Metrics with a clustered bootstrap. Element 0 of every result is computed on the original sample."""

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

_RESAMPLE_COUNT = 1000
_MAX_SCORE_LEVELS = 4096  # Resamples quantize the scores to at most this many levels.

type Values = Float[np.ndarray, " row"]
type Ids = Int[np.ndarray, " row"]
type Weights = Float[np.ndarray, "resample group"]
type Estimates = Float[np.ndarray, " resample"]
type MetricEstimates = dict[str, Estimates]


def draw_bootstrap_weights(group_count: int, seed: int = 0) -> Weights:
    """Return the multiplicity of each group in each resample. Row 0 is all ones."""
    probabilities = np.full(group_count, 1 / group_count)
    counts = np.random.default_rng(seed).multinomial(group_count, probabilities, _RESAMPLE_COUNT)
    return np.vstack([np.ones(group_count), counts]).astype(np.float32)


def compute_interval(estimates: Estimates) -> tuple[float, float, float]:
    """Return the point estimate and its 95% percentile interval over the finite resamples."""
    finite = estimates[1:][np.isfinite(estimates[1:])]
    low, high = np.quantile(finite, [0.025, 0.975]) if len(finite) else (np.nan, np.nan)
    return float(estimates[0]), float(low), float(high)


def compute_ranking_metrics(scores: Values, labels: Values, groups: Ids, weights: Weights) -> MetricEstimates:
    """Return `auroc` and `average_precision`. Both are NaN in a resample that has only one class."""
    levels = np.unique(-scores, return_inverse=True)[1]
    quantized_levels = levels * _MAX_SCORE_LEVELS // max(_MAX_SCORE_LEVELS, int(levels.max()) + 1)
    original = _integrate_curves(levels, labels, groups, weights[:1].astype(float))
    resampled = _integrate_curves(quantized_levels, labels, groups, weights[1:])
    return {name: np.concatenate([original[name], resampled[name]]) for name in original}


def compute_ratio(numerators: Values, denominators: Values, groups: Ids, weights: Weights) -> Estimates:
    """Return sum(`numerators`) / sum(`denominators`) in each resample, or NaN where the latter is 0."""
    numerator = weights @ np.bincount(groups, numerators, weights.shape[1])
    denominator = weights @ np.bincount(groups, denominators, weights.shape[1])
    return numerator / np.where(denominator > 0, denominator, np.nan)


def _integrate_curves(levels: Ids, labels: Values, groups: Ids, weights: Weights) -> MetricEstimates:
    """Return the areas under the ROC and precision-recall curves. Level 0 is the highest score."""
    shape = (weights.shape[1], levels.max() + 1)
    positives = weights @ sparse.csr_array((labels.astype(weights.dtype), (groups, levels)), shape)
    negatives = weights @ sparse.csr_array(((1 - labels).astype(weights.dtype), (groups, levels)), shape)
    true_positives, false_positives = positives.cumsum(1), negatives.cumsum(1)
    negative_count = false_positives[:, -1]
    has_both_classes = (true_positives[:, -1] > 0) & (negative_count > 0)
    positive_count = np.where(has_both_classes, true_positives[:, -1], np.nan)
    concordant_pairs = (negatives * (true_positives - positives / 2)).sum(1)
    precision_sum = (positives * true_positives / np.maximum(true_positives + false_positives, 1)).sum(1)
    auroc = concordant_pairs / positive_count / negative_count
    return {"auroc": auroc, "average_precision": precision_sum / positive_count}
