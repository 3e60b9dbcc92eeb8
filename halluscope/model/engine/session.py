"""Runs a growing prefix tree through the model, a token budget at a time, and reduces its signals."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from halluscope.model.engine.backend import TREE_LAYOUTS, Backend, Layout
from halluscope.model.engine.batching import Indices, RowBuffer, get_pass_budget, move_to_device, plan_batches
from halluscope.model.engine.overlap import compute_overlap
from halluscope.model.engine.prefix_tree import ROOT, NodeBatch, NodePath, PrefixTree, sort_depth_first
from halluscope.model.engine.runners import SIDE_SUMS, Captured, PrefixCache, create_runner
from halluscope.model.hooks import Hooks
from halluscope.model.signals import Last, Max, Reducer, Signal
from halluscope.model.tokens import ANSWER, Tokens

Values = Float[Tensor, "row layer unit"]
Segments = list[tuple[int, int, int]]  # each is a text's index, and a range of its positions

_CPU_LOGIT_ROWS, _GPU_LOGIT_ROWS = 256, 2048
# The kind that is stored for each kind of signal, where the two differ.
_STORED_KINDS = {"lookback": SIDE_SUMS, "lookback_own": SIDE_SUMS, "likelihood": "final"}


class Session:
    """Add text to `tree`, `run` it, read its signals, and `prune` what no later text continues.

    Hooks are on the model only inside `run`.

    Args:
        edits: Hooks under which the model runs.
        for_generation: Whether the last node of every segment may be sampled from.
    """

    def __init__(
        self,
        backend: Backend,
        signals: Sequence[Signal],
        layout: Layout,
        edits: Hooks = (),
        *,
        for_generation: bool = False,
    ) -> None:
        self.backend, self.layout, self.tree = backend, layout, PrefixTree()
        self._for_generation, self._device = for_generation, backend.device
        layers = defaultdict(set)
        for signal in signals:
            kind = _STORED_KINDS.get(signal.kind, signal.kind)
            layers[kind].update(signal.get_layers(backend.architecture))
        self._layers = {kind: sorted(indices) for kind, indices in layers.items()}
        captures = {(kind, layer) for kind in layers.keys() - {"overlap"} for layer in layers[kind]}
        self.runner = create_runner(backend, layout, captures, edits)
        self._needs_likelihood = any(s.kind == "likelihood" and s.position == "answer" for s in signals)
        self._read_nodes = self._read_parents = ROOT  # of the rows in `_values`
        self._values: dict[str, RowBuffer] = defaultdict(RowBuffer)
        self._last_prediction: tuple[Indices, Tensor] = (ROOT, torch.zeros(0))

    def run(self, *, with_gradients: bool = False) -> None:
        """Run one forward pass over the nodes that were added since the last."""
        if not self.tree.pending:
            return
        batch = self.tree.take_batch(self._for_generation)
        with torch.set_grad_enabled(with_gradients):
            captured = self.runner.run(batch) if self.runner.captures else {}
            if len(batch.read_rows):
                self._store(batch, captured)

    def _store(self, batch: NodeBatch, captured: Captured) -> None:
        parents = batch.get_read_parents()
        self._read_nodes = np.concatenate([self._read_nodes, batch.nodes[batch.first_slot + batch.read_rows]])
        self._read_parents = np.concatenate([self._read_parents, parents])
        for kind, layers in self._layers.items():
            self._values[kind].append(self._compute_values(kind, layers, batch, captured))
        if self._needs_likelihood:
            self._values["likelihood"].append(self._compute_answer_likelihood(batch, parents))

    def gather(self, signal: Signal, nodes: Indices) -> Values:
        """Return a signal at answer tokens or, if its position is "prompt_end", at the ends of prompts."""
        if signal.kind == "likelihood" and signal.position == "prompt_end":
            return self._compute_likelihood(nodes, None)
        values, rows = self._locate(signal, nodes)
        return self._select_layers(signal, values.index_select(0, rows))

    def reduce(self, signal: Signal, reducer: Reducer, answers: Sequence[NodePath]) -> Values:
        """Return the `Mean`, `Max` or `Last` of a signal over the nodes of each answer."""
        if isinstance(reducer, Last):
            return self.gather(signal, np.array([answer[-1] for answer in answers]))
        nodes, lengths = np.concatenate(answers), np.array(list(map(len, answers)))
        if isinstance(reducer, Max):
            values = self.gather(signal, nodes)
            answer_indices = move_to_device(np.repeat(np.arange(len(answers)), lengths), self._device)
            peaks = values.new_full((len(answers), *values.shape[1:]), -torch.inf)
            return peaks.scatter_reduce_(0, answer_indices[:, None, None].expand_as(values), values, "amax")
        values, rows = self._locate(signal, nodes)
        offsets = move_to_device(lengths.cumsum() - lengths, self._device)
        means = embedding_bag(rows, values.flatten(1).float(), offsets, mode="mean")
        return self._select_layers(signal, means.view(len(answers), *values.shape[1:]))

    def compute_logits(self, nodes: Indices) -> Float[Tensor, "node vocab"]:
        """Return the logits after each of the sorted nodes. Sampling and likelihood share the last result."""
        known_nodes, logits = self._last_prediction
        if np.array_equal(nodes, known_nodes):
            return logits
        if np.isin(nodes, known_nodes).all():
            return logits[move_to_device(known_nodes.searchsorted(nodes), self._device)]
        rows = move_to_device(self._read_nodes.searchsorted(nodes), self._device)
        final = self._values["final"].rows[rows, 0]
        with torch.set_grad_enabled(final.requires_grad):
            logits = self.backend.compute_logits(final, self.layout == "fused")
        logits = logits.to(self._device, torch.float32)
        if self._for_generation:
            self._last_prediction = (nodes, logits)
        return logits

    def prune(self, paths: Sequence[NodePath]) -> None:
        """Drop every node that is on none of `paths`."""
        node_count = len(self.tree.nodes)
        slots = self.tree.prune(paths)
        if len(slots) < node_count:
            self.runner.prune(slots, self.tree.nodes)
            rows = np.flatnonzero(np.isin(self._read_nodes, self.tree.nodes))
            self._read_nodes, self._read_parents = self._read_nodes[rows], self._read_parents[rows]
            for buffer in self._values.values():
                buffer.select(move_to_device(rows, self._device))

    def _compute_values(self, kind: str, layers: list[int], batch: NodeBatch, captured: Captured) -> Values:
        if kind == "overlap":
            overlap = compute_overlap(batch, self.backend.token_classes)
            return move_to_device(overlap[:, None].astype(np.float32), self._device)
        by_layer = [captured.pop((kind, layer)) for layer in layers]
        values = torch.stack(list(map(self._pad_heads, by_layer)) if kind == "z" else by_layer, dim=1)
        return compute_lookback(values, batch) if kind == SIDE_SUMS else values.flatten(2)

    def _pad_heads(self, z: Float[Tensor, "row *unit"]) -> Float[Tensor, "row unit"]:
        """Heads differ in width between the layers of some models. The narrower ones get zeros."""
        head_count, d_head = self.backend.architecture.n_heads, self.backend.architecture.d_head
        z = z.flatten(1)
        if z.shape[1] == head_count * d_head:
            return z
        return pad(z.unflatten(1, (head_count, -1)), (0, d_head - z.shape[1] // head_count)).flatten(1)

    def _locate(self, signal: Signal, nodes: Indices) -> tuple[Values, Tensor]:
        """Return the stored values of the signal's kind, and the row of each node among them."""
        rows = self._read_nodes.searchsorted(nodes)
        if signal.kind == "lookback" and signal.position == "answer":
            rows = self._read_nodes.searchsorted(self._read_parents[rows])
        kind = signal.kind if signal.kind == "likelihood" else _STORED_KINDS.get(signal.kind, signal.kind)
        return self._values[kind].rows, move_to_device(rows, self._device)

    def _select_layers(self, signal: Signal, values: Values) -> Values:
        layers = signal.get_layers(self.backend.architecture)
        stored = self._layers[_STORED_KINDS.get(signal.kind, signal.kind)]
        if layers == stored:
            return values
        return values.index_select(1, move_to_device(np.searchsorted(stored, layers), self._device))

    def _compute_answer_likelihood(self, batch: NodeBatch, parents: Indices) -> Float[Tensor, "read_row 1 2"]:
        slots = batch.first_slot + batch.read_rows
        rows = np.flatnonzero(batch.roles[slots] == ANSWER)
        result = torch.zeros(len(slots), 1, 2, device=self._device)
        if len(rows):
            likelihood = self._compute_likelihood(parents[rows], batch.token_ids[slots[rows]])
            result.index_copy_(0, move_to_device(rows, self._device), likelihood)
        return result

    def _compute_likelihood(self, nodes: Indices, next_ids: Indices | None) -> Float[Tensor, "node 1 2"]:
        """The surprisal of each next token, or of the likeliest if None, and the entropy after each node."""
        parts, chunk_size = [], _CPU_LOGIT_ROWS if self._device.type == "cpu" else _GPU_LOGIT_ROWS
        for rows in plan_batches(np.ones_like(nodes), chunk_size):
            distinct_nodes, inverse = np.unique(nodes[rows], return_inverse=True)
            log_probs = self.compute_logits(distinct_nodes).log_softmax(-1)
            indices = move_to_device(inverse, self._device)
            if next_ids is None:
                chosen = log_probs.amax(-1)[indices]
            else:
                chosen = log_probs[indices, move_to_device(next_ids[rows], self._device)]
            probs = log_probs.exp()
            entropy = -(probs * log_probs if probs.requires_grad else probs.mul_(log_probs)).nansum(-1)
            parts.append(torch.stack([-chosen, entropy[indices]], dim=1))
        return torch.cat(parts)[:, None]


