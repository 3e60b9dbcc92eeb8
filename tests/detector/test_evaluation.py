import json
from copy import replace

import numpy as np
import pytest
import synthetic
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

import halluscope as hs
from halluscope.evaluation import metrics
from halluscope.evaluation.baselines import BASELINES, Baselines, hash_term
from halluscope.probes.spans import get_character_labels

TRAIN, TEST = synthetic.examples(60), synthetic.examples(40, seed=1)


def test_weighted_metrics_equal_scikit_learn_on_the_resampled_rows():
    rng = np.random.default_rng(0)
    groups, labels = np.arange(200) // 5, rng.integers(0, 2, 200).astype(float)
    scores, weights = (labels + rng.normal(size=200)).round(1), metrics.draw_bootstrap_weights(40)
    estimates = metrics.compute_ranking_metrics(scores, labels, groups, weights)
    for resample in range(4):
        rows = np.repeat(np.arange(200), weights[resample, groups].astype(int))
        assert estimates["auroc"][resample] == pytest.approx(roc_auc_score(labels[rows], scores[rows]))
        assert estimates["average_precision"][resample] == pytest.approx(
            average_precision_score(labels[rows], scores[rows])
        )


def test_duplicates_within_a_group_do_not_narrow_the_interval():
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 2.0
    scores = labels + rng.normal(size=60)

    def compute_interval_width(copies, groups):
        weights = metrics.draw_bootstrap_weights(groups.max() + 1)
        auroc = metrics.compute_ranking_metrics(
            scores.repeat(copies), labels.repeat(copies), groups, weights
        )["auroc"]
        return np.diff(metrics.compute_interval(auroc)[1:])[0]

    assert compute_interval_width(9, np.arange(60).repeat(9)) == pytest.approx(
        compute_interval_width(1, np.arange(60)), rel=1e-3
    )
    assert compute_interval_width(9, np.arange(540)) < compute_interval_width(1, np.arange(60)) / 2


def test_table_matches_the_scores(detector):
    evaluation, risks = detector.evaluate(TEST), detector.score_many(TEST).risk
    risk_by_example = dict(zip(TEST, risks, strict=True))
    pairs = [
        np.sign(risk_by_example[hallucinated] - risk_by_example[truthful]) / 2 + 0.5
        for truthful, hallucinated in TEST.pairs()
    ]
    row = evaluation.table.loc["risk"]
    assert row.auroc_low < row.auroc == pytest.approx(roc_auc_score(TEST.labels, risks))
    assert row.pair_accuracy == pytest.approx(np.mean(pairs))
    assert list(evaluation.table.query("kind == 'baseline'").index) == [
        "length",
        "negation",
        "tfidf",
        "surprisal",
    ]
    assert json.loads(json.dumps(evaluation.to_dict(), allow_nan=False))["metrics"]["risk"]["auroc"] > 0.7
    odd = np.array([example.extra["parity"] == "odd" for example in TEST])
    assert evaluation.by("parity").auroc["odd"] == pytest.approx(roc_auc_score(TEST.labels[odd], risks[odd]))
    assert evaluation.mistakes(1).index[0] == np.abs(risks - TEST.labels).argmax()


def test_verdict_follows_the_paired_interval(detector):
    evaluation = detector.evaluate(TEST)
    scores = evaluation.scores
    for risk, outcome in [
        (scores.hallucinated * 1.0, "beats"),
        (scores.tfidf, "does not clearly beat"),
        (0.5, "loses to"),
    ]:
        changed = replace(evaluation, scores=scores.assign(risk=risk))
        assert changed.verdict.startswith(f"The detector {outcome} the best baseline, TF-IDF")
        assert changed.summary["beats_baseline"] == (outcome == "beats")


def test_verdict_reports_an_inverted_baseline(detector):
    evaluation = detector.evaluate(TEST)
    flipped = replace(
        evaluation, scores=evaluation.scores.assign(length=-1.0 * evaluation.scores.hallucinated)
    )
    assert "answer length has the opposite sign" in flipped.verdict
    assert "opposite sign" not in evaluation.verdict


def test_training_questions_are_excluded(detector):
    mixed = detector.evaluate(TRAIN + TEST)
    assert mixed.table.equals(detector.evaluate(TEST).table)
    assert "240 answers that overlap the training set were excluded" in mixed.verdict
    assert detector.evaluate(TRAIN).verdict.startswith("No verdict")


