"""The batch planner, and the token budgets that it is given."""

import numpy as np
import torch
from jaxtyping import Int

from halluscope.errors import HalluscopeError

Indices = Int[np.ndarray, " index"]

_CPU_MEMORY = 2**31  # bytes for the activations that a batch retains
_MIN_TOKENS, _CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 256, 768, 8192  # a larger pass is no faster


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


def halve_budget(budget: int) -> int:
    """Return the budget to retry with after an out-of-memory error."""
    if budget <= 1:
        raise HalluscopeError(
            "The device is out of memory even for one token at a time. Use a smaller model or text."
        )
    return budget // 2


def concatenate_ranges(starts: Int[np.ndarray, " range"], lengths: Int[np.ndarray, " range"]) -> Indices:
    """Return `arange(start, start + length)` for every range, concatenated."""
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())


def move_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy a host array to `device` without waiting for the device's queued work."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
