"""Scores examples, as a table or as full results, and reads a context that is too long in chunks."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int

from halluscope.data import Example
from halluscope.data.matching import extract_content_words
from halluscope.data.sentences import Ranges, assign_to_sentences, find_sentences
from halluscope.detector.calibration import Column, ScoreMatrix
from halluscope.detector.detector import FittedDetector
from halluscope.detector.ensemble import OOD_KEY, PerToken, ProbeEnsemble, Reduced
from halluscope.detector.inputs import (
    ChunkedContext,
    Reading,
    get_scored_text,
    reduce_to_claims,
    select_excerpt,
)
from halluscope.detector.ood import Points
from halluscope.detector.result import Result, create_result
from halluscope.detector.risk_model import (
    BOOLEAN_COLUMNS,
    ERROR_COLUMN,
    ScoreBatch,
    build_score_table,
    get_score_columns,
)
from halluscope.errors import HalluscopeError
from halluscope.evaluation.baselines import SURPRISAL
from halluscope.model import Feature, Features, HookedModel, Mean, Signal, Tokens, plan_batches
from halluscope.progress import show_activity, track_progress

MEAN_LIKELIHOOD = Feature(Signal("likelihood"), Mean())
BATCH_TOKENS = 2**12
_MAX_CACHED_TOKENS = 2**17  # Larger inputs bypass the in-memory feature cache.
_SURPRISAL_KEY = (SURPRISAL, "likelihood")  # A reserved column name, so no probe has it.
_CHUNK_OVERLAP = 0.25  # The minimum fraction of a chunk that the next one repeats.
_CHUNK_MARGIN_TOKENS = 16  # A chunk's edges may tokenize differently in the prompt.
_MIN_CHUNK_TOKENS = 32


class ProbeOutputs(NamedTuple):
    scores: ScoreMatrix
    ood_features: Points
    surprisal: Column  # NaN unless it is requested


def compute_results(detector: FittedDetector, examples: Sequence[Example]) -> Iterator[Result]:
    for reading in read_examples(detector.ensemble, examples, detector.encode_claims(examples)):
        yield create_result(detector, reading)


def compute_result(detector: FittedDetector, example: Example) -> Result:
    return next(compute_results(detector, [example]))


def read_examples(
    ensemble: ProbeEnsemble, examples: Sequence[Example], texts: Sequence[Tokens]
) -> Iterator[Reading]:
    """`texts` are the result of `encode_claims`."""
    values = ensemble.extract_token_values([t for t in texts if not requires_chunks(ensemble.model, t)])
    for example, text in zip(examples, texts, strict=True):
        if requires_chunks(ensemble.model, text):
            yield Reading(example, text.offsets, *_read_in_chunks(ensemble, example, text))
        else:
            yield Reading(example, text.offsets, next(values))


def predict_examples(detector: FittedDetector, examples: Sequence[Example]) -> ScoreBatch:
    outputs = run_probes(detector.ensemble, examples, detector.encode_claims(examples))
    return detector.risk_model.predict(outputs.scores, outputs.ood_features, examples)


def score_examples(detector: FittedDetector, examples: Sequence[Example], keep: bool = True) -> pd.DataFrame:
    return score_texts(detector, examples, detector.encode_claims(examples), keep)


def score_texts(
    detector: FittedDetector,
    examples: Sequence[Example],
    texts: Sequence[Tokens],
    keep: bool = True,
    with_surprisal: bool = False,
) -> pd.DataFrame:
    """The score table of `examples`, encoded as `texts`. With `keep=False`, the feature cache is bypassed."""
    if not texts:
        return pd.DataFrame(columns=get_score_columns(detector.probes))
    outputs = run_probes(detector.ensemble, examples, texts, keep, with_surprisal)
    batch = detector.risk_model.predict(outputs.scores, outputs.ood_features, examples)
    table = build_score_table(batch, np.array([requires_chunks(detector.model, text) for text in texts]))
    return table.assign(**{SURPRISAL: outputs.surprisal}) if with_surprisal else table


@show_activity("Scoring")
@torch.no_grad()
def run_probes(
    ensemble: ProbeEnsemble,
    examples: Sequence[Example],
    texts: Sequence[Tokens],
    keep: bool = True,
    with_surprisal: bool = False,
) -> ProbeOutputs:
    model, surprisal = ensemble.model, np.full(len(texts), np.nan)
    scores = np.zeros((len(texts), len(ensemble.probes)))
    ood_features = torch.zeros(len(texts), model.n_heads * model.architecture.d_head)

    def store_outputs(rows: Sequence[int] | np.ndarray, values: Reduced) -> None:
        scores[rows], ood_features[rows] = ensemble.compute_scores(values).numpy(), values[OOD_KEY][:, 0]

    is_long = np.array([requires_chunks(model, text) for text in texts])
    for row in np.flatnonzero(is_long).tolist():
        values, chunked_context = _read_in_chunks(ensemble, examples[row], texts[row])
        store_outputs([row], ensemble.reduce_answer(values))
        surprisal[row] = chunked_context.surprisal

    rows = np.flatnonzero(~is_long)
    features = [*ensemble.features.values(), *([MEAN_LIKELIHOOD] if with_surprisal else [])]
    lengths = np.array([texts[row].answer_length for row in rows.tolist()], dtype=int)
    is_cached = keep and (lengths.sum() <= _MAX_CACHED_TOKENS or model.cache)
    cached = model.read([texts[row] for row in rows.tolist()], features) if is_cached else None
    for indices in track_progress(plan_batches(lengths, BATCH_TOKENS), name="Scoring", unit="batch"):
        batch_texts = [texts[row] for row in rows[indices]]
        batch = model.read(batch_texts, features, keep=False) if cached is None else cached.take(indices)
        store_outputs(rows[indices], ensemble.select_features(batch))
        if with_surprisal:
            surprisal[rows[indices]] = compute_summed_surprisal(batch)
    return ProbeOutputs(scores, ood_features, surprisal)


def compute_summed_surprisal(features: Features) -> Column:
    """Each answer's negative log-probability. `features` must include `MEAN_LIKELIHOOD`."""
    return features[MEAN_LIKELIHOOD][:, 0, 0].double().numpy() * features.lengths


