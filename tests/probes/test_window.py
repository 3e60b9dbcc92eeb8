from dataclasses import replace

import numpy as np
import pytest
import synthetic

import halluscope as hs

WORDS = [*synthetic.WORDS, "old", "long", "new", "small"]


def create_grounded_examples(question_count, seed):
    """An error is a word that its passage lacks. Every word is an error equally often."""
    rng, examples = np.random.default_rng(seed), []
    for number in range(question_count):
        words = rng.permutation(WORDS).tolist()
        answer = " ".join(words[:5])
        truthful = hs.Example(f"{seed}-{number}?", answer, f"A {' '.join(words[:8])}", hallucinated=False)
        edited = f"{answer[: answer.rindex(' ')]} {words[-1]}"
        spans = ((len(edited) - len(words[-1]), len(edited)),)
        examples += [truthful, replace(truthful, answer=edited, hallucinated=True, spans=spans)]
    return hs.Examples(examples)


@pytest.fixture(scope="module")
def mixed(model):
    examples = create_grounded_examples(125, 0) + synthetic.examples(65)
    return hs.Detector(model, ["likelihood", "window"]).fit(examples)


def test_words_that_the_passage_lacks_are_found(mixed):
    evaluation = mixed.evaluate(create_grounded_examples(40, 1))
    assert evaluation.table.auroc["window"] > 0.7 > 0.6 > evaluation.table.auroc["likelihood"]


def test_spans_on_passages_only_do_not_apply_to_other_answers(mixed):
    assert mixed.score(create_grounded_examples(1, 2)[1]).token_source == "spans"
    assert mixed.score("What is it?", "the city").token_source == "attribution"
    assert mixed.weights["window"] == 0 < mixed.fitted_detector.risk_model.weights["with a passage"]["window"]


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_streaming_equals_scoring_and_attribution_sums_to_the_logit(model, temperature):
    examples = create_grounded_examples(20, 3)
    detector = hs.Detector(model, [hs.WindowProbe(4, temperature=temperature)]).fit(examples)
    steps = []
    result = detector.generate(examples[0], max_new_tokens=30, on_step=steps.append)
    assert steps[-1].risk == pytest.approx(detector.score(examples[0], result.answer).risk, abs=1e-4)
    assert result.attribution.contribution.sum() == pytest.approx(result.logit)


def test_copied_sentences_set_no_threshold(model, tmp_path):
    documents = [
        f"The {word} was built in {1900 + n}. It is near the old {word} of Oslo."
        for n, word in enumerate(WORDS)
    ]
    with pytest.warns(UserWarning, match="flags none"):
        detector = hs.Detector(model, ["window"]).fit(
            hs.create_contradictions([f"In short: {text}" for text in documents])
        )
    test = create_grounded_examples(20, 4)
    assert not detector.score_many(test).flagged.any()
    detector.save(tmp_path)
    assert detector.calibrate(test).notice is None and detector.score_many(test).flagged.any()


def test_out_of_distribution_only_the_transferable_probes_count(model, tmp_path):
    train, test = create_grounded_examples(40, 5), create_grounded_examples(5, 6)
    hs.Detector(model, ["linear", "window"]).fit(train).save(tmp_path)
    detector = hs.Detector.load(tmp_path, model)
    foreign = replace(test[1], question="Где река?", answer="Река длинная, а город старый", spans=None)
    results = list(detector.results([*test, foreign]))
    assert results[0].familiar and not results[-1].familiar
    for result, risk in zip(results, detector.score_many([*test, foreign]).risk, strict=True):
        parts = result.contributions().set_index("part").contribution
        assert (parts["linear"] != 0) == result.familiar and parts["window"] != 0
        assert parts.sum() == pytest.approx(result.logit) and result.risk == pytest.approx(risk, abs=1e-4)
