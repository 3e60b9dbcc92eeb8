"""Labels the model's own answers, by references, by a judge or by their consistency."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from halluscope.data import Example, Examples, Question, is_refusal, load_questions, matches
from halluscope.data.consistency import Equivalence, compute_disagreement, share_content_words
from halluscope.detector.training import get_training_features
from halluscope.errors import HalluscopeError
from halluscope.model import Feature, HookedModel, to_hooked_model
from halluscope.model.generation import generate_answers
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
    is its `disagreement` column. A refusal is unlabelled, unless the question is unanswerable.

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
        raise HalluscopeError(f"samples must be at least 0, got {samples}.")
    questions = load_questions(questions)
    samplers = [Sampler(), *[Sampler(temperature, top_p, seed)] * samples]
    unreferenced = [q.example for q in questions if judge is None and not (q.references or q.unanswerable)]
    if unreferenced and (len(unreferenced) < len(questions) or samples < _MIN_CONSISTENCY_SAMPLES):
        raise HalluscopeError(
            f"{unreferenced[0].where or unreferenced[0].question}: there is no reference answer. Add one, or "
            f"pass a judge. To label by consistency, pass samples={_MIN_CONSISTENCY_SAMPLES} or more and no "
            "references at all."
        )
    if unreferenced and temperature == 0:
        raise HalluscopeError("Labeling by consistency requires temperature > 0, got 0.")
    model = to_hooked_model(model)
    features = get_training_features(model, [*resolve_probes(None), EntityProbe()])
    generated = generate_examples(model, questions, max_new_tokens, samplers, features)
    if unreferenced:
        return Examples(*label_by_consistency(answers, equivalent) for answers in generated)
    return Examples(
        label_by_reference(answer, question, judge)
        for question, answers in zip(questions, generated, strict=True)
        for answer in answers
    )


def generate_examples(
    model: HookedModel,
    questions: Sequence[Question],
    max_new_tokens: int,
    samplers: Sequence[Sampler],
    features: Sequence[Feature],
) -> list[list[Example]]:
    """Return each question's non-blank answers, unlabelled and marked as generated."""
    prompts = [question.example for question in questions]
    answers = generate_answers(model, prompts, max_new_tokens, samplers, features)
    return [
        [
            copy.replace(prompt, answer=text, extra=prompt.extra | {"generated": True})
            for text in filter(str.strip, texts)
        ]
        for prompt, texts in zip(prompts, answers, strict=True)
    ]


def label_by_reference(example: Example, question: Question, judge: Judge | None = None) -> Example:
    label: bool | None
    if judge is not None:
        label = judge(example, question.references)
    elif is_refusal(example.answer):
        label = False if question.unanswerable else None
    else:
        label = question.unanswerable or not matches(example.answer, question.references)
    if label not in (True, False, None):
        raise HalluscopeError(f"judge must return True (hallucinated), False or None, got {label!r}.")
    return copy.replace(example, hallucinated=None if label is None else bool(label))


def label_by_consistency(answers: Sequence[Example], equivalent: Equivalence) -> Iterator[Example]:
    """Label the answers to one question. A single answer stays unlabelled."""
    if len(answers) < 2:
        yield from answers
        return
    disagreements = compute_disagreement(answers[0].question, [e.answer for e in answers], equivalent)
    for example, disagreement in zip(answers, disagreements, strict=True):
        label = None if is_refusal(example.answer) else disagreement > _MAX_TRUTHFUL_DISAGREEMENT
        yield copy.replace(example, hallucinated=label, extra=example.extra | {"disagreement": disagreement})
