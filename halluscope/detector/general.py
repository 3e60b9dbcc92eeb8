"""Builds the general training set for a model, and fits a detector on it."""

import copy
from collections.abc import Sequence

import numpy as np

from halluscope.data import Examples, Question, has_negation
from halluscope.data.builtin import general
from halluscope.detector import training
from halluscope.detector.detector import DetectorState, FittedDetector, ModelSignature
from halluscope.detector.labeling import generate_examples, label_by_reference
from halluscope.detector.scoring import MEAN_LIKELIHOOD, compute_summed_surprisal
from halluscope.detector.validation import evaluate_out_of_fold
from halluscope.model import Feature, HookedModel
from halluscope.model.sampling import Sampler
from halluscope.probes import Probe

_MAX_NEW_TOKENS = 24


def fit_general_state(
    model: HookedModel,
    signature: ModelSignature,
    probes: Sequence[Probe],
    additional: Examples,
    false_alarm_rate: float,
    seed: int,
) -> DetectorState:
    """Fit `probes` on the general set and `additional`, and validate them on held-out domains."""
    examples, omitted = build_general_set(model, training.get_training_features(model, probes))
    state, data, scores, fold_ensembles = training.fit_state(model, probes, examples + additional, seed)
    detector = FittedDetector(model, state, signature, false_alarm_rate)
    # Without the truthful answers that the model finds improbable, the threshold would be too low.
    detector = copy.replace(detector, state=training.add_truthful_answers(detector, omitted))
    state = training.add_stop_samples(detector, data.examples, data.folds, fold_ensembles)
    validation = evaluate_out_of_fold(detector, data, scores)
    name = "the built-in general set" + f" and {len(additional):,} other answers" * bool(additional)
    provenance = copy.replace(state.provenance, training_set=name, validation_verdict=validation.verdict)
    return copy.replace(state, provenance=provenance, validation=validation)


def build_general_set(model: HookedModel, features: Sequence[Feature]) -> tuple[Examples, Examples]:
    """Return the training set, and the correct answers to the facts that it omits. `features` are cached.

    The training set has the written pairs that the model can distinguish, and its own answers.
    """
    pairs = general.load_fact_pairs()
    facts = select_known_facts(model, pairs, features)
    known = set(facts)
    omitted = Examples(example for example in pairs[::2] if example not in known)
    questions = [
        Question(prompt, references, unanswerable=not references)
        for prompt, references in general.load_general_questions()
    ]
    generated = generate_examples(model, questions, _MAX_NEW_TOKENS, [Sampler()], features)
    own_answers = Examples(
        label_by_reference(example, question)
        for question, examples in zip(questions, generated, strict=True)
        for example in examples
        if not has_negation(example.answer)  # "There is no such book" is correct.
    )
    own_answers = own_answers[~np.isnan(own_answers.labels)]
    return facts + general.load_passage_pairs() + general.load_nonexistent_pairs() + own_answers, omitted


def select_known_facts(model: HookedModel, pairs: Examples, features: Sequence[Feature] = ()) -> Examples:
    """Keep the pairs, each truthful then hallucinated, whose truthful answer is the more probable.

    The model's state cannot reveal an error in a fact that it does not know, so the others are label noise.
    """
    surprisal = compute_summed_surprisal(model.extract(pairs, [MEAN_LIKELIHOOD, *features]))
    return pairs[np.repeat(surprisal[::2] < surprisal[1::2], 2)]
