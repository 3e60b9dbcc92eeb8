"""Fits a detector's state, and recalibrates it."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int

from halluscope.data import Examples
from halluscope.data.contradictions import find_copied_rows
from halluscope.detector.calibration import Calibration, Column, Mask, ScoreMatrix
from halluscope.detector.detector import FittedDetector
from halluscope.detector.ensemble import OOD_KEY, ProbeEnsemble, Reduced
from halluscope.detector.ood import OODDetector, create_ood_feature, find_scripts, select_ood_layer
from halluscope.detector.prompt_risk import PromptScorer, create_prompt_features, select_prompt_layers
from halluscope.detector.scoring import score_examples
from halluscope.detector.state import DetectorState, Provenance
from halluscope.detector.stopping import StopCalibrationSet
from halluscope.detector.thresholds import compute_precision_threshold, describe_sample_shortfall
from halluscope.detector.variants import find_context_rows, select_min_context_length
from halluscope.errors import HalluscopeError
from halluscope.evaluation.baselines import Baselines
from halluscope.model import Feature, HookedModel
from halluscope.probes import Probe, TrainingSet
from halluscope.probes.protocols import ContextSpecific
from halluscope.probes.spans import find_best_f1_threshold, get_token_labels
from halluscope.progress import show_activity, track_progress


def get_training_features(model: HookedModel, probes: Sequence[Probe]) -> list[Feature]:
    probe_features = [*probe.get_training_features(model) for probe in probes]
    prompt_features = create_prompt_features(select_prompt_layers(model))
    return [create_ood_feature(select_ood_layer(model)), *prompt_features, *probe_features]


class FitResult(NamedTuple):
    state: DetectorState
    data: TrainingSet
    out_of_fold_scores: ScoreMatrix


@show_activity("Fitting")
def fit_state(model: HookedModel, probes: Sequence[Probe], examples: Examples, seed: int) -> FitResult:
    """Fit `probes` in place, then the calibration, the OOD detector, the prompt probe and the baselines."""
    folds, labeled = examples.assign_training_folds(seed), examples.select_labelled()
    features = model.extract(labeled, get_training_features(model, probes))
    data = TrainingSet(model, labeled, features, folds, seed, examples[np.isnan(examples.labels)])
    out_of_fold = {
        probe.name: probe.cross_fit(data) for probe in track_progress(probes, name="Fitting", unit="probe")
    }
    shared_folds = sorted(set.intersection(*(set(result.probes) for result in out_of_fold.values())))
    scored_rows = np.flatnonzero(np.isin(folds, shared_folds))
    for name, result in out_of_fold.items():
        if not result.scores[scored_rows].isfinite().all():
            raise HalluscopeError(f"The probe {name!r} gave a score that is not finite.")
    scores = torch.stack([result.scores.detach() for result in out_of_fold.values()], dim=1).double().numpy()

    ood_layer = select_ood_layer(model)
    ensemble = ProbeEnsemble(model, {probe.name: probe for probe in probes}, ood_layer)
    fold_ensembles = {
        fold: ProbeEnsemble(model, {name: r.probes[fold] for name, r in out_of_fold.items()}, ood_layer)
        for fold in shared_folds
    }
    ood_detector = OODDetector.fit(features[ensemble.features[OOD_KEY]][:, 0], folds, ood_layer)
    min_length, stop_sets = select_min_context_length(labeled[scored_rows]), {}
    is_split = min_length is not None
    is_context_specific = np.array([isinstance(p, ContextSpecific) and p.requires_context for p in probes])
    for has_context, rows in _split_calibration_rows(labeled, min_length).items():
        # Verbatim copies of a passage score far below real answers, so they must not set a threshold.
        is_real = ~find_copied_rows(labeled[rows])
        is_excluded = is_context_specific & (is_split and not has_context)  # A constant gets no weight.
        calibration = _fit_calibration(probes, labeled[rows], np.where(is_excluded, 0, scores[rows]), is_real)
        real = rows[is_real]
        stop_sets[has_context] = StopCalibrationSet(
            labeled[real], folds[real], fold_ensembles, calibration, ood_detector
        )
    state = DetectorState(
        probes=ensemble.probes,
        calibration=stop_sets[False].calibration,
        stop_calibration=stop_sets[False],
        ood_detector=ood_detector,
        baselines=Baselines.fit(labeled, folds),
        provenance=Provenance(
            len(set(labeled.question_ids)),
            labeled.split_rule,
            sorted(labeled.link_keys),
            training_set=", ".join(labeled.source_names),
        ),
        feature_means=_compute_feature_means(ensemble, data, scored_rows),
        position_threshold=_fit_position_threshold(data),
        requires_context=all(example.has_context for example in labeled),
        scripts=find_scripts(labeled),
        prompt_scorer=PromptScorer.fit(data),
        min_context_length=min_length or 0,
    )
    return FitResult(state.replace_calibration(True, stop_sets[True]) if is_split else state, data, scores)


def _fit_calibration(
    probes: Sequence[Probe], examples: Examples, scores: ScoreMatrix, sets_threshold: Mask
) -> Calibration:
    calibration = Calibration.fit(scores, examples.labels, sets_threshold)
    is_transferable = np.array([probe.is_transferable for probe in probes])
    if all(example.has_context for example in examples) and is_transferable.any():
        return calibration.with_transfer_weights(scores, is_transferable)
    return calibration


def _compute_evidence(detector: FittedDetector, table: pd.DataFrame) -> Column:
    """`table` is a result of `score_examples`."""
    scores = table[list(detector.probes)].to_numpy(float)
    return detector.calibration.compute_evidence(scores, table.familiar.to_numpy(bool))


def recalibrate_state(detector: FittedDetector, examples: Examples) -> DetectorState:
    """Refit the calibration and both thresholds, in place of any earlier recalibration.

    Of separate calibrations for answers with and without a passage, only those with examples are refitted.
    """
    state = detector.state
    is_split = state.context_calibration is not None
    kept_keys = state.provenance.calibration_keys if is_split else ()
    examples = copy.replace(state.provenance, calibration_keys=()).select_held_out(examples.select_labelled())
    for has_context, rows in _split_calibration_rows(
        examples, state.min_context_length if is_split else None
    ).items():
        if len(rows) or not len(examples):
            kind = f" {'with' if has_context else 'without'} a passage" * is_split
            _check_calibration_examples(examples[rows], detector.false_alarm_rate, kind)
            variant = detector.context_variant if has_context else detector
            evidence = _compute_evidence(variant, score_examples(detector, examples[rows]))
            calibration = variant.state.calibration.refit(evidence, examples.labels[rows])
            stop_set = StopCalibrationSet(
                examples[rows], 0 * rows, {0: detector.ensemble}, calibration, state.ood_detector
            )
            state = state.replace_calibration(has_context, stop_set)
    provenance = copy.replace(state.provenance, calibration_keys=sorted({*kept_keys, *examples.link_keys}))
    return copy.replace(state, provenance=provenance, fixed_threshold=None)


def _check_calibration_examples(examples: Examples, false_alarm_rate: float, kind: str) -> None:
    if len(set(examples.labels)) < 2:
        raise HalluscopeError(
            f"Calibration requires both classes among questions{kind} that the detector was not fitted on, "
            "because its scores on training questions are biased."
        )
    if shortfall := describe_sample_shortfall(int((examples.labels == 0).sum()), false_alarm_rate):
        raise HalluscopeError(f"{shortfall} Label more answers{kind}, or increase false_alarm_rate.")


def _split_calibration_rows(
    examples: Examples, min_length: int | None
) -> dict[bool, Int[np.ndarray, " row"]]:
    """Return the rows of each calibration, keyed by whether it is the one for answers with a passage."""
    if min_length is None:
        return {False: np.arange(len(examples))}
    kinds = find_context_rows(examples, min_length)
    return {False: np.flatnonzero(~kinds), True: np.flatnonzero(kinds)}


def add_truthful_answers(detector: FittedDetector, examples: Examples) -> DetectorState:
    """Add truthful answers that the probes were not fitted on to the flag's calibration sample."""
    calibration = detector.state.calibration
    added = _compute_evidence(detector, score_examples(detector, examples))
    evidence = np.sort(np.r_[calibration.truthful_evidence, added])
    stop_set = detector.state.stop_calibration
    assert isinstance(stop_set, StopCalibrationSet)
    calibration = copy.replace(calibration, truthful_evidence=evidence)
    return detector.state.replace_calibration(False, copy.replace(stop_set, calibration=calibration))


