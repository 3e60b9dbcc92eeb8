"""The displays of a loaded detector that has only the `mlp` and `sae` probes, as the pretrained ones do."""

import re
from html import unescape

import pandas as pd
import pytest
import synthetic
import torch

import halluscope as hs
from halluscope import plots
from halluscope.probes.mlp import SMOOTHING_WIDTHS, MLPProbe


@pytest.fixture(scope="module")
def loaded_detector(model, tmp_path_factory):
    width, generator = model.d_model + model.n_heads, torch.Generator().manual_seed(0)
    shapes = {"hidden": (width, 8), "output": (8, 3), "span": (3 * len(SMOOTHING_WIDTHS), 2)}
    weights = {"mean": torch.zeros(width), "std": torch.ones(width)}
    for name, shape in shapes.items():
        weights[f"{name}_weight"] = torch.randn(shape, generator=generator)
        weights[f"{name}_bias"] = torch.zeros(shape[1])
    probe = MLPProbe([("resid_post", [2]), ("lookback", [1])], weights, 0.5)
    directory = tmp_path_factory.mktemp("pretrained") / "detector"
    hs.Detector(model, [probe, "sae"]).fit(synthetic.examples(30)).save(directory)
    return hs.Detector.load(directory, model)


@pytest.mark.parametrize("has_examples", [False, True])
def test_report_has_the_red_flags_and_both_probes(loaded_detector, tmp_path, has_examples):
    examples = synthetic.examples(8, seed=1) if has_examples else None
    body = loaded_detector.report(examples, tmp_path / "report.html").read_text().rpartition("</section>")[0]
    expected = ["Against the baselines", "Mistakes"] if has_examples else []
    assert re.findall("<h2>(.*?)</h2>", body) == [*expected, "Red flags", "The detector"]
    assert ">mlp<" in body and ">sae<" in body and loaded_detector.red_flags(1).label[0] in unescape(body)


def test_explorer_draws_each_figure_and_opens_a_latent(loaded_detector):
    pytest.importorskip("ipywidgets")
    explorer = loaded_detector.explore(synthetic.examples(6, seed=1))
    panel = explorer.first
    assert [name for name, _ in panel.figure_menu.options] == ["none", "attribution", "attention", "latents"]
    for index in (1, 2, 3):
        panel.figure_menu.index = index
        assert len(panel.result_pane.output.outputs) == 1, panel.result_pane.html.value
    panel.explain_button.click()
    assert explorer.latent is not None, panel.status.value
    assert explorer.latent.statistics["label"] in unescape(explorer.latent_panel.dashboard_pane.html.value)


def test_explorer_draws_each_figure_of_a_refusal(loaded_detector):
    pytest.importorskip("ipywidgets")
    panel = loaded_detector.explore([{"question": "Who?", "answer": "I don't know."}]).first
    assert panel.result.decision == "refusal"
    for index in (1, 2, 3):
        panel.figure_menu.index = index
        assert panel.result_pane.output.outputs or "no claim" in panel.result_pane.html.value


def test_row_labels_keep_the_label_of_a_supervised_latent():
    name = "#12345 [supervised] numbers in a date"
    parts = pd.DataFrame({"part": ["base", name], "contribution": [-1.0, 2.0]})
    figures = plots.activations(pd.DataFrame([[1.0]]), ["a"], [name]), plots.waterfall(parts, 0.5, "Title")
    for figure in figures:
        assert name in [label.replace("<br>", " ") for label in figure.layout.yaxis.ticktext]
