import pytest

import halluscope as hs
from halluscope.detector import labeling

ANSWERS = ["Lima.", "It is Lima.", "The capital of Peru is Lima.", "Cusco.", "I don't know."]
QUESTION = {"question": "What is the capital of Peru?"}


@pytest.fixture
def scripted_answers(monkeypatch):
    monkeypatch.setattr(labeling, "generate_answers", lambda model, prompts, *_: [ANSWERS] * len(prompts))


@pytest.mark.parametrize("row", [QUESTION, QUESTION | {"reference": "Lima"}])
def test_consistency_and_references_label_the_outlier_and_skip_the_refusal(model, scripted_answers, row):
    examples = hs.label_generations(model, [row], samples=4)
    assert [example.hallucinated for example in examples] == [False, False, False, True, None]


def test_a_custom_equivalence_replaces_word_overlap(model, scripted_answers):
    examples = hs.label_generations(model, [QUESTION], samples=4, equivalent=lambda question, a, b: a == b)
    assert [example.extra["disagreement"] for example in examples] == [1] * 5


def test_samples_of_a_random_model_are_inconsistent(model):
    examples = hs.label_generations(model, [QUESTION], samples=4, max_new_tokens=6)
    assert len(examples) > 2 and examples.labels.all()


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([QUESTION], {"samples": 1}),
        ([QUESTION], {"samples": 4, "temperature": 0}),
        ([QUESTION | {"reference": None}, {"question": "Who?", "reference": "Ida"}], {"samples": 4}),
    ],
)
def test_consistency_requires_samples_and_no_references(model, rows, options):
    with pytest.raises(hs.HalluscopeError, match="consistency"):
        hs.label_generations(model, rows, **options)


def test_labelled_generations_load_again_from_a_table(model):
    own = hs.label_generations(model, [{"question": "Who?", "references": ["the"]}], max_new_tokens=3)
    assert [e.answer for e in hs.load_examples(own.to_pandas())] == [e.answer for e in own]
