"""Computes the features that a cache lacks."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from halluscope.model.architecture import Architecture
from halluscope.model.engine.backend import Backend
from halluscope.model.engine.batching import retry_with_half_budget
from halluscope.model.engine.cache import FeatureCache, Location, Shard, compute_text_key
from halluscope.model.engine.features import Column, Features, get_columns
from halluscope.model.engine.prefix_cache import PrefixCache
from halluscope.model.engine.prefix_tree import NodePath
from halluscope.model.engine.session import Session, get_default_budget
from halluscope.model.engine.traversal import traverse
from halluscope.model.reducers import Reducer
from halluscope.model.signals import Feature, Signal
from halluscope.model.tokens import Tokens
from halluscope.progress import track_progress

_SHARD_BYTES, _SHARD_TOKENS = 2**26, 2**13


class ShardBuilder:
    """Collects the reduced columns of finished texts on the device, and moves them to a cache together."""

    def __init__(self, backend: Backend, cache: FeatureCache, columns: Sequence[Column]) -> None:
        self._backend, self._cache, self._columns = backend, cache, columns
        self.texts: list[Tokens] = []
        self._parts: list[list[Tensor]] = []

    @property
    def is_full(self) -> bool:
        byte_count = sum(values.nbytes for part in self._parts for values in part)
        return byte_count >= _SHARD_BYTES or sum(text.answer_length for text in self.texts) >= _SHARD_TOKENS

    def add(self, session: Session, texts: Sequence[Tokens], paths: Sequence[NodePath]) -> None:
        answers = [path[text.answer_start : len(text.ids)] for text, path in zip(texts, paths, strict=True)]
        prompt_ends = np.array([path[text.answer_start - 1] for text, path in zip(texts, paths, strict=True)])

        def read(signal: Signal, reducer: Reducer | None) -> Tensor:
            if signal.position == "prompt_end":
                return session.gather(signal, prompt_ends)
            return (
                session.reduce(signal, reducer, answers)
                if reducer
                else session.gather(signal, np.concatenate(answers))
            )

        self._parts.append([read(*column) for column in self._columns])
        self.texts += texts

    def flush(self) -> Shard:
        tensors: dict[str, Tensor] = {}
        for column, parts in zip(self._columns, zip(*self._parts, strict=True), strict=True):
            by_layer = torch.cat([values.transpose(0, 1) for values in parts], dim=1)
            self._backend.check_finite(by_layer, column.signal.kind)
            names = map(column.get_tensor_name, column.signal.get_layers(self._backend.architecture))
            tensors |= dict(zip(names, by_layer.cpu(), strict=True))
        shard = self._cache.add(self.texts, tensors)
        self.texts, self._parts = [], []
        return shard


def extract_features(
    backend: Backend,
    cache: FeatureCache,
    texts: Sequence[Tokens],
    features: Sequence[Feature],
    budget: int | None,
    prefixes: PrefixCache | None = None,
) -> Features:
    keys = list(map(compute_text_key, texts))
    locations = cache.locate(keys)
    distinct = dict(zip(keys, zip(texts, locations, strict=True), strict=True))
    all_columns = list(dict.fromkeys(column for feature in features for column in get_columns(feature)))
    for intervention in dict.fromkeys(column.signal.intervention for column in all_columns):
        columns = [column for column in all_columns if column.signal.intervention == intervention]
        pending, missing_columns = _find_missing(distinct.values(), columns, backend.architecture)
        if pending:
            for shard in _compute_shards(backend, cache, pending, missing_columns, budget, prefixes):
                for index, key in enumerate(shard.keys):
                    distinct[key][1].append((shard, index))
    return Features(texts, backend.architecture, locations)


def merge_columns(columns_by_layer: Collection[tuple[Column, int]]) -> list[Column]:
    """Return one column for each kind, position and reducer, with the union of the layers."""
    layers = defaultdict(set)
    for (signal, reducer), layer in columns_by_layer:
        layers[signal.kind, signal.intervention, signal.position, reducer].add(layer)
    return [
        Column(Signal(kind, sorted(indices), intervention, position), reducer)
        for (kind, intervention, position, reducer), indices in layers.items()
    ]


def _find_missing(
    located_texts: Collection[tuple[Tokens, list[Location]]],
    columns: Sequence[Column],
    architecture: Architecture,
) -> tuple[list[Tokens], list[Column]]:
    """Return the texts that lack any of the columns, and the columns that any of them lacks."""
    required = {
        column.get_tensor_name(layer): (column, layer)
        for column in columns
        for layer in column.signal.get_layers(architecture)
    }
    texts_by_shards = defaultdict(list)
    for text, locations in located_texts:
        texts_by_shards[tuple(shard for shard, _ in locations)].append(text)
    pending, missing_names = [], set()
    for shards, texts in texts_by_shards.items():
        if names := set(required).difference(*(shard.names for shard in shards)):
            pending += texts
            missing_names |= names
    return pending, merge_columns([required[name] for name in sorted(missing_names)])


def _compute_shards(
    backend: Backend,
    cache: FeatureCache,
    texts: Sequence[Tokens],
    columns: Sequence[Column],
    budget: int | None,
    prefixes: PrefixCache | None,
) -> list[Shard]:
    """All `columns` have the same intervention."""
    signals = [column.signal for column in columns]
    edits = signals[0].intervention.hooks if signals[0].intervention else ()
    layouts = backend.select_layout({len(text.ids) for text in texts}, [name for name, _ in edits])
    builder, remaining, shards = ShardBuilder(backend, cache, columns), dict.fromkeys(texts), []

    def run_remaining(budget: int) -> None:
        for layout in sorted({layouts[len(text.ids)] for text in remaining}):
            batch = [text for text in remaining if layouts[len(text.ids)] == layout]
            session = Session(backend, signals, layout, edits)
            for finished in traverse([session], batch, budget, prefixes):
                builder.add(session, [batch[index] for index in finished], list(finished.values()))
                for index in finished:
                    del remaining[batch[index]]
                bar.update(len(finished))
                if builder.is_full:
                    shards.append(builder.flush())

    with track_progress(name="Extracting", total=len(texts), unit="answer") as bar:
        retry_with_half_budget(run_remaining, budget or get_default_budget(backend, signals))
    return [*shards, builder.flush()] if builder.texts else shards
