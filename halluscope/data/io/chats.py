"""Conversions from logged conversations to the fields of an example."""

import reprlib
from typing import Any

from halluscope.data.io.cells import RowError, is_blank, parse_literal, to_json, to_list, to_passages, to_text

type Turns = tuple[tuple[str, str], ...]

_ROLE_ALIASES = {
    "system": "developer",
    "user": "human",
    "assistant": "gpt ai model",
    "tool": "function ipython observation",
}
_ROLES = {name: role for role, aliases in _ROLE_ALIASES.items() for name in [role, *aliases.split()]}
_SKIPPED_BLOCKS = ("tool_use", "tool_call", "function_call", "thinking", "redacted_thinking", "reasoning")
_TOOL_RESULT_KEYS = {"tool_result": "content", "function_call_output": "output"}


def is_chat(value: Any) -> bool:
    """Return whether a cell holds a list of message objects."""
    parsed = parse_literal(value, "[")
    first = parsed[0] if isinstance(parsed, list) and parsed else None
    return isinstance(first, dict) and _get_role(first) in _ROLES


def to_turns(value: Any, name: str) -> Turns:
    """Return `(role, text)` turns from OpenAI, Anthropic, LangChain or ShareGPT messages, or from pairs."""
    return () if is_blank(value) else tuple([*_parse_message(message) for message in to_list(value, name)])


def split_chat(turns: Turns) -> tuple[dict[str, Any], list[str]]:
    """Return the example fields in a chat, and its tool results, which are the answer's passages.

    The last assistant turn answers the user turn before it. Without an assistant turn, the answer is empty.
    """
    roles = [role for role, _ in turns]
    answer_index = max((i for i, role in enumerate(roles) if role == "assistant"), default=len(turns))
    question_index = max((i for i, role in enumerate(roles[:answer_index]) if role == "user"), default=None)
    if question_index is None:
        raise RowError("the messages have no user turn before the answer.")

    def get_texts(speaker: str) -> list[str]:
        return [text for role, text in turns[:answer_index] if role == speaker and text.strip()]

    fields = {
        "question": turns[question_index][1],
        "answer": turns[answer_index][1] if answer_index < len(turns) else "",
        "system": "\n\n".join(get_texts("system")),
        "history": tuple(
            turn for turn in turns[:question_index] if turn[0] in ("user", "assistant") and turn[1]
        ),
    }
    return fields, get_texts("tool")


def _get_role(message: dict[str, Any]) -> str:
    # A table gives every message every key, with None for those that it lacked.
    values = {key.casefold(): value for key, value in message.items()}
    return str(values.get("role") or values.get("from") or values.get("type")).strip().casefold()


def _parse_message(message: Any) -> list[tuple[str, str]]:
    if isinstance(message, list) and len(message) == 2:
        message = {"role": message[0], "content": message[1]}
    if not isinstance(message, dict):
        raise RowError(f"a message must have a role and content, not {reprlib.repr(message)}.")
    role_name = _get_role(message)
    if role_name in (*_SKIPPED_BLOCKS, *_TOOL_RESULT_KEYS):  # The Responses API lists blocks as messages.
        return _parse_block(message | {"type": role_name}, "assistant")
    if role_name not in _ROLES:
        raise RowError(
            f"a message has the role {reprlib.repr(role_name)}. Use system, user, assistant or tool."
        )
    values = {key.casefold(): value for key, value in message.items() if value is not None}
    content = values.get("content", values.get("value", values.get("parts")))
    role = _ROLES[role_name]
    turns = [*_parse_block(block, role) for block in (content if isinstance(content, list) else [content])]
    tool_results = [turn for turn in turns if turn[0] == "tool"]
    texts = [text for speaker, text in turns if speaker != "tool"]
    return tool_results if tool_results and not texts else [*tool_results, (role, "\n".join(texts))]


def _parse_block(block: Any, role: str) -> list[tuple[str, str]]:
    if not isinstance(block, dict):
        return [(role, to_text(block, "content of a message"))]
    kind = str(block.get("type"))
    if kind in _SKIPPED_BLOCKS:
        return []
    if kind in _TOOL_RESULT_KEYS:
        return [("tool", text) for text in to_passages(block.get(_TOOL_RESULT_KEYS[kind]))]
    if block.get("text") is not None:
        return [(role, to_text(block["text"], "content of a message"))]
    if role == "tool":
        return [(role, to_json(block))]
    raise RowError(f"a message has a part that is not text: {reprlib.repr(block.get('type'))}.")
