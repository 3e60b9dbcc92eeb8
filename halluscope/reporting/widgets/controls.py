"""The output pane, the status line and the input widgets that the explorer's panels share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import ipywidgets as widgets
from markupsafe import Markup
from traitlets import Unicode

from halluscope.errors import HalluscopeError
from halluscope.plots import Figure
from halluscope.plots.markup import render_card, render_note, render_tag, render_warning
from halluscope.plots.page import render_figure
from halluscope.progress import redirect_progress

WRAPPING_ROW = frozendict(flex_flow="row wrap", grid_gap="0 16px")


class OutputPane(widgets.Box):
    """HTML with figures next to it.

    Attributes:
        static_html: The same content in a form that needs no kernel.
    """

    static_html = Unicode()

    def __init__(self) -> None:
        self.html = widgets.HTML(layout={"flex": "1 1 400px", "min_width": "0"})
        self.output = widgets.Output(layout={"flex": "0 1 auto", "min_width": "0"})
        super().__init__([self.html, self.output], layout=dict(WRAPPING_ROW))

    def set_content(self, html: str = "", *figures: Figure) -> None:
        self.html.value = html
        self.output.outputs = [
            {"output_type": "display_data", "data": figure._repr_mimebundle_(), "metadata": {}}
            for figure in figures
        ]
        column = render_tag("div", Markup(html), kind="column")
        drawings = render_tag("div", *map(render_figure, figures), kind="figures")
        self.static_html = render_tag("div", column, drawings, kind="row")

    @contextmanager
    def display_errors(self) -> Iterator[None]:
        """Show a `HalluscopeError` in place of the content."""
        try:
            yield
        except HalluscopeError as error:
            self.set_content(render_card(render_warning(str(error))))


class StatusLine(widgets.HTML):
    """The progress or the failure of a task."""

    value: str

    def show_note(self, text: str) -> None:
        self.value = render_card(render_note(text))

    @contextmanager
    def run_task(self, name: str, *controls: widgets.Widget) -> Iterator[None]:
        """Disable `controls` and show progress. Jupyter would send a callback's output only to its log."""
        was_disabled = {control: control.disabled for control in controls}
        failure = f"{name} failed. Jupyter's log console has the traceback."
        try:
            for control in controls:
                control.disabled = True
            self.show_note(f"{name}…")
            with redirect_progress(lambda line: self.show_note(line or f"{name}…")):
                yield
            failure = ""
        except HalluscopeError as error:
            failure = str(error)
        except KeyboardInterrupt:
            failure = f"{name} was interrupted."
        finally:
            self.value = render_card(render_warning(failure)) if failure else ""
            for control, is_disabled in was_disabled.items():
                control.disabled = is_disabled


def create_button(name: str, tooltip: str, on_click: Callable[[], None]) -> widgets.Button:
    """Return a button that ignores the clicks which were queued before it was disabled."""
    button = widgets.Button(description=name, tooltip=tooltip, disabled=True, layout={"width": "auto"})
    button.on_click(lambda _: None if button.disabled else on_click())
    return button


def bind_callback(widget: widgets.Widget, on_change: Callable[[], None]) -> widgets.Widget:
    widget.layout.width = "auto"
    widget.observe(lambda _: on_change(), "value")
    return widget
