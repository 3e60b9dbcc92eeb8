"""Messages, API requests and API responses in cells, as tracing tools export them."""

import io
import json

import pandas as pd
import pytest

from halluscope.data import Example, load_examples
from halluscope.errors import InputError

QUESTION, ANSWER, PASSAGE = "When does it open?", "It opens at nine.", "Hours: 9 to 5."
USER, REPLY = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
OUTPUT_MESSAGE = REPLY | {"type": "message", "content": [{"type": "output_text", "text": ANSWER}]}
SERIALIZED = {"lc": 1, "type": "constructor", "id": ["messages", "AIMessage"], "kwargs": {"content": ANSWER}}


def create_parts_message(role, **part):
    return {"role": role, "parts": [part]}


@pytest.fixture(params=["dicts", "json", "csv", "pandas_csv"])
def load_row(request, tmp_path):
    def load(row, **options):
        if request.param == "dicts":
            return load_examples([row], **options)[0]
        path = tmp_path / f"trace.{request.param.removeprefix('pandas_')}"
        if request.param == "json":
            path.write_text(json.dumps(row))
        else:
            if request.param == "csv":
                row = {name: v if isinstance(v, str) else json.dumps(v) for name, v in row.items()}
            pd.DataFrame([row]).to_csv(path, index=False)
        (example,) = load_examples(path, **options)
        return example

    return load


@pytest.mark.parametrize(
    "output",
    [
        REPLY | {"additional_kwargs": {"refusal": None}},
        REPLY | {"content": None, "refusal": ANSWER},
        [REPLY],
        {"object": "chat.completion", "choices": [{"index": 0, "message": REPLY, "finish_reason": "stop"}]},
        {"object": "text_completion", "choices": [{"index": 0, "text": ANSWER}]},
        {"status_code": 200, "body": {"choices": [{"message": REPLY}]}},
        {
            "object": "response",
            "instructions": "Be brief.",
            "output": [{"type": "reasoning"}, OUTPUT_MESSAGE],
        },
        [{"type": "web_search_call", "status": "completed"}, OUTPUT_MESSAGE],
        REPLY | {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": ANSWER}]},
        {"candidates": [{"content": create_parts_message("model", text=ANSWER)}]},
        [create_parts_message("assistant", type="text", content=ANSWER)],
        {"type": "ai", "content": ANSWER},
        {"type": "ai", "data": {"content": ANSWER}},
        {"generations": [[{"text": ANSWER, "message": SERIALIZED}]]},
        {"messages": [USER, REPLY]},
    ],
)
def test_a_logged_reply_gives_its_text(load_row, output):
    for logged_input in (QUESTION, USER, [USER], {"messages": [[USER]]}, {"model": "m", "input": QUESTION}):
        assert load_row({"input": logged_input, "output": output}) == Example(QUESTION, ANSWER)


@pytest.mark.parametrize(
    "value",
    [
        {"content": "A title", "status": "ok"},
        {"role": "admin", "content": "All rights"},
        {"role": "assistant", "name": "Ida"},
        {"type": "model", "value": "T-800"},
        {"choices": [{"text": "A"}, {"text": "B"}]},
        {"output": [1, 2], "message": "done"},
        [{"type": "function", "name": "add"}],
        USER,
        [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}],
    ],
)
def test_an_answer_that_is_other_json_stays_text(value):
    for question in (QUESTION, [USER]):
        assert load_examples([{"input": question, "output": json.dumps(value)}])[0].answer == json.dumps(
            value
        )


@pytest.mark.parametrize(
    ("result", "context"),
    [({"response": PASSAGE}, PASSAGE), ({"result": PASSAGE}, PASSAGE), ({"response": {"a": 9}}, '{"a": 9}')],
)
def test_opentelemetry_parts_give_the_question_the_tool_result_and_the_answer(load_row, result, context):
    row = {
        "gen_ai.system_instructions": [{"type": "text", "content": "Be brief."}],
        "gen_ai.input.messages": [
            create_parts_message("user", type="text", content=QUESTION),
            create_parts_message("assistant", type="reasoning", content="Look it up."),
            create_parts_message("assistant", type="tool_call", id="1", name="get_hours", arguments={}),
            create_parts_message("tool", type="tool_call_response", id="1", **result),
        ],
        "gen_ai.output.messages": [create_parts_message("assistant", type="text", content=ANSWER)],
    }
    assert load_row(row) == Example(QUESTION, ANSWER, context, system="Be brief.")


def test_a_request_keeps_its_system_prompt_and_a_response_its_search_results(load_row):
    search = {"type": "file_search_call", "results": [{"file_id": "f", "text": PASSAGE}]}
    row = {
        "input": {"system": "Be brief.", "messages": [USER]},
        "output": {"output": [search, OUTPUT_MESSAGE]},
    }
    assert load_row(row) == Example(QUESTION, ANSWER, PASSAGE, system="Be brief.")


def test_a_response_without_exactly_one_answer_is_refused(load_row):
    row = {"input": QUESTION, "output": {"choices": [{"message": REPLY}, {"message": REPLY}]}}
    with pytest.raises(InputError, match="2 choices.*choices.0"):
        load_row(row)
    assert load_row(row, columns={"answer": "output.choices.1"}).answer == ANSWER
    for output in (
        {"object": "response", "output": [{"type": "function_call", "name": "get_hours"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
    ):
        with pytest.raises(InputError, match="answer is empty"):
            load_row({"input": QUESTION, "output": output})


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"question": "Où?", "answer": "Ici."}\r\n',
        '[{"question": "Où?", "answer": "Ici."}]',
        '{\n  "question": "Où?",\n  "answer": "Ici."\n}\n',
        "question;answer\nOù?;Ici.\n",
    ],
)
def test_standard_input_is_json_or_csv(monkeypatch, text):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode()), "ascii"))
    assert list(load_examples("-")) == [Example("Où?", "Ici.")]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode("utf-16"))))
    with pytest.raises(InputError, match="standard input is not UTF-8"):
        load_examples("-")
