"""Renders an example's prompt as text, with the role of each part."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import takewhile
from string import Formatter
from typing import Any

from jinja2 import TemplateError

from halluscope.errors import InputError
from halluscope.model.tokens import CONTEXT, CUE, UNGROUNDED

THINK_START, THINK_END = "<think>", "</think>"
PLAIN_TEMPLATE = "Q: {question}\nA: {answer}"
_PLACEHOLDER = "\ufdd0{}\ufdd0"
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_THINK_BLOCK = re.compile(rf"(?<={THINK_START}).*(?={THINK_END})", re.DOTALL)

Turn = tuple[str, str]  # a role, and its text
Part = tuple[str, int]  # a part of the prompt, and the role of its tokens


@dataclass(frozen=True)
class Prompt:
    """`parts` ends with the cue. `separator` is what the template puts between it and the answer."""

    parts: list[Part]
    separator: str = ""

    def insert_thoughts(self, thoughts: str) -> Prompt:
        """Put `thoughts` in the cue's think block, which is added if the template has left it out."""
        *context, (cue, _) = self.parts
        if not _THINK_BLOCK.search(cue):
            cue += f"{self.separator}{THINK_START}{THINK_END}\n\n"
        before, after = _THINK_BLOCK.split(cue, maxsplit=1)
        return Prompt([*context, (before, CUE), (f"\n{thoughts}\n", UNGROUNDED), (after, CUE)])


class ChatTemplate:
    """The tokenizer's chat template, up to where it puts the text of the assistant's answer.

    Args:
        version: 3 is the generation prompt with thinking disabled, plus any header that a finished answer
            has after it. 2 is the text before a finished answer, and 1 the default generation prompt.
    """

    def __init__(self, tokenizer: Any, version: int) -> None:
        if not tokenizer.chat_template:
            raise InputError('This tokenizer has no chat template. Use template="plain".')
        self._tokenizer, self._version = tokenizer, version
        # A score must not depend on the day.
        self._source = _DATE_CALL.sub(
            lambda call: repr(date(2025, 1, 1).strftime(call[2])), tokenizer.get_chat_template()
        )
        self._problems: dict[tuple[str, ...], str | None] = {}
        self._answer_header = self.turn_end = ""
        with suppress(TemplateError):  # `render` reports it, with the roles that are refused
            question, answer = _PLACEHOLDER.format("question"), _PLACEHOLDER.format("answer")
            finished = self._apply([("user", question), ("assistant", answer)]).rpartition(question)[2]
            header, is_rendered, self.turn_end = finished.partition(answer)
            cue = self._apply([("user", question)], add_generation_prompt=True).rpartition(question)[2]
            if cue.rfind(THINK_START) > cue.rfind(THINK_END):  # thinking cannot be disabled, as in R1
                self._version = min(version, 2)
            elif version >= 3 and is_rendered and header.startswith(cue):
                rest = header.removeprefix(cue)  # a space, or gpt-oss's final channel
                self._answer_header = "" if THINK_END in rest else rest

    def render(self, question: str, context: str, system: str, history: Sequence[Turn]) -> Prompt:
        turns = [*history, ("user", "\n\n".join(filter(None, [context, question])))]
        if system and self._find_problem([("system", ""), *turns]):  # it has no system role
            turns[0] = (turns[0][0], f"{system}\n\n{turns[0][1]}")
        elif system:
            turns.insert(0, ("system", system))
        if problem := self._find_problem(turns):
            raise InputError(problem)
        try:
            text = self._render_to_answer(turns)
            prompt = text if self._version == 1 else text.rstrip(" ")
            cue_start = self._find_cue(turns, prompt, text)
        except TemplateError as error:
            raise InputError(f"The chat template refuses this conversation: {error}") from None
        parts = [*_mark_assistant_turns(prompt[:cue_start], turns), (prompt[cue_start:], CUE)]
        return Prompt(parts, text[len(prompt) :])

    def _apply(self, turns: Sequence[Turn], add_generation_prompt: bool = False) -> str:
        messages = [{"role": role, "content": text} for role, text in turns]
        options = {"add_generation_prompt": add_generation_prompt, "chat_template": self._source}
        options |= {"enable_thinking": False} if self._version >= 3 else {}
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def _render_to_answer(self, turns: Sequence[Turn]) -> str:
        if self._version == 2:
            answer = _PLACEHOLDER.format("answer")
            text, is_rendered, _ = self._apply([*turns, ("assistant", answer)]).rpartition(answer)
            if is_rendered:
                return text
        return self._apply(turns, add_generation_prompt=True) + self._answer_header

    def _find_cue(self, turns: Sequence[Turn], prompt: str, text: str) -> int:
        """The cue is the assistant's header or, where there is none, whatever follows the question."""
        closed = self._apply(turns)
        if prompt != closed and prompt.startswith(closed):
            return len(closed)
        question = _PLACEHOLDER.format("question")
        suffix = self._render_to_answer([*turns[:-1], ("user", question)]).rpartition(question)[2]
        common_count = sum(takewhile(bool, map(str.__eq__, reversed(text), reversed(suffix), strict=False)))
        return min(len(text) - common_count, len(prompt) - 1)

    def _find_problem(self, turns: Sequence[Turn]) -> str | None:
        """Return why the template cannot hold turns of these roles, if it cannot."""
        roles = tuple(role for role, _ in turns)
        if roles not in self._problems:
            placeholders = [(role, _PLACEHOLDER.format(index)) for index, role in enumerate(roles)]
            try:
                text = self._render_to_answer(placeholders)
                is_complete = all(placeholder in text for _, placeholder in placeholders)
                problem = None if is_complete else f"The chat template leaves out some of the turns {roles}."
            except TemplateError as error:
                problem = f"The chat template refuses the turns {roles}: {error}"
            self._problems[roles] = problem
        return self._problems[roles]


