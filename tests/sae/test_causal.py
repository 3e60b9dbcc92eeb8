"""Attribution patching and measured interventions, against manual edits of the TransformerLens model."""

import numpy as np
import pandas as pd
import pytest
import synthetic
import torch
from sae_helpers import TRAIN, create_identity_sae, create_planted_examples, create_planted_model

import halluscope as hs
from halluscope.causal.attribution_patching import estimate_ablation_effects
from halluscope.causal.experiment import summarize_intervention
from halluscope.causal.interventions import resolve_intervention
from halluscope.causal.preference import PairedAnswers, estimate_mean
from halluscope.sae import load_dictionaries

HOOK = "blocks.1.hook_resid_post"
TEST = synthetic.examples(4, seed=1)
TEXT = ["the river is in the city", "people say the word"]
FAST = {"max_new_tokens": 0, "text": TEXT}
WRONG, RIGHT = "the city zzzzzz", "the river book"


def compute_log_probs(model, example, hooks=()):
    """Each answer token's log-probability, and the distribution after each answer token."""
    text = model.encode(example.question, example.answer)
    with torch.no_grad():
        log_probs = (
            model.lens.run_with_hooks(text.ids[None], fwd_hooks=list(hooks))[0].double().log_softmax(-1)
        )
    start = text.answer_start
    return log_probs[start - 1 : -1].gather(1, text.ids[start:, None]), log_probs[start:]


def compute_preference(model, examples, hooks=()):
    differences, weights = [], []
    for question in dict.fromkeys(example.question for example in examples):
        true, false = (
            [
                compute_log_probs(model, example, hooks)[0]
                for example in examples
                if (example.question, example.hallucinated) == (question, label)
            ]
            for label in (False, True)
        )
        differences.append(float(torch.cat(true).mean() - torch.cat(false).mean()))
        weights.append(1 / (len(true) / sum(map(len, true)) + len(false) / sum(map(len, false))))
    return np.average(differences, weights=weights)


def test_one_token_answers_do_not_dominate_the_preference(model):
    answers = [("a", "b")] * 3 + [(f"{RIGHT} {RIGHT}", f"{WRONG} {WRONG}")] * 27
    examples = hs.Examples(
        hs.Example(f"Question {index}?", answer, hallucinated=bool(label))
        for index, pair in enumerate(answers)
        for label, answer in enumerate(pair)
    )
    paired = PairedAnswers.from_examples(model, examples)
    lengths = np.array([text.answer_length for text in paired.texts])
    changes = (1 - examples.labels) / lengths  # Each true answer gains one nat.
    preferences = paired.compute_preferences(changes)
    assert lengths[0] == 1 and changes[:6].sum() / changes.sum() > 0.4  # The share with equal weights.
    assert 0.05 < preferences[:3].sum() / preferences.sum() <= 3 / 30
    assert paired.compute_preferences(1 - examples.labels).mean() == pytest.approx(1)


@pytest.mark.parametrize(
    ("preference", "pair_accuracy", "pair_excess", "conclusion"),
    [
        (0.3, 0.1, 0.1, "raises"),
        (-0.3, -0.1, -0.1, "lowers"),
        (0.3, 0.1, np.nan, "raises"),
        (0.3, 0.1, 0.01, "null result"),
        (0.3, 0.01, 0.1, "null result"),
        (0.3, -0.1, -0.1, "null result"),
        (0.01, 0.1, 0.1, "null result"),
    ],
)
def test_the_summary_reports_an_effect_only_if_both_metrics_exceed_the_controls(
    preference, pair_accuracy, pair_excess, conclusion
):
    table = pd.DataFrame({"metric": ["preference", "pair_accuracy", "kl"], "strength": 1.0})
    change, excess = np.array([preference, pair_accuracy, 0.1]), np.array([preference, pair_excess, 0])
    table = table.assign(change=change, low=change - 0.05, high=change + 0.05, control=change - excess)
    table = table.assign(excess_low=excess - 0.05, excess_high=excess + 0.05)
    summary = summarize_intervention(table, "Ablating", 40)
    assert [word for word in ("raises", "lowers", "null result") if word in summary] == [conclusion]


