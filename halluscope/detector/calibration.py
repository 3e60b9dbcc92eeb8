"""Maps the probes' scores to a calibrated probability, and selects conformal thresholds."""

import copy
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import minimize, nnls
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from halluscope.errors import InputError

type Column = Float[np.ndarray, " example"]
type ScoreMatrix = Float[np.ndarray, "example probe"]
type Mask = Bool[np.ndarray, " item"]
type PerProbe = Float[np.ndarray, " probe"]

_MIN_WEIGHT = 1e-3  # Strictly positive, so that answers are always ranked.
_BEST_PROBE_PRECISION, _OTHER_PROBE_PRECISION = 0.3, 10
_TIE_TOLERANCE = 1e-4  # Batch-dependent rounding error must not flag an answer that ties with the threshold.
_FINAL_GAP = 0.01  # Stands in for the gap to the next score, below the lowest one.
_EPSILON = 1e-9  # Absorbs rounding error where (n + 1) × rate is an integer.


@dataclass(frozen=True)
class Calibration:
    """raw_logit = weights · (scores − means), and the risk logit is slope × raw_logit + intercept.

    Thresholds are raw logits, so a change of base rate changes risks but no flags.

    Attributes:
        base_rate: The fraction of hallucinated answers that `intercept` assumes.
        truthful_logits: The raw logits of held-out truthful answers, sorted.
        transfer_weights: Replaces `weights` out of distribution, unless it is None.
    """

    weights: PerProbe
    means: PerProbe
    slope: float
    intercept: float
    base_rate: float
    truthful_logits: Float[np.ndarray, " truthful"]
    transfer_weights: PerProbe | None = None

    @classmethod
    def fit(cls, scores: ScoreMatrix, labels: Column, sets_threshold: Mask | bool = True) -> Self:
        """Fit on out-of-fold scores. A probe with NaN in some rows is weighted on the remaining rows.

        Only the truthful rows in `sets_threshold` become `truthful_logits`.
        """
        means, std = np.nanmean(scores, 0), np.nanstd(scores, 0)
        std = np.where(std > 0, std, np.inf)
        z = (scores - means) / std
        complete_probes, complete_rows = ~np.isnan(z).any(0), ~np.isnan(z).any(1)

        # The prior shrinks all but the best probe toward zero, which matters only with few examples.
        aurocs = [roc_auc_score(labels, column) for column in z[:, complete_probes].T]
        precision = np.full(len(aurocs), float(_OTHER_PROBE_PRECISION))
        if aurocs:
            precision[np.argmax(aurocs)] = _BEST_PROBE_PRECISION
        weights = np.zeros(len(means))
        weights[complete_probes], intercept = _fit_positive_logistic(
            z[:, complete_probes], labels, np.zeros(len(aurocs)), precision
        )

        if not complete_probes.all():
            combined = z[complete_rows][:, complete_probes] @ weights[complete_probes]
            partial = z[complete_rows][:, ~complete_probes]
            prior = np.r_[1, np.zeros(partial.shape[1])]
            inputs = np.c_[combined, partial]
            stacked, intercept = _fit_positive_logistic(inputs, labels[complete_rows], prior)
            weights[complete_probes] *= stacked[0]
            weights[~complete_probes] = stacked[1:]

        truthful_logits = np.sort(z[complete_rows & sets_threshold & (labels == 0)] @ weights)
        base_rate = float(labels[complete_rows].mean())
        return cls(weights / std, means, 1.0, intercept, base_rate, truthful_logits)

    def with_transfer_weights(self, scores: ScoreMatrix, is_transferable: Mask) -> Calibration:
        """Regress the raw logit on the transferable probes, so that their estimate of it keeps its scale."""
        scores = scores[np.isfinite(scores).all(1)]
        weights = np.zeros(len(self.weights))
        inputs = (scores - self.means)[:, is_transferable]
        weights[is_transferable] = nnls(inputs, self.compute_raw_logit(scores))[0]
        return copy.replace(self, transfer_weights=weights if weights.any() else None)

    def select_weights(self, is_familiar: bool) -> Calibration:
        """Return the calibration whose `weights` apply to one answer."""
        if is_familiar or self.transfer_weights is None:
            return self
        return copy.replace(self, weights=self.transfer_weights)

    def refit(self, raw_logit: Column, labels: Column) -> Calibration:
        """Refit the slope, the intercept and the threshold for a new domain. `weights` are unchanged."""
        center = raw_logit.mean()
        (slope,), intercept = _fit_positive_logistic((raw_logit - center)[:, None], labels, np.ones(1))
        refitted = copy.replace(self, slope=float(slope), intercept=float(intercept - slope * center))
        truthful_logits = np.sort(raw_logit[labels == 0])
        return copy.replace(refitted, base_rate=float(labels.mean()), truthful_logits=truthful_logits)

    def with_base_rate(self, base_rate: float | None) -> Calibration:
        """Shift the intercept by Bayes' rule to another fraction of hallucinated answers."""
        if base_rate is None:
            return self
        intercept = float(self.intercept + logit(base_rate) - logit(self.base_rate))
        return copy.replace(self, intercept=intercept, base_rate=base_rate)

    def compute_raw_logit(self, scores: ScoreMatrix, is_familiar: Mask | bool = True) -> Column:
        centered = scores - self.means
        return np.where(is_familiar, centered @ self.weights, centered @ self.select_weights(False).weights)

    def compute_logit(self, raw_logit: Column | float) -> Column:
        return self.slope * np.asarray(raw_logit) + self.intercept

    def compute_risk(self, raw_logit: Column | float) -> Column:
        return expit(self.compute_logit(raw_logit))

    def invert_logit(self, logit: float) -> float:
        """The raw logit that corresponds to a risk logit."""
        return float((logit - self.intercept) / self.slope)


