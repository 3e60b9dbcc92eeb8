import copy
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import synthetic
import torch
from scipy.spatial.distance import mahalanobis
from scipy.special import expit, logit

import halluscope as hs
from halluscope.detector.calibration import Calibration
from halluscope.detector.ood import OODDetector
from halluscope.detector.scoring import MEAN_LIKELIHOOD
from halluscope.model.engine.backend import Backend

TRAIN, TEST = synthetic.examples(60), synthetic.examples(40, seed=1)


@pytest.fixture
def forward_passes(monkeypatch):
    """A list with one entry per forward pass."""
    calls, run = [], Backend.run
    monkeypatch.setattr(Backend, "run", lambda *args, **kwargs: calls.append(1) or run(*args, **kwargs))
    return calls


def test_score_is_independent_of_the_batch(detector):
    table = detector.score_many(TEST)
    assert list(table) == [
        "risk",
        "decision",
        "flagged",
        "centroid",
        "lookback",
        "sae",
        "linear",
        "likelihood",
        "familiar",
        "chunked",
    ]
    for row, result in zip(table[:8].itertuples(), detector.results(TEST[:8]), strict=True):
        single = detector.score(result.question, result.answer)
        assert single.risk == pytest.approx(row.risk, abs=1e-4) == result.risk
        assert single.signals == pytest.approx(
            {name: getattr(row, name) for name in detector.probes}, abs=1e-3
        )
        assert single.flagged == row.flagged == (row.risk > detector.threshold)


def test_the_risk_logit_is_affine_in_the_scores_with_positive_weights(detector):
    table = detector.score_many(TEST)
    assert np.ptp(logit(table.risk) - table[list(detector.probes)] @ detector.weights) < 1e-9
    assert (detector.weights > 0).all()


def test_scoring_takes_one_forward_pass(red_flag_detector, forward_passes):
    result = red_flag_detector.score("What is it?", "the city zzz")
    assert len(result.tokens) and len(result.red_flags) and len(forward_passes) == 1


def test_cross_validation_of_cached_examples_runs_only_the_model_fingerprint(model, forward_passes):
    unfitted = hs.Detector(model, ["centroid", "linear", "lookback"])
    model.extract(TRAIN, unfitted.needs(TRAIN) + [MEAN_LIKELIHOOD])
    forward_passes.clear()
    evaluation = unfitted.cross_validate(TRAIN, folds=3)
    assert len(forward_passes) == 1
    assert sorted(map(repr, evaluation.examples)) == sorted(map(repr, TRAIN))
    assert evaluation.scores.groupby(evaluation.examples.group_ids).fold.nunique().max() == 1


def test_the_same_seed_gives_the_same_detector(save_tiny_model):
    first, same, other = (
        hs.Detector(save_tiny_model("llama"), seed=seed).fit(TRAIN[:80]).score_many(TEST)
        for seed in (0, 0, 1)
    )
    assert same.equals(first) and not same.equals(other)


def test_chat_messages_score_like_question_and_answer(detector):
    messages = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "the city"}]
    assert detector.score(messages).risk == detector.score("What is it?", "the city").risk
    with_history = [{"role": "system", "content": "Be brief."}, *messages, *messages]
    assert detector.score(with_history).risk != detector.score(messages).risk


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (TRAIN[TRAIN.labels == 1], "only one class"),
        (TRAIN[:12], "Too few questions"),
        (TRAIN[TRAIN.labels == 1] + TRAIN[:1], "Too few questions have a truthful"),
        ([{"question": "a", "answer": "b"}], "no labels"),
        ([*TRAIN.to_pandas().to_dict("records"), {"question": "a", "answer": " "}], "241.*answer is empty"),
        (
            [
                *TRAIN.to_pandas().to_dict("records"),
                {"question": "a", "answer": "é" * 600, "hallucinated": 1},
            ],
            "241.*too long",
        ),
    ],
)
def test_invalid_training_data_raises_and_preserves_the_state(detector, examples, message):
    clone = copy.copy(detector)
    with pytest.raises(hs.HalluscopeError, match=message):
        clone.fit(examples)
    assert clone.score_many(TEST).equals(detector.score_many(TEST))


