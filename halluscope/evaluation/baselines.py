"""Baselines that score the answer's text without the model."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from halluscope.data import Example, Examples, has_negation
from halluscope.data.matching import extract_content_words
from halluscope.data.normalization import normalize_text
from halluscope.evaluation.metrics import Ids, Values

# The score column of each baseline, and its description in a verdict.
BASELINES = frozendict(length="answer length", negation="negation", tfidf="TF-IDF of the answer")
# These need a forward pass but no training, so the detector computes them.
SURPRISAL = "surprisal"
MODEL_BASELINES = frozendict({SURPRISAL: "summed surprisal"})
# This needs no training either, and applies if any example has a context.
NEW_WORDS = "new_words"
CONTEXT_BASELINES = frozendict({NEW_WORDS: "the count of words that the passage and question lack"})
_L2_PENALTIES = (1.0, 1 / 4, 1 / 16)
_MAX_TERM_COUNT = 100_000
_extract_terms = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]").build_analyzer()


@dataclass(frozen=True)
class Baselines:
    """The fitted length, negation and TF-IDF baselines. The state contains no training text.

    Attributes:
        signs: 1 or -1 for `length` and `negation`, so that higher means hallucinated on the training set.
        term_hashes: The 64-bit hash of each unigram and bigram in the TF-IDF vocabulary.
        idf: The inverse document frequency of each term.
        weights: The logistic regression coefficient of each term.
    """

    signs: dict[str, float]
    term_hashes: Int[np.ndarray, " term"]
    idf: Float[np.ndarray, " term"]
    weights: Float[np.ndarray, " term"]

    @classmethod
    def fit(cls, examples: Examples, folds: Ids) -> Self:
        """Fit on labelled `examples`, selecting the L2 penalty by cross-validation over `folds`."""
        labels, answers = examples.labels, [normalize_text(example.answer) for example in examples]
        vectorizer = _create_vectorizer(max_features=_MAX_TERM_COUNT)
        features = vectorizer.fit_transform(answers)
        penalty = max(_L2_PENALTIES, key=lambda alpha: _cross_validate(features, labels, folds, alpha))
        signs = {
            str(name): 1.0 if roc_auc_score(labels, values) >= 0.5 else -1.0
            for name, values in _compute_surface_features(answers).items()
        }
        term_hashes = vectorizer.get_feature_names_out().astype(np.int64)
        return cls(signs, term_hashes, vectorizer.idf_, _fit_weights(features, labels, penalty))

    @classmethod
    def score_out_of_fold(cls, examples: Examples, folds: Ids) -> pd.DataFrame:
        """Return `score(examples)`, each row from baselines that were fitted without its fold."""
        tables = []
        for fold in np.unique(folds):
            rows, others = np.flatnonzero(folds == fold), folds != fold
            tables.append(cls.fit(examples[others], folds[others]).score(examples[rows]).set_axis(rows))
        return pd.concat(tables).sort_index()

    def score(self, examples: Examples) -> pd.DataFrame:
        """Return one row per example and one column per name in `BASELINES`."""
        answers = [normalize_text(example.answer) for example in examples]
        vectorizer = _create_vectorizer(vocabulary=self.term_hashes.tolist())
        vectorizer.idf_ = self.idf
        signed_features = _compute_surface_features(answers) * pd.Series(self.signs)
        return signed_features.assign(tfidf=vectorizer.transform(answers) @ self.weights)


def count_new_words(example: Example, texts: Iterable[str]) -> list[int]:
    """Return how many content words of each of `texts` are in neither the context nor the question."""
    known = _extract_word_set(f"{example.context or ''}\n{example.question}")
    return [sum(word not in known for word in extract_content_words(text)) for text in texts]


@lru_cache(maxsize=16)
def _extract_word_set(text: str) -> frozenset[str]:
    return frozenset(extract_content_words(text))


def _compute_surface_features(answers: list[str]) -> pd.DataFrame:
    rows = [(len(answer), has_negation(answer)) for answer in answers]
    return pd.DataFrame(rows, columns=["length", "negation"], dtype=float)


def hash_term(term: str) -> int:
    digest = hashlib.blake2b(term.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _create_vectorizer(**options: Any) -> TfidfVectorizer:
    return TfidfVectorizer(
        analyzer=lambda text: map(hash_term, _extract_terms(text)), sublinear_tf=True, **options
    )


def _fit_weights(features: sparse.csr_array, labels: Values, alpha: float) -> Float[np.ndarray, " term"]:
    return LogisticRegression(alpha=alpha, solver="newton-cg").fit(features, labels).coef_[0]


def _cross_validate(features: sparse.csr_array, labels: Values, folds: Ids, alpha: float) -> float:
    """Return the AUROC of the out-of-fold scores with the L2 penalty `alpha`."""
    scores = np.zeros(len(labels))
    for fold in np.unique(folds):
        is_held_out = folds == fold
        weights = _fit_weights(features[~is_held_out], labels[~is_held_out], alpha)
        scores[is_held_out] = features[is_held_out] @ weights
    return roc_auc_score(labels, scores)
