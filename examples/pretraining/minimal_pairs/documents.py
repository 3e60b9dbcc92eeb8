"""Parses the files in `corpus/`. Fields are separated by " | ".

A document starts with `# name | genre | title | request...`; a request asks about the whole document.
A line with one field is fixed source text (`key = value` in a record). Any other line is a fact:

    topic | source text | field...

A field is a question (`How long is it?`), a yes/no question (`?Is it long?`), a fragment that answers
the question (`={1} days`) or a statement that paraphrases the source. In a record, the topic is the key.

    {a|b}, {$10..90/5}, {city}   in the source: defines the fact's next variable, numbered from 1
    {2}                          the value of variable 2
    {2:x|y}                      x for the first option of variable 2, y for the second
    {!2}                         the other option of a binary variable
    {~2}                         the number, or a range, bound or rounding that is true of it
    <text>                       a detail; an answer's detail is unsupported if the source omits its own
    @A-@D, @P @Q, @O @R, @T @U   first names, full names, companies and cities, constant in a document
    @X, @N                       a product and an identifier
    //                           a line break

The options of a variable must be mutually exclusive, and no fact may follow from another. A yes/no
question with references must show every variable that decides it, and is true of the values that it
shows. One without is true of the first choice's first option.
"""

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path

from .values import Variable

REFERENCE = re.compile(r"\{([!~]?)(\d)(?::([^{}]*))?\}")
DETAIL = re.compile(r"<([^<>]*)>")
TASKS = {
    "policy": "support",
    "prose": "qa",
    "report": "summary",
    "email": "summary",
    "chat": "summary",
    "log": "record",
    "record": "record",
}


@dataclass(eq=False)
class Fact:
    topic: str
    source: str  # with each definition replaced by a reference
    variables: list[Variable] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)
    polar_questions: list[str] = field(default_factory=list)
    fragments: list[str] = field(default_factory=list)
    statements: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Document:
    name: str
    genre: str
    title: str
    requests: list[str]
    lines: list[Fact] = field(default_factory=list)

    @property
    def facts(self) -> list[Fact]:
        return [line for line in self.lines if line.statements]

    @functools.cached_property
    def proper_nouns(self) -> set[str]:
        texts = (text for line in self.lines for text in (line.source, *line.questions, *line.statements))
        return set(re.findall(r"(?<=[a-z,] )[A-Z][a-z]*", "\n".join(texts)))


def find_references(template: str) -> list[int]:
    """Return the zero-based indices of the variables that `template` mentions."""
    return sorted({int(match[2]) - 1 for match in REFERENCE.finditer(template)})


def parse_fact(line: str, genre: str) -> Fact:
    if " | " not in line:
        return Fact(*line.split(" = ", 1)) if genre == "record" else Fact("", line)
    topic, source, *templates = line.split(" | ")
    fact = Fact(topic, source)

    def define_variable(match: re.Match) -> str:
        if REFERENCE.fullmatch(match[0]):
            return match[0]
        fact.variables.append(Variable(match[1]))
        return f"{{{len(fact.variables)}}}"

    fact.source = re.sub(r"\{([^{}]*)\}", define_variable, source)
    for template in templates:
        if template.startswith("?"):
            fact.polar_questions.append(template[1:])
        elif template.startswith("="):
            fact.fragments.append(template[1:])
        else:
            (fact.questions if template.endswith("?") else fact.statements).append(template)
    validate_fact(fact, templates)
    return fact


def validate_fact(fact: Fact, templates: list[str]) -> None:
    if not fact.statements or not fact.variables:
        raise ValueError("a fact requires a statement and a variable")
    if fact.fragments and not fact.questions:
        raise ValueError("a fragment requires a question")
    if not all(map(find_references, fact.polar_questions)) and not any(
        item.options for item in fact.variables
    ):
        raise ValueError("a yes/no question without references requires a choice")
    for template in [fact.source, *templates]:
        if re.search("[{}|]", REFERENCE.sub("", template)):
            raise ValueError(f"malformed reference in {template!r}")
        if DETAIL.search(template) and not DETAIL.search(fact.source):
            raise ValueError(f"the source has no detail for {template!r}")
        for operator, number, wordings in REFERENCE.findall(template):
            if not 1 <= int(number) <= len(fact.variables):
                raise ValueError(f"variable {number} is undefined")
            variable = fact.variables[int(number) - 1]
            if wordings and len(wordings.split("|")) != len(variable.options):
                raise ValueError(f"{wordings!r} does not match the options of {variable.specification!r}")
            if (operator == "!" and len(variable.options) != 2) or (operator == "~" and not variable.number):
                raise ValueError(f"operator {operator} does not apply to {variable.specification!r}")


@functools.cache
def load_documents() -> list[Document]:
    documents, errors = [], []
    for path in sorted((Path(__file__).parent / "corpus").glob("*.txt")):
        for line_number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            if line.startswith("# "):
                name, genre, title, *requests = line[2:].split(" | ")
                documents.append(Document(name, genre, title, requests))
            elif line:
                try:
                    documents[-1].lines.append(parse_fact(line, documents[-1].genre))
                except ValueError as error:
                    errors.append(f"{path.name}:{line_number}: {error}")
    if errors:
        raise ValueError("\n".join(errors))
    return documents
