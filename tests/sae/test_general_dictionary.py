"""The path of a shipped dictionary, with a tiny model's in its directory."""

from pathlib import Path

import pandas as pd
import pytest
import synthetic
import torch
from sae_helpers import create_planted_examples, create_planted_model, create_random_sae
from sae_lens import SAE

import halluscope as hs
from halluscope.reporting.widgets.investigation import Investigation
from halluscope.reporting.widgets.panels import LatentPanel
from halluscope.sae import load_dictionaries

LABEL = "<b>an uppercase letter</b>"
TRAIN, TEST = create_planted_examples(60), create_planted_examples(20, seed=1)


@pytest.fixture(scope="module")
def planted_model(save_tiny_model):
    return create_planted_model(save_tiny_model("llama"))


@pytest.fixture(scope="module")
def dictionary(planted_model):
    """An identity map. Its latent 5 reads unit 0, which marks the wrong answers' uppercase letters."""
    sae = create_random_sae("jumprelu")
    sae.W_dec[:] = torch.cat([torch.eye(32), -torch.eye(32)]).roll(5, 0)
    sae.W_enc[:], sae.b_enc[:], sae.b_dec[:], sae.threshold[:] = sae.W_dec.T, 0, 0, 0.001
    sae.cfg.metadata.supervised_latents, sae.cfg.metadata.max_norm = [5], 123.0
    (loaded,) = load_dictionaries(sae.half().float(), planted_model)
    return loaded.with_labels(pd.DataFrame({"latent": [5], "label": LABEL, "label_score": 0.9}))


@pytest.fixture
def shipped_directory(planted_model, dictionary, tmp_path, monkeypatch):
    detector_directory = tmp_path / Path(planted_model.name).name
    dictionary.save(detector_directory / "state-0" / "dictionary-0")
    monkeypatch.setattr(
        "halluscope.sae.loading.find_pretrained_directory",
        lambda name: detector_directory if name == planted_model.name else None,
    )
    return detector_directory / "state-0" / "dictionary-0"


def test_general_loads_by_name_with_its_metadata(planted_model, dictionary, shipped_directory):
    (loaded,) = load_dictionaries("general", planted_model)
    assert loaded.labels.equals(dictionary.labels) and loaded.max_norm == 123
    assert loaded.labels.loc[5].tolist() == [5, LABEL, 0.9, True] and loaded.labels.supervised.sum() == 1
    assert SAE.load_from_disk(shipped_directory).W_enc.dtype == torch.float16
    assert torch.equal(loaded.sae.W_enc, dictionary.sae.W_enc)
    assert hs.pretrained_releases(planted_model) == ["general"] and not hs.pretrained_releases("other")


def test_general_is_the_default_and_its_labels_reach_every_display(
    planted_model, shipped_directory, tmp_path
):
    hs.Detector(planted_model, ["sae"]).fit(TRAIN).save(tmp_path / "detector")
    detector = hs.Detector.load(tmp_path / "detector", planted_model)
    top, result = detector.red_flags(3), detector.score(TEST[1])
    assert top.loc[0, ["latent", "label", "supervised"]].tolist() == [5, LABEL, True] and all(top.label)
    assert detector.probes["sae"].dictionaries[0].max_norm == 123
    flag = result.red_flags.iloc[0]
    assert flag.label == LABEL and flag.token == result.tokens.token[flag.position] and flag.token.isupper()
    ranking = detector.ranking(TEST)
    assert ranking.table.label.loc[top.latent].tolist() == top.label.tolist()
    for display in (result, ranking, ranking.latent(5)):
        assert "#5 [supervised] &lt;b&gt;an uppercase letter" in display._repr_html_()


def test_a_probe_from_external_weights_scores_their_sum(planted_model, dictionary):
    ranking = hs.rank_latents(planted_model, dictionary, TRAIN)
    weight = torch.zeros(64).index_fill(0, torch.tensor([5, 11]), 2)
    probe = hs.SAEProbe.from_ranking(ranking, weight, -1)
    (feature,) = probe.features(planted_model).values()
    scores = probe.score({"latents": planted_model.extract(TRAIN, feature)[feature]})
    assert scores.numpy() == pytest.approx(ranking.activations.pooled @ weight.numpy() - 1, abs=1e-4)
    with pytest.raises(hs.HalluscopeError, match=r"shape \(64,\)"):
        hs.SAEProbe.from_ranking(ranking, weight[1:], 0)


def test_wrong_answers_show_flags_and_right_ones_rarely_do(planted_model, dictionary):
    detector = hs.Detector(planted_model, ["sae"], sae=dictionary).fit(TRAIN)
    counts = (
        pd.Series([len(detector.score(example).red_flags) for example in TEST]).groupby(TEST.labels).mean()
    )
    assert counts[0] < 1 <= counts[1] and counts[1] > 2 * counts[0]


def test_shuffled_labels_show_no_flag(model):
    examples = synthetic.examples(30, shuffled=True)
    detector = hs.Detector(model, ["sae"]).fit(examples)
    assert len(detector.red_flags()) and all(detector.score(e).red_flags.empty for e in examples[:5])


def test_text_that_the_default_does_not_reconstruct_gets_its_own_dictionary(planted_model, shipped_directory):
    create_random_sae("jumprelu").save_model(shipped_directory)
    assert hs.Detector(planted_model, ["sae"]).fit(TRAIN).ranking().health.explained_variance[0] > 0.5
    with pytest.raises(hs.HalluscopeError, match="does not reconstruct"):
        hs.Detector(planted_model, ["sae"], sae="general").fit(TRAIN)


def test_a_loaded_detectors_dashboard_says_that_it_was_recomputed(planted_model, dictionary, tmp_path):
    detector = hs.Detector(planted_model, ["sae"], sae=dictionary).fit(TRAIN)
    detector.save(tmp_path)
    for source, is_recomputed in ((detector, False), (hs.Detector.load(tmp_path, planted_model), True)):
        panel = LatentPanel(Investigation(source.fitted_detector, TEST, None, None))
        panel.latent_menu.index = 1
        assert LABEL in panel.latent_menu.label and panel.latent.statistics["label"] == LABEL
        assert ("recomputed" in panel._render_source_note(panel.latent)) == is_recomputed


def test_another_model_has_no_general_dictionary(model):
    with pytest.raises(hs.HalluscopeError, match="sae='general' is shipped for SmolLM2"):
        load_dictionaries("general", model)
