"""The feature cache: shards in memory, or memory-mapped in a directory."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Int
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from halluscope.errors import HalluscopeError
from halluscope.model.engine.batching import Indices
from halluscope.model.tokens import Tokens

MEMORY_LIMIT = 4 * 2**30  # bytes that a cache holds without a directory; the oldest shards are evicted first
_LAYOUT_VERSION = 2  # part of every directory's name: increase it when a stored feature changes meaning


def compute_text_key(tokens: Tokens) -> bytes:
    return hashlib.blake2b(tokens.sort_key.tobytes(), digest_size=16).digest()


@dataclass(frozen=True, eq=False)
class Shard:
    """Named tensors for some texts, with a row for each text or for each of their answer tokens."""

    keys: list[bytes]
    starts: Int[np.ndarray, " text"]  # each text's first row, in the tensors whose rows are tokens
    names: frozenset[str]
    source: dict[str, Tensor] | Path

    @contextmanager
    def open(self) -> Iterator[Callable[[str], Tensor]]:
        """Yield a function from a name to its tensor."""
        if isinstance(self.source, dict):
            yield self.source.__getitem__
            return
        try:
            with safe_open(self.source, "pt") as file:
                yield file.get_tensor
        except (OSError, SafetensorError) as error:
            raise HalluscopeError(
                f"The cache file {self.source} is missing or damaged. Extract the features again."
            ) from error

    @cached_property
    def memory_size(self) -> int:
        return sum(tensor.nbytes for tensor in self.source.values()) if isinstance(self.source, dict) else 0


Location = tuple[Shard, int]  # a shard, and a text's index in it


class FeatureCache:
    """The features of one exact model, which `digest` identifies. Texts are keyed by token ids and roles."""

    def __init__(self, digest: str = "", root: str | Path | None = None) -> None:
        self._directory = None
        if root is not None:
            self._directory = Path(root).expanduser().absolute() / f"v{_LAYOUT_VERSION}-{digest}"
        self._shards: dict[str, Shard] = {}

    def locate(self, keys: Sequence[bytes]) -> list[list[Location]]:
        """Return every location of each key. Equal keys share one list."""
        if self._directory is not None:
            self._rescan(self._directory)
        locations: dict[bytes, list[Location]] = {key: [] for key in keys}
        for shard in self._shards.values():
            for index, key in enumerate(shard.keys):
                if key in locations:
                    locations[key].append((shard, index))
        return [locations[key] for key in keys]

    def add(self, texts: Sequence[Tokens], tensors: dict[str, Tensor]) -> Shard:
        name, keys = f"{uuid.uuid4().hex}.safetensors", list(map(compute_text_key, texts))
        starts = np.cumsum([0, *(text.answer_length for text in texts[:-1])])
        path = self._directory and _write_shard(self._directory / name, keys, starts, tensors)
        shard = self._shards[name] = Shard(keys, starts, frozenset(tensors), path or tensors)
        while not path and sum(held.memory_size for held in self._shards.values()) > MEMORY_LIMIT:
            del self._shards[next(iter(self._shards))]
        return shard

    def _rescan(self, directory: Path) -> None:
        known, self._shards = self._shards, {}
        for path in sorted(directory.glob("*.safetensors")):
            try:
                with safe_open(path, "pt") as file:
                    self._shards[path.name] = known.get(path.name) or Shard(
                        keys=[key.tobytes() for key in file.get_tensor("keys").numpy()],
                        starts=file.get_tensor("starts").numpy().copy(),
                        names=frozenset(file.keys()),
                        source=path,
                    )
            except OSError, SafetensorError:  # truncated or deleted: its texts are computed again
                continue


def _write_shard(path: Path, keys: list[bytes], starts: Indices, tensors: dict[str, Tensor]) -> Path:
    """Write atomically: a shard gets its name only once it is complete."""
    index = {"keys": torch.tensor(list(map(list, keys)), dtype=torch.uint8), "starts": torch.tensor(starts)}
    partial_path = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("wb") as file:  # `save_file` would ignore the umask
            file.write(save(tensors | index))
            file.flush()
            os.fsync(file.fileno())
        return partial_path.replace(path)
    except (OSError, SafetensorError) as error:
        if partial_path.exists():
            partial_path.unlink()
        raise HalluscopeError(f"Could not write to the cache in {path.parent.parent}: {error}") from None
