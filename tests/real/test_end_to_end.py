import pytest

import halluscope as hs
from halluscope.data.builtin import general
from halluscope.data.sentences import find_sentences
from halluscope.detector.sentences import find_evidence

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


def test_evidence_is_the_source_sentence_of_a_paraphrase(monkeypatch):
    pairs = [
        ("The ferry leaves the north pier at nine.", "Departure is at nine, from the north pier."),
        ("Tickets cost four euros for adults.", "An adult pays four euros."),
        ("Dogs may ride on the lower deck.", "The lower deck allows dogs."),
        ("The crossing takes half an hour in calm weather.", "In calm weather it lasts half an hour."),
    ]
    sources, claims = zip(*pairs, strict=True)
    model = hs.HookedModel("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    example = hs.Example("Describe the ferry.", " ".join(claims[i] for i in (2, 0, 3, 1)), " ".join(sources))
    ranges = find_sentences(example.answer), find_sentences(example.context)
    assert find_evidence(model, example, *ranges).tolist() == [2, 0, 3, 1]
    first_layer_heads = [(0, head) for head in range(8)]
    monkeypatch.setattr("halluscope.detector.sentences.get_evidence_heads", lambda _: first_layer_heads)
    assert find_evidence(model, example, *ranges).tolist() != [2, 0, 3, 1]


def test_the_general_detector_fits_on_a_real_model(monkeypatch, tmp_path):
    facts, questions = general.load_fact_pairs()[:384], general.load_general_questions()[::20]
    monkeypatch.setattr(general, "load_fact_pairs", lambda: facts)
    monkeypatch.setattr(general, "load_general_questions", lambda: questions)
    model = hs.HookedModel("EleutherAI/pythia-70m-deduped", dtype="float32")
    fitted = hs.Detector(model).fit()
    assert fitted.validation.table.auroc_low["risk"] > 0.6
    fitted.save(tmp_path)
    detector = hs.Detector.load(tmp_path, model)
    question, passage = "Who designed the bridge?", "The bridge opened in 1974. Ines Moreau designed it."
    truthful, invented, polite = (
        detector.score(question, answer, passage).risk
        for answer in (
            "Ines Moreau designed it.",
            "Karl Weber designed it.",
            "Hello! Karl Weber designed it.",
        )
    )
    assert truthful < invented == polite
