import copy

import numpy as np
import pytest
import torch
from sae_helpers import create_identity_sae, create_planted_examples, create_planted_model

import halluscope as hs

HOOK = "blocks.1.hook_resid_post"
TRAIN, OTHER = create_planted_examples(60), create_planted_examples(60, seed=1)


@pytest.fixture(scope="module")
def model(save_tiny_model):
    return create_planted_model(save_tiny_model("llama"))


@pytest.fixture(scope="module")
def ranking(model):
    return hs.rank_latents(model, create_identity_sae(HOOK), TRAIN)


def test_q_values_do_not_depend_on_the_seed(model, ranking):
    other = hs.rank_latents(model, ranking.dictionaries, TRAIN, seed=1)
    assert ranking["q_value"].equals(other["q_value"]) and not ranking["low"].equals(other["low"])


def test_effects_replicate_on_similar_data_and_not_under_other_labels(ranking):
    result = ranking.check_replication(TRAIN + OTHER, k=4)
    assert result.latent[0] == 0 and result.replicated[0] and "60 other questions" in result.summary
    assert result.latent.tolist() == ranking.top(4).latent.tolist()
    expected = hs.rank_latents(ranking.model, ranking.dictionaries, OTHER).table.set_index("latent").effect
    np.testing.assert_allclose(result.new_effect, expected[result.latent], atol=1e-4)
    np.testing.assert_allclose(result.plot().data[0].x, result.effect)
    flipped = hs.Examples(copy.replace(example, hallucinated=not example.hallucinated) for example in OTHER)
    labels = np.random.default_rng(0).permutation(OTHER.labels).astype(bool).tolist()
    shuffled = hs.Examples(
        copy.replace(e, hallucinated=label) for e, label in zip(OTHER, labels, strict=True)
    )
    for examples in (flipped, shuffled):
        assert not ranking.check_replication(examples, k=4).replicated.any()
    with pytest.raises(hs.HalluscopeError, match="overlap"):
        ranking.check_replication(TRAIN)


def test_matching_recovers_a_permutation_and_nothing_in_a_dictionary_without_the_latents(model, ranking):
    sae, order = create_identity_sae(HOOK), torch.randperm(64, generator=torch.Generator().manual_seed(0))
    sae.W_enc.data, sae.W_dec.data = 3 * sae.W_enc.data[:, order], sae.W_dec.data[order] / 3
    result = hs.match_latents(ranking, hs.rank_latents(model, sae, TRAIN), OTHER, k=3)
    assert order[result.match_latent.tolist()].tolist() == result.latent.tolist() and result.replicated.any()
    np.testing.assert_allclose(result.correlation, 1, atol=1e-5)
    sae.W_enc.data[:, result.match_latent.tolist()] = 0
    without = hs.match_latents(ranking, hs.rank_latents(model, sae, TRAIN), OTHER, k=3)
    assert (without.correlation < 0.9).all() and "r = " in without.plot().layout.yaxis.ticktext[1]


def test_latents_are_matched_across_models_and_an_empty_selection_is_valid(ranking, save_tiny_model):
    other = hs.rank_latents(save_tiny_model("gpt2"), create_identity_sae("blocks.0.hook_resid_post"), TRAIN)
    row = hs.match_latents(ranking, other, TRAIN, k=1).table.iloc[0]
    is_measured = TRAIN.folds(2, 0) == 1
    peaks = [
        r.latent(i).peaks.activation[is_measured]
        for r, i in ((ranking, row.latent), (other, row.match_latent))
    ]
    assert row.correlation == pytest.approx(np.corrcoef(peaks)[0, 1], abs=1e-4)
    for empty in (hs.match_latents(ranking, other, TRAIN, k=0), ranking.check_replication(OTHER, k=0)):
        assert len(empty) == 0 and not empty.plot().data
