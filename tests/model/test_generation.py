"""Generation gives the tokens of `transformers`, and computes each position once."""

import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from model import reference
from model.reference import PASSAGE, compute_error
from transformers import GenerationConfig, TopPLogitsWarper

import halluscope as hs
from halluscope.model.engine.runners import FusedRunner
from halluscope.model.generation import BatchDecoder, generate_answers
from halluscope.model.sampling import Sampler, TokenSelector

QUESTIONS = [
    hs.Example(q, "", c)
    for q in ("What is the capital?", "Who?", "What is the capital?")
    for c in (None, PASSAGE)
]


def generate_ids(model, examples, token_count, sampler=None):
    decoder, sampler = BatchDecoder(model, model.encode_prompts(examples), token_count), sampler or Sampler()
    states = [decoder.start(index, sampler) for index in range(len(examples))]
    while not all(state.ended for state in states):
        states = decoder.extend(states)
    return [list(state.ids) for state in states]


def generate_reference_ids(model, hf_model, example, token_count):
    (prompt,) = model.encode_prompts([example])
    output = hf_model.generate(
        prompt.ids[None], max_new_tokens=token_count, do_sample=False, eos_token_id=-1, pad_token_id=-1
    )
    return output[0, len(prompt.ids) :].tolist()


@pytest.fixture
def without_end(monkeypatch):
    """Neither an end token nor a newline ends an answer."""
    monkeypatch.setattr("halluscope.model.engine.backend.Backend.get_end_token_ids", lambda self: set())
    monkeypatch.setattr(hs.HookedModel, "template", "chat")


@pytest.mark.parametrize("kind", sorted(set(tiny.KINDS) - {"bloom"}))
def test_64_tokens_are_those_of_transformers_and_each_position_is_computed_once(
    load_pair, record_passes, without_end, kind
):
    model, hf_model = load_pair(kind)
    with record_passes() as shapes:
        (ids,) = generate_ids(model, QUESTIONS[:1], 64)
    (prompt,) = model.encode_prompts(QUESTIONS[:1])
    assert len(ids) == 64 and sum(rows * length for rows, length in shapes) == len(prompt.ids) + 63
    logits = reference.compute_activations(hf_model, torch.cat([prompt.ids, torch.tensor(ids)]))["logits"]
    assert logits[len(prompt.ids) - 1 : -1].argmax(-1).tolist() == ids


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_5_text", "bloom", "bridge"])
def test_batched_answers_equal_those_generated_alone(load_pair, load_bridge, kind):
    model = load_bridge("llama") if kind == "bridge" else load_pair(kind)[0]
    assert generate_ids(model, QUESTIONS, 8) == [
        generate_ids(model, [question], 8)[0] for question in QUESTIONS
    ]


@pytest.mark.parametrize(
    "setting",
    [{"repetition_penalty": 1.8}, {"no_repeat_ngram_size": 1}, {"suppress_tokens": list(range(200, 400))}],
)
def test_the_checkpoints_logits_processors_apply(model, tmp_path, without_end, setting):
    directory = shutil.copytree(model.name, tmp_path / "model")
    GenerationConfig(**setting).save_pretrained(directory)
    configured, hf_model = hs.HookedModel(directory), reference.load_model(directory)
    expected = [generate_reference_ids(configured, hf_model, question, 24) for question in QUESTIONS[:3]]
    assert generate_ids(configured, QUESTIONS[:3], 24) == expected != generate_ids(model, QUESTIONS[:3], 24)


def test_the_checkpoints_top_k_limits_sampling(model, tmp_path):
    directory = shutil.copytree(model.name, tmp_path / "model")
    GenerationConfig(do_sample=True, top_k=1).save_pretrained(directory)
    greedy = generate_ids(model, QUESTIONS, 6)
    assert generate_ids(hs.HookedModel(directory), QUESTIONS, 6, Sampler(2.0, seed=0)) == greedy
    assert generate_ids(model, QUESTIONS, 6, Sampler(2.0, seed=0)) != greedy


@settings(max_examples=15, derandomize=True, database=None, deadline=None)
@given(seed=st.integers(0, 1000), top_p=st.floats(0.05, 1), temperature=st.floats(0.3, 2))
def test_sampling_has_the_distribution_of_transformers_nucleus(seed, top_p, temperature):
    logits = 2 * torch.randn(1, 12, generator=torch.Generator().manual_seed(seed))
    expected = TopPLogitsWarper(top_p)(None, logits / temperature).softmax(-1)[0].numpy()
    selector = TokenSelector(Sampler(temperature, top_p, seed), None, 0, torch.device("cpu"))
    drawn = selector.select(logits.repeat(20_000, 1), np.zeros((2, 0), int), [])
    frequencies = np.bincount(drawn, minlength=12) / len(drawn)
    np.testing.assert_allclose(frequencies, expected, atol=0.015)
    assert not frequencies[expected == 0].any()


