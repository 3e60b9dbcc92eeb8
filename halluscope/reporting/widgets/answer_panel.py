"""One editable answer, with its result and the latents that explain its risk."""

from collections.abc import Callable, Iterable
from copy import replace

import ipywidgets as widgets

from halluscope.data import Example
from halluscope.detector.attribution import LatentExplanation
from halluscope.detector.result import Result
from halluscope.detector.scoring import compute_result
from halluscope.plots import Figure
from halluscope.plots.markup import render_card, render_tag
from halluscope.plots.text import truncate_line
from halluscope.reporting.widgets.controls import (
    OutputPane,
    StatusLine,
    bind_callback,
    create_button,
    create_dropdown,
)
from halluscope.reporting.widgets.investigation import Investigation

_LABEL_SYMBOLS = {True: "✗", False: "✓", None: "?"}
_FILTERS = [("all answers", ""), ("misses", "miss"), ("false alarms", "false alarm")]


class AnswerPanel(widgets.VBox):
    """Rescores an answer on each edit.

    Args:
        investigation: The shared state.
        on_explained: Called with the example and its explanations after “Explain by latent”.

    Attributes:
        result: The displayed result, or None if the input is invalid.
        explanations: `result.explain_latents` for each dictionary, once it is requested.
    """

    def __init__(
        self, investigation: Investigation, on_explained: Callable[[Example, list[LatentExplanation]], None]
    ) -> None:
        self.investigation, self._on_explained = investigation, on_explained
        self.result: Result | None = None
        self.explanations: list[LatentExplanation] = []
        self.example_index, self._is_updating = 0, False
        self.filter_menu = create_dropdown("Show", _FILTERS, self._apply_filter)
        options = self._build_options(range(len(investigation.listed_examples)))
        self.example_menu = create_dropdown("Example", options, self._load_example)
        self.passage, self.question, self.answer = text_areas = [
            bind_callback(widgets.Textarea(description=name, rows=row_count), self._rescore_answer)
            for name, row_count in (("Passage", 2), ("Question", 1), ("Answer", 2))
        ]
        self.figure_menu = create_dropdown("Figure", self._list_figures(), self._display_result)
        tooltip = "Split the risk over the latents of a dictionary"
        self.explain_button = create_button("Explain by latent", tooltip, self._explain_risk)
        self.filter_status, self.status = StatusLine(), StatusLine()
        self.result_pane, self.explanation_pane = OutputPane(), OutputPane()
        children = [self.filter_menu, self.filter_status, self.example_menu, *text_areas, self.figure_menu]
        children.append(self.result_pane)
        if investigation.has_dictionary:
            children += [widgets.HBox([self.explain_button]), self.status, self.explanation_pane]
        super().__init__(children, layout={"flex": "1 1 420px", "min_width": "0"})

    def select_example(self, index: int) -> None:
        """Clear the filter, and score the listed example at `index`."""
        self._is_updating = True
        self.filter_menu.index = 0
        self.example_menu.value = index
        self._is_updating = False
        self._load_example()

    def _list_figures(self) -> list[tuple]:
        detector, labels = self.investigation.detector, self.investigation.labels
        figures: dict[str, Callable[[Result], Figure]] = {
            "attribution": Result.plot,
            "attention": Result.plot_attention,
        }
        if detector.lookback_probe:
            figures["lookback"] = Result.plot_lookback
        if detector.red_flag_probe:
            figures["latents"] = lambda result: result.plot_latents(labels=labels)
        return [("none", ""), *figures.items()]

    def _build_options(self, indices: Iterable[int]) -> list[tuple[str, int]]:
        return [(f"{i}. {_format_example(self.investigation.listed_examples[i])}", i) for i in indices]

    def _apply_filter(self) -> None:
        kind, example_count = self.filter_menu.value, len(self.investigation.listed_examples)
        indices = None
        with self.filter_status.run_task("Scoring the examples", self.filter_menu):
            indices = self._find_mistakes(kind) if kind else range(example_count)
        self.example_menu.options = self._build_options(indices or [])
        self.example_menu.index = 0 if indices else None
        if kind and indices is not None:
            self.filter_status.show_note(f"{len(indices):,} of {example_count:,} answers.")

    def _find_mistakes(self, kind: str) -> list[int]:
        mistakes = self.investigation.mistakes
        return mistakes.index[mistakes == kind].tolist()

    def _load_example(self) -> None:
        if self._is_updating or self.example_menu.value is None:
            return
        self.example_index, self._is_updating = self.example_menu.value, True
        example = self.investigation.listed_examples[self.example_index]
        self.passage.value = example.context or ""
        self.question.value, self.answer.value = example.question, example.answer
        self._is_updating = False
        self._rescore_answer()

    def _rescore_answer(self) -> None:
        if self._is_updating:
            return
        self.result, self.explanations, self.status.value = None, [], ""
        self.explanation_pane.set_content()
        with self.result_pane.display_errors():
            self.result = compute_result(self.investigation.detector, self._build_example())
        self._display_result()
        self.explain_button.disabled = self.result is None

    def _build_example(self) -> Example:
        example = self.investigation.listed_examples[self.example_index]
        example = replace(
            example, question=self.question.value, answer=self.answer.value, spans=None, where=""
        )
        if self.passage.value == (example.context or ""):
            return example
        return replace(example, context=self.passage.value or None, passage_spans=())

    def _display_result(self) -> None:
        if self.result is None:
            return
        with self.result_pane.display_errors():
            figures = [plot_result(self.result)] if (plot_result := self.figure_menu.value) else []
            self.result_pane.set_content(self.result._repr_html_(), *figures)

    def _explain_risk(self) -> None:
        if (result := self.result) is None:
            return
        with self.status.run_task("Explaining the risk", self.explain_button):
            self.explanations = list(map(result.explain_latents, self.investigation.ranking.dictionaries))
        if self.explanations:
            self.explain_button.disabled = True
            summaries = [render_tag("p", explanation.summary) for explanation in self.explanations]
            figures = [
                explanation.plot(labels=self.investigation.labels) for explanation in self.explanations
            ]
            self.explanation_pane.set_content(render_card(*summaries), *figures)
            self._on_explained(result.example, self.explanations)


def _format_example(example: Example) -> str:
    question, answer = truncate_line(example.question, 70), truncate_line(example.answer, 50)
    return f"{_LABEL_SYMBOLS[example.hallucinated]} {question} → {answer}"
