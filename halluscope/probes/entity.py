"""A probe that locates the entity which an answer asserts, and reads the model's state there."""

import copy
import re
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from halluscope.data import Examples
from halluscope.errors import InputError
from halluscope.model import Feature, HookedModel, Max, Signal
from halluscope.probes import base
from halluscope.probes.base import OutOfFoldResult, Probe, Scores, TrainingSet, Values
from halluscope.probes.pooling import Sum, WeightedMean
from halluscope.probes.solver import cross_fit, solve_logistic

_MAX_ENTITY_WORDS, _MIN_PAIR_COUNT = 4, 10
_GATE_PENALTY = 0.05
_MIN_GATE = 1e-4  # An answer without an entity is pooled uniformly.
_RESIDUAL_PENALTIES, _STACK_PENALTIES = (1.0, 2.5, 6.0), (0.5,)
_GENERATED_WEIGHT = 3  # The model's own answers are fewer than the written ones, and matter as much.
_LOG_OFFSET = 0.1  # In nats.
_WORD = re.compile(r"\w+(?:[.,:]\d+)*")

type Residuals = Float[Tensor, "token layer d_model"]
type Columns = Float[Tensor, "token column"]
type Statistics = Float[Tensor, "example statistic"]
type Likelihoods = Float[Tensor, "token 1 2"]


class EntityProbe(Probe):
    """Reads the residual stream, the surprisal and the entropy at the tokens of the asserted entity.

    Two token classifiers, the gates, give the probability that a token is in the entity and that it is the
    entity's last. They are trained on minimal pairs: a truthful and a hallucinated answer to one question
    that differ in at most four consecutive words. The score is a logistic regression on a residual logit,
    pooled by the second gate, and on the logarithms of likelihood statistics.

    Attributes:
        layers: The layers of the residual logit. The gates read the first.
    """

    name = "entity"
    is_transferable = True
    config_keys = ("layers",)
    state_keys = ("gate_weight", "gate_bias", "residual_weight", "statistic_means", "stack_weight", "bias")
    layers: list[int]
    gate_weight: Float[Tensor, "2 d_model"]
    gate_bias: Float[Tensor, " 2"]
    residual_weight: Float[Tensor, "layer d_model"]
    statistic_means: Float[Tensor, " statistic"]
    stack_weight: Float[Tensor, " statistic"]
    bias: float

    def get_training_features(self, model: HookedModel) -> Sequence[Feature]:
        residual, likelihood = _create_signals(base.get_middle_layers(model))
        return [Feature(residual, None), Feature(likelihood, None), Feature(likelihood, Max())]

    def features(self, model: HookedModel) -> dict[str, Feature]:
        residual, likelihood = _create_signals(self.layers)
        labels = [{}, *({"layer": layer} for layer in self.layers)]
        return {
            "residual": Feature(residual, WeightedMean(), self._compute_layer_logits, labels),
            "total": Feature((residual, likelihood), Sum(), self._compute_gated_likelihoods),
            "peak": Feature(likelihood, Max()),
        }

    def score(self, values: Values) -> Scores:
        logarithms = _compute_centered_log(_concatenate_statistics(values), self.statistic_means)
        return values["residual"][:, 1:].sum(1) + logarithms @ self.stack_weight + self.bias

    def fit(self, data: TrainingSet) -> None:
        self.cross_fit(data)

    def cross_fit(self, data: TrainingSet) -> OutOfFoldResult:
        self.layers = base.get_middle_layers(data.model)
        self._fit_gates(data)
        features, device = self.features(data.model), data.model.device
        pooled = data[Feature(features["residual"].signal, WeightedMean(), self._prepend_end_gate)][:, 1:]
        statistics = _concatenate_statistics({name: data[features[name]] for name in ("total", "peak")})
        self.statistic_means = statistics.mean(0)

        repeats = np.where(base.find_generated_rows(data.examples), _GENERATED_WEIGHT, 1)
        rows = np.repeat(np.arange(len(repeats)), repeats).tolist()
        labels, folds = data.labels[rows], data.folds[rows]
        residual = cross_fit(pooled[rows], labels, folds, _RESIDUAL_PENALTIES, device=device)
        logarithms = _compute_centered_log(statistics[rows], self.statistic_means)
        stacked = torch.column_stack([residual.held_out, logarithms])
        stack = cross_fit(stacked, labels, folds, _STACK_PENALTIES, device=device)

        probes = [*(copy.copy(self) for _ in stack.bias[1:]), self]
        for fit, probe in enumerate(probes):
            scale, probe.stack_weight = stack.weight[fit, 0], stack.weight[fit, 1:].clone()
            probe.residual_weight = scale * residual.weight[fit].unflatten(0, (len(self.layers), -1))
            probe.bias = float(scale * residual.bias[fit] + stack.bias[fit])
        return OutOfFoldResult(dict(enumerate(probes[:-1])), stack.held_out[repeats.cumsum() - 1])

    def compute_gates(self, residuals: Residuals) -> Float[Tensor, "token 2"]:
        """Each token's probability of being in the entity, and of being its last token."""
        logits = residuals[:, 0] @ self.gate_weight.T.to(residuals) + self.gate_bias.to(residuals)
        return logits.sigmoid() + _MIN_GATE

    def _fit_gates(self, data: TrainingSet) -> None:
        """The targets are positions, which are the same for both classes, so all folds share the gates."""
        spans = find_entity_spans(data.examples)
        if len(spans) < 2 * _MIN_PAIR_COUNT:
            raise InputError(
                f"The entity probe requires {_MIN_PAIR_COUNT} questions with a truthful and a hallucinated "
                f"answer that differ in at most {_MAX_ENTITY_WORDS} consecutive words, got {len(spans) // 2}."
            )
        pairs = data.take(np.array(list(spans)))
        offsets = [text.offsets for text in pairs.features.tokens]
        targets = torch.cat(list(map(_create_gate_targets, offsets, spans.values(), strict=True))).float()
        x = pairs[Feature(Signal("resid_post", self.layers[:1]), None)][:, 0]
        mean, std = x.mean(0), x.std(0).clamp(min=1e-6)
        z = (x - mean) / std
        shares, penalty = x.new_full((1, len(x)), 1 / len(x)), x.new_tensor([_GATE_PENALTY])
        weights, biases = zip(*(solve_logistic(z, y, shares, penalty) for y in targets.T), strict=True)
        self.gate_weight = torch.cat(weights) / std
        self.gate_bias = torch.cat(biases) - self.gate_weight @ mean

    def _prepend_end_gate(self, residuals: Residuals) -> Columns:
        return torch.column_stack([self.compute_gates(residuals)[:, 1], residuals.flatten(1)])

    def _compute_layer_logits(self, residuals: Residuals) -> Columns:
        weight = self.residual_weight.to(residuals)
        logits = einsum(residuals, weight, "token layer d_model, layer d_model -> token layer")
        return torch.column_stack([self.compute_gates(residuals)[:, 1], logits])

    def _compute_gated_likelihoods(self, residuals: Residuals, likelihoods: Likelihoods) -> Columns:
        return self.compute_gates(residuals)[:, :1] * likelihoods[:, 0]


