import copy
from dataclasses import replace

import numpy as np
import pytest
import synthetic

import halluscope as hs

CONTEXT = "The river is long."


def add_context(examples):
    """Every answer gets the word that marks an error elsewhere, which shifts the probes' scores."""
    return hs.Examples(
        replace(e, context=f"{CONTEXT} {e.question}", answer=f"{synthetic.TELL} {e.answer}") for e in examples
    )


TRAIN = synthetic.examples(150, seed=2) + add_context(synthetic.examples(76, seed=3))
PLAIN, GROUNDED = synthetic.examples(100, seed=4), add_context(synthetic.examples(100, seed=5))


@pytest.fixture(scope="module")
def mixed(model):
    return hs.Detector(model, ["centroid", "likelihood"]).fit(TRAIN)


def get_false_alarm_rate(detector, examples):
    return detector.score_many(examples).flagged[examples.labels == 0].mean()


def test_the_false_alarm_rate_holds_with_and_without_a_passage(mixed, model, monkeypatch):
    assert all(0.03 < get_false_alarm_rate(mixed, examples) < 0.17 for examples in (PLAIN, GROUNDED))
    monkeypatch.setattr("halluscope.detector.training.select_min_context_length", lambda _: None)
    pooled = hs.Detector(model, ["centroid", "likelihood"]).fit(TRAIN)
    assert not all(0.03 < get_false_alarm_rate(pooled, examples) < 0.17 for examples in (PLAIN, GROUNDED))


def test_tables_results_streams_and_checkpoints_agree(mixed, model, tmp_path):
    examples = PLAIN[:2] + GROUNDED[:2]
    results, table = list(mixed.results(examples)), mixed.score_many(examples)
    assert [result.risk for result in results] == pytest.approx(list(table.risk), abs=1e-4)
    assert results[0].threshold == mixed.threshold != results[2].threshold
    assert results[2].attribution.contribution.sum() == pytest.approx(results[2].logit)
    mixed.save(tmp_path)
    loaded = hs.Detector.load(tmp_path, model)
    assert loaded.score_many(examples).equals(table)
    variants = [detector.fitted_detector.context_variant for detector in (mixed, loaded)]
    assert variants[0].stop_threshold == variants[1].stop_threshold != mixed.fitted_detector.stop_threshold
    steps = []
    result = mixed.generate("Who?", CONTEXT, 4, on_step=steps.append)
    assert steps[-1].risk == pytest.approx(result.risk, abs=1e-4)


def test_a_fixed_threshold_is_one_risk_for_both_kinds(mixed):
    detector, examples = copy.copy(mixed).set_threshold(0.5), PLAIN + GROUNDED
    table = detector.score_many(examples)
    assert table.flagged.equals(table.risk > 0.5)
    flags = detector.set_threshold(precision=0.7, examples=examples).score_many(examples).flagged
    assert examples.labels[flags].mean() >= 0.7


def test_calibrate_refits_only_the_kinds_that_it_is_given(mixed):
    detector = copy.copy(mixed).calibrate(GROUNDED)
    assert detector.score_many(PLAIN).equals(mixed.score_many(PLAIN))
    assert not np.allclose(detector.score_many(GROUNDED).risk, mixed.score_many(GROUNDED).risk)
    with pytest.raises(hs.HalluscopeError, match="more answers without a passage"):
        detector.calibrate(GROUNDED + PLAIN[:4])


def test_passages_shorter_than_any_with_spans_share_the_other_calibration(model, tmp_path):
    annotated = [
        replace(e, context=f"{CONTEXT * 3} {e.question}") for e in synthetic.examples(60, seed=6, spans=True)
    ]
    short = add_context(synthetic.examples(10, seed=7))
    hs.Detector(model, ["likelihood", "window"]).fit([annotated, synthetic.examples(60), short]).save(
        tmp_path
    )
    detector = hs.Detector.load(tmp_path, model)
    results = list(detector.results([short[0], annotated[0]]))
    assert results[0].threshold == detector.threshold != results[1].threshold
    expected = [result.risk for result in results]
    assert list(detector.score_many([short[0], annotated[0]]).risk) == pytest.approx(expected, abs=1e-4)


def test_the_display_has_both_thresholds_and_both_sets_of_weights(mixed, detector):
    page = mixed._repr_html_()
    assert f"({mixed.score(GROUNDED[0]).threshold:.3f} with a passage)" in page
    assert "weight with a passage" in page and "with a passage" not in detector._repr_html_()
