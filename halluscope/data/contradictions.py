"""Labelled examples from unlabelled documents: their own sentences, unchanged and edited."""

from collections.abc import Iterable, Iterator, Mapping
from copy import replace

import numpy as np
from jaxtyping import Bool

from halluscope.data.dataset import Examples, find_marked_rows
from halluscope.data.edits import find_names, sample_edit
from halluscope.data.example import Example
from halluscope.data.normalization import normalize_text
from halluscope.data.sentences import find_sentences
from halluscope.errors import InputError

_COPIED_COLUMN = "copied_from_context"
_MAX_PASSAGE_LENGTH, _MIN_SENTENCE_LENGTH, _MAX_SENTENCE_LENGTH = 1500, 30, 300  # In characters.
_ANSWER_SENTENCES = 2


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