def test_invalid_calls_raise_clear_errors(model, detector):
    for call, message in [
        (lambda: hs.Detector(model).score("a", "b"), "not fitted"),
        (lambda: detector.score("a", ""), "answer is empty"),
        (lambda: copy.copy(detector).calibrate(TRAIN), "not fitted on"),
        (lambda: detector.score("a"), "answer is empty"),
        (lambda: hs.Detector(model, false_alarm_rate=10), "fraction"),
        (lambda: hs.Detector(model, ["linear"], sae="x"), "not among the probes"),
        (lambda: hs.Detector(model, ["centroid"]).fit(TRAIN).red_flags(), "`sae` probe"),
    ]:
        with pytest.raises(hs.HalluscopeError, match=message):
            call()


def test_a_score_that_is_not_finite_raises(detector):
    broken = copy.deepcopy(detector.probes["centroid"])
    broken.truthful[0] = np.nan
    clone = copy.copy(detector)
    clone._state = copy.replace(detector._state, probes=detector.probes | {"centroid": broken})
    with pytest.raises(hs.HalluscopeError, match="'centroid' gave a score that is not finite"):
        clone.score("a", "b")


def test_base_rate_shifts_the_logit_by_bayes_rule_and_preserves_flags(detector):
    rare = copy.copy(detector)
    rare.base_rate = 0.05
    before, after = detector.score_many(TEST), rare.score_many(TEST)
    np.testing.assert_allclose(logit(after.risk) - logit(before.risk), logit(0.05) - logit(0.5))
    assert after.flagged.equals(before.flagged) and after.flagged.equals(after.risk > rare.threshold)


@pytest.mark.parametrize("rate", [0.1, 0.3])
def test_the_false_alarm_rate_holds_on_new_questions(detector, rate):
    clone, new = copy.copy(detector), synthetic.examples(200, seed=2)
    clone.false_alarm_rate = rate
    assert clone.score_many(new).flagged[new.labels == 0].mean() == pytest.approx(rate, abs=0.08)


def test_calibration_recovers_known_probabilities_and_ignores_an_anticorrelated_probe():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(20_000, 3))
    labels = (rng.random(20_000) < expit(scores @ [2, 0.5, 0] - 1)).astype(float)
    scores[:, 2] -= labels
    fit = Calibration.fit(scores, labels)
    np.testing.assert_allclose([*fit.weights, fit.intercept], [2, 0.5, 0, -1], atol=0.08)


def test_a_probe_with_one_held_out_fold_is_weighted_on_that_fold():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(20_000, 2))
    labels = (rng.random(20_000) < expit(scores @ [1, 2])).astype(float)
    scores[10_000:, 1] = np.nan
    np.testing.assert_allclose(Calibration.fit(scores, labels).weights, [1, 2], atol=0.15)


def test_calibrate_refits_the_calibration_and_threshold_only(detector):
    new = synthetic.examples(100, seed=3, noise=0.3)
    new = new[(new.labels == 0) | (np.arange(len(new)) % 8 == 1)]
    clone = copy.copy(detector).calibrate(new)
    before, after = detector.score_many(new), clone.score_many(new)
    assert after[list(detector.probes)].equals(before[list(detector.probes)])
    assert after.risk.mean() == pytest.approx(new.labels.mean(), abs=0.01) != before.risk.mean()
    assert after.flagged[new.labels == 0].mean() == pytest.approx(0.1, abs=0.01)


FOREIGN = [{"question": "Что это?", "answer": f"{number} 猫!{number}"} for number in range(20)]


def compute_novelties(detector, examples):
    return np.array([result.novelty for result in detector.results(examples)])


def test_foreign_text_ranks_above_inliers_in_novelty(detector):
    """A random model separates them by a small margin, so the next test bounds the flags."""
    assert detector.score_many(TEST).familiar.mean() > 0.95
    assert detector.score_many(FOREIGN).familiar.mean() < 0.8
    inlier_novelties = compute_novelties(detector, TEST)
    assert (compute_novelties(detector, FOREIGN)[:, None] > inlier_novelties).mean() > 0.95


@pytest.mark.real
def test_foreign_text_is_unfamiliar_on_a_real_model():
    train, test = hs.load_examples("starter")[:160].split(0.25)
    detector = hs.Detector("HuggingFaceTB/SmolLM2-135M-Instruct", ["likelihood"]).fit(train)
    assert detector.score_many(test).familiar.mean() >= 0.9
    assert detector.score_many(FOREIGN).familiar.mean() <= 0.1