def test_additional_baseline_competes_in_the_verdict(detector):
    evaluation = detector.evaluate(TEST)
    scores = evaluation.scores.assign(risk=0.5, tfidf=0.0, oracle=evaluation.scores.hallucinated * 1.0)
    extended = replace(evaluation, scores=scores, baselines=BASELINES | {"oracle": "the label"})
    assert extended.table.kind["oracle"] == "baseline"
    assert extended.verdict.startswith("The detector loses to the best baseline, the label: AUROC 0.500")


def test_displays_name_the_split_rule_and_a_threshold_that_flags_nothing(detector):
    evaluation = detector.evaluate(TEST)
    scores = evaluation.scores.assign(flagged=False)
    changed = replace(
        evaluation, scores=scores, can_flag=False, false_alarm_rate=0.001, split_rule="By topic."
    )
    for text in (repr(changed), changed._repr_html_()):
        assert "Flags no answer" in text and "rate of 0.1%" in text and "By topic." in text
    assert "Flags no answer" not in repr(evaluation)
    assert changed.table.equals(evaluation.table) and changed.by("parity").recall.eq(0).all()
    assert json.loads(json.dumps(changed.to_dict(), allow_nan=False))["can_flag"] is False


def test_reliability_bins_have_equal_width(detector):
    evaluation = detector.evaluate(TEST)
    risks = np.resize([0.02, 0.08, 0.95, 1.0], len(TEST))
    bins = replace(evaluation, scores=evaluation.scores.assign(risk=risks)).reliability
    is_low = risks < 0.5
    expected = [[0.05, TEST.labels[is_low].mean(), 80], [0.975, TEST.labels[~is_low].mean(), 80]]
    np.testing.assert_allclose(bins[["risk", "observed", "answers"]], expected)


def test_baseline_state_restores_the_scores_and_contains_no_text():
    baselines = Baselines.fit(TRAIN, TRAIN.group_ids % 3)
    state = dict(vars(baselines))
    assert Baselines(**state).score(TEST).equals(baselines.score(TEST))
    assert set(state.pop("signs")) == {"length", "negation"}
    assert all(array.dtype.kind in "if" for array in state.values())


def test_hashed_terms_match_an_unhashed_vectorizer():
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", sublinear_tf=True)
    terms = vectorizer.fit([example.answer for example in TRAIN]).get_feature_names_out().tolist()
    weights = np.random.default_rng(0).normal(size=len(terms))
    term_hashes = np.array(list(map(hash_term, terms)))
    scores = Baselines({"length": 1, "negation": 1}, term_hashes, vectorizer.idf_, weights).score(TEST)
    expected = vectorizer.transform([example.answer for example in TEST]) @ weights
    assert expected.std() > 0.1
    np.testing.assert_allclose(scores.tfidf, expected, atol=1e-12)


def test_baselines_ignore_whitespace_and_unicode_normal_form():
    answers = ["the café, not the city", " the cafe\u0301,\u00a0not the city\r\n", "the river"]
    baselines = Baselines.fit(TRAIN, TRAIN.group_ids % 3)
    canonical, variant, other = baselines.score(hs.Examples(hs.Example("q", a) for a in answers)).to_numpy()
    assert (canonical == variant).all() and (canonical != other).all()


def test_data_without_pairs_has_no_pair_accuracy(detector):
    single = TEST[[4 * i + i % 2 for i in range(40)]]
    assert detector.evaluate(single).to_dict()["metrics"]["risk"]["pair_accuracy"] is None
    with pytest.raises(hs.HalluscopeError, match="only one class"):
        detector.evaluate(TEST[::2])


@pytest.mark.parametrize("fixture_name", ["span_detector", "detector"])
def test_character_f1_matches_the_result_spans(request, fixture_name):
    fitted, test = request.getfixturevalue(fixture_name), synthetic.examples(10, seed=1, spans=True)
    predicted = [
        get_character_labels(
            hs.Example("q", r.answer, spans=tuple(zip(r.spans.start, r.spans.end, strict=True)))
        )
        for r in fitted.results(test)
    ]
    expected = f1_score(
        np.concatenate([get_character_labels(example) for example in test]), np.concatenate(predicted)
    )
    assert 0 < fitted.evaluate(test).token_table.character_f1["risk"] == pytest.approx(expected)
