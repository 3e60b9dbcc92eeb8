"""The base class of probes that are an L2-regularized logistic regression on their features."""

import copy
from typing import ClassVar, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from halluscope.probes.base import OutOfFoldResult, Probe, Scores, TrainingSet, Values
from halluscope.probes.solver import LogisticFits, cross_fit


class LogisticProbe(Probe):
    """A logistic regression with a cross-validated penalty. A subclass defines `name` and `features`.

    `weight[name]` has the shape of that feature, and applies to its unstandardized values.
    """

    state_keys: ClassVar[tuple[str, ...]] = ("weight", "bias", "penalty")
    weight: dict[str, Float[Tensor, "*shape"]]
    bias: float
    penalty: float

    def fit(self, data: TrainingSet) -> None:
        self.cross_fit(data)

    def cross_fit(self, data: TrainingSet) -> OutOfFoldResult:
        features = self.features(data.model)
        shapes = {name: value.shape[1:] for name, value in data.take(np.arange(1)).values(self).items()}
        x = torch.empty(len(data.folds), sum(shape.numel() for shape in shapes.values()))
        for part, feature in zip(_split_features(x, shapes), features.values(), strict=True):
            part.copy_(data[feature].reshape(len(x), -1))
        fits = cross_fit(x, data.labels, data.folds, device=data.model.device)
        return OutOfFoldResult(self.set_fold_weights(fits, shapes), fits.held_out)

    def score(self, values: Values) -> Scores:
        terms = [
            values[name].reshape(-1, w.numel()).double() @ w.flatten().double()
            for name, w in self.weight.items()
        ]
        return torch.stack(terms).sum(0) + self.bias

    def set_fold_weights(self, fits: LogisticFits, shapes: dict[str, torch.Size]) -> dict[int, Probe]:
        """Set this probe's weights from the fit on all data, and return a copy for each fold's weights."""
        probes = [*(copy.copy(self) for _ in fits.bias[1:]), self]
        for probe, weight, bias in zip(probes, fits.weight, fits.bias.tolist(), strict=True):
            parts = zip(shapes.items(), _split_features(weight, shapes), strict=True)
            probe.weight = {name: part.reshape(shape).clone() for (name, shape), part in parts}
            probe.bias, probe.penalty = bias, fits.penalty
        return dict(enumerate(probes[:-1]))

    def copy(self) -> Self:
        return copy.copy(self)  # Fitting rebinds attributes, and mutates none in place.


def _split_features(
    x: Float[Tensor, "*row feature"], shapes: dict[str, torch.Size]
) -> tuple[Float[Tensor, "*row unit"], ...]:
    return x.split([shape.numel() for shape in shapes.values()], dim=-1)
