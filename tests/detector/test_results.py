import copy
import json
import pickle

import numpy as np
import pytest
import synthetic
from hypothesis import given, settings
from hypothesis import strategies as st

import halluscope as hs

ANSWER = "the city river zzzzzz author word"


@settings(max_examples=20, deadline=None, derandomize=True)
@given(answer=st.text("ab z\n🙂猫<é", min_size=1, max_size=20).filter(str.strip), spans=st.booleans())
def test_attribution_sums_to_the_logit_and_tokens_partition_the_answer(
    detector, span_detector, answer, spans
):
    result = (span_detector if spans else detector).score("What is it?", answer)
    parts = result.attribution
    assert parts.contribution.sum() == pytest.approx(result.logit, abs=1e-6)
    assert 1 / (1 + np.exp(-result.logit)) == pytest.approx(result.risk)
    assert [answer[row.start : row.end] for row in result.tokens.itertuples()] == list(result.tokens.token)
    assert "".join(result.tokens.token) == answer
    assert all(answer[span.start : span.end] == span.text for span in result.spans_at(0.3).itertuples())


def test_attribution_sums_to_each_probe_score_with_a_small_remainder(detector):
    result = detector.score("What is it?", ANSWER)
    parts, calibration = result.attribution, detector.fitted_detector.risk_model.get_calibration("all")
    expected = detector.weights * (np.array(list(result.signals.values())) - calibration.means)
    np.testing.assert_allclose(parts.groupby("probe").contribution.sum()[expected.index], expected, atol=1e-6)
    assert parts.query("feature == 'rest'").contribution.abs().sum() < 0.1


def compute_expected_remainders(detector):
    """Each probe's weighted score at the training mean. For an affine probe, nothing else may remain."""
    fitted = detector.fitted_detector
    scores = fitted.ensemble.compute_scores(fitted.state.feature_means)[0].numpy()
    return detector.weights * (scores - fitted.risk_model.get_calibration("all").means)


def get_remainders(result):
    return result.attribution.query("feature == 'rest'").set_index("probe").contribution


def test_the_remainder_of_an_affine_probe_is_its_score_at_the_training_mean(span_detector):
    expected = compute_expected_remainders(span_detector).drop("centroid")
    for result in span_detector.results(synthetic.examples(2, seed=4)):
        np.testing.assert_allclose(get_remainders(result)[expected.index], expected, atol=1e-4)
        assert abs(get_remainders(result)["centroid"]) < 0.05


def test_the_remainder_of_the_entity_probe_is_the_same_for_every_answer(model):
    detector = hs.Detector(model, ["entity"]).fit(synthetic.minimal_pairs(30))
    results = list(detector.results(synthetic.examples(2, seed=4)))
    assert np.ptp([result.logit for result in results]) > 1
    expected = compute_expected_remainders(detector)["entity"]
    np.testing.assert_allclose([get_remainders(result)["entity"] for result in results], expected, atol=1e-3)


def test_a_result_is_frozen_and_pickles_without_its_detector(span_detector):
    result = span_detector.score("What is it?", f"Hello! {ANSWER}", "The city is big. The river is long.")
    with pytest.raises(AttributeError):
        result.decision = "clear"
    data = pickle.dumps(result)
    restored = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert b"HookedModel" not in data and b"torch" not in data
    assert restored.to_dict() == result.to_dict() and restored._repr_html_() == result._repr_html_()
    for name in ("plot", "plot_lookback", "plot_latents"):
        assert getattr(restored, name)().to_json() == getattr(result, name)().to_json()
    with pytest.raises(hs.HalluscopeError, match="pickled result"):
        restored.attention()


def test_the_remainder_of_a_nonlinear_probe_exceeds_that_bound(model):
    class CubicProbe(hs.LinearProbe):
        def score(self, values):
            return super().score(values) ** 3

    detector = hs.Detector(model, [CubicProbe()]).fit(synthetic.examples(20))
    error = get_remainders(detector.score("What is it?", ANSWER)) - compute_expected_remainders(detector)
    assert abs(error["linear"]) > 1e-3