def compute_lookback(
    side_sums: Float[Tensor, "read_row layer head 2"], batch: NodeBatch
) -> Float[Tensor, "read_row layer head"]:
    """ratio = A_context / (A_context + A_new), where each A is a row's mean attention over that side."""
    counts = move_to_device(batch.count_read_sides().clip(1).astype(np.float32), side_sums.device)
    context, new = (side_sums / rearrange(counts, "row side -> row 1 1 side")).unbind(-1)
    return context / (context + new).clamp(min=torch.finfo(torch.float32).tiny)


def get_default_budget(backend: Backend, signals: Sequence[Signal]) -> int:
    """Return the token count of a forward pass that reads `signals`."""
    return get_pass_budget(backend.device, estimate_bytes_per_token(backend, signals))


def estimate_bytes_per_token(backend: Backend, signals: Sequence[Signal]) -> int:
    """Estimate what a session retains for a token: keys, values, and its signals with a float32 copy."""
    architecture = backend.architecture
    wide_signals = [signal for signal in signals if "lookback" not in signal.kind]
    read_layers = {(signal.kind, i) for signal in wide_signals for i in signal.get_layers(architecture)}
    kv_heads = getattr(backend.config, "num_key_value_heads", None) or architecture.n_heads
    cache_values = 2 * architecture.n_layers * kv_heads * architecture.d_head
    return backend.dtype.itemsize * (cache_values + 2 * len(read_layers) * architecture.d_model)


