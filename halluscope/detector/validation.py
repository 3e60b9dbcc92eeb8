"""Scores labelled examples for an `Evaluation`."""

import copy
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from halluscope.data import Examples
from halluscope.detector import scoring
from halluscope.detector.calibration import ScoreMatrix
from halluscope.detector.detector import FittedDetector
from halluscope.detector.ensemble import select_probe_values
from halluscope.detector.inputs import get_scored_text
from halluscope.detector.risk_model import FOLD_COLUMN, build_score_table
from halluscope.detector.sentences import build_sentence_table
from halluscope.evaluation.baselines import (
    BASELINES,
    CONTEXT_BASELINES,
    MODEL_BASELINES,
    NEW_WORDS,
    SURPRISAL,
    Baselines,
    count_new_words,
)
from halluscope.evaluation.evaluation import Evaluation
from halluscope.model import Tokens
from halluscope.probes import TrainingSet
from halluscope.probes.spans import get_character_labels, get_token_labels, score_words
from halluscope.progress import show_activity


@show_activity("Evaluating")
def evaluate_detector(detector: FittedDetector, examples: Examples) -> Evaluation:
    """Evaluate on the held-out examples, or without a verdict on all if those lack a class."""
    state, labeled = detector.state, examples.select_labelled()
    held_out = state.provenance.select_held_out(labeled)
    on_training = len(set(held_out.labels)) < 2
    evaluated = labeled if on_training else held_out
    texts = detector.encode_claims(evaluated)
    scores = scoring.score_texts(detector, evaluated, texts, with_surprisal=True)
    scores = scores.join(state.baselines.score(evaluated))
    evaluation = _create_evaluation(detector, evaluated, scores, 0, state.provenance.split_rule)
    evaluation = copy.replace(evaluation, left_out=len(labeled) - len(evaluated), on_training=on_training)
    if any(example.spans for example in evaluated):
        tokens, sentences = _build_span_tables(detector, evaluated, texts, scores)
        evaluation = copy.replace(evaluation, tokens=tokens, sentences=sentences)
    return _add_new_word_baseline(evaluation)


def evaluate_out_of_fold(detector: FittedDetector, data: TrainingSet, scores: ScoreMatrix) -> Evaluation:
    """Evaluate the probes' out-of-fold `scores`. The weights that combine them are fitted on all folds."""
    rows = np.flatnonzero(np.isfinite(scores).all(1))
    examples, features = data.examples[rows], data.model.read(data.features.tokens, [scoring.MEAN_LIKELIHOOD])
    table = build_score_table(detector.risk_model.predict(scores[rows], None, examples))
    baselines = Baselines.score_out_of_fold(data.examples, data.folds)
    baselines[SURPRISAL] = scoring.compute_summed_surprisal(features)
    table = table.join(baselines.iloc[rows].reset_index(drop=True))
    split_rule = "Each domain is scored by probes that were fitted without it."
    return _create_evaluation(detector, examples, table, data.folds[rows], split_rule)


def _create_evaluation(
    detector: FittedDetector,
    examples: Examples,
    scores: pd.DataFrame,
    folds: np.ndarray | int,
    split_rule: str,
) -> Evaluation:
    return Evaluation(
        examples=examples,
        scores=scores.assign(hallucinated=examples.labels == 1, **{FOLD_COLUMN: folds}),
        probes=list(detector.probes),
        false_alarm_rate=detector.risk_model.requested_rate,
        split_rule=split_rule,
        can_flag=detector.notice is None,
        baselines=BASELINES | MODEL_BASELINES,
    )


def merge_evaluations(evaluations: Sequence[Evaluation]) -> Evaluation:
    """Combine the evaluations of separate folds."""
    offsets = np.cumsum([0, *(len(evaluation.examples) for evaluation in evaluations[:-1])])
    scores = [evaluation.scores.assign(**{FOLD_COLUMN: fold}) for fold, evaluation in enumerate(evaluations)]
    first, *others = evaluations
    merged = copy.replace(
        first,
        examples=sum((evaluation.examples for evaluation in others), first.examples),
        scores=pd.concat(scores, ignore_index=True),
        tokens=_concatenate_parts([evaluation.tokens for evaluation in evaluations], offsets),
        sentences=_concatenate_parts([evaluation.sentences for evaluation in evaluations], offsets),
        left_out=sum(evaluation.left_out for evaluation in evaluations),
        can_flag=any(evaluation.can_flag for evaluation in evaluations),
        on_training=False,  # A fold with one class is still held out.
    )
    return _add_new_word_baseline(merged)  # Some folds may have had no context.