def score_recording_errors(
    detector: FittedDetector, rows: Sequence[Example | HalluscopeError], keep: bool = True
) -> pd.DataFrame:
    """The score table with an error column. A row that cannot be scored has missing values elsewhere."""

    def score_pairs(pairs: Sequence[tuple[Example, Tokens]]) -> list[dict]:
        examples, texts = zip(*pairs, strict=True)
        return score_texts(detector, examples, texts, keep).to_dict("records")

    detector.check_model()  # A changed model is no error of a row.
    pairs = map_recording_errors(lambda batch: zip(batch, detector.encode_claims(batch), strict=True), rows)
    outputs = map_recording_errors(score_pairs, pairs)
    records = [{ERROR_COLUMN: str(row)} if isinstance(row, HalluscopeError) else row for row in outputs]
    table = pd.DataFrame(records, columns=[*get_score_columns(detector.probes), ERROR_COLUMN])
    return table.astype(dict.fromkeys(BOOLEAN_COLUMNS, "boolean") | {"decision": "str", ERROR_COLUMN: "str"})


def map_recording_errors[T, U](
    function: Callable[[Sequence[T]], Iterable[U]], items: Sequence[T | HalluscopeError]
) -> list[U | HalluscopeError]:
    """Return each item's output or error. One invalid item fails its whole batch, so bisect to isolate it."""
    valid = [item for item in items if not isinstance(item, HalluscopeError)]
    outputs: list[U | HalluscopeError]
    try:
        outputs = list(function(valid)) if valid else []
    except HalluscopeError as error:
        halves = valid[: len(valid) // 2], valid[len(valid) // 2 :]
        outputs = [*map_recording_errors(function, half) for half in halves] if len(valid) > 1 else [error]
    remaining = iter(outputs)
    return [item if isinstance(item, HalluscopeError) else next(remaining) for item in items]


def requires_chunks(model: HookedModel, text: Tokens) -> bool:
    return len(text.ids) > model.architecture.n_ctx


def split_context(model: HookedModel, example: Example) -> tuple[Ranges, Ranges]:
    """Return overlapping chunks that cover the context, and an excerpt of its most relevant sentences.

    Each fits with the question and the answer. A chunk ends at a sentence boundary if its last quarter has
    one, and the next starts at one likewise.
    """
    context = example.context or ""
    (frame,) = model.prompt_encoder.encode([copy.replace(example, context=context and "x")])
    size = model.architecture.n_ctx - len(frame.ids) - _CHUNK_MARGIN_TOKENS
    if size < _MIN_CHUNK_TOKENS:
        model.encode_many([example])  # Raises, since the whole text does not fit either.
    edges = np.r_[0, model.prompt_encoder.find_token_ends(context)[:-1], len(context)]
    sentences = find_sentences(context)
    boundaries = edges.searchsorted(sentences[:, 1])
    overlap, token_count = int(_CHUNK_OVERLAP * size), len(edges) - 1

    def snap_backward(index: int) -> int:
        return int(max(boundaries[(boundaries > index - overlap) & (boundaries <= index)], default=index))

    start, ranges = 0, []
    while start + size < token_count:
        end = snap_backward(start + size)
        ranges.append((start, end))
        start = snap_backward(end - overlap)
    # Each sentence takes the separator before it, and a token in case the join tokenizes differently.
    padded = np.c_[np.r_[0, sentences[:, 1]][:-1], sentences[:, 1]]
    order = _rank_by_relevance(example, padded)
    selected = order[(np.diff(boundaries, prepend=0)[order] + 1).cumsum() <= size]
    return edges[np.array([*ranges, (start, token_count)])], padded[np.sort(selected)]


def _rank_by_relevance(example: Example, sentences: Ranges) -> Int[np.ndarray, " rank"]:
    """Rank context sentences by their words of the question and the answer, of which rare ones count most."""
    query = set(extract_content_words(f"{example.question}\n{example.answer}"))
    shared = [query.intersection(extract_content_words((example.context or "")[s:e])) for s, e in sentences]
    counts = Counter(*words for words in shared)
    relevance = np.array([0, *(sum(1 / counts[word] for word in sorted(words)) for words in shared), 0])
    # A neighbor may have the antecedent of a pronoun, or the fact that the pronoun introduces.
    return np.argsort(-(relevance[1:-1] + (relevance[:-2] + relevance[2:]) / 4), kind="stable")


def _read_in_chunks(
    ensemble: ProbeEnsemble, example: Example, text: Tokens
) -> tuple[PerToken, ChunkedContext]:
    """Read each claim against the chunk, or the excerpt, under which it is most probable.

    The probes take no part in that choice, since the lowest of many risks would be biased.
    """
    model, claims = ensemble.model, get_scored_text(example.answer).claim_ranges
    example = reduce_to_claims(example)
    chunks, relevant_excerpt = split_context(model, example)
    excerpts = [*chunks[:, None], relevant_excerpt] if len(relevant_excerpt) else list(chunks[:, None])
    claim_indices = assign_to_sentences(text.offsets[:, 1], claims)
    best_indices, best_surprisal = np.zeros(len(claims), dtype=int), np.full(len(claims), np.inf)
    best_values: PerToken = {}
    for index, excerpt in enumerate(track_progress(excerpts, name="Reading the context", unit="chunk")):
        texts = model.encode_many([select_excerpt(example, excerpt)])
        (values,) = ensemble.extract_token_values(texts, {_SURPRISAL_KEY: MEAN_LIKELIHOOD.without_reducer()})
        surprisal = np.bincount(claim_indices, values.pop(_SURPRISAL_KEY)[:, 0, 0].numpy(), len(claims))
        is_better = surprisal < best_surprisal
        best_indices[is_better], best_surprisal[is_better] = index, surprisal[is_better]
        rows = torch.from_numpy(is_better[claim_indices])
        for key, value in values.items():
            best_values.setdefault(key, value.clone())[rows] = value[rows]
    best_excerpts = [excerpts[index] for index in best_indices]
    return best_values, ChunkedContext(chunks, best_excerpts, float(best_surprisal.sum()))
