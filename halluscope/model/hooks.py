"""TransformerLens hook names for each kind of signal, and the interventions that act on them."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from halluscope.errors import InputError
from halluscope.model.architecture import Architecture, resolve_layers

Hook = Callable[[Tensor], Tensor | None]  # returns a replacement for the activation, or None
Hooks = Sequence[tuple[str, Hook]]  # each with the name of its hook point
FINAL_HOOK = "unembed.hook_in"
HOOK_NAMES = {
    "resid_pre": "blocks.{}.hook_resid_pre",
    "resid_mid": "blocks.{}.hook_resid_mid",
    "resid_post": "blocks.{}.hook_resid_post",
    "attn_out": "blocks.{}.hook_attn_out",
    "mlp_in": "blocks.{}.mlp.hook_in",  # after the norm
    "mlp_out": "blocks.{}.hook_mlp_out",
    "z": "blocks.{}.attn.hook_z",  # the heads' outputs, concatenated
    "lookback": "blocks.{}.attn.hook_pattern",  # from the row that predicts the token
    "lookback_own": "blocks.{}.attn.hook_pattern",  # from the token's own row
    "likelihood": FINAL_HOOK,  # the token's surprisal, and the entropy of the distribution that predicts it
    "overlap": FINAL_HOOK,  # matches with the context's tokens; it has one layer, but reads no activation
    "final": FINAL_HOOK,  # the last layer's state, after the final norm
}
ATTENTION_KINDS = ("z", "lookback", "lookback_own")  # absent from layers with linear attention


@dataclass(frozen=True)
class Intervention:
    """Hooks that edit activations, and a key that identifies their effect.

    Args:
        hooks: `(hook name, function)` pairs. Each function must treat every position alike, because shared
            prefixes are computed once and a position's index in a batch is arbitrary.
        key: Features are cached under this key, so it must change whenever the hooks' effect does.
    """

    hooks: Hooks = field(compare=False)
    key: str


class Steering(Intervention):
    """Adds a vector to the `resid_post` of a block, at every position.

    Args:
        vector: One vector, or the concatenation of one for each of several layers.
        layer: The non-negative index of the block, or one for each vector.
    """

    def __init__(self, vector: Float[Tensor, "*layer d_model"], layer: int | Sequence[int]) -> None:
        layers = list(layer) if isinstance(layer, Sequence) else [layer]
        vectors = torch.as_tensor(vector).detach().clone().reshape(len(layers), -1)
        digest = hashlib.blake2b(vectors.float().cpu().numpy().tobytes(), digest_size=8).hexdigest()
        names = map(HOOK_NAMES["resid_post"].format, layers)
        hooks = [(name, partial(add_vector, row)) for name, row in zip(names, vectors, strict=True)]
        super().__init__(hooks, f"steering-{'-'.join(map(str, layers))}-{digest}")


def create_steering(
    direction: Any, layer: int | Sequence[int] | None, architecture: Architecture
) -> Steering:
    """Validate the arguments of `HookedModel.steer`.

    Several vectors default to the last layers, which suits the `centroid` probe's truth direction.
    """
    if isinstance(steering := getattr(direction, "intervention", None), Steering):
        if layer is not None:
            raise InputError(f"A steering probe has its own layer, got layer={layer!r}.")
        return steering
    if hasattr(direction, "direction"):
        direction, layer = direction.direction, direction.pooled_layers if layer is None else layer
    try:
        vectors = torch.as_tensor(direction)
    except TypeError, ValueError, RuntimeError:
        raise InputError(
            f"A direction must be a vector or a fitted probe that has one, got {type(direction).__name__}."
        ) from None
    d_model = architecture.d_model
    vector_count, remainder = divmod(vectors.numel(), d_model)
    if remainder or not vector_count or vectors.shape[1:] not in ((), (d_model,)):
        raise InputError(
            f"A steering vector must have shape ({d_model},) for each layer, got {tuple(vectors.shape)}."
        )
    if not vectors.isfinite().all():
        raise InputError("A steering vector must be finite, got NaN or infinity.")
    if layer is None and vector_count == 1:
        raise InputError("A single steering vector requires `layer`. Or pass its probe, which has one.")
    requested_layers: Any = range(-vector_count, 0) if layer is None else layer
    layers = resolve_layers(requested_layers, architecture.n_layers)
    if len(layers) != vector_count:
        raise InputError(
            f"The direction holds {vector_count} vectors and requires as many layers, got layer={layer!r}."
        )
    return Steering(vectors, layers)


def add_vector(vector: Float[Tensor, " d"], resid: Float[Tensor, "*pos d"]) -> Float[Tensor, "*pos d"]:
    return resid + vector.to(resid)
