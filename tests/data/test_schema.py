"""Layouts of public benchmarks and evaluation tools, each as Python objects and as pandas saves them."""

import logging
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from halluscope.data import Example, build_example, load_examples, read_rows
from halluscope.data.io.schema import SCHEMA, get_field
from halluscope.errors import InputError

QA = {"question": "Who rang?", "answer": "Bo rang twice."}
FIRST, SECOND = "Bo rang the bell twice.", 'Nobody\'s "home" at noon.'
JOINED = f"{FIRST}\n\n{SECOND}"
USER, REPLY = {"role": "user", "content": QA["question"]}, {"role": "assistant", "content": QA["answer"]}


class Document:
    def model_dump(self):
        return {"id": None, "metadata": {"page": 1}, "page_content": FIRST, "type": "Document"}


@pytest.fixture(params=["dicts", "csv", "xlsx"])
def load_rows(request, tmp_path):
    def load(*rows, **options):
        if request.param == "dicts":
            return load_examples(list(rows), **options)
        path, frame = tmp_path / f"rows.{request.param}", pd.DataFrame(rows)
        (frame.to_csv if request.param == "csv" else frame.to_excel)(path, index=False)
        return load_examples(path, **options)

    return load


def test_the_manual_has_the_schema_table():
    root = Path(__file__).parents[2]
    table = runpy.run_path(root / "examples/make_schema_table.py")["format_schema_table"]()
    assert f"\n\n{table}\n\n" in (root / "docs/data.md").read_text()


def test_no_column_name_belongs_to_two_fields():
    for field, entry in SCHEMA.items():
        names = [field, *entry.get("synonyms", []), *entry.get("aliases", []), *entry.get("fallbacks", [])]
        assert {get_field(name) for name in names} == {field}


@pytest.mark.parametrize(
    ("row", "context"),
    [
        ({"input": "Who rang?", "actual_output": "Bo rang twice.", "expected_output": "Bo"}, None),
        (QA | {"context": None, "retrieval_context": [FIRST, SECOND]}, JOINED),
        (QA | {"contexts": np.array([FIRST, SECOND], dtype=object)}, JOINED),
        (QA | {"contexts": "['One\nline.',\u00a0'Two.']"}, "One\nline.\n\nTwo."),
        (QA | {"contexts": []}, None),
        (QA | {"context": "[1] Bo rang."}, "[1] Bo rang."),
        (QA | {"context": "[1]"}, "[1]"),
        (
            {"query": "Who rang?", "result": "Bo rang twice.", "source_documents": [Document().model_dump()]},
            FIRST,
        ),
        (QA | {"ctxs": [{"id": 3, "title": "Bell", "text": FIRST, "score": 0.5}]}, f"Bell\n{FIRST}"),
        (QA | {"context": [{"stars": 5, "text": "Où"}]}, '{"stars": 5, "text": "Où"}'),
        ({"instruction": "Who rang?", "input": FIRST, "output": "Bo rang twice."}, FIRST),
        ({"instruction": "Who rang?", "input": "", "output": "Bo rang twice.", "text": JOINED}, None),
        ({"prompt": [USER], "completion": [REPLY]}, None),
        ({"prompt": [USER], "completion": "Bo rang twice."}, None),
        ({"messages": np.array([USER, {"role": "tool", "content": FIRST}, REPLY])}, FIRST),
        (
            QA | {"source": "https://example.org/bell", "doc_id": "7", "has_answer": True, "notes": JOINED},
            None,
        ),
    ],
)
def test_a_layout_gives_its_question_answer_and_context(load_rows, row, context):
    (example,) = load_rows(row)
    assert (example.question, example.answer, example.context) == (*QA.values(), context)


@pytest.mark.parametrize(
    "passages", [[FIRST, SECOND], [FIRST, "", SECOND], [None, " ", FIRST, SECOND], [FIRST, SECOND, "", ""]]
)
def test_each_passage_keeps_its_index_in_the_list(load_rows, passages):
    for example in (load_rows(QA | {"passages": passages})[0], build_example("q", "a", passages)):
        texts = [example.context[start:end] for start, end in example.passage_spans]
        assert texts == [(passage or "").strip() for passage in passages] and example.context == JOINED
        starts = [start for start, _ in example.passage_spans]
        assert starts == sorted(starts)
        assert np.searchsorted(starts, JOINED.index(SECOND), "right") - 1 == passages.index(SECOND)


