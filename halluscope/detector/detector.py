"""The immutable result of a fit, and its pairing with a language model and the user's settings."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, Self

import pandas as pd
import torch

from halluscope.data import Example, Examples, check_example, load_examples
from halluscope.detector.calibration import describe_sample_shortfall
from halluscope.detector.ensemble import OOD_KEY, PerToken, ProbeEnsemble, Reduced, select_probe_values
from halluscope.detector.inputs import get_passage, reduce_to_claims, select_claims
from halluscope.detector.prompt_risk import PromptScorer
from halluscope.detector.risk_model import RiskModel, ScoreBatch
from halluscope.errors import InputError, ModelMismatchError
from halluscope.evaluation.baselines import Baselines
from halluscope.evaluation.evaluation import Evaluation
from halluscope.model import HookedModel, Tokens
from halluscope.model.record import compute_model_fingerprint, find_model_differences
from halluscope.probes import Probe
from halluscope.probes.protocols import (
    ContextSpecific,
    LookbackSource,
    RedFlagSource,
    TokenRiskSource,
    find_probe,
    require_probe,
)
from halluscope.probes.registry import export_probe, restore_probe
from halluscope.red_flags import Direction, Ranking
from halluscope.red_flags.thresholds import FIRED_COLUMNS
from halluscope.serialization.migrations import compute_exact_text_keys


@dataclass(frozen=True)
class Provenance:
    """Hashes that identify the examples that a detector has used.

    Attributes:
        question_count: The number of training questions.
        split_rule: The sentence that describes which examples count as held out.
        training_keys: `Examples.link_keys` of the training set.
        calibration_keys: `Examples.link_keys` of the calibration examples.
        exact_text_keys: Hashes of training questions that match only the identical text.
        training_set: A phrase that names the training set. It is empty for in-memory data.
        validation_verdict: The verdict on that set's held-out domains.
    """

    question_count: int
    split_rule: str
    training_keys: Sequence[str]
    calibration_keys: Sequence[str] = ()
    exact_text_keys: Sequence[str] = ()
    training_set: str = ""
    validation_verdict: str = ""

    def describe(self) -> str:
        """A phrase that names the training set and gives its size."""
        size = f"{self.question_count:,} questions"
        return f"{self.training_set} ({size})" if self.training_set else size

    def select_held_out(self, examples: Examples) -> Examples:
        """The examples that are linked to no training or calibration example."""
        used_keys = {*self.training_keys, *self.calibration_keys, *self.exact_text_keys}

        def is_held_out(example: Example) -> bool:
            exact_text_keys = compute_exact_text_keys(example) if self.exact_text_keys else ()
            return used_keys.isdisjoint({*example.link_keys, *exact_text_keys})

        return examples[list(map(is_held_out, examples))]


@dataclass(frozen=True)
class DetectorState:
    """Everything that `fit` learns.

    Attributes:
        feature_means: Each feature's mean over the training answers: the reference point of attribution.
        position_threshold: The threshold of the position baseline, if the training set had spans.
        requires_context: Whether every training example had a passage.
        prompt_scorer: The risk before an answer, if the training set had the model's own answers.
        validation: The out-of-fold evaluation of a fit on the general set. It is not saved.
    """

    probes: Mapping[str, Probe]
    risk_model: RiskModel
    baselines: Baselines
    provenance: Provenance
    feature_means: Reduced
    position_threshold: float | None = None
    requires_context: bool = False
    prompt_scorer: PromptScorer | None = None
    validation: Evaluation | None = field(default=None, repr=False)

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "validation"} | {
            "probes": [export_probe(probe) for probe in self.probes.values()],
            "risk_model": self.risk_model.state_dict(),
            "baselines": vars(self.baselines),
            "provenance": vars(self.provenance),
            "prompt_scorer": self.prompt_scorer and self.prompt_scorer.state_dict(),
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], custom_classes: Sequence[type[Probe]] = ()) -> Self:
        probes = {entry["name"]: restore_probe(entry, custom_classes) for entry in state["probes"]}
        return cls(
            probes=probes,
            risk_model=RiskModel.from_state_dict(state["risk_model"], list(probes)),
            baselines=Baselines(**state["baselines"]),
            provenance=Provenance(**state["provenance"]),
            feature_means=state["feature_means"],
            position_threshold=state["position_threshold"],
            requires_context=state["requires_context"],
            prompt_scorer=state["prompt_scorer"] and PromptScorer.from_state_dict(state["prompt_scorer"]),
        )


class ModelSignature:
    """The weights of `model` at the time of a fit or a load. `fingerprint` is computed if it is None."""

    def __init__(self, model: HookedModel, fingerprint: dict[str, Any] | None = None) -> None:
        self.fingerprint = fingerprint or compute_model_fingerprint(model)
        self._matching_digests = {model.get_weights_digest()}

    def check_model(self, model: HookedModel) -> None:
        """Raise if `model` has changed in anything but its dtype and device."""
        if (digest := model.get_weights_digest()) in self._matching_digests:
            return
        if differences := find_model_differences(model, self.fingerprint):
            raise ModelMismatchError(
                f"The model {model.name} has changed since the detector was fitted or loaded: "
                f"{'; '.join(differences)}. Restore the model, or fit again."
            )
        self._matching_digests.add(digest)


@dataclass(frozen=True, eq=False, repr=False)
class FittedDetector:
    """An immutable snapshot. A result keeps one, so refitting or changing a setting does not affect it."""

    model: HookedModel
    state: DetectorState
    signature: ModelSignature
    false_alarm_rate: float = 0.1
    base_rate: float | None = None
    span_threshold: float | None = None
    seed: int = 0
    auto_window: bool = False  # Whether a refit selects the `window` and `entity` probes by its data.

    def __post_init__(self) -> None:
        check_rates(false_alarm_rate=self.false_alarm_rate, base_rate=self.base_rate)

    @property
    def settings(self) -> dict[str, Any]:
        names = "false_alarm_rate", "base_rate", "span_threshold", "seed"
        return {name: getattr(self, name) for name in names}

    @property
    def probes(self) -> Mapping[str, Probe]:
        return self.state.probes

    @cached_property
    def risk_model(self) -> RiskModel:
        risk_model = self.state.risk_model
        return copy.replace(risk_model, false_alarm_rate=self.false_alarm_rate, base_rate=self.base_rate)

    @cached_property
    def ensemble(self) -> ProbeEnsemble:
        return ProbeEnsemble(self.model, self.probes, self.risk_model.ood_detector.layer)

    @cached_property
    def red_flag_probe(self) -> RedFlagSource | None:
        return find_probe(self.probes, RedFlagSource)

    @cached_property
    def lookback_probe(self) -> LookbackSource | None:
        return find_probe(self.probes, LookbackSource)

    @property
    def notice(self) -> str | None:
        """The reason why no answer can be flagged, or None."""
        if (rate := self.risk_model.requested_rate) is None:
            return None
        shortfall = describe_sample_shortfall(self.risk_model.truthful_count, rate)
        return shortfall and (
            f"{shortfall} The detector ranks answers by risk but flags none. "
            "Fit or calibrate on more answers, or increase false_alarm_rate."
        )

    @property
    def prompt_scorer(self) -> PromptScorer:
        if self.state.prompt_scorer is None:
            raise InputError(
                "This detector has no prompt probe, which requires the model's own correct and incorrect "
                "answers. Fit it without data, or on the output of label_generations."
            )
        return self.state.prompt_scorer

    def score_prompt(self, prompt: Example) -> float:
        self.check_inputs([prompt], answered=False)
        return self.prompt_scorer.compute_risk(self.model, self.model.encode_prompts([prompt])).item()

    def check_model(self) -> None:
        self.signature.check_model(self.model)

    def check_inputs(self, examples: Sequence[Example], *, answered: bool = True) -> None:
        """Raise if the model has changed, or if an example is invalid or lacks a required passage."""
        self.check_model()
        for example in examples:
            check_example(example, answered=answered)
            if self.state.requires_context and not get_passage(example):
                raise InputError(
                    f"{example.where or 'The input'} has no passage, but the detector was fitted only on "
                    "examples with one. Pass `context`, or map the passage column: "
                    "load_examples(source, columns={'context': 'NAME'}), or --column context=NAME. "
                    "To score without a passage, set detector.requires_context = False."
                )

    def encode_claims(self, examples: Sequence[Example]) -> list[Tokens]:
        """Check the examples, and encode the `ScoredText` of each."""
        self.check_inputs(examples)
        return self.model.encode_many(list(map(reduce_to_claims, examples)), allow_long_context=True)

    @torch.no_grad()
    def predict(self, values: Reduced, examples: Sequence[Example], is_stopping: bool = False) -> ScoreBatch:
        """`RiskModel.predict`, from the features of the examples' `ScoredText`."""
        scores = self.ensemble.compute_scores(values).numpy()
        return self.risk_model.predict(scores, values[OOD_KEY][:, 0], examples, is_stopping=is_stopping)

    def select_token_risk_probe(self, example: Example) -> TokenRiskSource | None:
        """A probe that requires a passage applies if `example` has one, and its group weights the probe."""
        group = self.risk_model.groups[self.risk_model.assign_group(example)[0]]
        for probe, weight in zip(self.probes.values(), group.calibration.weights, strict=True):
            if isinstance(probe, TokenRiskSource):
                requires_context = isinstance(probe, ContextSpecific) and probe.requires_context
                if not requires_context or (weight and get_passage(example)):
                    return probe
        return None

    def select_span_threshold(
        self, example: Example, risk: float, max_word_risk: float, is_flagged: bool
    ) -> float:
        """Unless `span_threshold` is set, only a flagged answer has spans, and has at least one."""
        if self.span_threshold is not None:
            return self.span_threshold
        probe = self.select_token_risk_probe(example)
        return min(probe.span_threshold if probe else risk / 2, max_word_risk) if is_flagged else math.inf

    def get_red_flags(
        self, k: int, direction: Direction = "hallucinated", by: str = "effect"
    ) -> pd.DataFrame:
        return require_probe(self.red_flag_probe, "sae").get_red_flags(k, direction, by)

    def get_ranking(self, examples: Any = None) -> Ranking:
        self.check_model()
        claims = None if examples is None else select_claims(load_examples(examples))
        return require_probe(self.red_flag_probe, "sae").get_ranking(self.model, claims, self.seed)

    def find_fired_red_flags(
        self, values: PerToken, pieces: Sequence[str], answer_length: int | None = None
    ) -> pd.DataFrame:
        """The unusually active red flags, each with its peak token. `pieces` are the tokens' texts."""
        if probe := self.red_flag_probe:
            table = probe.find_fired_red_flags(select_probe_values(values, probe.name), answer_length)
        else:
            table = pd.DataFrame(columns=FIRED_COLUMNS)
        table.insert(4, "token", [pieces[position] for position in table.position])
        return table


def check_rates(**rates: float | None) -> None:
    for name, rate in rates.items():
        if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) < 1):
            raise InputError(f"{name} must be a fraction in (0, 1), such as 0.1, got {rate!r}.")
