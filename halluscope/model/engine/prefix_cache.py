"""The keys and values of recent system prompts and passages, which later calls need not compute again."""

from collections.abc import Sequence

import numpy as np
import torch

from halluscope.model.engine.backend import Backend
from halluscope.model.engine.prefix_tree import ROOT, NodePath, PrefixTree
from halluscope.model.engine.runners import FusedRunner, KeysAndValues, Runner
from halluscope.model.tokens import PROMPT_END, Tokens

MEMORY_LIMIT = 2**29  # bytes on the model's device; the least recently used prefixes are evicted first


class PrefixCache:
    """The prefixes of one exact model.

    A prefix runs in passes of its own, and ends at one of `Tokens.prefix_ends`, whether or not it is cached.
    So earlier calls change no result, not even its rounding.
    """

    def __init__(self) -> None:
        self._entries: dict[bytes, KeysAndValues] = {}

    def restore(self, runner: Runner, tree: PrefixTree, texts: Sequence[Tokens], budget: int) -> NodePath:
        """Put the longest prefix that all `texts` share into an empty runner and tree. Return its path."""
        backend, first = runner.backend, texts[0]
        is_recurrent = len(backend.architecture.attention_layers) < backend.architecture.n_layers
        layer_count = max((layer + (kind != "resid_pre") for kind, layer in runner.captures), default=0)
        if not isinstance(runner, FusedRunner) or runner.edits or is_recurrent or not layer_count:
            return ROOT
        ends = [
            end
            for end in first.prefix_ends
            if first.roles[:end].max() < PROMPT_END  # a cached row has no signals to read
            if all(np.array_equal(text.sort_key[:end], first.sort_key[:end]) for text in texts)
        ]
        with backend.lock, torch.no_grad():
            return self._restore(runner, tree, first, ends, layer_count, budget)

    def _restore(
        self,
        runner: FusedRunner,
        tree: PrefixTree,
        text: Tokens,
        ends: list[int],
        layer_count: int,
        budget: int,
    ) -> NodePath:
        if not ends:
            return ROOT
        key = text.sort_key[: ends[-1]].tobytes()
        entry = self._entries.pop(key, [])
        if len(entry) < layer_count:
            entry = self._compute(runner.backend, text, ends, layer_count, budget)
        if _count_bytes(entry) <= MEMORY_LIMIT:
            self._entries[key] = entry
        while sum(map(_count_bytes, self._entries.values())) > MEMORY_LIMIT:
            del self._entries[next(iter(self._entries))]
        path = tree.add(ROOT, text.ids.numpy()[: ends[-1]], text.roles[: ends[-1]])
        runner.restore(tree.take_batch(), entry[:layer_count])
        return path

    def _compute(
        self, backend: Backend, text: Tokens, ends: list[int], layer_count: int, budget: int
    ) -> KeysAndValues:
        runner, tree = FusedRunner(backend, {("z", layer_count - 1)}, ()), PrefixTree()
        path = self._restore(runner, tree, text, ends[:-1], layer_count, budget)
        for start in range(len(path), ends[-1], budget):
            positions = slice(start, min(start + budget, ends[-1]))
            path = tree.add(path, text.ids.numpy()[positions], text.roles[positions])
            runner.run(tree.take_batch())
        return runner.copy_keys_and_values()


def _count_bytes(entry: KeysAndValues) -> int:
    return sum(keys.nbytes + values.nbytes for keys, values in entry)
