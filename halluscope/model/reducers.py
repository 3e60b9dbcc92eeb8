"""Reducers turn per-token values into one value for the answer, incrementally."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from halluscope.errors import InputError

PerToken = Float[Tensor, "token *shape"]
Reduced = Float[Tensor, "*shape"]


class Reducer(ABC):
    """The base class of reducers. `update` returns a new state of bounded size, and mutates none."""

    @abstractmethod
    def update(self, state: Any, values: PerToken) -> Any:
        """Return the state after more tokens. The initial state is None."""

    def value(self, state: Any) -> Reduced:
        return state

    def __call__(self, values: PerToken) -> Reduced:
        return self.value(self.update(None, values))


@dataclass(frozen=True)
class Mean(Reducer):
    """The mean over the tokens."""

    def update(self, state: tuple[Reduced, int] | None, values: PerToken) -> tuple[Reduced, int]:
        total = values.sum(0, dtype=torch.float32)
        return (total, len(values)) if state is None else (state[0] + total, state[1] + len(values))

    def value(self, state: tuple[Reduced, int]) -> Reduced:
        return state[0] / state[1]


@dataclass(frozen=True)
class Max(Reducer):
    """The maximum of each unit over the tokens."""

    def update(self, state: Reduced | None, values: PerToken) -> Reduced:
        peak = values.max(0).values
        return peak if state is None else torch.maximum(state, peak)


@dataclass(frozen=True)
class Last(Reducer):
    """The last token's values."""

    def update(self, state: Reduced | None, values: PerToken) -> Reduced:
        return values[-1].clone()


@dataclass(frozen=True)
class Window(Reducer):
    """The mean over the `size` consecutive tokens whose values sum highest; over all, if there are fewer."""

    size: int = 8

    def __post_init__(self) -> None:
        if self.size < 1:
            raise InputError(f"Window size must be at least 1, got {self.size}.")

    def update(
        self, state: tuple[PerToken, Reduced | None] | None, values: PerToken
    ) -> tuple[PerToken, Reduced | None]:
        recent, best = (values, None) if state is None else (torch.cat([state[0], values]), state[1])
        if len(recent) >= self.size:
            means = recent.unfold(0, self.size, 1).mean(-1)
            means = means if best is None else torch.cat([best[None], means])
            best = means[means.reshape(len(means), -1).sum(1).argmax()]
        return recent[-self.size :], best

    def value(self, state: tuple[PerToken, Reduced | None]) -> Reduced:
        return state[0].mean(0) if state[1] is None else state[1]
