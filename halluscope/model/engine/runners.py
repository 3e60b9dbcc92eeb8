"""The three ways to run a batch of new nodes through the model, and the KV cache of recent prefixes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad
lazy from transformers import DynamicCache

from halluscope.errors import HalluscopeError
from halluscope.model.engine import attention
from halluscope.model.engine.attention import AttentionSettings, Cached, Hidden, Outputs, Queries
from halluscope.model.engine.backend import Backend, Layout
from halluscope.model.engine.batching import Indices, RowBuffer, move_to_device
from halluscope.model.engine.fused_model import active_pass
from halluscope.model.engine.prefix_tree import ROOT, NodeBatch, NodePath, PrefixTree
from halluscope.model.hooks import HOOK_NAMES, Hooks
from halluscope.model.tokens import PROMPT_END, Tokens

# What can be captured of attention, besides the kinds of signal that are a hook's activation.
SIDE_SUMS = "side_sums"  # `row head 2`: attention summed over the context, and over the new text
PATTERN = "pattern"  # `row head key`, for a tree that holds one path

Capture = tuple[str, int]  # a kind and a layer
Captured = dict[Capture, Float[Tensor, "read_row *unit"]]
KeysAndValues = list[tuple[Cached, Cached]]  # by layer

PREFIX_CACHE_BYTES = 2**29  # on the model's device; the least recently used prefixes are evicted first
_INDICATOR_WIDTH = 8  # two columns are used, and the kernels need aligned widths
# cuDNN is left out, because it compiles a kernel for every new shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(eq=False)
class Runner:
    """Each segment's whole path in a row of its own of the lens, padded on the right. Nothing is cached."""

    backend: Backend
    captures: Collection[Capture]
    edits: Hooks = ()

    def run(self, batch: NodeBatch) -> Captured:
        """Run one forward pass, as far as the last capture."""
        # A row is padded with its last token: an untrained pad token could overflow, and 0 * inf is NaN.
        offsets = np.minimum(np.arange(batch.path_lengths.max()), batch.path_lengths[:, None] - 1)
        slots = batch.path_slots[batch.path_starts[:, None] + offsets]
        read_index = batch.segments[batch.read_rows], batch.positions[batch.read_rows]
        return self._run_lens(batch.token_ids[slots], batch.sides[slots], read_index)

    def prune(self, slots: Indices, nodes: Indices) -> None:
        """Drop the cached state of all but these slots, which hold these nodes."""

    def _run_lens(
        self, token_ids: Int[np.ndarray, "text pos"], sides: np.ndarray, read_index: tuple, **inputs: Any
    ) -> Captured:
        """`sides` is shaped `text key 2`, and `read_index` has the text and the position of each read row."""
        device = self.backend.device
        texts, positions = (move_to_device(index, device) for index in read_index)
        side_weights = move_to_device(sides, device).float()

        def read(kind: str, activation: Tensor) -> Tensor:
            if kind in HOOK_NAMES:
                return activation.to(device)[texts, positions]
            rows = activation.to(device)[texts, :, positions].float()
            return rows if kind == PATTERN else rows @ side_weights[texts]

        readers = {_get_hook_name(capture): partial(read, capture[0]) for capture in self.captures}
        results = self.backend.run(move_to_device(token_ids, device), readers, self.edits, **inputs)
        return {capture: results[_get_hook_name(capture)] for capture in self.captures}


def create_runner(
    backend: Backend, layout: Layout, captures: Collection[Capture], edits: Hooks = ()
) -> Runner:
    return {"fused": FusedRunner, "masked": MaskedRunner}.get(layout, Runner)(backend, captures, edits)