def test_novelty_is_the_mahalanobis_distance_under_the_ppca_covariance(model, detector):
    ood = detector.fitted_detector.risk_model.ood_detector
    feature = hs.Feature(hs.Signal("z", [model.n_layers // 2]), hs.Last())
    train, test = (model.extract(examples, feature)[feature][:, 0] for examples in (TRAIN, TEST[:8]))
    signal_covariance = ood.components * (ood.variances - ood.noise_variance) @ ood.components.T
    precision = np.linalg.inv(signal_covariance + ood.noise_variance * torch.eye(model.d_model))
    expected = [mahalanobis(z, np.zeros(len(z)), precision) for z in (test - train.mean(0)) / train.std(0)]
    np.testing.assert_allclose(compute_novelties(detector, TEST[:8]) * ood.threshold, expected, rtol=1e-3)


def test_novelty_exceeds_one_for_two_percent_of_inliers_and_for_all_outliers():
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(4, 40, generator=generator)
    signal = torch.randn(3000, 4, generator=generator) @ mixing
    train, inliers = (signal + 0.1 * torch.randn(3000, 40, generator=generator)).split([1000, 2000])
    ood_detector = OODDetector.fit(train, np.arange(1000) % 5, layer=0)
    assert (ood_detector.compute_novelty(inliers) > 1).mean() == pytest.approx(0.02, abs=0.012)
    outliers = inliers.gather(0, torch.randint(2000, (100, 40), generator=generator))  # Equal marginals.
    assert (ood_detector.compute_novelty(outliers) > 1).all()
    assert (
        OODDetector.fit(train[:20], np.arange(20) % 5, layer=0).compute_novelty(outliers) > 1
    ).mean() > 0.9


@pytest.mark.parametrize("shape", [(60, 20), (20, 60)])
def test_ood_components_match_svd_lowrank(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    ood_detector = OODDetector.fit(x, np.arange(len(x)) % 5, layer=0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        _, _, expected = torch.svd_lowrank((x - x.mean(0)) / x.std(0), q=5, niter=4)
    torch.testing.assert_close(ood_detector.components, expected)


def test_variants_of_training_questions_are_not_held_out(detector):
    variants = hs.Examples(copy.replace(e, question=f" {e.question.upper().rstrip('?')} ") for e in TRAIN)
    assert detector.evaluate(variants).on_training
    evaluation = detector.evaluate(variants + TEST)
    assert (evaluation.left_out, evaluation.examples) == (len(TRAIN), TEST)
    assert evaluation.split_rule == TRAIN.split_rule != ""


def test_examples_that_share_a_training_group_are_not_held_out(model):
    def assign_groups(examples, offset):
        return hs.Examples(copy.replace(e, group=str(offset + i // 4)) for i, e in enumerate(examples))

    detector = hs.Detector(model, ["centroid"]).fit(assign_groups(TRAIN, 0))
    assert detector.evaluate(assign_groups(TEST, 50)).left_out == 10 * 4


def test_calibration_examples_are_not_held_out_until_a_later_calibration_replaces_them(detector):
    clone = copy.copy(detector).calibrate(TEST[:80])
    assert clone.evaluate(TEST).examples == TEST[80:]
    assert clone.calibrate(TEST[:80]).calibrate(TEST[80:]).evaluate(TEST).examples == TEST[:80]


def test_recorded_errors_preserve_the_other_rows_and_their_order(detector):
    frame = TEST[:6].to_pandas().set_axis(list("abcdef"))
    frame.loc["b", "answer"], frame.loc["e", "answer"] = " ", "é" * 600
    table = detector.score_many(frame, errors="record")
    assert list(table.index) == list("abcdef") and list(table.error.dropna().index) == ["b", "e"]
    assert "empty" in table.error["b"] and "too long" in table.error["e"]
    assert table.loc[["b", "e"]].drop(columns="error").isna().all(axis=None)
    expected = detector.score_many(frame.drop(["b", "e"]))
    pd.testing.assert_frame_equal(table.dropna(subset="risk")[list(expected)], expected, check_dtype=False)
    assert detector.score_many(frame.loc[["b"]], errors="record").error.notna().tolist() == [True]
    with pytest.raises(hs.HalluscopeError, match="errors must be"):
        detector.score_many(frame, errors="ignore")


def test_a_non_finite_score_is_recorded_for_its_row_only(model, monkeypatch):
    detector = hs.Detector(model, ["centroid"]).fit(TRAIN)
    scores, compute_scores = detector.score_many(TEST[:5]).centroid, hs.CentroidProbe.score

    def score_with_nan(probe, values):
        result = compute_scores(probe, values)
        return result.masked_fill((result - scores[3]).abs() < 1e-6, torch.nan)

    monkeypatch.setattr(hs.CentroidProbe, "score", score_with_nan)
    table = detector.score_many(TEST[:5], errors="record")
    assert table.error.notna().tolist() == table.risk.isna().tolist() == [False, False, False, True, False]


def test_a_detector_fitted_only_with_passages_refuses_input_without_one(model, tmp_path):
    train = hs.Examples(copy.replace(e, context=f"passage {i // 4}") for i, e in enumerate(TRAIN[:48]))
    hs.Detector(model, ["centroid"]).fit(train).save(tmp_path)
    detector = hs.Detector.load(tmp_path, model)
    for method in (detector.score_many, detector.evaluate, detector.calibrate):
        with pytest.raises(hs.HalluscopeError, match=r"no passage.*columns=\{'context'"):
            method(TEST)
    for method in (detector.score, detector.generate):
        with pytest.raises(hs.HalluscopeError, match="no passage"):
            method(TEST[0])
    assert detector.score_many([train[0], TEST[0]], errors="record").error.notna().tolist() == [False, True]
    detector.requires_context = False
    assert len(detector.score_many(TEST)) == len(TEST)
    assert not hs.Detector(model, ["centroid"]).fit(train + TEST[:4]).requires_context


def test_suppress_accepts_a_mix_of_indices_and_pairs(detector):
    flags = detector.red_flags(2)

    def generate_risk(suppress):
        return detector.generate("What?", max_new_tokens=3, suppress=suppress).risk

    assert generate_risk([flags.latent[0], (flags.dictionary[1], flags.latent[1])]) == generate_risk(flags)
    with pytest.raises(hs.HalluscopeError):
        generate_risk([1, ("a", "b", "c")])


def test_fit_preserves_the_global_generators(model, monkeypatch):
    def get_generator_states():
        return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()

    cuda_seeds = []
    for name in ("manual_seed", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, cuda_seeds.append)
    before = get_generator_states()
    probes = [*hs.Detector(model).probes, "window", hs.SteeringProbe(max_steps=2)]
    hs.Detector(model, probes, false_alarm_rate=0.2).fit(synthetic.examples(12, spans=True))
    assert get_generator_states() == before and not cuda_seeds


def test_concurrent_calls_give_the_serial_results(model):
    def fit_detector(seed):
        return hs.Detector(model, seed=seed).fit(TRAIN[:60])

    def summarize(detector, example):
        result = detector.score(example)
        return [
            result.risk,
            result.novelty,
            result.tokens.risk.sum(),
            detector.fitted_detector.risk_model.get_stop_threshold("all"),
        ]

    serial = fit_detector(0)
    with ThreadPoolExecutor(3) as pool:
        shared, _ = pool.map(fit_detector, [0, 1])
        actual = list(pool.map(lambda example: summarize(shared, example), TEST[:9]))
    np.testing.assert_allclose(actual, [summarize(serial, example) for example in TEST[:9]], atol=1e-4)


@pytest.mark.parametrize("gradient_mode", [torch.no_grad, torch.inference_mode])
def test_every_probe_works_in_bfloat16_and_with_gradients_disabled(
    save_tiny_model, monkeypatch, tmp_path, gradient_mode
):
    monkeypatch.setattr("halluscope.sae.training.get_default_dtype", lambda dtype, device: dtype)
    model = hs.HookedModel(save_tiny_model("llama"), dtype="bfloat16")
    probes = [*hs.Detector(model).probes, "window", "entity", hs.SteeringProbe(max_steps=2)]
    with gradient_mode():
        hs.Detector(model, probes, false_alarm_rate=0.2).fit(synthetic.minimal_pairs(24)).save(tmp_path)
        loaded = hs.Detector.load(tmp_path, model)
        result = loaded.generate("What?", max_new_tokens=3, on_risk="resample", seed=0)
        assert set(result.attribution.query("feature != 'rest'").probe) == {"base", *loaded.probes}
    assert len(loaded.probes) == 8 and loaded.evaluate(TEST).table.auroc["risk"] > 0.6
