"""Notebook outputs that survive saving, reopening and export to HTML."""

from functools import cache
from typing import Any

import plotly.graph_objects as go
from markupsafe import Markup
lazy from IPython.display import display, display_html

from halluscope.plots.markup import render_tag
from halluscope.plots.page import DARK_FILTER, render_draw_script, render_figure, render_library_script

_PLOTLY_MIME_TYPE = "application/vnd.plotly.v1+json"
_PREAMBLE_OUTPUT = ".jp-OutputArea-child:has(> * > .hs-preamble)"
_FIGURE_OUTPUT = f":is({_PREAMBLE_OUTPUT} + *,.hs-explorer .jp-OutputArea-child)"
# JupyterLab redraws a figure at the width of its output element, and shows that bitmap on reopening.
_CSS = Markup(f"""
{_PREAMBLE_OUTPUT}{{display:none}}
{_FIGURE_OUTPUT}{{overflow:auto hidden}}
{_FIGURE_OUTPUT} .jp-RenderedPlotly{{flex:none;width:max-content}}
body[data-jp-theme-light=false] :is({_FIGURE_OUTPUT} .jp-RenderedPlotly,.hs-figure){{{DARK_FILTER}}}
""")


class NotebookFigure(go.Figure):
    """A figure that adds HTML for nbconvert to Plotly's default notebook output."""

    def show(self, *args: Any, **kwargs: Any) -> None:
        """Show the figure. Arguments, or a renderer other than the default, select Plotly's own display."""
        bundle = {} if args or kwargs else self._repr_mimebundle_()
        if bundle.keys() != {_PLOTLY_MIME_TYPE}:
            return super().show(*args, **kwargs)
        display_preamble()
        display(bundle | {"text/html": str(render_figure(self) + render_draw_script())}, raw=True)

    def _ipython_display_(self) -> None:
        self.show()


def display_preamble() -> None:
    """Publish the hidden output that must precede a figure or an explorer."""
    _display_library()
    _display_hidden(render_tag("style", _CSS))


@cache
def _display_library() -> None:
    """Embed Plotly.js once per kernel, so that an exported notebook opens offline."""
    _display_hidden(render_library_script())


def _display_hidden(content: Markup) -> None:
    display_html(str(render_tag("div", content, kind="preamble")), raw=True)
