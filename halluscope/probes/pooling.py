"""Reducers for features that a probe has already weighted."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from halluscope.model import Reducer

type Columns = Float[Tensor, " column"]
type Rows = Float[Tensor, "token column"]
type _WeightedMeanState = tuple[Columns, Float[Tensor, ""]]  # The weighted sum, and the total weight.
type _SoftWindowState = tuple[Rows, Columns | None]  # The last tokens, and the value.


@dataclass(frozen=True)
class Sum(Reducer):
    def update(self, state: Columns | None, values: Rows) -> Columns:
        return values.sum(0) if state is None else state + values.sum(0)


@dataclass(frozen=True)
class WeightedMean(Reducer):
    """The mean of each column, weighted by the first. The weights have no gradient, for attribution."""

    def update(self, state: _WeightedMeanState | None, values: Rows) -> _WeightedMeanState:
        weights = values[:, 0].detach()
        total, weight = state or (torch.zeros(()), torch.zeros(()))
        return total + weights @ values, weight + weights.sum()

    def value(self, state: _WeightedMeanState) -> Columns:
        return state[0] / state[1]


@dataclass(frozen=True)
class SoftWindow(Reducer):
    """Columns that sum to T · log Σ exp(m / T), where m is each window's mean of the tokens' sums.

    Each column is its softmax-weighted mean over the windows. The remainder, T × the weights' entropy, is
    divided equally among the columns. An answer of fewer than `size` tokens is one window.
    """

    size: int
    temperature: float

    def update(self, state: _SoftWindowState | None, values: Rows) -> _SoftWindowState:
        recent, pooled = (values, None) if state is None else (torch.cat([state[0], values]), state[1])
        if len(recent) >= self.size:
            means = recent.unfold(0, self.size, 1).mean(-1)
            means = means if pooled is None else torch.cat([pooled[None], means])
            logits = means.detach().sum(1) / self.temperature
            pooled = logits.softmax(0) @ means
            pooled = pooled + (self.temperature * logits.logsumexp(0) - pooled.detach().sum()) / len(pooled)
        return recent[max(0, len(recent) - self.size + 1) :], pooled

    def value(self, state: _SoftWindowState) -> Columns:
        return state[0].mean(0) if state[1] is None else state[1]
