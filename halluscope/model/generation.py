"""Generates answers in batches, token by token on the prefix tree, and exposes each new token's signals."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Literal

import numpy as np
from jaxtyping import Float
from torch import Tensor

from halluscope.data import Example
from halluscope.errors import InputError
from halluscope.model.engine import batching
from halluscope.model.engine.batching import move_to_device, plan_batches, retry_with_half_budget
from halluscope.model.engine.features import ShardBuilder, get_required_tensors, merge_columns
from halluscope.model.engine.prefix_tree import NodePath
from halluscope.model.engine.session import Session, estimate_bytes_per_token, get_default_budget, traverse
from halluscope.model.hooked_model import HookedModel
from halluscope.model.hooks import Hooks, Intervention
from halluscope.model.sampling import Sampler, TokenSelector
from halluscope.model.signals import Feature, Signal, group_by_intervention
from halluscope.model.templates import THINK_END, THINK_START
from halluscope.model.tokens import ANSWER, UNGROUNDED, Tokens
from halluscope.progress import track_progress

MAX_THOUGHT_TOKENS = 1024  # a think block is then closed, and the answer follows
_DECODING_CONTEXT = 6  # earlier tokens that are decoded with a new one, to settle its spacing
_MAX_PADDING_TOKENS = 2  # blank tokens between a think block and the answer
_MAX_MARKER_TOKENS = len(THINK_END)  # a marker may be ordinary text, of one token for each character
_FINAL = Signal("final")


@dataclass(frozen=True)
class DecodingState:
    """An answer so far.

    Attributes:
        pieces: Each token's text. One that ends inside a character has none yet.
        forced_ids: The next tokens, which are not sampled.
    """

    prompt: Tokens
    sampler: Sampler
    path: NodePath
    ids: tuple[int, ...] = ()
    pieces: tuple[str, ...] = ()
    log_prob: float = 0.0
    phase: Literal["start", "thoughts", "after_thoughts", "answer", "last_token", "ended"] = "start"
    thought_ids: tuple[int, ...] = ()
    forced_ids: tuple[int, ...] = ()

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def ended(self) -> bool:
        return self.phase == "ended"


class BatchDecoder:
    """Extends answers together. Each prompt is prefilled once, and equal continuations share their nodes.

    Args:
        signals: What `gather` can read. Those under an intervention get a separate session.
        edits: Hooks under which the model generates.
    """

    def __init__(
        self,
        model: HookedModel,
        prompts: Sequence[Tokens],
        max_new_tokens: int,
        signals: Sequence[Signal] = (),
        edits: Hooks = (),
    ) -> None:
        if max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1, got {max_new_tokens}.")
        backend, self._model, self._max_new_tokens = model.backend, model, max_new_tokens
        self._prompts, self._has_signals = prompts, bool(signals)
        self._end_ids = backend.get_end_token_ids()
        self._encoder = model.prompt_encoder
        self._marker_ids = {m: tuple(self._encoder.tokenize(m)) for m in (THINK_START, THINK_END)}
        self._prompt_length = max(len(prompt.ids) for prompt in prompts)
        self._selectors: dict[Sampler, TokenSelector] = {}
        groups = group_by_intervention([_FINAL, *signals])
        hooks = {key: [*edits, *(key.hooks if key else ())] for key in groups}
        max_length = self._prompt_length + max_new_tokens
        layout = backend.select_layout([max_length], [*pairs for pairs in hooks.values()])[max_length]
        self._is_single, (_, prefixes) = layout == "single", model.get_caches(keep=False)
        self.sessions: dict[Intervention | None, Session] = {}

        def prefill(budget: int) -> dict[int, NodePath]:
            for key, group in groups.items():
                self.sessions[key] = Session(backend, group, layout, hooks[key], for_generation=True)
            passes = traverse(list(self.sessions.values()), prompts, budget, prefixes, prune=False)
            return {**finished for finished in passes}

        budget = model.batch_tokens or get_default_budget(backend, signals)
        self._prompt_paths = retry_with_half_budget(prefill, budget)

    def start(self, prompt_index: int, sampler: Sampler) -> DecodingState:
        return DecodingState(self._prompts[prompt_index], sampler, self._prompt_paths[prompt_index])

    def force_tokens(self, ids: Sequence[int], known: Sequence[DecodingState]) -> DecodingState:
        """Return the answer `ids`, without thoughts. Only tokens after its longest prefix in `known` run."""
        counts = [
            0 if state.thought_ids else sum(takewhile(bool, map(eq, state.ids, ids, strict=False)))
            for state in known
        ]
        base, shared_count = known[int(np.argmax(counts))], max(counts)
        prefix, new_ids = base.path[: len(base.prompt.ids) + shared_count], ids[shared_count:]
        for session in self.sessions.values():
            path = session.tree.add(prefix, new_ids, [ANSWER] * len(new_ids))
        self._run()
        return DecodingState(base.prompt, base.sampler, path, tuple(ids))

    def extend(self, states: Sequence[DecodingState]) -> list[DecodingState]:
        """Return each answer with one more token, or marked as ended. Thoughts are skipped over."""
        states = [copy.replace(s, phase="ended") if s.phase == "last_token" else s for s in states]
        lengths = [len(state.ids) for state in states]
        while active := [i for i, s in enumerate(states) if not s.ended and len(s.ids) == lengths[i]]:
            for index, state in zip(active, self._step([states[i] for i in active]), strict=True):
                states[index] = state
        return states

    def gather(self, signal: Signal, states: Sequence[DecodingState]) -> Float[Tensor, "state layer unit"]:
        """Return a signal at each answer's newest token."""
        is_answer = signal.position == "answer"
        nodes = [state.path[-1 if is_answer else len(state.prompt.ids) - 1] for state in states]
        session = self.sessions[signal.intervention]
        values = session.gather(signal, np.array(nodes)).cpu()
        session.backend.check_finite(values, signal.kind)
        return values

    def prune(self, states: Sequence[DecodingState]) -> None:
        """Drop the nodes that none of these answers needs."""
        for session in self.sessions.values():
            session.prune([state.path for state in states])

    def _step(self, states: Sequence[DecodingState]) -> list[DecodingState]:
        session = self.sessions[None]
        tips, rows = np.unique([state.path[-1] for state in states], return_inverse=True)
        logits, token_ids = session.compute_logits(tips), np.zeros(len(states), dtype=np.int64)
        normalizers, by_sampler = logits.logsumexp(-1), defaultdict(list)
        session.backend.check_finite(normalizers, "output")
        for index, state in enumerate(states):
            if state.forced_ids:
                token_ids[index] = state.forced_ids[0]
            else:
                by_sampler[state.sampler].append(index)
        for sampler, indices in by_sampler.items():
            members = [states[index] for index in indices]
            bans = [(row, banned) for row, s in enumerate(members) for banned in self._get_banned_ids(s)]
            if sampler not in self._selectors:
                model, device = session.backend.generating_model, session.backend.device
                self._selectors[sampler] = TokenSelector(sampler, model, self._prompt_length, device)
            token_ids[indices] = self._selectors[sampler].select(
                logits[move_to_device(rows[indices], logits.device)],
                np.array(bans, dtype=np.int64).reshape(-1, 2).T,
                [(state.prompt.ids, state.thought_ids + state.ids) for state in members],
            )
        device_rows = move_to_device(rows, logits.device)
        log_probs = logits[device_rows, move_to_device(token_ids, logits.device)] - normalizers[device_rows]
        children: dict[tuple, NodePath] = {}
        choices = zip(states, token_ids.tolist(), log_probs.tolist(), strict=True)
        extended = [self._append(*choice, children) for choice in choices]
        self._run()
        return extended

    def _get_banned_ids(self, state: DecodingState) -> list[int]:
        """An answer is never empty, and holds no think block. Only one may precede it."""
        allowed = {"start": THINK_START, "thoughts": THINK_END}.get(state.phase)
        markers = [ids[0] for marker, ids in self._marker_ids.items() if len(ids) == 1 and marker != allowed]
        return markers if state.phase == "answer" else [*markers, *self._end_ids]

    def _append(
        self, state: DecodingState, token_id: int, log_prob: float, children: dict[tuple, NodePath]
    ) -> DecodingState:
        def add_node(token_id: int, role: int) -> NodePath:
            key = (state.path[-1], token_id, role)
            if key not in children:
                for session in self.sessions.values():  # all sessions number their nodes alike
                    children[key] = session.tree.add(state.path, [token_id], [role])
                if self._is_single:
                    self._run()
            return children[key]

        if token_id in self._end_ids:
            return copy.replace(state, phase="ended")
        state = copy.replace(state, forced_ids=state.forced_ids[1:])
        if self._encoder.has_thoughts and not state.ids and (thinking := self._think(state, token_id)):
            if len(thinking.thought_ids) <= len(state.thought_ids):  # it replaced the token with forced ones
                return thinking
            return copy.replace(thinking, path=add_node(token_id, UNGROUNDED))

        piece, is_last = self._decode_piece(state, token_id), len(state.ids) + 1 == self._max_new_tokens
        # Without a chat template a turn is a line, and what follows is the model's own next question.
        line, newline, _ = piece.partition("\n")
        if self._model.template != "chat" and newline and (state.phase == "answer" or line.strip()):
            if not line.strip():
                return copy.replace(state, phase="ended")
            line_ids = self._encoder.tokenize(line)
            token_id, piece, is_last = line_ids[0] if len(line_ids) == 1 else token_id, line, True
        has_text = state.phase == "answer" or bool(piece.strip())
        return copy.replace(
            state,
            path=add_node(token_id, ANSWER) if self._has_signals or not is_last else state.path,
            ids=(*state.ids, token_id),
            pieces=(*state.pieces, piece),
            log_prob=state.log_prob + log_prob,
            phase="last_token" if is_last else "answer" if has_text else "after_thoughts",
        )

    def _think(self, state: DecodingState, token_id: int) -> DecodingState | None:
        """Return the state after a token of a think block, or None for the answer's first token.

        The markers are found in the text, because each may take several tokens.
        """
        ids, closing_ids = (*state.thought_ids, token_id), self._marker_ids[THINK_END]
        decode, tokenize = self._encoder.decode, self._encoder.tokenize
        free_count = self._model.architecture.n_ctx - len(state.path) - self._max_new_tokens
        has_room = free_count > len(closing_ids) + _MAX_PADDING_TOKENS + 1
        if state.phase == "after_thoughts":
            follows_text = decode(state.thought_ids[-_MAX_PADDING_TOKENS:]).strip()
            is_padding = follows_text and decode([token_id]).isspace()
            return copy.replace(state, thought_ids=ids) if is_padding else None
        text = decode(ids[-_MAX_MARKER_TOKENS:]).lstrip()
        if state.phase == "start":
            if has_room and text.startswith(THINK_START):
                return copy.replace(state, thought_ids=ids, phase="thoughts")
            if has_room and THINK_START.startswith(text) and len(ids) < _MAX_MARKER_TOKENS:
                return copy.replace(state, thought_ids=ids)
            # No block opens, so the tokens so far are repeated as the answer's.
            path = state.path[: len(state.prompt.ids)]
            return copy.replace(state, path=path, thought_ids=(), forced_ids=ids, phase="after_thoughts")
        _, is_closed, rest = text.partition(THINK_END)
        if rest.strip() and not state.forced_ids:  # one token holds the marker's end and the answer's start
            marker_end = decode([token_id]).removesuffix(rest)
            return copy.replace(state, forced_ids=(*tokenize(marker_end), *tokenize(rest)))
        if is_closed:
            return copy.replace(state, thought_ids=ids, phase="after_thoughts")
        must_close = len(ids) >= MAX_THOUGHT_TOKENS or not has_room
        forced_ids = state.forced_ids or (closing_ids if must_close else ())
        return copy.replace(state, thought_ids=ids, forced_ids=forced_ids)

    def _decode_piece(self, state: DecodingState, token_id: int) -> str:
        """Decode only the last few tokens. The first piece loses the space that separates it from the cue."""
        decode, start = self._encoder.decode, max(0, len(state.ids) - _DECODING_CONTEXT)
        recent = state.ids[start:]
        known = decode(recent).rstrip("\ufffd") if recent else ""
        piece = decode((*recent, token_id)).rstrip("\ufffd")[len(known) :]
        return piece if state.ids else piece.removeprefix(" ")

    def _run(self) -> None:
        for session in self.sessions.values():
            session.run()


