import numpy as np
import pytest
import torch
from sae_helpers import TRAIN, create_identity_sae
from sklearn.metrics import mutual_info_score

import halluscope as hs


@pytest.fixture(scope="module")
def ranking(model):
    return hs.rank_latents(
        model, create_identity_sae("blocks.1.hook_resid_post"), TRAIN, adjust_for=["parity"]
    )


def test_every_ranking_and_direction_is_sorted(ranking):
    for by in ("effect", "raw_effect", "firing_rate", "welch", "mean_difference", "mutual_information"):
        flags, truth_flags = ranking.top(3, by=by), ranking.top(3, by=by, direction="truthful")
        assert flags[by].is_monotonic_decreasing and flags[by].min() > 0 > truth_flags[by].max()
    assert ranking["effect"].equals(ranking.head(len(ranking)).effect)
    assert "survives_parity" in ranking.table and len(ranking.top(1).examples[0]) == 3
    with pytest.raises(hs.HalluscopeError, match="no such column"):
        hs.rank_latents(ranking.model, ranking.dictionaries, TRAIN, adjust_for=["color"])


def test_mutual_information_matches_scikit_learn(ranking):
    top = ranking.top(1, by="mutual_information").iloc[0]
    feature = hs.Feature(ranking.dictionaries[0].signal, hs.Max(), lambda x: torch.cat([x, -x], dim=-1)[:, 0])
    peaks = ranking.encoded.features[feature][:, top.latent].numpy()
    bins = np.quantile(peaks, np.arange(1, 20) / 20).searchsorted(peaks)
    assert top.mutual_information == pytest.approx(mutual_info_score(TRAIN.labels, bins) / np.log(2))


def test_a_latent_shows_its_examples_and_its_neighbors(ranking):
    latent = ranking.latent(7)
    best = latent.examples(3).iloc[0]
    assert best.activation == max(best.activations) == latent.peaks.activation.max()
    assert "".join(best.tokens) == best.answer and latent.similar(63).iloc[-1][
        ["latent", "cosine"]
    ].tolist() == [39, -1]


@pytest.mark.parametrize("factor", [0.0, 1.0, 3.0])
def test_the_causal_test_equals_a_manual_residual_edit(ranking, factor):
    model, examples = ranking.model, TRAIN[:12]

    def compute_preference(hooks):
        total = 0.0
        for example in examples:
            tokens = model.encode(example.question, example.answer)
            with torch.no_grad():
                log_probs = model.lens.run_with_hooks(tokens.ids[None], fwd_hooks=hooks)[0].log_softmax(-1)
            chosen = log_probs[tokens.answer_start - 1 : -1].gather(
                1, tokens.ids[tokens.answer_start :, None]
            )
            total += float(chosen.mean()) * (-1 if example.hallucinated else 1) / 6
        return total

    def scale_unit(resid, hook):
        return resid + (factor - 1) * resid.relu() * torch.eye(32)[7]

    table = ranking.latent(7).causal_test(examples, factor=factor, controls=2)
    expected = compute_preference([("blocks.1.hook_resid_post", scale_unit)]) - compute_preference([])
    assert table.change[0] == pytest.approx(expected, abs=1e-4) and (abs(expected) > 1e-3) == (factor != 1)
    assert table.control.tolist() == [False, True, True]