def fix_threshold(detector: FittedDetector, risk: float) -> DetectorState:
    """Return the state that flags the answers whose risk exceeds `risk`."""
    return copy.replace(detector.state, fixed_threshold=detector.calibration.convert_risk_to_evidence(risk))


def fit_precision_threshold(detector: FittedDetector, examples: Examples, precision: float) -> DetectorState:
    """Return the state with the lowest threshold whose flags on held-out `examples` have `precision`."""
    provenance = detector.state.provenance
    examples = copy.replace(provenance, calibration_keys=()).select_held_out(examples.select_labelled())
    if len(set(examples.labels)) < 2:
        raise HalluscopeError(
            "precision requires both classes among questions that the detector was not fitted on."
        )
    table = score_examples(detector, examples)
    is_claim = (table.decision != "refusal").to_numpy()
    logits = np.where(
        find_context_rows(examples, detector.state.min_context_length),
        *(
            v.calibration.compute_logit(_compute_evidence(v, table))
            for v in (detector.context_variant, detector)
        ),
    )
    evidence = (logits - detector.calibration.intercept) / detector.calibration.slope
    threshold = compute_precision_threshold(evidence[is_claim], examples.labels[is_claim], precision)
    calibration_keys = sorted({*provenance.calibration_keys, *examples.link_keys})
    provenance = copy.replace(provenance, calibration_keys=calibration_keys)
    return copy.replace(detector.state, fixed_threshold=threshold, provenance=provenance)


def _compute_feature_means(
    ensemble: ProbeEnsemble, data: TrainingSet, rows: Int[np.ndarray, " row"]
) -> Reduced:
    """`rows` are those that every probe has scored, so their features are already cached."""
    extracted, means = data.features.take(rows), {}
    for key, feature in ensemble.features.items():
        has_intervention = any(signal.intervention for signal in feature.signals)
        features = ensemble.model.read(extracted.tokens, [feature]) if has_intervention else extracted
        means[key] = features[feature].mean(0, keepdim=True)
    return means


def _fit_position_threshold(data: TrainingSet) -> float | None:
    if not any(example.spans for example in data.examples):
        return None
    token_labels = map(get_token_labels, data.examples, data.features.tokens, strict=True)
    annotated = [labels for labels in token_labels if labels is not None]
    positions = np.concatenate([np.arange(len(labels)) for labels in annotated])
    return find_best_f1_threshold(positions, np.concatenate(annotated))
