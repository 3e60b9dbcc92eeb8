import re
import subprocess
import sys
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest
import synthetic
import torch
from sklearn.metrics import average_precision_score, roc_auc_score

import halluscope as hs
from halluscope import plots
from halluscope.plots.export import vectorize_heatmaps
from halluscope.plots.latents import extract_peak_window
from halluscope.plots.panels import COLUMN_COUNT, MAX_POINTS, compute_token_layout
from halluscope.plots.text import get_display_width, truncate_text, wrap_text

FIGURES = {
    "result": "plot plot_waterfall plot_lookback plot_latents plot_attention",
    "evaluation": "plot plot_roc plot_precision_recall plot_calibration plot_mistakes",
    "detector": "plot_layers plot_heads plot_red_flags plot_volcano",
}


def collect_strings(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | np.ndarray):
        return [text for item in value for text in collect_strings(item)]
    return [value] if isinstance(value, str) else []


def get_figure_text(figure):
    return "\n".join(collect_strings(figure.to_dict()))


def strip_tags(text):
    return " ".join(re.sub("<[^>]*>", " ", text).split())


def is_escaped(figure):
    return not re.search(r"<script|<b>|\$", get_figure_text(figure))


@pytest.mark.parametrize(("owner", "method"), [(o, m) for o, names in FIGURES.items() for m in names.split()])
def test_figure_escapes_user_text(owner, method, request):
    figure = getattr(request.getfixturevalue(owner), method)()
    assert is_escaped(figure)


def test_truth_direction_escapes_user_text(detector, markup_examples):
    assert is_escaped(detector.plot_truth_direction(markup_examples))


def test_answer_figure_names_the_token_risk_source(result, span_detector):
    assert "attribution" in result.plot().layout.title.text
    assert "attribution" not in span_detector.score("What is it?", "the city").plot().layout.title.text


@pytest.mark.parametrize("familiar", [True, False])
def test_out_of_distribution_input_has_a_warning(result, familiar):
    result = replace(result, familiar=familiar)
    texts = [result.plot().layout.title.text, result.plot_waterfall().layout.title.text, result._repr_html_()]
    assert ["do not rely" in text.lower() for text in map(strip_tags, texts)] == [not familiar] * 3


def test_repeated_tokens_have_separate_columns(detector):
    result = detector.score("What is it?", "No the the the")
    figure = result.plot_lookback(None)
    assert figure.layout.xaxis.ticktext == ("No", "the", "the", "the")
    assert figure.data[0].z.shape == (16, 4)


def test_lookback_table_matches_the_view(result, model):
    expected = model.inspect(result.example).lookback.flatten(0, 1)
    np.testing.assert_allclose(result.lookback.sort_index(), expected, atol=1e-4)
    parts = result.attribution.query("probe == 'lookback'").groupby(["layer", "head"]).contribution.sum()
    assert result.lookback.index[0] == parts.abs().idxmax()


def test_latents_table_matches_the_red_flags(result):
    flags = result.red_flags.set_index(["dictionary", "latent"])
    assert len(flags) and (result.latents.max(axis=1) > 0).all()
    np.testing.assert_allclose(result.latents.loc[flags.index].max(axis=1), flags.activation)
    assert len(result.plot_latents(100, red_flags=True).data[0].z) == len(flags)


@pytest.mark.parametrize("qualified", [False, True])
def test_latent_figures_use_custom_labels(detector, result, qualified):
    flag = result.red_flags.iloc[0]
    labels = {(flag.dictionary, flag.latent) if qualified else int(flag.latent): "<b>b $x$"}
    figures = [
        detector.plot_red_flags(50, labels=labels),
        detector.plot_volcano(labels=labels),
        result.plot_latents(red_flags=True, labels=labels),
        result.plot_waterfall("latent", 1000, labels=labels),
        detector.latent(flag.latent).plot(label="<b>b $x$"),
    ]
    assert all("<b>b $x$" in unescape(get_figure_text(figure)) and is_escaped(figure) for figure in figures)


def test_dashboard_includes_the_causal_test_after_it_runs(detector):
    latent = detector.latent(detector.red_flags(1).latent[0])
    assert "Causal test" not in get_figure_text(latent.plot()) + latent._repr_html_()
    latent.causal_test(controls=1, questions=3)
    assert "Causal test" in get_figure_text(latent.plot())
    assert latent.causal_summary in unescape(latent._repr_html_())


def test_dead_latent_has_a_dashboard():
    peaks = pd.DataFrame({"activation": 0.0, "hallucinated": [True, False]})
    examples = pd.DataFrame(
        columns=["question", "answer", "hallucinated", "activation", "tokens", "activations"]
    )
    name, outputs = (
        {"dictionary": "d", "latent": 3},
        pd.DataFrame({"token": ["a", "b"], "logit": [1.0, -1.0]}),
    )
    assert "too rarely" in get_figure_text(plots.latent(name, peaks, examples, outputs))
    assert "too rarely" in plots.render_latent(
        name, examples, outputs, pd.DataFrame(columns=["dictionary", "latent", "cosine", "effect"])
    )


