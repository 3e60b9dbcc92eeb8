"""A two-class von Mises-Fisher classifier, and Sinkhorn pseudo-labels."""

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

type States = Float[Tensor, "example d_model"]
type Centroids = Float[Tensor, "2 d_model"]  # unit vectors: truthful, then hallucinated
type PerClass = Float[Tensor, "example 2"]


def compute_log_posterior(states: States, centroids: Centroids, kappa: float) -> PerClass:
    return (kappa * normalize(states, dim=-1) @ centroids.T).log_softmax(-1)


def compute_cross_entropy(log_probs: PerClass, targets: PerClass) -> Float[Tensor, " example"]:
    return -(targets * log_probs).sum(-1)


def compute_centroids(states: States, targets: PerClass) -> Centroids:
    """The normalized class means. An absent class gets the zero vector."""
    return normalize(targets.T @ normalize(states, dim=-1), dim=-1)


def update_centroids_ema(centroids: Centroids, states: States, targets: PerClass, decay: float) -> Centroids:
    """One step of the exponential moving average. An absent class keeps its centroid."""
    class_weights = targets.sum(0)[:, None]
    means = targets.T @ normalize(states, dim=-1) / class_weights.clamp(min=1e-12)
    averaged = decay * centroids + (1 - decay) * means
    return normalize(torch.where(class_weights > 0, averaged, centroids), dim=-1)


def solve_sinkhorn(log_probs: PerClass, class_priors: Float[Tensor, " 2"], epsilon: float) -> PerClass:
    """Q = diag(a) P^(1/ε) diag(b), with rows that sum to one and column means equal to `class_priors`.

    With two classes only the ratio of b's entries is free. Bisection on its logarithm finds the fixed point
    exactly, whereas Sinkhorn's iteration converges slowly.
    """
    log_odds = (log_probs[:, 1] - log_probs[:, 0]).double() / epsilon
    low, high = -log_odds.max() - 40, -log_odds.min() + 40
    for _ in range(100):
        shift = (low + high) / 2
        low, high = (shift, high) if (log_odds + shift).sigmoid().mean() < class_priors[1] else (low, shift)
    return torch.stack([-log_odds - shift, log_odds + shift], dim=1).sigmoid().float()


def select_confident(
    log_probs: PerClass, targets: PerClass, class_priors: Float[Tensor, " 2"], count: int
) -> Int[Tensor, " selected"]:
    """The indices of the `count` examples with the lowest cross-entropy, stratified by `class_priors`."""
    order = compute_cross_entropy(log_probs, targets).argsort(stable=True)
    classes = targets[order].argmax(1)
    counts = [round(count * float(prior)) for prior in class_priors]
    return torch.cat([order[classes == label][: counts[label]] for label in (0, 1)])
