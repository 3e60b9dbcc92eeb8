"""A small convolutional network that classifies an English sentence as a claim, a refusal or a courtesy.

`examples/sentence_kinds/train.py` trains it, and docs/claims.md describes it.
"""

import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Float
from safetensors.numpy import load_file

type SentenceKind = Literal["claim", "refusal", "courtesy"]

WEIGHTS_PATH = Path(__file__).with_suffix(".safetensors")
KINDS: tuple[SentenceKind, ...] = ("claim", "refusal", "courtesy")
DILATIONS = (1, 1, 2, 4)
MAX_TOKEN_COUNT = 64
UNKNOWN_INDEX = 0
# A hidden claim costs more than a scored courtesy, so another kind must be much more probable.
MIN_CLAIM_PROBABILITY = 0.2

# After a colon or "is", brackets hold a value, not a citation.
_CITATION = re.compile(r"(?<![:=] )(?<!\bis )\[\^?[A-Za-z]{0,8} ?\d[\d, -]{0,20}\]|【[^【】]{1,40}】")
_TOKEN = re.compile(
    r"\d+(?:[.,]\d+)*|n't\b|'(?:s|m|d|ll|re|ve)\b|[^\W\d_]+?(?=n't\b)|[^\W\d_]+|[.,;:!?()\"|={}$%@/—-]"
)
_PUNCTUATION = str.maketrans("’‘“”–…", "''\"\"—.")
_EXPANSIONS = {
    "n't": "not",
    "ca": "can",
    "wo": "will",
    "'m": "am",
    "'d": "would",
    "'ll": "will",
    "'re": "are",
}
# Each of these can start another assertion, so the clause after it must pass on its own.
_CLAUSE_BOUNDARY = re.compile(r"[;—]|\s-\s|\b(?:but|although|because|however)\b")
# Necessary for a refusal, never sufficient: the network is unreliable on ungrammatical text.
_REFUSAL_CUE = re.compile(
    r"n['’]t|\b(?:I|me|my|we|our|n/a|no\w*|never|neither|cannot|dunno|idk|beyond|out\w*|silent|absent|hard|"
    r"(?:un|in(?:suff|adeq|con|comp)|ir|imposs|lack|omit|miss|fail|declin|refus|empty|zero|short|vague)\w*)\b",
    re.IGNORECASE,
)


@lru_cache(maxsize=1024)  # Each streamed step classifies the earlier sentences again.
def classify_sentence(sentence: str) -> SentenceKind:
    """Return the kind of `sentence`. It is a claim unless neither it nor any of its clauses may be one."""
    probabilities = predict_probabilities(sentence)
    if probabilities[0] >= MIN_CLAIM_PROBABILITY:
        return "claim"
    clauses = [clause for clause in _CLAUSE_BOUNDARY.split(sentence)[1:] if any(map(str.isalnum, clause))]
    if any(predict_probabilities(clause).argmax() == 0 for clause in clauses):
        return "claim"
    kind = KINDS[probabilities.argmax()]
    return "claim" if kind == "refusal" and not _REFUSAL_CUE.search(sentence) else kind


def tokenize_sentence(sentence: str) -> list[tuple[str, bool]]:
    """Return each lowercase word or punctuation mark, and whether it is capitalized. Every number is "0"."""
    text = _CITATION.sub("", sentence).translate(_PUNCTUATION).replace("cannot", "can not")
    return [
        ("0" if token[0].isdigit() else _EXPANSIONS.get(token.lower(), token.lower()), token[0].isupper())
        for token in _TOKEN.findall(text.lower() if text.isupper() else text)
    ]


def predict_probabilities(sentence: str) -> Float[np.ndarray, " kind"]:
    """Return the probability of each of `KINDS`. A sentence with no word, or too many, is a claim."""
    tokens = tokenize_sentence(sentence)
    if not 0 < len(tokens) <= MAX_TOKEN_COUNT:
        return np.array([1.0, 0.0, 0.0])
    vocabulary, weights = _load_weights()
    hidden = weights["embedding"][[vocabulary.get(word, UNKNOWN_INDEX) for word, _ in tokens]]
    hidden = hidden @ weights["projection"] + weights["case"][[int(is_upper) for _, is_upper in tokens]]
    for layer, dilation in enumerate(DILATIONS):
        padded = np.zeros((len(hidden) + 2 * dilation, hidden.shape[1]), dtype=np.float32)
        padded[dilation:-dilation] = hidden
        windows = np.concatenate([padded[: len(hidden)], hidden, padded[2 * dilation :]], axis=1)
        context = hidden.max(axis=0) @ weights["context"][layer] + weights["bias"][layer]
        hidden = hidden + np.maximum(windows @ weights["convolution"][layer] + context, 0)
    logits = hidden.max(axis=0) @ weights["output"] + weights["output_bias"]
    return np.exp(logits - np.logaddexp.reduce(logits))


@cache
def _load_weights() -> tuple[dict[str, int], dict[str, np.ndarray]]:
    tensors = load_file(WEIGHTS_PATH)
    words = tensors.pop("vocabulary").tobytes().decode().split()
    weights = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    return {word: index for index, word in enumerate(words)}, weights
