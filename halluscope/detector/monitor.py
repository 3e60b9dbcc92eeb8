"""Scores an answer as the model generates it, and acts on the risk."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args

import numpy as np
import pandas as pd
import torch

from halluscope.data import Example, is_refusal
from halluscope.detector.detector import FittedDetector
from halluscope.detector.ensemble import PerToken, ReducerStates, select_token
from halluscope.detector.result import Result
from halluscope.detector.scoring import compute_result
from halluscope.detector.stopping import MIN_TOKENS_BEFORE_STOP
from halluscope.errors import HalluscopeError
from halluscope.model.decoding import BatchDecoder, DecodingState
from halluscope.model.hooks import Hook
from halluscope.model.sampling import Sampler

OnRisk = Literal["flag", "stop", "resample", "abstain"]
Pick = Literal["risk", "likelihood"]
ABSTENTION = "I don't know."


@dataclass(frozen=True, eq=False)
class Step:
    """One generated token.

    Attributes:
        text: The token's text. It is empty if the token ends inside a character.
        token_id: The token's index in the vocabulary.
        position: The token's index in the answer.
        risk: The Risk Score of the answer so far.
        token_risk: The risk of this token alone.
        signals: Each probe's score of this token alone.
    """

    text: str
    token_id: int
    position: int
    risk: float
    token_risk: float
    signals: dict[str, float]
    evidence: float = field(repr=False)
    values: PerToken = field(repr=False)
    detector: FittedDetector = field(repr=False)

    @cached_property
    def red_flags(self) -> pd.DataFrame:
        """The red flags that fired on this token."""
        return self.detector.find_fired_red_flags(self.values, [self.text]).assign(position=self.position)


@dataclass(frozen=True)
class _Branch:
    decoding: DecodingState
    reducer_states: ReducerStates
    steps: tuple[Step, ...] = ()


class Monitor:
    """Hooks are on the model only during a forward pass, so a stream can be abandoned at any point.

    Args:
        example: The question. Its answer is ignored.
        edits: Hooks under which the model generates.
    """

    def __init__(
        self,
        detector: FittedDetector,
        example: Example,
        max_new_tokens: int,
        sampler: Sampler,
        edits: Sequence[tuple[str, Hook]] = (),
    ) -> None:
        self._detector, self._example = detector.select_variant(example), example
        prompts = detector.model.encode_prompts([example], max_new_tokens)
        self._decoder = BatchDecoder(
            detector.model, prompts, max_new_tokens, detector.ensemble.signals, edits
        )
        self._root = _Branch(self._decoder.start(0, sampler), {})

    def stream(self) -> Iterator[Step]:
        (branch,) = self._extend([self._root])
        while not branch.decoding.ended:
            yield branch.steps[-1]
            (branch,) = self._extend([branch])

    def stream_best_chunks(self, chunks: int, chunk_tokens: int, pick: Pick) -> Iterator[Step]:
        """Sample several chunks in one batch, keep the best, and continue from it."""
        best = self._root
        while not best.decoding.ended:
            branches, step_count = [best] * chunks, len(best.steps)
            for _ in range(chunk_tokens):
                branches = self._extend(branches)
            if pick == "risk":
                best = min(branches, key=lambda branch: branch.steps[-1].evidence)
            else:
                best = max(branches, key=lambda branch: branch.decoding.log_prob / len(branch.steps))
            self._decoder.prune([best.decoding])
            yield from best.steps[step_count:]

    def collect_result(
        self, steps: Iterator[Step], stop: bool, on_step: Callable[[Step], object] | None
    ) -> Result:
        """Consume `steps` to their end or, with `stop`, until the evidence exceeds the stop threshold."""
        stop_threshold, consumed = self._detector.stop_threshold if stop else np.inf, []
        for step in steps:
            consumed.append(step)
            if on_step:
                on_step(step)
            is_risky = len(consumed) >= MIN_TOKENS_BEFORE_STOP and step.evidence > stop_threshold
            if is_risky and not is_refusal("".join(step.text for step in consumed)):
                break
        result = build_result(self._example, consumed)
        if consumed[-1].evidence > stop_threshold and result.decision != "refusal":
            result.decision = "flagged" if result.familiar else "out_of_distribution"
            result.stopped, result.flagged, result.reason = True, True, self._explain_stop(result)
        return result

    @torch.no_grad()
    def _extend(self, branches: Sequence[_Branch]) -> list[_Branch]:
        detector, ensemble = self._detector, self._detector.ensemble
        states = self._decoder.extend([branch.decoding for branch in branches])
        extended = [
            copy.replace(branch, decoding=state) for branch, state in zip(branches, states, strict=True)
        ]
        active = [index for index, state in enumerate(states) if not state.ended]
        if not active:
            return extended
        active_states = [states[index] for index in active]
        values = ensemble.compute_token_values(
            {s: self._decoder.gather(s, active_states) for s in ensemble.signals}
        )
        tokens = [select_token(values, row) for row in range(len(active))]
        answer_states = [
            ensemble.update_states(branches[index].reducer_states, token)
            for index, token in zip(active, tokens, strict=True)
        ]
        token_states = [ensemble.update_states({}, token) for token in tokens]
        scores = detector.score_features(ensemble.reduce_states([*answer_states, *token_states]))
        risks, token_risks = np.split(scores.risk, 2)
        if detector.token_risk_probe:
            token_risks = detector.compute_token_risks(values, smooth=False)
        for row, index in enumerate(active):
            step = Step(
                text=states[index].pieces[-1],
                token_id=states[index].ids[-1],
                position=len(branches[index].steps),
                risk=float(risks[row]),
                token_risk=float(token_risks[row]),
                signals={
                    name: float(column[len(active) + row]) for name, column in scores.probe_scores.items()
                },
                evidence=float(scores.evidence[row]),
                values=tokens[row],
                detector=detector,
            )
            extended[index] = _Branch(states[index], answer_states[row], (*branches[index].steps, step))
        return extended

    def _explain_stop(self, result: Result) -> str:
        detector = self._detector
        by_probe = result.contributions().set_index("part").contribution.drop("base")
        return (
            f"Stopped at token {len(result.pieces)}, {result.pieces[-1]!r}: the risk of {result.risk:.3f} "
            f"exceeded the stop threshold of "
            f"{detector.calibration.compute_risk(detector.stop_threshold):.3f}, which "
            f"{detector.false_alarm_rate:.0%} of truthful answers reach. "
            f"The {by_probe.idxmax()} probe contributed most."
        )


def build_result(prompt: Example, steps: Sequence[Step]) -> Result:
    """Return the result of the answer that `steps` generated, without a forward pass."""
    values = {key: torch.cat([step.values[key] for step in steps]) for key in steps[0].values}
    pieces = [step.text for step in steps]
    return Result(steps[0].detector, copy.replace(prompt, answer="".join(pieces)), pieces, values)


def abstain_if_risky(detector: FittedDetector, prompt: Example) -> Result | None:
    """Return the result of a refusal if the prompt's risk exceeds the prompt threshold."""
    risk, threshold = detector.score_prompt(prompt), detector.prompt_threshold
    if risk <= threshold:
        return None
    result = compute_result(detector, copy.replace(prompt, answer=ABSTENTION))
    result.abstained = True
    result.reason = f"Abstained: the prompt's risk of {risk:.3f} exceeded the threshold of {threshold:.3f}."
    return result


def check_generation_options(
    on_risk: str, pick: str = "risk", chunks: int = 1, chunk_tokens: int = 1
) -> None:
    if on_risk not in get_args(OnRisk):
        raise HalluscopeError(f"Unknown on_risk {on_risk!r}. Choose from {', '.join(get_args(OnRisk))}.")
    if pick not in get_args(Pick):
        raise HalluscopeError(f"Unknown pick {pick!r}. Choose from {', '.join(get_args(Pick))}.")
    for name, value in {"chunks": chunks, "chunk_tokens": chunk_tokens}.items():
        if value < 1:
            raise HalluscopeError(f"{name} must be at least 1, got {value}.")
