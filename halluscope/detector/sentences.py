"""The sentences of a scored answer, with their risks and their evidence."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from halluscope.data import Example
from halluscope.data.sentences import Ranges, assign_to_sentences, find_answer_sentences, find_sentences
from halluscope.detector.chunking import ChunkedReading, select_chunk
from halluscope.detector.evidence import find_evidence
from halluscope.model import HookedModel

_EVIDENCE_DTYPES = {"evidence": "str", "evidence_start": "Int64", "evidence_end": "Int64", "passage": "Int64"}
_EPSILON = 1e-12


def compute_sentence_risks(
    risk: float, token_risks: Float[np.ndarray, " token"], owners: Int[np.ndarray, " token"], count: int
) -> Float[np.ndarray, " sentence"]:
    """Return the risk of each of `count` sentences, which is at most the answer's `risk`.

    A sentence's share of −log(1 − risk) is proportional to −log(1 − its highest token risk). That assumes
    independent errors. Real ones co-occur, so a share below that token risk is raised halfway to it.
    """
    peaks = np.full(count, _EPSILON)
    np.maximum.at(peaks, owners, np.minimum(token_risks, 1 - _EPSILON))
    hazards = -np.log1p(-peaks)
    shares = -np.expm1(np.log1p(-min(risk, 1 - _EPSILON)) * hazards / hazards.sum())
    return (shares + np.maximum(shares, np.minimum(peaks, risk))) / 2


def build_sentence_table(
    model: HookedModel,
    example: Example,
    risk: float,
    tokens: pd.DataFrame,
    reading: ChunkedReading | None,
) -> pd.DataFrame:
    """The table of `Result.sentences`. `tokens` is `Result.tokens`."""
    offsets = np.c_[tokens.start, tokens.end]
    sentences = find_answer_sentences(example.answer, offsets)
    owners = assign_to_sentences(offsets[:, 1], sentences)
    columns = {
        "start": sentences[:, 0],
        "end": sentences[:, 1],
        "text": [example.answer[start:end] for start, end in sentences],
        "risk": compute_sentence_risks(risk, tokens.risk.to_numpy(), owners, len(sentences)),
    }
    context, passage_starts = example.context or "", np.array([start for start, _ in example.passage_spans])
    candidates = find_sentences(context, passage_starts.tolist())
    chunks = (
        reading.chunks[reading.best_chunks] if reading else np.tile([0, len(context)], (len(sentences), 1))
    )
    records: list[tuple] = [(None,) * len(_EVIDENCE_DTYPES)] * len(sentences)
    for chunk in np.unique(chunks, axis=0):
        rows = np.flatnonzero((chunks == chunk).all(1))
        ranges = _find_in_chunk(model, example, candidates, chunk, rows)
        for row, (start, end) in zip(rows, ranges, strict=False):
            passage = passage_starts.searchsorted(start, "right") - 1 if len(passage_starts) > 1 else None
            records[row] = (context[start:end], start, end, passage)
    evidence = zip(_EVIDENCE_DTYPES.items(), zip(*records, strict=True), strict=True)
    return pd.DataFrame(columns | {name: pd.array(values, dtype) for (name, dtype), values in evidence})


def _find_in_chunk(
    model: HookedModel,
    example: Example,
    candidates: Ranges,
    chunk: Int[np.ndarray, " 2"],
    rows: Int[np.ndarray, " row"],
) -> Ranges:
    """Return the evidence of the answer sentences `rows`, or no range if `chunk` has no sentence."""
    candidates = candidates[(candidates[:, 1] > chunk[0]) & (candidates[:, 0] < chunk[1])]
    if len(candidates) < 2:
        return candidates.repeat(len(rows), axis=0)
    return candidates[find_evidence(model, select_chunk(example, chunk), candidates - chunk[0])[rows]]
