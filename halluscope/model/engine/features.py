"""Computes the features that a cache lacks, and reads them from its shards in the examples' order."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from halluscope.errors import InputError
from halluscope.model.architecture import Architecture
from halluscope.model.engine.backend import Backend
from halluscope.model.engine.batching import plan_batches, retry_with_half_budget
from halluscope.model.engine.cache import FeatureCache, Location, Shard, compute_text_key
from halluscope.model.engine.prefix_tree import NodePath, concatenate_ranges
from halluscope.model.engine.runners import PrefixCache
from halluscope.model.engine.session import Session, get_default_budget, traverse
from halluscope.model.hooks import Intervention
from halluscope.model.signals import Feature, Last, Max, Mean, Reducer, Signal
from halluscope.model.tokens import Tokens
from halluscope.progress import track_progress

RESID_MEAN = Feature(Signal("resid_post"), Mean())
LOOKBACK = Feature(Signal("lookback"), Mean())
_STORED_REDUCERS = (Mean(), Max(), Last())
_TRANSFORM_TOKENS = 2**12
_SHARD_BYTES, _SHARD_TOKENS = 2**26, 2**13


class Column(NamedTuple):
    """What the cache stores of a signal, as one tensor for each layer. No reducer means every token."""

    signal: Signal
    reducer: Reducer | None

    def get_tensor_name(self, layer: int) -> str:
        signal = self.signal
        reduction = type(self.reducer).__name__ if self.reducer else "tokens"
        parts = [signal.kind, str(layer), reduction if signal.position == "answer" else signal.position]
        return ".".join([*parts, signal.intervention.key] if signal.intervention else parts)


RequiredTensors = dict[str, tuple[Column, int]]  # the column and the layer of each tensor, by its name


def _get_columns(feature: Feature) -> list[Column]:
    """A transform may change between fits, so its inputs are stored token by token."""
    reducer = feature.reducer if feature.transform is None and feature.reducer in _STORED_REDUCERS else None
    return [Column(signal, reducer if signal.position == "answer" else Last()) for signal in feature.signals]


@dataclass(frozen=True, eq=False, repr=False)
class Features:
    """A row for each example, in order. `features[feature]` gives a float32 tensor."""

    tokens: Sequence[Tokens]
    architecture: Architecture
    locations: Sequence[list[Location]]

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"Features({len(self)} examples, {self.lengths.sum()} answer tokens)"

    @cached_property
    def lengths(self) -> Int[np.ndarray, " example"]:
        """The token count of each answer."""
        return np.array([tokens.answer_length for tokens in self.tokens], dtype=np.int64)

    @cached_property
    def resid_mean(self) -> Float[Tensor, "example layer d_model"]:
        """Each layer's `resid_post`, averaged over the answer."""
        return self[RESID_MEAN]

    @cached_property
    def lookback(self) -> Float[Tensor, "example layer head"]:
        """Each head's lookback ratio, averaged over the answer."""
        return self[LOOKBACK]

    @cached_property
    def pooled(self) -> Float[Tensor, "example pooled"]:
        """The last four layers of `resid_mean`, concatenated."""
        last_four = Feature(Signal("resid_post", range(self.architecture.n_layers)[-4:]), Mean())
        return rearrange(self[last_four], "example layer d_model -> example (layer d_model)")

    def take(self, rows: Sequence[int] | np.ndarray) -> Features:
        """Return the features of the examples at `rows`."""
        return Features([self.tokens[i] for i in rows], self.architecture, [self.locations[i] for i in rows])

    def split_batches(self, token_count: int) -> Iterator[Features]:
        """Yield consecutive examples, about `token_count` answer tokens at a time."""
        return map(self.take, plan_batches(self.lengths, token_count))

    def __getitem__(self, feature: Feature) -> Float[Tensor, "row *shape"]:
        columns = _get_columns(feature)
        if feature.reducer is not None and all(signal.position == "prompt_end" for signal in feature.signals):
            values = feature.compute_token_values(list(map(self._read_column, columns)))  # needs no answer
            return torch.stack([feature.reducer(row) for row in values.split(1)])
        if feature.transform is None and columns[0].reducer == feature.reducer:
            return self._read_column(columns[0])
        parts = []
        for batch in self.split_batches(_TRANSFORM_TOKENS):
            values = feature.compute_token_values(list(map(batch._read_tokens, columns)))
            answers = values.split(batch.lengths.tolist())
            parts.append(torch.stack(list(map(feature.reducer, answers))) if feature.reducer else values)
        return torch.cat(parts)

    @cached_property
    def _rows_by_shard(self) -> dict[Shard, Int[np.ndarray, "2 held"]]:
        """Which examples each shard holds, and at which of its indices."""
        pairs = defaultdict(list)
        for example, locations in enumerate(self.locations):
            for shard, index in locations:
                pairs[shard].append((example, index))
        return {shard: np.array(held).T for shard, held in pairs.items()}

    def _read_tokens(self, column: Column) -> Float[Tensor, "token layer unit"]:
        values = self._read_column(column)
        if column.reducer is None:
            return values
        return values.repeat_interleave(torch.from_numpy(self.lengths), dim=0)

    def _read_column(self, column: Column) -> Float[Tensor, "row layer unit"]:
        names = [column.get_tensor_name(layer) for layer in column.signal.get_layers(self.architecture)]
        is_found = np.zeros((len(names), len(self)), dtype=bool)
        row_count = len(self) if column.reducer else int(self.lengths.sum())
        starts, result = self.lengths.cumsum() - self.lengths, None
        for shard, (examples, indices) in self._rows_by_shard.items():
            if shard.names.isdisjoint(names):
                continue
            source_rows, target_rows = indices, examples
            if column.reducer is None:
                source_rows = concatenate_ranges(shard.starts[indices], self.lengths[examples])
                target_rows = concatenate_ranges(starts[examples], self.lengths[examples])
            with shard.open() as get_tensor:
                for position, name in enumerate(names):
                    if name in shard.names:
                        values = get_tensor(name).index_select(0, torch.from_numpy(source_rows)).float()
                        if result is None:
                            result = torch.empty(row_count, len(names), values.shape[1])
                        result[:, position].index_copy_(0, torch.from_numpy(target_rows), values)
                        is_found[position, examples] = True
        if result is None or not is_found.all():
            missing = names[is_found.all(1).argmin()]
            raise InputError(f"{missing} was not extracted. Pass its feature to `extract`.")
        return result


