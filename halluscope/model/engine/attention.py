"""Attention over a prefix tree: fused softmax attention, and linear attention.

The queries of a pass are split into blocks, and each block attends over the union of its rows' ancestors
only. So the cost is linear in the batch size, however many texts or answers share the pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
lazy from torch.nn.attention.bias import causal_lower_right

from halluscope.model.engine.batching import Indices, RowBuffer, move_to_device, plan_batches
from halluscope.model.engine.prefix_tree import NodeBatch, concatenate_ranges

Queries = Float[Tensor, "row head d"]
Cached = Float[Tensor, "slot kv_head d"]  # keys or values
Hidden = Float[Tensor, "row d_model"]
Outputs = Float[Tensor, "row head d_value"]

_MIN_CHAIN_ROWS = 128
_BLOCK_ROWS, _DECODING_BLOCK_ROWS = 64, 8
_CPU_GROUP_KEYS, _GPU_GROUP_KEYS = 2**11, 2**17  # keys that are gathered for one kernel call
_KEY_ALIGNMENT = 16  # CUDA kernels copy a mask whose rows are not aligned


@dataclass(frozen=True)
class AttentionSettings:
    """One layer's attention. SDPA can express neither a `softcap` nor `sinks`."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Float[Tensor, " head"] | None = None

    @property
    def needs_eager(self) -> bool:
        return self.softcap is not None or self.sinks is not None


