"""Chooses the next token as `transformers`' `generate` would."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from halluscope.errors import InputError
from halluscope.model.engine.batching import move_to_device

Texts = Sequence[tuple[Int[Tensor, " pos"], Sequence[int]]]  # the ids of each prompt and of its answer


class Sampler:
    """Greedy at temperature 0, and otherwise nucleus sampling.

    Args:
        top_p: None takes the checkpoint's, or else 1.
        seed: None draws from PyTorch's global generator.
    """

    def __init__(self, temperature: float = 0.0, top_p: float | None = None, seed: int | None = None) -> None:
        if not temperature >= 0:
            raise InputError(f"temperature must be at least 0, got {temperature}.")
        if top_p is not None and not 0 < top_p <= 1:
            raise InputError(f"top_p must be in (0, 1], got {top_p}.")
        self.temperature, self.top_p = temperature, top_p
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)

    def draw(self, probs: Float[Tensor, "row vocab"], top_p: float) -> Int[Tensor, " row"]:
        """Sample from the nucleus without sorting the vocabulary.

        A token is in the nucleus if the likelier tokens have less than `top_p` of the mass. A draw outside
        it rules out every token that is no likelier, and only those rows draw again.
        """
        totals = probs.cumsum(-1)
        uniform = 1 - torch.rand(len(probs), 1, generator=self._generator).to(probs)
        tokens = torch.searchsorted(totals, uniform * totals[:, -1:])
        if top_p < 1:
            likelier = probs * (probs > probs.gather(1, tokens))
            rejected = (likelier.sum(-1) >= top_p).nonzero()[:, 0]
            if len(rejected):
                tokens[rejected, 0] = self.draw(likelier[rejected], top_p)
        return tokens[:, 0]


class TokenSelector:
    """A sampler behind the checkpoint's logits processors, such as its `repetition_penalty` and `top_k`."""

    def __init__(self, sampler: Sampler, model: Any, prompt_length: int, device: torch.device) -> None:
        self._sampler, self._prompt_length, self._device = sampler, prompt_length, device
        self._top_p = sampler.top_p or (model and model.generation_config.top_p) or 1.0
        self._processors = self._warpers = []
        if model is not None:
            config = copy.deepcopy(model.generation_config)
            # The temperature and the nucleus are applied here. An answer's length and end are the decoder's.
            config.temperature = config.top_p = config.min_length = config.min_new_tokens = None
            config.forced_eos_token_id, config._eos_token_tensor, config.do_sample = None, None, False
            self._processors = model._get_logits_processor(config, prompt_length, device=device)
            config.do_sample = bool(sampler.temperature)
            if config.top_k is None:
                config.top_k = config._get_default_generation_params()["top_k"]
            all_processors = model._get_logits_processor(config, prompt_length, device=device)
            self._warpers = all_processors[len(self._processors) :]

    def select(
        self, logits: Float[Tensor, "row vocab"], bans: Int[np.ndarray, "2 ban"], texts: Texts
    ) -> list[int]:
        """Return a token id for each row. `bans` has rows and token ids."""
        ids = self._pad_texts(texts) if self._processors else None
        for processor in self._processors:
            logits = processor(ids, logits)
        logits[move_to_device(bans, self._device).unbind()] = -torch.inf
        if not self._sampler.temperature:
            return logits.argmax(-1).tolist()
        logits = logits / self._sampler.temperature
        for warper in self._warpers:
            logits = warper(ids, logits)
        return self._sampler.draw(logits.softmax(-1), self._top_p).tolist()

    def _pad_texts(self, texts: Texts) -> Int[Tensor, "row pos"]:
        """Pad on the left with each text's first token, which no penalty then counts anew."""
        rows = [np.concatenate([prompt.numpy(), np.array(answer, np.int64)]) for prompt, answer in texts]
        width = self._prompt_length + max(len(answer) for _, answer in texts)
        padded = [np.pad(row, (width - len(row), 0), mode="edge") for row in rows]
        return move_to_device(np.stack(padded), self._device)
