"""The ranking's statistics, on synthetic activations with known answers."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.metrics import roc_auc_score

from halluscope.red_flags.statistics import Design, compute_class_statistics, compute_latent_effects
from halluscope.sae.encoding import Activations

ANSWER_LENGTH, NEGATION_ID = 4, 999


def create_activations(peaks, ids=None, rng=None):
    """Each answer's peak is at its first token."""
    tokens = np.zeros((len(peaks) * ANSWER_LENGTH, peaks.shape[1]), dtype=np.float32)
    tokens[::ANSWER_LENGTH] = peaks
    ids = rng.integers(500, size=len(tokens)) if ids is None else ids
    latents = pd.DataFrame({"dictionary": "d", "latent": range(peaks.shape[1])})
    return Activations(sparse.csr_array(tokens), ids, np.full(len(peaks), ANSWER_LENGTH), latents)


def sample_topic_latents(rng, questions, latents):
    """Label-independent latents whose firing rate depends on the question."""
    rates = rng.beta(0.3, 2, (questions.max() + 1, latents))[questions]
    return (rng.random(rates.shape) < rates) * rng.exponential(size=rates.shape)


def test_planted_latents_rank_first_and_shortcuts_are_marked():
    rng, questions = np.random.default_rng(0), np.arange(1800) // 6
    rate = rng.beta(2, 2, 300)[questions]
    labels = (rng.random(1800) < rate).astype(float)
    length, word, source = (labels + rng.normal(size=1800) > 0.5 for _ in range(3))
    peaks, ids = sample_topic_latents(rng, questions, 300), rng.integers(500, size=1800 * ANSWER_LENGTH)
    peaks[:, :3] = rng.random((1800, 3)) < 0.1 + 0.25 * labels[:, None]
    peaks[:, 3:7] = np.c_[length, word, source, rate] * rng.normal(1, 0.05, (1800, 4))
    peaks[:, 7] = rng.random(1800) < 0.4 - 0.3 * labels
    ids[::ANSWER_LENGTH][word] = NEGATION_ID
    design = Design(
        labels, questions, questions, {"length": length[:, None] * 1.0, "source": source[:, None] * 1.0}
    )
    table = compute_latent_effects(create_activations(peaks, ids), design)

    assert set(table.effect.nlargest(3).index) == {0, 1, 2} and table.effect.idxmin() == 7
    planted = table.loc[[0, 1, 2, 7]]
    assert (planted.q_value < 0.01).all() and not planted.shortcut.any() and (planted.stability > 0.95).all()
    assert table.explained_by[[3, 4, 5]].tolist() == ["length", "tokens", "source"]
    assert table.top_tokens[4] == [NEGATION_ID] and (table.q_value[[3, 4, 5, 6]] > 0.05).all()
    unadjusted = compute_class_statistics(sparse.csc_array(peaks), labels)
    assert set(unadjusted.welch.nlargest(4).index) == {3, 4, 5, 6}  # control: Welch's t selects confounders


def test_the_effect_is_the_coefficient_of_a_regression_with_question_intercepts():
    rng, questions = np.random.default_rng(0), np.arange(120) // 4
    labels, covariate = np.arange(120) % 2.0, rng.normal(size=(120, 1))
    peaks = (labels[:, None] + covariate + rng.random((120, 1)) + 5).astype(np.float32)
    table = compute_latent_effects(
        create_activations(peaks, np.ones(480, int)), Design(labels, questions, questions, {"c": covariate})
    )
    design = np.c_[labels, covariate, np.eye(30)[questions]]
    assert table.effect[0] == pytest.approx(
        np.linalg.lstsq(design, peaks[:, 0] / peaks.std())[0][0], rel=1e-3
    )
    assert table.low[0] < table.effect[0] < table.high[0]


@pytest.mark.parametrize("labeling", ["iid", "rate_per_question", "label_per_question"])
def test_random_labels_give_a_discovery_in_about_one_run_of_twenty_at_most(labeling):
    questions, discovery_count, unclustered_count = np.arange(360) // 6, 0, 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        rates = {
            "iid": np.full(60, 0.5),
            "rate_per_question": rng.beta(0.7, 0.7, 60),
            "label_per_question": rng.integers(2, size=60),
        }[labeling]
        labels, peaks = (
            (rng.random(360) < rates[questions]).astype(float),
            sample_topic_latents(rng, questions, 150),
        )
        table = compute_latent_effects(
            create_activations(peaks, rng=rng), Design(labels, questions, questions, {}), seed
        )
        discovery_count += table.q_value.min() < 0.05
        p = stats.ttest_ind(peaks[labels == 1], peaks[labels == 0]).pvalue
        unclustered_count += stats.false_discovery_control(np.nan_to_num(p, nan=1)).min() < 0.05
    assert discovery_count <= 3
    assert (
        unclustered_count > 10 or labeling != "label_per_question"
    )  # control: an unclustered test is invalid


def test_the_unadjusted_statistics_match_scipy_and_scikit_learn():
    rng = np.random.default_rng(0)
    labels, peaks = (
        rng.integers(2, size=90).astype(float),
        sample_topic_latents(rng, np.arange(90), 5).round(1),
    )
    peaks[:3, 0] = -1
    table = compute_class_statistics(sparse.csc_array(peaks), labels)
    np.testing.assert_allclose(table.auroc, [roc_auc_score(labels, x) for x in peaks.T])
    np.testing.assert_allclose(
        table.welch, stats.ttest_ind(peaks[labels == 1], peaks[labels == 0], equal_var=False)[0]
    )
    np.testing.assert_allclose(table.rate_truthful, (peaks[labels == 0] != 0).mean(0))


@pytest.mark.parametrize("topic_count", [2, 6])
def test_an_effect_in_one_topic_only_is_reported_as_specific(topic_count):
    rng, questions, labels = np.random.default_rng(0), np.arange(1200) // 2, np.arange(1200) % 2.0
    topics = np.array([f"topic {index}" for index in questions % topic_count], dtype=object)
    peaks = sample_topic_latents(rng, questions, 40)
    peaks[:, :20] = rng.random((1200, 20)) < 0.1 + 0.3 * labels[:, None]
    peaks[:, 20] = rng.random(1200) < 0.1 + 0.8 * labels * (topics == "topic 1")
    peaks[:, 0] = 5 + rng.normal(size=1200) + labels * np.where(topics == "topic 1", 6, 1)  # weaker elsewhere
    design = Design(labels, questions, questions, {}, [topics])
    table = compute_latent_effects(create_activations(peaks, rng=rng), design)
    assert (table.q_value[:21] < 0.05).all()
    assert table.specific_to[:21].tolist() == [""] * 20 + ["topic 1"]
