"""Each figure must draw the values of its public table."""

from html import unescape

import numpy as np
import pandas as pd
import pytest
import synthetic
import torch
from scipy.special import logit

import halluscope as hs
from halluscope import plots


def assert_draws(drawn, expected):
    """Assert equality. As a control, the same values in another order must not match."""
    drawn, expected = np.asarray(drawn, float), np.asarray(expected, float)
    np.testing.assert_allclose(drawn, expected, atol=1e-5, rtol=1e-5)
    assert not np.allclose(drawn, np.roll(expected, 1), atol=1e-5, rtol=1e-5, equal_nan=True)


def select_traces(figure, panel=1, **selector):
    return list(figure.select_traces(selector | {"xaxis": "x" if panel == 1 else f"x{panel}"}))


def get_points(*traces):
    return np.concatenate([np.c_[trace.x, trace.y] for trace in traces])


def get_intervals(figure, panel=1):
    """Return the drawn value and bounds of each row, indexed by its tick label."""
    rows = {
        int(y): (x, x - below, x + above)
        for trace in select_traces(figure, panel, mode="markers")
        for x, y, below, above in zip(
            trace.x, trace.y, trace.error_x.arrayminus, trace.error_x.array, strict=True
        )
    }
    axis = figure.layout["yaxis" if panel == 1 else f"yaxis{panel}"]
    return pd.DataFrame([rows[y] for y in axis.tickvals], list(map(unescape, axis.ticktext)))


def get_box_darkness(boxes):
    """Return a value per token box that increases along both sequential color scales."""
    return np.array([-sum(map(float, color[4:-1].split(","))) for color in boxes.marker.color])


def assert_shades(figure, tokens, values):
    boxes = select_traces(figure, type="bar")[0]
    assert [unescape(text.split("<br>")[0]) for text in boxes.hovertext] == [
        token.replace("\n", "↵") for token in tokens
    ]
    darkness = get_box_darkness(boxes)[np.argsort(np.asarray(values))]
    assert (np.diff(darkness) >= 0).all() and darkness[0] < darkness[-1]


def test_value_comparison_rejects_other_and_constant_values():
    for drawn, expected in (([1, 2], [2, 1]), ([1, 1], [1, 1])):
        with pytest.raises(AssertionError):
            assert_draws(drawn, expected)


def test_answer_draws_token_risks_and_contributions(result):
    figure = result.plot()
    probe_names = list(figure.layout.yaxis2.ticktext)
    assert_shades(figure, result.tokens.token, result.tokens.risk)
    assert set(probe_names) == set(result.signals)
    assert_draws(select_traces(figure, 2, type="heatmap")[0].z, result.tokens[probe_names].T)
    assert_draws(select_traces(figure, 3, type="bar")[0].x[:-1], result.contributions().contribution)


@pytest.mark.parametrize("by", ["probe", "feature", "token", "layer", "head", "latent"])
@pytest.mark.parametrize("k", [None, 0, 3])
def test_waterfall_accumulates_contributions_to_the_logit(result, by, k):
    figure, values = result.plot_waterfall(by, k), result.contributions(by, k).contribution
    bars = figure.data[0]
    assert_draws(bars.x[:-1], values)
    assert_draws((bars.base + bars.x)[:-1], values.cumsum())
    assert bars.base[-2] + bars.x[-2] == pytest.approx(result.logit) == bars.x[-1]
    assert [line.x0 for line in figure.layout.shapes] == [pytest.approx(logit(result.threshold))]


def test_lookback_draws_the_first_rows(result):
    figure, table = result.plot_lookback(5), result.lookback[:5]
    assert_draws(figure.data[0].z, table)
    assert list(figure.layout.yaxis.ticktext) == [f"L{layer}\u00a0H{head}" for layer, head in table.index]


def test_activations_draws_the_first_rows(result):
    figure, table = result.plot_latents(4), result.latents[:4]
    assert_draws(figure.data[0].z, table)
    assert [text.split()[0] for text in figure.layout.yaxis.ticktext] == [f"#{i}" for _, i in table.index]


def test_attention_shades_the_passage(result):
    table = result.attention(synthetic.TELL)
    assert_shades(result.plot_attention(synthetic.TELL), table.token, table.attention)


