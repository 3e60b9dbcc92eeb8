import copy

import numpy as np
import pytest
import synthetic
from sklearn.metrics import roc_auc_score

import halluscope as hs
from halluscope.detector.conditions import assign_group, detect_answer_kind, select_group_conditions
from halluscope.detector.inputs import get_scored_text
from halluscope.detector.risk_model import CalibrationGroup

RECORD, PROSE = '{"name": "Blue Cafe", "stars": 4}', "The river is long."


def change_examples(examples, **changes):
    return hs.Examples(copy.replace(example, **changes) for example in examples)


@pytest.mark.parametrize("answer", ["Yes", "no.", "**No**!", "<b>Yes</b> [1]", "- _yes_"])
def test_markup_does_not_hide_a_bare_yes_or_no(answer):
    assert detect_answer_kind(answer) == "yes_no"
    assert detect_answer_kind(f"{answer} It is closed.") == detect_answer_kind("Nobody") == "text"


def test_conditions_cover_only_what_is_common_in_training():
    prose = change_examples(synthetic.examples(60), context=PROSE)
    uncovered = [{"context": None}, {"context": RECORD}, {"answer": "Yes."}, {"answer": PROSE * 30}]
    outliers = hs.Examples(copy.replace(prose[0], **changes) for changes in uncovered)
    conditions = select_group_conditions(prose + outliers[:3])
    assert [assign_group(conditions, e)[1] for e in prose + outliers] == [True] * 240 + [False] * 4
    conditions = select_group_conditions(
        prose + change_examples(prose, context=RECORD) + change_examples(prose, answer="No.")
    )
    assignments = [assign_group(conditions, example) for example in prose[:1] + outliers[1:3]]
    assert assignments == [("all", True), ("all (record)", True), ("all (yes or no)", True)]


@pytest.mark.parametrize(("count", "shift", "expected"), [(400, 1, False), (8, 0.5, True), (8000, 0.2, True)])
def test_a_group_needs_a_significant_and_sufficient_auroc(count, shift, expected):
    labels = np.arange(count) % 2.0
    scores = np.random.default_rng(0).normal(size=count) + shift * labels
    group = CalibrationGroup.fit(scores[:, None], labels)
    assert group.auroc == pytest.approx(roc_auc_score(labels, scores))
    assert group.is_at_chance == expected


def test_a_detector_at_chance_decides_nothing_also_when_loaded(detector, model, tmp_path):
    copy.copy(detector).calibrate(synthetic.examples(30, seed=1, shuffled=True)).save(tmp_path)
    loaded, examples = hs.Detector.load(tmp_path, model), synthetic.examples(10, seed=2)
    table = loaded.score_many(examples)
    assert set(table.decision) == {"out_of_distribution"}
    assert table.flagged.equals(table.risk > loaded.threshold)
    assert "chance" in loaded.score(examples[0]).ood_reason
    assert "clear" in set(loaded.calibrate(synthetic.examples(30, seed=1)).score_many(examples).decision)


def test_the_reason_names_the_cause(detector):
    assert "script" in detector.score("渡船几点开？", "渡船九点开。").ood_reason
    assert "bare yes or no without a passage" in detector.score("Is it?", "Yes.").ood_reason
    results = list(detector.results(synthetic.examples(2, seed=1)))
    assert [bool(result.ood_reason) for result in results] == [not result.familiar for result in results]


def test_calibrate_adds_a_group_for_uncovered_input(detector):
    labelled, test = (change_examples(synthetic.examples(25, seed=s), context=RECORD) for s in (1, 2))
    assert set(detector.score_many(test).decision) == {"out_of_distribution"}
    with pytest.raises(hs.InputError, match="requires 20 answers with a record"):
        copy.copy(detector).calibrate(labelled[:12])
    calibrated, plain = copy.copy(detector).calibrate(labelled), synthetic.examples(3, seed=3)
    table = calibrated.score_many(test)
    assert table.familiar.mean() > 0.85 and table.flagged[test.labels == 0].mean() < 0.25
    assert calibrated.score_many(plain).equals(detector.score_many(plain))
    assert not calibrated.score_many(change_examples(plain, context=PROSE)).familiar.any()


@pytest.mark.parametrize(
    "word", ["$145", "3.5", "don't", "-1,200", "12%", "10:30", "well-known", "cafe\u0301"]
)
def test_a_span_is_a_whole_word(word):
    scored = get_scored_text(f"It is ({word}), they say.")
    offsets = np.arange(len(scored.text))[:, None] + [0, 1]
    for index in range(7, 7 + len(word)):
        assert scored.find_spans(offsets, offsets[:, 0] == index, 0.5) == [(7, 7 + len(word), word, 1.0)]


def test_a_span_does_not_cross_removed_text():
    scored = get_scored_text("It opened in 1974. I don't know who built it. It has four lanes.")
    offsets = np.arange(len(scored.text))[:, None] + [0, 1]
    spans = scored.find_spans(offsets, np.ones(len(offsets)), 0.5)
    assert [text for _, _, text, _ in spans] == ["It opened in 1974", "It has four lanes"]
