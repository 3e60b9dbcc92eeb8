"""The explorer's layout, and the static copy of it that a saved notebook shows."""

from typing import Any

import ipywidgets as widgets
from IPython.display import DisplayHandle, display
from markupsafe import Markup

from halluscope.data import Examples
from halluscope.detector.detector import FittedDetector
from halluscope.detector.result import Result
from halluscope.errors import HalluscopeError
from halluscope.plots import Labels
from halluscope.plots.markup import render_card, render_note, render_tag
from halluscope.plots.notebook import display_preamble
from halluscope.plots.page import render_draw_script
from halluscope.red_flags import Latent
from halluscope.reporting.widgets.controls import WRAPPING_ROW, OutputPane, bind_callback
from halluscope.reporting.widgets.investigation import Investigation
from halluscope.reporting.widgets.panels import AnswerPanel, LatentPanel

# A widget needs its kernel, so the snapshot follows it as an ordinary output. The running widget hides the
# snapshot, and the snapshot hides a widget that has no kernel. Only an export has `body.jp-Notebook`.
_WIDGET_CSS = Markup("body:not(.jp-Notebook) .hs-snapshot[data-explorer='{}']{{display:none}}")
_SNAPSHOT_CSS = Markup("""
.jp-OutputArea-child:has(+ * > * > .hs-snapshot):is(body.jp-Notebook *,:not(:has(.hs-explorer))){
 display:none}
.hs-snapshot .hs-row{display:flex;flex-wrap:wrap;gap:0 16px}
.hs-snapshot :is(.hs-column,.hs-answer-panel){flex:1 1 400px;min-width:0}
.hs-snapshot .hs-figures{min-width:0}
""")
_SNAPSHOT_NOTE = "This is the explorer's last state. Run the cell to use it."


class Explorer(widgets.VBox):
    """Leads from one or two answers to the latents that explain their risk, and to an intervention.

    Args:
        detector: The detector that scores the answers.
        examples: The examples to list, and the held-out questions of an intervention.
        labels: Latent names, keyed by index or by (dictionary, index).
        sae: Dictionaries to use in place of the detector's own, as in `rank_latents`.

    Attributes:
        first: The first answer's panel.
        second: The second answer's panel, which `compare_checkbox` shows.
        latent_panel: The selected latent's panel.
    """

    def __init__(
        self, detector: FittedDetector, examples: Examples, labels: Labels | None = None, sae: Any = None
    ) -> None:
        if not len(examples):
            raise HalluscopeError("examples must contain at least one example.")
        self.investigation = Investigation(detector, examples, labels, sae)
        self.latent_panel = LatentPanel(self.investigation)
        self.first = AnswerPanel(self.investigation, self.latent_panel.list_explained_latents)
        self.second = AnswerPanel(self.investigation, self.latent_panel.list_explained_latents)
        checkbox = widgets.Checkbox(description="Compare two answers", indent=False)
        self.compare_checkbox = bind_callback(checkbox, self._toggle_comparison)
        self._answer_row = widgets.Box([self.first], layout=dict(WRAPPING_ROW))
        self._snapshot_handle, self._is_displayed = DisplayHandle(), False
        style = widgets.HTML(render_tag("style", _WIDGET_CSS.format(self._snapshot_handle.display_id)))
        children = [style, self.compare_checkbox, self._answer_row]
        super().__init__([*children, self.latent_panel] if self.investigation.has_dictionary else children)
        self.add_class("hs-explorer")
        for panel in (self.first, self.second, self.latent_panel):
            for pane in _find_panes(panel):
                pane.observe(lambda _: self._update_snapshot(), "static_html")
        self.first.select_example(0)

    @property
    def result(self) -> Result | None:
        """The first answer's result, or None if its input is invalid."""
        return self.first.result

    @property
    def latent(self) -> Latent | None:
        """The selected latent, or None."""
        return self.latent_panel.latent

    def render_snapshot(self) -> Markup:
        """Return the displayed results as HTML that needs no kernel."""
        answers = map(_join_panes, self._answer_row.children)
        row = render_tag(
            "div", *(render_tag("div", html, kind="answer-panel") for html in answers), kind="row"
        )
        header = render_tag("style", _SNAPSHOT_CSS) + render_card(render_note(_SNAPSHOT_NOTE))
        content = header + row + _join_panes(self.latent_panel) + render_draw_script()
        attributes = {"class": "hs-snapshot", "data-explorer": self._snapshot_handle.display_id}
        return render_tag("div", content, **attributes)

    def __repr__(self) -> str:
        return f"Explorer({self.investigation.examples!r})"

    def _ipython_display_(self) -> None:
        display_preamble()
        display(self._repr_mimebundle_(), raw=True)
        self._snapshot_handle.display({"text/html": str(self.render_snapshot())}, raw=True)
        self._is_displayed = True

    def _update_snapshot(self) -> None:
        if self._is_displayed:
            self._snapshot_handle.update({"text/html": str(self.render_snapshot())}, raw=True)

    def _toggle_comparison(self) -> None:
        is_comparing = self.compare_checkbox.value
        self._answer_row.children = [self.first, self.second] if is_comparing else [self.first]
        if is_comparing:
            self.second.select_example(self.investigation.find_counterpart(self.first.example_index))
        self._update_snapshot()


def _find_panes(panel: widgets.Box) -> list[OutputPane]:
    return [child for child in panel.children if isinstance(child, OutputPane)]


def _join_panes(panel: widgets.Box) -> Markup:
    return Markup("".join(pane.static_html for pane in _find_panes(panel)))
