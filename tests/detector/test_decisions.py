import copy

import numpy as np
import pytest
import synthetic
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_curve

import halluscope as hs
from halluscope.detector.calibration import compute_precision_threshold

TEST = synthetic.examples(30, seed=1)


def test_each_decision_is_the_same_in_tables_results_and_headlines(detector):
    detector = copy.copy(detector)
    rows = [*TEST[:8], hs.Example("渡船几点开？", "渡船九点开。"), hs.Example("Who?", "I don't know.")]
    table = detector.score_many(rows)
    assert set(table.decision[:8]) >= {"flagged", "clear"}
    assert list(table.decision[8:]) == ["out_of_distribution", "refusal"]
    assert list(detector.score_many(rows, errors="record").decision) == list(table.decision)
    for result, decision in zip(detector.results(rows), table.decision, strict=True):
        assert result.to_dict()["decision"] == decision
        assert result.headline.lower().startswith(decision.replace("_", " "))


def test_a_refusal_is_not_flagged_at_any_threshold_but_a_hedged_claim_is(detector):
    detector = copy.copy(detector).set_threshold(1e-9)
    refusal, hedged = (detector.score("Who?", a) for a in ("I don't know.", "I don't know, maybe Ida."))
    assert refusal.risk == 0 and not refusal.flagged and refusal.spans.empty
    assert hedged.flagged


def test_the_surprisal_baseline_is_the_negative_log_probability(model, detector):
    (text,) = model.encode_many(TEST[:1])
    log_probabilities = model.lens(text.ids[None])[0, :-1].log_softmax(-1).gather(1, text.ids[1:, None])
    evaluation = detector.evaluate(TEST)
    assert evaluation.scores.surprisal[0] == pytest.approx(
        -log_probabilities[text.answer_start - 1 :].sum().item(), rel=1e-4
    )
    assert evaluation.table.kind["surprisal"] == "baseline"


def test_a_fixed_threshold_is_saved_and_lasts_until_the_rate_is_set(model, detector, tmp_path):
    fixed = copy.copy(detector).set_threshold(0.3)
    table = fixed.score_many(TEST)
    assert fixed.threshold == pytest.approx(0.3) and table.flagged.equals(
        (table.risk > 0.3).rename("flagged")
    )
    assert fixed.identity != detector.identity and "fixed threshold" in repr(fixed.evaluate(TEST))
    fixed.save(tmp_path / "detector")
    assert hs.Detector.load(tmp_path / "detector", model).threshold == pytest.approx(0.3)
    fixed.base_rate = 0.01
    assert fixed.score_many(TEST).flagged.equals(table.flagged)
    fixed.base_rate, fixed.false_alarm_rate = None, 0.1
    assert fixed.threshold == detector.threshold


def test_a_precision_threshold_is_met_and_its_examples_are_no_longer_held_out(detector):
    tuned = (
        copy.copy(detector)
        .set_threshold(precision=0.7, examples=TEST)
        .set_threshold(precision=0.8, examples=TEST)
    )
    assert TEST.labels[tuned.score_many(TEST).flagged].mean() >= 0.8
    assert tuned.evaluate(TEST + synthetic.examples(5, seed=2)).left_out == len(TEST)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=1, max_size=20), st.floats(0.1, 1))
def test_the_precision_threshold_has_the_highest_recall_of_scikit_learn(rows, precision):
    scores, labels = np.array([*rows, (0, True)], dtype=float).T
    precisions, _, thresholds = precision_recall_curve(labels, scores)
    if (sufficient := thresholds[precisions[:-1] >= precision]).size:
        threshold = compute_precision_threshold(scores, labels, precision)
        assert ((scores > threshold) == (scores >= sufficient.min())).all()
    else:
        with pytest.raises(hs.HalluscopeError, match="No threshold reaches"):
            compute_precision_threshold(scores, labels, precision)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"risk": 1.5},
        {"precision": 0.9},
        {"risk": 0.5, "precision": 0.9},
        {"precision": 90, "examples": TEST},
    ],
)
def test_invalid_threshold_arguments_are_refused(detector, arguments):
    with pytest.raises(hs.HalluscopeError, match="requires either|must be a fraction"):
        copy.copy(detector).set_threshold(**arguments)


@pytest.fixture(scope="module")
def prompt_detector(model):
    """The generated answer is wrong if the question ends with the marker word."""
    rows = [
        hs.Example(
            f"{index} {word}", "the city", hallucinated=word == synthetic.TELL, extra={"generated": True}
        )
        for index in range(30)
        for word in (synthetic.TELL, "river")
    ]
    return hs.Detector(model, "likelihood").fit(rows)


def test_generation_abstains_only_on_a_risky_prompt(model, prompt_detector, tmp_path):
    risky = f"77 {synthetic.TELL}"
    safe = min((f"{index} river" for index in range(30, 36)), key=prompt_detector.score_prompt)
    assert (
        prompt_detector.score_prompt(risky)
        > prompt_detector.prompt_threshold
        >= prompt_detector.score_prompt(safe)
    )
    declined = prompt_detector.generate(risky, max_new_tokens=3, on_risk="abstain")
    assert (declined.decision, declined.abstained, declined.flagged) == ("refusal", True, False)
    answered = prompt_detector.generate(safe, max_new_tokens=3, on_risk="abstain")
    assert (
        not answered.abstained and answered.answer == prompt_detector.generate(safe, max_new_tokens=3).answer
    )
    prompt_detector.save(tmp_path / "detector")
    assert hs.Detector.load(tmp_path / "detector", model).score_prompt(risky) == prompt_detector.score_prompt(
        risky
    )


def test_written_pairs_train_no_prompt_probe(detector):
    with pytest.raises(hs.HalluscopeError, match="label_generations"):
        detector.generate("Who?", on_risk="abstain")


def test_the_stop_threshold_is_not_below_the_flag_threshold(detector):
    risk_model = detector.fitted_detector.risk_model
    for peak, expected in ((-99.0, risk_model.get_threshold("all")), (99.0, 99)):
        changed = risk_model.with_group("all", peak_logits=np.full(20, peak))
        assert changed.get_stop_threshold("all") == pytest.approx(expected, abs=1e-3)
