import copy

import numpy as np
import pytest
import synthetic
import torch
from scipy.special import softmax
from scipy.stats import vonmises_fisher
from sklearn.metrics import roc_auc_score
from torch.nn.functional import normalize, one_hot

import halluscope as hs
from halluscope.model.gradients import build_gradient_batches, freeze_parameters
from halluscope.probes import TrainingSet
from halluscope.probes.steering import vmf
from halluscope.probes.steering.probe import UNSTEERED
from halluscope.probes.steering.trainer import SteeringTrainer

TRAIN, TEST = synthetic.examples(40, noise=0), synthetic.examples(30, seed=1, noise=0)
GENERATOR = torch.Generator().manual_seed(0)
STATES, CENTROIDS = (
    torch.randn(50, 8, generator=GENERATOR),
    normalize(torch.randn(2, 8, generator=GENERATOR), dim=-1),
)


def create_probe(**options):
    return hs.SteeringProbe(**{"layers": [0, 1], "max_steps": 40, "learning_rate": 0.02, **options})


@pytest.fixture(scope="module")
def steered(model):
    return hs.Detector(model, ["centroid", create_probe()]).fit(TRAIN)


def test_the_loss_is_that_of_two_von_mises_fisher_densities():
    unit = normalize(STATES.double(), dim=-1).numpy()
    densities = np.stack(
        [vonmises_fisher(normalize(mu, dim=0), 10).logpdf(unit) for mu in CENTROIDS.double()], axis=1
    )
    q = torch.rand(50, 2, generator=GENERATOR).softmax(1)
    expected = -(q.numpy() * np.log(softmax(densities, axis=1))).sum(1)
    np.testing.assert_allclose(
        vmf.compute_cross_entropy(vmf.compute_log_posterior(STATES, CENTROIDS, 10), q), expected, atol=1e-4
    )
    assert not np.allclose(
        vmf.compute_cross_entropy(vmf.compute_log_posterior(STATES, CENTROIDS, 9), q), expected, atol=1e-2
    )


def test_centroids_move_toward_weighted_means_and_an_absent_class_keeps_its_centroid():
    weights = torch.rand(50, generator=GENERATOR)
    updated = vmf.update_centroids_ema(CENTROIDS, STATES, torch.stack([weights, 0 * weights], dim=1), 0.99)
    mean = np.average([state / np.linalg.norm(state) for state in STATES.numpy()], axis=0, weights=weights)
    expected = 0.99 * CENTROIDS[0].numpy() + 0.01 * mean
    np.testing.assert_allclose(updated, [expected / np.linalg.norm(expected), CENTROIDS[1]], atol=1e-6)


def test_sinkhorn_is_the_fixed_point_that_three_iterations_miss():
    log_probs, class_priors = vmf.compute_log_posterior(STATES, CENTROIDS, 2), torch.tensor([0.83, 0.17])

    def iterate_sinkhorn(iteration_count):
        q = log_probs.double().exp().numpy() ** (1 / 0.05)
        for _ in range(iteration_count):
            q *= 50 * class_priors.numpy() / q.sum(0)
            q /= q.sum(1, keepdims=True)
        return q

    q = vmf.solve_sinkhorn(log_probs, class_priors, 0.05)
    np.testing.assert_allclose(q, iterate_sinkhorn(5000), atol=1e-4)
    np.testing.assert_allclose([*q.sum(1), *q.mean(0)], [*[1] * 50, *class_priors], atol=1e-5)
    assert not np.allclose(iterate_sinkhorn(3).mean(0), class_priors, atol=0.02)
    chosen = vmf.select_confident(log_probs, q, class_priors, 12)
    assert q[chosen].argmax(1).tolist() == [0] * 10 + [1] * 2
    assert set(chosen[:10].tolist()) == set(log_probs[:, 0].topk(10).indices.tolist())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "gemma2", "bloom"])
def test_the_replayed_gradient_matches_finite_differences_of_the_whole_model(save_tiny_model, kind):
    model, examples = hs.HookedModel(save_tiny_model(kind)), TRAIN[:8]
    q, centroids = (
        one_hot(torch.tensor(examples.labels).long()).float(),
        normalize(torch.randn(2, 32, generator=GENERATOR)),
    )
    start, direction = torch.randn(2, 32, generator=GENERATOR) * 0.1

    def compute_loss(vector):
        with model.steer(vector, 1):
            states = model.extract(examples, [UNSTEERED])[UNSTEERED][:, 0]
        return float(vmf.compute_cross_entropy(vmf.compute_log_posterior(states, centroids, 10), q).mean())

    config = {"kappa": 10, "decay": 1, "learning_rate": 0, "batch_size": 8, "seed": 0}
    trainer = SteeringTrainer(1, 2.0, 0.5, centroids, [], **config)
    trainer.vector.data = start.clone()
    with freeze_parameters(model):
        actual = trainer.train_step(
            [
                (micro_batch, q[micro_batch.rows])
                for micro_batch in build_gradient_batches(model, model.encode_many(examples), [0, 1], 0)
            ]
        )
    assert actual == pytest.approx(compute_loss(start), rel=1e-4)
    slope = (compute_loss(start + 0.02 * direction) - compute_loss(start - 0.02 * direction)) / 0.04
    assert float(trainer.vector.grad @ direction) == pytest.approx(slope, rel=0.02, abs=1e-3)


