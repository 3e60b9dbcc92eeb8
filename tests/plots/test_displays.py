import re
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest
import synthetic

import halluscope as hs
from halluscope import plots
from halluscope.detector.live import Live
from halluscope.plots.latents import summarize_causal_test

pytest.importorskip("ipywidgets")


def strip_tags(html):
    return unescape(re.sub("<[^>]*>", "", html))


def test_displays_escape_user_text(detector, evaluation, result, markup_examples, markup_text):
    ranking = detector.ranking(markup_examples)
    view = detector.model.inspect(result.example)
    for displayed in (view, evaluation, result, ranking, ranking.latent(ranking.top(1).latent[0])):
        html = displayed._repr_html_()
        assert markup_text in strip_tags(html) and "<script" not in html and "mathjax_ignore" in html
    assert "東京 🎉" in strip_tags(view._repr_html_())


def test_model_and_detector_displays_show_their_settings(detector, model):
    assert "4 layers" in model._repr_html_()
    assert f"{detector.threshold:.3f}" in detector._repr_html_()
    assert "Not fitted" in hs.Detector(model)._repr_html_()


def test_red_flag_table_expands_only_rows_with_example_texts(detector):
    top, health = detector.red_flags(3), detector.probes["sae"].health
    assert plots.render_ranking(top, health).count('class="hs-expansion"') == 3
    for without_texts in (top.assign(examples=[[]] * 3), top.drop(columns="examples")):
        html = plots.render_ranking(without_texts, health)
        assert (
            'class="hs-expansion"' not in html and "No example texts" in html and f"#{top.latent[2]}" in html
        )


def test_top_examples_show_the_passage_and_mark_the_peak_token(detector):
    examples = hs.Examples(
        replace(e, context=f"Passage of {e.question}") for e in synthetic.examples(8, seed=1)
    )
    ranking = detector.ranking(examples)
    latent = ranking.latent(ranking.top(1).latent[0])
    top = latent.examples(1).iloc[0]
    assert top.context == f"Passage of {top.question}" and top.context in strip_tags(latent._repr_html_())
    html = plots.render_ranking(ranking.top(1), ranking.health)
    assert re.search("<mark>(.*?)</mark>", html)[1] == top.tokens[np.argmax(top.activations)]
    assert top.context in strip_tags(html)
    assert "Passage:" in "".join(latent.plot().data[2].text)


@pytest.mark.parametrize(
    ("change", "controls", "expected"),
    [
        (0.3, [0.0, 0.1], "raises .* which is above the range of 2 control latents .[+]0.0000 to [+]0.1000"),
        (-0.3, [0.0], "lowers .* which is below the range of 1 control latent "),
        (0.05, [0.0, 0.1], "does not clearly change .* on 40 questions"),
        (0.3, [], "on 40 questions .[+]0.3000 nats per token, 95% interval [+]0.2000 to [+]0.4000., with no"),
    ],
)
def test_causal_test_is_summarized_in_one_sentence(change, controls, expected):
    table = pd.DataFrame({"change": [change, *controls], "factor": 0.0, "questions": 40})
    table = table.assign(control=table.index > 0, low=table.change - 0.1, high=table.change + 0.1)
    summary = summarize_causal_test(table)
    assert summary.startswith("Ablating the latent") and re.search(expected, summary) and ". " not in summary


def test_live_frames_are_shaded_as_the_result_is(detector, published_outputs):
    live, steps = Live("What is <b>?"), list(detector.stream("What is <b>?", max_new_tokens=5))
    for step in steps:
        live(step)
    result = detector.score("What is <b>?", "".join(step.text for step in steps))
    methods, frames = zip(*published_outputs, strict=True)
    assert methods == ("display", *["update"] * 4)
    assert all(
        "".join(step.text for step in steps[: i + 1]) in strip_tags(frame) for i, frame in enumerate(frames)
    )
    shades, expected = (
        re.findall(r"rgba\(230,105,10,[\d.]+\)[;\"]", html) for html in (frames[-1], result._repr_html_())
    )
    assert [shade[:-1] for shade in shades] == [shade[:-1] for shade in expected] and len(shades) >= len(
        frames
    )
    assert ("out of distribution" in frames[-1]) != result.familiar and "What is &lt;b&gt;?" in frames[-1]


def test_watch_ends_with_the_display_of_the_result(detector, published_outputs):
    result = detector.watch("What is it?", max_new_tokens=5)
    assert published_outputs[0][0] == "display" and published_outputs[-1] == ("update", result._repr_html_())
