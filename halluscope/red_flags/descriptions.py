"""Labels latents on one half of the questions, and scores each label on the other half."""

import logging
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from sklearn.metrics import roc_auc_score

from halluscope.data import Examples, load_examples
from halluscope.errors import InputError
from halluscope.model import to_hooked_model
from halluscope.progress import track_progress
from halluscope.red_flags.explainer import Explainer, run_explainer
from halluscope.red_flags.token_properties import (
    KIND_PHRASES,
    PROPERTY_FEATURES,
    PROPERTY_PHRASES,
    compute_token_properties,
)
from halluscope.sae import load_dictionaries
from halluscope.sae.dictionary import resolve_latents
from halluscope.sae.encoding import Activations, encode_features, fit_preprocessing

NO_DESCRIPTION = "no clear description"
_MIN_SCORE = 0.7
_MIN_Z_SCORE = 3
_MIN_ACTIVE_TOKENS = 5  # in each half
_SAMPLE_SIZE = 4096  # tokens on which candidate descriptions are compared
_MAX_TERMS, _MAX_WORDS = 3, 5
# A gain is the true positive rate minus the false positive rate, which is 2 × AUROC − 1.
_MIN_TERM_GAIN, _MIN_WORD_GAIN = 0.02, 0.04
_WORD_COLUMNS = ("token", "previous_token")

type Rows = Int[np.ndarray, " row"]
type Term = tuple[str, Rows | None]  # a boolean column, or one of `_WORD_COLUMNS` with the matching codes


