"""Scores an answer as the model generates it, and acts on the risk."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import islice, tee
from typing import Literal, get_args

import numpy as np
import pandas as pd
import torch

from halluscope.data import Example
from halluscope.data.sentences import Ranges
from halluscope.detector.detector import FittedDetector
from halluscope.detector.ensemble import PerToken, ReducerStates, select_probe_values, select_token
from halluscope.detector.inputs import Reading, get_scored_text, reduce_to_claims
from halluscope.detector.result import Result, create_result
from halluscope.detector.scoring import compute_result
from halluscope.errors import InputError
from halluscope.model import Tokens
from halluscope.model.generation import BatchDecoder, DecodingState
from halluscope.model.hooks import Hook
from halluscope.model.sampling import Sampler

OnRisk = Literal["flag", "stop", "resample", "abstain"]
Pick = Literal["risk", "likelihood"]
ABSTENTION = "I don't know."
MIN_TOKENS_BEFORE_STOP = 3  # The stop threshold applies from this many tokens of claims, or at the end.
_MIN_RED_FLAG_LENGTH = 32  # The answer's length is not known yet, and a short one has lower thresholds.
_MAX_LOOKAHEAD_TOKENS = 32  # Generated after a stop, and discarded, to determine the sentence's kind.


@dataclass(frozen=True)
class _ScoredPrefix:
    """The `ScoredText` of an answer so far. `decoding` has its token ids, and `tokens` their values."""

    example: Example
    decoding: DecodingState
    offsets: Ranges
    tokens: tuple[PerToken, ...]
    reducer_states: ReducerStates


@dataclass(frozen=True, eq=False)
class Step:
    """One generated token.

    Attributes:
        text: The token's text. It is empty if the token ends inside a character.
        token_id: The token's index in the vocabulary.
        position: The token's index in the answer.
        risk: The Risk Score of the answer so far.
        token_risk: The risk of this token alone. It is 0 outside a claim.
        signals: Each probe's score of this token alone.
    """

    text: str
    token_id: int
    position: int
    risk: float
    token_risk: float
    signals: dict[str, float]
    raw_logit: float = field(repr=False)
    values: PerToken = field(repr=False)
    _is_flagged: bool = field(repr=False)
    _is_in_claim: bool = field(repr=False)
    _prefix: _ScoredPrefix = field(repr=False)
    _detector: FittedDetector = field(repr=False)

    @cached_property
    def red_flags(self) -> pd.DataFrame:
        """The red flags that fired on this token."""
        length = max(self.position + 1, _MIN_RED_FLAG_LENGTH)
        table = self._detector.find_fired_red_flags(self.values, [self.text], length)
        return table.assign(position=self.position) if self._is_in_claim else table[:0]

    def build_result(self, *, is_stopping: bool = False) -> Result:
        """The result of the answer so far, without a forward pass.

        Args:
            is_stopping: Flag at the stop threshold.
        """
        prefix, values = self._prefix, _concatenate_tokens(self._prefix.tokens)
        return create_result(self._detector, Reading(prefix.example, prefix.offsets, values), is_stopping)


@dataclass(frozen=True)
class _Branch:
    decoding: DecodingState
    steps: tuple[Step, ...] = ()


class Monitor:
    """Hooks are on the model only during a forward pass, so a stream can be abandoned at any point.

    Args:
        example: The question. Its answer is ignored.
        edits: Hooks under which the model generates.
        is_stopping: Whether `collect_result` stops at the stop threshold.
    """

    def __init__(
        self,
        detector: FittedDetector,
        example: Example,
        max_new_tokens: int,
        sampler: Sampler,
        edits: Sequence[tuple[str, Hook]] = (),
        is_stopping: bool = False,
    ) -> None:
        detector.check_inputs([example], answered=False)
        self._detector, self._example, self._is_stopping = detector, example, is_stopping
        model = detector.model
        prompts = model.encode_prompts([example], max_new_tokens)
        self._decoder = BatchDecoder(model, prompts, max_new_tokens, detector.ensemble.signals, edits)
        self._root = _Branch(self._decoder.start(0, sampler))

    def stream(self) -> Iterator[Step]:
        (branch,) = self._extend([self._root])
        while not branch.decoding.ended:
            yield branch.steps[-1]
            (branch,) = self._extend([branch])

    def resample(self, candidate_count: int, candidate_length: int, pick: Pick) -> Iterator[Step]:
        """Sample several continuations in one batch, keep the best, and continue from it."""
        best = self._root
        while not best.decoding.ended:
            branches, step_count = [best] * candidate_count, len(best.steps)
            for _ in range(candidate_length):
                branches = self._extend(branches)
            if pick == "risk":
                best = min(branches, key=lambda branch: branch.steps[-1].raw_logit)
            else:
                best = max(branches, key=lambda branch: branch.decoding.log_prob / len(branch.steps))
            self._decoder.prune([best.decoding, best.steps[-1]._prefix.decoding])
            yield from best.steps[step_count:]

    def collect_result(self, steps: Iterator[Step], on_step: Callable[[Step], object] | None) -> Result:
        """Consume `steps` to their end or, with `is_stopping`, until a claim exceeds the stop threshold."""
        (steps,) = tee(steps, 1)
        for step in steps:
            if on_step:
                on_step(step)
            is_risky = step._is_flagged and len(step._prefix.tokens) >= MIN_TOKENS_BEFORE_STOP
            if self._is_stopping and is_risky and _is_part_of_claim(step, lookahead=tee(steps, 1)[0]):
                break
        if not (self._is_stopping and step._is_flagged):
            return step.build_result()
        result = step.build_result(is_stopping=True)
        by_probe = result.contributions().set_index("part").contribution.drop("base")
        reason = (
            f"Stopped at token {step.position + 1}, {step.text!r}: the risk of {result.risk:.3f} exceeded "
            f"the stop threshold of {result.threshold:.3f}, which {self._detector.false_alarm_rate:.0%} of "
            f"truthful answers reach. The {by_probe.idxmax()} probe contributed most."
        )
        return copy.replace(result, stopped=True, reason=reason)

    @torch.no_grad()
    def _extend(self, branches: Sequence[_Branch]) -> list[_Branch]:
        detector, ensemble = self._detector, self._detector.ensemble
        states = self._decoder.extend([branch.decoding for branch in branches])
        extended = [_Branch(state, branch.steps) for branch, state in zip(branches, states, strict=True)]
        active = {index: branch for index, branch in enumerate(extended) if not branch.decoding.ended}
        if not active:
            return extended
        tokens = self._read_last_tokens([branch.decoding for branch in active.values()])
        examples = [copy.replace(self._example, answer=b.decoding.text, spans=None) for b in active.values()]
        texts = detector.model.encode_many(list(map(reduce_to_claims, examples)))
        prefixes = list(map(self._read_prefix, active.values(), examples, texts, tokens, strict=True))
        # The first half of the rows are the answers so far, and the second their last tokens alone.
        reducer_states = [prefix.reducer_states for prefix in prefixes]
        reducer_states += [ensemble.update_states({}, token) for token in tokens]
        batch = detector.predict(ensemble.reduce_states(reducer_states), examples * 2, self._is_stopping)
        for row, (index, branch) in enumerate(active.items()):
            state, token_row = branch.decoding, len(active) + row
            is_in_claim = get_scored_text(state.text).contains_claim_at(len(state.text.rstrip()) - 1)
            token_risk = batch.risk[token_row]
            if probe := detector.select_token_risk_probe(examples[row]):
                values = select_probe_values(tokens[row], probe.name)
                (token_risk,) = probe.compute_token_risks(values, smooth=False)
            step = Step(
                text=state.pieces[-1],
                token_id=state.ids[-1],
                position=len(branch.steps),
                risk=float(batch.risk[row]),
                token_risk=float(token_risk) if is_in_claim else 0.0,
                signals={name: float(column[token_row]) for name, column in batch.probe_scores.items()},
                raw_logit=float(batch.raw_logit[row]),
                values=tokens[row],
                _is_flagged=bool(batch.is_flagged[row]),
                _is_in_claim=is_in_claim,
                _prefix=prefixes[row],
                _detector=detector,
            )
            extended[index] = _Branch(state, (*branch.steps, step))
        return extended

    def _read_prefix(
        self, branch: _Branch, example: Example, text: Tokens, last_token: PerToken
    ) -> _ScoredPrefix:
        """Read `text` as `score` would. Only its tokens that were not generated cost a forward pass."""
        previous = branch.steps[-1]._prefix if branch.steps else None
        known = [branch.decoding, previous.decoding] if previous else [branch.decoding]
        state = self._decoder.force_tokens(text.ids[text.answer_start :].tolist(), known)
        prompt_length = len(state.prompt.ids)
        kept_count = int(np.isin(state.path[prompt_length:], previous.decoding.path).sum()) if previous else 0
        ends = range(prompt_length + kept_count + 1, len(state.path) + 1)
        if len(ends) == 1 and state.path[-1] == branch.decoding.path[-1]:
            added = [last_token]
        else:
            added = self._read_last_tokens([copy.replace(state, path=state.path[:end]) for end in ends])
        tokens = (*(previous.tokens[:kept_count] if previous else ()), *added)
        update_states = self._detector.ensemble.update_states
        if previous and kept_count == len(previous.tokens):
            reducer_states = reduce(update_states, added, previous.reducer_states)
        else:
            reducer_states = update_states({}, _concatenate_tokens(tokens))
        return _ScoredPrefix(example, state, text.offsets, tokens, reducer_states)

    def _read_last_tokens(self, states: Sequence[DecodingState]) -> list[PerToken]:
        if not states:
            return []
        ensemble = self._detector.ensemble
        values = ensemble.compute_token_values({s: self._decoder.gather(s, states) for s in ensemble.signals})
        return [select_token(values, row) for row in range(len(states))]


def _concatenate_tokens(tokens: Sequence[PerToken]) -> PerToken:
    return {key: torch.cat([token[key] for token in tokens]) for key in tokens[0]}


def _is_part_of_claim(step: Step, lookahead: Iterator[Step]) -> bool:
    """Classify the sentence of `step` once it is complete, since a refusal's first words resemble a claim."""
    if not step._is_in_claim:
        return False
    scored = get_scored_text(answer := step._prefix.example.answer)
    for later in islice(lookahead, _MAX_LOOKAHEAD_TOKENS):
        scored = get_scored_text(later._prefix.example.answer)
        if any(start >= len(answer) for start, _, _ in scored.sentences):
            break
    return scored.contains_claim_at(len(answer.rstrip()) - 1)


def abstain_if_risky(detector: FittedDetector, prompt: Example) -> Result | None:
    """Return the result of a refusal if the prompt's risk exceeds the prompt threshold."""
    risk = detector.score_prompt(prompt)
    if risk <= (threshold := detector.prompt_scorer.compute_threshold(detector.false_alarm_rate)):
        return None
    reason = f"Abstained: the prompt's risk of {risk:.3f} exceeded the threshold of {threshold:.3f}."
    result = compute_result(detector, copy.replace(prompt, answer=ABSTENTION, spans=None))
    return copy.replace(result, abstained=True, reason=reason)


def check_generation_options(
    on_risk: str, pick: str = "risk", chunks: int = 1, chunk_tokens: int = 1
) -> None:
    if on_risk not in get_args(OnRisk):
        raise InputError(f"Unknown on_risk {on_risk!r}. Choose from {', '.join(get_args(OnRisk))}.")
    if pick not in get_args(Pick):
        raise InputError(f"Unknown pick {pick!r}. Choose from {', '.join(get_args(Pick))}.")
    for name, value in {"chunks": chunks, "chunk_tokens": chunk_tokens}.items():
        if value < 1:
            raise InputError(f"{name} must be at least 1, got {value}.")