def traverse(
    sessions: Sequence[Session],
    texts: Sequence[Tokens],
    budget: int,
    prefixes: PrefixCache | None,
    *,
    prune: bool = True,
) -> Iterator[dict[int, NodePath]]:
    """Run `texts` through sessions of one layout. Yield the paths that each pass completes, by text index.

    With `prune`, a text's signals can be read only until the next pass.
    """
    layout, path = sessions[0].layout, ROOT
    if prefixes and len(sessions) == 1:
        path = prefixes.restore(sessions[0].runner, sessions[0].tree, texts, budget)
    if layout in TREE_LAYOUTS:
        passes = _plan_tree_passes(texts, budget, len(path))
    else:
        passes = _plan_padded_passes(texts, 1 if layout == "single" else budget)
    for segments in passes:
        finished = {}
        for index, start, end in segments:
            path = [session.tree.add_text(path[:start], texts[index], end) for session in sessions][0]
            if end == len(texts[index].ids):
                finished[index] = path
        for session in sessions:
            session.run()
        if finished:
            yield finished
        for session in sessions if prune else ():
            session.prune([path] if layout in TREE_LAYOUTS else [])


def _plan_tree_passes(texts: Sequence[Tokens], budget: int, prefix_length: int) -> Iterator[Segments]:
    """Fill each pass with the next nodes in depth-first order."""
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


def _plan_padded_passes(texts: Sequence[Tokens], budget: int) -> Iterator[Segments]:
    """Batch whole texts of similar length."""
    lengths = np.array([len(text.ids) for text in texts])
    order = np.argsort(-lengths, kind="stable")
    for batch in plan_batches(lengths[order], budget):
        yield [(index, 0, lengths[index]) for index in order[batch].tolist()]