def compute_flag_threshold(truthful_logits: Float[np.ndarray, " truthful"], rate: float) -> float:
    """The raw logit that at most `rate` of truthful answers exceed; infinite if there are too few."""
    return compute_fpr_threshold(truthful_logits, rate) + _TIE_TOLERANCE


def compute_fpr_threshold(values: Float[np.ndarray, " sample"], rate: float) -> float:
    """The ⌈(n + 1)(1 − rate)⌉-th smallest of n values, or infinity if that exceeds n.

    A new value that is exchangeable with `values` is strictly greater with probability at most `rate`,
    for any n and with ties. Without ties the probability is within 1 / (n + 1) of `rate`.
    """
    rank_from_top = min(math.floor((len(values) + 1) * rate + _EPSILON), len(values))
    return float(np.sort(values)[-rank_from_top]) if rank_from_top else math.inf


def compute_precision_threshold(
    scores: Float[np.ndarray, " sample"], labels: Float[np.ndarray, " sample"], precision: float
) -> float:
    """The lowest threshold above which at least `precision` of the labels are 1, between two scores."""
    levels, level_indices = np.unique(-scores, return_inverse=True)
    precisions = np.bincount(level_indices, labels).cumsum() / np.bincount(level_indices).cumsum()
    if not (sufficient := np.flatnonzero(precisions >= precision)).size:
        raise InputError(
            f"No threshold reaches precision={precision:g} on these examples. "
            f"The highest precision is {precisions.max(initial=0):.3f}."
        )
    return float(-np.r_[levels, levels[-1] + _FINAL_GAP][sufficient[-1] :][:2].mean())


def get_min_sample_count(rate: float) -> int:
    """The smallest number of values for which `compute_fpr_threshold` is finite."""
    return max(1, math.ceil((1 - _EPSILON) / rate) - 1)


def describe_sample_shortfall(sample_count: int, rate: float) -> str | None:
    """A sentence that gives the required count, or None if `sample_count` is sufficient for `rate`."""
    if sample_count >= (required := get_min_sample_count(rate)):
        return None
    return (
        f"false_alarm_rate={rate:g} requires at least {required:,} held-out truthful answers, "
        f"and there are {sample_count:,}."
    )


def _fit_positive_logistic(
    x: ScoreMatrix, labels: Column, prior: PerProbe, precision: PerProbe | float = 1.0
) -> tuple[PerProbe, float]:
    """Positive weights with a normal prior, and a bias. Platt's targets keep the weights finite."""
    targets = np.where(labels == 1, 1 - 1 / (labels.sum() + 2), 1 / ((1 - labels).sum() + 2))

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights, margin = parameters[:-1], x @ parameters[:-1] + parameters[-1]
        residual = expit(margin) - targets
        prior_gradient = precision * (weights - prior)
        cross_entropy = (np.logaddexp(0, margin) - targets * margin).sum()
        loss = cross_entropy + prior_gradient @ (weights - prior) / 2
        return loss, np.r_[residual @ x + prior_gradient, residual.sum()]

    bounds = [*[(_MIN_WEIGHT, None)] * len(prior), (None, None)]
    initial = np.r_[prior + _MIN_WEIGHT, 0]
    fit = minimize(compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-12)
    return fit.x[:-1], float(fit.x[-1])