def test_view_figures_draw_its_tensors(model):
    view, direction = model.inspect("Who?", "the city"), torch.ones(model.d_model)
    assert_draws(view.plot_pattern(2, 1).data[0].z, view.pattern[2, 1])
    assert_draws(view.plot_lookback().data[0].z, view.lookback.flatten(0, 1))
    drawn = view.plot_along(direction).data[0].z
    assert_draws(drawn, view.along(direction).iloc[:, -drawn.shape[1] :])


@pytest.mark.parametrize("metric", ["auroc", "average_precision", "pair_accuracy"])
def test_comparison_draws_each_score_with_its_interval(evaluation, metric):
    drawn = get_intervals(evaluation.plot(metric))
    assert list(drawn.index) == list(evaluation.table.index)
    assert_draws(drawn, evaluation.table[[metric, f"{metric}_low", f"{metric}_high"]])


def test_token_comparison_draws_the_token_table(span_detector):
    evaluation = span_detector.evaluate(synthetic.examples(8, seed=1, spans=True))
    assert_draws(
        get_intervals(evaluation.plot_tokens("character_f1")), evaluation.token_table.filter(like="f1")
    )


def test_curves_draw_each_score(evaluation):
    roc, precision_recall = evaluation.plot_roc(), evaluation.plot_precision_recall()
    for name in evaluation.table.index:
        curve = evaluation.curves[evaluation.curves.name == name]
        assert_draws(get_points(*select_traces(roc, name=name)), curve[["false_alarm_rate", "recall"]])
        drawn = get_points(*select_traces(precision_recall, name=name))
        assert_draws(drawn[1:], curve[["recall", "precision"]][1:])
    assert precision_recall.layout.shapes[0].y0 == pytest.approx(evaluation.scores.hallucinated.mean())


def test_calibration_draws_each_bin(evaluation):
    figure, bins = evaluation.plot_calibration(), evaluation.reliability
    assert_draws(get_points(*select_traces(figure, mode="lines+markers")), bins[["risk", "observed"]])
    assert_draws(get_points(*select_traces(figure, 2)), bins[["risk", "answers"]])


def test_breakdown_draws_groups_with_both_classes_by_descending_auroc():
    columns = ["answers", "auroc", "auroc_low", "auroc_high"]
    rows = [[8, 0.6, 0.5, 0.8], [3, np.nan, np.nan, np.nan], [20, 0.9, 0.7, 1.0]]
    figure = plots.breakdown(pd.DataFrame(rows, pd.Index(list("abc"), name="topic"), columns))
    drawn = get_intervals(figure)
    assert list(drawn.index) == ["c (20)", "a (8)"] and "Omitted: 1" in figure.layout.title.text
    assert_draws(drawn, [[0.9, 0.7, 1.0], [0.6, 0.5, 0.8]])


def test_mistakes_draws_each_risk_under_its_label(evaluation):
    figure, table = evaluation.plot_mistakes(30), evaluation.mistakes(30).reset_index()
    for name, rows in (("false alarm", table[~table.hallucinated]), ("miss", table[table.hallucinated])):
        (trace,) = select_traces(figure, name=name)
        assert_draws(np.c_[trace.x, np.floor(trace.y)], np.c_[rows.risk, rows.index])


def test_layers_draws_each_auroc(detector):
    table = detector.probes["linear"].by_layer[["layer", "auroc"]]
    assert_draws(get_points(detector.plot_layers().data[0]), table)
    assert_draws(
        get_points(*select_traces(plots.layers(table, [2]), name="selected")), table[table.layer == 2]
    )


@pytest.mark.parametrize("feature", ["predicting", "own"])
@pytest.mark.parametrize(
    ("value", "expression"),
    [
        ("auroc", "auroc"),
        ("weight", "weight"),
        ("ratio", "(hallucinated + truthful) / 2"),
        ("difference", "hallucinated - truthful"),
    ],
)
def test_heads_draws_each_value_at_its_layer_and_head(detector, feature, value, expression):
    table = detector.probes["lookback"].heads
    rows, cells = table[table.feature == feature], detector.plot_heads(value, feature=feature).data[0].z
    assert_draws(cells[rows["head"], rows["layer"]], rows.eval(expression))