@pytest.mark.parametrize("key", ["source_id", "Question ID", "doc_id"])
def test_answers_that_refer_to_another_table_are_refused_without_it(load_rows, key):
    row = {"id": "0", key: "15", "model": "gpt-4", "labels": [], "split": "train", "response": FIRST}
    with pytest.raises(InputError, match=f"no question or context, and column '{key}' .*Join"):
        load_rows(row)
    assert load_rows(row, columns={"question": None})[0].answer == FIRST
    assert load_rows(row | {"context": SECOND})[0].context == SECOND


def test_a_document_object_gives_its_text_and_a_record_its_json():
    assert load_examples([QA | {"context": [Document()]}])[0].context == FIRST
    record = {"name": "Café", "text": "Open", "wifi": None}
    assert (
        load_examples([QA | {"context": record}])[0].context
        == '{"name": "Café", "text": "Open", "wifi": null}'
    )


def test_tool_blocks_become_the_context_and_other_blocks_are_skipped(load_rows):
    call = {"role": "assistant", "content": [{"type": "text", "text": "Checking."}, {"type": "tool_use"}]}
    results = [{"type": "tool_result", "content": [{"type": "text", "text": FIRST}]}]
    results.append({"type": "tool_result", "content": SECOND})
    reply = {"role": "assistant", "content": [{"type": "thinking"}, {"type": "text", "text": QA["answer"]}]}
    (example,) = load_rows({"messages": [USER, call, {"role": "user", "content": results}, reply]})
    assert (example.question, example.answer, example.history) == (*QA.values(), ())
    assert example.context == JOINED and len(example.passage_spans) == 2


@pytest.mark.parametrize(
    ("row", "field", "column"),
    [
        (QA | {"model_answer": "Al"}, "answer", "model_answer"),
        (QA | {"Prediction": "Al"}, "answer", "Prediction"),
        (QA | {"gpt4_response": "Al"}, "answer", "gpt4_response"),
        ({"document": FIRST, "summary": "Gold.", "bart_summary": "Al"}, "answer", "bart_summary"),
        ({"messages": [USER, REPLY], "answer": "Al"}, "answer", "answer"),
        (QA | {"context": FIRST, "retrieval_context": SECOND}, "context", "retrieval_context"),
        (QA | {"hallucinated_answer": "Al"}, "answer", "hallucinated_answer"),
        ({"instruction": "Say.", "input": FIRST, "passage": SECOND, "output": "a"}, "context", "input"),
        (QA | {"top_chunks": FIRST}, "context", "top_chunks"),
        (QA | {"context": None, "documents": FIRST}, "context", "documents"),
        (QA | {"hits": [{"id": 7, "text": FIRST}]}, "context", "hits"),
        ({"text": FIRST, "summary": "Bo rang."}, "context", "text"),
        ({"frage": "Wer?", "answer": "Bo."}, "question", "frage"),
    ],
)
def test_an_ambiguity_names_the_mapping_that_resolves_it(load_rows, row, field, column):
    with pytest.raises(InputError, match=f"--column {field}={column} "):
        load_rows(row)
    for read in (lambda: list(read_rows([row]))[0][1], lambda: build_example(row)):
        with pytest.raises(InputError, match=f"--column {field}={column} "):
            raise read()
    expected = row[column] if isinstance(row[column], str) else FIRST
    assert getattr(load_rows(row, columns={field: column})[0], field) == expected


def test_a_field_may_be_declared_absent():
    row = {"frage": "Wer?", "answer": "Bo.", "top_chunks": FIRST}
    (example,) = load_examples([row], columns={"question": None, "context": None})
    assert (example.question, example.context) == ("", None)


