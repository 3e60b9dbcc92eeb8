"""Solves many L2-penalized logistic regressions on one matrix together.

All folds and penalties share each pass over the features, which dominates the cost.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

PENALTIES = (0.01, 0.05, 0.25, 1.25)  # in units of features per example, so that one grid suits every probe
_MAX_GRAM_ROWS = 8000  # by operation count, a larger Gram matrix costs more than it saves
_ELIMINATION_PENALTY = 1.25
_ELIMINATION_SURVIVAL = 0.75  # the fraction of features that survive each round
_MIN_RELATIVE_STD = 1e-2

type Matrix = Float[Tensor, "example feature"]
type Targets = Float[Tensor, " example"]
type Weights = Float[Tensor, "problem feature"]
type PerFeature = Float[Tensor, " feature"]
type PerExample = Float[Tensor, "problem example"]
type PerProblem = Float[Tensor, "problem 1"]


@dataclass(frozen=True)
class LogisticFits:
    """Weights for the unstandardized features: one row for each held-out fold, then one for all the data."""

    weight: Float[Tensor, "fit feature"]
    bias: Float[Tensor, " fit"]
    penalty: float
    held_out: Float[Tensor, " example"]  # each example's out-of-fold logit


def solve_logistic(
    x: Matrix,
    y: Targets,
    sample_weights: PerExample,
    penalties: Float[Tensor, " problem"],
    feature_mask: Weights | None = None,
    tolerance: float = 5e-3,
    max_steps: int = 300,
) -> tuple[Weights, Float[Tensor, " problem"]]:
    """Minimize Σ sample_weight · log loss + penalty / 2 · |w|² by Polak-Ribière conjugate gradients.

    Runs on the device of its inputs, and synchronizes with the host once per step, to test convergence. If
    `x` is wide, the weights are represented as combinations of its rows, which needs only its Gram matrix.

    Args:
        x: The features.
        y: The targets, in [0, 1].
        sample_weights: Each example's weight in each problem's loss.
        penalties: Each problem's L2 penalty. The bias is not penalized.
        feature_mask: Weights stay zero where this is zero.
        tolerance: The gradient norm at convergence, relative to the initial one.
        max_steps: The iteration limit.

    Returns:
        Each problem's weights and bias.
    """
    use_gram = feature_mask is None and len(x) <= min(_MAX_GRAM_ROWS, x.shape[1] // 2)
    basis = _compute_gram_matrix(x) if use_gram else x
    penalties = penalties[:, None]
    bias = torch.logit(_dot(sample_weights, y) / sample_weights.sum(1, keepdim=True), eps=1e-4)
    weight = x.new_zeros(len(sample_weights), basis.shape[1])
    logits = bias.expand_as(sample_weights).clone()
    direction, logit_direction = torch.zeros_like(weight), torch.zeros_like(logits)
    previous_gradient, previous_squared_norm, threshold = direction, torch.full_like(bias, torch.inf), None
    for _ in range(max_steps):
        for _ in range(2):  # Newton steps for the bias
            p = logits.sigmoid()
            curvature = _dot(sample_weights, p * (1 - p)).clamp(min=1e-12)
            bias_step = (_dot(sample_weights, y - p) / curvature).clamp(-1, 1)
            bias, logits = bias + bias_step, logits + bias_step
        residuals = sample_weights * (logits.sigmoid() - y)
        loss_gradient = residuals if use_gram else residuals @ x
        if feature_mask is not None:
            loss_gradient = loss_gradient * feature_mask
        gradient = loss_gradient + penalties * weight
        logit_gradient = (basis @ gradient.T).T
        # In the Gram representation, the inner product of a and b is a · (Gram @ b).
        dual_gradient = logit_gradient if use_gram else gradient
        squared_norm = _dot(gradient, dual_gradient)
        threshold = tolerance**2 * squared_norm if threshold is None else threshold
        if (squared_norm <= threshold).all():
            break
        beta = ((squared_norm - _dot(previous_gradient, dual_gradient)) / previous_squared_norm).clamp(min=0)
        direction, logit_direction = beta * direction - gradient, beta * logit_direction - logit_gradient
        previous_gradient, previous_squared_norm = gradient, squared_norm.clamp(min=1e-30)
        dual_direction = logit_direction if use_gram else direction
        penalty_slope = penalties * _dot(weight, dual_direction)
        penalty_curvature = penalties * _dot(direction, dual_direction)
        step_size = _search_line(logits, logit_direction, y, sample_weights, penalty_slope, penalty_curvature)
        weight, logits = weight + step_size * direction, logits + step_size * logit_direction
    return weight @ x if use_gram else weight, bias[:, 0]


def cross_fit(
    x: Matrix,
    y: Targets,
    folds: Int[np.ndarray, " example"],
    penalties: Sequence[float] = PENALTIES,
    keep: int | None = None,
    power: float = 1.0,
    *,
    device: torch.device | str | None = None,
) -> LogisticFits:
    """Fit each fold with each penalty, and return the penalty with the lowest out-of-fold loss, on the CPU.

    Args:
        x: The features. They may be standardized in place.
        y: The targets, in [0, 1].
        folds: Each example's fold index.
        penalties: The candidates, in units of features per example.
        keep: Each fit recursively eliminates its weakest features until this many remain.
        power: Features are divided by std ** power. Below 1, low-variance features are penalized more.
        device: Where to compute. The default is the device of `x`.
    """
    x = x.to(device)
    y, fold_indices = y.to(x.device), torch.as_tensor(folds, device=x.device)
    mean, scale = _standardize_in_place(x, power)
    fit_count = int(folds.max()) + 2
    is_training = (fold_indices != torch.arange(fit_count, device=x.device)[:, None]).float()
    sample_weights = is_training / is_training.sum(1, keepdim=True)
    feature_count, feature_mask = x.shape[1], None
    if keep is not None:
        feature_count = min(keep, feature_count)
        feature_mask = _eliminate_features(x, y, sample_weights, keep).repeat(len(penalties), 1)
    scaled_penalties = x.new_tensor(penalties) * feature_count / len(x)
    sample_weights = sample_weights.repeat(len(penalties), 1)
    problem_penalties = scaled_penalties.repeat_interleave(fit_count)
    weight, bias = solve_logistic(x, y, sample_weights, problem_penalties, feature_mask)
    logits = rearrange(x @ weight.T + bias, "example (penalty fit) -> example penalty fit", fit=fit_count)
    held_out = logits[torch.arange(len(x), device=x.device), :, fold_indices].T
    best = int(_compute_recalibrated_loss(held_out, y).argmin())
    best_fits = slice(best * fit_count, (best + 1) * fit_count)
    weight = weight[best_fits] / scale
    bias = bias[best_fits] - weight @ mean
    return LogisticFits(weight.cpu(), bias.cpu(), float(scaled_penalties[best]), held_out[best].cpu())


def _compute_gram_matrix(x: Matrix) -> Float[Tensor, "example example"]:
    """On the CPU, NumPy's symmetric product does half the work of torch's."""
    return torch.from_numpy(x.numpy() @ x.numpy().T) if x.is_cpu else x @ x.T


def _search_line(
    logits: PerExample,
    logit_direction: PerExample,
    y: Targets,
    sample_weights: PerExample,
    penalty_slope: PerProblem,
    penalty_curvature: PerProblem,
) -> PerProblem:
    """Newton's method for the step size. Logits are linear in it, so the features are not read."""
    step_size = torch.zeros_like(penalty_slope)
    max_update = 4 / logit_direction.abs().amax(1, keepdim=True).clamp(min=1e-12)
    for _ in range(3):
        p = (logits + step_size * logit_direction).sigmoid()
        loss_slope = _dot(sample_weights * (p - y), logit_direction)
        slope = loss_slope + penalty_slope + step_size * penalty_curvature
        curvature = _dot(sample_weights * p * (1 - p), logit_direction**2) + penalty_curvature
        step_size = step_size - (slope / curvature.clamp(min=1e-30)).clamp(-max_update, max_update)
    return step_size