@pytest.fixture(scope="module")
def ranking(model):
    return hs.rank_latents(model, create_identity_sae(HOOK), TRAIN)


@pytest.mark.parametrize(
    ("kind", "hook", "normalization", "batch_tokens"),
    [
        ("llama", HOOK, "none", None),
        ("llama", "blocks.1.attn.hook_z", "layer_norm", 40),
        ("bloom", HOOK, "none", None),
    ],
)
def test_latent_estimates_equal_finite_differences(save_tiny_model, kind, hook, normalization, batch_tokens):
    model = hs.HookedModel(save_tiny_model(kind), batch_tokens=batch_tokens)
    (dictionary,) = load_dictionaries(create_identity_sae(hook, normalize_activations=normalization), model)
    paired = PairedAnswers.from_examples(model, TEST[1:])  # classes of unequal size
    estimates = estimate_ablation_effects(paired, [dictionary])
    for latent in estimates.causal_effect.abs().nlargest(2).index:
        preferences = []
        for factor in (0.98, 1.02):
            with model.edit([dictionary.build_scaling_hook([latent], factor)]):
                preferences.append(paired.compute_preferences(paired.compute_log_probs()).mean())
        assert estimates.causal_effect[latent] == pytest.approx(-np.diff(preferences)[0] / 0.04, rel=0.02)


def test_each_ranking_finds_its_own_planted_latent(save_tiny_model):
    model, examples = create_planted_model(save_tiny_model("llama")), create_planted_examples(40)
    train, test = examples.split(0.25)
    ranking = hs.rank_latents(model, create_identity_sae(HOOK), train)
    assert ranking.top(1).latent[0] == 0 and ranking.top(1, by="causal").latent[0] == 1
    correlate, cause = (
        hs.run_intervention(model, test, ranking.ablate(latent), strengths=[1], **FAST) for latent in (0, 1)
    )
    assert abs(correlate.change[0]) < 0.01 < 0.5 < cause.excess_low[0]
    assert "raises the preference" in cause.summary and "above the controls" in cause.summary
    assert "null result" in correlate.summary
    assert cause.plot().data[0].y[0] == pytest.approx(cause.change[0])
    assert ranking.plot_causal(1).data[2].y[0] == pytest.approx(ranking.top(1, by="causal").causal_effect[0])


def test_the_causal_ranking_is_computed_once_and_requires_pairs(model, ranking, monkeypatch):
    top = ranking.top(5, by="causal")
    monkeypatch.setattr("halluscope.red_flags.ranking.PairedAnswers", None)
    assert top.causal.is_monotonic_decreasing and (top.causal_low < top.causal_effect).all()
    assert (ranking.top(5, by="causal", direction="truthful").causal_effect < 0).all() and len(top) == 5
    monkeypatch.undo()
    unpaired = hs.Examples(TRAIN[4 * i + i % 2] for i in range(30))
    with pytest.raises(hs.HalluscopeError, match="true and a false answer, got 0"):
        hs.rank_latents(model, ranking.dictionaries, unpaired).top(by="causal")