def test_a_prompt_is_prefilled_once_and_finished_or_equal_answers_cost_nothing(
    model, record_passes, monkeypatch
):
    monkeypatch.setattr(model.backend, "get_end_token_ids", lambda: set(range(0, 400, 5)))
    (prompt,), sampler = model.encode_prompts(QUESTIONS[:1]), Sampler(1.0, seed=0)
    with record_passes() as shapes:
        decoder = BatchDecoder(model, [prompt], 40)
        states = [decoder.start(0, each) for each in [Sampler()] * 3 + [sampler] * 5]
        while not all(state.ended for state in states):
            states = decoder.extend(states)
    prefixes = {state.ids[:end] for state in states for end in range(1, min(len(state.ids) + 1, 40))}
    assert len({len(state.ids) for state in states}) > 2
    assert shapes[0] == (1, len(prompt.ids)) and sum(length for _, length in shapes[1:]) == len(prefixes)


def script_tokens(monkeypatch, ids):
    remaining = iter(ids)
    monkeypatch.setattr(TokenSelector, "select", lambda *args: [next(remaining)])


def test_a_token_that_holds_a_newline_ends_a_plain_answer(tmp_path, monkeypatch):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([".\nQ"])
    tiny.save("gpt2", tmp_path, vocab_size=len(tokenizer))
    model = hs.HookedModel(tmp_path, tokenizer=tokenizer)
    script_tokens(monkeypatch, tokenizer.encode(" the city.\nQ: Who?"))
    assert generate_ids(model, QUESTIONS[:1], 20) == [tokenizer.encode(" the city.")]


@settings(max_examples=20, derandomize=True, database=None, deadline=None)
@given(text=st.text("ab é🏛巴.\n", max_size=12).map("x{}".format))
def test_the_pieces_join_to_the_text_when_tokens_split_characters(model, text):
    with pytest.MonkeyPatch.context() as monkeypatch:
        script_tokens(monkeypatch, [*model.tokenizer.encode(text), model.tokenizer.eos_token_id])
        assert generate_answers(model, QUESTIONS[:1], 64, [Sampler()]) == [[text]]


def test_labelled_generations_keep_their_features(fresh_model, record_passes, monkeypatch):
    script_tokens(monkeypatch, [*fresh_model.tokenizer.encode("The capital is Paris. "), 1])
    examples = hs.label_generations(fresh_model, [{"question": "What is it?", "reference": "Paris"}])
    features = hs.Detector(fresh_model).needs(examples)
    with record_passes() as shapes:
        kept = fresh_model.extract(examples, features)
    computed = fresh_model.extract(examples, features, keep=False)
    assert (
        shapes == [] and max(compute_error(kept[feature], computed[feature]) for feature in features) < 1e-4
    )


def test_a_batch_of_questions_is_halved_until_it_fits_in_memory(fresh_model, monkeypatch):
    expected, run = generate_answers(fresh_model, QUESTIONS, 4, [Sampler()]), FusedRunner.run

    def run_within_limit(runner, batch):
        if len(batch.segment_lengths) > 1:
            raise torch.OutOfMemoryError
        return run(runner, batch)

    monkeypatch.setattr(FusedRunner, "run", run_within_limit)
    assert generate_answers(fresh_model, QUESTIONS, 4, [Sampler()]) == expected


def test_sampling_has_the_default_top_k_of_generate(load_pair):
    hf_model, logits = load_pair("llama")[1], torch.linspace(1, 0, 400).repeat(2000, 1)
    selector = TokenSelector(Sampler(1.0, seed=0), hf_model, 0, torch.device("cpu"))
    assert set(selector.select(logits, np.zeros((2, 0), int), [])) == set(range(50))


def test_logits_wait_for_another_threads_pass(fresh_model):
    backend, final = fresh_model.backend, torch.ones(1, tiny.D_MODEL)
    with ThreadPoolExecutor(2) as pool, backend.lock:
        futures = [
            pool.submit(backend.compute_logits, final, True),
            pool.submit(backend.apply_logit_lens, final[0]),
        ]
        assert not wait(futures, timeout=0.2).done
    assert all(future.result().isfinite().all() for future in futures)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_threads_generate_the_serial_answers(load_pair, kind):
    def generate(question):
        return generate_ids(load_pair(kind)[0], [question], 10)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, QUESTIONS * 2)) == list(map(generate, QUESTIONS)) * 2


def test_forced_tokens_have_the_extracted_signals_and_share_a_known_prefix(model, record_passes):
    signal, (prompt,) = hs.Signal("resid_post"), model.encode_prompts(QUESTIONS[:1])
    decoder, text = (
        BatchDecoder(model, [prompt], 20, [signal]),
        model.encode(QUESTIONS[0].question, "The city is Rome"),
    )
    ids, root = text.ids[text.answer_start :].tolist(), decoder.start(0, Sampler())
    known = decoder.force_tokens([*ids[:2], 7], [root])
    with record_passes() as shapes:
        state = decoder.force_tokens(ids, [root, known])
    feature = hs.Feature(signal, hs.Last())
    assert shapes == [(1, len(ids) - 2)]
    assert compute_error(decoder.gather(signal, [state]), model.read([text], [feature])[feature]) < 1e-4
