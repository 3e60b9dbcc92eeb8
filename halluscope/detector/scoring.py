"""Scores examples, as a table or as full results."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import pandas as pd
from jaxtyping import Float

from halluscope.data import Example
from halluscope.detector.chunking import read_in_chunks, requires_chunks
from halluscope.detector.columns import ERROR_COLUMN, build_score_table, get_score_columns
from halluscope.detector.detector import FittedDetector
from halluscope.detector.result import Result
from halluscope.errors import HalluscopeError
from halluscope.evaluation.baselines import SURPRISAL
from halluscope.model import Feature, Features, Mean, Signal, Tokens, plan_batches
from halluscope.progress import show_activity, track_progress

MEAN_LIKELIHOOD = Feature(Signal("likelihood"), Mean())
CHUNK_TOKENS = 2**12
_MAX_CACHED_TOKENS = 2**17  # Larger inputs bypass the in-memory feature cache.


def compute_results(detector: FittedDetector, examples: Sequence[Example]) -> Iterator[Result]:
    texts, ensemble = detector.encode_examples(examples), detector.ensemble
    values = ensemble.extract_token_values([t for t in texts if not requires_chunks(detector.model, t)])
    for example, text in zip(examples, texts, strict=True):
        pieces = [example.answer[start:end] for start, end in text.offsets]
        reading = read_in_chunks(ensemble, example, text) if requires_chunks(detector.model, text) else None
        yield Result(detector, example, pieces, reading.values if reading else next(values), reading)


def compute_result(detector: FittedDetector, example: Example) -> Result:
    return next(compute_results(detector, [example]))


def score_examples(detector: FittedDetector, examples: Sequence[Example], keep: bool = True) -> pd.DataFrame:
    return score_texts(detector, examples, detector.encode_examples(examples), keep)


@show_activity("Scoring")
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
    is_long = np.array([requires_chunks(detector.model, text) for text in texts])
    tables = [
        _score_in_chunks(detector, examples[row], texts[row]).set_axis([row])
        for row in np.flatnonzero(is_long).tolist()
    ]
    if rows := np.flatnonzero(~is_long).tolist():
        selected = [examples[row] for row in rows], [texts[row] for row in rows]
        tables.append(_score_in_batches(detector, *selected, keep, with_surprisal).set_axis(rows))
    table = pd.concat(tables).sort_index().reset_index(drop=True)
    return table if with_surprisal else table.drop(columns=SURPRISAL, errors="ignore")


def _score_in_chunks(detector: FittedDetector, example: Example, text: Tokens) -> pd.DataFrame:
    reading = read_in_chunks(detector.ensemble, example, text)
    scores = detector.score_features(detector.ensemble.reduce_answer(reading.values), [example])
    return build_score_table(scores).assign(**{SURPRISAL: reading.surprisal})


def _score_in_batches(
    detector: FittedDetector,
    examples: Sequence[Example],
    texts: Sequence[Tokens],
    keep: bool,
    with_surprisal: bool,
) -> pd.DataFrame:
    model, ensemble = detector.model, detector.ensemble
    features, lengths = list(ensemble.features.values()), np.array([text.answer_length for text in texts])
    features += [MEAN_LIKELIHOOD] * with_surprisal
    if keep and (lengths.sum() <= _MAX_CACHED_TOKENS or model.cache):
        batches = model.read(texts, features).split_batches(CHUNK_TOKENS)
    else:
        chunks = track_progress(plan_batches(lengths, CHUNK_TOKENS), name="Scoring", unit="chunk")
        batches = (model.read([texts[i] for i in rows], features, keep=False) for rows in chunks)
    tables, remaining = [], iter(examples)
    for batch in batches:
        scores = detector.score_features(ensemble.select_features(batch), list(islice(remaining, len(batch))))
        tables.append(build_score_table(scores))
        if with_surprisal:
            tables[-1][SURPRISAL] = compute_summed_surprisal(batch)
    return pd.concat(tables, ignore_index=True)


def compute_summed_surprisal(features: Features) -> Float[np.ndarray, " example"]:
    """Each answer's negative log-probability. `features` must include `MEAN_LIKELIHOOD`."""
    return features[MEAN_LIKELIHOOD][:, 0, 0].double().numpy() * features.lengths


def score_recording_errors(
    detector: FittedDetector, rows: Sequence[Example | HalluscopeError], keep: bool = True
) -> pd.DataFrame:
    """The score table with an error column. A row that cannot be scored has missing values elsewhere."""
    texts: dict[int, Tokens] = {}
    examples = {index: row for index, row in enumerate(rows) if isinstance(row, Example)}
    errors = {index: row for index, row in enumerate(rows) if isinstance(row, HalluscopeError)}
    for index, example in examples.items():
        try:
            (texts[index],) = detector.encode_examples([example])
        except HalluscopeError as error:
            errors[index] = error

    def score_or_bisect(indices: list[int]) -> list[pd.DataFrame]:
        """A non-finite score fails its whole batch, so bisect to isolate the row."""
        try:
            table = score_texts(detector, [examples[i] for i in indices], [texts[i] for i in indices], keep)
            return [table.set_axis(indices)]
        except HalluscopeError as error:
            if middle := len(indices) // 2:
                return score_or_bisect(indices[:middle]) + score_or_bisect(indices[middle:])
            errors[indices[0]] = error
            return []

    table = pd.concat(score_or_bisect(list(texts)) or [score_texts(detector, [], [])])
    table = table.astype(dict.fromkeys(table.select_dtypes(bool), "boolean")).reindex(range(len(rows)))
    table[ERROR_COLUMN] = pd.Series({index: str(error) for index, error in errors.items()}, dtype="str")
    return table
