"""The risk of a prompt: the probability that the model will answer it incorrectly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from halluscope.detector.calibration import Calibration, compute_flag_threshold, describe_sample_shortfall
from halluscope.errors import InputError
from halluscope.model import Feature, HookedModel, Last, Signal, Tokens
from halluscope.probes.base import TrainingSet, find_generated_rows
from halluscope.probes.solver import cross_fit

_PENALTIES = (0.25, 1.25, 6.0)
_MIN_FOLDS_PER_CLASS = 3


@dataclass(frozen=True)
class PromptScorer:
    """A logistic regression on the prompt's last residuals, calibrated with the next token's entropy."""

    layers: list[int]
    weight: Float[Tensor, " unit"]
    bias: float
    calibration: Calibration

    @classmethod
    def fit(cls, data: TrainingSet) -> Self | None:
        """Fit on the model's own answers. Return None if too few folds have each class of those."""
        data = data.take(np.flatnonzero(find_generated_rows(data.examples)))
        labels, layers = data.examples.labels, select_prompt_layers(data.model)
        if any(len(set(data.folds[labels == label])) < _MIN_FOLDS_PER_CLASS for label in (0, 1)):
            return None
        residuals, likelihood = (data[feature].flatten(1) for feature in create_prompt_features(layers))
        fits = cross_fit(residuals, data.labels, data.folds, _PENALTIES, device=data.model.device)
        calibration = Calibration.fit(_stack_scores(fits.held_out, likelihood), labels)
        return cls(layers, fits.weight[-1].clone(), float(fits.bias[-1]), calibration)

    def compute_risk(self, model: HookedModel, texts: Sequence[Tokens]) -> Float[np.ndarray, " prompt"]:
        """Any answers in `texts` are ignored."""
        features = create_prompt_features(self.layers)
        extracted = model.read(texts, features)
        residuals, likelihood = (extracted[feature].flatten(1) for feature in features)
        scores = _stack_scores(residuals @ self.weight + self.bias, likelihood)
        return self.calibration.compute_risk(self.calibration.compute_raw_logit(scores))

    def compute_threshold(self, false_alarm_rate: float) -> float:
        """The risk that at most `false_alarm_rate` of correctly answered prompts exceed."""
        sample = self.calibration.truthful_logits
        if shortfall := describe_sample_shortfall(len(sample), false_alarm_rate):
            raise InputError(
                f"on_risk='abstain' with {shortfall} Fit on more generated answers, or increase the rate."
            )
        return float(self.calibration.compute_risk(compute_flag_threshold(sample, false_alarm_rate)))

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"calibration": vars(self.calibration)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls(state["layers"], state["weight"], state["bias"], Calibration(**state["calibration"]))


def select_prompt_layers(model: HookedModel) -> list[int]:
    """The layers at 70 and 80% of the depth."""
    return sorted({model.n_layers * tenths // 10 for tenths in (7, 8)})


def create_prompt_features(layers: Sequence[int]) -> list[Feature]:
    signals = Signal("resid_post", layers, position="prompt_end"), Signal("likelihood", position="prompt_end")
    return [Feature(signal, Last()) for signal in signals]


def _stack_scores(
    logits: Float[Tensor, " prompt"], likelihood: Float[Tensor, "prompt 2"]
) -> Float[np.ndarray, "prompt 2"]:
    return torch.column_stack([logits, likelihood[:, 1]]).double().numpy()
