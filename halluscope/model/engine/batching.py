"""Batches of rows: their planner, its token budgets, and the buffer that accumulates them."""

import re
from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from halluscope.errors import HalluscopeError

Indices = Int[np.ndarray, " index"]

_CPU_MEMORY = 2**31  # bytes for the activations that a batch retains
_MIN_TOKENS, _CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 256, 768, 8192  # a larger pass is no faster
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")  # MPS and the CPU have no exception type


def plan_batches(
    sizes: Int[np.ndarray, " item"], budget: int, first_sizes: Int[np.ndarray, " item"] | None = None
) -> list[Indices]:
    """Split the items, in order, into batches. A batch ends with the item at which it reaches `budget`.

    Args:
        sizes: What each item adds to a batch, such as its token count.
        budget: The size of a full batch.
        first_sizes: What each item adds when it starts a batch, and so shares no prefix. Defaults to `sizes`.
    """
    totals, batches, start = np.cumsum(sizes), [], 0
    first_sizes = sizes if first_sizes is None else first_sizes
    while start < len(totals):
        last = max(start, int(totals.searchsorted(totals[start] + budget - first_sizes[start])))
        batches.append(np.arange(start, min(last + 1, len(totals))))
        start = last + 1
    return batches


def get_token_capacity(device: torch.device, bytes_per_token: int) -> int:
    """Return how many tokens' activations fit in a third of the device's free memory."""
    available = _CPU_MEMORY
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        available = (torch.cuda.mem_get_info(device)[0] + reusable) // 3
    return max(_MIN_TOKENS, available // bytes_per_token)


def get_pass_budget(device: torch.device, bytes_per_token: int) -> int:
    """Return the default token count of one forward pass."""
    if device.type == "cpu":
        return _CPU_PASS_TOKENS
    # A power of two, so that a small change in free memory changes no batch and so no rounding.
    return min(_GPU_PASS_TOKENS, 1 << get_token_capacity(device, bytes_per_token).bit_length() - 1)


def retry_with_half_budget[T](run: Callable[[int], T], budget: int) -> T:
    """Return `run(budget)`, and halve `budget` after each out-of-memory error, that of a nested retry too."""
    while budget:
        try:
            return run(budget)
        except (RuntimeError, HalluscopeError) as error:
            if not isinstance(error, torch.OutOfMemoryError) and not _OUT_OF_MEMORY.search(str(error)):
                raise
        budget //= 2
    raise HalluscopeError(
        "The device is out of memory even for the smallest batch. Use a smaller model or text."
    )


def move_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy a host array to `device` without waiting for the device's queued work."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class RowBuffer:
    """A tensor that grows along its first axis in amortized constant time."""

    def __init__(self) -> None:
        self._storage: Tensor | None = None
        self._row_count = 0

    @property
    def rows(self) -> Shaped[Tensor, "row *shape"]:
        assert self._storage is not None
        return self._storage[: self._row_count]

    def append(self, rows: Shaped[Tensor, "new_row *shape"]) -> Shaped[Tensor, "row *shape"]:
        """Add `rows` and return all rows. The first tensor is not copied, so gradients flow through it."""
        total = self._row_count + len(rows)
        if self._storage is None or not self._row_count:
            self._storage = rows
        else:
            if total > len(self._storage):
                previous, self._storage = self.rows, rows.new_empty(total * 3 // 2, *rows.shape[1:])
                self._storage[: self._row_count] = previous
            self._storage[self._row_count : total] = rows
        self._row_count = total
        return self.rows

    def select(self, indices: Int[Tensor, " kept"]) -> None:
        """Keep only the rows at `indices`, which are sorted and distinct."""
        if self._storage is not None and len(indices) < self._row_count:
            self._storage = self._storage.index_select(0, indices.to(self._storage.device))
            self._row_count = len(indices)
