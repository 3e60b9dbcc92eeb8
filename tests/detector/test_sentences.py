import json
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
import synthetic
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from markupsafe import escape
from sklearn.metrics import roc_auc_score

import halluscope as hs
from halluscope.data.sentences import find_sentences
from halluscope.detector.scoring import split_context
from halluscope.detector.sentences import compute_sentence_risks, get_evidence_heads

QUESTION = "What is the capital?"
PASSAGES = ["The river is long. The city is café 東京.", "People read the book. The author is <b>here</b>."]
ANSWER = f"The city is the capital. The author is {synthetic.TELL}. People answer."
LONG_CONTEXT = " ".join(f"The {word} {i} is here." for i in range(15) for word in synthetic.WORDS)


def get_texts(text):
    return [text[start:end] for start, end in find_sentences(text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dr. Li paid $3.50 for it. He left!", ["Dr. Li paid $3.50 for it.", "He left!"]),
        ("Steps:\r\n1. Mix it\r\n- Bake it\r\n\r\n---", ["Steps:", "1. Mix it", "- Bake it"]),
        ("  A line is\nwrapped here. 😀 Next.  ", ["A line is\nwrapped here. 😀", "Next."]),
        (" ... ", []),
    ],
)
def test_sentence_boundaries(text, expected):
    assert get_texts(text) == expected


def test_a_long_json_record_is_split_at_its_fields_and_sentences():
    record = json.dumps({"name": "Blue Cafe", "stars": 4, "review": "The soup was cold. " * 30})
    texts = get_texts(f"Read this. {record}")
    assert texts[-1].startswith("The soup was cold.") and texts.count("The soup was cold.") >= 28
    assert '"stars": 4' in texts


@settings(derandomize=True, max_examples=200)
@given(st.text(st.sampled_from('aB1é東😀 .!?"(\r\n\u00a0'), max_size=40))
def test_sentences_are_ordered_and_hold_every_letter(text):
    assert (np.diff(find_sentences(text).ravel()) >= 0).all()
    assert list(filter(str.isalnum, "".join(get_texts(text)))) == list(filter(str.isalnum, text))


def test_sentence_risks_combine_to_the_answer_risk(span_detector):
    result = span_detector.score(QUESTION, ANSWER)
    table = result.sentences
    assert list(table.text) == get_texts(ANSWER) == [ANSWER[r.start : r.end] for r in table.itertuples()]
    assert table.risk.max() - 1e-9 <= result.risk <= 1 - (1 - table.risk).prod() + 1e-9
    assert table.risk.idxmax() == 1 and table.evidence.isna().all()
    assert compute_sentence_risks(0.75, np.array([0.3, 0.1, 0.3]), np.array([0, 0, 1]), 2) == pytest.approx(
        0.5
    )
    assert compute_sentence_risks(0.75, np.array([0.7, 0.7]), np.array([0, 1]), 2) == pytest.approx(0.6)


@pytest.mark.parametrize("answer", ["The capital.", "?!"])
def test_a_single_sentence_has_the_answer_risk(detector, answer):
    result = detector.score(QUESTION, answer)
    assert list(result.sentences.risk) == pytest.approx([result.risk])


def test_evidence_equals_that_from_whole_attention_patterns(detector, model):
    result = detector.score(QUESTION, ANSWER, PASSAGES)
    view, heads = model.inspect(result.example), get_evidence_heads(model)
    prompt, edges = "".join(view.text), np.cumsum([0, *map(len, view.text)])
    candidates = [sentence for passage in PASSAGES for sentence in get_texts(passage)]
    for row in result.sentences.itertuples():
        ends = view.tokens.offsets[:, 1]
        queries = view.tokens.answer_start - 1 + np.flatnonzero((ends > row.start) & (ends <= row.end + 1))
        attention = sum(view.pattern[layer, head, queries].sum(0) for layer, head in heads)
        totals = [
            attention[(edges[1:] > prompt.find(text)) & (edges[1:] <= prompt.find(text) + len(text))].sum()
            for text in candidates
        ]
        assert row.evidence == candidates[np.argmax(totals)]
        assert row.evidence == result.context[row.evidence_start : row.evidence_end]
        assert row.evidence in PASSAGES[row.passage] and escape(row.evidence) in result._repr_html_()
    assert (
        json.loads(json.dumps(result.to_dict()))["sentences"][0]["evidence"] == result.sentences.evidence[0]
    )


def test_evidence_offsets_index_the_unnormalized_context(detector):
    context = "\n".join(PASSAGES)
    saved = "\ufeff  " + unicodedata.normalize("NFD", context).replace("\n", " \r\n")
    expected, actual = (detector.score(QUESTION, ANSWER, text).sentences for text in (context, saved))
    assert [saved[r.evidence_start : r.evidence_end] for r in actual.itertuples()] == list(actual.evidence)
    assert [unicodedata.normalize("NFC", t).strip("\ufeff ") for t in actual.evidence] == list(
        expected.evidence
    )
    assert actual.passage.isna().all()


