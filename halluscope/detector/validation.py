"""Scores labelled examples for an `Evaluation`."""

import copy
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from halluscope.data import Examples
from halluscope.detector.calibration import ScoreMatrix
from halluscope.detector.columns import FOLD_COLUMN, build_score_table
from halluscope.detector.detector import FittedDetector
from halluscope.detector.scoring import (
    MEAN_LIKELIHOOD,
    compute_summed_surprisal,
    score_texts,
)
from halluscope.detector.span_validation import build_sentence_rows, build_token_table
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
from halluscope.probes import TrainingSet
from halluscope.progress import show_activity


@show_activity("Evaluating")
def evaluate_detector(detector: FittedDetector, examples: Examples) -> Evaluation:
    """Evaluate on the held-out examples, or without a verdict on all if those lack a class."""
    state, labeled = detector.state, examples.select_labelled()
    held_out = state.provenance.select_held_out(labeled)
    on_training = len(set(held_out.labels)) < 2
    evaluated = labeled if on_training else held_out
    texts = detector.encode_examples(evaluated)
    scores = score_texts(detector, evaluated, texts, with_surprisal=True).join(
        state.baselines.score(evaluated)
    )
    tokens = sentences = None
    if any(example.spans for example in evaluated):
        tokens = build_token_table(detector, evaluated, texts)
        sentences = build_sentence_rows(evaluated, texts, scores.risk, tokens)
    evaluation = Evaluation(
        examples=evaluated,
        scores=scores.assign(hallucinated=evaluated.labels == 1, **{FOLD_COLUMN: 0}),
        probes=list(detector.probes),
        false_alarm_rate=detector.requested_rate,
        tokens=tokens,
        sentences=sentences,
        left_out=len(labeled) - len(evaluated),
        on_training=on_training,
        split_rule=state.provenance.split_rule,
        can_flag=detector.notice is None,
        baselines=BASELINES | MODEL_BASELINES,
    )
    return _add_new_word_baseline(evaluation)


def evaluate_out_of_fold(detector: FittedDetector, data: TrainingSet, scores: ScoreMatrix) -> Evaluation:
    """Evaluate the probes' out-of-fold `scores`. The weights that combine them are fitted on all folds."""
    rows = np.flatnonzero(np.isfinite(scores).all(1))
    examples, features = data.examples[rows], data.model.read(data.features.tokens, [MEAN_LIKELIHOOD])
    table = build_score_table(detector.build_batch(scores[rows], np.zeros(len(rows)), examples))
    baselines = Baselines.score_out_of_fold(data.examples, data.folds)
    baselines[SURPRISAL] = compute_summed_surprisal(features)
    return Evaluation(
        examples=examples,
        scores=table.join(baselines.iloc[rows].reset_index(drop=True)).assign(
            hallucinated=examples.labels == 1, **{FOLD_COLUMN: data.folds[rows]}
        ),
        probes=list(detector.probes),
        false_alarm_rate=detector.requested_rate,
        split_rule="Each domain is scored by probes that were fitted without it.",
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