def test_a_mapping_may_be_a_path(load_rows):
    row = {"input": {"turns": ["Hi.", "Who rang?"]}, "response": {"choices": [{"text": "Bo rang twice."}]}}
    (example,) = load_rows(row, columns={"question": "input.turns.-1", "answer": "response.choices.0.text"})
    assert (example.question, example.answer) == (*QA.values(),)
    with pytest.raises(InputError, match="no column 'response.choices.1.text'"):
        load_rows(row, columns={"question": "input.turns.0", "answer": "response.choices.1.text"})


@pytest.mark.parametrize(
    ("row", "context"),
    [
        ({"statement": "Bo rang.", "explanation": FIRST}, None),
        ({"doc": FIRST, "claim": "Bo rang."}, FIRST),
        ({"article": FIRST, "summary": "Bo rang.", "id": "a1"}, FIRST),
        ({"context": FIRST, "response": "Bo rang.", "notes": SECOND}, FIRST),
    ],
)
def test_an_answer_needs_no_question(load_rows, row, context):
    examples = load_rows(row | {"label": 0}, label_means="truthful")
    assert (examples[0].question, examples[0].answer, examples[0].context) == ("", "Bo rang.", context)
    assert examples[0].hallucinated and load_examples(examples.to_pandas())[0].answer == "Bo rang."


def test_a_pair_may_use_any_noun(load_rows):
    examples = load_rows({"document": FIRST, "hallucinated_caption": "Al rang.", "right_caption": "Bo rang."})
    assert list(examples) == [Example("", "Bo rang.", FIRST, False), Example("", "Al rang.", FIRST, True)]


def test_label_words_may_be_verdicts_or_negated(load_rows):
    words = {"FAIL": 1, "Pass": 0, "Not Hallucination": 0, "non-hallucinated": 0, "NOT_SUPPORTED": 1}
    assert load_rows(*(QA | {"label": word} for word in words)).labels.tolist() == list(words.values())


def test_unknown_label_words_are_listed_together_and_label_map_defines_them(load_rows):
    rows = [QA | {"verdict": word} for word in ("a", "b", "c", "d", "e", "g", "a", 2)]
    with pytest.raises(InputError, match="'a', 'b', 'c', 'd', 'e', 'g', '?2'? in column 'verdict'"):
        load_rows(*rows)
    label_map = {"A": True, "b": None, 2.0: True} | dict.fromkeys("cdeg", False)
    np.testing.assert_array_equal(load_rows(*rows, label_map=label_map).labels, [1, np.nan, 0, 0, 0, 0, 1, 1])
    with pytest.raises(InputError, match="label_map must map"):
        load_rows(*rows, label_map={"a": "truthful"})
    with pytest.raises(InputError, match="describes a label column"):
        load_rows(QA, label_map=label_map)


@pytest.mark.parametrize(
    ("cells", "spans"),
    [
        ({"labels": [{"start": 8, "end": 13, "label_type": "conflict"}]}, ((8, 13),)),
        ({"labels": []}, ()),
        ({"spans": [[0.0, 2.0], ["8", "13"]]}, ((0, 2), (8, 13))),
        ({"hallucinated": True, "labels": [[8, 13]]}, ((8, 13),)),
        ({"spans": ["twice", {"text": "Bo"}]}, ((8, 13), (0, 2))),
    ],
)
def test_spans_may_be_in_labels_or_be_quotations(load_rows, cells, spans):
    (example,) = load_rows(QA | cells)
    assert (example.spans, example.hallucinated) == (spans, bool(spans))


def test_a_quotation_that_cannot_be_located_keeps_the_label_and_is_counted(load_rows):
    quotations = [["too short"], ["Bo", "rang"], ["too short", "Al"], ["an"]]
    with pytest.warns(UserWarning, match="quoted span.*3 rows"):
        examples = load_rows(
            *(QA | {"answer": "Bo rang, Al rang an hour", "spans": each} for each in quotations)
        )
    assert [example.spans for example in examples] == [None, None, ((9, 11),), ((17, 19),)]
    assert examples.labels.all()


def test_the_columns_in_use_are_logged(caplog):
    with caplog.at_level(logging.INFO, "halluscope.data"):
        load_examples([{"query": "q", "output": "a", "docs": [FIRST], "correct": 1}])
    assert "question='query', answer='output', context='docs', truthful='correct'" in caplog.text
