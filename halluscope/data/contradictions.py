"""Labelled examples from unlabelled documents: their own sentences, unchanged and edited."""

import re
from collections.abc import Iterable, Iterator, Mapping
from copy import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from halluscope.data.dataset import Examples, find_marked_rows
from halluscope.data.example import Example
from halluscope.data.matching import extract_content_words
from halluscope.data.normalization import normalize_text
from halluscope.data.sentences import find_sentences
from halluscope.errors import InputError

_COPIED_COLUMN = "copied_from_context"
_MAX_PASSAGE_LENGTH, _MIN_SENTENCE_LENGTH, _MAX_SENTENCE_LENGTH = 1500, 30, 300  # In characters.
_ANSWER_SENTENCES = 2
_NUMBER = re.compile(r"(?<![\w.,:/-])\d+(?:[.,]\d+)*(?![\w:/-])")
_NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]+(?: [A-Z][a-z]+)*(?![\w-])")  # Never a sentence's first word.
_AUXILIARY = r"(?:is|are|was|were|will|would|should|could|must)"
_NEGATED = re.compile(rf"\b({_AUXILIARY}|has|have|had|can)(?: ?not|n['’]t)\b(?! only)")
_AFFIRMED = re.compile(rf"(?<=\w ){_AUXILIARY}(?= (?!no\b|not\b|never\b)\w)")


def create_contradictions(documents: Iterable[str], *, pairs: int = 2, seed: int = 0) -> Examples:
    """Return pairs of answers to fit on: sentences of a passage, then the same with one edit and its span.

    The edit changes a name, a number or a negation. A document is split into passages of up to 1,500
    characters, and a passage with nothing to edit is omitted.

    Args:
        documents: English texts.
        pairs: The maximum number of pairs from each passage.
        seed: The seed of the choice of sentences and edits.
    """
    is_table = isinstance(documents, Mapping) or getattr(documents, "ndim", 1) > 1
    is_list = isinstance(documents, Iterable) and not (isinstance(documents, str) or is_table)
    texts = list(documents) if is_list else []
    if not is_list or not all(isinstance(text, str) for text in texts):
        raise InputError("documents must be a list of texts, such as a table's column of passages.")
    if pairs < 1:
        raise InputError(f"pairs must be at least 1, got {pairs}.")
    passages = dict.fromkeys(*_split_passages(normalize_text(text)) for text in texts)
    rng, names = np.random.default_rng(seed), find_names("\n".join(passages))
    examples = Examples(*_create_pairs(passage, names, pairs, rng) for passage in passages)
    if not examples:
        raise InputError(
            f"The documents have no sentence of {_MIN_SENTENCE_LENGTH} to "
            f"{_MAX_SENTENCE_LENGTH} characters with a name, a number or a verb to negate."
        )
    return examples


def find_copied_rows(examples: Examples) -> Bool[np.ndarray, " example"]:
    """Return whether each example comes from `create_contradictions`."""
    return find_marked_rows(examples, _COPIED_COLUMN)


def _split_passages(text: str) -> Iterator[str]:
    sentences = find_sentences(text)
    while len(sentences):
        count = max(1, sentences[:, 1].searchsorted(sentences[0, 0] + _MAX_PASSAGE_LENGTH, "right"))
        yield text[sentences[0, 0] : sentences[count - 1, 1]][:_MAX_PASSAGE_LENGTH]
        sentences = sentences[count:]


def _create_pairs(passage: str, names: list[str], count: int, rng: np.random.Generator) -> Iterator[Example]:
    sentences = [passage[start:end] for start, end in find_sentences(passage)]
    sentences = [text for text in sentences if _MIN_SENTENCE_LENGTH <= len(text) <= _MAX_SENTENCE_LENGTH]
    sentences = list(dict.fromkeys(sentences))
    own_names = find_names(passage)  # Half of the replacements are in the passage, so that they are not new.
    names = own_names + [names[i] for i in rng.permutation(len(names))[: max(3, len(own_names))]]
    edits = {index: edit for index, text in enumerate(sentences) if (edit := sample_edit(text, names, rng))}
    for index in rng.permutation(list(edits))[:count].tolist():
        others = rng.permutation(np.delete(np.arange(len(sentences)), index))[: _ANSWER_SENTENCES - 1]
        indices, edit = sorted([index, *others]), edits[index]
        answer = " ".join(sentences[i] for i in indices)
        offset = sum(len(sentences[i]) + 1 for i in indices if i < index)
        start, end = offset + edit.start, offset + edit.end
        truthful = Example("", answer, passage, hallucinated=False, extra={_COPIED_COLUMN: True})
        yield truthful
        edited = f"{answer[:start]}{edit.text}{answer[end:]}"
        yield replace(truthful, answer=edited, hallucinated=True, spans=((start, start + len(edit.text)),))


class Edit(NamedTuple):
    """A replacement for the `[start, end)` characters of a sentence."""

    start: int
    end: int
    text: str


def find_names(text: str) -> list[str]:
    """Return the distinct capitalized phrases that do not start a sentence."""
    return [name for name in dict.fromkeys(_NAME.findall(text)) if extract_content_words(name)]


def sample_edit(sentence: str, names: list[str], rng: np.random.Generator) -> Edit | None:
    """Return a random edit of a number, a negation or a name (to one of `names`), or None without any."""
    kinds = _edit_numbers(sentence, rng), _edit_names(sentence, names, rng), _edit_negations(sentence)
    if not (by_kind := [edits for edits in map(list, kinds) if edits]):
        return None
    edits = by_kind[rng.integers(len(by_kind))]
    return edits[rng.integers(len(edits))]


def _edit_numbers(sentence: str, rng: np.random.Generator) -> Iterator[Edit]:
    """One digit changes, so that the number keeps its format and its magnitude."""
    for match in _NUMBER.finditer(sentence):
        number = match[0]
        if match.start() > 0:  # A leading number is a list marker.
            index = max((i for i, character in enumerate(number) if character in "123456789"), default=0)
            digit = rng.choice([digit for digit in "123456789" if digit != number[index]])
            yield Edit(*match.span(), f"{number[:index]}{digit}{number[index + 1 :]}")


def _edit_names(sentence: str, names: list[str], rng: np.random.Generator) -> Iterator[Edit]:
    words = set(sentence.replace(",", " ").replace(".", " ").split())
    candidates = [name for name in names if words.isdisjoint(name.split())]
    for match in _NAME.finditer(sentence):
        if candidates and extract_content_words(match[0]):
            yield Edit(*match.span(), candidates[rng.integers(len(candidates))])


def _edit_negations(sentence: str) -> Iterator[Edit]:
    yield from (Edit(*match.span(), match[1]) for match in _NEGATED.finditer(sentence))
    yield from (Edit(*match.span(), f"{match[0]} not") for match in _AFFIRMED.finditer(sentence))