def _add_new_word_baseline(evaluation: Evaluation) -> Evaluation:
    if not any(example.context for example in evaluation.examples):
        return evaluation
    counts = [count_new_words(example, [example.answer])[0] for example in evaluation.examples]
    scores, baselines = evaluation.scores.assign(**{NEW_WORDS: counts}), {**evaluation.baselines}
    return copy.replace(evaluation, scores=scores, baselines=baselines | CONTEXT_BASELINES)


def _concatenate_parts(tables: Sequence[pd.DataFrame | None], offsets: Iterable[int]) -> pd.DataFrame | None:
    """Concatenate token or sentence tables, and shift each one's `example` column by its offset."""
    shifted = [
        table.assign(example=table.example + offset)
        for table, offset in zip(tables, offsets, strict=True)
        if table is not None
    ]
    return pd.concat(shifted, ignore_index=True) if shifted else None


def _build_span_tables(
    detector: FittedDetector, examples: Examples, texts: Sequence[Tokens], answers: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The labels and risks of the tokens, and of the sentences, of the answers with annotated spans.

    A token also has its counts of annotated, predicted and true-positive characters.
    """
    annotated = {i: mask for i, mask in enumerate(map(get_character_labels, examples)) if mask is not None}
    predictions = _predict_token_risks(detector, examples[list(annotated)], [texts[i] for i in annotated])
    token_tables, sentence_tables = [], []
    for (index, is_annotated), risks in zip(annotated.items(), predictions, strict=True):
        example, positions = examples[index], np.arange(len(risks))
        scored, text_offsets = get_scored_text(example.answer), texts[index].offsets
        offsets, risks = scored.map_token_offsets(text_offsets), risks * scored.has_claim
        risk, max_word_risk = answers.risk[index], score_words(scored.text, text_offsets, risks)[1].max()
        risk_threshold = detector.select_span_threshold(example, risk, max_word_risk, answers.flagged[index])
        masks = {"marked": is_annotated}
        for name, scores, threshold in [
            ("risk", risks, risk_threshold),
            ("position", positions, detector.state.position_threshold or 0),
        ]:
            is_predicted = np.zeros_like(is_annotated)
            for start, end, _, _ in scored.find_spans(text_offsets, scores, threshold):
                is_predicted[start:end] = True
            masks |= {f"{name}_found": is_predicted, f"{name}_hit": is_predicted & is_annotated}
        # An annotated character outside the claims counts with an adjacent token, as a miss.
        edges = np.r_[0, offsets[1:, 0], len(example.answer)]
        counts = {name: np.diff(np.r_[0, mask.cumsum()][edges]) for name, mask in masks.items()}
        labels = get_token_labels(example, copy.replace(texts[index], offsets=offsets))
        columns = {"example": index, "position": positions, "hallucinated": labels, "risk": risks}
        token_tables.append(pd.DataFrame(columns | counts))

        sentences = build_sentence_table(scored, risk, text_offsets, risks)
        labels = np.array([is_annotated[start:end].any() for start, end, _ in scored.sentences], bool)
        columns = {"example": index, "position": np.arange(len(sentences)), "hallucinated": labels}
        columns |= {"risk": sentences.risk, NEW_WORDS: count_new_words(example, sentences.text)}
        sentence_tables.append(pd.DataFrame(columns))
    return pd.concat(token_tables, ignore_index=True), pd.concat(sentence_tables, ignore_index=True)


def _predict_token_risks(
    detector: FittedDetector, examples: Examples, texts: Sequence[Tokens]
) -> Iterator[Float[np.ndarray, " token"]]:
    """Yield each answer's token risks. One probe for all answers uses cached features."""
    probe, *other_probes = map(detector.select_token_risk_probe, examples)
    is_chunked = any(scoring.requires_chunks(detector.model, text) for text in texts)
    if probe is None or is_chunked or any(other is not probe for other in other_probes):
        for result in scoring.compute_results(detector, examples):
            yield result.tokens.risk.to_numpy()
        return
    features = select_probe_values(detector.ensemble.features, probe.name)
    unreduced = [feature.without_reducer() for feature in features.values()]
    for batch in detector.model.read(texts, unreduced).split_batches(scoring.BATCH_TOKENS):
        by_answer = [batch[feature].split(batch.lengths.tolist()) for feature in unreduced]
        for answer in zip(*by_answer, strict=True):
            yield probe.compute_token_risks(dict(zip(features, answer, strict=True)))
