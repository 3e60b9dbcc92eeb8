"""The explorer's panels: an editable answer with its result, and a latent's dashboard with its tests."""

from collections.abc import Callable, Iterable, Iterator
from copy import replace

import ipywidgets as widgets
import pandas as pd
from markupsafe import Markup

from halluscope.data import Example
from halluscope.detector.attribution import LatentExplanation
from halluscope.detector.result import Result
from halluscope.detector.scoring import compute_result
from halluscope.plots import text
from halluscope.plots.markup import render_card, render_note, render_tag, render_title
from halluscope.red_flags import Latent
from halluscope.reporting.widgets.controls import OutputPane, StatusLine, bind_callback, create_button
from halluscope.reporting.widgets.investigation import Investigation, LatentKey

_LABEL_SYMBOLS = {True: "✗", False: "✓", None: "?"}
_FILTERS = [("all answers", ""), ("misses", "miss"), ("false alarms", "false alarm")]
_MAX_EXPLAINED_LATENTS = 12  # As in `LatentExplanation.plot`.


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
        self.filter_menu = _create_dropdown("Show", _FILTERS, self._apply_filter)
        options = list(self._build_options(range(len(investigation.listed_examples))))
        self.example_menu = _create_dropdown("Example", options, self._load_example)
        self.passage, self.question, self.answer = text_areas = [
            bind_callback(widgets.Textarea(description=name, rows=row_count), self._rescore_answer)
            for name, row_count in (("Passage", 2), ("Question", 1), ("Answer", 2))
        ]
        self.figure_menu = _create_dropdown("Figure", self._list_figures(), self._display_result)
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
        figures: list[tuple] = [("attribution", Result.plot), ("attention", Result.plot_attention)]
        if detector.lookback_probe:
            figures.append(("lookback", Result.plot_lookback))
        if detector.red_flag_probe:
            figures.append(("latents", lambda result: result.plot_latents(labels=labels)))
        return [("none", ""), *figures]

    def _build_options(self, indices: Iterable[int]) -> Iterator[tuple[str, int]]:
        for index in indices:
            example = self.investigation.listed_examples[index]
            question, answer = (
                text.truncate_line(example.question, 70),
                text.truncate_line(example.answer, 50),
            )
            yield f"{index}. {_LABEL_SYMBOLS[example.hallucinated]} {question} → {answer}", index

    def _apply_filter(self) -> None:
        kind, example_count = self.filter_menu.value, len(self.investigation.listed_examples)
        indices = None
        with self.filter_status.run_task("Scoring the examples", self.filter_menu):
            indices = self.investigation.find_mistakes(kind) if kind else range(example_count)
        self.example_menu.options = list(self._build_options(indices or []))
        self.example_menu.index = 0 if indices else None
        if kind and indices is not None:
            self.filter_status.show_note(f"{len(indices):,} of {example_count:,} answers.")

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
        if self.passage.value != (example.context or ""):
            example = replace(example, context=self.passage.value or None, passage_spans=(), where="")
        return replace(example, question=self.question.value, answer=self.answer.value, spans=None, where="")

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
            figures = [each.plot(labels=self.investigation.labels) for each in self.explanations]
            self.explanation_pane.set_content(render_card(*summaries), *figures)
            self._on_explained(result.example, self.explanations)


