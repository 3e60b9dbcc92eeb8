"""Conversions from logged conversations to the fields of an example."""

import re
import reprlib
from typing import Any

from halluscope.data.io.cells import is_blank, parse_literal, to_json, to_list, to_passages, to_text
from halluscope.errors import InputError

type Turns = tuple[tuple[str, str], ...]

_ROLES = dict.fromkeys(["system", "developer"], "system") | dict.fromkeys(["user", "human"], "user")
_ROLES |= dict.fromkeys(["assistant", "gpt", "ai", "model"], "assistant")
_ROLES |= dict.fromkeys(["tool", "function", "ipython", "observation"], "tool")
# The key that names a message's role -> the keys that may hold its content.
_CONTENT_KEYS = {
    "role": ("content", "parts", "refusal", "tool_calls"),
    "from": ("value",),
    "type": ("content",),
}
# The keys under which API requests, API responses and agent states nest their messages.
_WRAPPER_KEYS = ("messages", "message", "contents", "content", "output", "input", "body")
_ALTERNATIVES_KEYS = ("choices", "candidates", "generations")
_SYSTEM_KEYS = ("system", "instructions")
_TOOL_BLOCK = re.compile(r"\w*(call(_output|_response)?|tool_use)|(mcp_)?tool_result")  # Matches a `type`.
_REASONING_BLOCKS = ("thinking", "redacted_thinking", "reasoning")
_TOOL_RESULT_KEYS = ("response", "result", "results", "output", "content")


def find_messages(value: Any) -> list[Any]:
    """Return the messages in a message, a list of them or an API request or response, and otherwise []."""
    value = parse_literal(value, "[{")
    if isinstance(value, list):
        if any(map(_is_message, value)):
            return value
        return find_messages(value[0]) if len(value) == 1 and isinstance(value[0], list) else []  # A batch.
    if not isinstance(value, dict):
        return []
    if _is_message(value):
        return [value]
    if value.get("object") == "text_completion" and isinstance(choices := value.get("choices"), list):
        value = {"choices": [{"role": "assistant", "content": [choice]} for choice in choices]}
    elif "model" in value and isinstance(value.get("input"), str):  # A Responses API request.
        value = value | {"input": {"role": "user", "content": value["input"]}}
    for key in _WRAPPER_KEYS:
        if isinstance(value.get(key), dict | list) and (messages := find_messages(value[key])):
            # A response repeats its request's `instructions`.
            prompts = [value[name] for name in _SYSTEM_KEYS if value.get(name) and key != "output"]
            return [{"role": "system", "content": prompt} for prompt in prompts] + messages
    is_response = value.get("object") in ("response", "chat.completion")  # It may contain only tool calls.
    return _find_only_alternative(value) or ([{"role": "assistant", "content": ""}] if is_response else [])


def find_reply(value: Any, turns: Turns) -> Turns:
    """Return the turns in an answer's cell if it is a logged reply to `turns`, and () for any other value."""
    reply = to_turns(messages, "answer") if (messages := find_messages(value)) else ()
    questions = [text.strip() for role, text in reply if role == "user"]
    # Text that contains a conversation about another question is an answer that happens to be JSON.
    is_unrelated = questions and not any(text.strip() in ("", questions[-1]) for _, text in turns)
    is_text = isinstance(value, str) and (is_unrelated or "assistant" not in dict(reply))
    return () if is_text else reply


def append_reply(turns: Turns, reply: Turns) -> Turns:
    """Return the whole chat. A reply with a user turn, such as an agent's final state, repeats `turns`."""
    if "user" in dict(reply):
        turns = tuple(turn for turn in turns if turn[0] in ("system", "tool") and turn not in reply)
    return turns + reply


def to_turns(value: Any, name: str) -> Turns:
    """Return `(role, text)` turns from the forms that `find_messages` accepts, or from a list of pairs."""
    messages = [] if is_blank(value) else find_messages(value) or to_list(value, name)
    return tuple([*_parse_message(message) for message in messages])