def generate_answers(
    model: HookedModel, examples: Sequence[Example], max_new_tokens: int, samplers: Sequence[Sampler]
) -> list[list[str]]:
    """Return the texts of `generate_states`."""
    answers = generate_states(model, examples, max_new_tokens, samplers)
    return [[state.text for state in states] for states in answers]


def generate_states(
    model: HookedModel,
    examples: Sequence[Example],
    max_new_tokens: int,
    samplers: Sequence[Sampler],
    features: Sequence[Feature] = (),
) -> list[list[DecodingState]]:
    """Return, for each question, one answer from each of the samplers.

    The `features` of the answers, which the forward passes compute in any case, go to the model's cache.
    """
    backend, prompts = model.backend, model.encode_prompts(examples, max_new_tokens)
    required = get_required_tensors(features, model.architecture).get(None, {})  # without an intervention
    columns = merge_columns(required.values())
    signals = [column.signal for column in columns]
    builder = ShardBuilder(backend, model.get_caches()[0], columns) if columns else None

    def generate_batch(rows: np.ndarray) -> list[list[DecodingState]]:
        decoder = BatchDecoder(model, [prompts[row] for row in rows], max_new_tokens, signals)
        states = [decoder.start(index, sampler) for index in range(len(rows)) for sampler in samplers]
        while not all(state.ended for state in states):
            states = decoder.extend(states)
        if builder is not None:
            questions = [examples[row] for row in rows for _ in samplers]
            _cache_features(model, builder, decoder.sessions[None], questions, states)
        return [states[start : start + len(samplers)] for start in range(0, len(states), len(samplers))]

    answers: list[list[DecodingState]] = []
    sizes = np.array([len(prompt.ids) + len(samplers) * max_new_tokens for prompt in prompts])
    capacity = batching.get_token_capacity(backend.device, estimate_bytes_per_token(backend, signals))
    if set(backend.select_layout(set(sizes - (len(samplers) - 1) * max_new_tokens)).values()) != {"fused"}:
        capacity = model.batch_tokens or get_default_budget(backend, signals)

    def generate_remaining(capacity: int) -> None:
        start = len(answers)
        for rows in plan_batches(sizes[start:], capacity):
            answers.extend(generate_batch(start + rows))
            bar.update(len(rows))

    with track_progress(name="Generating", total=len(prompts), unit="question") as bar:
        retry_with_half_budget(generate_remaining, max(1, min(capacity, int(sizes.sum()))))
    return answers


def _cache_features(
    model: HookedModel, builder: ShardBuilder, session: Session, examples: list, states: list[DecodingState]
) -> None:
    """Keep the features of the answers whose text encodes back to the tokens that were generated."""
    answered = [copy.replace(e, answer=s.text, spans=None) for e, s in zip(examples, states, strict=True)]
    texts = model.prompt_encoder.encode(answered)
    reusable = {
        text.sort_key.tobytes(): (text, state.path)
        for text, state in zip(texts, states, strict=True)
        if text.answer_length and not state.thought_ids
        if tuple(text.ids[len(state.prompt.ids) :].tolist()) == state.ids[: text.answer_length]
    }
    if reusable:
        builder.add(session, *zip(*reusable.values(), strict=True))
        with model.backend.lock:
            builder.flush()
