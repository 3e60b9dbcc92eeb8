import copy
from dataclasses import replace

import numpy as np
import pytest
import synthetic

import halluscope as hs
from halluscope.detector.conditions import InputCondition, detect_passage_kind
from halluscope.detector.risk_model import CalibrationGroup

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
    monkeypatch.setattr(
        "halluscope.detector.training.select_group_conditions", lambda _: {"all": InputCondition()}
    )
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
    for name in ("with a passage", "without a passage"):
        assert len({d.fitted_detector.risk_model.get_stop_threshold(name) for d in (mixed, loaded)}) == 1
    steps = []
    result = mixed.generate("Who?", CONTEXT, 4, on_step=steps.append)
    assert steps[-1].risk == pytest.approx(mixed.score("Who?", result.answer, CONTEXT).risk, abs=1e-4)


def test_a_fixed_threshold_is_one_risk_for_both_kinds(mixed):
    detector, examples = copy.copy(mixed).set_threshold(0.5), PLAIN + GROUNDED
    table = detector.score_many(examples)
    assert table.flagged.equals(table.risk > 0.5)
    detector.base_rate = 0.02
    assert detector.score_many(examples).flagged.equals(table.flagged)
    flags = detector.set_threshold(precision=0.7, examples=examples).score_many(examples).flagged
    assert examples.labels[flags].mean() >= 0.7


def test_calibrate_refits_only_the_kinds_that_it_is_given(mixed):
    detector = copy.copy(mixed).calibrate(GROUNDED)
    assert detector.score_many(PLAIN).equals(mixed.score_many(PLAIN))
    assert not np.allclose(detector.score_many(GROUNDED).risk, mixed.score_many(GROUNDED).risk)
    with pytest.warns(UserWarning, match="left out 4 of 404 .* more answers without a passage"):
        partial = copy.copy(mixed).calibrate(GROUNDED + PLAIN[:4])
    assert partial.identity == detector.identity
    with pytest.raises(hs.InputError, match="more answers without a passage"):
        detector.calibrate(PLAIN[:4])


def test_calibrate_leaves_out_rows_that_lack_a_required_passage(model):
    detector = hs.Detector(model, ["likelihood"]).fit(GROUNDED[:40])
    with pytest.warns(UserWarning, match="left out 2 of 42 .* lack a passage"):
        detector.calibrate(GROUNDED[40:80] + PLAIN[:2])
    assert detector.evaluate(GROUNDED[:120]).examples == GROUNDED[80:120]


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        ("Answer from this text. The Orion bridge opened in 1974 and has four lanes.", "with a passage"),
        (
            "You are a helpful assistant. Answer briefly, and say so if you are unsure. " * 5,
            "without a passage",
        ),
    ],
)
def test_a_document_in_the_system_message_is_a_passage(mixed, system, expected):
    result = mixed.score(hs.Example("When did the Orion bridge open?", "In 1981.", system=system))
    assert result.threshold == mixed.fitted_detector.risk_model.thresholds[expected]


def test_one_entry_adds_a_group_and_uncovered_input_is_out_of_distribution(mixed, model, tmp_path):
    fitted, record = mixed.fitted_detector, '{"name": "Blue Cafe", "stars": 4}'
    examples = hs.Examples(replace(e, context=record) for e in synthetic.examples(20, seed=8))
    scores = mixed.score_many(examples)[list(mixed.probes)].to_numpy()
    group = CalibrationGroup.fit(
        scores,
        examples.labels,
        condition=InputCondition(min_passage_length=1, passage_kind="record", min_answer_length=5),
        peak_logits=np.zeros(20),
        ood_detector=replace(fitted.risk_model.ood_detector, threshold=np.inf),
    )
    groups = {"without a passage": fitted.risk_model.groups["without a passage"], "with a record": group}
    state = replace(fitted.state, risk_model=replace(fitted.risk_model, groups=groups))
    hs.Detector.from_fitted(replace(fitted, state=state)).save(tmp_path)
    detector = hs.Detector.load(tmp_path, model)

    expected = group.calibration.compute_risk(group.calibration.compute_raw_logit(scores))
    table = detector.score_many(examples)
    assert list(table.risk) == pytest.approx(expected, abs=1e-4) and table.familiar.all()
    assert list(detector.evaluate(examples).scores.risk) == pytest.approx(expected, abs=1e-4)
    assert detector.score_many(PLAIN).equals(mixed.score_many(PLAIN))
    generated = detector.generate("Who?", record, 6, on_risk="stop")
    assert generated.risk == pytest.approx(detector.score("Who?", generated.answer, record).risk, abs=1e-4)
    assert "weight with a record" in detector._repr_html_()
    for uncovered in (replace(examples[0], answer="Yes."), replace(examples[0], context=CONTEXT)):
        assert detector.score(uncovered).decision == "out_of_distribution"


@pytest.mark.parametrize(
    ("passage", "expected"),
    [
        ("{'name': 'Blue Cafe', 'hours': {'Monday': '9-5'}}", "record"),
        ('Result:\n[{"id": 1, "state": "open"}]', "record"),
        ('She wrote "Home": a novel. He wrote "Away": a play.', "prose"),
        ('The call returns {"a": 1, "b": 2}. ' + "The river is long. " * 60, "prose"),
    ],
)
def test_passage_kinds(passage, expected):
    assert detect_passage_kind(passage) == expected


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