def test_curves_match_scikit_learn(evaluation):
    for name, curve in evaluation.curves.groupby("name"):
        labels, scores = evaluation.scores.hallucinated, evaluation.scores[name]
        assert np.trapezoid(curve.recall, curve.false_alarm_rate) == pytest.approx(
            roc_auc_score(labels, scores)
        )
        assert (curve.recall.diff() * curve.precision).sum() == pytest.approx(
            average_precision_score(labels, scores)
        )


def test_category_with_few_questions_has_no_interval(detector, evaluation):
    assert evaluation.by("<b>kind</b>").auroc_low.notna().all()
    small_evaluation = detector.evaluate(synthetic.examples(4, seed=1))
    assert (
        small_evaluation.by("parity").auroc_low.isna().all()
        and len(small_evaluation.plot_by("parity").data[0].x) == 2
    )


def test_large_volcano_is_sampled_with_a_note():
    effect = np.linspace(-1, 1, 50_000)
    table = pd.DataFrame({"dictionary": "d", "latent": range(50_000), "effect": effect, "q_value": 1.0})
    table = table.assign(shortcut=False, top_tokens=None)
    table.loc[25_000, "q_value"] = 1e-9
    figure = plots.volcano(table)
    assert sum(len(trace.x) for trace in figure.select_traces({"mode": "markers"})) == MAX_POINTS
    assert "#25000" in get_figure_text(figure) and "of the 50,000" in strip_tags(figure.layout.title.text)


def test_volcano_labels_overlap_neither_points_nor_each_other():
    rng = np.random.default_rng(0)
    effect = rng.normal(size=300)
    q_value = np.exp(-(effect**2) * rng.uniform(0.5, 2, 300))
    table = pd.DataFrame({"dictionary": "d", "latent": range(300), "effect": effect, "q_value": q_value})
    figure = plots.volcano(table.assign(shortcut=False, top_tokens=None), {7: "a custom label"})
    (labels,), layout = figure.select_traces({"mode": "text"}), figure.layout
    scale = np.array([436 / np.ptp(layout.xaxis.range), 300 / np.ptp(layout.yaxis.range)])
    points, centers = np.c_[effect, -np.log10(q_value)] * scale, np.c_[labels.x, labels.y] * scale
    half_sizes = np.array([(4 * len(text), 7) for text in labels.text])
    assert len(centers) == 10 and "a custom label" in labels.text
    for center, half_size in zip(centers, half_sizes, strict=True):
        assert not (np.abs(points - center) < half_size + 3).all(axis=1).any()
        assert (np.abs(centers - center) < half_size + half_sizes).all(axis=1).sum() == 1


def test_empty_ranking_has_figures_and_a_display(detector):
    top, table = detector.red_flags(0), detector.probes["sae"].table[:0]
    assert "No latent" in get_figure_text(plots.ranking(top))
    assert "No latent" in plots.render_ranking(top, pd.DataFrame())
    assert not list(plots.volcano(table).select_traces({"mode": "markers"}))


@pytest.mark.parametrize(("threshold", "line_count"), [(0.7, 1), (1.0, 0), (np.inf, 0)])
def test_waterfall_omits_a_threshold_that_flags_nothing(threshold, line_count):
    parts = pd.DataFrame({"part": ["base", "linear"], "contribution": [-1.0, 2.0]})
    figure = plots.waterfall(parts, threshold, "Title")
    assert len(figure.layout.shapes) == line_count and np.ptp(figure.layout.xaxis.range) < 3
    assert ("flags no answer" in get_figure_text(figure)) == (line_count == 0)


def test_values_that_round_to_zero_have_no_minus_sign():
    parts = pd.DataFrame({"part": ["base", "linear"], "contribution": [-1.0, -1e-4]})
    assert plots.waterfall(parts, 0.5, "Title").data[1].text == (" −1.00", " +0.00", " −1.00")
    html = plots.render_answer(
        "Title", "Who?", pd.DataFrame({"token": ["a"], "risk": 0.5}), contributions=parts
    )
    assert "+0.00" in html and "-0.00" not in html


@pytest.mark.parametrize("token_count", range(1, 40, 3))
def test_token_labels_do_not_touch(token_count):
    names = ["a long latent name, truncated"]
    layout = plots.activations(pd.DataFrame(np.ones((1, token_count))), ["word"] * token_count, names).layout
    axis = layout.xaxis
    required_width = 0 if axis.ticktext is None else 14 if axis.tickangle else 5 * 8.45
    assert np.ptp(axis.domain) * layout.width / token_count >= required_width
    assert axis.ticktext or token_count > 19


