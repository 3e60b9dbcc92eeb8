"""`sweep_layers` and `compare_evaluations`."""

import copy

import numpy as np
import pytest
import synthetic
from sklearn.metrics import roc_auc_score

import halluscope as hs
from halluscope.model.engine.backend import Backend

TEST = synthetic.examples(30, seed=1)


def test_the_sweep_finds_the_label_where_it_is_and_costs_one_extraction(model, monkeypatch):
    calls, run = [], Backend.run
    monkeypatch.setattr(
        Backend, "run", lambda self, ids, *a, **k: calls.append(ids.numel()) or run(self, ids, *a, **k)
    )
    examples = synthetic.examples(30, seed=7)
    model.extract(examples, keep=False)
    extraction_tokens = sum(calls)
    sweep = hs.sweep_layers(model, examples)
    assert sum(calls) == 2 * extraction_tokens and len(sweep) == 16
    auroc = sweep.table.groupby("position").auroc
    assert auroc.min()["answer_mean"] > 0.7 and (auroc.max()["prompt_end"], auroc.min()["prompt_end"]) == (
        0.5,
        0.5,
    )
    assert [trace.name for trace in sweep.plot().data if trace.name] == sweep.position.unique().tolist()


def test_the_prompt_end_reads_the_question_and_random_labels_give_chance(model):
    examples = hs.Examples(
        hs.Example(
            f"What is {i} {'zzzzzz ' * 8 if i % 2 else 'the city'}?", "the river", hallucinated=bool(i % 2)
        )
        for i in range(40)
    )
    assert hs.sweep_layers(model, examples, positions="prompt_end", layers=[-1]).auroc[0] > 0.9
    shuffled = hs.sweep_layers(
        model, synthetic.examples(40, shuffled=True), positions=["answer_mean"], kind="z"
    )
    assert (shuffled.auroc < 0.6).all()
    with pytest.raises(hs.HalluscopeError, match="positions must"):
        hs.sweep_layers(model, examples, positions=["middle"])


def test_evaluations_are_paired_by_answer_in_any_order(detector):
    evaluation = detector.evaluate(TEST)
    order = np.random.default_rng(0).permutation(len(TEST))[:100]
    scores = evaluation.scores.iloc[order].reset_index(drop=True)
    reordered = copy.replace(evaluation, examples=TEST[order], scores=scores)
    noise = np.random.default_rng(0).random(100)
    noisy = copy.replace(reordered, scores=scores.assign(risk=scores.risk + 3 * noise))
    result = hs.compare_evaluations({"a": evaluation, "same": reordered, "noisy": noisy})
    table = result.table.set_index("name")
    assert not table.loc["same", ["difference", "difference_low", "difference_high"]].any()
    assert table.auroc["noisy"] == pytest.approx(roc_auc_score(scores.hallucinated, noisy.scores.risk))
    assert table.difference_high["noisy"] < 0 and "100 shared answers of 120" in result.summary
    assert "noisy is below a" in result.summary
    np.testing.assert_allclose(result.plot().data[-1].x, table.difference[1:], atol=1e-6)
    disjoint = detector.evaluate(synthetic.examples(10, seed=2))
    for evaluations, message in [
        ({"a": evaluation}, "at least two"),
        ({"a": evaluation, "b": disjoint}, "share 0 answers"),
        ({"a": evaluation, "b": copy.replace(evaluation, on_training=True)}, "training examples"),
    ]:
        with pytest.raises(hs.HalluscopeError, match=message):
            hs.compare_evaluations(evaluations)
