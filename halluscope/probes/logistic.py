"""The base class of probes that are an L2-regularized logistic regression, and the simplest such probe."""

import copy
from typing import ClassVar, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from halluscope.model import Feature, HookedModel, Max, Mean, Signal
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
        sizes = [shape.numel() for shape in shapes.values()]
        x = torch.empty(len(data.folds), sum(sizes))
        for part, feature in zip(x.split(sizes, dim=1), features.values(), strict=True):
            part.copy_(data[feature].reshape(len(x), -1))
        fits = cross_fit(x, data.labels, data.folds, device=data.model.device)
        return OutOfFoldResult(self.set_fold_weights(fits, shapes), fits.held_out)

    def score(self, values: Values) -> Scores:
        weights = {name: weight.flatten().double() for name, weight in self.weight.items()}
        terms = [values[name].reshape(-1, len(weight)).double() @ weight for name, weight in weights.items()]
        return torch.stack(terms).sum(0) + self.bias

    def set_fold_weights(self, fits: LogisticFits, shapes: dict[str, torch.Size]) -> dict[int, Probe]:
        """Set this probe's weights from the fit on all data, and return a copy for each fold's weights."""
        sizes = [shape.numel() for shape in shapes.values()]
        probes = [*(copy.copy(self) for _ in fits.bias[1:]), self]
        for probe, weight, bias in zip(probes, fits.weight, fits.bias.tolist(), strict=True):
            parts = zip(shapes.items(), weight.split(sizes), strict=True)
            probe.weight = {name: part.reshape(shape).clone() for (name, shape), part in parts}
            probe.bias, probe.penalty = bias, fits.penalty
        return dict(enumerate(probes[:-1]))

    def copy(self) -> Self:
        return copy.copy(self)  # Fitting rebinds attributes, and mutates none in place.


class LikelihoodProbe(LogisticProbe):
    """The mean and the maximum of each token's surprisal and of its predictive distribution's entropy."""

    name = "likelihood"

    def features(self, model: HookedModel) -> dict[str, Feature]:
        return {"mean": Feature(Signal("likelihood"), Mean()), "peak": Feature(Signal("likelihood"), Max())}
