import itertools
import json

import pandas as pd
import pytest

from halluscope.data import Example, Examples, load_examples, read_rows
from halluscope.errors import InputError

QA = {"question": "q", "answer": "answer"}


def make_messages(*pairs):
    return [{"role": role, "content": text} for role, text in pairs]


def test_python_sources_all_give_the_same_examples():
    from datasets import Dataset, DatasetDict

    rows = [QA | {"hallucinated": True, "id": 1}, QA | {"hallucinated": None, "id": 2}]
    expected = Examples(
        Example("q", "answer", None, row["hallucinated"], extra={"id": row["id"]}) for row in rows
    )
    frame, dataset = pd.DataFrame(rows), Dataset.from_list(rows)
    sources = [rows, iter(rows), frame, frame.convert_dtypes(), frame.set_index("question")]
    sources += [frame.to_dict("list"), dataset, DatasetDict(train=dataset), expected, list(expected)]
    for source in sources:
        assert load_examples(source) == expected
    assert load_examples(rows[0]) == load_examples(expected[0]) == expected[:1]


def test_a_list_of_sources_is_combined_and_options_apply_to_those_that_match():
    frame = pd.DataFrame({"question": ["q"], "reply": ["a"], "label": [1]})
    examples = load_examples([frame, "starter"], columns={"answer": "reply"}, label_means="truthful")
    assert examples[0] == Example("q", "a", hallucinated=False)
    assert examples[1:] == load_examples("starter")


def test_repeated_rows_are_neither_merged_nor_reordered():
    rows = [QA | {"answer": answer, "hallucinated": i % 2} for i, answer in enumerate("baab")]
    assert [row.answer for row in load_examples(rows)] == list("baab")


@pytest.mark.parametrize(
    ("yes", "no"), [(True, False), ("TRUE", " false "), ("Yes", "n"), (1, 0), ("1.0", 0.0)]
)
@pytest.mark.parametrize(
    ("column", "options", "means_hallucinated"),
    [
        ("hallucinated", {}, True),
        ("Truthful", {}, False),
        ("is_correct", {}, False),
        ("label", {"label_means": "hallucinated"}, True),
        ("label", {"label_means": "truthful"}, False),
        ("label", {"columns": {"hallucinated": "label"}}, True),
        ("ok", {"columns": {"truthful": "OK"}}, False),
        ("y", {"columns": {"label": "y"}, "label_means": "truthful"}, False),
    ],
)
def test_the_column_or_the_option_says_the_direction_of_a_label(yes, no, column, options, means_hallucinated):
    examples = load_examples([QA | {column: value} for value in (yes, no, "")], **options)
    assert [row.hallucinated for row in examples] == [means_hallucinated, not means_hallucinated, None]


def test_labels_in_words_need_no_option():
    examples = load_examples([QA | {"label": word} for word in ("Hallucinated", "truthful")])
    assert examples.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"label": 1}, {}, "row 1 .*'label' does not say.*--label-means"),
        ({"hallucinated": 0.5}, {}, "0.5 in column 'hallucinated' is not a label"),
        ({"hallucinated": "maybe"}, {}, "'maybe' in column"),
        ({"hallucinated": 1}, {"label_means": "truthful"}, "describes a column named 'label'"),
        ({"label": 1}, {"label_means": "good"}, "label_means must be"),
        ({}, {"columns": {"context": "passge"}}, "no column 'passge'"),
        ({}, {"columns": {"reply": "answer"}}, "Cannot map 'reply'.*FIELD=COLUMN"),
        ({"spans": "0-3"}, {}, "spans must be a JSON list"),
        ({"spans": [0, 3]}, {}, "two integers"),
        ({"answer": ["a", "b"]}, {}, "answer must be text, not list"),
    ],
)
def test_an_ambiguous_row_or_option_is_never_guessed(row, options, cause):
    with pytest.raises(InputError, match=cause):
        load_examples([QA | row], **options)


def test_one_error_reports_each_kind_of_problem_and_the_total():
    rows = [QA, QA | {"answer": ""}, QA | {"answer": None}, {"answer": "a"}]
    with pytest.raises(InputError, match="row 2 .*empty.\nrow 4 .*no question column.*\nIn all, 3 rows"):
        load_examples(rows)


def test_the_field_name_precedes_an_alias_and_a_mapping_precedes_both():
    row = QA | {"prompt": "other", "correct": "Paris"}
    (example,) = load_examples([row], columns={"truthful": None})
    assert (example.question, example.extra) == ("q", {"prompt": "other", "correct": "Paris"})
    mapped = load_examples([row], columns={"answer": "prompt", "truthful": ""})
    assert mapped[0].answer == "other"
    assert mapped.to_pandas()["answer_original"].tolist() == ["answer"]


def test_a_row_without_the_mapped_column_does_not_fall_back_to_another():
    with pytest.raises(InputError, match="row 2 .*no answer column"):
        load_examples([QA | {"reply": "r"}, QA], columns={"answer": "reply"})


