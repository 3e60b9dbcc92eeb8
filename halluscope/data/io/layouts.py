"""Conversion of a row to its examples: one answer, a chat, or truthful and hallucinated answers."""

from copy import replace
from typing import Any

from halluscope.data.example import Example
from halluscope.data.io.cells import format_names, is_blank, join_passages, to_answers, to_passages, to_text
from halluscope.data.io.chats import Turns, append_reply, find_messages, find_reply, split_chat, to_turns
from halluscope.data.io.labels import LabelParser, is_span_list, to_spans
from halluscope.data.io.records import Record
from halluscope.data.io.schema import LABEL_FIELDS, PAIR_FIELDS, Columns, format_mapping, normalize_name
from halluscope.errors import InputError

_CONTRAST_FIELDS = (("correct_answers", "incorrect_answers"), PAIR_FIELDS)  # In order of precedence.
_STATEMENT_NAMES = ("statement", "claim", "summary")  # An answer with such a name needs no question.


class Row:
    """A record whose columns are resolved to fields. Unread columns go to `Example.extra`.

    Attributes:
        candidates: Each field's candidate columns.
        contrast: The fields of the truthful and the hallucinated answers, if the row holds both.
        label_field: The field that holds the label, if any.
        notices: Conditions that are not errors, which the loader counts and reports.
    """

    def __init__(self, record: Record, columns: Columns) -> None:
        self.record, self.columns = record, columns
        self.cells = record.cells | columns.read_paths(record.cells)
        self.candidates = columns.resolve(tuple(self.cells))
        has_answer = self.has_field("answer") or self.has_field("messages")
        contrasts = (pair for pair in _CONTRAST_FIELDS if all(map(self.has_field, pair)))
        self.contrast = None if has_answer else next(contrasts, None)
        self.label_field = next(filter(self.has_field, LABEL_FIELDS), None)
        self.notices: list[str] = []
        self._read_columns: set[str] = set()

    def has_field(self, field: str) -> bool:
        return field in self.candidates

    @property
    def is_statement(self) -> bool:
        """Whether the name of the answer's column implies that there is no question."""
        names = self.candidates.get("answer", ())
        return any(normalize_name(name).endswith(_STATEMENT_NAMES) for name in names)

    @property
    def requires_question(self) -> bool:
        return self.columns.requires_question and not self.is_statement

    def get_column(self, field: str) -> str:
        """Return the column of a field that the row has, or raise if it is ambiguous."""
        names = self.candidates[field]
        if field == "context" and len(names) > 1:  # Evaluation tools write their unused fields as null.
            names = [name for name in names if to_passages(self.cells[name])] or names[:1]
        if len(names) > 1:
            raise create_ambiguity_error(field, names)
        return names[0]

    def read_value(self, field: str) -> Any:
        """Return a field's value, or None if the row has no such column."""
        if field not in self.candidates:
            return None
        self._read_columns.update(self.candidates[field])
        return self.cells[self.get_column(field)]

    def read_answers(self, field: str, *, is_plural: bool = False) -> list[str]:
        """Return the answers in a field. It holds several if `is_plural`, or if its name is plural."""
        is_plural |= self.get_column(field).casefold().endswith("s") or field.endswith("_answers")
        return to_answers(self.read_value(field), field, is_plural=is_plural)

    def check_columns(self, *, answered: bool = True) -> None:
        """Raise unless the row was readable and has the columns that an example needs."""
        if self.record.error:
            raise InputError(self.record.error)
        if self.record.example or self.has_field("messages"):
            return
        has_answer = self.has_field("answer") or self.contrast or find_messages(self.read_value("question"))
        has_text = (answered and has_answer) or self.has_field("context")
        required = {"question": self.requires_question or not has_text, "answer": answered and not has_answer}
        for field, is_required in required.items():
            if is_required and not self.has_field(field):
                names, option = format_names(self.record.cells), format_mapping(field)
                raise InputError(f"there is no {field} column among {names}. Name it with {option}.")
            if self.has_field(field) and (answered or field == "question"):
                self.get_column(field)

    def build_example(self, labels: LabelParser | None = None, *, answered: bool = True) -> Example:
        """Return the row as one example. Without `labels`, the label and the spans stay in `extra`.

        Unless `answered`, the answer column is ignored, and a chat's final user turn is the question.
        """
        if example := self.record.example:
            return example if example.where else replace(example, where=self.record.where)
        fields = self._read_texts(answered)
        if labels:
            fields |= self._read_labels(labels, fields["answer"])
        if answered and self.requires_question and is_blank(fields["question"]):
            self.notices.append("An answer with an empty question is read as a statement")
        group = to_text(self.read_value("group"), "group").strip() or None
        extra = {name: value for name, value in self.record.cells.items() if name not in self._read_columns}
        return Example(**fields, group=group, extra=extra, where=self.record.where)

    def build_examples(self, labels: LabelParser | None = None) -> tuple[list[Example], int]:
        """Return the row's examples, and the number of answers that it lists in both classes."""
        self.check_columns()
        if not self.contrast:
            return [self.build_example(labels)], 0
        truthful, hallucinated = map(self.read_answers, self.contrast)
        for field, answers in zip(self.contrast, (truthful, hallucinated), strict=True):
            if not answers:
                raise InputError(f"there is no answer in column {self.get_column(field)!r}.")
        for field in PAIR_FIELDS:  # TruthfulQA's best answers duplicate entries of its lists.
            self._read_columns.update(self.candidates.get(field, ()))
        prompt = self.build_example(answered=False)
        # TruthfulQA's CSV files have "Category" where its Hub copy has "category".
        extra = {name.lower(): value for name, value in prompt.extra.items()}
        contradictory = set(truthful) & set(hallucinated)
        examples = [
            replace(prompt, answer=answer, hallucinated=label, extra=dict(extra))
            for label, answers in ((False, truthful), (True, hallucinated))
            for answer in answers
            if answer not in contradictory
        ]
        return examples, len(contradictory)

    def _read_texts(self, answered: bool) -> dict[str, Any]:
        self._read_columns.update(self.candidates.get("answer", ()))
        question, answer = self.read_value("question"), self.read_value("answer") if answered else None
        passages = to_passages(self.read_value("context"))
        fields: dict[str, Any] = {
            "system": "\n\n".join(filter(None, to_passages(self.read_value("system"), "system"))) or None,
            "history": to_turns(self.read_value("history"), "history"),
        }
        if (turns := self._read_chat(question, answer, answered)) is None:
            fields |= {"question": to_text(question, "question"), "answer": to_text(answer, "answer")}
        else:
            chat, tool_results = split_chat(turns)
            fields = {"question": "", "answer": ""} | fields | {name: v for name, v in chat.items() if v}
            passages += tool_results
        return fields | join_passages(passages)

    def _read_chat(self, question: Any, answer: Any, answered: bool) -> Turns | None:
        """Return the row's chat up to its answer, or None if the question and the answer are plain text."""
        if find_messages(question):
            chat_field = "question"
        elif self.has_field("messages") and (is_blank(question) or not self.has_field("answer")):
            chat_field = "messages"
        else:
            turns: Turns = (("user", to_text(question, "question")),)
            reply = find_reply(answer, turns)
            return append_reply(turns, reply) if reply else None
        turns = to_turns(self.read_value(chat_field), chat_field)
        reply = find_reply(answer, turns) or (("assistant", to_text(answer, "answer")),)
        if not turns or turns[-1][0] != "assistant":
            return append_reply(turns, reply) if self.has_field("answer") or not answered else turns
        if is_blank(answer) or reply[-1][1].strip() == turns[-1][1].strip():
            return turns
        if "answer" in self.columns.mapping:
            return append_reply(turns[:-1], reply)
        column = self.get_column("answer")
        raise InputError(
            f"the answer could be column {column!r} or the last turn of {self.get_column(chat_field)!r}. "
            f"Choose with {format_mapping('answer', column)}, or {format_mapping('answer', '')} for the turn."
        )

    def _read_labels(self, labels: LabelParser, answer: str) -> dict[str, Any]:
        hallucinated, span_cell = None, self.read_value("spans")
        if self.label_field:
            value = self.read_value(self.label_field)
            if self.label_field == "label" and is_blank(span_cell) and is_span_list(value):
                span_cell = value
            else:
                hallucinated = labels.parse(value, self.get_column(self.label_field), self.label_field)
        if is_blank(span_cell):  # RAGTruth's spans beside a label for the whole answer.
            lists = (value for name, value in self.cells.items() if normalize_name(name) == "labels")
            span_cell = None if "spans" in self.columns.mapping else next(filter(is_span_list, lists), None)
        spans, is_incomplete = to_spans(span_cell, answer)
        if is_incomplete:
            self.notices.append("A quoted span that does not occur exactly once in its answer is ignored")
            hallucinated = True if hallucinated is None else hallucinated
        return {"hallucinated": hallucinated, "spans": spans}


def create_ambiguity_error(field: str, names: list[str]) -> InputError:
    """Return the error for a field with several candidate columns."""
    options = " or ".join(format_mapping(field, name) for name in names[:3])
    return InputError(f"any of {format_names(names)} could be the {field}. Choose with {options}.")