def test_truth_direction_draws_each_answer_in_its_class(detector, markup_examples):
    examples = markup_examples + hs.Examples([hs.Example("Who?", "No label.")])
    table, figure = detector.truth_direction(examples), detector.plot_truth_direction(examples)
    np.testing.assert_allclose(table.x[:-2], detector.score_many(examples).centroid)
    assert table.hallucinated[-2:].tolist() == [False, True] and table.x.iloc[-2] < 0 < table.x.iloc[-1]
    *answer_traces, centroids = select_traces(figure, 2)
    expected = np.c_[table.x[:-2], np.nan_to_num(examples.labels, nan=2)]
    drawn = get_points(*answer_traces)
    assert_draws(np.c_[drawn[:, 0], drawn[:, 1].round()], expected[expected[:, 1].argsort(kind="stable")])
    assert_draws(centroids.x, table.x[-2:])
    edges = np.histogram_bin_edges(table.x[:-2], 30)
    for label, bars in enumerate(select_traces(figure, 1)):
        values = table.x[:-2][examples.labels == label]
        assert_draws(bars.y, np.histogram(values, edges)[0] / len(values))


@pytest.fixture(scope="module")
def steering_detector(model):
    probe = hs.SteeringProbe(layers=[1], max_steps=3)
    return hs.Detector(model, [probe], false_alarm_rate=0.2).fit(synthetic.examples(20))


def test_training_draws_each_run_and_the_selected_step(steering_detector):
    curve, figure = steering_detector.probes["steering"].curve, steering_detector.plot_training()
    for panel, mode, column in (
        (1, "lines+markers", "validation_auroc"),
        (2, "lines+markers", "validation_loss"),
        (2, "lines", "loss"),
    ):
        assert_draws(get_points(*select_traces(figure, panel, mode=mode)), curve[["step", column]])
    star = get_points(*select_traces(figure, mode="markers"))
    assert_draws(star, curve[curve.chosen][["step", "validation_auroc"]])


def test_sphere_draws_both_views_with_equal_ranges(steering_detector, model, markup_examples):
    table = steering_detector.probes["steering"].sphere(model, markup_examples)
    figure = steering_detector.plot_sphere(markup_examples)
    layout = figure.layout
    assert [title.text for title in layout.annotations] == ["Before steering", "After steering"]
    for panel, view in enumerate(("before", "after"), 1):
        rows = table[table["view"] == view].sort_values(["kind", "hallucinated"], kind="stable")
        assert_draws(get_points(*select_traces(figure, panel)), rows[["x", "y"]])
    for first, second in ((layout.xaxis, layout.xaxis2), (layout.yaxis, layout.yaxis2)):
        assert first.range == second.range and first.title.text and second.title.text
    assert "<script" not in "".join(figure.data[0].hovertext)


@pytest.mark.parametrize("direction", ["hallucinated", "truthful"])
def test_ranking_draws_each_effect_with_its_interval(detector, direction):
    table = detector.red_flags(6, direction=direction)
    drawn = get_intervals(detector.plot_red_flags(6, direction=direction))
    assert [name.split()[0] for name in drawn.index] == [f"#{index}" for index in table.latent]
    assert_draws(drawn, table[["effect", "low", "high"]])


def test_volcano_draws_every_latent_and_names_the_top_red_flag(detector):
    figure, table = detector.plot_volcano(), detector.probes["sae"].table.set_index("latent")
    traces = select_traces(figure, mode="markers")
    indices = [int(text[1:].split("<br>")[0].split()[0]) for trace in traces for text in trace.hovertext]
    assert sorted(indices) == sorted(table.index)
    assert_draws(get_points(*traces), np.c_[table.effect[indices], -np.log10(table.q_value[indices])])
    assert f"#{detector.red_flags(1).latent[0]}" in [
        text.split()[0] for text in select_traces(figure, mode="text")[0].text
    ]


def test_latent_dashboard_draws_its_tables(detector):
    latent = detector.latent(detector.red_flags(1).latent[0])
    causal = latent.causal_test(controls=2, questions=3)
    figure, peaks = latent.plot(), latent.peaks
    first_example = latent.examples(1).iloc[0]
    assert f"activation {first_example.activation:.3g}" in "".join(figure.data[0].hovertext)
    firing_rates = (peaks.activation > 0).groupby(peaks.hallucinated).mean()
    assert_draws([bars.y.sum() for bars in select_traces(figure, 2)], firing_rates)
    promoted, suppressed = select_traces(figure, 3, type="bar")
    assert_draws(np.r_[promoted.x, suppressed.x[::-1]], latent.output_tokens(len(promoted.x)).logit)
    np.testing.assert_allclose(get_intervals(figure, 4), causal[["change", "low", "high"]], atol=1e-6)
