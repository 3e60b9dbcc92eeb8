"""Decodes answers token by token on the prefix tree, and exposes each new token's signals."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float
from torch import Tensor

from halluscope.errors import HalluscopeError
from halluscope.model.engine.batching import (
    get_pass_budget,
    move_to_device,
)
from halluscope.model.engine.prefix_tree import NodePath
from halluscope.model.engine.session import Session, estimate_bytes_per_token
from halluscope.model.engine.traversal import traverse
from halluscope.model.hooked_model import HookedModel
from halluscope.model.hooks import Hook
from halluscope.model.sampling import Sampler, TokenSelector
from halluscope.model.signals import Signal
from halluscope.model.tokens import ANSWER, CUE, UNGROUNDED, Tokens

MAX_THOUGHT_TOKENS = 1024  # a think block is then closed, and the answer follows
_DECODING_CONTEXT = 6  # earlier tokens that are decoded with a new one, to settle its spacing
_MAX_PADDING_TOKENS = 2  # blank tokens between a think block and the answer
_FINAL = Signal("final")


@dataclass(frozen=True)
class DecodingState:
    """An answer so far. `pieces` has each token's text; one that ends inside a character has none yet."""

    prompt: Tokens
    sampler: Sampler
    path: NodePath
    ids: tuple[int, ...] = ()
    pieces: tuple[str, ...] = ()
    log_prob: float = 0.0
    phase: Literal["start", "thoughts", "after_thoughts", "answer", "last_token", "ended"] = "start"
    thought_ids: tuple[int, ...] = ()

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def ended(self) -> bool:
        return self.phase == "ended"


