"""Extracted features, read from the cache's shards in the examples' order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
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
from halluscope.model.engine.batching import concatenate_ranges, plan_batches
from halluscope.model.engine.cache import Location, Shard
from halluscope.model.reducers import Last, Max, Mean, Reducer
from halluscope.model.signals import Feature, Signal
from halluscope.model.tokens import Tokens

RESID_MEAN = Feature(Signal("resid_post"), Mean())
LOOKBACK = Feature(Signal("lookback"), Mean())
_STORED_REDUCERS = (Mean(), Max(), Last())
_TRANSFORM_TOKENS = 2**12


class Column(NamedTuple):
    """What the cache stores of a signal, as one tensor for each layer. No reducer means every token."""

    signal: Signal
    reducer: Reducer | None

    def get_tensor_name(self, layer: int) -> str:
        signal = self.signal
        reduction = type(self.reducer).__name__ if self.reducer else "tokens"
        parts = [signal.kind, str(layer), reduction if signal.position == "answer" else signal.position]
        return ".".join([*parts, signal.intervention.key] if signal.intervention else parts)


def get_columns(feature: Feature) -> list[Column]:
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
        columns = get_columns(feature)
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
        return (
            values
            if column.reducer is None
            else values.repeat_interleave(torch.from_numpy(self.lengths), dim=0)
        )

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
