"""A fitted detector with fixed settings: maps features to risks, flags and token risks."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from halluscope.data import Example, is_refusal
from halluscope.detector.calibration import Calibration, ScoreMatrix
from halluscope.detector.columns import ScoreBatch
from halluscope.detector.ensemble import OOD_KEY, PerToken, ProbeEnsemble, Reduced, select_probe_values
from halluscope.detector.ood import compute_script_novelty
from halluscope.detector.prompt_risk import PromptScorer
from halluscope.detector.state import DetectorState
from halluscope.detector.thresholds import describe_sample_shortfall, get_min_sample_count
from halluscope.detector.variants import find_context_rows
from halluscope.errors import HalluscopeError
from halluscope.model import HookedModel, Tokens
from halluscope.probes import Probe
from halluscope.probes.protocols import (
    FIRED_COLUMNS,
    ContextSpecific,
    LookbackSource,
    RedFlagSource,
    TokenRiskSource,
    find_probe,
    require_probe,
)
from halluscope.red_flags import Direction, Ranking


@dataclass(frozen=True, eq=False, repr=False)
class FittedDetector:
    """An immutable snapshot. A result keeps one, so refitting or changing a setting does not affect it."""

    model: HookedModel
    state: DetectorState
    false_alarm_rate: float
    base_rate: float | None
    span_threshold: float | None
    seed: int
    is_context_variant: bool = False

    def __post_init__(self) -> None:
        check_rates(false_alarm_rate=self.false_alarm_rate, base_rate=self.base_rate)

    @property
    def settings(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("false_alarm_rate", "base_rate", "span_threshold", "seed")
        }

    @property
    def probes(self) -> Mapping[str, Probe]:
        return self.state.probes

    @cached_property
    def red_flag_probe(self) -> RedFlagSource | None:
        return find_probe(self.probes, RedFlagSource)

    @cached_property
    def lookback_probe(self) -> LookbackSource | None:
        return find_probe(self.probes, LookbackSource)

    @cached_property
    def token_risk_probe(self) -> TokenRiskSource | None:
        probe = find_probe(self.probes, TokenRiskSource)
        requires_context = isinstance(probe, ContextSpecific) and probe.requires_context
        return None if requires_context and not self.is_context_variant else probe

    @cached_property
    def ensemble(self) -> ProbeEnsemble:
        return ProbeEnsemble(self.model, self.probes, self.state.ood_detector.layer)

    @cached_property
    def calibration(self) -> Calibration:
        return self.state.calibration.with_base_rate(self.base_rate)

    @cached_property
    def context_variant(self) -> FittedDetector:
        """The detector that scores answers with a passage."""
        state = self.state
        if state.context_calibration is None or state.context_stop_calibration is None:
            return copy.replace(self, is_context_variant=True)
        calibration = state.context_calibration.with_base_rate(self.base_rate)
        is_fixed = state.fixed_threshold is not None
        variant_state = copy.replace(
            state,
            calibration=state.context_calibration,
            stop_calibration=state.context_stop_calibration,
            fixed_threshold=calibration.convert_risk_to_evidence(self.threshold) if is_fixed else None,
            context_calibration=None,
        )
        return copy.replace(self, state=variant_state, is_context_variant=True)

    def select_variant(self, example: Example) -> FittedDetector:
        return (
            self.context_variant if find_context_rows([example], self.state.min_context_length)[0] else self
        )

    @property
    def weights(self) -> pd.Series:
        return pd.Series(self.calibration.slope * self.calibration.weights, list(self.probes), name="weight")

    @cached_property
    def evidence_threshold(self) -> float:
        """The evidence above which an answer is flagged."""
        if self.state.fixed_threshold is not None:
            return self.state.fixed_threshold
        return self.calibration.compute_threshold(self.calibration.truthful_evidence, self.false_alarm_rate)

    @property
    def threshold(self) -> float:
        """`evidence_threshold` as a risk."""
        return float(self.calibration.compute_risk(self.evidence_threshold))

    @property
    def notice(self) -> str | None:
        """The reason why no answer can be flagged, or None."""
        if self.state.fixed_threshold is not None:
            return None
        shortfall = describe_sample_shortfall(self.state.truthful_count, self.false_alarm_rate)
        return shortfall and (
            f"{shortfall} The detector ranks answers by risk but flags none. "
            "Fit or calibrate on more answers, or increase false_alarm_rate."
        )

    @cached_property
    def peak_evidence(self) -> Float[np.ndarray, " answer"]:
        """The maximum running evidence of held-out truthful answers. The first access runs the model."""
        return self.state.get_peak_evidence(get_min_sample_count(self.false_alarm_rate))

    @cached_property
    def stop_threshold(self) -> float:
        """The evidence above which generation stops."""
        if shortfall := describe_sample_shortfall(len(self.peak_evidence), self.false_alarm_rate):
            raise HalluscopeError(
                f"on_risk='stop' with {shortfall} Calibrate on more answers, or increase false_alarm_rate."
            )
        calibration, rate = self.calibration, self.false_alarm_rate
        threshold = calibration.compute_threshold(self.peak_evidence, rate)
        if rate == calibration.interpolated_rate:  # A format 1 checkpoint keeps its saved threshold.
            return threshold
        # The peaks may come from easier answers than the flag's sample. Stop none that it would not flag.
        return max(threshold, calibration.compute_threshold(calibration.truthful_evidence, rate))

    @property
    def requested_rate(self) -> float | None:
        """The false-alarm rate that determines the threshold, or None after `set_threshold`."""
        return self.false_alarm_rate if self.state.fixed_threshold is None else None

    @property
    def prompt_scorer(self) -> PromptScorer:
        if self.state.prompt_scorer is None:
            raise HalluscopeError(
                "This detector has no prompt probe, which requires the model's own correct and incorrect "
                "answers. Fit it without data, or on the output of label_generations."
            )
        return self.state.prompt_scorer

    @property
    def prompt_threshold(self) -> float:
        """The prompt risk above which generation abstains."""
        sample_count = len(self.prompt_scorer.calibration.truthful_evidence)
        if shortfall := describe_sample_shortfall(sample_count, self.false_alarm_rate):
            raise HalluscopeError(
                f"on_risk='abstain' with {shortfall} Fit on more generated answers, or increase the rate."
            )
        return self.prompt_scorer.compute_threshold(self.false_alarm_rate)

    def score_prompt(self, prompt: Example) -> float:
        self.check_context(prompt)
        return self.prompt_scorer.compute_risk(self.model, self.model.encode_prompts([prompt])).item()

    def check_context(self, example: Example) -> None:
        """Raise if the detector requires a passage and `example` has none."""
        if self.state.requires_context and not example.has_context:
            raise HalluscopeError(
                f"{example.where or 'The input'} has no passage, but the detector was fitted only on "
                "examples with one. Pass `context`, or map the passage column: "
                "load_examples(source, columns={'context': 'NAME'}), or --column context=NAME. "
                "To score without a passage, set detector.requires_context = False."
            )

    def encode_examples(self, examples: Sequence[Example]) -> list[Tokens]:
        texts = self.model.encode_many(examples, allow_long_context=True)
        for example in examples:
            self.check_context(example)
        return texts

    @torch.no_grad()
    def score_features(self, values: Reduced, examples: Sequence[Example] = ()) -> ScoreBatch:
        """`examples` are the rows' texts. Without them, no row is a refusal or in an unknown script."""
        scores = self.ensemble.compute_scores(values).numpy()
        return self.build_batch(
            scores, self.state.ood_detector.compute_novelty(values[OOD_KEY][:, 0]), examples
        )

    def build_batch(
        self, scores: ScoreMatrix, novelty: Float[np.ndarray, " example"], examples: Sequence[Example]
    ) -> ScoreBatch:
        scripts, variants = self.state.scripts, (self.context_variant, self)
        has_context = (
            find_context_rows(examples, self.state.min_context_length)
            if examples
            else np.zeros(len(scores), bool)
        )
        if examples and scripts is not None:
            novelty = np.maximum(novelty, [compute_script_novelty(example, scripts) for example in examples])
        evidence = np.where(
            has_context, *(v.calibration.compute_evidence(scores, novelty <= 1) for v in variants)
        )
        return ScoreBatch(
            probe_scores=dict(zip(self.probes, scores.T, strict=True)),
            evidence=evidence,
            evidence_threshold=np.where(has_context, *(v.evidence_threshold for v in variants)),
            risk=np.where(has_context, *(v.calibration.compute_risk(evidence) for v in variants)),
            novelty=novelty,
            is_refusal=np.array([is_refusal(e.answer) for e in examples] or [False] * len(scores)),
        )

    def compute_token_risks(self, values: PerToken, *, smooth: bool = True) -> Float[np.ndarray, " token"]:
        """The trained token risks. Requires `token_risk_probe`."""
        probe = require_probe(self.token_risk_probe, "window")
        return probe.compute_token_risks(select_probe_values(values, probe.name), smooth=smooth)

    def get_span_threshold(self) -> float | None:
        """The `span_threshold` setting, else the trained one, else None."""
        if self.span_threshold is None and self.token_risk_probe:
            return self.token_risk_probe.span_threshold
        return self.span_threshold

    def get_red_flags(
        self, k: int, direction: Direction = "hallucinated", by: str = "effect"
    ) -> pd.DataFrame:
        return require_probe(self.red_flag_probe, "sae").get_red_flags(k, direction, by)

    def get_ranking(self, examples: Any = None) -> Ranking:
        return require_probe(self.red_flag_probe, "sae").get_ranking(self.model, examples, self.seed)

    def find_fired_red_flags(self, values: PerToken, pieces: Sequence[str]) -> pd.DataFrame:
        """The active red flags, each with the text of its peak token. `pieces` are the tokens' texts."""
        if probe := self.red_flag_probe:
            table = probe.find_fired_red_flags(select_probe_values(values, probe.name))
        else:
            table = pd.DataFrame(columns=FIRED_COLUMNS)
        table.insert(3, "token", [pieces[position] for position in table.position])
        return table


def check_rates(**rates: float | None) -> None:
    for name, rate in rates.items():
        if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) < 1):
            raise HalluscopeError(f"{name} must be a fraction in (0, 1), such as 0.1, got {rate!r}.")
