"""The computations behind the explorer. Each runs on first use, and its result is retained."""

from copy import replace
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from halluscope.causal.experiment import InterventionResult, run_intervention
from halluscope.data import Example, Examples
from halluscope.detector.detector import FittedDetector
from halluscope.detector.scoring import score_examples
from halluscope.errors import HalluscopeError
from halluscope.evaluation.tables import classify_mistakes
from halluscope.plots import Labels
from halluscope.red_flags import Latent, Ranking
from halluscope.red_flags.ranking import rank_latents

type LatentKey = tuple[int, str]  # The index and the dictionary's name.

_MAX_LISTED_EXAMPLES, _MAX_RED_FLAGS, _MAX_INTERVENTION_QUESTIONS = 1000, 30, 40


@dataclass(eq=False, repr=False)
class Investigation:
    """The state that the explorer's panels share. The parameters are those of `Explorer`.

    Attributes:
        interventions: The result of `intervene` for each latent that it was run on.
    """

    detector: FittedDetector
    examples: Examples
    labels: Labels | None
    sae: Any
    interventions: dict[LatentKey, InterventionResult] = field(default_factory=dict)
    _latents: dict[LatentKey, Latent] = field(default_factory=dict)

    @cached_property
    def listed_examples(self) -> Examples:
        return self.examples[:_MAX_LISTED_EXAMPLES]

    @cached_property
    def mistakes(self) -> pd.Series:
        """The kind of mistake, by index, of each of `listed_examples` that is wrongly decided."""
        labels = self.listed_examples.labels
        indices = np.flatnonzero(~np.isnan(labels))
        if not len(indices):
            raise HalluscopeError("Misses and false alarms require labels, and these examples have none.")
        scores = score_examples(self.detector, self.listed_examples[indices]).set_axis(indices)
        return classify_mistakes(scores.assign(hallucinated=labels[indices] == 1)).dropna()

    def find_mistakes(self, kind: str) -> list[int]:
        return self.mistakes.index[self.mistakes == kind].tolist()

    @property
    def has_dictionary(self) -> bool:
        return self.sae is not None or self.detector.red_flag_probe is not None

    @cached_property
    def red_flags(self) -> list[dict]:
        """The detector's top red flags, unless `sae` replaces its dictionaries."""
        if self.sae is not None or self.detector.red_flag_probe is None:
            return []
        return self.detector.get_red_flags(_MAX_RED_FLAGS).to_dict("records")

    @cached_property
    def ranking(self) -> Ranking:
        """The ranking on the training set. `sae` and a loaded detector, which has none, use `examples`."""
        if self.sae is not None:
            return rank_latents(self.detector.model, self.sae, self.examples)
        try:
            return self.detector.get_ranking()
        except HalluscopeError:
            return self.detector.get_ranking(self.examples)

    def get_latent(self, key: LatentKey) -> Latent:
        """Return the same object for the same `key`, so that its causal test is retained."""
        if key not in self._latents:
            self._latents[key] = self.ranking.latent(*key)
        return self._latents[key]

    def find_counterpart(self, index: int) -> int:
        """Return the index of a listed answer to compare with: same question and other label, if possible."""
        examples = self.listed_examples
        question_ids, labels = examples.question_ids, examples.labels
        is_same_question = question_ids == question_ids[index]
        priorities = 2 * is_same_question + (labels != labels[index])
        priorities[index] = -1
        return int(priorities.argmax())

    def intervene(self, key: LatentKey, explained: list[Example]) -> None:
        """Ablate a latent on questions that selected neither the red flags nor the `explained` latents."""
        held_out = self.detector.state.provenance.select_held_out(self.examples)
        if not len(held_out):
            raise HalluscopeError("The intervention requires held-out examples; all are in the training set.")
        index, dictionary = key
        ablation = self.ranking.ablate([(dictionary, index)])
        ablation = replace(ablation, selection_examples=Examples(explained, rule=held_out.rule))
        model, examples = self.detector.model, held_out[held_out.question_ids < _MAX_INTERVENTION_QUESTIONS]
        result = run_intervention(model, examples, ablation, strengths=(1, 2), max_new_tokens=0)
        self.interventions[key] = result
