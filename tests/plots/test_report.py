import re

import pandas as pd
import pytest
import synthetic
from markupsafe import escape

import halluscope as hs
from halluscope import plots
from halluscope.plots.page import render_page


class CustomProbe(hs.LogisticProbe):
    name = "<b>custom</b>"

    def features(self, model):
        return {"peak": hs.Feature(hs.Signal("mlp_out", [1]), hs.Max())}


def read_body(path):
    return re.sub(r"<script.*?</script>", "", path.read_text(), flags=re.S)


def read_headings(path):
    return re.findall("<h2>(.*?)</h2>", read_body(path))


@pytest.mark.parametrize(("width", "theme"), [(400, "dark"), (1280, "light")])
def test_report_works_offline_in_a_browser(
    open_page, detector, evaluation, markup_text, tmp_path, width, theme
):
    path = detector.report(evaluation, tmp_path / "report.html")
    page, errors = open_page(path, viewport={"width": width, "height": 800}, color_scheme=theme)
    figures = page.locator(".hs-figure").all()
    assert len(figures) >= 12 and page.evaluate("document.documentElement.scrollWidth") == width
    for figure in figures:
        container, drawn = figure.bounding_box(), figure.locator(".main-svg").first.bounding_box()
        assert drawn == pytest.approx(container, abs=1.5) and drawn["x"] + drawn["width"] <= width
        assert ("invert" in figure.evaluate("element => getComputedStyle(element).filter")) == (
            theme == "dark"
        )
    captions = page.locator("figure:has(> .hs-figure, > .hs-scroll) > figcaption").all_text_contents()
    assert len(captions) == len(figures) + page.locator("table").count()
    assert all(caption.endswith(".") and ". " not in caption for caption in captions)
    assert markup_text in page.locator("#mistakes").inner_text()
    assert "<b>$x$ %{x} odd" in "".join(page.locator("#against-the-baselines .ytick").all_text_contents())

    point = page.locator("#inside-the-model .scatterlayer .point").first
    point.scroll_into_view_if_needed()
    point.hover(force=True)
    assert markup_text in page.locator(".hovertext").text_content()

    page.get_by_role("link", name="Red flags").click()
    summary, expansion = (
        page.locator(f"#red-flags {name}").first for name in ("td summary", ".hs-expansion")
    )
    column_width = summary.bounding_box()["width"]
    assert not expansion.is_visible()
    summary.click()
    assert expansion.is_visible() and summary.bounding_box()["width"] == column_width
    assert detector.red_flags(1).examples[0][0]["answer"] in expansion.inner_text()
    assert errors == []


def test_answer_text_is_displayed_literally_in_figures_and_displays(open_page, result, markup_text, tmp_path):
    parts = {
        "answer": [result.plot()],
        "attention": [result.plot_attention(markup_text)],
        "display": [result._repr_html_()],
    }
    (tmp_path / "page.html").write_text(render_page("Test", [], parts))
    page, errors = open_page(tmp_path / "page.html")
    for name in ("answer", "attention"):
        drawn = "".join(page.locator(f"#{name} .textpoint").all_text_contents()).replace("\u00a0", " ")
        assert markup_text in drawn and "東京" in drawn
    assert markup_text in " ".join(page.locator("#attention .gtitle .line").all_text_contents())
    assert page.locator("#display .hs-answer").text_content() == result.answer
    assert errors == []


@pytest.mark.parametrize("java_script_enabled", [False, True])
def test_page_explains_missing_figures_only_without_javascript(open_page, tmp_path, java_script_enabled):
    figure = plots.by_layer(pd.DataFrame([[1.0]]), ["a"], "Title")
    (tmp_path / "page.html").write_text(render_page("Test", [], {"figures": [figure]}))
    page, _ = open_page(tmp_path / "page.html", java_script_enabled)
    assert ("require JavaScript" in page.inner_text("body")) != java_script_enabled


def test_page_without_figures_has_no_script():
    assert "script>" not in render_page("Test", [], {})


