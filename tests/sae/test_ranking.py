from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
import torch
from sae_helpers import TRAIN, create_identity_sae
from sklearn.metrics import mutual_info_score
from torch.nn.functional import cross_entropy

import halluscope as hs
from halluscope.plots.latents import summarize_causal_test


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
    peaks = ranking.features[feature][:, top.latent].numpy()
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
        log_probs = defaultdict(list)
        for example in examples:
            tokens = model.encode(example.question, example.answer)
            with torch.no_grad():
                logits = model.lens.run_with_hooks(tokens.ids[None], fwd_hooks=hooks)[0]
            rows, targets = logits[tokens.answer_start - 1 : -1], tokens.ids[tokens.answer_start :]
            log_probs[example.question, example.hallucinated].append(
                -cross_entropy(rows, targets, reduction="none")
            )
        differences, weights = [], []
        for question in {example.question for example in examples}:
            true, false = log_probs[question, False], log_probs[question, True]
            differences.append(float(torch.cat(true).mean() - torch.cat(false).mean()))
            weights.append(1 / sum(len(answers) / len(torch.cat(answers)) for answers in (true, false)))
        return np.average(differences, weights=weights)

    def scale_unit(resid, hook):
        return resid + (factor - 1) * resid.relu() * torch.eye(32)[7]

    table = ranking.latent(7).causal_test(examples, factor=factor, controls=2)
    expected = compute_preference([("blocks.1.hook_resid_post", scale_unit)]) - compute_preference([])
    assert table.change[0] == pytest.approx(expected, abs=1e-4) and (abs(expected) > 1e-3) == (factor != 1)
    assert table.control.tolist() == [False, True, True]


def test_an_unclear_causal_effect_is_not_ranked_against_its_controls():
    table = pd.DataFrame(
        {"control": [False, True], "change": [0.2, 0.0], "high": 0.5, "factor": 0, "questions": 9}
    )
    unclear, clear = (summarize_causal_test(table.assign(low=low)) for low in (-0.1, 0.1))
    assert "does not clearly change" in unclear and "above" not in unclear
    assert "raises" in clear and "above the range" in clear
