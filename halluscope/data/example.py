"""One answer with its prompt and label, and its validation."""

from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, NamedTuple

from halluscope.data.normalization import compute_text_key, hash_values
from halluscope.errors import InputError

MAX_CHARACTERS = 1_000_000  # Per example: about 250,000 tokens.
ROLES = ("user", "assistant", "system", "tool")


class LinkKeys(NamedTuple):
    """The keys that link an example to others. A key is "" if the example has no such field."""

    prompt: str
    group: str
    question: str
    passage: str


@dataclass(frozen=True)
class Example:
    """One answer, with the question and the passage that it responds to.

    Attributes:
        question: The user's last turn, or "" for a statement, a claim or a summary.
        answer: The text to score.
        context: A passage that the answer should be grounded in.
        hallucinated: The label, or None. When it is missing, `spans` supply it.
        spans: `[start, end)` character ranges of the answer that are hallucinated. None means not
            annotated and `()` annotated as clean, so a hallucinated answer without ranges has None.
        group: Examples with the same group stay on one side of every split.
        system: The system prompt.
        history: Earlier turns of a chat, as `(role, text)`.
        extra: The other columns of the input.
        where: The location in the input, for error messages.
        passage_spans: The `[start, end)` range in `context` of each passage that the loader joined.
            A blank passage has an empty range. If there is no range, `context` is one passage.
    """

    question: str
    answer: str
    context: str | None = None
    hallucinated: bool | None = None
    spans: tuple[tuple[int, int], ...] | None = None
    group: str | None = None
    system: str | None = None
    history: tuple[tuple[str, str], ...] = ()
    extra: dict[str, Any] = field(default_factory=dict, hash=False)
    where: str = field(default="", compare=False, repr=False)
    passage_spans: tuple[tuple[int, int], ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.spans is not None and self.hallucinated is None:
            object.__setattr__(self, "hallucinated", bool(self.spans))
        elif self.hallucinated and not self.spans:
            object.__setattr__(self, "spans", None)

    @property
    def has_context(self) -> bool:
        """Whether `context` has any text."""
        return bool(str(self.context or "").strip())

    @property
    def question_key(self) -> str:
        """A hash that is equal for answers to the same question, context and history.

        Spacing, case, Unicode form and punctuation are ignored. A statement that has none of the
        three is identified by its own text.
        """
        texts = [self.question, self.context, *(text for _, text in self.history)]
        keys = list(map(compute_text_key, texts))
        return hash_values(*keys) if any(keys) else hash_values(compute_text_key(self.answer))

    @property
    def link_keys(self) -> frozenset[str]:
        """Hashes of the question, the passage and the group.

        The example is held out from `examples` if these are disjoint from `examples.link_keys`.
        """
        return frozenset(filter(None, compute_link_keys(self)))


FIELDS = tuple(field.name for field in fields(Example) if field.compare and field.name != "extra")


def compute_link_keys(example: Example) -> LinkKeys:
    """Return the example's keys by kind. Without a question, the answer is linked as the question."""
    question = compute_text_key(example.question) or compute_text_key(example.answer)
    passage = compute_text_key(example.context)
    return LinkKeys(
        prompt=hash_values("prompt", example.question_key, question),
        group="" if example.group is None else hash_values("group", str(example.group)),
        question=hash_values("question", question),
        passage=passage and hash_values("passage", passage),
    )


def example_to_row(example: Example) -> dict[str, Any]:
    """Return the example as a table row, without its unset fields."""
    row = {name: getattr(example, name) for name in FIELDS}
    row["history"] = [{"role": role, "content": text} for role, text in example.history] or None
    extra = {f"{name}_original" if name in FIELDS else name: value for name, value in example.extra.items()}
    return {name: value for name, value in row.items() if value is not None} | extra


def check_example(example: Example, *, answered: bool = True) -> None:
    """Raise an `InputError` that names the cause and the row if `example` is invalid.

    Unless `answered`, it is a prompt, which needs a question or a context instead of an answer.
    """
    if error := _find_text_error(example, answered) or _find_label_error(example):
        raise InputError(f"{example.where}: {error}" if example.where else error)


def _find_text_error(example: Example, answered: bool) -> str | None:
    optional = {"context": example.context, "system prompt": example.system}
    texts = {"question": example.question} | ({"answer": example.answer} if answered else {})
    texts |= {name: text for name, text in optional.items() if text is not None}
    for number, turn in enumerate(example.history, 1):
        if not isinstance(turn, tuple | list) or len(turn) != 2 or turn[0] not in ROLES:
            return f"history turn {number} must be (role, text), with a role among {', '.join(ROLES)}."
        texts[f"history turn {number}"] = turn[1]

    for name, text in texts.items():
        if not isinstance(text, str):
            return f"the {name} must be text, not {type(text).__name__}."
    length = sum(map(len, texts.values()))
    if length > MAX_CHARACTERS:
        longest = max(texts, key=lambda name: len(texts[name]))
        limit = f"the limit of {MAX_CHARACTERS:,}"
        return f"the example has {length:,} characters, over {limit}. Shorten the {longest}."
    if answered and not example.answer.strip():
        return "the answer is empty."
    if not answered and not (example.question.strip() or (example.context or "").strip()):
        return "the question is empty."
    for name, text in texts.items():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            return f"the {name} has half of a Unicode surrogate pair at character {error.start}."
    return None


def _find_label_error(example: Example) -> str | None:
    if example.hallucinated not in (None, True, False):
        return f"hallucinated must be True, False or None, not {example.hallucinated!r}."
    for span in example.spans or ():
        is_pair = isinstance(span, tuple | list) and len(span) == 2
        if not is_pair or not all(isinstance(offset, Integral) for offset in span):
            return f"a span must be two integers, [start, end), not {span!r}."
        (start, end), length = span, len(example.answer)
        if not 0 <= start < end <= length:
            return f"the span [{start}, {end}) is not a range within the answer's {length} characters."
    if example.spans and not example.hallucinated:
        return "the answer is labelled truthful but has hallucinated spans."
    return None
