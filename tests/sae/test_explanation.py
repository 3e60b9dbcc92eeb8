import numpy as np
import pytest
import synthetic
import torch
from sae_helpers import TRAIN, create_identity_sae, read_hook

import halluscope as hs

HOOK = "blocks.1.hook_resid_post"
EXAMPLE = synthetic.examples(1, seed=1)[1]


class MeanProbe(hs.LogisticProbe):
    name = "mean"

    def features(self, model):
        return {"mean": hs.Feature(hs.Signal("resid_post", [1]), hs.Mean())}


def test_a_linear_probe_at_the_dictionary_site_splits_exactly(model):
    detector, sae = hs.Detector(model, [MeanProbe()]).fit(TRAIN), create_identity_sae(HOOK)
    sae.W_enc.data[:, [3, 35]] = 0  # unit 3 becomes the reconstruction error
    result = detector.score(EXAMPLE)
    table = result.explain_latents(sae, steps=1).table
    weight = detector.weights["mean"] * detector.probes["mean"].weight["mean"][0]
    resid = read_hook(model, EXAMPLE, HOOK)
    expected = (sae.encode(resid).mean(0) * (sae.W_dec @ weight)).detach()
    latents, others = table.dropna(subset="latent"), table.set_index("part").contribution
    np.testing.assert_allclose(latents.contribution, expected[latents.latent.tolist()], atol=1e-4)
    assert len(latents) == expected.count_nonzero() and latents.contribution.abs().is_monotonic_decreasing
    assert others["reconstruction error"] == pytest.approx(float(weight[3] * resid[:, 3].mean()), abs=1e-4)
    upstream = result.explain_latents(create_identity_sae("blocks.2.hook_resid_post"), steps=1)
    assert len(upstream) == 3 and upstream.contribution[2] == pytest.approx(result.logit - others["base"])


@pytest.mark.parametrize("probe", ["linear", "likelihood", "lookback", "sae"])
def test_the_latents_sum_to_the_effect_of_removing_them_through_later_layers(model, probe):
    hook, sae = "blocks.0.hook_mlp_out", create_identity_sae("blocks.0.hook_mlp_out")
    options = {"sae": create_identity_sae("blocks.2.hook_resid_post")} if probe == "sae" else {}
    detector = hs.Detector(model, [probe], **options).fit(TRAIN)
    result, start = detector.score(EXAMPLE), model.encode(EXAMPLE.question, EXAMPLE.answer).answer_start
    has_maximum = probe in ("linear", "sae")  # which is not smooth, so the integral converges slowly
    explanation = result.explain_latents(sae, steps=200 if has_maximum else 32)
    with model.lens.hooks([(hook, lambda x, hook: x * (torch.arange(x.shape[1]) < start)[:, None])]):
        expected = result.logit - detector.score(EXAMPLE).logit
    latents = explanation.table.dropna(subset="latent").contribution
    assert abs(expected) > 0.01 and latents.sum() == pytest.approx(
        expected, rel=0.03, abs=0.02 * latents.abs().max()
    )
    assert explanation.plot(5).data[0].x[-1] == pytest.approx(result.logit)


def test_a_steered_probe_is_explained_and_the_model_is_left_unchanged(model):
    detector = hs.Detector(model, [hs.SteeringProbe([0], [5.0], max_steps=4), "centroid"]).fit(TRAIN)
    result = detector.score(EXAMPLE)
    with torch.no_grad():
        explanation = result.explain_latents(create_identity_sae("blocks.1.attn.hook_z"), steps=2)
    assert explanation.contribution[3:].abs().max() > 1e-3 and detector.score(EXAMPLE).logit == result.logit
    assert all(weight.grad is None for weight in model.lens.parameters())
    with pytest.raises(hs.HalluscopeError, match="single dictionary"):
        result.explain_latents([create_identity_sae(HOOK)] * 2)