class BatchDecoder:
    """Extends answers together. Each prompt is prefilled once, and equal continuations share their nodes.

    Args:
        signals: What `gather` can read. Those under an intervention get a session that follows along.
        edits: Hooks under which the model generates.
    """

    def __init__(
        self,
        model: HookedModel,
        prompts: Sequence[Tokens],
        max_new_tokens: int,
        signals: Sequence[Signal] = (),
        edits: Sequence[tuple[str, Hook]] = (),
    ) -> None:
        if max_new_tokens < 1:
            raise HalluscopeError(f"max_new_tokens must be at least 1, got {max_new_tokens}.")
        backend, self._model, self._max_new_tokens = model.backend, model, max_new_tokens
        self._prompts, self._has_signals = prompts, bool(signals)
        self._end_ids = backend.get_end_token_ids()
        self._think_start, self._think_end = model.prompt_encoder.think_ids
        self._prompt_length = max(len(prompt.ids) for prompt in prompts)
        self._selectors: dict[Sampler, TokenSelector] = {}
        hooks = {
            signal.intervention: [*edits, *getattr(signal.intervention, "hooks", ())]
            for signal in [_FINAL, *signals]
        }
        max_length = self._prompt_length + max_new_tokens
        hook_names = [name for pairs in hooks.values() for name, _ in pairs]
        layout = backend.select_layout([max_length], hook_names)[max_length]
        self.sessions = {
            intervention: Session(
                backend,
                [s for s in [_FINAL, *signals] if s.intervention == intervention],
                layout,
                pairs,
                for_generation=True,
            )
            for intervention, pairs in hooks.items()
        }
        self._is_single = layout == "single"
        budget = model.batch_tokens or get_pass_budget(
            backend.device, estimate_bytes_per_token(backend, signals)
        )
        self._prompt_paths = {
            index: path
            for finished in traverse(list(self.sessions.values()), prompts, budget, prune=False)
            for index, path in finished.items()
        }

    def start(self, prompt_index: int, sampler: Sampler) -> DecodingState:
        return DecodingState(self._prompts[prompt_index], sampler, self._prompt_paths[prompt_index])

    def extend(self, states: Sequence[DecodingState]) -> list[DecodingState]:
        """Return each answer with one more token, or marked as ended. Thoughts are skipped over."""
        states = [
            copy.replace(state, phase="ended") if state.phase == "last_token" else state for state in states
        ]
        lengths = [len(state.ids) for state in states]
        while active := [
            i for i, state in enumerate(states) if not state.ended and len(state.ids) == lengths[i]
        ]:
            for index, state in zip(active, self._step([states[i] for i in active]), strict=True):
                states[index] = state
        return states

    def gather(self, signal: Signal, states: Sequence[DecodingState]) -> Float[Tensor, "state layer unit"]:
        """Return a signal at each answer's newest token."""
        is_answer = signal.position == "answer"
        nodes = [state.path[-1 if is_answer else len(state.prompt.ids) - 1] for state in states]
        return self.sessions[signal.intervention].gather(signal, np.array(nodes)).cpu()

    def prune(self, states: Sequence[DecodingState]) -> None:
        """Drop the nodes that none of these answers needs."""
        for session in self.sessions.values():
            session.prune([state.path for state in states])

    def _step(self, states: Sequence[DecodingState]) -> list[DecodingState]:
        session = self.sessions[None]
        tips, rows = np.unique([state.path[-1] for state in states], return_inverse=True)
        logits, token_ids = session.compute_logits(tips), np.zeros(len(states), dtype=np.int64)
        by_sampler = defaultdict(list)
        for index, state in enumerate(states):
            by_sampler[state.sampler].append(index)
        for sampler, indices in by_sampler.items():
            members = [states[index] for index in indices]
            bans = [
                (row, token_id)
                for row, state in enumerate(members)
                for token_id in self._get_banned_ids(state)
            ]
            token_ids[indices] = self._get_selector(sampler).select(
                logits[move_to_device(rows[indices], logits.device)],
                np.array(bans, dtype=np.int64).reshape(-1, 2).T,
                [(state.prompt.ids, state.thought_ids + state.ids) for state in members],
            )
        device_rows = move_to_device(rows, logits.device)
        log_probs = (
            logits[device_rows, move_to_device(token_ids, logits.device)] - logits.logsumexp(-1)[device_rows]
        )
        children: dict[tuple[int, int], NodePath] = {}
        extended = [
            self._append(state, token_id, log_prob, children)
            for state, token_id, log_prob in zip(states, token_ids.tolist(), log_probs.tolist(), strict=True)
        ]
        self._run()
        return extended

    def _get_selector(self, sampler: Sampler) -> TokenSelector:
        if sampler not in self._selectors:
            backend = self.sessions[None].backend
            self._selectors[sampler] = TokenSelector(
                sampler, backend.generating_model, self._prompt_length, backend.device
            )
        return self._selectors[sampler]

    def _get_banned_ids(self, state: DecodingState) -> list[int]:
        """An answer is never empty, and holds no think block. Only one may precede it."""
        allowed = {"start": self._think_start, "thoughts": self._think_end}.get(state.phase)
        markers = [] if None in (self._think_start, self._think_end) else [self._think_start, self._think_end]
        return [i for i in (*markers, *(() if state.phase == "answer" else self._end_ids)) if i != allowed]

    def _append(
        self, state: DecodingState, token_id: int, log_prob: float, children: dict[tuple[int, int], NodePath]
    ) -> DecodingState:
        def add_node(token_id: int, role: int) -> NodePath:
            key = (state.path[-1], token_id)
            if key not in children:
                for session in self.sessions.values():  # all sessions number their nodes alike
                    children[key] = session.tree.add(state.path, [token_id], [role])
                if self._is_single:
                    self._run()
            return children[key]

        if token_id in self._end_ids:
            return copy.replace(state, phase="ended")
        piece = self._decode_piece(state, token_id)
        free_tokens = self._model.architecture.n_ctx - len(state.path) - self._max_new_tokens
        if state.phase == "thoughts" and (
            len(state.thought_ids) >= MAX_THOUGHT_TOKENS or free_tokens <= _MAX_PADDING_TOKENS + 1
        ):
            token_id = self._think_end
        is_opening = (
            state.phase == "start"
            and not state.ids
            and token_id == self._think_start
            and free_tokens > _MAX_PADDING_TOKENS + 1
        )
        is_padding = (
            state.phase == "after_thoughts"
            and piece.isspace()
            and self._think_end in state.thought_ids[-_MAX_PADDING_TOKENS:]
        )
        if is_opening or is_padding or state.phase == "thoughts":
            is_thought = state.phase == "thoughts" and token_id != self._think_end
            return copy.replace(
                state,
                path=add_node(token_id, UNGROUNDED if is_thought else CUE),
                thought_ids=(*state.thought_ids, token_id),
                phase="thoughts" if is_opening or is_thought else "after_thoughts",
            )

        is_last = len(state.ids) + 1 == self._max_new_tokens
        # Without a chat template a turn is a line, and what follows is the model's own next question.
        line, newline, _ = piece.partition("\n")
        if self._model.template != "chat" and newline and (state.phase == "answer" or line.strip()):
            if not line.strip():
                return copy.replace(state, phase="ended")
            line_ids = self._model.tokenizer.encode(line, add_special_tokens=False)
            token_id, piece, is_last = line_ids[0] if len(line_ids) == 1 else token_id, line, True
        has_text = state.phase == "answer" or bool(piece.strip())
        return DecodingState(
            state.prompt,
            state.sampler,
            add_node(token_id, ANSWER) if self._has_signals or not is_last else state.path,
            (*state.ids, token_id),
            (*state.pieces, piece),
            state.log_prob + log_prob,
            "last_token" if is_last else "answer" if has_text else state.phase,
            state.thought_ids,
        )

    def _decode_piece(self, state: DecodingState, token_id: int) -> str:
        """Decode only the last few tokens. The first piece loses the space that separates it from the cue."""
        decode, start = self._model.prompt_encoder.decode, max(0, len(state.ids) - _DECODING_CONTEXT)
        recent = state.ids[start:]
        known = decode(recent).rstrip("\ufffd") if recent else ""
        piece = decode((*recent, token_id)).rstrip("\ufffd")[len(known) :]
        return piece if state.ids else piece.removeprefix(" ")

    def _run(self) -> None:
        for session in self.sessions.values():
            session.run()
