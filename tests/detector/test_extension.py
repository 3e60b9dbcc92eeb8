"""A new probe is one class and one registry entry. A new output column is one entry."""

import json
import math

import pandas as pd
import pytest
import synthetic

import halluscope as hs
from halluscope import plots
from halluscope.detector.risk_model import SCORE_COLUMNS, check_probe_names
from halluscope.probes.registry import PROBE_REGISTRY

TRAIN, TEST = synthetic.examples(20), synthetic.examples(6, seed=1)


class EmbeddingProbe(hs.LogisticProbe):
    """Implements `TokenRiskSource` and `FigureSource` without inheriting from a probe that does."""

    name = "embedding"
    span_threshold = 0.5

    def features(self, model):
        return {"mean": hs.Feature(hs.Signal("resid_pre", [0]), hs.Mean())}

    def compute_token_risks(self, values, *, smooth=True):
        return self.score(values).sigmoid().numpy()

    def create_figures(self, examples, scores):
        figure = plots.layers(pd.DataFrame({"layer": [0], "auroc": [0.5]}), [0])
        return [figure.update_layout(title_text="Embedding figure")]


def test_one_registry_entry_adds_a_probe(model, monkeypatch, tmp_path):
    monkeypatch.setitem(PROBE_REGISTRY, "embedding", EmbeddingProbe)
    fitted = hs.Detector(model, "centroid,embedding").fit(TRAIN)
    fitted.save(tmp_path / "detector")
    manifest = json.loads((tmp_path / "detector" / "detector.json").read_text())
    assert [probe["kind"] for probe in manifest["detector"]["probes"]] == ["centroid", "embedding"]

    loaded = hs.Detector.load(tmp_path / "detector", model)
    assert loaded.score_many(TEST).equals(fitted.score_many(TEST))
    result = loaded.score("What is it?", f"the city {synthetic.TELL}")
    assert result.token_source == "spans" and synthetic.TELL in result.spans.text.iloc[-1]
    assert loaded.evaluate(synthetic.examples(6, seed=1, spans=True)).token_table.auroc["risk"] > 0.8
    *_, step = loaded.stream("What?", max_new_tokens=8)
    assert step.token_risk == pytest.approx(1 / (1 + math.exp(-step.signals["embedding"])))
    assert "Embedding figure" in loaded.report(TEST, tmp_path / "report.html").read_text()


def test_one_entry_adds_an_output_column(detector, monkeypatch):
    check_probe_names(["margin"])
    monkeypatch.setitem(SCORE_COLUMNS, "margin", lambda batch: batch.raw_logit - batch.raw_threshold)
    table = detector.score_many(TEST)
    assert (table.margin > 0).tolist() == table.flagged.tolist()
    assert "margin" in detector.score_many(TEST[:0])
    assert detector.score_many(TEST, errors="record").margin.tolist() == pytest.approx(table.margin.tolist())
    assert detector.evaluate(TEST).scores.margin.equals(table.margin)
    probe = hs.CentroidProbe()
    probe.name = "margin"
    with pytest.raises(hs.HalluscopeError, match="'margin' is reserved"):
        hs.Detector(detector.model, [probe])


def test_an_incomplete_probe_cannot_be_instantiated():
    class IncompleteProbe(hs.LogisticProbe):
        name = "incomplete"

    with pytest.raises(TypeError, match="features"):
        IncompleteProbe()
