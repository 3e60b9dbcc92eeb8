"""Evaluates a set of probes together. Scoring, monitoring and attribution all use it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from halluscope.detector.ood import create_ood_feature
from halluscope.errors import InputError
from halluscope.model import Feature, Features, HookedModel, Reducer, Signal, Tokens, plan_batches
from halluscope.probes import Probe

type FeatureKey = tuple[str, str]  # (probe name, feature name)
type PerToken = dict[FeatureKey, Float[Tensor, "token *shape"]]
type Reduced = dict[FeatureKey, Float[Tensor, "example *shape"]]
type ReducerStates = dict[FeatureKey, Any]  # Empty before an answer's first token.

OOD_KEY: FeatureKey = ("familiar", "heads")  # A reserved column name, so no probe has it.
_BATCH_TOKENS = 1024


class ProbeEnsemble:
    """The features and reducers of `probes`, and of the OOD detector at `ood_layer`."""

    def __init__(self, model: HookedModel, probes: Mapping[str, Probe], ood_layer: int) -> None:
        self.model, self.probes = model, probes
        self.features: dict[FeatureKey, Feature] = {OOD_KEY: create_ood_feature(ood_layer)}
        for name, probe in probes.items():
            self.features |= {(name, key): feature for key, feature in probe.features(model).items()}
        self.reducers: dict[FeatureKey, Reducer] = {}
        for key, feature in self.features.items():
            if feature.reducer is None:
                raise InputError(f"The feature {key[1]!r} of the probe {key[0]!r} needs a reducer.")
            self.reducers[key] = feature.reducer
        self.signals = list(dict.fromkeys(*feature.signals for feature in self.features.values()))

    def compute_token_values(
        self, activations: Mapping[Signal, Float[Tensor, "token layer unit"]]
    ) -> PerToken:
        return {
            key: feature.compute_token_values([activations[signal] for signal in feature.signals])
            for key, feature in self.features.items()
        }

    def extract_token_values(
        self, texts: Sequence[Tokens], extra: Mapping[FeatureKey, Feature] = frozendict()
    ) -> Iterator[PerToken]:
        """Yield each text's per-token values, and the unreduced features `extra`, bypassing the cache."""
        unreduced = {signal: Feature(signal, None) for signal in self.signals}
        for rows in plan_batches(np.array([text.answer_length for text in texts]), _BATCH_TOKENS):
            features = [*unreduced.values(), *extra.values()]
            batch = self.model.read([texts[i] for i in rows], features, keep=False)
            values = self.compute_token_values({signal: batch[f] for signal, f in unreduced.items()})
            values |= {key: batch[feature] for key, feature in extra.items()}
            by_answer = [value.split(batch.lengths.tolist()) for value in values.values()]
            yield from (dict(zip(values, answer, strict=True)) for answer in zip(*by_answer, strict=True))

    def update_states(self, states: ReducerStates, values: PerToken) -> ReducerStates:
        return {key: reducer.update(states.get(key), values[key]) for key, reducer in self.reducers.items()}

    def reduce_states(self, answers: Sequence[ReducerStates]) -> Reduced:
        return {
            key: torch.stack([reducer.value(states[key]) for states in answers])
            for key, reducer in self.reducers.items()
        }

    def reduce_answer(self, values: PerToken) -> Reduced:
        """Reduce all tokens of one answer to a batch of size 1."""
        return self.reduce_states([self.update_states({}, values)])

    def reduce_prefixes(self, values: PerToken, min_length: int) -> Reduced:
        """Reduce each prefix of one answer that has at least `min_length` tokens, or else all of it."""
        tokens = [select_token(values, index) for index in range(len(values[OOD_KEY]))]
        empty: ReducerStates = {}
        prefixes = list(accumulate(tokens, self.update_states, initial=empty))
        return self.reduce_states(prefixes[min(min_length, len(tokens)) :])

    def select_features(self, features: Features) -> Reduced:
        return {key: features[feature] for key, feature in self.features.items()}

    def compute_scores(self, values: Reduced) -> Float[Tensor, "example probe"]:
        columns = []
        for name, probe in self.probes.items():
            column = probe.score(select_probe_values(values, name))
            if not isinstance(column, Tensor) or column.shape != (len(values[OOD_KEY]),):
                raise InputError(f"The probe {name!r} must return a tensor with one score per example.")
            if not column.isfinite().all():
                raise InputError(f"The probe {name!r} gave a score that is not finite. Try dtype='float32'.")
            columns.append(column.double())
        return torch.stack(columns, dim=1)


def select_probe_values[T](values: Mapping[FeatureKey, T], probe_name: str) -> dict[str, T]:
    return {feature_name: value for (name, feature_name), value in values.items() if name == probe_name}


def select_token(values: PerToken, index: int) -> PerToken:
    return {key: value[index : index + 1] for key, value in values.items()}