def test_header_lines_fit_the_figure_in_the_widest_font(open_page, detector, evaluation, result, tmp_path):
    figures = [
        result.plot(),
        evaluation.plot_by("<b>kind</b>"),
        detector.plot_red_flags(),
        detector.plot_heads(),
    ]
    for figure in figures:
        figure.layout.font.family = "DejaVu Sans"
    (tmp_path / "page.html").write_text(render_page("Test", [], {"figures": figures}))
    page, _ = open_page(tmp_path / "page.html")
    widths = [title.bounding_box()["width"] for title in page.locator(".gtitle").all()]
    assert len(widths) == len(figures) and max(widths) < 510


def test_data_threshold_and_verdict_precede_every_section(model, tmp_path):
    for name, examples in {
        "train.csv": synthetic.examples(20),
        "test.csv": synthetic.examples(8, seed=1),
    }.items():
        examples.to_pandas().to_csv(tmp_path / name, index=False)
    detector = hs.Detector(model, "centroid").fit(tmp_path / "train.csv")
    evaluation = detector.evaluate(tmp_path / "test.csv")
    header = read_body(detector.report(evaluation, tmp_path / "report.html")).partition("<h2>")[0]
    assert ">train.csv (20 questions)" in header and ">test.csv (32 answers to 8 questions, 16 of" in header
    assert f"exceeds {detector.threshold:.3f}" in header and escape(evaluation.verdict) in header


def test_mistakes_are_marked_and_terms_are_defined(detector, evaluation, tmp_path):
    body, scores = read_body(detector.report(evaluation, tmp_path / "report.html")), evaluation.scores
    kinds = re.findall('<td><span class="hs-text">(miss|false alarm)</span>', body)
    assert kinds == list(evaluation.mistakes().mistake)
    assert 0 < len(kinds) == min(10, (scores.flagged != scores.hallucinated).sum())
    assert {"effect", "q", "shortcut", "familiar", "miss", "AUROC"} <= set(re.findall("<dt>(.*?): ", body))


def test_report_without_examples_has_no_verdict(detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = detector.report()
    assert path.resolve() == tmp_path / "report.html"
    assert "No verdict" in read_body(path)
    assert read_headings(path) == ["Inside the model", "Red flags", "The detector"]


def test_loaded_detector_reports_an_evaluation_without_the_model(
    saved, model, evaluation, tmp_path, monkeypatch
):
    loaded = hs.Detector.load(saved, model)
    monkeypatch.setattr(model, "read", None)
    monkeypatch.setattr(model.backend, "run", None)
    path = loaded.report(evaluation, tmp_path / "report.html")
    assert len(read_headings(path)) == 5 and "No example texts" in read_body(path)


def test_detector_with_too_few_labels_reports_that_it_flags_nothing(model, tmp_path):
    with pytest.warns(UserWarning, match="flags none"):
        detector = hs.Detector(model, "centroid", false_alarm_rate=0.001).fit(synthetic.examples(20))
    assert "Flags no answer" in read_body(
        detector.report(synthetic.examples(8, seed=1), tmp_path / "report.html")
    )
    assert not detector.score("Who?", "the city").plot().layout.shapes


def test_report_includes_a_custom_probe(model, markup_examples, tmp_path):
    detector = hs.Detector(model, [CustomProbe()]).fit(synthetic.examples(20))
    path = detector.report(markup_examples, tmp_path / "new" / "report.html")
    assert read_headings(path) == ["Against the baselines", "Mistakes", "The detector"]
    assert "&lt;b&gt;custom" in read_body(path) and CustomProbe.name not in read_body(path)


def test_report_on_spans_has_token_metrics(span_detector, tmp_path):
    path = span_detector.report(synthetic.examples(8, seed=1, spans=True), tmp_path / "report.html")
    assert "character F1" in read_body(path)


def test_invalid_paths_raise_a_specific_error(detector, tmp_path):
    with pytest.raises(hs.HalluscopeError, match="path="):
        detector.report("out.html")
    with pytest.raises(hs.HalluscopeError, match="Cannot write"):
        detector.report(path=tmp_path)