class ShardBuilder:
    """Collects the reduced columns of finished texts on the device, and moves them to a cache together."""

    def __init__(self, backend: Backend, cache: FeatureCache, columns: Sequence[Column]) -> None:
        self.backend, self._cache, self.columns = backend, cache, columns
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
            if reducer is None:
                return session.gather(signal, np.concatenate(answers))
            return session.reduce(signal, reducer, answers)

        self._parts.append([read(*column) for column in self.columns])
        self.texts += texts

    def flush(self) -> Shard:
        tensors: dict[str, Tensor] = {}
        for column, parts in zip(self.columns, zip(*self._parts, strict=True), strict=True):
            by_layer = torch.cat([values.transpose(0, 1) for values in parts], dim=1)
            self.backend.check_finite(by_layer, column.signal.kind)
            names = map(column.get_tensor_name, column.signal.get_layers(self.backend.architecture))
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
    """Compute the features that `cache` lacks, in passes of `budget` tokens."""
    keys = list(map(compute_text_key, texts))
    locations = cache.locate(keys)
    distinct = dict(zip(keys, zip(texts, locations, strict=True), strict=True))
    for required in get_required_tensors(features, backend.architecture).values():
        pending, columns = _find_missing(distinct.values(), required)
        if pending:
            for shard in _compute_shards(ShardBuilder(backend, cache, columns), pending, budget, prefixes):
                for index, key in enumerate(shard.keys):
                    distinct[key][1].append((shard, index))
    return Features(texts, backend.architecture, locations)


def get_required_tensors(
    features: Sequence[Feature], architecture: Architecture
) -> dict[Intervention | None, RequiredTensors]:
    """Return what a cache must hold for `features`, grouped by the forward pass that computes it."""
    required: dict[Intervention | None, RequiredTensors] = defaultdict(dict)
    for column in dict.fromkeys(column for feature in features for column in _get_columns(feature)):
        for layer in column.signal.get_layers(architecture):
            required[column.signal.intervention][column.get_tensor_name(layer)] = (column, layer)
    return required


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
    located_texts: Collection[tuple[Tokens, list[Location]]], required: RequiredTensors
) -> tuple[list[Tokens], list[Column]]:
    """Return the texts that lack any of the tensors, and the columns that any of them lacks."""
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
    builder: ShardBuilder, texts: Sequence[Tokens], budget: int | None, prefixes: PrefixCache | None
) -> list[Shard]:
    """All columns of `builder` have the same intervention."""
    backend, signals = builder.backend, [column.signal for column in builder.columns]
    edits = signals[0].intervention.hooks if signals[0].intervention else ()
    layouts = backend.select_layout({len(text.ids) for text in texts}, edits)
    remaining = dict.fromkeys(texts)
    shards: list[Shard] = []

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
