"""The decision layer: maps probe scores to risks and decisions, and defines the output columns."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Shaped
from scipy.special import expit
from scipy.stats import mannwhitneyu

from halluscope.data import Example
from halluscope.data.example import FIELDS
from halluscope.detector.calibration import (
    Calibration,
    Column,
    Mask,
    ScoreMatrix,
    compute_flag_threshold,
    describe_sample_shortfall,
)
from halluscope.detector.conditions import InputCondition, assign_group, describe_input, split_rows_by_group
from halluscope.detector.inputs import get_scored_text
from halluscope.detector.ood import OODDetector, Points, compute_script_novelty
from halluscope.errors import InputError
from halluscope.evaluation.baselines import BASELINES, CONTEXT_BASELINES, MODEL_BASELINES

NO_CLAIM_LOGIT = -40.0  # Stands for a risk of 0, and keeps JSON output and sums of contributions finite.
_MIN_AUROC, _SIGNIFICANCE_LEVEL = 0.6, 0.05
_UNRELIABLE_NOVELTY = 2.0  # Of an input that no group covers, or whose group is at chance.


@dataclass(frozen=True)
class CalibrationGroup:
    """The probe weights, the calibration and the threshold samples of one kind of input.

    Attributes:
        peak_logits: The maximum running raw logit of held-out truthful answers, for the stop threshold.
        fixed_threshold: The raw logit of `set_threshold`, which overrides the false-alarm rate.
        ood_detector: Replaces that of the `RiskModel`, and reads the same layer.
        auroc: That of the held-out answers, or None if it is not recorded.
        p_value: That of the one-sided test of `auroc` against 0.5.
    """

    calibration: Calibration
    condition: InputCondition = InputCondition()
    peak_logits: Float[np.ndarray, " answer"] = field(default_factory=lambda: np.zeros(0))
    fixed_threshold: float | None = None
    ood_detector: OODDetector | None = None
    auroc: float | None = None
    p_value: float = 0.0

    @classmethod
    def fit(
        cls, scores: ScoreMatrix, labels: Column, sets_threshold: Mask | bool = True, **fields: Any
    ) -> CalibrationGroup:
        """Fit on held-out probe scores, as `Calibration.fit` does. `fields` are the other attributes."""
        calibration = Calibration.fit(scores, labels, sets_threshold)
        group = cls(calibration, **fields).with_auroc(calibration.compute_raw_logit(scores), labels)
        # The weights favor the probes that are best on these labels, hence Bonferroni's correction.
        return copy.replace(group, p_value=min(1.0, group.p_value * scores.shape[1]))

    def with_auroc(self, raw_logits: Column, labels: Column) -> CalibrationGroup:
        """Return a copy that records the accuracy of held-out `raw_logits`. NaN values are ignored."""
        hallucinated, truthful = (raw_logits[np.isfinite(raw_logits) & (labels == label)] for label in (1, 0))
        test = mannwhitneyu(hallucinated, truthful, alternative="greater")
        auroc = float(test.statistic / (len(hallucinated) * len(truthful)))
        return copy.replace(self, auroc=auroc, p_value=float(test.pvalue))

    @property
    def is_at_chance(self) -> bool:
        return self.auroc is not None and (self.auroc < _MIN_AUROC or self.p_value >= _SIGNIFICANCE_LEVEL)

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "calibration": vars(self.calibration),
            "condition": vars(self.condition),
            "ood_detector": self.ood_detector and vars(self.ood_detector),
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        parts = {
            "calibration": Calibration(**state["calibration"]),
            "condition": InputCondition(**state["condition"]),
            "ood_detector": state["ood_detector"] and OODDetector(**state["ood_detector"]),
        }
        return cls(**{**state, **parts})


@dataclass(frozen=True)
class ScoreBatch:
    """The result of `RiskModel.predict`. The raw values are on the scale of each row's group."""

    probe_scores: dict[str, Column]
    raw_logit: Column
    raw_threshold: Column
    logit: Column
    threshold: Column
    novelty: Column
    ood_reasons: list[str]  # Empty for a familiar input.
    calibrations: list[Calibration]  # Those whose `weights`, `slope` and `intercept` gave each logit.
    has_claim: Mask
    is_refusal: Mask

    @property
    def risk(self) -> Column:
        return expit(self.logit) * self.has_claim

    @property
    def is_flagged(self) -> Mask:
        return (self.raw_logit > self.raw_threshold) & self.has_claim

    @property
    def is_familiar(self) -> Mask:
        return self.novelty <= 1

    @property
    def decision(self) -> Shaped[np.ndarray, " example"]:
        """The first that applies of "refusal", "out_of_distribution", "flagged" and "clear"."""
        conditions = [self.is_refusal, ~self.is_familiar, self.is_flagged]
        return np.select(conditions, ["refusal", "out_of_distribution", "flagged"], "clear")


