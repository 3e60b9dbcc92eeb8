"""The processes that share a job under `accelerate launch`, `torchrun` or MPI."""

from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from halluscope.errors import HalluscopeError

# A process may wait for as long as another's shard takes. A terminated process closes its socket.
_COLLECTIVE_TIMEOUT = timedelta(days=365)


def get_process_state() -> PartialState:
    """Return Accelerate's process state, which describes one process if there is no launcher."""
    # Only Python objects are exchanged, so the CPU backend serves GPU jobs too. Unlike the GPU backend,
    # it also reads MPI's environment variables.
    return PartialState(cpu=True, timeout=_COLLECTIVE_TIMEOUT)


def select_device(device: str | None) -> str | None:
    """Return this process's own GPU in a job of several processes, and otherwise `device`."""
    state = get_process_state()
    if state.num_processes == 1 or device == "cpu" or not torch.cuda.is_available():
        return device
    return f"cuda:{state.local_process_index % torch.cuda.device_count()}"


def select_shard[T](items: Sequence[T]) -> Sequence[T]:
    """Return this process's slice of `items`. It is contiguous, because adjacent rows share prompts."""
    state = get_process_state()
    start, end = (len(items) * (state.process_index + i) // state.num_processes for i in (0, 1))
    return items[start:end]


def run_on_main_process[T](function: Callable[[], T]) -> T:
    """Call `function` in the main process, and return its result or raise its error in every process."""
    outcomes: list[T | HalluscopeError] = []
    if get_process_state().is_main_process:
        try:
            outcomes.append(function())
        except HalluscopeError as error:
            outcomes.append(error)
    (outcome,) = gather_object(outcomes)
    if isinstance(outcome, HalluscopeError):
        raise outcome
    return outcome