def test_the_layers_below_the_injection_run_once(model):
    (micro_batch,), calls = build_gradient_batches(model, model.encode_many(TRAIN[:4]), [1], 0), []
    with model.edit([(f"blocks.{i}.hook_mlp_out", lambda x, i=i: calls.append(i)) for i in (1, 2)]):
        for _ in range(3):
            micro_batch.compute_final_states(1, torch.zeros(32))
    assert calls == [1, 2, 2, 2]


def test_steering_separates_better_and_a_zeroed_vector_scores_as_the_unsteered_model(model, steered):
    probe, states = (
        copy.deepcopy(steered.probes["steering"]),
        model.extract(TEST, [UNSTEERED])[UNSTEERED][:, 0],
    )
    probe.vector.zero_()
    feature = probe.features(model)["final"]
    zero_vector_scores = probe.score({"final": model.extract(TEST, [feature])[feature]})
    unsteered = 10 * normalize(states, dim=-1) @ (probe.centroids[1] - probe.centroids[0])
    np.testing.assert_allclose(zero_vector_scores, unsteered, atol=1e-4)
    assert roc_auc_score(TEST.labels, steered.score_many(TEST).steering) > roc_auc_score(
        TEST.labels, unsteered
    )


def test_the_best_validation_point_is_kept(steered):
    probe = steered.probes["steering"]
    (chosen,) = probe.curve.query("chosen").itertuples()
    assert len(probe.curve.query("stage == 'trial'")) == 4
    assert (chosen.layer, chosen.strength) == (probe.layer, probe.strength)
    assert chosen.validation_auroc == probe.curve.validation_auroc.max()


def test_steering_affects_no_other_probe_generation_or_model_weight(save_tiny_model):
    model = hs.HookedModel(save_tiny_model("llama"))
    weights = [(w.clone(), w.requires_grad) for w in model.lens.parameters()]
    before = model.inspect("What?", "the city").resid_post
    plain, both = (
        hs.Detector(model, probes, false_alarm_rate=0.25).fit(TRAIN[:60])
        for probes in (["centroid"], ["centroid", create_probe(max_steps=4)])
    )
    assert both.score(TEST[0]).signals["centroid"] == plain.score(TEST[0]).signals["centroid"]
    assert both.generate("What?", max_new_tokens=8).answer == plain.generate("What?", max_new_tokens=8).answer
    failing_hook = ("blocks.3.hook_resid_post", lambda resid: 1 / 0 if resid.requires_grad else None)
    with pytest.raises(ZeroDivisionError), model.edit([failing_hook]):
        both.fit(TRAIN[:60])
    assert torch.equal(model.inspect("What?", "the city").resid_post, before)
    for weight, (value, flag) in zip(model.lens.parameters(), weights, strict=True):
        assert torch.equal(weight, value) and weight.requires_grad == flag and weight.grad is None


def test_the_held_out_fold_does_not_affect_the_vector(model, steered):
    folds = TRAIN.assign_training_folds()
    features = model.extract(TRAIN, [UNSTEERED])
    flipped = hs.Examples(
        hs.Example(e.question, e.answer, hallucinated=e.hallucinated != (fold == 0))
        for e, fold in zip(TRAIN, folds, strict=True)
    )
    probe = create_probe()
    scores = probe.cross_fit(TrainingSet(model, flipped, features, folds)).scores
    assert torch.equal(probe.vector, steered.probes["steering"].vector)
    assert np.array_equal(scores.isnan(), folds != 0)


def test_the_probe_supports_saving_attribution_streaming_and_projection(steered, tmp_path):
    steered.save(tmp_path)
    loaded = hs.Detector.load(tmp_path, steered.model)
    result = loaded.score(TEST[1])
    assert result.risk == steered.score(TEST[1]).risk
    assert (
        result.attribution.contribution.sum() == pytest.approx(result.logit) and result.tokens.steering.any()
    )
    assert len({step.signals["steering"] for step in loaded.stream("What?", max_new_tokens=4)}) == 4
    after = loaded.probes["steering"].sphere(loaded.model, TEST).query("view == 'after' and kind == 'answer'")
    assert np.corrcoef(after.x, loaded.score_many(TEST).steering)[0, 1] > 0.9999


@pytest.mark.parametrize(
    "probe", [create_probe(selected=16, max_steps=6), hs.SteeringProbe.paper([1])], ids=["default", "paper"]
)
def test_unlabeled_examples_add_a_pseudo_label_stage(model, probe):
    unlabeled = hs.Examples(hs.Example(e.question, e.answer) for e in TEST[:40])
    fitted = hs.Detector(model, [probe], false_alarm_rate=0.25).fit(TRAIN[:32] + unlabeled).probes["steering"]
    assert {"labelled", "pseudo-labelled"} <= set(fitted.curve.stage)
    assert (fitted.scale == 1) == (not probe.relative)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("strengths", []),
        ("strengths", [float("nan")]),
        ("kappa", 0),
        ("decay", 1.5),
        ("learning_rate", -1),
        ("batch", 0),
        ("epochs", 0),
        ("max_steps", 2.5),
        ("selected", -1),
    ],
)
def test_an_invalid_parameter_is_named_in_the_error(name, value):
    with pytest.raises(hs.HalluscopeError, match=f"{name} must be"):
        hs.SteeringProbe(**{name: value})