@dataclass(frozen=True)
class RiskModel:
    """Makes every decision, for scoring, streaming, stopping and evaluation. It holds no language model.

    Attributes:
        probe_names: The columns of the score matrix.
        groups: The calibration groups. The first is the one that `Detector.threshold` describes.
        scripts: The writing systems of the training set. None accepts all.
        false_alarm_rate: The setting of the detector, as is `base_rate`. Neither is in `state_dict`.
    """

    probe_names: Sequence[str]
    groups: Mapping[str, CalibrationGroup]
    ood_detector: OODDetector
    scripts: Sequence[str] | None = None
    false_alarm_rate: float = 0.1
    base_rate: float | None = None

    @property
    def conditions(self) -> dict[str, InputCondition]:
        return {name: group.condition for name, group in self.groups.items()}

    def assign_group(self, example: Example) -> tuple[str, bool]:
        return assign_group(self.conditions, example)

    def split_rows(self, examples: Sequence[Example]) -> dict[str, Int[np.ndarray, " row"]]:
        return split_rows_by_group(self.conditions, examples)

    def predict(
        self,
        probe_scores: ScoreMatrix,
        ood_features: Points | None,
        examples: Sequence[Example],
        *,
        is_stopping: bool = False,
    ) -> ScoreBatch:
        """Decide on each row.

        Args:
            probe_scores: The scores of the examples' `ScoredText`.
            ood_features: The values of `create_ood_feature`. With None, only the text can be unfamiliar.
            examples: The user's examples.
            is_stopping: Flag at the stop threshold.
        """
        texts = [get_scored_text(example.answer) for example in examples]
        has_claim = np.array([text.has_claim for text in texts])
        names, is_covered = map(np.array, zip(*map(self.assign_group, examples), strict=True))
        contents = [example.question + text.text for example, text in zip(examples, texts, strict=True)]
        script_novelty = np.array([compute_script_novelty(text, self.scripts) for text in contents])
        novelty = np.maximum(script_novelty, np.where(is_covered, 0, _UNRELIABLE_NOVELTY))
        raw_logit, raw_threshold, logit, threshold = np.zeros((4, len(examples)))
        calibrations, ood_reasons = np.empty(len(examples), object), [""] * len(examples)
        for name in np.unique(names).tolist():
            group, calibration, rows = self.groups[name], self.get_calibration(name), names == name
            if ood_features is not None:
                ood_detector = group.ood_detector or self.ood_detector
                novelty[rows] = np.maximum(novelty[rows], ood_detector.compute_novelty(ood_features[rows]))
            raw_logit[rows] = calibration.compute_raw_logit(probe_scores[rows], novelty[rows] <= 1)
            raw_threshold[rows] = self.get_stop_threshold(name) if is_stopping else self.get_threshold(name)
            logit[rows] = calibration.compute_logit(raw_logit[rows])
            threshold[rows] = calibration.compute_risk(raw_threshold[rows])
            calibrations[rows] = calibration
            calibrations[rows & (novelty > 1)] = calibration.select_weights(is_familiar=False)
            calibrations[rows & ~has_claim] = copy.replace(calibration, slope=0, intercept=NO_CLAIM_LOGIT)
            if group.is_at_chance:
                novelty[rows] = np.maximum(novelty[rows], _UNRELIABLE_NOVELTY)
        for row in np.flatnonzero(has_claim & (novelty > 1)).tolist():
            ood_reasons[row] = self._explain_ood(examples[row], script_novelty[row])
        return ScoreBatch(
            probe_scores=dict(zip(self.probe_names, probe_scores.T, strict=True)),
            raw_logit=raw_logit,
            raw_threshold=raw_threshold,
            logit=np.where(has_claim, logit, NO_CLAIM_LOGIT),
            threshold=threshold,
            novelty=novelty * has_claim,
            ood_reasons=ood_reasons,
            calibrations=calibrations.tolist(),
            has_claim=has_claim,
            is_refusal=np.array([text.claims.segmentation.is_refusal for text in texts]),
        )

    def get_calibration(self, name: str) -> Calibration:
        return self.groups[name].calibration.with_base_rate(self.base_rate)

    def get_threshold(self, name: str) -> float:
        """The raw logit above which an answer of the group is flagged."""
        if (threshold := self.groups[name].fixed_threshold) is not None:
            return threshold
        return compute_flag_threshold(self.groups[name].calibration.truthful_logits, self.false_alarm_rate)

    def get_stop_threshold(self, name: str) -> float:
        """The raw logit above which generation stops."""
        group, rate = self.groups[name], self.false_alarm_rate
        if shortfall := describe_sample_shortfall(len(group.peak_logits), rate):
            raise InputError(
                f"on_risk='stop' with {shortfall} Set the rate before `fit` or `calibrate`, give them more "
                "answers, or increase false_alarm_rate."
            )
        # The peaks may come from easier answers than the flag's sample. Stop none that it would not flag.
        samples = group.peak_logits, group.calibration.truthful_logits
        return max(compute_flag_threshold(sample, rate) for sample in samples)

    @property
    def thresholds(self) -> dict[str, float]:
        """The risk above which an answer is flagged, by group."""
        return {
            name: float(self.get_calibration(name).compute_risk(self.get_threshold(name)))
            for name in self.groups
        }

    @property
    def weights(self) -> pd.DataFrame:
        """Probe × group: the change in the risk logit per unit of score."""
        weights = {name: g.calibration.slope * g.calibration.weights for name, g in self.groups.items()}
        return pd.DataFrame(weights, list(self.probe_names))

    @property
    def truthful_count(self) -> int:
        """The smallest number of held-out truthful answers behind a threshold."""
        return min(len(group.calibration.truthful_logits) for group in self.groups.values())

    @property
    def requested_rate(self) -> float | None:
        """The false-alarm rate that determines the thresholds, or None after `with_fixed_threshold`."""
        is_fixed = any(group.fixed_threshold is not None for group in self.groups.values())
        return None if is_fixed else self.false_alarm_rate

    def with_group(self, name: str, **changes: Any) -> RiskModel:
        """Return a copy in which the group `name` has the attribute values `changes`."""
        return copy.replace(self, groups={**self.groups, name: copy.replace(self.groups[name], **changes)})

    def with_fixed_threshold(self, logit: float | None) -> RiskModel:
        """Return a copy that flags above the risk logit `logit` or, with None, by `false_alarm_rate`."""
        risk_model = self
        for name in self.groups:
            threshold = None if logit is None else self.get_calibration(name).invert_logit(logit)
            risk_model = risk_model.with_group(name, fixed_threshold=threshold)
        return risk_model

    def state_dict(self) -> dict[str, Any]:
        groups = {name: group.state_dict() for name, group in self.groups.items()}
        return {"groups": groups, "ood_detector": vars(self.ood_detector), "scripts": self.scripts}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], probe_names: Sequence[str]) -> Self:
        groups = {name: CalibrationGroup.from_state_dict(group) for name, group in state["groups"].items()}
        return cls(probe_names, groups, OODDetector(**state["ood_detector"]), state["scripts"])

    def _explain_ood(self, example: Example, script_novelty: float) -> str:
        name, is_covered = self.assign_group(example)
        if script_novelty > 1:
            return "The text is in another script than the training data."
        if not is_covered:
            length = len(get_scored_text(example.answer).text)
            return f"No calibration group covers a {length:,}-character answer {describe_input(example)}."
        if self.groups[name].is_at_chance:
            auroc = self.groups[name].auroc
            return f"On such input the detector is not reliably above chance (held-out AUROC {auroc:.2f})."
        return "The model's activations are unlike those on the training data."


