"""A prefix tree of tokens, whose new nodes make up the next forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from halluscope.model.engine.batching import Indices
from halluscope.model.tokens import CONTEXT, CUE, PROMPT_END, Tokens

Integers = Sequence[int] | np.ndarray
NodePath = Int[np.ndarray, " pos"]  # a text, as the ids of its nodes from the root
ROOT: NodePath = np.zeros(0, dtype=np.int64)


@dataclass(eq=False)
class NodeBatch:
    """The nodes of one forward pass. They form segments, each of which extends a path.

    A slot is a node's index among all nodes of the tree, and in the KV cache. The new nodes have the last
    slots. A row is a node's index among the new ones.
    """

    nodes: Int[np.ndarray, " slot"]
    token_ids: Int[np.ndarray, " slot"]
    roles: Int[np.ndarray, " slot"]
    path_slots: Int[np.ndarray, " entry"]  # each segment's path from the root, concatenated
    path_lengths: Int[np.ndarray, " segment"]
    segment_lengths: Int[np.ndarray, " segment"]
    reads_tips: bool  # whether the last node of each segment is read, whatever its role

    def __post_init__(self) -> None:
        lengths = self.segment_lengths
        self.first_slot = len(self.nodes) - int(lengths.sum())
        self.path_starts: Int[np.ndarray, " segment"] = self.path_lengths.cumsum() - self.path_lengths
        self.segments: Int[np.ndarray, " row"] = np.repeat(np.arange(len(lengths)), lengths)
        self.positions: Int[np.ndarray, " row"] = concatenate_ranges(self.path_lengths - lengths, lengths)
        # A row is read if it is an answer token, or predicts one.
        self.is_read: Bool[np.ndarray, " row"] = self.roles[self.first_slot :] >= PROMPT_END
        self.is_read[lengths.cumsum() - 1] |= self.reads_tips
        self.read_rows: Indices = np.flatnonzero(self.is_read)
        self._read_entries = (self.path_starts[self.segments] + self.positions)[self.read_rows]
        # Whether a node counts as context, and whether as new text, in a lookback ratio.
        self.sides: Bool[np.ndarray, "slot 2"] = np.stack([self.roles == CONTEXT, self.roles >= CUE], axis=1)

    def get_read_parents(self) -> Int[np.ndarray, " read_row"]:
        """Return the parent node of each read row. That of a root is meaningless."""
        return self.nodes[self.path_slots[self._read_entries - 1]]

    def count_read_sides(self) -> Int[np.ndarray, "read_row 2"]:
        """Count the context tokens and the new-text tokens on the path to each read row."""
        totals = np.concatenate([[[0, 0]], self.sides[self.path_slots].cumsum(0)])
        return totals[self._read_entries + 1] - totals[self.path_starts[self.segments[self.read_rows]]]


class PrefixTree:
    """Nodes get increasing ids as they are added, and keep them when other nodes are pruned."""

    def __init__(self) -> None:
        self.nodes, self.token_ids, self.roles = ROOT, ROOT, ROOT
        self.pending: list[tuple[NodePath, Integers, Integers]] = []  # the segments of the next batch
        self._next_node = 0

    def add_text(self, path: NodePath, text: Tokens, end: int | None = None) -> NodePath:
        """Extend `path`, which holds a prefix of `text`, up to position `end`."""
        return self.add(path, text.ids.numpy()[len(path) : end], text.roles[len(path) : end])

    def add(self, path: NodePath, token_ids: Integers, roles: Integers) -> NodePath:
        """Append a segment of tokens to `path`, and return the longer path."""
        if len(token_ids):
            path = np.concatenate([path, np.arange(self._next_node, self._next_node + len(token_ids))])
            self._next_node += len(token_ids)
            self.pending.append((path, token_ids, roles))
        return path

    def take_batch(self, reads_tips: bool = False) -> NodeBatch:
        """Return the nodes that were added since the last batch."""
        paths, token_ids, roles = zip(*self.pending, strict=True)
        segment_lengths, self.pending = np.array(list(map(len, token_ids))), []
        new_nodes = np.arange(self._next_node - segment_lengths.sum(), self._next_node)
        self.nodes = np.concatenate([self.nodes, new_nodes])
        self.token_ids = np.concatenate([self.token_ids, *token_ids])
        self.roles = np.concatenate([self.roles, *roles])
        slots, lengths = self.find_slots(np.concatenate(paths)), np.array(list(map(len, paths)))
        return NodeBatch(self.nodes, self.token_ids, self.roles, slots, lengths, segment_lengths, reads_tips)

    def find_slots(self, nodes: Indices) -> Indices:
        is_unpruned = len(self.nodes) == self._next_node
        return nodes if is_unpruned else self.nodes.searchsorted(nodes)

    def prune(self, paths: Sequence[NodePath]) -> Indices:
        """Drop every node that is on none of `paths`, and return the previous slots of the others."""
        slots = self.find_slots(np.unique(np.concatenate([ROOT, *paths])))
        self.nodes, self.token_ids, self.roles = self.nodes[slots], self.token_ids[slots], self.roles[slots]
        return slots


def sort_depth_first(texts: Sequence[Tokens]) -> tuple[Indices, Int[np.ndarray, " text"]]:
    """Return the texts' indices in depth-first order, and how many tokens each shares with the previous."""
    order = sorted(range(len(texts)), key=lambda index: texts[index].sort_key.tobytes())
    shared_lengths, previous = [], ROOT
    for index in order:
        key = texts[index].sort_key
        length = min(len(key), len(previous))
        differences = np.flatnonzero(key[:length] != previous[:length])
        shared_lengths.append(differences[0] if len(differences) else length)
        previous = key
    return np.array(order, dtype=np.int64), np.array(shared_lengths, dtype=np.int64)


def concatenate_ranges(starts: Int[np.ndarray, " range"], lengths: Int[np.ndarray, " range"]) -> Indices:
    """Return `arange(start, start + length)` for every range, concatenated."""
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
