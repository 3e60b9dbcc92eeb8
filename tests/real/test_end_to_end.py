import pytest

import halluscope as hs

pytestmark = pytest.mark.real


def test_a_real_model_learns_the_starter_set_and_scores_its_own_stream_as_it_scores_text():
    model = hs.HookedModel("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    train, test = hs.load_examples("starter")[:200].split(0.3)
    detector = hs.Detector(model).fit(train)
    evaluation = detector.evaluate(test)
    assert evaluation.table.auroc["risk"] > 0.9 and evaluation.summary["beats_baseline"]

    question, answer = "What is the capital of Peru?", ""
    for step in detector.stream(question, max_new_tokens=7):
        answer += step.text
        assert step.risk == pytest.approx(detector.score(question, answer).risk, abs=1e-3)
    assert "Lima" in answer
