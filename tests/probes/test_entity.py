import numpy as np
import pytest
import synthetic
import torch
from sklearn.metrics import roc_auc_score

import halluscope as hs
from halluscope.model import Feature, Signal
from halluscope.probes.entity import _compute_centered_log, find_entity_spans
from halluscope.probes.pooling import Sum, WeightedMean


def create_pairs(count, seed=0):
    """The entity is a number at a random position. A hallucinated one consists of nines."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(count):
        words, position = rng.choice(synthetic.WORDS, 5).tolist(), rng.integers(5)
        for entity in ("111", "999"):
            answer = " ".join([*words[:position], entity, *words[position:]])
            rows.append(hs.Example(f"How many {seed}-{index}?", answer, hallucinated=entity == "999"))
    return hs.Examples(rows)


@pytest.fixture(scope="module")
def entity_detector(model):
    return hs.Detector(model, "entity").fit(create_pairs(40))


@pytest.mark.parametrize(
    ("truthful", "hallucinated", "expected"),
    [
        ("It ended in 1945.", "It ended in 1944.", ["1945", "1944"]),
        ("Jane Austen wrote it.", "Colette wrote it.", ["Jane Austen", "Colette"]),
        ("It leaves at 8:15", "It leaves at 8:45", ["8:15", "8:45"]),
        ("It is New York.", "It is York.", []),
        ("No.", "Yes, and it happens every single year.", []),
    ],
)
def test_the_entity_is_where_a_minimal_pair_differs(truthful, hallucinated, expected):
    examples = hs.Examples(
        hs.Example("q", a, hallucinated=a == hallucinated) for a in (truthful, hallucinated)
    )
    spans = find_entity_spans(examples)
    assert [examples[row].answer[start:end] for row, (start, end) in spans.items()] == expected


def test_the_gate_finds_the_entity_in_new_answers(model, entity_detector):
    probe, test = entity_detector.probes["entity"], create_pairs(10, seed=1)
    feature = Feature(Signal("resid_post", probe.layers), None)
    features = model.extract(test, [feature])
    is_digit = [
        any(map(str.isdigit, example.answer[start:end]))
        for example, text in zip(test, features.tokens, strict=True)
        for start, end in text.offsets
    ]
    assert roc_auc_score(is_digit, probe.compute_gates(features[feature])[:, 0]) > 0.95
    assert entity_detector.evaluate(test).table.auroc["risk"] > 0.95


def test_attribution_falls_on_the_entity(entity_detector):
    tokens = entity_detector.score("How many?", "the river 999 people book").tokens
    assert "9" in tokens.token[tokens.contribution.idxmax()]


def test_data_without_minimal_pairs_is_refused(model):
    with pytest.raises(hs.HalluscopeError, match="entity probe requires 10 questions"):
        hs.Detector(model, "entity").fit(synthetic.examples(8))


def test_the_reducers_match_numpy_in_any_chunks():
    values = torch.rand(7, 3, generator=torch.Generator().manual_seed(0))
    expected = {Sum(): values.numpy().sum(0), WeightedMean(): np.average(values, 0, values[:, 0])}
    for reducer, reference in expected.items():
        chunked = reducer.value(reducer.update(reducer.update(None, values[:2]), values[2:]))
        assert chunked.numpy() == pytest.approx(reference, rel=1e-5)


def test_gradient_times_displacement_equals_the_change_of_the_logarithm():
    x, means = torch.tensor([[0.0, 2.0, 9.0]], requires_grad=True), torch.full((3,), 2.0)
    y = _compute_centered_log(x, means)
    y.sum().backward()
    expected = np.log([[0.1 / 2.1, 1, 9.1 / 2.1]])
    assert y.detach().numpy() == pytest.approx(expected, abs=1e-5)
    assert (x.grad * (x - means)).detach().numpy() == pytest.approx(expected, abs=1e-5)
