"""The `overlap` signal: which n-grams of the answer occur in the context. It needs no forward pass."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from halluscope.data.splits import factorize
from halluscope.model.engine.prefix_tree import NodeBatch
from halluscope.model.tokens import ANSWER, CONTEXT

MAX_NGRAM = 4


def compute_token_classes(tokenizer: Any) -> Int[np.ndarray, " vocab"]:
    """Return an id for each token, which is equal for tokens that differ only in case or spacing."""
    backend = tokenizer.backend_tokenizer
    texts = backend.decode_batch([[index] for index in range(backend.get_vocab_size())], False)
    # The bytes of an incomplete character all decode to U+FFFD.
    return factorize(i if "\ufffd" in text else text.strip().casefold() for i, text in enumerate(texts))


def compute_overlap(
    batch: NodeBatch, classes: Int[np.ndarray, " vocab"]
) -> Bool[np.ndarray, "read_row unit"]:
    """Return whether the context has the last 1 to `MAX_NGRAM` tokens, then whether the token is a repeat."""
    segments, positions = batch.segments[batch.read_rows], batch.positions[batch.read_rows]
    overlap = np.zeros((len(segments), MAX_NGRAM + 1), dtype=bool)
    for segment in np.unique(segments):
        rows, start = np.flatnonzero(segments == segment), batch.path_starts[segment]
        slots = batch.path_slots[start : start + batch.path_lengths[segment]]
        roles, ends = batch.roles[slots], positions[rows, None]
        ids = np.r_[np.arange(-MAX_NGRAM, 0), classes.take(batch.token_ids[slots], mode="clip")]
        matches = roles == CONTEXT
        for offset in range(MAX_NGRAM):
            shifted = ids[MAX_NGRAM - offset : len(ids) - offset]
            matches = matches & (shifted == shifted[ends])
            overlap[rows, offset] = matches.any(1)
        is_earlier = (roles == ANSWER) & (np.arange(len(slots)) < ends)
        overlap[rows, -1] = (is_earlier & (ids[MAX_NGRAM:] == ids[MAX_NGRAM + ends])).any(1)
    return overlap
