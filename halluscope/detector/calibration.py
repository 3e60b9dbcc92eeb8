"""Maps the probes' scores to a calibrated probability and a threshold."""

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import minimize, nnls
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from halluscope.detector.thresholds import compute_fpr_threshold

type Column = Float[np.ndarray, " example"]
type ScoreMatrix = Float[np.ndarray, "example probe"]
type Mask = Bool[np.ndarray, " item"]
type PerProbe = Float[np.ndarray, " probe"]

_MIN_WEIGHT = 1e-3  # Strictly positive, so that answers are always ranked.
_BEST_PROBE_PRECISION, _OTHER_PROBE_PRECISION = 0.3, 10
_TIE_TOLERANCE = 1e-4  # Batch-dependent rounding error must not flag an answer that ties with the threshold.


@dataclass(frozen=True)
class Calibration:
    """evidence = weights · (scores − means), and the risk logit is slope × evidence + intercept.

    Thresholds are in units of evidence, so a change of base rate changes risks but no flags.

    Attributes:
        base_rate: The fraction of hallucinated answers that `intercept` assumes.
        truthful_evidence: The evidence of held-out truthful answers, sorted.
        interpolated_rate: The false-alarm rate of a format 1 checkpoint. At that rate the thresholds are
            the interpolated quantiles that it was saved with.
        transfer_weights: Replaces `weights` out of distribution, unless it is None.
    """

    weights: PerProbe
    means: PerProbe
    slope: float
    intercept: float
    base_rate: float
    truthful_evidence: Float[np.ndarray, " truthful"]
    interpolated_rate: float | None = None
    transfer_weights: PerProbe | None = None

    @classmethod
    def fit(cls, scores: ScoreMatrix, labels: Column, sets_threshold: Mask | bool = True) -> Self:
        """Fit on out-of-fold scores. A probe with NaN in some rows is weighted on the remaining rows.

        Only the truthful rows in `sets_threshold` become `truthful_evidence`.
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
            stacked, intercept = _fit_positive_logistic(
                np.c_[combined, partial], labels[complete_rows], prior
            )
            weights[complete_probes] *= stacked[0]
            weights[~complete_probes] = stacked[1:]

        truthful_evidence = np.sort(z[complete_rows & sets_threshold & (labels == 0)] @ weights)
        base_rate = float(labels[complete_rows].mean())
        return cls(weights / std, means, 1.0, intercept, base_rate, truthful_evidence)

    def with_transfer_weights(self, scores: ScoreMatrix, is_transferable: Mask) -> Calibration:
        """Regress the evidence on the transferable probes, so that their estimate of it keeps its scale."""
        scores = scores[np.isfinite(scores).all(1)]
        weights = np.zeros(len(self.weights))
        weights[is_transferable] = nnls(
            (scores - self.means)[:, is_transferable], self.compute_evidence(scores)
        )[0]
        return copy.replace(self, transfer_weights=weights if weights.any() else None)

    def select_weights(self, is_familiar: bool) -> Calibration:
        """Return the calibration whose `weights` apply to one answer."""
        if is_familiar or self.transfer_weights is None:
            return self
        return copy.replace(self, weights=self.transfer_weights)

    def refit(self, evidence: Column, labels: Column) -> Calibration:
        """Refit the slope, the intercept and the threshold for a new domain. `weights` are unchanged."""
        center = evidence.mean()
        (slope,), intercept = _fit_positive_logistic((evidence - center)[:, None], labels, np.ones(1))
        return copy.replace(
            self,
            slope=float(slope),
            intercept=float(intercept - slope * center),
            base_rate=float(labels.mean()),
            truthful_evidence=np.sort(evidence[labels == 0]),
            interpolated_rate=None,
        )

    def with_base_rate(self, base_rate: float | None) -> Calibration:
        """Shift the intercept by Bayes' rule to another fraction of hallucinated answers."""
        if base_rate is None:
            return self
        intercept = float(self.intercept + logit(base_rate) - logit(self.base_rate))
        return copy.replace(self, intercept=intercept, base_rate=base_rate)

    def compute_evidence(self, scores: ScoreMatrix, is_familiar: Mask | bool = True) -> Column:
        centered = scores - self.means
        return np.where(is_familiar, centered @ self.weights, centered @ self.select_weights(False).weights)

    def compute_logit(self, evidence: Column | float) -> Column:
        return self.slope * np.asarray(evidence) + self.intercept

    def compute_risk(self, evidence: Column | float) -> Column:
        return expit(self.compute_logit(evidence))

    def convert_risk_to_evidence(self, risk: float) -> float:
        return float((logit(risk) - self.intercept) / self.slope)

    def compute_threshold(self, truthful_evidence: Float[np.ndarray, " truthful"], rate: float) -> float:
        """The evidence that at most `rate` of truthful answers exceed; infinite if there are too few."""
        threshold = compute_fpr_threshold(truthful_evidence, rate)
        if rate == self.interpolated_rate and np.isfinite(threshold):
            return float(np.quantile(truthful_evidence, 1 - rate, method="weibull"))
        return threshold + _TIE_TOLERANCE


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