PROBE_SCORES = "*"  # expands to one column per probe
SCORE_COLUMNS: dict[str, Callable[[ScoreBatch], np.ndarray] | None] = {
    "risk": lambda batch: batch.risk,
    "decision": lambda batch: batch.decision,
    "flagged": lambda batch: batch.is_flagged,
    PROBE_SCORES: None,
    "familiar": lambda batch: batch.is_familiar,
    "chunked": None,
}
BOOLEAN_COLUMNS = ("flagged", "familiar", "chunked")
ERROR_COLUMN = "error"
TOKEN_COLUMNS = ("position", "token", "start", "end", "risk", "contribution")
FOLD_COLUMN = "fold"
BASE_PART = "base"  # the attribution row of the intercept


def get_score_columns(probe_names: Iterable[str] = ()) -> list[str]:
    """The columns of `score_many`, in order, without `ERROR_COLUMN`."""
    return [*(probe_names if name == PROBE_SCORES else [name]) for name in SCORE_COLUMNS]


def build_score_table(batch: ScoreBatch, is_chunked: Mask | bool = False) -> pd.DataFrame:
    columns = {name: compute(batch) for name, compute in SCORE_COLUMNS.items() if compute}
    table = pd.DataFrame(columns | batch.probe_scores).assign(chunked=is_chunked)
    return table[get_score_columns(batch.probe_scores)]


def check_probe_names(probe_names: Iterable[str]) -> None:
    """Raise if a probe's column would collide with another column of any table that has one per probe."""
    reserved = {*SCORE_COLUMNS, ERROR_COLUMN, *TOKEN_COLUMNS, FOLD_COLUMN, BASE_PART, *FIELDS}
    reserved |= {*BASELINES, *MODEL_BASELINES, *CONTEXT_BASELINES}
    reserved -= {PROBE_SCORES, "spans", "system", "history"}
    if collisions := sorted(reserved.intersection(probe_names)):
        raise InputError(
            f"The probe name {collisions[0]!r} is reserved for a column. "
            f"The reserved names are {', '.join(sorted(reserved))}."
        )
