import pytest
import synthetic
import torch

import halluscope as hs
from halluscope.data.builtin import general
from halluscope.detector.general import select_known_facts


@pytest.fixture(scope="module", autouse=True)
def small_general_set():
    facts, questions = general.load_fact_pairs()[:192], general.load_general_questions()[::12]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(general, "load_fact_pairs", lambda: facts)
        patch.setattr(general, "load_general_questions", lambda: questions)
        yield


@pytest.fixture(scope="module")
def general_detector(model):
    return hs.Detector(model).fit()


def test_only_facts_whose_correct_answer_is_more_probable_are_kept(model):
    pairs = general.load_fact_pairs()[:24]

    def compute_log_probability(text):
        log_probabilities = model.lens(text.ids[None])[0, :-1].log_softmax(-1)
        return log_probabilities.gather(1, text.ids[1:, None])[text.answer_start - 1 :].sum()

    with torch.no_grad():
        totals = list(map(compute_log_probability, model.encode_many(pairs)))
    expected = [pairs[row].question for row in range(0, 24, 2) if totals[row] > totals[row + 1]]
    assert 0 < len(expected) < 12
    assert [example.question for example in select_known_facts(model, pairs)[::2]] == expected


def test_the_default_fit_is_validated_on_whole_domains(general_detector):
    validation = general_detector.validation
    table = validation.examples.to_pandas().assign(fold=validation.scores.fold)
    assert "entity" in general_detector.probes and table.generated.eq(True).any()
    assert table.groupby("group").fold.nunique().eq(1).all()
    in_sample = general_detector.evaluate(validation.examples).table.auroc
    assert validation.table.auroc["linear"] < in_sample["linear"]


def test_the_threshold_also_uses_the_correct_answers_to_omitted_facts(model, general_detector):
    pairs = general.load_fact_pairs()
    omitted_count = (len(pairs) - len(select_known_facts(model, pairs))) // 2
    risk_model, trained = general_detector.fitted_detector.risk_model, general_detector.validation.examples
    trained_count = (trained.labels[risk_model.split_rows(trained)["all"]] == 0).sum()
    sample = risk_model.groups["all"].calibration.truthful_logits
    assert omitted_count and len(sample) == trained_count + omitted_count


def test_a_checkpoint_keeps_the_scores_and_the_name_of_the_training_set(model, general_detector, tmp_path):
    general_detector.save(tmp_path / "detector")
    loaded, test = hs.Detector.load(tmp_path / "detector", model), synthetic.examples(3)
    assert loaded.score_many(test).equals(general_detector.score_many(test))
    assert loaded.identity == general_detector.identity
    for detector in (general_detector, loaded):
        page = detector.report(path=tmp_path / "report.html").read_text()
        assert "built-in general set" in page and "held-out domains" in page
    assert "entity" not in loaded.fit(synthetic.examples(20)).probes and loaded.validation is None


def test_streaming_equals_scoring(general_detector):
    steps = list(general_detector.stream("What is the river?", max_new_tokens=4))
    result = general_detector.score("What is the river?", "".join(step.text for step in steps))
    assert steps[-1].risk == pytest.approx(result.risk, abs=1e-4) != steps[0].risk


def test_other_examples_can_be_added(model):
    detector = hs.Detector(model, "likelihood").fit(["general", synthetic.examples(10)])
    assert list(detector.probes) == ["likelihood"]
    assert "general set and 40 other answers" in detector._repr_html_()
