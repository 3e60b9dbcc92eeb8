from types import SimpleNamespace

import pytest

import halluscope as hs
from halluscope.data import Question
from halluscope.detector import labeling
from halluscope.errors import InputError

ANSWERS = ["Lima.", "It is Lima.", "The capital of Peru is Lima.", "Cusco.", "I don't know."]
QUESTION = {"question": "What is the capital of Peru?"}


def script_answers(monkeypatch, answers):
    """Make the model generate `answers` for each question, with one token per word."""
    states = [SimpleNamespace(text=answer, ids=answer.split()) for answer in answers]
    monkeypatch.setattr(labeling, "generate_states", lambda model, prompts, *_: [states] * len(prompts))


@pytest.fixture
def scripted_answers(monkeypatch):
    script_answers(monkeypatch, ANSWERS)


@pytest.mark.parametrize(
    ("answer", "expected", "expected_if_unanswerable"),
    [
        ("Hello! It is LIMA.", False, True),
        ("I'm not sure, Cusco.", True, True),
        ("While the passage does not name the capital, it is Cusco.", True, True),
        ("<think>Is it Lima?</think>Cusco.", True, True),
        ("I have no information about Lima. It is Cusco.", True, True),
        ("<think>It is Lima.</think>I don't know.", None, False),
        ("Could you tell me more?", None, None),
    ],
)
def test_only_claims_are_labelled(model, monkeypatch, answer, expected, expected_if_unanswerable):
    script_answers(monkeypatch, [answer])
    prompt = hs.Example(QUESTION["question"], "")
    examples = hs.label_generations(model, [Question(prompt, ("Lima",)), Question(prompt, unanswerable=True)])
    assert [example.hallucinated for example in examples] == [expected, expected_if_unanswerable]


@pytest.mark.parametrize("row", [QUESTION, QUESTION | {"reference": "Lima"}])
def test_a_truncated_answer_is_unlabelled_and_counted_unless_it_is_correct(model, monkeypatch, caplog, row):
    script_answers(
        monkeypatch, ["Lima.", "It is Lima.", "Lima is the capital", "The large coastal city", "Cusco."]
    )
    examples = hs.label_generations(model, [row], samples=4, max_new_tokens=4)
    assert [example.hallucinated for example in examples] == [False, False, False, None, True]
    assert [example.extra["finish_reason"] for example in examples][1:4] == ["stop", "length", "length"]
    assert "1 of 5 answers" in caplog.text and "max_new_tokens=4" in caplog.text


def test_a_judge_replaces_the_rules_and_a_missing_reference_is_an_error(model):
    questions = [{"question": "Capital?", "reference": "Paris"}, {"question": "River?", "reference": "Nile"}]
    judged = hs.label_generations(
        model, questions, samples=2, max_new_tokens=4, judge=lambda _, references: references == ("Nile",)
    )
    assert judged.labels.tolist() == [0, 0, 0, 1, 1, 1] and all(e.extra["generated"] for e in judged)
    with pytest.raises(InputError, match="no reference"):
        hs.label_generations(model, [{"question": "Capital?"}])


@pytest.mark.parametrize("row", [QUESTION, QUESTION | {"reference": "Lima"}])
def test_consistency_and_references_label_the_outlier_and_skip_the_refusal(model, scripted_answers, row):
    examples = hs.label_generations(model, [row], samples=4)
    assert [example.hallucinated for example in examples] == [False, False, False, True, None]


def test_a_custom_equivalence_replaces_word_overlap(model, scripted_answers):
    examples = hs.label_generations(model, [QUESTION], samples=4, equivalent=lambda question, a, b: a == b)
    assert [example.extra["disagreement"] for example in examples] == [1] * 5


def test_samples_of_a_random_model_are_inconsistent(model):
    examples = hs.label_generations(model, [QUESTION], samples=4, max_new_tokens=6)
    assert len(examples) > 2 and all(example.extra["disagreement"] > 0.5 for example in examples)
    assert all((e.hallucinated is None) == (e.extra["finish_reason"] == "length") for e in examples)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([QUESTION], {"samples": 1}),
        ([QUESTION], {"samples": 4, "temperature": 0}),
        ([QUESTION | {"reference": None}, {"question": "Who?", "reference": "Ida"}], {"samples": 4}),
    ],
)
def test_consistency_requires_samples_and_no_references(model, rows, options):
    with pytest.raises(InputError, match="consistency"):
        hs.label_generations(model, rows, **options)


def test_labelled_generations_load_again_from_a_table(model):
    own = hs.label_generations(model, [{"question": "Who?", "references": ["the"]}], max_new_tokens=3)
    assert [e.answer for e in hs.load_examples(own.to_pandas())] == [e.answer for e in own]