class LatentPanel(widgets.VBox):
    """Lists the latents of the last explanation, then the red flags.

    Attributes:
        latent: The selected latent, or None.
    """

    def __init__(self, investigation: Investigation) -> None:
        self.investigation = investigation
        self.latent: Latent | None = None
        self._explained_examples: list[Example] = []
        self.latent_menu = _create_dropdown("Latent", self._build_options([]), self._load_latent)
        tooltip = "Ablate it on questions where it is active"
        self.causal_test_button = create_button("Run the causal test", tooltip, self._run_causal_test)
        tooltip = "Ablate and negate it on held-out questions"
        self.intervention_button = create_button("Run the intervention", tooltip, self._run_intervention)
        self._controls = self.latent_menu, self.causal_test_button, self.intervention_button
        self.status, self.dashboard_pane, self.intervention_pane = StatusLine(), OutputPane(), OutputPane()
        buttons = widgets.HBox([self.causal_test_button, self.intervention_button])
        panes = self.intervention_pane, self.dashboard_pane
        super().__init__([self.latent_menu, buttons, self.status, *panes])

    def list_explained_latents(self, example: Example, explanations: list[LatentExplanation]) -> None:
        """List the largest latents of `explanations`, and open the one that raises the risk most."""
        self._explained_examples.append(example)
        rows = pd.concat(each.table.dropna(subset="latent")[:_MAX_EXPLAINED_LATENTS] for each in explanations)
        records = rows.sort_values("contribution", ascending=False).to_dict("records")
        self.latent_menu.options = self._build_options(records)
        self.latent_menu.index = int(bool(records))

    def _build_options(self, explained: list[dict]) -> list[tuple]:
        red_flags = self.investigation.red_flags
        details = [f"adds {row['contribution']:+z.2f} to the risk logit" for row in explained]
        for row in red_flags:
            details.append(f"red flag, effect {row['effect']:+z.2f}{', shortcut' if row['shortcut'] else ''}")
        rows = [*({**row, "top_tokens": [row["token"]]} for row in explained), *red_flags]
        names = text.format_latent_names(rows, self.investigation.labels)
        captions: dict[LatentKey, str] = {}
        for row, name, detail in zip(rows, names, details, strict=True):
            key = int(row["latent"]), row["dictionary"]
            captions[key] = f"{captions.get(key, text.replace_control_characters(name))} ({detail})"
        return [("Select a latent", ""), *((caption, key) for key, caption in captions.items())]

    def _load_latent(self) -> None:
        self.latent, self.status.value = None, ""
        if key := self.latent_menu.value:
            with self.status.run_task("Computing activations", *self._controls):
                self.latent = self.investigation.get_latent(key)
        self._display_latent()

    def _run_causal_test(self) -> None:
        with self.status.run_task("The causal test", *self._controls):
            self.investigation.get_latent(self.latent_menu.value).causal_test()
        self._display_latent()

    def _run_intervention(self) -> None:
        with self.status.run_task("The intervention", *self._controls):
            self.investigation.intervene(self.latent_menu.value, self._explained_examples)
        self._display_latent()

    def _display_latent(self) -> None:
        """Show the latent with its retained results. A button is enabled only until its result exists."""
        latent, intervention = self.latent, self.investigation.interventions.get(self.latent_menu.value)
        self.causal_test_button.disabled = latent is None or latent.causal is not None
        self.intervention_button.disabled = latent is None or intervention is not None
        dashboard, conclusion, figures = "", "", []
        if intervention is not None:
            summary = render_tag("p", intervention.summary, kind="success")
            conclusion = render_card(render_title("Intervention on held-out questions"), summary)
            figures.append(intervention.plot())
        if latent is not None:
            dashboard = self._render_source_note(latent) + Markup(latent._repr_html_())
            label = text.get_latent_label(latent.statistics, self.investigation.labels)
            figures.append(latent.plot(label=label))
        self.intervention_pane.set_content(conclusion)
        self.dashboard_pane.set_content(dashboard, *figures)

    def _render_source_note(self, latent: Latent) -> Markup:
        """A loaded detector's menu has the training statistics, and its dashboard is computed anew."""
        key, effect = (latent.dictionary.name, latent.index), latent.statistics.get("effect")
        rows = [row for row in self.investigation.red_flags if (row["dictionary"], row["latent"]) == key]
        if not rows or rows[0]["effect"] == effect:
            return Markup()
        note = (
            f"This dashboard was recomputed on the explorer's {len(latent.peaks):,} labeled examples. "
            "The effect in the menu is from the detector's training data."
        )
        return render_card(render_note(note))


def _create_dropdown(name: str, options: list[tuple], on_change: Callable[[], None]) -> widgets.Dropdown:
    """No option's value may be None, which ipywidgets can take for an empty selection."""
    return bind_callback(widgets.Dropdown(description=name, options=options), on_change)
