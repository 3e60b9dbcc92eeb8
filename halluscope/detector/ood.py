"""Out-of-distribution detection: the distance of an input from the training data."""

import copy
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from halluscope.data import Example
from halluscope.detector.calibration import compute_fpr_threshold
from halluscope.model import Feature, HookedModel, Last, Signal

OOD_RATE = 0.02  # The fraction of in-distribution answers that may exceed the threshold.
_MAX_COMPONENTS, _POWER_ITERATIONS = 64, 4
_MIN_SCRIPT_FREQUENCY = 0.01  # The fraction of training examples in which a known script occurs.
_MAX_UNKNOWN_LETTERS = 0.5  # The fraction of a text's letters that may be in other scripts.
type Points = Float[Tensor, "example unit"]


@dataclass(frozen=True)
class OODDetector:
    """A Mahalanobis distance under probabilistic PCA, on one layer's head outputs at the last token.

    A mean over tokens is unsuitable, because that of any long answer is close to the training mean.
    """

    layer: int
    mean: Float[Tensor, " unit"]
    std: Float[Tensor, " unit"]
    components: Float[Tensor, "unit component"]
    variances: Float[Tensor, " component"]
    noise_variance: float
    threshold: float = 1.0

    @classmethod
    def fit(cls, x: Points, folds: Int[np.ndarray, " example"], layer: int) -> OODDetector:
        """Fit on `x`, the values of `create_ood_feature(layer)`, with an out-of-fold threshold."""
        distances = [
            cls._fit_gaussian(x[folds != fold], layer).compute_novelty(x[folds == fold])
            for fold in np.unique(folds)
        ]
        # With too few examples for OOD_RATE, an infinite threshold would accept every input.
        rate = max(OOD_RATE, 1 / (len(x) + 1))
        threshold = compute_fpr_threshold(np.concatenate(distances), rate)
        return copy.replace(cls._fit_gaussian(x, layer), threshold=max(threshold, 1e-12))

    def compute_novelty(self, x: Points) -> Float[np.ndarray, " example"]:
        """The distance divided by `threshold`: above 1 is out of distribution."""
        z = (x - self.mean) / self.std
        projection = z @ self.components
        residual = z - projection @ self.components.T
        squared = (projection**2 / self.variances).sum(1) + residual.square().sum(1) / self.noise_variance
        return squared.sqrt().double().numpy() / self.threshold

    @classmethod
    def _fit_gaussian(cls, x: Points, layer: int) -> Self:
        mean, std = x.mean(0), x.std(0).clamp(min=1e-6)
        z = (x - mean) / std
        rank = max(1, min(_MAX_COMPONENTS, min(z.shape) // 4))
        singular_values, components = _compute_randomized_svd(z, rank)
        noise_variance = max(float((z - z @ components @ components.T).square().mean()), 1e-6)
        variances = (singular_values**2 / len(x)).clamp(min=noise_variance)
        return cls(layer, mean, std, components, variances, noise_variance)


def find_scripts(examples: Sequence[Example]) -> list[str]:
    """The writing systems, such as "LATIN", of the questions and answers."""
    counts = Counter(*set(_count_letter_scripts(e.question + e.answer)) for e in examples)
    return sorted(name for name, count in counts.items() if count >= _MIN_SCRIPT_FREQUENCY * len(examples))


def compute_script_novelty(text: str, scripts: Sequence[str] | None) -> float:
    """Above 1 if most letters of `text` are not in `scripts`. None accepts all.

    The activations do not show this reliably: the last token of a foreign sentence is still a period.
    """
    if scripts is None:
        return 0.0
    counts = _count_letter_scripts(text)
    unknown_count = sum(count for script, count in counts.items() if script not in scripts)
    return unknown_count / max(1, counts.total()) / _MAX_UNKNOWN_LETTERS


@lru_cache(maxsize=16)  # Every prefix in a stop calibration has the same text.
def _count_letter_scripts(text: str) -> Counter[str]:
    return Counter(unicodedata.name(letter, "").partition(" ")[0] for letter in text if letter.isalpha())


def select_ood_layer(model: HookedModel) -> int:
    return model.architecture.find_attention_layers([model.n_layers // 2])[0]


def create_ood_feature(layer: int) -> Feature:
    return Feature(Signal("z", [layer]), Last())


def _compute_randomized_svd(
    x: Points, rank: int
) -> tuple[Float[Tensor, " component"], Float[Tensor, "unit component"]]:
    """The algorithm of `torch.svd_lowrank`, which accepts no generator and would advance the global one."""
    is_wide = x.shape[0] < x.shape[1]
    tall = x.T if is_wide else x
    sketch = torch.randn(tall.shape[1], rank, dtype=x.dtype, generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(tall @ sketch).Q
    for _ in range(_POWER_ITERATIONS):
        basis = torch.linalg.qr(tall @ torch.linalg.qr(tall.T @ basis).Q).Q
    left, singular_values, right = torch.linalg.svd(basis.T @ tall, full_matrices=False)
    return singular_values, basis @ left if is_wide else right.T
