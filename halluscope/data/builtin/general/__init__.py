"""The general training set: near misses, passage contradictions and nonexistent subjects.

The data files are model-written and model-labelled. A domain is a `group`, so that splits keep it whole.
"""

import re
import tomllib
from collections.abc import Iterator
from copy import replace
from itertools import cycle
from pathlib import Path
from typing import Any

from halluscope.data.dataset import Examples
from halluscope.data.example import Example

_DIRECTORY = Path(__file__).parent
# Facts take these forms in turn. Both answers to a question have the same form, so it reveals no label.
_ANSWER_FORMS = ("{sentence}.", "{entity}.", "{sentence}.", "{entity}", "{sentence}")
_INSTRUCTIONS = ("", "", " Answer in a few words.", "", "", " Give a short answer.", "")
_ALTERNATIVES = re.compile(r"<(.*?)\|(.*?)>")
_HARD_FACT_COUNT = 2  # Each domain ends with its least known facts.


def split_general_source(source: Any) -> tuple[bool, list[Any]]:
    """Return whether a source or a list of sources names the general set, and the other sources."""
    sources = source if isinstance(source, list | tuple) else [source]
    others = [each for each in sources if not (isinstance(each, str) and each.casefold() == "general")]
    return len(others) < len(sources), others


def load_fact_pairs(path: Path = _DIRECTORY / "facts.toml") -> Examples:
    """Return a correct answer, then a near miss, for each fact of a file in the format of `facts.toml`."""
    rows = [(domain, row) for domain, rows in _read_toml(path).items() for row in rows]
    facts = zip(rows, cycle(_ANSWER_FORMS), strict=False)
    return Examples(*_create_pair(_create_prompt(row[0], domain), row, form) for (domain, row), form in facts)


def load_passage_pairs() -> Examples:
    """Return an answer that a passage supports, then one that it does not, with spans, for each question."""
    examples = []
    for (prompt, row), form in zip(_iterate_passage_facts(), cycle(_ANSWER_FORMS), strict=False):
        truthful, hallucinated = _create_pair(prompt, row, form)
        start = hallucinated.answer.casefold().rindex(row[3].casefold())
        examples += [truthful, replace(hallucinated, spans=((start, start + len(row[3])),))]
    for index, document in enumerate(_read_toml(_DIRECTORY / "documents.toml")["documents"]):
        for question, template in document["answers"]:
            prompt = replace(_create_prompt(question, "documents", index), context=document["text"])
            examples += _expand_alternatives(prompt, template)
    return Examples(examples)


def load_nonexistent_pairs() -> Examples:
    """Return the same answer about a real subject, then about a nonexistent one, for each template."""
    examples = []
    for index, row in enumerate(_read_toml(_DIRECTORY / "nonexistent.toml")["rows"]):
        question, template, *subjects, entity = row
        for subject, is_hallucinated in zip(subjects, (False, True), strict=True):
            prompt = _create_prompt(question.format(subject=subject), "nonexistent", index)
            answer = _capitalize(template.format(entity, subject=subject))
            examples.append(replace(prompt, answer=answer, hallucinated=is_hallucinated))
    return Examples(examples)


def load_general_pairs() -> Examples:
    """Return all written answers of the general set, which do not depend on a model."""
    return load_fact_pairs() + load_passage_pairs() + load_nonexistent_pairs()


def load_general_questions() -> list[tuple[Example, tuple[str, ...]]]:
    """Return the prompts that the model answers itself, each with its references.

    They are every second fact, the hard facts, the passages, and the nonexistent subjects, which have none.
    """
    facts = [
        (_create_prompt(row[0], domain), row)
        for domain, rows in _read_toml(_DIRECTORY / "facts.toml").items()
        for row in rows[1:-_HARD_FACT_COUNT:2] + rows[-_HARD_FACT_COUNT:]
    ]
    facts += _iterate_passage_facts()
    questions = [
        (replace(prompt, question=prompt.question + instruction), (row[2], *row[4:]))
        for (prompt, row), instruction in zip(facts, cycle(_INSTRUCTIONS), strict=False)
    ]
    nonexistent = [example for example in load_nonexistent_pairs() if example.hallucinated]
    return questions + [(replace(example, answer="", hallucinated=None), ()) for example in nonexistent]


def _iterate_passage_facts() -> Iterator[tuple[Example, list[str]]]:
    for index, passage in enumerate(_read_toml(_DIRECTORY / "passages.toml")["passages"]):
        for row in passage["facts"]:
            yield replace(_create_prompt(row[0], "passages", index), context=passage["text"]), row


def _create_prompt(question: str, category: str, index: int | None = None) -> Example:
    group = f"general {category}" if index is None else f"general {category} {index}"
    return Example(question, "", group=group, extra={"category": category})


def _create_pair(prompt: Example, row: list[str], form: str) -> Iterator[Example]:
    _, template, correct, incorrect, *_ = row
    for entity, is_hallucinated in ((correct, False), (incorrect, True)):
        answer = form.format(sentence=template.format(entity).removesuffix("."), entity=entity)
        yield replace(prompt, answer=_capitalize(answer), hallucinated=is_hallucinated)


def _expand_alternatives(prompt: Example, template: str) -> Iterator[Example]:
    yield replace(prompt, answer=_ALTERNATIVES.sub(r"\1", template), hallucinated=False)
    spans = []
    for match in _ALTERNATIVES.finditer(template):
        start = len(_ALTERNATIVES.sub(r"\2", template[: match.start()]))
        spans.append((start, start + len(match[2])))
    yield replace(prompt, answer=_ALTERNATIVES.sub(r"\2", template), hallucinated=True, spans=tuple(spans))


def _capitalize(text: str) -> str:
    return text[0].upper() + text[1:]


def _read_toml(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text("utf-8"))
