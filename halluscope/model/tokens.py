"""An encoded example: token ids, and the role of each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Int
from torch import Tensor

# The model's earlier turns and its thoughts are UNGROUNDED: they count on neither side of a lookback ratio.
# PROMPT_END is the cue's last token, which predicts the answer's first.
CONTEXT, UNGROUNDED, CUE, PROMPT_END, ANSWER = range(5)


@dataclass(frozen=True, eq=False)
class Tokens:
    """One example as model input: `[0, context_end)`, the cue, then the answer from `answer_start`."""

    ids: Int[Tensor, " pos"]
    roles: Int[np.ndarray, " pos"]
    offsets: Int[np.ndarray, "answer_pos 2"]  # each answer token's character range in the user's answer
    context_end: int
    answer_start: int
    prefix_ends: tuple[int, ...] = ()  # the lengths of the prefixes that later texts are likely to repeat

    @property
    def answer_length(self) -> int:
        return len(self.ids) - self.answer_start

    @cached_property
    def sort_key(self) -> Int[np.ndarray, " pos"]:
        """Ids and roles in one big-endian array, whose bytes sort texts into depth-first order."""
        return (self.ids.numpy() * 8 + self.roles).astype(">u4")