def _mark_assistant_turns(text: str, turns: Sequence[Turn]) -> list[Part]:
    """Split rendered turns, so that the assistant's own words do not count as context."""
    parts, end, cursor = [], len(text), len(text)
    for role, content in reversed(turns):
        # A template may drop the thoughts of an earlier turn.
        found = content if content in text[:cursor] else content.rpartition(THINK_END)[2].strip()
        if not found or found not in text[:cursor]:
            continue
        cursor = text.rindex(found, 0, cursor)
        if role == "assistant":
            parts += [(text[cursor + len(found) : end], CONTEXT), (found, UNGROUNDED)]
            end = cursor
    return [(text[:end], CONTEXT), *reversed(parts)]


class FormatTemplate:
    """A format string with `{question}`, optionally `{context}`, a cue, and `{answer}` last."""

    def __init__(self, template: str, bos_token: str) -> None:
        self._turn, self._cue, self._separator = _parse_format_string(template)
        self._has_context_field = any(field == "context" for _, field in self._turn)
        self.starts_with_bos = bool(bos_token) and self._turn[0][0].startswith(bos_token)

    def render(self, question: str, context: str, system: str, history: Sequence[Turn]) -> Prompt:
        opening = f"{system}\n\n" if system else ""
        if self.starts_with_bos:  # nothing may come before the template's own BOS
            if context and not self._has_context_field:
                question, context = f"{context}\n\n{question}", ""
            question, opening = opening + question, ""
        parts = [(opening, CONTEXT)]
        for role, text in history:
            if role == "assistant":
                parts += [(self._cue, CONTEXT), (self._separator + text, UNGROUNDED), ("\n", CONTEXT)]
            else:
                parts.append((self._render_question(text, ""), CONTEXT))
        parts += [(self._render_question(question, context), CONTEXT), (self._cue, CUE)]
        return Prompt(parts, self._separator)

    def _render_question(self, question: str, context: str) -> str:
        fields = {"question": question, "context": context, None: ""}
        text = "".join(literal + fields[field] for literal, field in self._turn)
        return f"{context}\n\n{text}" if context and not self._has_context_field else text


def _parse_format_string(template: str) -> tuple[list[tuple[str, str | None]], str, str]:
    """Return the (literal, field) pairs, the cue that follows them, and the separator before the answer."""
    advice = (
        f'The template {template!r} is not usable. Give "chat", "plain", or a format string with '
        f"{{question}}, optionally {{context}}, then a cue and {{answer}} last, such as {PLAIN_TEMPLATE!r}."
    )
    if "{answer}" not in template:
        template += "{answer}" if template[-1].isspace() else " {answer}"
    try:
        parsed = [(literal, field) for literal, field, _, _ in Formatter().parse(template)]
    except ValueError:
        raise InputError(advice) from None
    tail, last_field = parsed.pop()
    while parsed and parsed[-1][1] is None:  # an escaped brace splits a literal
        tail = parsed.pop()[0] + tail
    has_valid_fields = {"question"} <= {field for _, field in parsed} <= {"question", "context", None}
    if last_field != "answer" or not has_valid_fields or not tail.strip():
        raise InputError(advice)
    cue = tail.lstrip().rstrip(" ")
    gap, _, separator = tail.partition(cue)
    return [*parsed, (gap, None)], cue, separator