@pytest.mark.parametrize("context", [LONG_CONTEXT, LONG_CONTEXT.replace(".", ""), "東京" * 900])
def test_chunks_overlap_cover_the_context_and_fit(model, context):
    chunks, excerpt = split_context(model, hs.Example(QUESTION, ANSWER, context))
    assert len(chunks) > 2 and chunks[0, 0] == 0 and chunks[-1, 1] == len(context)
    assert (chunks[1:, 0] < chunks[:-1, 1]).all()
    for ranges in [*chunks[:, None], excerpt]:
        assert len(model.encode(QUESTION, ANSWER, "".join(context[s:e] for s, e in ranges)).ids) <= tiny.N_CTX


def test_facts_from_distant_chunks_are_read_together(model):
    facts = ["Ines Moreau designed the bridge.", "It opened in 1974."]
    context = f"{facts[0]} {LONG_CONTEXT} {facts[1]}"
    chunks, excerpt = split_context(model, hs.Example(QUESTION, "Moreau's work opened in 1974.", context))
    assert not any(all(fact in context[start:end] for fact in facts) for start, end in chunks)
    assert all(fact in "".join(context[start:end] for start, end in excerpt) for fact in facts)


def test_each_sentence_is_scored_against_its_likeliest_excerpt(span_detector, model):
    result = span_detector.score(QUESTION, ANSWER, LONG_CONTEXT)
    chunks, excerpt = split_context(model, result.example)
    excerpts = [*chunks[:, None], excerpt]
    parts = [
        hs.Example(QUESTION, ANSWER, "".join(LONG_CONTEXT[s:e] for s, e in ranges)) for ranges in excerpts
    ]
    likelihood = hs.Feature(hs.Signal("likelihood"), None)
    surprisal = model.extract(parts, likelihood)[likelihood][:, 0, 0].view(len(parts), -1)
    for row in result.sentences.itertuples():
        tokens = np.flatnonzero((result.tokens.end > row.start) & (result.tokens.end <= row.end))
        best = int(surprisal[:, tokens].sum(1).argmin())
        for key, expected in span_detector.score(parts[best]).values.items():
            torch.testing.assert_close(result.values[key][tokens], expected[tokens], atol=1e-3, rtol=1e-3)
        assert any(row.evidence_end > start and row.evidence_start < end for start, end in excerpts[best])
    assert f"{len(chunks)} overlapping chunks" in result._repr_html_()
    assert result.contributions().contribution.sum() == pytest.approx(result.logit)


def test_a_detector_that_was_calibrated_on_long_contexts_saves_and_stops(model, tmp_path):
    detector = hs.Detector(model, ["likelihood"], false_alarm_rate=0.3).fit(synthetic.examples(10))
    detector.calibrate([replace(e, context=LONG_CONTEXT[:1500]) for e in synthetic.examples(6, seed=1)])
    assert detector.score(QUESTION, "the city", LONG_CONTEXT[:1500]).chunked
    detector.save(tmp_path)
    result = hs.Detector.load(tmp_path, model).generate(QUESTION, max_new_tokens=8, on_risk="stop")
    assert result.answer and result.threshold < 1


def test_a_blank_passage_keeps_its_index(detector):
    passages = [" ", PASSAGES[0], "", PASSAGES[1], ""]
    for row in detector.score(QUESTION, ANSWER, passages).sentences.itertuples():
        assert row.evidence in passages[row.passage]


def test_long_contexts_keep_their_rows_in_tables_and_evaluations(span_detector):
    examples = list(synthetic.examples(3, seed=1, spans=True))
    examples[1] = replace(examples[1], context=LONG_CONTEXT)
    expected = [span_detector.score(example).risk for example in examples]
    assert list(span_detector.score_many(examples).risk) == pytest.approx(expected, abs=1e-4)
    assert list(span_detector.evaluate(examples).scores.risk) == pytest.approx(expected, abs=1e-4)
    assert span_detector.score(examples[0]).chunks == []
    assert list(np.flatnonzero(span_detector.score_many(examples).chunked)) == [1]


def test_an_answer_that_leaves_no_tokens_for_the_context_is_refused(detector):
    with pytest.raises(hs.HalluscopeError, match="too long"):
        detector.score(QUESTION, LONG_CONTEXT, "The river.")


def test_evaluation_has_sentence_metrics_and_the_new_word_baseline(span_detector):
    examples = [
        replace(example, answer=f"{example.answer}. People answer.", context=" ".join(synthetic.WORDS))
        for example in synthetic.examples(6, seed=1, spans=True)
    ]
    evaluation = span_detector.evaluate(examples)
    risks = np.concatenate([result.sentences.risk for result in span_detector.results(examples)])
    labels = [label for example in examples for label in (example.hallucinated, False)]
    assert evaluation.sentence_table.auroc["risk"] == pytest.approx(roc_auc_score(labels, risks))
    assert evaluation.sentence_table.auroc["new_words"] == evaluation.table.auroc["new_words"] == 1
    assert "beats the best" not in evaluation.verdict
    assert "new_words" not in span_detector.evaluate(synthetic.examples(6, seed=1)).table.index