def test_long_answer_wraps_without_overlap():
    tokens = [" the", " 東京", "", "🎉", "\n", " x" * 20, "y"] * 72
    widths = np.array([get_display_width(token) for token in tokens])
    columns, rows = compute_token_layout(tokens, widths)
    assert (columns + widths <= COLUMN_COUNT).all()
    assert (np.diff(rows * COLUMN_COUNT + columns) >= widths[:-1]).all()
    assert (np.diff(rows)[4::7] == 1).all()


@pytest.mark.parametrize("text", ["word " * 40, "東京" * 40, "x" * 200, "e\u0301" * 100])
def test_text_is_truncated_and_wrapped_to_its_width(text):
    assert (
        get_display_width(truncate_text(text, 20)) <= 20
        and truncate_text(text, 20).endswith("…")
        and truncate_text(text[:9], 20) == text[:9]
    )
    assert max(map(get_display_width, wrap_text(text, 20))) <= 20
    assert "".join(wrap_text(text, 20)).replace(" ", "") == text.replace(" ", "")


@pytest.mark.parametrize("peak", [0, 250, 499])
def test_peak_window_contains_the_peak(peak):
    tokens, values = extract_peak_window([f" {i}" for i in range(500)], np.eye(500)[peak].tolist(), 60)
    assert tokens[np.argmax(values)] == f" {peak}" and len("".join(tokens)) < 70


def test_attention_is_the_mean_of_the_rows_that_predict_the_span(result, model):
    view, length = model.inspect(result.example), len(synthetic.TELL)
    table = result.attention(synthetic.TELL, [(1, 2), (3, 0)])
    assert "".join(table.token) == result.context
    rows = view.pattern[[1, 3], [2, 0], -length - 1 : -1].mean((0, 1))
    np.testing.assert_allclose(table.attention, rows[table.position], atol=1e-6)


def test_view_computes_cosines_from_an_origin(model, markup_text):
    view = model.inspect("Who?", markup_text, layers=[1, 2])
    origin = torch.ones(model.d_model)
    direction = (view.resid_post[:, -1] - origin).flatten()
    np.testing.assert_allclose(view.along(direction, origin).iloc[:, -1], 1, atol=1e-5)
    figures = [
        view.plot_along(direction),
        view.plot_pattern(2, 0),
        view.plot_lookback(),
        view.plot_attention(),
    ]
    assert all(map(is_escaped, figures))


def test_invalid_arguments_raise_a_specific_error(result, evaluation, detector, model):
    view, likelihood_detector = model.inspect("Who?", "Me.", layers=[1]), hs.Detector(model, "likelihood")
    likelihood_detector.fit(synthetic.examples(20))
    invalid_calls = {
        "Cannot split": lambda: result.plot_waterfall("color"),
        "not a part": lambda: result.plot_attention("absent"),
        "no metric": lambda: evaluation.plot("f1"),
        "require examples with `spans`": evaluation.plot_tokens,
        "no value": lambda: detector.plot_heads("size"),
        "no head 0 of layer 2": lambda: view.plot_pattern(2, 0),
        "must have 32 values": lambda: view.along(torch.ones(3)),
        "`steering` probe": detector.plot_training,
        "`lookback` probe": likelihood_detector.score("Who?", "Me.").plot_lookback,
        "not fitted": hs.Detector(model).plot_layers,
        r"\.pdf": lambda: plots.save(evaluation.plot(), "figure.doc"),
        "inches must be positive": lambda: plots.save(evaluation.plot(), "figure.pdf", inches=0),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(hs.HalluscopeError, match=message):
            call()


def test_pdf_has_the_default_width_and_no_bitmap(detector, chromium_path, tmp_path):
    pytest.importorskip("kaleido")
    pdf = plots.save(detector.plot_heads(), tmp_path / "heads.pdf").read_bytes()
    assert float(re.search(rb"/MediaBox \[0 0 ([\d.]+)", pdf)[1]) == pytest.approx(3.3 * 72, abs=1)
    assert b"/FontFile" in pdf and b"/Subtype /Image" not in pdf


def test_exported_cells_have_the_colors_of_the_scale():
    figure = plots.by_layer(pd.DataFrame([[-2.0, 0.0, 2.0]]), list("abc"), "Title")
    assert vectorize_heatmaps(figure).data[-1].marker.color == (
        "rgb(0, 114, 178)",
        "rgb(247, 247, 247)",
        "rgb(213, 94, 0)",
    )
    assert figure.data[-1].type != "bar"


def test_importing_plots_loads_neither_plotly_nor_torch():
    code = "import sys, halluscope.plots; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"plotly", "torch"} & set(modules)
    assert {name.split(".")[1] for name in modules if name.startswith("halluscope.")} == {
        "errors",
        "plots",
        "progress",
    }
