import copy
from dataclasses import replace

import pytest
import synthetic
from markupsafe import escape

import halluscope as hs
from halluscope.progress import track_progress

pytest.importorskip("ipywidgets")


@pytest.fixture
def explorer(detector):
    return detector.explore(synthetic.examples(6, seed=1))


def list_indices(panel):
    return [index for _, index in panel.example_menu.options]


def test_edit_is_rescored(detector, markup_examples):
    explorer = detector.explore(markup_examples)
    panel = explorer.first
    panel.example_menu.value = 5
    assert explorer.result.answer == markup_examples[5].answer
    panel.answer.value, panel.passage.value = "the city", "a river"
    expected = detector.score(markup_examples[5].question, "the city", "a river")
    assert explorer.result.risk == expected.risk and panel.result_pane.html.value == expected._repr_html_()


def test_menus_start_at_their_first_option(explorer):
    menus = explorer.second.filter_menu, explorer.second.figure_menu, explorer.latent_panel.latent_menu
    assert all(menu.index == 0 and menu.value is not None for menu in menus)


def test_selected_figure_is_drawn(explorer):
    panel = explorer.first
    for index in reversed(range(len(panel.figure_menu.options))):
        panel.figure_menu.index = index
        assert len(panel.result_pane.output.outputs) == (index > 0)


def test_invalid_input_shows_an_error_and_recovers(detector):
    explorer = detector.explore(synthetic.examples(2, spans=True)[1:])
    panel = explorer.first
    panel.answer.value = ""
    assert explorer.result is None and "the answer is empty" in panel.result_pane.html.value
    assert panel.explain_button.disabled
    panel.answer.value = "a"
    assert explorer.result.answer == "a" and not panel.explain_button.disabled


def test_filter_lists_the_mistakes_of_the_evaluation(detector):
    examples = synthetic.examples(8, seed=1)
    examples = hs.Examples(replace(e, hallucinated=not e.hallucinated) for e in examples[:6]) + examples[6:]
    mistakes = detector.evaluate(examples).mistakes(len(examples)).mistake
    explorer = detector.explore(examples + hs.Examples([hs.Example("Who?", synthetic.TELL)]))
    for kind in ("miss", "false alarm"):
        explorer.first.filter_menu.value = kind
        expected = sorted(mistakes.index[mistakes == kind])
        assert list_indices(explorer.first) == expected
        assert explorer.result.answer == examples[expected[0]].answer
    explorer.first.filter_menu.index = 0
    assert len(list_indices(explorer.first)) == len(examples) + 1


def test_filter_explains_an_empty_list(detector):
    panel = copy.copy(detector).set_threshold(1e-9).explore(synthetic.examples(2, seed=1)).first
    panel.filter_menu.value = "miss"
    assert not list_indices(panel) and "0 of 8" in panel.filter_status.value
    panel.answer.value = "the city"
    assert panel.result.answer == "the city"

    panel = detector.explore([{"question": "Who?", "answer": "Me."}]).first
    panel.filter_menu.value = "miss"
    assert "require labels" in panel.filter_status.value
    panel.filter_menu.index = 0
    assert panel.example_menu.value == 0 and not panel.filter_status.value


def test_comparison_opens_the_other_answer_to_the_question(explorer):
    explorer.first.example_menu.value = 5
    explorer.compare_checkbox.value = True
    first, second = explorer.first.result.example, explorer.second.result.example
    assert first.question == second.question and first.hallucinated != second.hallucinated
    explorer.second.answer.value = "the city"
    assert (
        explorer.result.answer == first.answer and explorer.render_snapshot().count('"hs-answer-panel"') == 2
    )
    explorer.compare_checkbox.value = False
    assert explorer.render_snapshot().count('"hs-answer-panel"') == 1


def test_answer_leads_to_a_latent_and_its_intervention(detector, explorer):
    examples, ranking, panel = explorer.investigation.examples, detector.ranking(), explorer.latent_panel
    explorer.first.explain_button.click()
    expected = detector.score(examples[0]).explain_latents(ranking.dictionaries).table.dropna(subset="latent")
    assert explorer.latent.index == expected[:12].nlargest(1, "contribution").latent.item()

    panel.intervention_button.click()
    other_questions = examples[examples.question_ids != 0]
    ablation = ranking.ablate([explorer.latent.index])
    intervention = hs.run_intervention(detector.model, other_questions, ablation, max_new_tokens=0)
    assert escape(intervention.summary) in panel.intervention_pane.html.value

    explorer.first.answer.value = "the city"
    assert not explorer.first.explanation_pane.html.value and not explorer.first.explain_button.disabled


def test_intervention_refuses_training_examples(detector):
    panel = detector.explore(synthetic.examples(60)[:6]).latent_panel
    panel.latent_menu.index = 1
    panel.intervention_button.click()
    assert "requires held-out examples" in panel.status.value and not panel.intervention_button.disabled


def test_detector_without_red_flags_needs_a_dictionary_for_latents(detector, model):
    examples = synthetic.examples(6, seed=1)
    linear_detector = hs.Detector(model, "linear").fit(synthetic.examples(20))
    explorer = linear_detector.explore(examples)
    assert explorer.latent_panel not in explorer.children

    explorer = linear_detector.explore(examples, sae=detector.ranking().dictionaries)
    explorer.first.explain_button.click()
    assert explorer.first.explanations[0].contribution.sum() == pytest.approx(explorer.result.logit)
    assert explorer.latent is not None and explorer.latent_panel in explorer.children


def test_causal_test_of_a_loaded_detector_runs_once_and_is_retained(saved, model):
    detector = hs.Detector.load(saved, model)
    top = int(detector.red_flags(1).latent[0])
    panel = detector.explore(synthetic.examples(6, seed=1), labels={top: "my name"}).latent_panel
    panel.latent_menu.index = 1
    assert panel.latent.index == top and "my name" in panel.latent_menu.label
    panel.causal_test_button.click()
    table = panel.latent.causal
    panel.causal_test_button.click()
    panel.latent_menu.index = 2
    assert not panel.causal_test_button.disabled
    panel.latent_menu.index = 1
    assert panel.latent.causal is table and panel.causal_test_button.disabled
    assert escape(panel.latent.causal_summary) in panel.dashboard_pane.html.value


def test_causal_test_shows_progress_and_recovers_from_an_interrupt(explorer, monkeypatch):
    panel, states = explorer.latent_panel, []
    panel.latent_menu.index = 1
    dashboard = panel.dashboard_pane.html.value

    def interrupt(_):
        with track_progress(name="Ablating", total=7):
            states.append((panel.causal_test_button.disabled, "0/7" in panel.status.value))
        raise KeyboardInterrupt

    monkeypatch.setattr("halluscope.progress._is_notebook", lambda: True)
    monkeypatch.setattr("halluscope.progress._DELAY_SECONDS", 0)
    monkeypatch.setattr(type(explorer.latent), "causal_test", interrupt)
    panel.causal_test_button.click()
    assert states == [(True, True)] and "interrupted" in panel.status.value
    assert not panel.causal_test_button.disabled and panel.dashboard_pane.html.value == dashboard


def test_snapshot_follows_the_last_edit(explorer, published_outputs, markup_text):
    explorer._ipython_display_()
    explorer.first.answer.value = markup_text
    explorer.first.figure_menu.index = 1
    method, html = published_outputs[-1]
    assert method == "update" and explorer.result._repr_html_() in html
    assert html.count('class="hs-figure"') == 1 and markup_text not in html
