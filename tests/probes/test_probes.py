import numpy as np
import pytest
import synthetic
import torch
from sklearn.metrics import roc_auc_score

import halluscope as hs
from halluscope.probes.centroid import compute_class_weights
from halluscope.probes.spans import get_token_labels

TRAIN, TEST = synthetic.examples(60), synthetic.examples(40, seed=1)


def test_the_centroid_score_is_the_difference_of_two_cosines(model, detector):
    h, test_h = model.extract(TRAIN).pooled, model.extract(TEST).pooled
    truthful, hallucinated = h[TRAIN.labels == 0].mean(0), h[TRAIN.labels == 1].mean(0)
    expected = torch.cosine_similarity(test_h, hallucinated[None]) - torch.cosine_similarity(
        test_h, truthful[None]
    )
    np.testing.assert_allclose(detector.score_many(TEST).centroid, expected, atol=1e-5)
    np.testing.assert_allclose(detector.probes["centroid"].direction, truthful - hallucinated, atol=1e-4)


def test_each_question_has_equal_weight_in_both_centroids():
    rows = [("a", False), ("a", True), ("a", True), ("b", False), ("b", True), ("c", True)]
    weights = compute_class_weights(hs.Examples(hs.Example(q, "x", hallucinated=label) for q, label in rows))
    assert weights.tolist() == [[0.5, 0, 0, 0.5, 0, 0], [0, 0.25, 0.25, 0, 0.5, 0]]


def test_data_with_few_pairs_uses_plain_class_means():
    rows = [("a", False), ("a", True), ("b", False), ("c", True), ("d", True), ("e", True)]
    weights = compute_class_weights(hs.Examples(hs.Example(q, "x", hallucinated=label) for q, label in rows))
    assert weights.tolist() == [[0.5, 0, 0.5, 0, 0, 0], [0, 0.25, 0, 0.25, 0.25, 0.25]]


@pytest.mark.parametrize(
    "probe",
    [hs.CentroidProbe([0], whiten=True), hs.LinearProbe([0, -1]), hs.LinearProbe(), hs.SAEProbe(k=16)],
    ids=["whitened", "given layers", "linear", "sae"],
)
def test_probes_find_a_planted_word(model, probe):
    scores = hs.Detector(model, [probe]).fit(TRAIN).score_many(TEST)
    assert roc_auc_score(TEST.labels, scores[probe.name]) > 0.7


def test_with_shuffled_labels_every_probe_is_at_chance(model):
    fitted = hs.Detector(model).fit(synthetic.examples(60, shuffled=True))
    table = fitted.evaluate(synthetic.examples(150, seed=1, shuffled=True)).table
    assert (table.auroc - 0.5).abs().max() < 0.08
    assert (fitted.red_flags().q_value > 0.05).all()


def test_the_linear_probe_selects_the_layers_that_cross_validate_best(detector):
    probe = detector.probes["linear"]
    assert set(probe.by_layer.layer) - set(probe.mean_layers) == {probe.by_layer.auroc.idxmin()}


def test_each_heads_auroc_matches_scikit_learn(model, detector):
    heads = detector.probes["lookback"].heads.query("feature == 'predicting'")
    ratios = model.extract(TRAIN).lookback.flatten(1)
    np.testing.assert_allclose(heads.auroc, [roc_auc_score(TRAIN.labels, x) for x in ratios.T], atol=1e-4)


def test_the_sae_probe_encodes_tokens_before_pooling(model, detector):
    probe, example = detector.probes["sae"], TEST[1]
    (dictionary,), view = probe.dictionaries, model.inspect(example.question, example.answer)
    resid = view.resid_post[dictionary.site[1], view.tokens.answer_start :]

    def compute_score(latents):
        return float(latents[probe.columns] @ probe.weight["latents"] + probe.bias)

    signal = detector.score(example).signals["sae"]
    assert signal == pytest.approx(compute_score(dictionary.sae.encode(resid).amax(0)), abs=1e-3)
    assert signal != pytest.approx(compute_score(dictionary.sae.encode(resid.mean(0))), abs=1e-3)


def test_a_token_is_marked_if_any_of_its_characters_is(model):
    example = hs.Example("Q?", "the 🙂 city", spans=((4, 5),))
    text = model.encode(example.question, example.answer)
    marked = text.ids[text.answer_start :][get_token_labels(example, text)]
    assert model.tokenizer.decode(marked).strip() == "🙂"
    assert get_token_labels(hs.Example("Q?", "the 🙂 city", hallucinated=True), text) is None


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "gemma2", "bloom"])
def test_the_default_detector_fits_on_other_architectures(save_tiny_model, kind):
    fitted = hs.Detector(save_tiny_model(kind)).fit(TRAIN[:120])
    risks = fitted.score_many(TEST).risk
    assert roc_auc_score(TEST.labels, risks) > 0.6
    assert fitted.score(TEST[0]).risk == pytest.approx(risks[0], abs=1e-4)


@pytest.mark.parametrize(
    ("probes", "message"),
    [
        (["linaer"], "Unknown probe 'linaer'"),
        ([], "at least one"),
        ("linear,linear", "name"),
        ([hs.LinearProbe], "object"),
    ],
)
def test_an_invalid_probe_list_is_refused(model, probes, message):
    with pytest.raises(hs.HalluscopeError, match=message):
        hs.Detector(model, probes)