@pytest.mark.parametrize("kind", ["llama", "bloom"])
@pytest.mark.parametrize("by", ["head", "layer", "token", "latent"])
def test_attribution_equals_a_small_step_toward_the_mean(save_tiny_model, kind, by):
    model = hs.HookedModel(save_tiny_model(kind))
    pair = hs.Examples(
        [hs.Example("What?", WRONG, hallucinated=True), hs.Example("What?", RIGHT, hallucinated=False)]
    )
    result = hs.compute_attribution(
        model, "What?", WRONG, RIGHT, by, sae=create_identity_sae(HOOK) if by == "latent" else None
    )
    rows = result.table.query("segment in ('prompt', 'both')") if by == "token" else result.table
    row = rows.loc[rows.effect.abs().idxmax()]
    name, index = {
        "head": (f"blocks.{row.get('layer')}.attn.hook_z", np.s_[0, :, row.get("head")]),
        "layer": (f"blocks.{row.get('layer')}.hook_{row.get('component')}", np.s_[0]),
        "token": ("blocks.0.hook_resid_pre", np.s_[0, row.get("position")]),
        "latent": (HOOK, np.s_[0, :, row.get("latent", 0) % 32]),
    }[by]
    texts = model.encode_many(pair)
    mean = torch.cat([model.lens.run_with_cache(text.ids[None])[1][name][0] for text in texts]).mean(0)

    def compute_after_step(step):
        def edit(x, hook):
            target = mean.expand_as(x) if by != "latent" else -(-x).relu() if row.latent < 32 else x.relu()
            x = x.clone()
            x[index] += step * (target - x)[index]
            return x

        return compute_preference(model, pair, [(name, edit)])

    assert row.effect == pytest.approx(
        (compute_after_step(0.01) - compute_after_step(-0.01)) / 0.02, rel=0.03
    )
    assert result.preference == pytest.approx(compute_preference(model, pair), abs=1e-4)
    assert row.effect in result.plot(100).data[0].x


@pytest.mark.parametrize("kind", ["ablate", "clamp", "head", "direction"])
def test_an_intervention_equals_a_manual_edit(model, ranking, kind):
    unit, z_hook, options = torch.eye(32)[7], "blocks.2.attn.hook_z", {}
    if kind == "head":
        feature = hs.Feature(hs.Signal("z", [2]), hs.Mean())
        mean = model.extract(TEST, [feature])[feature].mean(0).view(4, 8)
        intervention, hook = (
            [(2, 1)],
            (z_hook, lambda z, hook: z + 0.5 * (mean - z) * torch.eye(4)[1, :, None]),
        )
    elif kind == "direction":
        intervention, options, hook = 3 * unit, {"layer": 1}, (HOOK, lambda x, hook: x + 1.5 * unit)
    else:
        value = 4.0 if kind == "clamp" else 0.0
        intervention = ranking.clamp(7, value) if value else ranking.ablate(7)
        hook = HOOK, lambda x, hook: x + 0.5 * (value - x.relu()) * unit
    result = hs.run_intervention(model, TEST, intervention, strengths=[0, 0.5], controls=2, **FAST, **options)
    table = result.table.set_index(["strength", "metric"])

    expected = compute_preference(model, TEST, [hook]) - compute_preference(model, TEST)
    assert abs(expected) > 5e-4 and table.change[0.5, "preference"] == pytest.approx(expected, abs=2e-5)
    divergences = []
    for text in TEXT:
        before, after = (
            compute_log_probs(model, hs.Example("Write something.", text), hooks)[1] for hooks in ([], [hook])
        )
        divergences.append(float(torch.kl_div(after, before, log_target=True).sum(-1).mean()))
    assert table.change[0.5, "kl"] == pytest.approx(np.mean(divergences), rel=1e-2)
    assert not table.loc[0, ["change", "control"]].any(axis=None) and table.control[0.5, "kl"] > 0
    np.testing.assert_allclose(table.excess, table.change - table.control, atol=1e-9)


def test_pair_accuracy_and_generated_accuracy_are_measured_under_the_intervention(model):
    questions = [{"question": f"What is {word}?", "references": ["x"]} for word in synthetic.WORDS[:6]]
    generated = [
        e for e in hs.label_generations(model, questions, max_new_tokens=4) if any(map(str.isalnum, e.answer))
    ]
    examples = hs.Examples(
        hs.Example(e.question, answer, hallucinated=answer == WRONG)
        for e in generated
        for answer in (e.answer, WRONG)
    )
    result = hs.run_intervention(
        model, examples, 100 * torch.ones(32), layer=3, strengths=[1], controls=0, max_new_tokens=4, text=TEXT
    )
    table = result.table.set_index("metric")
    assert (
        table.baseline["accuracy"] == 1 and table.change["accuracy"] == -1 and "no controls" in result.summary
    )
    wins = [compute_preference(model, hs.Examples(pair)) > 0 for pair in examples.pairs()]
    assert table.baseline["pair_accuracy"] == pytest.approx(np.mean(wins))


