"""One latent's dashboard, with its causal test and its intervention."""

import ipywidgets as widgets
import pandas as pd
from markupsafe import Markup

from halluscope.data import Example
from halluscope.detector.attribution import LatentExplanation
from halluscope.plots.markup import render_card, render_note, render_tag, render_title
from halluscope.plots.text import format_latent_names, get_latent_label, replace_control_characters
from halluscope.red_flags import Latent
from halluscope.reporting.widgets.controls import OutputPane, StatusLine, create_button, create_dropdown
from halluscope.reporting.widgets.investigation import Investigation, LatentKey

_MAX_EXPLAINED_LATENTS = 12  # As in `LatentExplanation.plot`.
_PLACEHOLDER = "Select a latent", ""


class LatentPanel(widgets.VBox):
    """Lists the latents of the last explanation, then the red flags.

    Attributes:
        latent: The selected latent, or None.
    """

    def __init__(self, investigation: Investigation) -> None:
        self.investigation = investigation
        self.latent: Latent | None = None
        self._explained_examples: list[Example] = []
        self.latent_menu = create_dropdown("Latent", self._build_options([]), self._load_latent)
        self.causal_test_button = create_button(
            "Run the causal test", "Ablate it on questions where it is active", self._run_causal_test
        )
        self.intervention_button = create_button(
            "Run the intervention", "Ablate and negate it on held-out questions", self._run_intervention
        )
        self._controls = self.latent_menu, self.causal_test_button, self.intervention_button
        self.status, self.dashboard_pane, self.intervention_pane = StatusLine(), OutputPane(), OutputPane()
        buttons = widgets.HBox([self.causal_test_button, self.intervention_button])
        super().__init__(
            [self.latent_menu, buttons, self.status, self.intervention_pane, self.dashboard_pane]
        )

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
        details += [
            f"red flag, effect {row['effect']:+z.2f}{', shortcut' * row['shortcut']}" for row in red_flags
        ]
        rows = [*({**row, "top_tokens": [row["token"]]} for row in explained), *red_flags]
        names = format_latent_names(rows, self.investigation.labels)
        texts: dict[LatentKey, str] = {}
        for row, name, detail in zip(rows, names, details, strict=True):
            key = int(row["latent"]), row["dictionary"]
            texts[key] = f"{texts.get(key, replace_control_characters(name))} ({detail})"
        return [_PLACEHOLDER, *((text, key) for key, text in texts.items())]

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
            figures.append(latent.plot(label=get_latent_label(latent.statistics, self.investigation.labels)))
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