def compute_pattern(
    query: Float[Tensor, "block kv_head row d"],
    key: Float[Tensor, "block kv_head key d"],
    bias: Float[Tensor, "#block 1 row key"],
    settings: AttentionSettings,
) -> Float[Tensor, "block kv_head row key"]:
    """Eager attention weights. The rows of the query heads that share a key head are concatenated."""
    scores = query.float() @ key.float().mT * settings.scale  # the product can overflow in float16
    if settings.softcap is not None:
        scores = settings.softcap * torch.tanh(scores / settings.softcap)
    scores = scores + bias
    if settings.sinks is None:
        return scores.softmax(-1)
    _, kv_heads, rows, _ = query.shape
    sinks = settings.sinks.to(scores).repeat_interleave(kv_heads * rows // len(settings.sinks))
    return (scores - torch.logaddexp(scores.logsumexp(-1), sinks.view(kv_heads, rows))[..., None]).exp()


class _BlockGroup:
    """Blocks of equal shape that share one kernel call.

    Args:
        rows: Each block's query rows.
        slots: Each block's keys.
        visible: Which keys each query attends to. None marks a chain: one block of consecutive nodes of one
            path, whose keys end with those nodes.
    """

    def __init__(
        self,
        rows: Int[np.ndarray, "block query"],
        slots: Int[np.ndarray, "block key"],
        visible: Bool[Tensor, "block query key"] | None,
        device: torch.device,
    ) -> None:
        self.rows, self._visible = rows, visible
        self._row_index, self._slot_index = (_build_index(array.ravel(), device) for array in (rows, slots))
        self._bias: Tensor | None = None

    def attend(self, query: Queries, keys: Cached, values: Cached, settings: AttentionSettings) -> Outputs:
        block_count, query_count = self.rows.shape
        query = _select(query, self._row_index)
        key, value = (
            _select(cached, self._slot_index).unflatten(0, (block_count, -1)).transpose(1, 2)
            for cached in (keys, values)
        )
        # PyTorch's fused CPU kernel does not use bfloat16 instructions, and takes twice as long as products.
        uses_products = query.is_cpu and query.dtype == torch.bfloat16
        if self._visible is None and uses_products:
            return _attend_chain_by_products(query, key[0], value[0], settings.scale)
        if self._visible is None:
            options: dict = self._get_causal_arguments(query, key.shape[2]) | {"scale": settings.scale}
            by_head = query.transpose(0, 1)[None]
            output = scaled_dot_product_attention(by_head, key, value, enable_gqa=True, **options)
            return output[0].transpose(0, 1)

        # Grouped-query heads become more rows of their key head, which every kernel supports with a mask.
        axes = {"block": block_count, "query": query_count, "kv_head": keys.shape[1]}
        query = rearrange(query, "(block query) (kv_head r) d -> block kv_head (r query) d", **axes)
        if self._bias is None:
            bias = query.new_zeros(self._visible.shape).masked_fill_(~self._visible, -torch.inf)
            self._bias = bias[:, None].repeat(1, 1, query.shape[2] // query_count, 1)
        if settings.needs_eager:
            output = compute_pattern(query, key, self._bias, settings).to(value.dtype) @ value
        elif uses_products:
            output = (query * settings.scale @ key.mT).add_(self._bias).softmax(-1) @ value
        else:
            output = scaled_dot_product_attention(query, key, value, self._bias, scale=settings.scale)
        return rearrange(output, "block kv_head (r query) d -> (block query) (kv_head r) d", **axes)

    def _get_causal_arguments(self, query: Queries, key_count: int) -> dict:
        query_count = len(query)
        if query_count in (1, key_count):
            return {"is_causal": query_count > 1}
        if query.is_cuda:
            return {"attn_mask": causal_lower_right(query_count, key_count)}
        if self._bias is None:
            bias = query.new_full((query_count, key_count), -torch.inf)
            self._bias = bias.triu_(key_count - query_count + 1)
        return {"attn_mask": self._bias}


class AttentionPlan:
    """How the rows of one batch attend, in all layers with the same window on the same device."""

    def __init__(self, batch: NodeBatch, window: int | None, needs_eager: bool, device: torch.device) -> None:
        self._batch, self._window, self._device = batch, window, device
        self._groups: list[_BlockGroup] = []
        is_in_chain = np.zeros(len(batch.positions), dtype=bool)
        for rows in [] if needs_eager else self._find_chains():
            start = batch.path_starts[batch.segments[rows[0]]]
            slots = batch.path_slots[start : start + batch.positions[rows[-1]] + 1]
            self._groups.append(_BlockGroup(rows[None], slots[None], None, device))
            is_in_chain[rows] = True
        if not is_in_chain.all():
            self._groups += self._build_masked_groups(np.flatnonzero(~is_in_chain))
        self._is_group_read = [batch.is_read[group.rows].any() for group in self._groups]
        # Where each row is among the groups' outputs, which are reordered and padded.
        output_rows = np.concatenate([group.rows.ravel() for group in self._groups])
        self._output_index = _build_index(np.unique(output_rows, return_index=True)[1], device)

    def attend(
        self, query: Queries, keys: Cached, values: Cached, settings: AttentionSettings, extra_width: int
    ) -> Outputs:
        """The last `extra_width` columns are computed only in groups with a row that is read."""
        outputs = []
        for group, is_read in zip(self._groups, self._is_group_read, strict=True):
            if is_read or not extra_width:
                outputs.append(group.attend(query, keys, values, settings))
            else:
                columns = np.s_[..., :-extra_width]
                output = group.attend(query[columns], keys[columns], values[columns], settings)
                outputs.append(pad(output, (0, extra_width)))
        return _select(torch.cat(outputs) if len(outputs) > 1 else outputs[0], self._output_index)

    def _find_chains(self) -> list[Indices]:
        """Return the rows of each segment that is long or alone, and lies within the window.

        A long run of rows that are not read is a chain of its own.
        """
        batch = self._batch
        is_chain = (batch.segment_lengths >= _MIN_CHAIN_ROWS) | (len(batch.segment_lengths) == 1)
        is_chain &= batch.path_lengths <= (self._window or np.inf)
        ends = batch.segment_lengths.cumsum()
        chains = []
        for index in np.flatnonzero(is_chain):
            rows = np.arange(ends[index] - batch.segment_lengths[index], ends[index])
            unread_count = int(batch.is_read[rows].argmax())
            chains += np.split(rows, [unread_count] if unread_count >= _MIN_CHAIN_ROWS else [])
        return chains

    def _build_masked_groups(self, rows: Indices) -> list[_BlockGroup]:
        batch, slot_count = self._batch, len(self._batch.nodes)
        max_rows = _DECODING_BLOCK_ROWS if batch.segment_lengths.max() == 1 else _BLOCK_ROWS
        block_count = -(-len(rows) // max_rows)
        rows = np.pad(rows, (0, -len(rows) % block_count), mode="edge").reshape(block_count, -1)

        # A piece is the part of a segment that lies in one block. Its rows attend to one range of one path.
        segments, positions = batch.segments[rows], batch.positions[rows]
        is_first = np.diff(segments, prepend=-1) != 0
        is_last = np.diff(segments, append=-1) != 0
        row_pieces = is_first.cumsum().reshape(rows.shape) - 1
        range_starts = (positions[is_first] + 1 - (self._window or slot_count)).clip(0)
        range_lengths = positions[is_last] + 1 - range_starts
        entry_pieces = np.repeat(np.arange(len(range_lengths)), range_lengths)
        entry_positions = concatenate_ranges(range_starts, range_lengths)
        entry_slots = batch.path_slots[batch.path_starts[segments[is_first]][entry_pieces] + entry_positions]
        entry_blocks = is_first.nonzero()[0][entry_pieces]

        # A block's keys are the distinct slots of its pieces.
        keys, entry_keys = np.unique(entry_blocks * slot_count + entry_slots, return_inverse=True)
        key_counts = np.bincount(keys // slot_count)
        entry_columns = entry_keys - (key_counts.cumsum() - key_counts)[entry_blocks]
        key_counts += -key_counts % _KEY_ALIGNMENT
        slots = np.zeros((block_count, key_counts.max()), dtype=np.int64)
        slots[entry_blocks, entry_columns] = entry_slots
        key_positions = np.full((len(range_lengths), slots.shape[1]), slot_count, dtype=np.int32)
        key_positions[entry_pieces, entry_columns] = entry_positions  # a key off the path stays in the future

        groups, order = [], np.argsort(-key_counts, kind="stable")
        device_key_positions = move_to_device(key_positions, self._device)
        max_keys = _CPU_GROUP_KEYS if self._device.type == "cpu" else _GPU_GROUP_KEYS
        # The block after which the size halves counts as full, so that a group is at most half padding.
        sizes = key_counts[order]
        is_boundary = np.diff(np.log2(sizes[0] / sizes).astype(int), append=0) > 0
        for indices in plan_batches(np.where(is_boundary, max_keys, sizes), max_keys):
            blocks = order[indices]
            width = key_counts[blocks[0]]
            row_positions = move_to_device(positions[blocks, :, None].astype(np.int32), self._device)
            pieces = move_to_device(row_pieces[blocks], self._device)
            distance = row_positions - device_key_positions[:, :width][pieces]
            visible = (distance >= 0) & (distance < (self._window or slot_count))
            groups.append(_BlockGroup(rows[blocks], slots[blocks, :width], visible, self._device))
        return groups


def _attend_chain_by_products(
    query: Queries, key: Float[Tensor, "kv_head key d"], value: Float[Tensor, "kv_head key e"], scale: float
) -> Outputs:
    """Causal attention for the last rows of a path, in blocks whose scores stay in the processor's cache."""
    outputs, end = [], key.shape[1] - len(query)
    key, value = key.contiguous(), value.contiguous()
    for block in (query * scale).split(_BLOCK_ROWS):
        row_count, end = len(block), end + len(block)
        grouped = rearrange(block, "row (kv_head r) d -> kv_head (r row) d", kv_head=len(key))
        scores = grouped @ key[:, :end].mT
        future = block.new_full((row_count, row_count), -torch.inf).triu_(1)
        scores.view(-1, row_count, end)[..., -row_count:] += future
        output = scores.softmax(-1) @ value[:, :end]
        outputs.append(rearrange(output, "kv_head (r row) d -> row (kv_head r) d", row=row_count))
    return torch.cat(outputs)


def _build_index(indices: Indices, device: torch.device) -> slice | Int[Tensor, " index"]:
    """Consecutive indices become a slice, which selects without a copy."""
    if (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return move_to_device(indices, device)


def _select(tensor: Float[Tensor, "row *unit"], index: slice | Tensor) -> Float[Tensor, "index *unit"]:
    return tensor[index] if isinstance(index, slice) else tensor.index_select(0, index)


@dataclass
class _State:
    """One layer's state after some tokens, behind the part of `transformers.Cache` that the layer calls."""

    convolution: Any = None
    recurrent: Any = None

    def is_recording_past(self, layer: int) -> bool:
        return True  # selects the code path that changes no state in place

    def get_conv_state(self, layer: int, state_idx: int = 0) -> Any:
        return self.convolution

    def get_recurrent_state(self, layer: int, state_idx: int = 0) -> Any:
        return self.recurrent

    def update_conv_state(self, inputs: Tensor, layer: int, conv_kernel_size: int) -> Tensor:
        is_first = self.convolution is None
        inputs = pad(inputs, (conv_kernel_size, 0)) if is_first else torch.cat([self.convolution, inputs], -1)
        self.convolution = inputs[..., -conv_kernel_size:].clone()
        return inputs

    def update_recurrent_state(self, state: Tensor, layer: int) -> None:
        self.recurrent = state


class LinearAttentionCache:
    """One layer's inputs at every node, and its states at the nodes that are likely to be continued.

    A state is far larger than a node's keys and values, so a branch that starts inside a segment replays this
    layer over its path. Every other layer still computes the shared prefix once.
    """

    def __init__(self) -> None:
        self._inputs = RowBuffer()
        self._states: dict[int, _State] = {}

    def run(self, forward: Callable, batch: NodeBatch, hidden: Hidden) -> Hidden:
        inputs, path_ends = self._inputs.append(hidden), batch.path_lengths.cumsum()
        tips = batch.nodes[batch.path_slots[path_ends - 1]].tolist()
        parent_nodes = batch.nodes[batch.path_slots[path_ends - batch.segment_lengths - 1]]
        parents = np.where(batch.path_lengths > batch.segment_lengths, parent_nodes, -1).tolist()
        if len(hidden) == len(tips) and all(parent in self._states for parent in parents):
            state = _State(
                torch.cat([self._states[parent].convolution for parent in parents]),
                torch.cat([self._states[parent].recurrent for parent in parents]),
            )
            output = forward(hidden[:, None], cache_params=state)[:, 0]
            states = map(_State, state.convolution.split(1), state.recurrent.split(1), strict=True)
            self._states |= dict(zip(tips, states, strict=True))
        else:
            outputs = []
            for segment, (parent, tip, end) in enumerate(zip(parents, tips, path_ends, strict=True)):
                state = _State(**vars(self._states.get(parent, _State())))
                new_count = batch.segment_lengths[segment]
                length = batch.path_lengths[segment] if state.recurrent is None else new_count
                slots = move_to_device(batch.path_slots[end - length : end], hidden.device)
                outputs.append(forward(inputs[slots][None], cache_params=state)[0, -new_count:])
                if batch.reads_tips or tip == tips[-1]:
                    self._states[tip] = state
            output = torch.cat(outputs)
        for parent in parents:
            self._states.pop(parent, None)
        return output

    def select(self, slots: Int[Tensor, " kept"], nodes: Int[np.ndarray, " kept"]) -> None:
        self._inputs.select(slots)
        self._states = {node: state for node, state in self._states.items() if node in nodes}
