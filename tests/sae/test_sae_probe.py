import numpy as np
import pandas as pd
import pytest
import torch
from sae_helpers import TRAIN, create_identity_sae, create_random_sae, read_hook

import halluscope as hs


def test_several_dictionaries_share_one_ranking_and_one_probe(model):
    saes = [create_identity_sae("blocks.0.hook_resid_post"), create_identity_sae("blocks.2.hook_mlp_out")]
    detector = hs.Detector(model, ["sae"], sae=saes).fit(TRAIN)
    names = {"resid_post.0", "mlp_out.2"}
    assert (
        set(detector.ranking().table.dictionary)
        == names
        == set(detector.score(TRAIN[1]).attribution.dictionary.dropna())
    )
    with pytest.raises(hs.HalluscopeError, match="Specify one of"):
        detector.latent(3)
    assert detector.latent(3, "mlp_out.2").statistics["latent"] == 3


def test_high_norm_tokens_are_zero_in_fitting_and_scoring_in_any_batch(model):
    hook = "blocks.1.hook_resid_post"
    threshold = torch.cat([read_hook(model, example, hook)[:, 0] for example in TRAIN[:20]]).quantile(0.9)
    with model.edit([(hook, lambda resid: torch.where(resid[..., :1] > threshold, 1000 * resid, resid))]):
        detector = hs.Detector(model, ["sae"], sae=create_identity_sae(hook)).fit(TRAIN)
        probe, activations = detector.probes["sae"], detector.ranking().activations
        feature = probe.features(model)["latents"]
        scored = model.extract(TRAIN, [feature])[feature]
        inputs = model.extract(TRAIN, [hs.Feature(feature.signals[0], None)])[probe.dictionaries[0].feature]
        np.testing.assert_allclose(scored, activations.pooled[:, probe.columns.numpy()].toarray(), atol=1e-3)
        step_scores = [step.signals["sae"] for step in detector.stream("What?", max_new_tokens=12)]
    sinks = inputs[inputs.norm(dim=(1, 2)) > 100 * inputs.norm(dim=(1, 2)).median()]
    assert len(sinks) > 20 and not feature.transform(sinks).any()  # a batch of only sinks, as in streaming
    assert np.abs(step_scores).max() < 50


def test_a_ranking_on_other_examples_is_rejected_if_they_are_not_reconstructed(model):
    dictionary = hs.train_sae(model, TRAIN, layer=1, latents=32, k=2)
    foreign = [hs.Example(f"Q{i // 2}?", f"É{i}§ ÿ¿Ж{i * 7919}", hallucinated=bool(i % 2)) for i in range(20)]
    with pytest.raises(hs.HalluscopeError, match="does not reconstruct"):
        hs.rank_latents(model, dictionary, foreign)
    with pytest.raises(hs.HalluscopeError, match="does not reconstruct"):
        hs.Detector(model, ["sae"], sae=dictionary).fit(TRAIN).ranking(foreign)
    forced = hs.Detector(model, ["sae"], sae=dictionary, force_sae=True).fit(TRAIN)
    assert forced.ranking(foreign).health.explained_variance[0] < 0.3


def test_ablation_accepts_any_mix_of_indices_pairs_and_rows(detector):
    probe, flags = detector.probes["sae"], detector.red_flags(2)
    name, (first, second) = flags.dictionary[0], flags.latent
    inputs = detector.ranking().features[probe.dictionaries[0].feature]

    def ablate(latents):
        ((_, hook),) = probe.build_ablation_hooks(latents)
        return hook(inputs)

    expected = ablate([first, second])
    for latents in (
        flags,
        flags.latent,
        [first, (name, second)],
        [[name, first], flags.iloc[1]],
        flags.itertuples(),
    ):
        assert torch.equal(ablate(latents), expected)
    assert torch.equal(ablate((name, first)), ablate(first)) and not torch.equal(ablate(first), expected)
    for invalid in ("12", [1.5], [True], [(name, 1, 2)], [("other", 1)], [-1], [10**6], [None]):
        with pytest.raises(hs.HalluscopeError):
            probe.build_ablation_hooks(invalid)


def test_a_copy_without_training_text_keeps_only_single_tokens(detector):
    probe = detector.probes["sae"]
    assert not any(probe.without_training_text().get_red_flags(20, "hallucinated", "effect").examples)
    assert not any(probe.without_training_text().table.examples) and any(probe.table.examples)


@pytest.mark.parametrize(
    ("architecture", "config", "max_size_ratio"),
    [
        ("standard", {"normalize_activations": "layer_norm"}, 0.3),
        ("jumprelu", {}, 0.3),
        ("gated", {}, 0.3),
        ("topk", {"k": 32, "rescale_acts_by_decoder_norm": True}, 0.7),
        ("abstopk", {"k": 32}, 0.7),
    ],
)
def test_a_large_dictionary_is_pruned_without_changing_scores(
    model, tmp_path, monkeypatch, architecture, config, max_size_ratio
):
    monkeypatch.setattr("halluscope.probes.sae._MAX_REGRESSORS", 100)
    monkeypatch.setattr("halluscope.probes.sae._LISTED_COUNT", 10)
    monkeypatch.setattr("halluscope.probes.sae._SAVED_ROW_COUNT", 20)
    sae, train, test = create_random_sae(architecture, 1024, **config), TRAIN[:60], TRAIN[60:]
    unpruned = hs.Detector(model, ["sae"], sae=sae, force_sae=True).fit(train)
    monkeypatch.setattr("halluscope.probes.sae._MIN_PRUNED_SIZE", 1024)
    detector = hs.Detector(model, ["sae"], sae=sae, force_sae=True).fit(train)
    detector.save(tmp_path)
    loaded = hs.Detector.load(tmp_path, model)

    (weights_path,) = tmp_path.rglob("sae_weights.safetensors")
    assert weights_path.stat().st_size < max_size_ratio * sum(weight.nbytes for weight in sae.parameters())
    assert loaded.score_many(test).equals(detector.score_many(test))
    np.testing.assert_allclose(loaded.score_many(test).risk, unpruned.score_many(test).risk, atol=1e-5)
    pd.testing.assert_frame_equal(
        loaded.score(test[1]).red_flags, unpruned.score(test[1]).red_flags, atol=1e-4
    )
    assert (
        len(loaded.probes["sae"].table) < len(detector.probes["sae"].table)
        and loaded.identity == detector.identity
    )
    assert loaded.red_flags(20, by="welch").latent.equals(unpruned.red_flags(20, by="welch").latent)
    with pytest.raises(hs.HalluscopeError, match="k must be at most 20"):
        loaded.red_flags(21)
    index = int(detector.red_flags(1).latent[0])
    actual, expected = (source.latent(index, examples=test) for source in (loaded, unpruned))
    pd.testing.assert_frame_equal(actual.peaks, expected.peaks, atol=1e-4)
    pd.testing.assert_frame_equal(actual.output_tokens(), expected.output_tokens())
    changes = [latent.causal_test(train, controls=0, questions=3).change[0] for latent in (actual, expected)]
    assert changes[0] == pytest.approx(changes[1], abs=1e-5)
    assert detector.ranking(test).health.latents[0] == 1024
    with pytest.raises(hs.HalluscopeError, match="requires the full dictionary"):
        loaded.fit(train)