def _standardize_in_place(x: Matrix, power: float) -> tuple[PerFeature, PerFeature]:
    """Return the mean that was subtracted and the divisor, which is infinite for a constant feature."""
    mean = x.mean(0)
    std = x.sub_(mean).norm(dim=0) / len(x) ** 0.5
    # The variance of a nearly constant feature is mostly rounding error, which must not be amplified.
    is_variable = std > 1e-6 * mean.abs() + 1e-12
    std = std.hypot(_MIN_RELATIVE_STD * mean)
    residual_rms = (std ** (2 - 2 * power)).mean().sqrt()
    scale = torch.where(is_variable, std**power * residual_rms, torch.inf)
    x.div_(scale)
    return mean, scale


def _eliminate_features(x: Matrix, y: Targets, sample_weights: PerExample, keep: int) -> Weights:
    """A mask of the `keep` features that survive recursive elimination in each problem."""
    mask, feature_count = x.new_ones(len(sample_weights), x.shape[1]), x.shape[1]
    while feature_count > keep:
        penalties = x.new_full((len(mask),), _ELIMINATION_PENALTY * feature_count / len(x))
        weight, _ = solve_logistic(x, y, sample_weights, penalties, mask)
        feature_count = max(keep, int(_ELIMINATION_SURVIVAL * feature_count))
        importance = weight.abs() * x.norm(dim=0) + mask  # the mask ranks eliminated features last
        mask = torch.zeros_like(mask).scatter_(1, importance.topk(feature_count).indices, 1)
    return mask


def _compute_recalibrated_loss(logits: PerExample, y: Targets) -> Float[Tensor, " problem"]:
    """The log loss at the best temperature and shift, since the risk calibration also undoes shrinkage."""
    centered = logits - logits.mean(1, keepdim=True)
    prior, targets = torch.logit(y.mean(), eps=1e-4), y.expand_as(logits)
    losses = [
        binary_cross_entropy_with_logits(prior + scale * centered + shift, targets, reduction="none").mean(1)
        for scale in np.geomspace(0.25, 8, 16)
        for shift in prior * y.new_tensor([0, 0.2, 0.4])
    ]
    return torch.stack(losses).amin(0)


def _dot(a: Float[Tensor, "problem n"], b: Float[Tensor, "*#problem n"]) -> PerProblem:
    return (a * b).sum(1, keepdim=True)
