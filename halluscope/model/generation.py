"""Generates answers to many questions in batches, and caches their features."""

import copy
from collections.abc import Sequence

import numpy as np

from halluscope.data import Example
from halluscope.model.decoding import BatchDecoder, DecodingState
from halluscope.model.engine.batching import get_token_capacity, plan_batches, retry_with_half_budget
from halluscope.model.engine.extraction import ShardBuilder, merge_columns
from halluscope.model.engine.features import get_columns
from halluscope.model.engine.session import Session, estimate_bytes_per_token, get_default_budget
from halluscope.model.hooked_model import HookedModel
from halluscope.model.sampling import Sampler
from halluscope.model.signals import Feature
from halluscope.progress import track_progress


def generate_answers(
    model: HookedModel,
    examples: Sequence[Example],
    max_new_tokens: int,
    samplers: Sequence[Sampler],
    features: Sequence[Feature] = (),
) -> list[list[str]]:
    """Return the texts of `generate_states`."""
    answers = generate_states(model, examples, max_new_tokens, samplers, features)
    return [[state.text for state in states] for states in answers]


def generate_states(
    model: HookedModel,
    examples: Sequence[Example],
    max_new_tokens: int,
    samplers: Sequence[Sampler],
    features: Sequence[Feature] = (),
) -> list[list[DecodingState]]:
    """Return, for each question, one answer from each of the samplers.

    The `features` of the answers, which the forward passes compute in any case, go to the model's cache.
    """
    backend, prompts = model.backend, model.encode_prompts(examples, max_new_tokens)
    columns = merge_columns(
        [
            (column, layer)
            for feature in features
            for column in get_columns(feature)
            for layer in column.signal.get_layers(model.architecture)
            if column.signal.intervention is None
        ]
    )
    signals = [column.signal for column in columns]
    builder = ShardBuilder(backend, model.get_caches()[0], columns) if columns else None

    def generate_batch(rows: np.ndarray) -> list[list[DecodingState]]:
        decoder = BatchDecoder(model, [prompts[row] for row in rows], max_new_tokens, signals)
        states = [decoder.start(index, sampler) for index in range(len(rows)) for sampler in samplers]
        while not all(state.ended for state in states):
            states = decoder.extend(states)
        if builder is not None:
            questions = [examples[row] for row in rows for _ in samplers]
            _cache_features(model, builder, decoder.sessions[None], questions, states)
        return [states[start : start + len(samplers)] for start in range(0, len(states), len(samplers))]

    answers: list[list[DecodingState]] = []
    sizes = np.array([len(prompt.ids) + len(samplers) * max_new_tokens for prompt in prompts])
    capacity = get_token_capacity(backend.device, estimate_bytes_per_token(backend, signals))
    if set(backend.select_layout(set(sizes - (len(samplers) - 1) * max_new_tokens)).values()) != {"fused"}:
        capacity = model.batch_tokens or get_default_budget(backend, signals)

    def generate_remaining(capacity: int) -> None:
        start = len(answers)
        for rows in plan_batches(sizes[start:], capacity):
            answers.extend(generate_batch(start + rows))
            bar.update(len(rows))

    with track_progress(name="Generating", total=len(prompts), unit="question") as bar:
        retry_with_half_budget(generate_remaining, max(1, min(capacity, int(sizes.sum()))))
    return answers


def _cache_features(
    model: HookedModel,
    builder: ShardBuilder,
    session: Session,
    examples: Sequence[Example],
    states: Sequence[DecodingState],
) -> None:
    """Keep the features of the answers whose text encodes back to the tokens that were generated."""
    answered = [copy.replace(e, answer=s.text, spans=None) for e, s in zip(examples, states, strict=True)]
    texts = model.prompt_encoder.encode(answered)
    reusable = {
        text.sort_key.tobytes(): (text, state.path)
        for text, state in zip(texts, states, strict=True)
        if text.answer_length and not state.thought_ids
        if tuple(text.ids[len(state.prompt.ids) :].tolist()) == state.ids[: text.answer_length]
    }
    if reusable:
        builder.add(session, *zip(*reusable.values(), strict=True))
        with model.backend.lock:
            builder.flush()
