"""A model's dimensions, and which layers have which signals."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from halluscope.errors import InputError

_RECURRENT_LAYER_TYPES = ("linear_attention", "mamba", "conv")


@dataclass(frozen=True)
class Architecture:
    """
    Attributes:
        d_head: The width of the widest attention head.
        n_ctx: The context length, in tokens.
        attention_layers: The layers that have softmax attention, and so `z` and a pattern.
        sliding_layers: Those of them that attend within `sliding_window` only.
        rope_limit: The length past which rotary frequencies depend on the longest text in a batch.
    """

    n_layers: int
    n_heads: int
    d_model: int
    d_head: int
    n_ctx: int
    attention_layers: tuple[int, ...]
    sliding_layers: tuple[int, ...] = ()
    sliding_window: int | None = None
    rope_limit: int | None = None

    @classmethod
    def from_configs(cls, hf_config: Any, lens_config: Any = None) -> Self:
        """Read a `transformers` configuration, a TransformerLens configuration, or both."""
        config: Any = hf_config.get_text_config() if hf_config is not None else None
        if lens_config is None:
            n_layers, n_heads = config.num_hidden_layers, config.num_attention_heads
            d_model, n_ctx = config.hidden_size, config.max_position_embeddings
            d_head = d_model // n_heads
        else:
            n_layers, n_heads, d_head = lens_config.n_layers, lens_config.n_heads, lens_config.d_head
            d_model, n_ctx = lens_config.d_model, lens_config.n_ctx
        settings = config.to_dict() if config is not None else {}
        overrides = (settings.get("per_layer_config") or {}).values()
        d_head = max(source.get("head_dim") or 0 for source in (settings, *overrides)) or d_head
        # A model ignores a key that its configuration class does not declare.
        window = (settings.get("sliding_window") or None) if hasattr(type(config), "sliding_window") else None
        layer_types = settings.get("layer_types") or ["sliding_attention"] * n_layers
        attention = tuple(i for i, kind in enumerate(layer_types) if kind not in _RECURRENT_LAYER_TYPES)
        sliding = tuple(i for i, kind in enumerate(layer_types) if window and kind == "sliding_attention")
        rope, rope_limit = settings.get("rope_parameters") or {}, None
        if rope.get("rope_type") in ("dynamic", "longrope"):
            rope_limit = rope.get("original_max_position_embeddings", n_ctx)
        return cls(n_layers, n_heads, d_model, d_head, n_ctx, attention, sliding, window, rope_limit)

    @property
    def lookback_layers(self) -> tuple[int, ...]:
        """The attention layers that always see the context; all attention layers if none does.

        Under a sliding window the lookback ratio falls to 0 as the answer grows, and so encodes length.
        """
        full_layers = tuple(layer for layer in self.attention_layers if layer not in self.sliding_layers)
        return full_layers or self.attention_layers

    def find_attention_layers(self, layers: Sequence[int]) -> list[int]:
        """Return the nearest attention layer to each of `layers`, sorted and without duplicates."""
        return sorted({min(self.attention_layers, key=lambda other: abs(other - layer)) for layer in layers})


def resolve_layers(layers: Sequence[int] | None, n_layers: int) -> list[int]:
    """Return non-negative layer indices. A negative index counts from the end, and None means all."""
    if layers is None:
        return list(range(n_layers))
    layers = [int(layers)] if isinstance(layers, Integral) else layers
    if not len(layers) or not all(-n_layers <= layer < n_layers for layer in layers):
        raise InputError(f"The model has layers 0 to {n_layers - 1}, got layers={list(layers)}.")
    return [int(layer) % n_layers for layer in layers]
