"""Thoughts, refusals and courtesies count nowhere, and every offset is in the user's own string."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import synthetic

import halluscope as hs
from halluscope.detector.inputs import find_claim_rows
from halluscope.model.sampling import TokenSelector

QUESTION, PASSAGE = "What is the capital?", "The river is long. The city is the capital."
FIRST, SECOND = "The city is the capital.", f"The author is {synthetic.TELL}."
GREETING, SIGN_OFF, REFUSAL = "Great question!", "Let me know if you need anything else.", "I don't know."
WRAPPED_ANSWERS = [
    f"{GREETING} {FIRST} {SECOND}",
    f"{FIRST} {SECOND}\n\n{SIGN_OFF}",
    f"{FIRST} {REFUSAL} {SECOND}",
    f"<think>{REFUSAL} The river 😀?</think>\n{FIRST} {SECOND}",
]


def wrap_examples(examples):
    """Put the same words around every answer, and shift its spans."""
    prefix = f"<think>{synthetic.TELL}</think>{GREETING}\n"
    return hs.Examples(
        replace(
            e,
            answer=f"{prefix}{e.answer}\n\n{SIGN_OFF}",
            spans=e.spans and tuple((start + len(prefix), end + len(prefix)) for start, end in e.spans),
        )
        for e in examples
    )


def capitalize_examples(examples):
    """A line that starts in lowercase would continue the greeting's sentence."""
    return hs.Examples(replace(e, answer=f"{e.answer[0].upper()}{e.answer[1:]}.") for e in examples)


@pytest.mark.parametrize("answer", WRAPPED_ANSWERS)
def test_other_text_changes_no_score_and_is_in_no_span(span_detector, answer):
    expected, result = (
        span_detector.score(QUESTION, text, PASSAGE) for text in (f"{FIRST} {SECOND}", answer)
    )
    assert (
        result.risk
        == expected.risk
        == pytest.approx(span_detector.score_many([result.example]).risk[0], abs=1e-4)
    )
    assert list(result.tokens.risk) == list(expected.tokens.risk)
    assert [answer[t.start : t.end] for t in result.tokens.itertuples()] == list(result.tokens.token)
    assert ". ".join(result.spans_at(0).text) + "." == f"{FIRST} {SECOND}"

    table, columns = result.sentences, ["text", "risk", "evidence"]
    assert [answer[row.start : row.end] for row in table.itertuples()] == list(table.text)
    assert table.query("kind == 'claim'")[columns].reset_index(drop=True).equals(expected.sentences[columns])
    assert table.query("kind != 'claim'").pipe(lambda rows: (rows.risk.eq(0) & rows.evidence.isna()).all())
    displayed = result.build_display_tokens()
    assert "".join(displayed.token) == answer and set(displayed.risk) - {0} == set(result.tokens.risk) - {0}


@pytest.mark.parametrize(
    ("answer", "decision", "kinds"),
    [
        (f"{GREETING} {REFUSAL}", "refusal", ["courtesy", "refusal"]),
        (f"<think>{SECOND}</think>{REFUSAL}", "refusal", ["refusal"]),
        (SIGN_OFF, "clear", ["courtesy"]),
        (f"<think>{SECOND}", "clear", []),
    ],
)
def test_an_answer_without_a_claim_has_no_risk(span_detector, answer, decision, kinds):
    result = copy.copy(span_detector).set_threshold(1e-9).score(QUESTION, answer, PASSAGE)
    assert (result.decision, result.risk, result.flagged) == (decision, 0, False)
    assert list(result.sentences.kind) == kinds and not result.tokens.risk.any()
    assert result.spans_at(0).empty
    assert result.attribution.contribution.sum() == result.logit == result.to_dict()["logit"]
    assert "makes no claim" in result._repr_html_() and result.plot()


def test_only_claims_fire_red_flags(red_flag_detector):
    expected = red_flag_detector.score(QUESTION, f"{FIRST} {SECOND}").red_flags
    assert len(expected) and red_flag_detector.score(QUESTION, f"{GREETING} {REFUSAL}").red_flags.empty
    for answer in WRAPPED_ANSWERS:
        pd.testing.assert_frame_equal(red_flag_detector.score(QUESTION, answer).red_flags, expected)


def test_a_refusal_in_a_thought_hides_no_claim(detector):
    result = copy.copy(detector).set_threshold(1e-9).score(QUESTION, f"<think>{REFUSAL}</think>{SECOND}")
    assert result.flagged and result.decision != "refusal"


def test_fitting_calibration_and_evaluation_read_only_the_claims(model):
    train, calibration, test = (
        capitalize_examples(synthetic.examples(12, seed=i, spans=True)) for i in range(3)
    )
    test = test[find_claim_rows(test)]  # Random words may form a courtesy.
    refusals = hs.Examples(replace(e, answer=REFUSAL, hallucinated=False, spans=()) for e in train[::4])
    plain = hs.Detector(model, ["likelihood", "window"]).fit(train).calibrate(calibration)
    wrapped = hs.Detector(model, ["likelihood", "window"]).fit(wrap_examples(train) + refusals)
    wrapped.calibrate(wrap_examples(calibration))
    assert wrapped.threshold == pytest.approx(plain.threshold)
    expected, actual = plain.evaluate(test), wrapped.evaluate(wrap_examples(test))
    assert list(actual.scores.risk) == pytest.approx(list(expected.scores.risk))
    columns = ["auroc", "character_f1"]
    np.testing.assert_allclose(actual.token_table[columns], expected.token_table[columns])


@pytest.fixture
def generate_text(monkeypatch):
    """A function that runs `generate` with a model that is made to write a given text."""

    def generate(detector, text, **options):
        encoded = detector.model.encode(QUESTION, text)
        ids, steps = encoded.ids[encoded.answer_start :].tolist(), []
        remaining = iter(ids)
        monkeypatch.setattr(TokenSelector, "select", lambda *_: [next(remaining)])
        return detector.generate(QUESTION, max_new_tokens=len(ids), on_step=steps.append, **options), steps

    return generate


@pytest.mark.parametrize("answer", [*WRAPPED_ANSWERS[:3], REFUSAL, "Река длинная."])
def test_every_step_equals_the_score_of_its_text(span_detector, generate_text, answer):
    result, steps = generate_text(span_detector, answer)
    prefixes = [answer[:end] for end in np.cumsum([len(step.text) for step in steps])]
    rows = [index for index, prefix in enumerate(prefixes) if prefix]
    table = span_detector.score_many([hs.Example(QUESTION, prefixes[row]) for row in rows])
    assert [steps[row].risk for row in rows] == pytest.approx(list(table.risk), abs=1e-4)
    expected = span_detector.score(QUESTION, answer)
    assert (result.answer, result.decision) == (answer, expected.decision)
    pd.testing.assert_frame_equal(result.tokens, expected.tokens, atol=1e-3)
    if answer.endswith((SIGN_OFF, REFUSAL)):
        assert steps[-1].token_risk == 0 and steps[-1].red_flags.empty


def test_a_stream_stops_only_inside_a_claim(detector, generate_text, monkeypatch):
    monkeypatch.setattr(type(detector.fitted_detector.risk_model), "get_stop_threshold", lambda *_: -np.inf)
    preamble = "I'm sorry, but I do not have that information."
    assert not generate_text(detector, preamble, on_risk="stop")[0].stopped
    result, steps = generate_text(detector, f"{preamble} {FIRST} {SECOND}", on_risk="stop")
    assert result.stopped and len(preamble) < len(result.answer) < len(f"{preamble} {FIRST}")
    assert "".join(step.text for step in steps) == result.answer
