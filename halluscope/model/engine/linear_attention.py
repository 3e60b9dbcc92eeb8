"""Linear attention over a prefix tree: recurrent states where they exist, and replay where they do not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from halluscope.model.engine.batching import RowBuffer, move_to_device
from halluscope.model.engine.prefix_tree import NodeBatch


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

    def run(
        self, forward: Callable, batch: NodeBatch, hidden: Float[Tensor, "row d_model"]
    ) -> Float[Tensor, "row d_model"]:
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
