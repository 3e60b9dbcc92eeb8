"""Progress bars that appear only when an operation is slow, and are erased when it ends."""

import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from tqdm import tqdm
lazy from IPython.display import DisplayHandle

_DELAY_SECONDS = 1.0
_REFRESH_SECONDS = 0.5
_LOG_REFRESH_SECONDS = 10.0  # A log file retains every refresh.
# A notebook output cannot be removed, and an empty one keeps its padding.
_HIDDEN_OUTPUT = '<style class="hs-erased">.jp-OutputArea-child:has(.hs-erased){display:none}</style>'
_bars: WeakSet[tqdm] = WeakSet()
_line_handler: ContextVar[Callable[[str], None] | None] = ContextVar("line_handler", default=None)


def track_progress(
    items: Iterable[Any] | None = None, *, name: str, total: int | None = None, unit: str = "step"
) -> tqdm:
    """Return a bar labelled `name`, to iterate over `items` or to advance with `update` up to `total`."""
    return ProgressBar(items, desc=name, total=total, unit=unit)


@contextmanager
def show_activity(name: str) -> Iterator[None]:
    """Show `name` during a slow operation that has no steps to count. Also usable as a decorator."""
    with ProgressBar(desc=name, bar_format="{desc}...", mininterval=0) as bar:
        # tqdm draws only in `update`, which the blocked calling thread cannot call.
        timer = threading.Timer(_DELAY_SECONDS, bar.update, [0])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


@contextmanager
def redirect_progress(handler: Callable[[str], None]) -> Iterator[None]:
    """In a notebook, pass each line of the bars that are created in this context to `handler`."""
    with _line_handler.set(handler):
        yield


def clear_progress() -> None:
    """Erase the visible bars before writing other output. Each is redrawn at its next update.

    `tqdm.external_write_mode` is unsuitable: it also draws the bars whose delay has not elapsed.
    """
    for bar in list(_bars):
        if not bar.disable and bar.last_print_t >= bar.start_t + bar.delay:
            bar.clear()


class ProgressBar(tqdm):
    """A delayed and erasable bar. It takes tqdm's arguments, so that a library can create it."""

    def __init__(self, *args: Any, **options: Any) -> None:
        columns, rows = shutil.get_terminal_size()  # tqdm draws nothing if the terminal reports a size of 0.
        is_log_file = not (sys.stderr.isatty() or _is_notebook())
        options.setdefault("mininterval", _LOG_REFRESH_SECONDS if is_log_file else _REFRESH_SECONDS)
        options |= {
            "file": _NotebookOutput() if _is_notebook() else sys.stderr,
            "position": None if sys.stderr.isatty() else 0,  # Only a terminal interprets cursor movement.
            "delay": _DELAY_SECONDS,
            "leave": False,
        }
        defaults = {"miniters": 0, "smoothing": 0, "ncols": min(columns - 1, 100), "nrows": rows}
        super().__init__(*args, **defaults | options)
        _bars.add(self)


def _is_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


class _NotebookOutput:
    """A text stream that shows its last line in an updatable notebook output.

    An erased line on stderr remains as an empty colored block, and `tqdm.notebook` leaves a widget
    reference in the saved notebook.
    """

    encoding = "utf-8"

    def __init__(self) -> None:
        self._handle, self._is_displayed = DisplayHandle(), False
        self._line_handler = _line_handler.get()

    def write(self, text: str) -> None:
        line = text.strip()
        if self._line_handler:
            self._line_handler(line)
        elif line or self._is_displayed:
            publish = self._handle.update if self._is_displayed else self._handle.display
            publish({"text/plain": line} | ({} if line else {"text/html": _HIDDEN_OUTPUT}), raw=True)
            self._is_displayed = True