def test_to_dict_contains_only_json_values(red_flag_detector, span_detector):
    for result in (
        red_flag_detector.score("What is it?", ANSWER),
        span_detector.generate("What?", max_new_tokens=3),
    ):
        record = result.to_dict()
        assert json.loads(json.dumps(record, allow_nan=False)) == record
        assert (record["risk"], record["flagged"], record["signals"]) == (
            result.risk,
            result.flagged,
            result.signals,
        )
        assert "".join(token["token"] for token in record["tokens"]) == record["answer"] == result.answer
        assert [span["text"] for span in record["spans"]] == list(result.spans.text)
        assert [flag["latent"] for flag in record["red_flags"]] == list(result.red_flags.latent)


def test_max_and_last_features_are_attributed_to_their_tokens(detector):
    result = detector.score("What is it?", ANSWER)
    parts, latents = result.attribution, result.values["sae", "latents"]
    assert set(parts.query("feature in ['heads', 'last']").position) == {len(result.tokens) - 1}
    assert parts.query("feature == 'own'").groupby(["position", "layer", "head"]).ngroups == 16 * len(latents)
    columns = detector.probes["sae"].columns.tolist()
    rows = parts.query("feature == 'latents'")
    for row in rows.dropna(subset="position").itertuples():
        assert row.position == latents[:, columns.index(row.latent)].argmax()
    inactive = [columns.index(latent) for latent in rows[rows.position.isna()].latent]
    assert inactive and not latents[:, inactive].any()


def test_without_spans_attribution_locates_the_planted_word(detector):
    results = [r for r in detector.results(synthetic.examples(20, seed=1, noise=0)) if r.example.hallucinated]
    top_tokens = [r.tokens.token[r.tokens.risk.idxmax()].strip() for r in results]
    assert np.mean([top == "z" for top in top_tokens]) > 0.6
    assert {r.token_source for r in results} == {"attribution"}
    assert all(bool(len(r.spans)) == r.flagged for r in results)


def test_with_spans_a_window_probe_is_added_and_predicts_them(span_detector):
    evaluation = span_detector.evaluate(synthetic.examples(30, seed=1, spans=True))
    table = evaluation.token_table
    assert span_detector.score("What is it?", ANSWER).token_source == "spans"
    assert table.auroc["risk"] > 0.8 > table.auroc["position"]
    assert table.character_f1["risk"] > table.character_f1["position"]
    assert evaluation.table.auroc["window"] > 0.8


def test_the_span_threshold_is_configurable(span_detector):
    clone = copy.copy(span_detector)
    clone.span_threshold = 0.0
    assert clone.score("What is it?", ANSWER).spans.text.tolist() == [ANSWER]
    clone.span_threshold = 1.0
    assert clone.score("What is it?", ANSWER).spans.empty


def test_the_window_probe_requires_spans(model):
    with pytest.raises(hs.HalluscopeError, match="needs `spans`"):
        hs.Detector(model, ["window"]).fit(synthetic.examples(10))


def test_red_flags_report_their_position_and_percentile(red_flag_detector):
    detector = red_flag_detector
    result = detector.score("What is it?", ANSWER)
    view, (dictionary,) = detector.model.inspect("What is it?", ANSWER), detector.probes["sae"].dictionaries
    latents = dictionary.sae.encode(view.resid_post[dictionary.site[1], view.tokens.answer_start :])
    assert list(result.red_flags.latent) == [i for i in detector.red_flags(50).latent if latents[:, i].any()]
    top = result.red_flags.iloc[0]
    assert top.position == latents[:, top.latent].argmax() and top.token == result.tokens.token[top.position]
    peaks = detector.latent(top.latent).peaks.query("not hallucinated").activation
    assert top.percentile == pytest.approx(100 * (peaks < top.activation).mean(), abs=1)
