"""The base class of probes, and their training input."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from halluscope.data import Examples
from halluscope.data.dataset import find_marked_rows
from halluscope.model import Feature, Features, HookedModel

Values = dict[str, Float[Tensor, "example *shape"]]  # A probe's features, reduced over each answer.
Scores = Float[Tensor, " example"]


@dataclass(frozen=True)
class TrainingSet:
    """Labelled examples and the folds that all probes share. `data[feature]` has a row for each example."""

    model: HookedModel
    examples: Examples
    features: Features
    folds: Int[np.ndarray, " example"]
    seed: int = 0
    unlabelled: Examples = field(default_factory=Examples)

    @property
    def labels(self) -> Float[Tensor, " example"]:
        """1 for hallucinated, 0 for truthful."""
        return torch.from_numpy(self.examples.labels).float()

    def __getitem__(self, feature: Feature) -> Float[Tensor, "example *shape"]:
        return self.features[feature]

    def values(self, probe: Probe) -> Values:
        """The input of `probe.score` for all examples."""
        return {name: self[feature] for name, feature in probe.features(self.model).items()}

    def take(self, rows: Int[np.ndarray, " row"]) -> Self:
        return replace(
            self, examples=self.examples[rows], features=self.features.take(rows), folds=self.folds[rows]
        )


@dataclass(frozen=True)
class OutOfFoldResult:
    """For each held-out fold, the probe that was fitted without it, and that probe's scores on it."""

    probes: dict[int, Probe]
    scores: Scores  # NaN in folds that were never held out.


class Probe(ABC):
    """The base class of probes. A subclass defines `name`, `features`, `fit` and `score`.

    A custom probe's public attributes are saved with the detector. They may be tensors, arrays,
    DataFrames, JSON values, or lists and dicts of these.

    Attributes:
        name: The probe's column in score tables.
        is_transferable: Whether it still ranks answers of another task. Out of distribution, only such
            probes count for an answer with a passage.
        config_keys: The attributes that a checkpoint stores as settings, including all resolved layers.
        state_keys: The attributes that a checkpoint stores as learned state.
    """

    name: str
    is_transferable: ClassVar[bool] = False
    config_keys: ClassVar[tuple[str, ...]] = ()
    state_keys: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def features(self, model: HookedModel) -> dict[str, Feature]:
        """The inputs of `score`, by name."""

    @abstractmethod
    def fit(self, data: TrainingSet) -> None:
        """Learn the probe's state from `data`."""

    @abstractmethod
    def score(self, values: Values) -> Scores:
        """Higher means more likely hallucinated. Must be differentiable in torch, for attribution."""

    def get_training_features(self, model: HookedModel) -> Sequence[Feature]:
        """The inputs of `fit`. Override it if they differ from `features`, or if those depend on the fit."""
        return list(self.features(model).values())

    def get_config(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.config_keys}

    def state_dict(self) -> dict[str, Any]:
        """The attributes in `state_keys` that the fit has set."""
        return {key: vars(self)[key] for key in self.state_keys if key in vars(self)}

    @classmethod
    def from_state_dict(cls, config: Mapping[str, Any], state: Mapping[str, Any]) -> Self:
        """Restore a fitted probe. `__init__` is not called, so no current default affects the result."""
        probe = cls.__new__(cls)
        vars(probe).update(config, **state)
        return probe

    def cross_fit(self, data: TrainingSet) -> OutOfFoldResult:
        """Fit on all of `data`, and without each fold, which gives unbiased scores for the calibration."""
        probes, scores = {}, torch.empty(len(data.folds))
        for fold in np.unique(data.folds).tolist():
            is_held_out = data.folds == fold
            probe = probes[fold] = self.copy()
            probe.fit(data.take(np.flatnonzero(~is_held_out)))
            held_out = data.take(np.flatnonzero(is_held_out))
            scores[is_held_out] = probe.score(held_out.values(probe)).detach().float()
        self.fit(data)
        return OutOfFoldResult(dict(probes), scores)

    def copy(self) -> Self:
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(name for name in vars(self) if name[0] != '_')})"


def find_generated_rows(examples: Examples) -> Bool[np.ndarray, " example"]:
    """Whether each answer is the model's own, by the `generated` column that `label_generations` adds."""
    return find_marked_rows(examples, "generated")


def get_middle_layers(model: HookedModel) -> list[int]:
    """The layers at 50, 60 and 70% of the depth, where the classes are most separable."""
    return sorted({model.n_layers * tenths // 10 for tenths in (5, 6, 7)})
