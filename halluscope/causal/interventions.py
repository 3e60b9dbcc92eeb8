"""Families of interventions, parameterized by a strength, each with its matched random controls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from halluscope.causal.preference import PairedAnswers
from halluscope.data import Examples
from halluscope.errors import InputError
from halluscope.model import Feature, Intervention, Mean, Signal
from halluscope.model.hooks import HOOK_NAMES, Hook, create_steering
from halluscope.plots import TableResult
from halluscope.sae.dictionary import Dictionary, NamedHook

type Hooks = list[NamedHook]
# In `build_hooks`, strength 0 changes nothing, 1 is the intervention as specified, and others scale that.
type InterventionFamily = LatentIntervention | HeadAblation | ScaledIntervention
type Activation = Float[Tensor, "batch pos *unit"]

_CONTROL_CANDIDATES = 3  # a control latent is drawn from this many nearest candidates


@dataclass(frozen=True, eq=False, repr=False)
class LatentIntervention:
    """Sets latents to a value at every position. Create it with `Ranking.ablate` or `Ranking.clamp`.

    Attributes:
        latents: The latent indices, by dictionary.
        value: Their activation at strength 1.
        statistics: Each latent's `dictionary`, `latent`, `mean_activation` and `is_label_related`.
        selection_examples: The examples that the latents were chosen on, which a test must exclude.
    """

    latents: Mapping[Dictionary, Sequence[int]]
    value: float
    statistics: pd.DataFrame
    selection_examples: Examples

    @property
    def description(self) -> str:
        latents = _format_count(sum(map(len, self.latents.values())), "latent")
        return f"Clamping {latents} to {self.value:g}" if self.value else f"Ablating {latents}"

    def build_hooks(self, strength: float = 1.0) -> Hooks:
        """Hooks for `model.edit` that move each activation a to a + strength × (value − a)."""
        return [
            dictionary.build_scaling_hook(indices, 1 - strength, strength * self.value)
            for dictionary, indices in self.latents.items()
        ]

    def sample_control(self, rng: np.random.Generator) -> Self:
        """Replace each latent by a control from `sample_control_latents`."""
        controls: dict[Dictionary, list[int]] = {}
        for dictionary, indices in self.latents.items():
            rows = self.statistics[self.statistics.dictionary == dictionary.name].set_index("latent")
            controls[dictionary] = sample_control_latents(rows, indices, rng)
            if len(controls[dictionary]) < len(indices):
                raise InputError(
                    f"A control requires {len(indices)} other latents of {dictionary.name} that are "
                    f"unrelated to the label, got {len(controls[dictionary])}. Select fewer, or pass "
                    "controls=0."
                )
        return replace(self, latents=controls)

    def __repr__(self) -> str:
        return f"LatentIntervention({self.description!r})"


@dataclass(frozen=True, eq=False)
class HeadAblation:
    """Replaces the outputs of attention heads by their means, at every position."""

    heads: Sequence[tuple[int, int]]
    means: Mapping[int, Float[Tensor, "head d_head"]]  # by layer

    @classmethod
    def from_heads(cls, heads: Sequence[tuple[int, int]], paired: PairedAnswers) -> Self:
        model = paired.model
        for layer, head in heads:
            if layer not in model.architecture.attention_layers or not 0 <= head < model.n_heads:
                raise InputError(
                    f"A head needs a layer in {list(model.architecture.attention_layers)} and an index in "
                    f"[0, {model.n_heads}), got ({layer}, {head})."
                )
        feature = Feature(Signal("z"), Mean())
        means = model.read(paired.texts, [feature], keep=False)[feature].mean(0)
        means = means.unflatten(1, (model.n_heads, -1))
        return cls(sorted(set(heads)), dict(zip(model.architecture.attention_layers, means, strict=True)))

    @property
    def description(self) -> str:
        return f"Ablating {_format_count(len(self.heads), 'head')}"

    def build_hooks(self, strength: float) -> Hooks:
        def ablate_head(layer: int, head: int, z: Activation) -> Activation:
            means = self.means[layer]
            by_head = z.flatten(2).unflatten(2, (len(means), -1)).clone()
            mean = means[head, : by_head.shape[-1]].to(z)  # narrower heads are zero-padded in features
            by_head[:, :, head] += strength * (mean - by_head[:, :, head])
            return by_head.reshape(z.shape)

        name = HOOK_NAMES["z"]
        return [(name.format(layer), partial(ablate_head, layer, head)) for layer, head in self.heads]

    def sample_control(self, rng: np.random.Generator) -> Self:
        """Replace each head by a random other head of the nearest layer that has one left."""
        candidates = [(layer, head) for layer, means in self.means.items() for head in range(len(means))]
        candidates = [candidate for candidate in candidates if candidate not in self.heads]
        if len(candidates) < len(self.heads):
            raise InputError(
                f"A control requires {len(self.heads)} other heads, and there are {len(candidates)}. Select "
                "fewer heads, or pass controls=0."
            )
        candidates = [candidates[index] for index in rng.permutation(len(candidates)).tolist()]
        controls = []
        for layer, _ in self.heads:
            distances = [abs(candidate_layer - layer) for candidate_layer, _ in candidates]
            controls.append(candidates.pop(int(np.argmin(distances))))
        return replace(self, heads=controls)


@dataclass(frozen=True, eq=False)
class ScaledIntervention:
    """Scales the change that arbitrary hooks make. A control rotates that change, preserving its norm."""

    description: str
    hooks: Sequence[NamedHook]
    rotation_seed: int | None = None

    def build_hooks(self, strength: float) -> Hooks:
        def apply_scaled(hook: Hook, activation: Activation) -> Activation:
            edited = activation.clone()
            replacement = hook(edited)
            delta = ((edited if replacement is None else replacement) - activation).flatten(2)
            if self.rotation_seed is not None:  # a random signed permutation of the units
                generator, width = torch.Generator().manual_seed(self.rotation_seed), delta.shape[-1]
                signs = 2 * torch.randint(2, (width,), generator=generator) - 1
                delta = delta[..., torch.randperm(width, generator=generator)] * signs.to(delta)
            return activation + strength * delta.reshape(activation.shape)

        return [(name, partial(apply_scaled, hook)) for name, hook in self.hooks]

    def sample_control(self, rng: np.random.Generator) -> Self:
        return replace(self, rotation_seed=int(rng.integers(2**31)))


def sample_control_latents(
    statistics: pd.DataFrame, latents: Sequence[int], rng: np.random.Generator
) -> list[int]:
    """Return a distinct control for each of `latents`, or fewer if the candidates are exhausted.

    A control is unrelated to the label and has a similar mean activation. `statistics` has the columns
    `mean_activation` and `is_label_related`, and is indexed by latent.
    """
    candidates = statistics.mean_activation[~statistics.is_label_related].drop(latents, errors="ignore")
    controls: list[int] = []
    for activation in statistics.mean_activation.loc[latents].nlargest(len(candidates)):
        nearest = (candidates.drop(controls) - activation).abs().nsmallest(_CONTROL_CANDIDATES)
        controls.append(int(rng.choice(nearest.index)))
    return controls


def resolve_intervention(
    intervention: Any, paired: PairedAnswers, layer: int | Sequence[int] | None
) -> InterventionFamily:
    """Convert any `intervention` that `run_intervention` accepts."""
    if isinstance(intervention, TableResult):
        intervention = intervention.table
    if isinstance(intervention, pd.DataFrame):
        if not {"layer", "head"} <= set(intervention.columns):
            raise InputError(
                "A table must have `layer` and `head` columns. For latents, pass `ranking.ablate(rows)`."
            )
        intervention = list(zip(intervention["layer"], intervention["head"], strict=True))
    is_head_list = isinstance(intervention, list | tuple) and all(map(_is_head, intervention))
    if not is_head_list and not isinstance(intervention, LatentIntervention | Intervention):
        steering = create_steering(intervention, layer, paired.model.architecture)
        return ScaledIntervention("Adding the direction", steering.hooks)
    if layer is not None:
        raise InputError(f"layer applies only to a direction, got layer={layer!r}.")
    if isinstance(intervention, Intervention):
        return ScaledIntervention("Applying the intervention", intervention.hooks)
    if isinstance(intervention, LatentIntervention):
        return intervention
    if not intervention:
        raise InputError("intervention must have at least one head, got none.")
    return HeadAblation.from_heads([(int(layer), int(head)) for layer, head in intervention], paired)


def _is_head(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2 and all(isinstance(x, Integral) for x in entry)


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
