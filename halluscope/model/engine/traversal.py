"""Runs many texts through a session, a token budget at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from halluscope.model.engine.batching import plan_batches
from halluscope.model.engine.prefix_cache import PrefixCache
from halluscope.model.engine.prefix_tree import ROOT, NodePath, sort_depth_first
from halluscope.model.engine.session import Session
from halluscope.model.tokens import Tokens

Finished = dict[int, NodePath]  # the path of each text that a pass completed, by the text's index


def traverse(
    sessions: Sequence[Session],
    texts: Sequence[Tokens],
    budget: int,
    prefixes: PrefixCache | None,
    *,
    prune: bool = True,
) -> Iterator[Finished]:
    """Run `texts` through sessions of one layout, and yield after each pass that completes any.

    With `prune`, a text's signals can be read only until the next pass.
    """
    is_tree = sessions[0].layout in ("fused", "masked")
    path = ROOT
    if prefixes and len(sessions) == 1:
        path = prefixes.restore(sessions[0].runner, sessions[0].tree, texts, budget)
    for segments in (
        _plan_tree_passes(texts, budget, len(path))
        if is_tree
        else _plan_padded_passes(sessions[0], texts, budget)
    ):
        finished = {}
        for index, start, end in segments:
            token_ids, roles = texts[index].ids.numpy()[start:end], texts[index].roles[start:end]
            path = [session.tree.add(path[:start], token_ids, roles) for session in sessions][0]
            if end == len(texts[index].ids):
                finished[index] = path
        for session in sessions:
            session.run()
        if finished:
            yield finished
        for session in sessions if prune else ():
            session.prune([path] if is_tree else [])


def _plan_tree_passes(
    texts: Sequence[Tokens], budget: int, prefix_length: int
) -> Iterator[list[tuple[int, int, int]]]:
    """Fill each pass with the next nodes in depth-first order. A segment is a text and a range of it."""
    order, shared_lengths = sort_depth_first(texts)
    shared_lengths[0] = prefix_length  # already in the tree
    lengths = np.array([len(texts[index].ids) for index in order])
    node_ends = (lengths - shared_lengths).cumsum()  # each text's end, among the nodes in depth-first order
    node_starts, shifts = node_ends - (lengths - shared_lengths), lengths - node_ends
    for nodes in plan_batches(np.ones(node_ends[-1], dtype=np.int64), budget):
        first, stop = nodes[0], nodes[-1] + 1
        # A duplicate has no node of its own, and belongs to the pass that completes its original.
        last_rank = max(node_ends.searchsorted(stop, "right"), node_starts.searchsorted(stop))
        ranks = np.arange(node_ends.searchsorted(first, "right"), last_rank)
        starts = np.maximum(first, node_starts[ranks]) + shifts[ranks]
        ends = np.minimum(stop, node_ends[ranks]) + shifts[ranks]
        yield list(zip(order[ranks].tolist(), starts, ends, strict=True))


def _plan_padded_passes(
    session: Session, texts: Sequence[Tokens], budget: int
) -> Iterator[list[tuple[int, int, int]]]:
    """Batch whole texts of similar length."""
    lengths = np.array([len(text.ids) for text in texts])
    order = np.argsort(-lengths, kind="stable")
    for batch in plan_batches(lengths[order], 1 if session.layout == "single" else budget):
        yield [(index, 0, lengths[index]) for index in order[batch].tolist()]