def describe_latents(
    model: Any,
    sae: Any,
    examples: Any,
    explainer: Explainer | None = None,
    *,
    latents: Any = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Each latent's `label`, and its `label_score`: the AUROC for its active tokens on held-out questions.

    Args:
        model: A `HookedModel`, or anything that constructs one.
        sae: Anything that `rank_latents` accepts.
        examples: Answers to at least two questions. They need no labels.
        explainer: A function from a prompt to an LLM's reply, which is called twice for each latent. By
            default, labels are built from token properties.
        latents: Indices, (dictionary, index) pairs or rows of a ranking. The default is all latents.
        seed: Seeds the split of the questions, and the explainer's samples.
    """
    if explainer is not None and not callable(explainer):
        raise InputError(f"explainer must be a function from a prompt to a reply, got {explainer!r}.")
    examples, model = load_examples(examples, labelled=False), to_hooked_model(model)
    if (question_count := len(set(examples.question_ids))) < 2:
        raise InputError(f"examples must have at least 2 questions, got {question_count}.")
    dictionaries = load_dictionaries(sae, model)
    selected = None if latents is None else resolve_latents(dictionaries, latents)
    features = model.extract(examples, [*(d.feature for d in dictionaries), *PROPERTY_FEATURES])
    activations, _ = encode_features([fit_preprocessing(d, model, features) for d in dictionaries], features)
    columns = None
    if selected is not None:
        keys = pd.MultiIndex.from_frame(activations.latents[["dictionary", "latent"]])
        columns = np.flatnonzero(keys.isin([(d.name, i) for d, indices in selected.items() for i in indices]))
    properties = compute_token_properties(examples, features)
    table = describe_activations(activations, properties, examples, columns, explainer, seed)
    return table.reset_index(drop=True)


def describe_activations(
    activations: Activations,
    properties: pd.DataFrame,
    examples: Examples,
    columns: Int[np.ndarray, " column"] | None = None,
    explainer: Explainer | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """`describe_latents` for `columns` of `activations` (all by default), which index the result."""
    columns = np.arange(len(activations.latents)) if columns is None else columns
    rng, question_ids = np.random.default_rng(seed), examples.question_ids
    is_held_out = (rng.permutation(question_ids.max() + 1) % 2 == 1)[question_ids][
        activations.example_indices
    ]
    training, held_out = _TokenSet(properties[~is_held_out]), _TokenSet(properties[is_held_out])
    half_rows = np.where(is_held_out, is_held_out.cumsum(), (~is_held_out).cumsum()) - 1
    by_latent, results = activations.tokens[:, columns].tocsc(), []
    ranges = pairwise(by_latent.indptr)
    for start, end in track_progress(ranges, name="Describing", total=len(columns), unit="latent"):
        is_active = by_latent.data[start:end] > 0
        rows, values = by_latent.indices[start:end][is_active], by_latent.data[start:end][is_active]
        training_rows, held_out_rows = half_rows[rows[~is_held_out[rows]]], half_rows[rows[is_held_out[rows]]]
        inactive_count = len(held_out.properties) - len(held_out_rows)
        if min(len(training_rows), len(held_out_rows), inactive_count) < _MIN_ACTIVE_TOKENS:
            results.append((NO_DESCRIPTION, np.nan))
        elif explainer:
            label, score = run_explainer(explainer, activations, properties, rows, values, is_held_out, rng)
            label = f"{label} (unscored)" if np.isnan(score) else label
            results.append((NO_DESCRIPTION if score < _MIN_SCORE else label, score))
        else:
            results.append(held_out.score_terms(training.select_terms(training_rows), held_out_rows))
    table = pd.DataFrame(results, columns, ["label", "label_score"]).astype({"label_score": float})
    if explainer and (unscored_count := sum(label.endswith("(unscored)") for label in table.label)):
        logging.getLogger("halluscope").warning(
            f"{unscored_count} labels are unscored: the explainer's reply had no JSON list of ratings."
        )
    table = activations.latents.loc[columns].assign(**table)
    return table[["latent", "label", "label_score", "supervised", "dictionary"]]


def score_expression(
    activations: Activations, properties: pd.DataFrame, column: int, expression: str
) -> float:
    """The `label_score` of a written label, on tokens that had no part in writing it.

    `expression` restates the label for `properties.eval`, as in "number & absent_from_passage".
    """
    is_active = activations.tokens[:, [column]].toarray()[:, 0] > 0
    return float(roc_auc_score(is_active, properties.eval(expression)))


@dataclass(frozen=True)
class _TokenSet:
    """The properties of one half of the tokens. A description is a conjunction of terms."""

    properties: pd.DataFrame

    def select_terms(self, active_rows: Rows) -> list[Term]:
        """The best single term or pair, then extended greedily. Each term must gain more than it costs."""
        active_rows = active_rows[:: 1 + len(active_rows) // _SAMPLE_SIZE]
        word_terms = [(column, self._select_words(column, active_rows)) for column in _WORD_COLUMNS]
        terms: list[Term] = [*((column, None) for column in PROPERTY_PHRASES), *word_terms]
        background_rows = np.arange(0, len(self.properties), 1 + len(self.properties) // _SAMPLE_SIZE)
        rows = np.r_[active_rows, background_rows]
        word_matches = [np.isin(self._arrays[column][rows], codes) for column, codes in word_terms]
        matches = np.column_stack([self._matrix[rows], *word_matches]).astype(np.float32)
        # Active tokens in the background scale every gain by one factor, which changes no comparison.
        counts = [len(active_rows), len(background_rows)]
        weights = np.repeat(np.array([1 / counts[0], -1 / counts[1]], dtype=np.float32), counts)
        # A word list is fitted to the sample, so it costs twice as much as a property.
        costs = _MIN_TERM_GAIN * np.array([1 if codes is None else 2 for _, codes in terms])
        gains = (matches.T * weights) @ matches - (np.add.outer(costs, costs) - np.diag(costs))
        selected = sorted(set(np.unravel_index(gains.argmax(), gains.shape)))
        while len(selected) < _MAX_TERMS:
            extended_gains = (weights * matches[:, selected].all(1)) @ matches
            best = (extended_gains - costs).argmax()
            if extended_gains[best] - costs[best] < extended_gains[selected[0]]:
                break
            selected.append(best)
        return [terms[index] for index in sorted(selected)]

    def score_terms(self, terms: list[Term], active_rows: Rows) -> tuple[str, float]:
        """The label and its AUROC. A description that is weak, or within chance, is not returned."""
        predictions = np.ones(len(self.properties), dtype=bool)
        for column, codes in terms:
            values = self._arrays[column]
            predictions &= values if codes is None else np.isin(values, codes, kind="sort")
        hit_count, match_count = np.count_nonzero(predictions[active_rows]), np.count_nonzero(predictions)
        false_positive_rate = (match_count - hit_count) / (len(predictions) - len(active_rows))
        gain = hit_count / len(active_rows) - false_positive_rate
        standard_error = np.sqrt(false_positive_rate * (1 - false_positive_rate) / len(active_rows))
        score = (1 + gain) / 2
        is_clear = score >= _MIN_SCORE and gain > _MIN_Z_SCORE * standard_error
        return self._format_label(terms) if is_clear else NO_DESCRIPTION, score

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        codes = {column: self.properties[column].cat.codes.to_numpy() for column in _WORD_COLUMNS}
        return codes | {column: self.properties[column].to_numpy().copy() for column in PROPERTY_PHRASES}

    @cached_property
    def _matrix(self) -> Bool[np.ndarray, "token property"]:
        return np.ascontiguousarray(self.properties[list(PROPERTY_PHRASES)])

    @cached_property
    def _word_frequencies(self) -> np.ndarray:
        return np.bincount(self._arrays["token"]) / len(self.properties)

    def _select_words(self, column: str, active_rows: Rows) -> Rows:
        codes = self._arrays[column][active_rows]
        codes, counts = np.unique(codes[codes >= 0], return_counts=True)
        gains = (counts - 1) / len(active_rows) - self._word_frequencies[codes]  # one occurrence is no gain
        best = np.argsort(-gains, kind="stable")[:_MAX_WORDS]
        return codes[best[gains[best] >= _MIN_WORD_GAIN]]

    def _format_label(self, terms: list[Term]) -> str:
        vocabulary, kinds, modifiers = self.properties.token.dtype.categories, [], []
        for column, codes in terms:
            if codes is None:
                (kinds if column in KIND_PHRASES else modifiers).append(PROPERTY_PHRASES[column])
                continue
            *others, last = (f"“{word}”" for word in vocabulary[codes])
            words = f"{', '.join(others)} or {last}" if others else last
            if column == "token":
                kinds = [f"the token {words}"]
            else:
                modifiers.append(f"after {words}")
        return ", ".join([*(kinds or ["a token"]), *modifiers])