def split_chat(turns: Turns) -> tuple[dict[str, Any], list[str]]:
    """Return the example fields in a chat, and its tool results, which are the answer's passages.

    The last assistant turn answers the user turn before it. Without an assistant turn, the answer is empty.
    """
    roles = [role for role, _ in turns]
    answer_index = max((i for i, role in enumerate(roles) if role == "assistant"), default=len(turns))
    question_index = max((i for i, role in enumerate(roles[:answer_index]) if role == "user"), default=None)
    if question_index is None:
        raise InputError("the messages have no user turn before the answer.")
    earlier = [(role, text) for role, text in turns[:answer_index] if text.strip()]
    history = [turn for turn in turns[:question_index] if turn[0] in ("user", "assistant") and turn[1]]
    fields = {
        "question": turns[question_index][1],
        "answer": turns[answer_index][1] if answer_index < len(turns) else "",
        "system": "\n\n".join(text for role, text in earlier if role == "system"),
        "history": tuple(history),
    }
    return fields, [text for role, text in earlier if role == "tool"]


def _find_only_alternative(response: dict[str, Any]) -> list[Any]:
    for key in _ALTERNATIVES_KEYS:
        items = response[key] if isinstance(response.get(key), list) else []
        items = [*(item if isinstance(item, list) else [item]) for item in items]  # LangChain nests them.
        chats = [find_messages(item) for item in items if isinstance(item, dict)]
        if any(chats) and len(chats) > 1:
            option = f"--column answer=COLUMN.{key}.0"
            raise InputError(f"the response has {len(chats)} {key}. Select one with {option}.")
        if any(chats):
            return chats[0]
    return []


def _normalize_message(message: dict[str, Any]) -> dict[str, Any]:
    """Unwrap LangChain's serialized forms, and drop the null keys that a table adds to every message."""
    values = {key.casefold(): value for key, value in message.items() if value is not None}
    if "lc" in values and isinstance(values.get("kwargs"), dict) and isinstance(values.get("id"), list):
        class_name = "".join(map(str, values["id"][-1:]))  # Such as "AIMessageChunk".
        return _normalize_message(values["kwargs"]) | {"type": class_name.partition("Message")[0]}
    if values.keys() == {"type", "data"} and isinstance(values["data"], dict):
        return _normalize_message(values["data"]) | {"type": values["type"]}
    return values


def _is_message(value: Any) -> bool:
    values = _normalize_message(value) if isinstance(value, dict) else {}
    return any(
        str(values.get(role_key)).strip().casefold() in _ROLES and not values.keys().isdisjoint(content_keys)
        for role_key, content_keys in _CONTENT_KEYS.items()
    )


def _parse_message(message: Any) -> list[tuple[str, str]]:
    if isinstance(message, list) and len(message) == 2:
        message = {"role": message[0], "content": message[1]}
    if not isinstance(message, dict):
        raise InputError(f"a message must have a role and content, not {reprlib.repr(message)}.")
    values = _normalize_message(message)
    role_name = str(values.get("role") or values.get("from") or values.get("type")).strip().casefold()
    if _TOOL_BLOCK.fullmatch(role_name) or role_name in _REASONING_BLOCKS:  # As in the Responses API.
        return _parse_block(values | {"type": role_name}, "assistant")
    if (role := _ROLES.get(role_name)) is None:
        raise InputError(f"a message has the role {role_name[:40]!r}. Use system, user, assistant or tool.")
    content = next((values[key] for key in ("content", "value", "parts", "refusal") if key in values), None)
    turns = [*_parse_block(block, role) for block in (content if isinstance(content, list) else [content])]
    tool_results = [turn for turn in turns if turn[0] == "tool"]
    texts = [text for block_role, text in turns if block_role != "tool"]
    return tool_results if tool_results and not texts else [*tool_results, (role, "\n".join(texts))]


def _parse_block(block: Any, role: str) -> list[tuple[str, str]]:
    if not isinstance(block, dict):
        return [(role, to_text(block, "content of a message"))]
    values = {key: value for key, value in block.items() if value is not None}
    kind = str(values.get("type"))
    if kind in _REASONING_BLOCKS or values.get("thought") is True:
        return []
    if _TOOL_BLOCK.fullmatch(kind):
        result = next((values[key] for key in _TOOL_RESULT_KEYS if key in values), None)
        return [("tool", text) for text in to_passages(result)]
    text = values.get("text", values.get("refusal"))
    if text is None and kind == "text":  # OpenTelemetry's text parts.
        text = values.get("content")
    if text is not None:
        return [(role, to_text(text, "content of a message"))]
    if role == "tool":
        return [(role, to_json(block))]
    raise InputError(f"a message has a part that is not text: {reprlib.repr(block.get('type'))}.")
