"""Fitting, scoring, streaming, saving and loading, on a tiny model of every supported architecture."""

import re
from pathlib import Path

import pytest
import synthetic
import tiny

import halluscope as hs
from halluscope.model.engine.fused_model import FUSED_MODEL_TYPES

TRAIN, QUESTION = synthetic.examples(10, spans=True), "What is the capital?"


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_detector_fits_scores_streams_saves_and_loads(save_tiny_model, tmp_path, monkeypatch, kind):
    model = hs.HookedModel(save_tiny_model(kind))
    dictionary = hs.train_sae(model, TRAIN, layer=2, latents=32, k=4, steps=2)
    probes = [
        "centroid",
        "lookback",
        "sae",
        "linear",
        "likelihood",
        "window",
        hs.SteeringProbe([1], [5.0], max_steps=1),
    ]
    detector = hs.Detector(model, probes, sae=dictionary, force_sae=True, false_alarm_rate=0.25).fit(TRAIN)
    result = detector.score(TRAIN[1])
    assert result.risk == pytest.approx(detector.score_many(TRAIN[:2]).risk[1], abs=1e-4)
    assert set(result.attribution.dropna(subset="head").layer) <= set(model.architecture.attention_layers)
    assert result.attention().attention.sum() > 0 and len(result.lookback)

    monkeypatch.setattr(model.backend, "get_end_token_ids", set)
    with monkeypatch.context() as patch:
        patch.setattr(hs.HookedModel, "template", "chat")  # no newline ends the answer
        steps = list(detector.stream(QUESTION, max_new_tokens=tiny.WINDOW - 8))
    assert steps[-1].risk == pytest.approx(
        detector.score(QUESTION, "".join(step.text for step in steps)).risk, abs=1e-4
    )

    detector.save(tmp_path)
    assert hs.Detector.load(tmp_path).score(TRAIN[1]).risk == result.risk


@pytest.mark.parametrize(
    ("kind", "layers"), [("gemma2", [1, 3]), ("qwen3_5_text", [1, 3]), ("llama", [0, 1, 2, 3])]
)
def test_default_probes_read_lookback_only_where_the_context_stays_visible(load_pair, kind, layers):
    detector = hs.Detector(load_pair(kind)[0], "lookback").fit(TRAIN)
    ratios = detector.score(QUESTION, "the city " * tiny.WINDOW).lookback
    assert sorted(set(ratios.index.get_level_values("layer"))) == layers and (ratios > 0).all(axis=None)


def test_a_signal_that_a_layer_lacks_is_named(load_pair):
    with pytest.raises(hs.HalluscopeError, match=r"'z' in layers \[1, 3\] only"):
        load_pair("qwen3_5_text")[0].extract(TRAIN, hs.Feature(hs.Signal("z", [2]), hs.Mean()))


def test_the_manual_lists_exactly_the_fused_architectures():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    table = page.partition("## Supported architectures")[2].partition("\n## ")[0].partition("---")[2]
    assert (
        set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\| [^|]+\| (`[^|]+)\|", table, re.MULTILINE))))
        == FUSED_MODEL_TYPES
    )