def find_entity_spans(examples: Examples) -> dict[int, tuple[int, int]]:
    """Map the row of each written answer in a minimal pair to the character range in which it differs."""
    rows_by_question: dict[int, dict[bool | None, int]] = {}
    question_ids = examples.question_ids
    for row in np.flatnonzero(~base.find_generated_rows(examples)).tolist():
        rows_by_question.setdefault(question_ids[row], {}).setdefault(examples[row].hallucinated, row)
    spans: dict[int, tuple[int, int]] = {}
    for rows in (rows for rows in rows_by_question.values() if rows.keys() >= {False, True}):
        words = {row: list(_WORD.finditer(examples[row].answer)) for row in (rows[False], rows[True])}
        first, second = ([match[0] for match in matches] for matches in words.values())
        prefix = _count_common_words(first, second)
        suffix = _count_common_words(first[prefix:][::-1], second[prefix:][::-1])
        entities = {row: matches[prefix : len(matches) - suffix] for row, matches in words.items()}
        if all(1 <= len(entity) <= _MAX_ENTITY_WORDS for entity in entities.values()):
            spans |= {row: (entity[0].start(), entity[-1].end()) for row, entity in entities.items()}
    return spans


def _count_common_words(first: Sequence[str], second: Sequence[str]) -> int:
    return len(list(takewhile(bool, map(str.__eq__, first, second, strict=False))))


def _create_gate_targets(offsets: Int[np.ndarray, "token 2"], span: Sequence[int]) -> Bool[Tensor, "token 2"]:
    is_inside = (offsets[:, 1] > span[0]) & (offsets[:, 0] < span[1])
    is_last = is_inside & ~np.r_[is_inside[1:], False]
    return torch.from_numpy(np.c_[is_inside, is_last])


def _create_signals(layers: Sequence[int]) -> tuple[Signal, Signal]:
    return Signal("resid_post", layers), Signal("likelihood")


def _concatenate_statistics(values: Values) -> Statistics:
    return torch.cat([values["total"], values["peak"][:, 0]], dim=1)


def _compute_centered_log(x: Statistics, means: Float[Tensor, " statistic"]) -> Statistics:
    """log(x + offset) − log(mean + offset). Its gradient is the secant's slope, so attribution is exact."""
    change = (x - means) / (means + _LOG_OFFSET)
    return change * torch.where(change.abs() > 1e-6, change.log1p() / change, 1).detach()
