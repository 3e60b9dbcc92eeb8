"""Fits a detector's state, and recalibrates it."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int

from halluscope.data import Examples
from halluscope.data.contradictions import find_copied_rows
from halluscope.detector.calibration import (
    ScoreMatrix,
    compute_precision_threshold,
    describe_sample_shortfall,
    get_min_sample_count,
)
from halluscope.detector.conditions import (
    InputCondition,
    describe_input,
    narrow_condition,
    select_group_conditions,
    split_rows_by_group,
)
from halluscope.detector.detector import DetectorState, FittedDetector, Provenance
from halluscope.detector.ensemble import OOD_KEY, ProbeEnsemble, Reduced
from halluscope.detector.inputs import find_claim_rows, get_passage, select_claims
from halluscope.detector.monitor import MIN_TOKENS_BEFORE_STOP
from halluscope.detector.ood import OODDetector, create_ood_feature, find_scripts, select_ood_layer
from halluscope.detector.prompt_risk import PromptScorer, create_prompt_features, select_prompt_layers
from halluscope.detector.risk_model import CalibrationGroup, RiskModel
from halluscope.detector.scoring import predict_examples, read_examples, run_probes
from halluscope.errors import InputError
from halluscope.evaluation.baselines import Baselines
from halluscope.model import Feature, Features, HookedModel
from halluscope.probes import Probe, TrainingSet
from halluscope.probes.base import find_generated_rows
from halluscope.probes.protocols import ContextSpecific
from halluscope.probes.spans import find_best_f1_threshold, get_token_labels
from halluscope.progress import show_activity, track_progress

_MIN_NEW_GROUP_SIZE, _OOD_FOLD_COUNT = 20, 5
# The sample of truthful answers for a stop threshold.
_MIN_STOP_ANSWERS, _MAX_STOP_ANSWERS, _STOP_TOKEN_BUDGET, _MIN_GENERATED_ANSWERS = 40, 150, 2000, 10


class FitResult(NamedTuple):
    """`state` has no stop thresholds yet. `fold_ensembles` were each fitted without their fold."""

    state: DetectorState
    data: TrainingSet
    out_of_fold_scores: ScoreMatrix
    fold_ensembles: dict[int, ProbeEnsemble]


def get_training_features(model: HookedModel, probes: Sequence[Probe]) -> list[Feature]:
    probe_features = [*probe.get_training_features(model) for probe in probes]
    prompt_features = create_prompt_features(select_prompt_layers(model))
    return [create_ood_feature(select_ood_layer(model)), *prompt_features, *probe_features]


@show_activity("Fitting")
def fit_state(model: HookedModel, probes: Sequence[Probe], examples: Examples, seed: int) -> FitResult:
    """Fit `probes` in place on the claims of `examples`, then the risk model, prompt probe and baselines."""
    whole_folds, whole_answers = examples.assign_training_folds(seed), examples.select_labelled()
    claims = select_claims(examples)
    folds, labeled = claims.assign_training_folds(seed), claims.select_labelled()
    features = model.extract(labeled, get_training_features(model, probes))
    data = TrainingSet(model, labeled, features, folds, seed, claims[np.isnan(claims.labels)])
    out_of_fold = {
        probe.name: probe.cross_fit(data) for probe in track_progress(probes, name="Fitting", unit="probe")
    }
    shared_folds = sorted(set.intersection(*(set(result.probes) for result in out_of_fold.values())))
    scored_rows = np.flatnonzero(np.isin(folds, shared_folds))
    for name, result in out_of_fold.items():
        if not result.scores[scored_rows].isfinite().all():
            raise InputError(f"The probe {name!r} gave a score that is not finite.")
    scores = torch.stack([result.scores.detach() for result in out_of_fold.values()], dim=1).double().numpy()

    ood_layer = select_ood_layer(model)
    ensemble = ProbeEnsemble(model, {probe.name: probe for probe in probes}, ood_layer)
    fold_ensembles = {
        fold: ProbeEnsemble(model, {name: r.probes[fold] for name, r in out_of_fold.items()}, ood_layer)
        for fold in shared_folds
    }
    conditions = select_group_conditions(labeled[scored_rows])
    groups = {
        name: _fit_group(probes, conditions[name], labeled[rows], scores[rows])
        for name, rows in split_rows_by_group(conditions, labeled).items()
    }
    ood_detector = OODDetector.fit(features[ensemble.features[OOD_KEY]][:, 0], folds, ood_layer)
    state = DetectorState(
        probes=ensemble.probes,
        risk_model=RiskModel(list(ensemble.probes), groups, ood_detector, find_scripts(labeled)),
        baselines=Baselines.fit(whole_answers, whole_folds),
        provenance=Provenance(
            len(set(whole_answers.question_ids)),
            whole_answers.split_rule,
            sorted(whole_answers.link_keys),
            training_set=", ".join(whole_answers.source_names),
        ),
        feature_means=compute_feature_means(ensemble, features.take(scored_rows)),
        position_threshold=_fit_position_threshold(data),
        requires_context=all(example.has_context for example in labeled),
        prompt_scorer=PromptScorer.fit(data),
    )
    return FitResult(state, data, scores, fold_ensembles)


def _fit_group(
    probes: Sequence[Probe], condition: InputCondition, examples: Examples, scores: ScoreMatrix
) -> CalibrationGroup:
    if condition.max_passage_length is not None:  # A constant column gets no weight.
        scores = np.where([isinstance(p, ContextSpecific) and p.requires_context for p in probes], 0, scores)
    # Verbatim copies of a passage score far below real answers, so they must not set a threshold.
    group = CalibrationGroup.fit(scores, examples.labels, ~find_copied_rows(examples), condition=condition)
    is_transferable = np.array([probe.is_transferable for probe in probes])
    if not (all(map(get_passage, examples)) and is_transferable.any()):
        return group
    return copy.replace(group, calibration=group.calibration.with_transfer_weights(scores, is_transferable))


def add_stop_samples(
    detector: FittedDetector,
    examples: Examples,
    folds: Int[np.ndarray, " example"] | None = None,
    fold_ensembles: Mapping[int, ProbeEnsemble] | None = None,
) -> DetectorState:
    """Return the state with new `peak_logits` for each group that has truthful answers among `examples`.

    A risk that is tested after every token exceeds the answer-level threshold far more often than one that
    is tested once. The stop threshold is therefore a quantile of the running maximum over truthful answers.

    Args:
        folds: The fold of each example, which `fold_ensembles[fold]` then scores. Without the two, the
            examples must be held out from the detector's probes.
    """
    if folds is None or fold_ensembles is None:
        folds, fold_ensembles = np.zeros(len(examples), int), {0: detector.ensemble}
    is_usable = (examples.labels == 0) & np.isin(folds, list(fold_ensembles))
    is_usable &= find_claim_rows(examples) & ~find_copied_rows(examples)
    examples, folds, risk_model = examples[is_usable], folds[is_usable], detector.state.risk_model
    for name, rows in risk_model.split_rows(examples).items():
        if len(rows):
            peaks = _compute_peak_logits(detector, name, examples[rows], folds[rows], fold_ensembles)
            risk_model = risk_model.with_group(name, peak_logits=peaks)
    return copy.replace(detector.state, risk_model=risk_model)


def _compute_peak_logits(
    detector: FittedDetector,
    group: str,
    examples: Examples,
    folds: Int[np.ndarray, " example"],
    fold_ensembles: Mapping[int, ProbeEnsemble],
) -> Float[np.ndarray, " answer"]:
    """The maximum running raw logit of each of a sample of the truthful `examples`, sorted."""
    min_count = max(get_min_sample_count(detector.false_alarm_rate), _MIN_GENERATED_ANSWERS)
    is_generated = find_generated_rows(examples)
    uses_generated = is_generated.sum() >= min_count
    candidates = np.flatnonzero(is_generated) if uses_generated else np.arange(len(examples))
    rows = np.random.default_rng(0).permutation(candidates)[: max(_MAX_STOP_ANSWERS, min_count)]
    texts = detector.encode_claims(examples[rows])
    budget_count = int(np.cumsum([text.answer_length for text in texts]).searchsorted(_STOP_TOKEN_BUDGET))
    rows = rows[: max(_MIN_STOP_ANSWERS, min_count, budget_count)]

    trajectories = []
    with track_progress(name="Calibrating the stop threshold", total=len(rows), unit="answer") as progress:
        for fold, ensemble in fold_ensembles.items():
            indices = np.flatnonzero(folds[rows] == fold)
            for reading in read_examples(ensemble, examples[rows[indices]], [texts[i] for i in indices]):
                prefixes = ensemble.reduce_prefixes(reading.values, MIN_TOKENS_BEFORE_STOP)
                scores = ensemble.compute_scores(prefixes).detach().numpy()
                ood_features = prefixes[OOD_KEY][:, 0]
                batch = detector.risk_model.predict(scores, ood_features, [reading.example] * len(scores))
                trajectories.append(batch.raw_logit)
                progress.update()
    peaks = np.array([logits.max() for logits in trajectories])
    if uses_generated:  # The model is most often correct on easy questions, whose logits are low.
        finals = np.array([logits[-1] for logits in trajectories])
        ranks = (finals.argsort().argsort() + 1) / (len(finals) + 1)
        truthful_logits = detector.risk_model.groups[group].calibration.truthful_logits
        peaks += (np.quantile(truthful_logits, ranks, method="weibull") - finals).clip(0)
    return np.sort(peaks)


def recalibrate_state(detector: FittedDetector, examples: Examples) -> DetectorState:
    """Refit each group that has enough of `examples`, and add one for each kind of input that none covers."""
    state, examples = detector.state, _select_calibration_examples(detector, examples)
    groups, errors = dict(state.risk_model.with_fixed_threshold(None).groups), {}
    is_used = np.zeros(len(examples), bool)
    has_passage = np.array([bool(get_passage(example)) for example in examples], dtype=bool)
    is_scorable = has_passage if state.requires_context and has_passage.any() else np.ones_like(has_passage)
    rows_by_group = _split_calibration_rows(state.risk_model, examples)
    for name, rows in rows_by_group.items():
        rows, kind = rows[is_scorable[rows]], f" {name}" if len(rows_by_group) > 1 and name != "all" else ""
        members = examples[rows]
        if error := _find_calibration_error(members, detector.false_alarm_rate, kind, name not in groups):
            errors[error] = len(rows)
            continue
        is_used[rows] = True
        if name in groups:
            raw_logits = predict_examples(detector, members).raw_logit
            group = groups[name].with_auroc(raw_logits, labels := members.labels)
            groups[name] = copy.replace(group, calibration=group.calibration.refit(raw_logits, labels))
        else:
            groups[name] = _fit_additional_group(detector, members)
    if not is_used.any():
        raise InputError(max(errors, key=errors.__getitem__))
    if not is_used.all():
        cause = " ".join(error for error, count in errors.items() if count) or "They lack a passage."
        message = f"calibrate left out {(~is_used).sum():,} of {len(examples):,} answers. {cause}"
        warnings.warn(message, stacklevel=3)
    risk_model = copy.replace(state.risk_model, groups=groups)
    # The examples of an earlier call still calibrate the groups that this one did not refit.
    kept_keys = state.provenance.calibration_keys if len(risk_model.groups) > 1 else ()
    calibration_keys = sorted({*kept_keys, *examples[is_used].link_keys})
    provenance = copy.replace(state.provenance, calibration_keys=calibration_keys)
    state = copy.replace(state, risk_model=risk_model, provenance=provenance)
    return add_stop_samples(copy.replace(detector, state=state), examples[is_used])


def _split_calibration_rows(risk_model: RiskModel, examples: Examples) -> dict[str, Int[np.ndarray, " row"]]:
    """The rows of each group, then the uncovered rows of each kind of input, under a new name."""
    rows_by_group: dict[str, list[int]] = defaultdict(list, {name: [] for name in risk_model.groups})
    for row, example in enumerate(examples):
        name, is_covered = risk_model.assign_group(example)
        if not is_covered:
            name = describe_input(example)
            while name in risk_model.groups:
                name += ", of another length"
        rows_by_group[name].append(row)
    return {name: np.array(rows, dtype=int) for name, rows in rows_by_group.items()}


def _fit_additional_group(detector: FittedDetector, examples: Examples) -> CalibrationGroup:
    """The group has its own OOD detector, since its activations are unlike those of the training set."""
    outputs = run_probes(detector.ensemble, examples, detector.encode_claims(examples))
    condition = narrow_condition(InputCondition(), examples)
    group = _fit_group(list(detector.probes.values()), condition, examples, outputs.scores)
    question_indices = np.unique(examples.question_ids, return_inverse=True)[1]
    indices = question_indices if question_indices.max() >= _OOD_FOLD_COUNT else np.arange(len(examples))
    folds, layer = indices % _OOD_FOLD_COUNT, detector.risk_model.ood_detector.layer
    return copy.replace(group, ood_detector=OODDetector.fit(outputs.ood_features, folds, layer))


def _find_calibration_error(
    examples: Examples, false_alarm_rate: float, kind: str, is_new: bool
) -> str | None:
    if is_new and len(examples) < _MIN_NEW_GROUP_SIZE:
        return f"A new calibration group requires {_MIN_NEW_GROUP_SIZE} answers{kind}, got {len(examples)}."
    if len(set(examples.labels)) < 2:
        return (
            f"Calibration requires both classes among questions{kind} that the detector was not fitted on, "
            "because its scores on training questions are biased."
        )
    shortfall = describe_sample_shortfall(int((examples.labels == 0).sum()), false_alarm_rate)
    return shortfall and f"{shortfall} Label more answers{kind}, or increase false_alarm_rate."


def add_truthful_answers(detector: FittedDetector, examples: Examples) -> DetectorState:
    """Add truthful answers that the probes were not fitted on to the samples of the flag thresholds."""
    risk_model, examples = detector.state.risk_model, examples[find_claim_rows(examples)]
    for name, rows in risk_model.split_rows(examples).items():
        if len(rows):
            calibration = risk_model.groups[name].calibration
            logits = np.r_[calibration.truthful_logits, predict_examples(detector, examples[rows]).raw_logit]
            calibration = copy.replace(calibration, truthful_logits=np.sort(logits))
            risk_model = risk_model.with_group(name, calibration=calibration)
    return copy.replace(detector.state, risk_model=risk_model)


def fit_precision_threshold(detector: FittedDetector, examples: Examples, precision: float) -> DetectorState:
    """Return the state with the lowest threshold whose flags on held-out `examples` have `precision`."""
    provenance, examples = detector.state.provenance, _select_calibration_examples(detector, examples)
    if len(set(examples.labels)) < 2:
        raise InputError(
            "precision requires both classes among questions that the detector was not fitted on."
        )
    logits = predict_examples(detector, examples).logit
    threshold = compute_precision_threshold(logits, examples.labels, precision)
    calibration_keys = sorted({*provenance.calibration_keys, *examples.link_keys})
    state = copy.replace(detector.state, risk_model=detector.risk_model.with_fixed_threshold(threshold))
    return copy.replace(state, provenance=copy.replace(provenance, calibration_keys=calibration_keys))


def compute_feature_means(ensemble: ProbeEnsemble, features: Features) -> Reduced:
    """`features` must have those of `ensemble`, apart from any under an intervention."""
    means = {}
    for key, feature in ensemble.features.items():
        has_intervention = any(signal.intervention for signal in feature.signals)
        source = ensemble.model.read(features.tokens, [feature]) if has_intervention else features
        means[key] = source[feature].mean(0, keepdim=True)
    return means


def _select_calibration_examples(detector: FittedDetector, examples: Examples) -> Examples:
    """The labelled examples that have a claim and are held out from training."""
    provenance = copy.replace(detector.state.provenance, calibration_keys=())
    examples = provenance.select_held_out(examples.select_labelled())
    return examples[find_claim_rows(examples)]


def _fit_position_threshold(data: TrainingSet) -> float | None:
    if not any(example.spans for example in data.examples):
        return None
    token_labels = map(get_token_labels, data.examples, data.features.tokens, strict=True)
    annotated = [labels for labels in token_labels if labels is not None]
    positions = np.concatenate([np.arange(len(labels)) for labels in annotated])
    return find_best_f1_threshold(positions, np.concatenate(annotated))
