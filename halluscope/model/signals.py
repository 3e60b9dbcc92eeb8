"""What a probe can read from the model."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from jaxtyping import Float
from torch import Tensor

from halluscope.errors import InputError
from halluscope.model.architecture import Architecture, resolve_layers
from halluscope.model.hooks import ATTENTION_KINDS, FINAL_HOOK, HOOK_NAMES
from halluscope.model.interventions import Intervention
from halluscope.model.reducers import PerToken, Reducer

Position = Literal["answer", "prompt_end"]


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
        layers = (
            list(available) if self.layers is None else resolve_layers(self.layers, architecture.n_layers)
        )
        if not layers or not set(layers) <= set(available):
            raise InputError(
                f"This model has {self.kind!r} in layers {list(available)} only, got layers={layers}."
            )
        return layers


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