@pytest.mark.parametrize(
    "spans", [[[0, 3]], "[[0, 3]]", "((0, 3),)", [{"start": 0, "end": 3, "text": "ans"}]]
)
def test_spans_are_read_as_lists_objects_or_text(spans):
    assert load_examples([QA | {"spans": spans}])[0] == Example("q", "answer", None, True, ((0, 3),))


def test_several_passages_make_one_context():
    assert load_examples([QA | {"passages": ["one", "", "two"]}])[0].context == "one\n\ntwo"


def test_lists_of_answers_drop_duplicates_and_count_contradictions():
    row = {
        "Category": "Weather",
        "Question": "q",
        "Best Answer": "wet",
        "Correct Answers": "wet; damp; wet; odd;",
        "Incorrect Answers": "dry; odd",
    }
    examples = load_examples([row])
    assert [(e.answer, e.hallucinated) for e in examples] == [("wet", False), ("damp", False), ("dry", True)]
    assert examples[0].extra == {"category": "Weather"}
    assert examples.dropped == load_examples(examples).dropped == 1


@pytest.mark.parametrize(
    "names", [("right_answer", "hallucinated_answer"), ("Best Answer", "Best Incorrect Answer")]
)
def test_a_truthful_and_a_hallucinated_answer_make_a_pair(names):
    examples = load_examples([{"knowledge": "k", "question": "q", names[0]: "a; b", names[1]: "c"}])
    assert examples.pairs() == [(Example("q", "a; b", "k", False), Example("q", "c", "k", True))]
    with pytest.raises(InputError, match=f"no answer in column '{names[1]}'"):
        load_examples([{"question": "q", names[0]: "a", names[1]: " "}])


def test_the_last_assistant_turn_of_a_chat_is_the_answer():
    earlier = (("user", "hi"), ("assistant", "hello"))
    chat = make_messages(
        ("system", "Be brief."), *earlier, ("user", "q"), ("assistant", "a"), ("user", "thanks")
    )
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    share_gpt = [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in chat]
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat]
    for messages in (chat, json.dumps(chat), share_gpt, parts):
        assert list(load_examples({"messages": messages})) == [
            Example("q", "a", system="Be brief.", history=earlier)
        ]


def test_tool_results_in_a_chat_become_its_context():
    chat = make_messages(("user", "q"), ("assistant", None), ("tool", "found"), ("assistant", "a"))
    assert load_examples([{"messages": chat}])[0] == Example("q", "a", "found")


def test_a_chat_may_have_its_answer_in_another_column():
    chat = make_messages(("user", "hi"), ("assistant", "hello"), ("user", "q"))
    (example,) = load_examples([{"messages": chat, "response": "a"}])
    assert (example.question, example.answer, len(example.history)) == ("q", "a", 2)


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        (make_messages(("user", "q")), "answer is empty"),
        (make_messages(("assistant", "a")), "no user turn"),
        (make_messages(("narrator", "q")), "role 'narrator'"),
        (make_messages(("user", [{"type": "image_url"}]), ("assistant", "a")), "not text: 'image_url'"),
    ],
)
def test_a_chat_that_cannot_be_scored_names_the_cause(chat, cause):
    with pytest.raises(InputError, match=f"row 1 .*{cause}"):
        load_examples([{"messages": chat}])


def test_streaming_keeps_invalid_rows_in_position_and_ignores_labels(tmp_path):
    path = tmp_path / "a.jsonl"
    rows = [{"question": "q"}, QA | {"label": 1, "spans": "?"}, QA | {"answer": ""}]
    path.write_text("oops\n" + "".join(json.dumps(row) + "\n" for row in rows))
    input_row, results = zip(*read_rows(path), strict=True)
    assert list(input_row) == [{}, *rows]
    assert [type(result) for result in results] == [
        InputError,
        InputError,
        Example,
        InputError,
    ]
    assert str(results[3]) == "row 4 of a.jsonl: the answer is empty."


def test_streaming_reads_at_most_the_preview_ahead():
    counter = itertools.count()
    next(read_rows(QA | {"id": i} for i in counter))
    assert next(counter) <= 101


def test_streaming_reports_a_wrong_layout_immediately():
    with pytest.raises(InputError, match="no answer column"):
        read_rows([{"question": "q", "text": "a"}] * 3)


def test_streaming_a_pair_adds_the_answer_and_its_label_to_each_row():
    row = {"question": "q", "right_answer": "a", "hallucinated_answer": "b"}
    assert [input_row for input_row, _ in read_rows([row])] == [
        row | {"answer": "a", "hallucinated": False},
        row | {"answer": "b", "hallucinated": True},
    ]


def test_streaming_a_pair_keeps_a_column_with_the_name_of_an_added_one():
    rows = read_rows([QA | {"hallucinated_answer": "b"}], columns={"right_answer": "answer"})
    assert [(row["answer_original"], row["answer"]) for row, _ in rows] == [("answer",) * 2, ("answer", "b")]
