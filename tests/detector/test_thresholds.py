"""The false-alarm rate, by simulation."""

import copy
import math

import numpy as np
import pytest
import synthetic

import halluscope as hs
from halluscope.detector.calibration import compute_fpr_threshold, get_min_sample_count
from halluscope.detector.inputs import find_claim_rows

POOL = synthetic.examples(300, answers=2, seed=7, noise=0.2)  # Truthful at even indices.
TRUTHFUL_TEST = POOL[400::2]


@pytest.mark.parametrize("rate", [0.01, 0.05, 0.1, 1 / 3, 0.9])
@pytest.mark.parametrize("extra_count", [0, 1, 4, 50])
def test_expected_rate_is_at_most_the_requested_one_and_tight(rate, extra_count):
    sample_count = get_min_sample_count(rate) + extra_count
    for values in (np.arange(sample_count + 1), np.arange(sample_count + 1) // 3, np.zeros(sample_count + 1)):
        # Under exchangeability each value is the new one with equal probability, so this mean is exact.
        expected_rate = np.mean(
            [value > compute_fpr_threshold(np.delete(values, i), rate) for i, value in enumerate(values)]
        )
        assert expected_rate <= rate + 1e-9
        if len(set(values)) == len(values):
            assert expected_rate > max(0, rate - 1 / (sample_count + 1) - 1e-9)


@pytest.mark.parametrize(("sample_count", "rate"), [(9, 0.1), (15, 0.1), (19, 0.05), (5, 0.3)])
def test_the_empirical_quantile_exceeds_the_rate_where_the_conformal_one_does_not(sample_count, rate):
    samples = np.random.default_rng(0).random((4000, sample_count))
    assert 1 - np.mean([compute_fpr_threshold(sample, rate) for sample in samples]) < rate + 0.005
    assert 1 - np.quantile(samples, 1 - rate, axis=1).mean() > rate + 0.03


@pytest.mark.parametrize(("rate", "required"), [(0.1, 9), (0.001, 999), (0.3, 3), (0.05, 19), (0.9, 1)])
def test_min_sample_count_is_the_smallest_with_a_finite_threshold(rate, required):
    assert get_min_sample_count(rate) == required
    assert compute_fpr_threshold(np.arange(required - 1), rate) == math.inf
    assert compute_fpr_threshold(np.arange(required), rate) < math.inf


def sample_questions(rng, question_count):
    has_claims = find_claim_rows(POOL[:400]).reshape(-1, 2).all(1)  # Random words can form a courtesy.
    questions = rng.choice(np.flatnonzero(has_claims), question_count, replace=False)
    return POOL[np.r_[2 * questions, 2 * questions + 1]]


@pytest.mark.parametrize("method", ["fit", "calibrate"])
@pytest.mark.parametrize(("truthful_count", "rate"), [(9, 0.1), (14, 0.2), (39, 0.05)])
def test_the_rate_holds_on_average_for_a_detector(model, monkeypatch, method, truthful_count, rate):
    monkeypatch.setattr("halluscope.detector.training.add_stop_samples", lambda detector, *_: detector.state)
    detector = hs.Detector(model, ["centroid"], false_alarm_rate=rate).fit(synthetic.examples(30))
    model.extract(POOL, detector.needs(POOL))
    rng, rates, control_rates = np.random.default_rng(0), [], []
    for _ in range(30):
        fitted = getattr(detector, method)(sample_questions(rng, truthful_count)).fitted_detector
        table, calibration = detector.score_many(TRUTHFUL_TEST), fitted.risk_model.get_calibration("all")
        control_threshold = np.quantile(calibration.truthful_logits, 1 - rate, method="lower")
        rates.append(table.flagged.mean())
        control_rates.append((table.risk > calibration.compute_risk(control_threshold)).mean())
    upper_bound = rate + 2 * np.std(rates) / np.sqrt(len(rates))
    assert rate / 3 < np.mean(rates) <= upper_bound
    if truthful_count == 9:
        assert np.mean(control_rates) > upper_bound


def test_too_few_truthful_answers_are_refused_and_change_nothing(detector):
    clone = copy.copy(detector)
    with pytest.raises(hs.HalluscopeError, match="at least 9 .* there are 8"):
        clone.calibrate(POOL[:16])
    with pytest.raises(hs.HalluscopeError, match="at least 999 .* there are 120"):
        clone.false_alarm_rate = 0.001
    assert clone.identity == detector.identity


def test_fit_on_too_few_truthful_answers_ranks_and_flags_nothing(model, tmp_path):
    with pytest.warns(UserWarning, match="at least 9 .* there are 5"):
        detector = hs.Detector(model, ["linear"]).fit(POOL[:10] + POOL[11:120:2])
    table = detector.score_many(POOL[400:])
    assert not table.flagged.any() and table.risk.nunique() > 100
    assert "flags none" in detector.report(POOL[400:], tmp_path / "report.html").read_text()
    with pytest.raises(hs.HalluscopeError, match="on_risk='stop'.*at least 9"):
        detector.generate("What?", on_risk="stop")
    detector.false_alarm_rate = 0.2
    assert detector.notice is None and detector.threshold < 1


def test_an_answer_that_ties_with_the_threshold_is_not_flagged(detector):
    clone = copy.copy(detector).calibrate(hs.Examples([POOL[0]] * 9 + [POOL[1]]))
    assert not clone.score(POOL[0]).flagged and not clone.score_many(POOL[:40]).flagged[0]


def test_the_stop_sample_grows_to_support_a_low_rate(detector):
    clone = copy.copy(detector).calibrate(POOL[:400])
    clone.false_alarm_rate = 0.005
    with pytest.raises(hs.InputError, match="at least 199 .* before `fit` or `calibrate`"):
        clone.generate("What?", on_risk="stop")
    assert math.isfinite(clone.calibrate(POOL[:400]).fitted_detector.risk_model.get_stop_threshold("all"))
