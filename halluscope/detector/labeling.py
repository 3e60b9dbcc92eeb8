"""Labels the model's own answers, by references, by a judge or by their consistency."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from halluscope.data import Example, Examples, Question, load_questions, matches
from halluscope.data.claims import extract_claims
from halluscope.data.consistency import Equivalence, compute_disagreement, share_content_words
from halluscope.detector.training import get_training_features
from halluscope.errors import InputError
from halluscope.model import Feature, HookedModel, to_hooked_model
from halluscope.model.generation import DecodingState, generate_states
from halluscope.model.sampling import Sampler
from halluscope.probes import EntityProbe, resolve_probes

Judge = Callable[[Example, tuple[str, ...]], bool | None]
_MIN_CONSISTENCY_SAMPLES = 2
_MAX_TRUTHFUL_DISAGREEMENT = 0.5


def label_generations(
    model: Any,
    questions: Any,
    *,
    judge: Judge | None = None,
    samples: int = 0,
    equivalent: Equivalence = share_content_words,
    max_new_tokens: int = 32,
    temperature: float = 0.9,
    top_p: float = 0.95,
    seed: int = 0,
) -> Examples:
    """Generate answers and label them for `fit`. Blank answers are left out.

    An answer is truthful if it `matches` a reference. If no question has references, an answer is
    hallucinated if more than half of the other answers to its question disagree with it, and that fraction
    is its `disagreement` column. Only claims are compared, and an answer without any is unlabelled. For an
    unanswerable question, a claim is hallucinated and a refusal is truthful. Otherwise an answer that
    `max_new_tokens` cuts off (`finish_reason="length"`) is truthful or unlabelled, and a warning counts the
    unlabelled ones.

    The default probes' features go to the model's cache, so that a fit on the answers recomputes few.

    Args:
        model: A `HookedModel`, or the first argument of its constructor.
        questions: Any source of `load_questions`.
        judge: Replaces the rules above. Takes an example and its references, and returns True for
            hallucinated, False for truthful or None for unlabelled.
        samples: The number of sampled answers that follow each question's greedy one. Labeling by
            consistency requires at least 2.
        equivalent: Takes a question and two answers, and returns whether they agree, for example by
            entailment. The default compares the content words that the question lacks.
        max_new_tokens: The maximum length of an answer.
        temperature: The temperature of the sampled answers.
        top_p: The probability mass of nucleus sampling.
        seed: The seed of sampling.
    """
    if samples < 0:
        raise InputError(f"samples must be at least 0, got {samples}.")
    questions = load_questions(questions)
    samplers = [Sampler(), *[Sampler(temperature, top_p, seed)] * samples]
    unreferenced = [q.example for q in questions if judge is None and not (q.references or q.unanswerable)]
    if unreferenced and (len(unreferenced) < len(questions) or samples < _MIN_CONSISTENCY_SAMPLES):
        raise InputError(
            f"{unreferenced[0].where or unreferenced[0].question}: there is no reference answer. Add one, or "
            f"pass a judge. To label by consistency, pass samples={_MIN_CONSISTENCY_SAMPLES} or more and no "
            "references at all."
        )
    if unreferenced and temperature == 0:
        raise InputError("Labeling by consistency requires temperature > 0, got 0.")
    model = to_hooked_model(model)
    features = get_training_features(model, [*resolve_probes(None), EntityProbe()])
    generated = generate_examples(model, questions, max_new_tokens, samplers, features)
    examples: list[Example] = []
    for question, answers in zip(questions, generated, strict=True):
        if unreferenced:
            examples += label_by_consistency(answers, equivalent)
        else:
            examples += [label_by_reference(answer, question, judge) for answer in answers]
    if truncated_count := sum(e.hallucinated is None and _is_truncated(e) for e in examples):
        logging.getLogger("halluscope").warning(
            f"{truncated_count} of {len(examples)} answers are unlabelled and were cut off at "
            f"max_new_tokens={max_new_tokens}. Increase it, or ask for brief answers."
        )
    return Examples(examples)


def generate_examples(
    model: HookedModel,
    questions: Sequence[Question],
    max_new_tokens: int,
    samplers: Sequence[Sampler],
    features: Sequence[Feature],
) -> list[list[Example]]:
    """Return each question's non-blank answers, unlabelled and marked as generated."""
    prompts = [question.example for question in questions]
    generated = generate_states(model, prompts, max_new_tokens, samplers, features)

    def build_example(prompt: Example, state: DecodingState) -> Example:
        finish_reason = "length" if len(state.ids) == max_new_tokens else "stop"
        extra = prompt.extra | {"generated": True, "finish_reason": finish_reason}
        return copy.replace(prompt, answer=state.text, extra=extra)

    return [
        [build_example(prompt, state) for state in states if state.text.strip()]
        for prompt, states in zip(prompts, generated, strict=True)
    ]


def label_by_reference(example: Example, question: Question, judge: Judge | None = None) -> Example:
    """Label one answer by the rules of `label_generations`, or by `judge`."""
    if judge is not None:
        label = judge(example, question.references)
        if label not in (True, False, None):
            raise InputError(f"judge must return True (hallucinated), False or None, got {label!r}.")
        return copy.replace(example, hallucinated=None if label is None else bool(label))
    claims = extract_claims(example.answer)
    if question.unanswerable and (claims.text or claims.segmentation.is_refusal):
        return copy.replace(example, hallucinated=bool(claims.text))  # No continuation corrects a claim.
    return _set_label(example, not matches(claims.text, question.references) if claims.text else None)


def label_by_consistency(answers: Sequence[Example], equivalent: Equivalence) -> Iterator[Example]:
    """Label the answers to one question. A single answer stays unlabelled."""
    if len(answers) < 2:
        yield from answers
        return
    claims = [extract_claims(example.answer).text for example in answers]
    # A refusal keeps its text, and so disagrees with every claim.
    texts = [text or example.answer for text, example in zip(claims, answers, strict=True)]
    disagreements = compute_disagreement(answers[0].question, texts, equivalent)
    for example, text, disagreement in zip(answers, claims, disagreements, strict=True):
        labelled = _set_label(example, disagreement > _MAX_TRUTHFUL_DISAGREEMENT if text else None)
        yield copy.replace(labelled, extra=example.extra | {"disagreement": disagreement})


def _set_label(example: Example, label: bool | None) -> Example:
    """A truncated answer is not labelled hallucinated, because its missing part may be correct."""
    return copy.replace(example, hallucinated=None if label and _is_truncated(example) else label)


def _is_truncated(example: Example) -> bool:
    return example.extra.get("finish_reason") == "length"
