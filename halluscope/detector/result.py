"""One scored answer: its risk, token risks, attribution and figures."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from halluscope import plots
from halluscope.data import Example
from halluscope.data.sentences import Ranges
from halluscope.detector.attribution import (
    LatentExplanation,
    aggregate_contributions,
    attribute_logit,
    explain_latents,
    sort_by_contribution,
)
from halluscope.detector.calibration import Calibration
from halluscope.detector.detector import FittedDetector
from halluscope.detector.ensemble import PerToken, select_probe_values
from halluscope.detector.inputs import Reading, ScoredText, get_passage, get_scored_text, reduce_to_claims
from halluscope.detector.risk_model import TOKEN_COLUMNS
from halluscope.detector.sentences import build_evidence_table, build_sentence_table
from halluscope.errors import HalluscopeError
from halluscope.model import Last
from halluscope.model.view import AnswerAttention, AnswerSpan, Heads
from halluscope.plots import Figure, Labels
from halluscope.plots.sentences import render_sentences
from halluscope.plots.text import NAME_COLUMNS, format_latent_names, truncate_text
from halluscope.probes.base import get_middle_layers
from halluscope.probes.mlp import SPAN_KINDS
from halluscope.probes.protocols import SpanKindSource, require_probe
from halluscope.probes.spans import score_words

_TOKEN_SOURCE_NOTES = {
    "spans": "Token risks come from a probe trained on marked spans.",
    "attribution": "Token risks come from attribution, and are not calibrated.",
}
_CHUNK_NOTE = (
    "The context exceeds the model's context length, so it was read in {} overlapping chunks, "
    "and each sentence was scored against the part that supports it best."
)
_LATENT_KEY = ["dictionary", "latent"]


class _Source(NamedTuple):
    """What the tables of a result are derived from. `calibration` is the one that gave its logit."""

    detector: FittedDetector
    reading: Reading
    calibration: Calibration


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """One scored answer. It is immutable, and a pickled copy has every table but no detector.

    Attributes:
        decision: The first that applies of "refusal", "out_of_distribution", "flagged" and "clear".
        risk: The Risk Score, a calibrated probability that a claim is hallucinated. It is 0 without one.
        logit: The log-odds of `risk`.
        threshold: The risk above which this answer is flagged.
        answer: The user's text. `question` and `context` are its prompt.
        flagged: Whether `risk` exceeds `threshold` and the answer has a claim.
        familiar: Whether the input is in distribution. If not, the risk is unreliable.
        novelty: The distance from the training data; above 1 is out of distribution.
        ood_reason: A sentence that says why the input is out of distribution, or "".
        signals: Each probe's score, by name.
        token_source: "spans" if token risks were trained on annotated spans, else "attribution".
        chunks: The `[start, end)` ranges in which a context that is too long for the model was read.
        stopped: Whether `generate` stopped at the stop threshold. `reason` has the details.
        abstained: Whether `generate` declined to answer because of the prompt's risk.
    """

    decision: Literal["flagged", "clear", "refusal", "out_of_distribution"]
    risk: float
    logit: float
    threshold: float
    flagged: bool
    familiar: bool
    novelty: float
    ood_reason: str
    signals: dict[str, float]
    token_source: Literal["spans", "attribution"]
    chunks: list[list[int]]
    question: str
    answer: str
    context: str | None
    example: Example
    _source: _Source | None
    stopped: bool = False
    abstained: bool = False
    reason: str = ""

    @property
    def chunked(self) -> bool:
        """Whether the context was too long for the model, and was read in `chunks`."""
        return bool(self.chunks)

    @property
    def detector(self) -> FittedDetector:
        return self._get_source().detector

    @property
    def values(self) -> PerToken:
        return self._get_source().reading.values

    @cached_property
    def pieces(self) -> list[str]:
        return [self.answer[start:end] for start, end in self._offsets]

    @cached_property
    def attribution(self) -> pd.DataFrame:
        """Parts that sum to `logit`: the base, then by probe, feature, token, layer, head and latent."""
        detector, reading, calibration = self._get_source()
        table = attribute_logit(detector.ensemble, reading.values, detector.state.feature_means, calibration)
        positions = table.position.to_numpy(int, na_value=-1)
        table.insert(3, "token", pd.array(self.pieces, "str").take(positions, allow_fill=True))
        return table

    @cached_property
    def tokens(self) -> pd.DataFrame:
        """Each claim token's range in `answer`, risk and contribution, in total and by probe.

        Without trained token risks, the token with the largest contribution has the answer's risk.
        """
        positions = range(len(self.pieces))
        probes = self.attribution.probe.to_numpy()
        by_probe = {name: self._sum_by_token(probes == name) for name in self.signals}
        if probe := self.detector.select_token_risk_probe(self.example):
            risks = probe.compute_token_risks(select_probe_values(self.values, probe.name))
            risks = risks * self._scored.has_claim
        else:
            risks = self.risk * self._normalize_contributions()
        values = positions, self.pieces, *self._offsets.T, risks, sum(by_probe.values())
        return pd.DataFrame(dict(zip(TOKEN_COLUMNS, values, strict=True)) | by_probe)

    @cached_property
    def sentences(self) -> pd.DataFrame:
        """Each sentence's `[start, end)` range, text, kind and risk, and the context sentence it drew on.

        `evidence_start` and `evidence_end` index `context`, and `passage` indexes a list of passages.
        Finding the evidence runs one forward pass.
        """
        detector, reading, _ = self._get_source()
        detector.check_model()
        table = build_sentence_table(self._scored, self.risk, reading.offsets, self.tokens.risk.to_numpy())
        return table.join(build_evidence_table(detector.model, reading))

    @cached_property
    def span_threshold(self) -> float:
        """The minimum risk of a word in `spans`. By default it is infinite unless the answer is flagged."""
        _, word_risks = score_words(self._scored.text, self._text_offsets, self.tokens.risk.to_numpy())
        max_word_risk = float(word_risks.max())
        return self.detector.select_span_threshold(self.example, self.risk, max_word_risk, self.flagged)

    @property
    def spans(self) -> pd.DataFrame:
        """`spans_at(span_threshold)`."""
        return self.spans_at(self.span_threshold)

    def spans_at(self, threshold: float) -> pd.DataFrame:
        """Consecutive high-risk words: their `[start, end)` range, text, maximum risk and kind.

        `kind` is "contradiction" or "unsupported". It is missing without a passage, or if no probe can tell.

        Args:
            threshold: The minimum risk of a word in a span, which is that of its riskiest token.
        """
        spans = self._scored.find_spans(self._text_offsets, self.tokens.risk.to_numpy(), threshold)
        kinds = pd.array([self._classify_span(start, end) for start, end, _, _ in spans], "str")
        return pd.DataFrame(spans, columns=["start", "end", "text", "risk"]).assign(kind=kinds)

    @cached_property
    def red_flags(self) -> pd.DataFrame:
        """The significant red flags that are unusually active, by descending effect, at their peak tokens."""
        table = self.detector.find_fired_red_flags(self.values, self.pieces)
        return table if self._scored.has_claim else table[:0]

    def contributions(
        self, by: str = "probe", k: int | None = None, *, labels: Labels | None = None
    ) -> pd.DataFrame:
        """`attribution` summed by group: the base, the largest groups and the others. It sums to `logit`.

        Args:
            by: "probe", "feature", "token", "layer", "head" or "latent".
            k: The number of groups to list, or None for all.
            labels: Display names of latents, by index or by (dictionary, index).
        """
        return aggregate_contributions(self.attribution, by, k, labels, self._latent_descriptions)

    @cached_property
    def lookback(self) -> pd.DataFrame:
        """(layer, head) × token: the lookback ratios, by descending absolute contribution."""
        probe = require_probe(self.detector.lookback_probe, "lookback")
        table = probe.get_lookback_table(select_probe_values(self.values, probe.name))
        return sort_by_contribution(table, self.attribution[self.attribution.probe == probe.name])

    @cached_property
    def latents(self) -> pd.DataFrame:
        """(dictionary, latent) × token: the active latents, by descending absolute contribution."""
        key = require_probe(self.detector.red_flag_probe, "sae").name, "latents"
        labels = pd.DataFrame(self.detector.ensemble.features[key].labels)
        table = pd.DataFrame(self.values[key].T.numpy(), pd.MultiIndex.from_frame(labels[_LATENT_KEY]))
        return sort_by_contribution(table[table.any(axis=1)], self.attribution)

    def explain_latents(self, sae: Any, *, steps: int = 8) -> LatentExplanation:
        """Split `logit` over a dictionary's latents, through every probe that reads at or after its layer.

        Args:
            sae: One dictionary, in any form that `rank_latents` accepts.
            steps: The steps of integrated gradients. Each is a forward and a backward pass.
        """
        detector, _, calibration = self._get_source()
        detector.check_model()
        example, ensemble = reduce_to_claims(self.example), detector.ensemble
        return explain_latents(
            ensemble, calibration, example, self.pieces, self.logit, self.threshold, sae, steps
        )

    def attention(self, stretch: AnswerSpan = None, heads: Heads = None) -> pd.DataFrame:
        """The attention from part of the answer to each passage token. Runs one forward pass.

        Args:
            stretch: The part of the answer, as in `View.attention`. The default is all of it.
            heads: (layer, head) pairs. The default is the `lookback` probe's most predictive heads, or
                without that probe all heads of the middle layers.
        """
        view, heads = self._inspect_heads(heads)
        return view.attention(stretch, heads)

    def to_dict(self) -> dict[str, Any]:
        """The input, the scores, and the token, span, sentence and red-flag tables, as plain JSON values."""
        names = ["question", "answer", "context", "risk", "decision", "flagged", "familiar", "threshold"]
        names += ["logit", "novelty", "ood_reason", "signals", "token_source"]
        names += ["stopped", "abstained", "reason", "chunked", "chunks"]
        values = {name: getattr(self, name) for name in names}
        for name in ("tokens", "spans", "sentences", "red_flags"):
            values[name] = json.loads(getattr(self, name).to_json(orient="records", double_precision=15))
        return values

    @property
    def headline(self) -> str:
        """The decision, the risk and the threshold, in one line."""
        decision = self.decision.replace("_", " ").capitalize()
        action = ", stopped" * self.stopped + ", abstained" * self.abstained
        if not self._scored.has_claim:
            return f"{decision}{action}: the answer makes no claim"
        return f"{decision}{action}: risk {self.risk:.3f} (threshold {self.threshold:.3f})"

    def plot(self) -> Figure:
        """The tokens shaded by risk, a track for each probe, and the attribution waterfall."""
        notes = [_TOKEN_SOURCE_NOTES[self.token_source], f"Q: {truncate_text(self.question, 140)}"]
        if "".join(self.pieces) != self.answer:
            notes.append("Refusals, courtesies and thoughts are not scored, and not shown.")
        contributions = self.contributions()
        return plots.answer(self.tokens, contributions, self.threshold, self.headline, notes, self._warnings)

    def plot_waterfall(self, by: str = "probe", k: int = 12, *, labels: Labels | None = None) -> Figure:
        """A waterfall chart of `contributions`, with the same parameters."""
        contributions = self.contributions(by, k, labels=labels)
        return plots.waterfall(contributions, self.threshold, self.headline, self._warnings)

    def plot_lookback(self, k: int | None = 20) -> Figure:
        """A token × head heatmap.

        Args:
            k: The number of rows of `lookback` to show, or None for all heads in model order.
        """
        if k is None:
            return plots.lookback(self.lookback.sort_index(), self.pieces)
        return plots.lookback(self.lookback[:k], self.pieces, ["The heads that contribute most come first."])

    def plot_latents(self, k: int = 15, *, red_flags: bool = False, labels: Labels | None = None) -> Figure:
        """A token × latent heatmap.

        Args:
            k: The number of latents to show.
            red_flags: Take them from `red_flags` instead of `latents`.
            labels: Display names of latents, by index or by (dictionary, index).
        """
        rows = self.red_flags[_LATENT_KEY] if red_flags else self.latents.index.to_frame(index=False)
        rows = rows[:k].merge(self._latent_descriptions, how="left")
        table = self.latents.loc[pd.MultiIndex.from_frame(rows[_LATENT_KEY])]
        return plots.activations(table, self.pieces, format_latent_names(rows.to_dict("records"), labels))

    def plot_attention(self, stretch: AnswerSpan = None, heads: Heads = None) -> Figure:
        """A figure of `attention`, with the same parameters."""
        view, heads = self._inspect_heads(heads)
        return view.plot_attention(stretch, heads)

    def build_display_tokens(self) -> pd.DataFrame:
        """`answer` cut at the edges of tokens and spans: `start`, `token`, `risk`, and `marked` in a span."""
        token_indices, is_marked = np.full(len(self.answer), -1), np.zeros(len(self.answer), dtype=bool)
        for index, (start, end) in enumerate(self._offsets):
            token_indices[start:end] = index
        for start, end in self.spans[["start", "end"]].to_numpy():
            is_marked[start:end] = True
        risks, rows = np.r_[self.tokens.risk, 0], []  # Index -1 is text outside the claims.
        start = 0
        for (index, marked), run in groupby(zip(token_indices, is_marked, strict=True)):
            end = start + len(list(run))
            rows.append((start, self.answer[start:end], risks[index], marked))
            start = end
        return pd.DataFrame(rows, columns=["start", "token", "risk", "marked"])

    def __getstate__(self) -> dict[str, Any]:
        names = ["pieces", "attribution", "tokens", "sentences", "red_flags", "span_threshold"]
        names += ["_text_offsets", "_kind_risks", "_latent_descriptions"]
        if self._source and self.detector.lookback_probe:
            names += ["lookback"]
        if self._source and self.detector.red_flag_probe:
            names += ["latents"]
        return vars(self) | {name: getattr(self, name) for name in names} | {"_source": None}

    def __repr__(self) -> str:
        status = f"decision={self.decision!r}, risk={self.risk:.3f}"
        return f"Result({status}{', stopped=True' * self.stopped}, answer={self.answer!r})"

    def _repr_html_(self) -> str:
        tokens, notes = self.build_display_tokens(), []
        if self._scored.has_claim:
            span_note = " Risky spans are underlined." if tokens.marked.any() else ""
            notes.append(_TOKEN_SOURCE_NOTES[self.token_source] + span_note)
        if kinds := [f"“{s.text}”: {s.kind}" for s in self.spans.dropna(subset="kind").itertuples()]:
            notes.append(f"Marked {'; '.join(kinds)}.")
        if self.reason:
            notes.append(self.reason)
        if self.chunks:
            notes.append(_CHUNK_NOTE.format(len(self.chunks)))
        contributions = self.contributions() if self._scored.has_claim else None
        details = contributions, self.red_flags, render_sentences(self.sentences)
        return plots.render_answer(self.headline, self.question, tokens, notes, self._warnings, *details)

    def _get_source(self) -> _Source:
        if self._source is None:
            raise HalluscopeError("This requires the detector, which a pickled result omits. Score again.")
        return self._source

    @property
    def _scored(self) -> ScoredText:
        return get_scored_text(self.answer)

    @cached_property
    def _text_offsets(self) -> Ranges:
        return self._get_source().reading.offsets

    @cached_property
    def _offsets(self) -> Ranges:
        return self._scored.map_token_offsets(self._text_offsets)

    @cached_property
    def _kind_risks(self) -> Float[np.ndarray, "token kind"] | None:
        probe = self.detector.select_token_risk_probe(self.example)
        if probe and isinstance(probe, SpanKindSource) and get_passage(self.example):
            return probe.compute_kind_risks(select_probe_values(self.values, probe.name))
        return None

    def _classify_span(self, start: int, end: int) -> str | None:
        if self._kind_risks is None:
            return None
        is_in_span = (self._offsets[:, 0] < end) & (self._offsets[:, 1] > start)
        return SPAN_KINDS[self._kind_risks[is_in_span].sum(0).argmax()]

    @cached_property
    def _latent_descriptions(self) -> pd.DataFrame:
        probe = self.detector.red_flag_probe
        return probe.table.filter(NAME_COLUMNS) if probe else pd.DataFrame(columns=_LATENT_KEY)

    @property
    def _warnings(self) -> list[str]:
        return [] if self.familiar else [f"{self.ood_reason} Do not rely on the risk."]

    def _normalize_contributions(self) -> Float[np.ndarray, " token"]:
        """Token contributions, min-max scaled and squared.

        Last-token features are excluded, because they summarize the whole answer.
        """
        reducers = self.detector.ensemble.reducers
        last_token_keys = {key for key, reducer in reducers.items() if isinstance(reducer, Last)}
        keys = zip(self.attribution.probe.tolist(), self.attribution.feature.tolist(), strict=True)
        totals = self._sum_by_token(np.array([key not in last_token_keys for key in keys]))
        return ((totals - totals.min()) / np.ptp(totals)) ** 2 if np.ptp(totals) else np.ones(len(totals))

    def _sum_by_token(self, rows: Bool[np.ndarray, " part"]) -> Float[np.ndarray, " token"]:
        """Sum these rows of `attribution`. Those without a position fall into a bin that is dropped."""
        positions = self.attribution.position.to_numpy(int, na_value=-1)[rows] + 1
        contributions = self.attribution.contribution.to_numpy()[rows]
        return np.bincount(positions, contributions, len(self.pieces) + 1)[1:].astype(float)

    def _inspect_heads(self, heads: Heads) -> tuple[AnswerAttention, Heads]:
        model = self.detector.model
        self.detector.check_model()
        if heads is None and self.detector.lookback_probe:
            heads = self.detector.lookback_probe.select_grounding_heads()
        elif heads is None:
            layers = model.architecture.find_attention_layers(get_middle_layers(model))
            heads = list(product(layers, range(model.n_heads)))
        return model.inspect_attention(self.example, sorted({layer for layer, _ in heads})), heads


def create_result(detector: FittedDetector, reading: Reading, is_stopping: bool = False) -> Result:
    example, chunked_context = reading.example, reading.chunked_context
    batch = detector.predict(detector.ensemble.reduce_answer(reading.values), [example], is_stopping)
    return Result(
        decision=batch.decision.item(),
        risk=batch.risk.item(),
        logit=batch.logit.item(),
        threshold=batch.threshold.item(),
        flagged=batch.is_flagged.item(),
        familiar=batch.is_familiar.item(),
        novelty=batch.novelty.item(),
        ood_reason=batch.ood_reasons[0],
        signals={name: score.item() for name, score in batch.probe_scores.items()},
        token_source="spans" if detector.select_token_risk_probe(example) else "attribution",
        chunks=chunked_context.chunks.tolist() if chunked_context else [],
        question=example.question,
        answer=example.answer,
        context=example.context,
        example=example,
        _source=_Source(detector, reading, batch.calibrations[0]),
    )
