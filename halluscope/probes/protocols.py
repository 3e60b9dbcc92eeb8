"""Optional capabilities of a probe. The detector and the report test for these, never for a class."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from halluscope.data import Examples
from halluscope.errors import InputError
from halluscope.model import HookedModel
from halluscope.model.hooks import Hook
from halluscope.plots import Figure
from halluscope.probes.base import Probe
from halluscope.red_flags import Direction, Ranking

type TokenValues = Mapping[str, Float[Tensor, "token *shape"]]  # one probe's features, before reduction


@runtime_checkable
class TokenRiskSource(Protocol):
    """Predicts a calibrated risk for each token."""

    name: str
    span_threshold: float

    def compute_token_risks(self, values: TokenValues, *, smooth: bool = True) -> Float[np.ndarray, " token"]:
        """With `smooth=False`, each token is scored independently of the adjacent rows."""


@runtime_checkable
class SpanKindSource(Protocol):
    """A `TokenRiskSource` that tells contradictions of a passage from unsupported additions."""

    def compute_kind_risks(self, values: TokenValues) -> Float[np.ndarray, "token kind"]:
        """The columns are "contradiction" and "unsupported"."""


@runtime_checkable
class ContextSpecific(Protocol):
    """May have been trained only on answers with a passage, so that it does not apply to the others."""

    requires_context: bool


@runtime_checkable
class LookbackSource(Protocol):
    """Reports each attention head's lookback ratio."""

    name: str

    def get_lookback_table(self, values: TokenValues) -> pd.DataFrame:
        """(layer, head) × token."""

    def select_grounding_heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs whose lookback ratio is most negatively correlated with errors."""


@runtime_checkable
class RedFlagSource(Protocol):
    """Ranks dictionary latents by their correlation with errors."""

    name: str
    table: pd.DataFrame  # the full ranking
    health: pd.DataFrame  # reconstruction statistics of each dictionary

    def get_red_flags(self, k: int, direction: Direction, by: str) -> pd.DataFrame:
        """The top `k` rows of the ranking. Requires neither the model nor the dictionaries."""

    def get_ranking(self, model: HookedModel, examples: Any, seed: int) -> Ranking:
        """The ranking on `examples`, or on the training set if `examples` is None."""

    def find_fired_red_flags(self, values: TokenValues, answer_length: int | None = None) -> pd.DataFrame:
        """The `FIRED_COLUMNS` of each red flag that is unusually active for an answer of that token count."""

    def build_ablation_hooks(self, latents: Any) -> list[tuple[str, Hook]]:
        """Hooks that zero `latents`: indices, (dictionary, index) pairs or rows of the ranking."""


@runtime_checkable
class FigureSource(Protocol):
    """Contributes figures to the report."""

    def create_figures(self, examples: Examples | None, scores: pd.DataFrame | None) -> Iterable[Figure]:
        """`scores` is the score table of the held-out `examples`. Both are None without an evaluation."""


@runtime_checkable
class TrainingTextHolder(Protocol):
    """Has state that quotes training examples, which a checkpoint omits by default."""

    def without_training_text(self) -> Self:
        """A copy with the same scores and no quoted text."""


@runtime_checkable
class DeviceMovable(Protocol):
    """Has modules that must be on the model's device."""

    def move_to_device(self, device: torch.device) -> None: ...


def find_probe[P](probes: Mapping[str, Probe], capability: type[P] | Any) -> P | None:
    """The first probe that is an instance of `capability`."""
    return next((probe for probe in probes.values() if isinstance(probe, capability)), None)  # type: ignore[misc]


def require_probe[P](probe: P | None, name: str) -> P:
    """Return the result of `find_probe`, or raise an error that names the built-in probe to add."""
    if probe is None:
        raise InputError(f"This requires the `{name}` probe, which the detector does not have.")
    return probe
