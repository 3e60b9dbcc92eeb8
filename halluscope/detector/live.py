"""A notebook display that shades an answer's tokens during generation."""

import time
from importlib.util import find_spec

lazy from IPython.display import DisplayHandle

from halluscope import plots
from halluscope.detector.monitor import Step
from halluscope.detector.result import Result
from halluscope.errors import HalluscopeError


class Live:
    """A display that updates itself. Call it with each `Step`, or pass it to `generate` as `on_step`.

    Each frame is drawn from the `Result` of the answer so far, so it is shaded as the final result is.

    Args:
        question: The text to show above the answer.
        refresh_seconds: The minimum time between frames. If it is positive, call `finish` for the last one.
    """

    def __init__(self, question: str = "", refresh_seconds: float = 0.0) -> None:
        require_notebook("IPython")
        self.question, self.refresh_seconds = question, refresh_seconds
        self._handle = DisplayHandle()
        self._last_frame_time: float | None = None

    def __call__(self, step: Step) -> None:
        if self._last_frame_time and time.monotonic() - self._last_frame_time < self.refresh_seconds:
            return
        result = step.build_result()
        status = f"Running risk {result.risk:.2f}{'' if result.familiar else ', out of distribution'}"
        html = plots.render_answer(status, self.question, result.build_display_tokens())
        self._publish(f"{status}: {result.answer}", html)

    def finish(self, result: Result) -> None:
        """Replace the running display with that of `result`."""
        self._publish(repr(result), result._repr_html_())

    def _publish(self, text: str, html: str) -> None:
        publish = self._handle.update if self._last_frame_time else self._handle.display
        publish({"text/plain": text, "text/html": str(html)}, raw=True)
        self._last_frame_time = time.monotonic()


def require_notebook(module: str) -> None:
    """Raise if `module`, a dependency of the `notebook` extra, is not installed."""
    if find_spec(module) is None:
        raise HalluscopeError(f"This display requires {module}: pip install 'halluscope[notebook]'.")