def test_controls_are_matched_and_unrelated_to_the_label(model, ranking):
    top, rng = ranking.top(4), np.random.default_rng(0)
    related = set(ranking.table.query("low > 0 or high < 0").latent)
    assert len(related) > 5
    for _ in range(5):
        (controls,) = ranking.ablate(top).sample_control(rng).latents.values()
        assert len(set(controls)) == 4 and related.isdisjoint(controls)
    assert related.isdisjoint(ranking.latent(top.latent[0]).causal_test(controls=4, questions=2).latent[1:])
    paired = PairedAnswers.from_examples(model, TEST)
    heads = resolve_intervention([(2, 0), (2, 1)], paired, None).sample_control(rng).heads
    assert sorted(heads) == [(2, 2), (2, 3)]
    vector = torch.arange(32.0)
    ((_, hook),) = resolve_intervention(vector, paired, 1).sample_control(rng).build_hooks(1)
    control = hook(torch.zeros(1, 1, 32))[0, 0]
    assert (
        control.norm() == pytest.approx(vector.norm())
        and torch.cosine_similarity(control, vector, 0).abs() < 0.5
    )


def test_the_truth_direction_and_probes_are_accepted_as_they_are(model):
    probes = hs.Detector(model, ["centroid", hs.SteeringProbe([1], [5.0], max_steps=2)]).fit(TRAIN).probes
    centroid, steering = probes["centroid"], probes["steering"]
    manual = {
        "centroid": [(layer, vector) for layer, vector in enumerate(centroid.direction.view(4, 32))],
        "steering": [(1, steering.strength * steering.scale * steering.vector)],
    }
    for name, source in (("centroid", centroid.direction), ("centroid", centroid), ("steering", steering)):
        hooks = [(f"blocks.{i}.hook_resid_post", lambda x, hook, v=v: x + v) for i, v in manual[name]]
        expected = compute_preference(model, TEST, hooks)
        row = hs.run_intervention(model, TEST, source, strengths=[1], controls=0, **FAST).table.iloc[0]
        assert row.baseline + row.change == pytest.approx(expected, abs=1e-4)
        with model.steer(source):
            assert compute_preference(model, TEST) == pytest.approx(expected, abs=1e-4)


def test_ranked_questions_are_excluded_and_invalid_arguments_are_named(model, ranking):
    ablation = ranking.ablate(7)
    assert (
        hs.run_intervention(model, TRAIN + TEST, ablation, strengths=[1], controls=0, **FAST).question_count
        == 4
    )
    for examples, intervention, options, message in [
        (TRAIN, ablation, {}, "overlap"),
        (TEST, ranking.top(2), {}, "ranking.ablate"),
        (TEST, ranking.ablate(range(60)), {}, "controls=0"),
        (TEST, ablation, {"strengths": []}, "strengths must"),
        (TEST, ablation, {"controls": -1}, "controls must"),
        (TEST, ablation, {"layer": 1}, "only to a direction"),
        (TEST, [(9, 0)], {}, r"got \(9, 0\)"),
        (TEST, torch.ones(32), {}, "requires `layer`"),
        (TEST, torch.ones(33), {"layer": 1}, "shape"),
        (TEST, "latent", {}, "got str"),
    ]:
        with pytest.raises(hs.HalluscopeError, match=message):
            hs.run_intervention(model, examples, intervention, **options)


def test_intervals_cover_the_mean_with_clusters_and_random_controls():
    rng, clusters, covered, unclustered = np.random.default_rng(0), np.arange(120) // 6, 0, 0
    for _ in range(200):
        controls = rng.normal(size=(4, 1)) / 2 + rng.normal(size=(4, 120))
        values = rng.normal(size=20)[clusters] - controls.mean(0)
        _, low, high = estimate_mean(values, clusters, controls.mean(1))
        covered += low < 0 < high
        _, low, high = estimate_mean(values, np.arange(120))
        unclustered += low < 0 < high
    assert covered >= 182 and unclustered < 140
