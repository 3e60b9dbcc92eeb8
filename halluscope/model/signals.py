"""What a probe can read from the model: signals, and reducers that summarize them incrementally."""

import copy
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from halluscope.errors import InputError
from halluscope.model.architecture import Architecture, resolve_layers
from halluscope.model.hooks import ATTENTION_KINDS, FINAL_HOOK, HOOK_NAMES, Intervention

PerToken = Float[Tensor, "token *shape"]
Reduced = Float[Tensor, "*shape"]
WindowState = tuple[PerToken, Reduced | None]  # the latest tokens, and the highest mean so far
Position = Literal["answer", "prompt_end"]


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

    def update(self, state: WindowState | None, values: PerToken) -> WindowState:
        recent, best = (values, None) if state is None else (torch.cat([state[0], values]), state[1])
        if len(recent) >= self.size:
            means = recent.unfold(0, self.size, 1).mean(-1)
            means = means if best is None else torch.cat([best[None], means])
            best = means[means.reshape(len(means), -1).sum(1).argmax()]
        return recent[-self.size :], best

    def value(self, state: WindowState) -> Reduced:
        return state[0].mean(0) if state[1] is None else state[1]


@dataclass(frozen=True)
class Signal:
    """A quantity that each answer token has, shaped `token layer unit`.

    Args:
        kind: What is read, such as "resid_post".
        layers: Where it is read. None means every layer that has this kind.
        intervention: Hooks under which it is read, in a forward pass of its own.
        position: "answer" reads each answer token. "prompt_end" reads the prompt's last token, and gives
            every answer token that value.
    """

    kind: str
    layers: Sequence[int] | None = None
    intervention: Intervention | None = None
    position: Position = "answer"

    def __post_init__(self) -> None:
        if self.kind not in HOOK_NAMES:
            raise InputError(f"Unknown signal {self.kind!r}. Choose from {', '.join(HOOK_NAMES)}.")
        if self.position not in get_args(Position):
            raise InputError(f"position must be 'answer' or 'prompt_end', got {self.position!r}.")
        if not isinstance(self.intervention, Intervention | None):
            raise InputError(f"intervention must be an Intervention or None, got {self.intervention!r}.")
        if self.layers is not None:
            object.__setattr__(self, "layers", tuple(map(int, np.atleast_1d(self.layers))))
            if HOOK_NAMES[self.kind] == FINAL_HOOK and len(self.layers) != 1:
                raise InputError(f"{self.kind!r} exists at the last layer only, got layers={self.layers}.")

    def get_layers(self, architecture: Architecture) -> list[int]:
        """Return the non-negative layer indices, and raise if the model lacks this kind in any."""
        available: Sequence[int] = range(architecture.n_layers)
        if HOOK_NAMES[self.kind] == FINAL_HOOK:
            available = available[-1:]
        elif self.kind in ATTENTION_KINDS:
            available = architecture.attention_layers
        layer_count = architecture.n_layers
        layers = list(available) if self.layers is None else resolve_layers(self.layers, layer_count)
        if not layers or not set(layers) <= set(available):
            raise InputError(f"This model has {self.kind!r} in layers {list(available)} only, got {layers=}.")
        return layers


def group_by_intervention(signals: Sequence[Signal]) -> dict[Intervention | None, list[Signal]]:
    """Return the signals that each forward pass can read together."""
    groups = defaultdict(list)
    for signal in signals:
        groups[signal.intervention].append(signal)
    return groups


@dataclass(frozen=True)
class Feature:
    """Per-token values, and how they are reduced to one value for the answer.

    Args:
        signal: One signal, or several for `transform` to combine.
        reducer: With None, the tokens of all answers are returned concatenated.
        transform: Maps the signals, in float32, to other per-token values. It must treat tokens
            independently.
        labels: What each column of the transform's output is, for attribution: a dict with any of `layer`,
            `head`, `dictionary` and `latent`.
    """

    signal: Signal | tuple[Signal, ...]
    reducer: Reducer | None
    transform: Callable[..., PerToken] | None = None
    labels: Sequence[dict] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.reducer, Reducer | None):
            raise InputError(f"reducer must be an instance, such as Mean(), or None, got {self.reducer!r}.")
        if len(self.signals) > 1 and self.transform is None:
            raise InputError("A feature of several signals needs a `transform` that combines them.")

    @property
    def signals(self) -> tuple[Signal, ...]:
        return self.signal if isinstance(self.signal, tuple) else (self.signal,)

    def compute_token_values(self, values: Sequence[Float[Tensor, "token layer unit"]]) -> PerToken:
        floats = [value.float() for value in values]
        return self.transform(*floats) if self.transform else floats[0]

    def without_reducer(self) -> Feature:
        return copy.replace(self, reducer=None)