@dataclass(eq=False)
class FusedRunner(Runner):
    """The new nodes in one row of the fused model, with prefix-tree attention and a KV cache.

    Where lookback is read, two columns that mark context and new text are appended to the values. The
    kernel's output in them is the attention summed over each side, so no pattern is materialized.
    """

    def __post_init__(self) -> None:
        self.layer_count = max((layer + (kind != "resid_pre") for kind, layer in self.captures), default=0)
        self._keys: dict[int, RowBuffer] = defaultdict(RowBuffer)
        self._values: dict[int, RowBuffer] = defaultdict(RowBuffer)
        self._linear_caches: dict[int, attention.LinearAttentionCache] = defaultdict(
            attention.LinearAttentionCache
        )

    def run(self, batch: NodeBatch) -> Captured:
        device = self.backend.device
        self._batch = batch
        self._captured: Captured = {}
        self._plans: dict[tuple, attention.AttentionPlan] = {}
        self._read_rows = None if batch.is_read.all() else move_to_device(batch.read_rows, device)
        self._set_indicators(batch)
        hooks = {_get_hook_name(capture): capture for capture in self.captures if capture[0] in HOOK_NAMES}
        readers: dict[str, Callable] = {name: lambda value: self._select_read(value[0]) for name in hooks}
        if len(hooks) < len(self.captures):  # the pass must go on past the last attention that is read
            last_layer = max(layer for kind, layer in self.captures if kind not in HOOK_NAMES)
            readers.setdefault(HOOK_NAMES["z"].format(last_layer), lambda value: None)
        token_ids = move_to_device(batch.token_ids[None, batch.first_slot :], device)
        positions = move_to_device(batch.positions[None], device)
        with self.backend.lock, active_pass.set(self), sdpa_kernel(_KERNELS):  # a process-wide setting
            results = self.backend.run(token_ids, readers, self.edits, is_fused=True, position_ids=positions)
        captured, self._captured, self._plans = self._captured, {}, {}
        return captured | {capture: results[name] for name, capture in hooks.items()}

    def prune(self, slots: Indices, nodes: Indices) -> None:
        indices = move_to_device(slots, self.backend.device)
        for buffer in (*self._keys.values(), *self._values.values()):
            buffer.select(indices)
        for cache in self._linear_caches.values():
            cache.select(indices, nodes)

    def copy_keys_and_values(self) -> KeysAndValues:
        """Return the KV cache, without its spare capacity."""
        return [(self._keys[i].rows.clone(), self._values[i].rows.clone()) for i in sorted(self._keys)]

    def restore(self, batch: NodeBatch, cached: KeysAndValues) -> None:
        """Take the keys and values of `batch`, none of whose rows is read, in place of running it."""
        self._set_indicators(batch)
        for layer, (key, value) in enumerate(cached):
            self._append(layer, key, value)

    def attend(self, layer: int, query: Queries, key: Cached, value: Cached, options: Mapping) -> Outputs:
        """Called by the model's attention modules, with `transformers`' attention options."""
        architecture, width = self.backend.architecture, value.shape[-1]
        window = architecture.sliding_window if layer in architecture.sliding_layers else None
        scale = options.get("scaling") or width**-0.5
        settings = AttentionSettings(scale, window, options.get("softcap"), sinks=options.get("s_aux"))
        if has_sums := (SIDE_SUMS, layer) in self.captures:
            query = pad(query, (0, _INDICATOR_WIDTH))
        keys, values = self._append(layer, key, value)
        plan_key = (settings.window, settings.needs_eager, query.device, query.shape[1] // key.shape[1])
        if plan_key not in self._plans:
            self._plans[plan_key] = attention.AttentionPlan(self._batch, *plan_key[:3])
        output = self._plans[plan_key].attend(query, keys, values, settings, _INDICATOR_WIDTH * has_sums)
        if has_sums:
            self._captured[SIDE_SUMS, layer] = self._select_read(output[..., width : width + 2])
        if (PATTERN, layer) in self.captures:
            self._captured[PATTERN, layer] = self._compute_read_pattern(query, keys, settings)
        return output[..., :width]

    def run_linear_attention(self, forward: Callable, layer: int, hidden: Hidden) -> Hidden:
        return self._linear_caches[layer].run(forward, self._batch, hidden)

    def _set_indicators(self, batch: NodeBatch) -> None:
        indicators = np.pad(batch.sides[batch.first_slot :], [(0, 0), (0, _INDICATOR_WIDTH - 2)])
        self._indicators = move_to_device(indicators, self.backend.device).to(self.backend.dtype)[:, None]

    def _append(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add rows to a layer's KV cache, and return all its keys and values."""
        if (SIDE_SUMS, layer) in self.captures:
            key = pad(key, (0, _INDICATOR_WIDTH))
            value = torch.cat([value, self._indicators.to(value).expand(-1, value.shape[1], -1)], dim=-1)
        return self._keys[layer].append(key), self._values[layer].append(value)

    def _select_read(self, values: Float[Tensor, "row *unit"]) -> Float[Tensor, "read_row *unit"]:
        values = values.to(self._indicators.device)
        return values if self._read_rows is None else values.index_select(0, self._read_rows)

    def _compute_read_pattern(
        self, query: Queries, keys: Cached, settings: AttentionSettings
    ) -> Float[Tensor, "read_row head slot"]:
        query, keys = self._select_read(query), keys.to(self._indicators.device)
        distance = self._batch.positions[self._batch.read_rows, None] - np.arange(len(keys))
        is_visible = (distance >= 0) & (distance < (settings.window or np.inf))
        bias = move_to_device(np.where(is_visible, 0, -np.inf).astype(np.float32), keys.device)
        axes = {"r": query.shape[1] // keys.shape[1]}
        if not len(query):
            return query.new_zeros(0, query.shape[1], len(keys))
        query = rearrange(query, "row (kv_head r) d -> 1 kv_head (r row) d", **axes)
        bias = repeat(bias, "row slot -> 1 1 (r row) slot", **axes)
        pattern = attention.compute_pattern(query, keys.transpose(0, 1)[None], bias, settings)
        return rearrange(pattern, "1 kv_head (r row) slot -> row (kv_head r) slot", **axes)


@dataclass(eq=False)
class MaskedRunner(Runner):
    """The new nodes in one row of a user's bridge, under a tree-shaped mask, with a `transformers` cache."""

    def __post_init__(self) -> None:
        self._cache: Any = DynamicCache()

    def run(self, batch: NodeBatch) -> Captured:
        has_attended = set(self.captures) != {("resid_pre", 0)}
        if has_attended and self._cache.get_seq_length() != batch.first_slot:
            raise HalluscopeError(
                "The model did not keep its keys and values, so its features would be wrong. Install the "
                "versions of transformers and transformer-lens that halluscope requires (`pip check`)."
            )
        device, dtype, slots = self.backend.device, self.backend.dtype, np.arange(len(batch.nodes))
        is_on_path = np.zeros((len(batch.path_lengths), len(slots)), dtype=bool)
        is_on_path[np.repeat(np.arange(len(is_on_path)), batch.path_lengths), batch.path_slots] = True
        is_hidden = ~is_on_path[batch.segments] | (slots > slots[batch.first_slot :, None])
        return self._run_lens(
            batch.token_ids[None, batch.first_slot :],
            batch.sides[None],
            (np.zeros_like(batch.read_rows), batch.read_rows),
            attention_mask=move_to_device(is_hidden[None, None], device).to(dtype) * torch.finfo(dtype).min,
            position_ids=move_to_device(batch.positions[None], device),
            past_key_values=self._cache,
        )

    def prune(self, slots: Indices, nodes: Indices) -> None:
        for layer in self._cache.layers:
            indices = move_to_device(slots, layer.keys.device)
            layer.keys, layer.values = layer.keys[:, :, indices], layer.values[:, :, indices]


def _get_hook_name(capture: Capture) -> str:
    kind, layer = capture
    return HOOK_NAMES.get(kind, HOOK_NAMES["lookback"]).format(layer)


class PrefixCache:
    """The keys and values of recent system prompts and passages, in one exact model.

    A prefix runs in passes of its own, and ends at one of `Tokens.prefix_ends`, whether or not it is cached.
    So earlier calls change no result, not even its rounding.
    """

    def __init__(self) -> None:
        self._entries: dict[bytes, KeysAndValues] = {}

    def restore(self, runner: Runner, tree: PrefixTree, texts: Sequence[Tokens], budget: int) -> NodePath:
        """Put the longest prefix that all `texts` share into an empty runner and tree. Return its path."""
        architecture, first = runner.backend.architecture, texts[0]
        is_recurrent = len(architecture.attention_layers) < architecture.n_layers
        if not isinstance(runner, FusedRunner) or runner.edits or is_recurrent or not runner.layer_count:
            return ROOT
        ends = [
            end
            for end in first.prefix_ends
            if first.roles[:end].max() < PROMPT_END  # a cached row has no signals to read
            if all(np.array_equal(text.sort_key[:end], first.sort_key[:end]) for text in texts)
        ]
        with runner.backend.lock, torch.no_grad():
            return self._restore(runner, tree, first, ends, budget)

    def _restore(
        self, runner: FusedRunner, tree: PrefixTree, text: Tokens, ends: list[int], budget: int
    ) -> NodePath:
        if not ends:
            return ROOT
        key, layer_count = text.sort_key[: ends[-1]].tobytes(), runner.layer_count
        entry = self._entries.pop(key, [])
        if len(entry) < layer_count:
            prefix_runner, prefix_tree = FusedRunner(runner.backend, {("z", layer_count - 1)}), PrefixTree()
            path = self._restore(prefix_runner, prefix_tree, text, ends[:-1], budget)
            while len(path) < ends[-1]:
                path = prefix_tree.add_text(path, text, min(len(path) + budget, ends[-1]))
                prefix_runner.run(prefix_tree.take_batch())
            entry = prefix_runner.copy_keys_and_values()
        if _count_bytes(entry) <= PREFIX_CACHE_BYTES:
            self._entries[key] = entry
        while sum(map(_count_bytes, self._entries.values())) > PREFIX_CACHE_BYTES:
            del self._entries[next(iter(self._entries))]
        path = tree.add_text(ROOT, text, ends[-1])
        runner.restore(tree.take_batch(), entry[:layer_count])
        return path


def _count_bytes(entry: KeysAndValues) -> int:
    return sum(keys.nbytes + values.nbytes for keys, values in entry)
