"""The sentences of a scored answer, with their risks and their evidence."""

from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from halluscope.data import Example
from halluscope.data.builtin import load_evidence_documents
from halluscope.data.sentences import Ranges, assign_to_sentences, find_sentences
from halluscope.detector.inputs import Reading, ScoredText, get_scored_text, reduce_to_claims, select_excerpt
from halluscope.model import HookedModel

type Head = tuple[int, int]  # (layer, head)
_HEAD_COUNT = 8
_heads_by_model: WeakKeyDictionary[HookedModel, list[Head]] = WeakKeyDictionary()
_EVIDENCE_DTYPES = {"evidence": "str", "evidence_start": "Int64", "evidence_end": "Int64", "passage": "Int64"}
_EPSILON = 1e-12


def compute_sentence_risks(
    risk: float,
    token_risks: Float[np.ndarray, " token"],
    sentence_indices: Int[np.ndarray, " token"],
    count: int,
) -> Float[np.ndarray, " sentence"]:
    """Return the risk of each of `count` sentences, which is at most the answer's `risk`.

    A sentence's share of −log(1 − risk) is proportional to −log(1 − its highest token risk). That assumes
    independent errors. Real ones co-occur, so a share below that token risk is raised halfway to it.
    """
    peaks = np.full(count, _EPSILON)
    np.maximum.at(peaks, sentence_indices, np.minimum(token_risks, 1 - _EPSILON))
    hazards = -np.log1p(-peaks)
    shares = -np.expm1(np.log1p(-min(risk, 1 - _EPSILON)) * hazards / hazards.sum())
    return (shares + np.maximum(shares, np.minimum(peaks, risk))) / 2


def build_sentence_table(
    scored: ScoredText, risk: float, offsets: Ranges, token_risks: Float[np.ndarray, " token"]
) -> pd.DataFrame:
    """Each sentence's range, text, kind and risk. `offsets` are the tokens' ranges in `scored.text`."""
    risks, claims = np.zeros(len(scored.sentences)), scored.claim_ranges
    if scored.has_claim:
        claim_indices = assign_to_sentences(offsets[:, 1], claims)
        risks[scored.is_claim] = compute_sentence_risks(risk, token_risks, claim_indices, len(claims))
    rows = [(start, end, scored.answer[start:end], kind) for start, end, kind in scored.sentences]
    return pd.DataFrame(rows, columns=["start", "end", "text", "kind"]).assign(risk=risks)


def build_evidence_table(model: HookedModel, reading: Reading) -> pd.DataFrame:
    """The context sentence that each sentence drew on. It is missing for a sentence that is no claim."""
    example, scored = reduce_to_claims(reading.example), get_scored_text(reading.example.answer)
    context, passages = example.context or "", np.array(example.passage_spans, dtype=int).reshape(-1, 2)
    candidates, claim_rows = find_sentences(context, passages[:, 0].tolist()), np.flatnonzero(scored.is_claim)
    whole_context = [np.array([[0, len(context)]])] * len(claim_rows)
    excerpts = reading.chunked_context.excerpts if reading.chunked_context else whole_context
    claims = scored.claim_ranges
    records: list[tuple] = [(None,) * len(_EVIDENCE_DTYPES)] * len(scored.sentences)
    evidence_by_excerpt: dict[bytes, Ranges] = {}
    for index, (row, excerpt) in enumerate(zip(claim_rows, excerpts, strict=False)):
        if (key := excerpt.tobytes()) not in evidence_by_excerpt:
            evidence_by_excerpt[key] = _find_in_excerpt(model, example, claims, candidates, excerpt)
        for start, end in evidence_by_excerpt[key][index : index + 1]:
            passage = (passages[:, 1] > start).argmax() if len(passages) > 1 else None
            records[row] = (context[start:end], start, end, passage)
    return pd.DataFrame(records, columns=list(_EVIDENCE_DTYPES), dtype=object).astype(_EVIDENCE_DTYPES)


def _find_in_excerpt(
    model: HookedModel, example: Example, claims: Ranges, candidates: Ranges, excerpt: Ranges
) -> Ranges:
    """Return the evidence of each of `claims`, or no range if `excerpt` has none of `candidates`."""
    ranges = np.concatenate([np.arange(start, end) for start, end in excerpt]).searchsorted(candidates)
    is_included = ranges[:, 0] < ranges[:, 1]
    candidates, ranges = candidates[is_included], ranges[is_included]
    if len(candidates) < 2:
        return candidates.repeat(len(claims), axis=0)
    return candidates[find_evidence(model, select_excerpt(example, excerpt), claims, ranges)]


def get_evidence_heads(model: HookedModel) -> list[Head]:
    """The first call for a model runs it on two short texts."""
    if model not in _heads_by_model:
        _heads_by_model[model] = _select_evidence_heads(model)
    return _heads_by_model[model]


def _select_evidence_heads(model: HookedModel) -> list[Head]:
    """Return the heads whose attention to a claim's source most exceeds that to the other sentences."""
    layers = model.architecture.lookback_layers
    heads = [(layer, head) for layer in layers for head in range(model.n_heads)]
    margins = np.zeros(len(heads))
    for question, pairs in load_evidence_documents():
        for pair_count in range(len(pairs), 0, -1):
            claims, sources = zip(*pairs[:pair_count], strict=True)
            example = Example(question, " ".join(claims), " ".join(sorted(sources)))
            if len(model.prompt_encoder.encode([example])[0].ids) <= model.architecture.n_ctx:
                break
        sentences, candidates = find_sentences(example.answer), find_sentences(example.context or "")
        attention = _sum_attention(model, heads, example, sentences, candidates)
        source_indices = [sorted(sources).index(source) for source in sources]
        margins += 2 * attention[:, range(len(claims)), source_indices].sum(1) - attention.sum((1, 2))
    return [heads[index] for index in np.argsort(-margins, kind="stable")[:_HEAD_COUNT]]


def find_evidence(
    model: HookedModel, example: Example, sentences: Ranges, candidates: Ranges
) -> Int[np.ndarray, " sentence"]:
    """Return, for each answer sentence, the index of the candidate that the evidence heads attend to most.

    Args:
        sentences: The sentences of `example.answer`.
        candidates: The sentences of `example.context`.
    """
    return _sum_attention(model, get_evidence_heads(model), example, sentences, candidates).sum(0).argmax(1)


def _sum_attention(
    model: HookedModel, heads: list[Head], example: Example, sentences: Ranges, candidates: Ranges
) -> Float[np.ndarray, "head sentence candidate"]:
    view = model.inspect_attention(example, sorted({layer for layer, _ in heads}))
    keys, key_ends = view.locate_passage()
    rows = torch.stack([view.answer_rows[view.layers.index(layer), head][:, keys] for layer, head in heads])
    sentence_indices = torch.from_numpy(assign_to_sentences(view.tokens.offsets[:, 1], sentences))
    candidate_indices = torch.from_numpy(assign_to_sentences(key_ends, candidates))
    by_sentence = rows.new_zeros(len(heads), len(sentences), len(keys)).index_add_(1, sentence_indices, rows)
    totals = rows.new_zeros(len(heads), len(sentences), len(candidates))
    return totals.index_add_(2, candidate_indices, by_sentence).numpy()
