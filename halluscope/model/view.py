"""One example's activations and attention, for looking inside the model."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float, Int
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from torch import Tensor

from halluscope import plots
from halluscope.data import Example
from halluscope.data.normalization import map_normalized_offsets, normalize_text
from halluscope.errors import InputError
from halluscope.model.engine.backend import Backend
from halluscope.model.engine.batching import Indices, plan_batches, retry_with_half_budget
from halluscope.model.engine.prefix_cache import PrefixCache
from halluscope.model.engine.prefix_tree import ROOT, PrefixTree
from halluscope.model.engine.runners import PATTERN, create_runner
from halluscope.model.engine.session import compute_lookback, get_default_budget
from halluscope.model.signals import Signal
from halluscope.model.tokens import ANSWER, PROMPT_END, Tokens
from halluscope.plots import Figure
from halluscope.progress import show_activity

AnswerSpan = str | tuple[int, int] | None  # words of the answer, a range of its characters, or all of it
Vector = Float[Tensor, " d"]  # one for all the layers, or one for each, concatenated
Heads = Sequence[tuple[int, int]] | None  # (layer, head) pairs, or all
_MAX_PATTERN_BYTES, _PASS_PATTERN_BYTES = 8 * 2**30, 2**26


@dataclass(frozen=True, eq=False, repr=False)
class AnswerAttention:
    """The attention rows that predict an answer's tokens, as the lookback ratio reads them."""

    example: Example
    tokens: Tokens
    text: list[str]  # each position's token; a character that spans several is in the first
    layers: list[int]
    answer_rows: Float[Tensor, "layer head answer_pos prompt_pos"]

    def attention(self, stretch: AnswerSpan = None, heads: Heads = None) -> pd.DataFrame:
        """Return the mean attention to each token of the passage, or of the prompt if there is none.

        Args:
            stretch: Words of the answer, or a `(start, end)` range of its characters. The default is all.
            heads: `(layer, head)` pairs. The default is every head.
        """
        rows = self.answer_rows[
            :, :, _find_overlapping_tokens(self.tokens.offsets, self._resolve_span(stretch))
        ].mean(2)
        selected = (
            torch.stack([rows[self._find_head(*head)] for head in heads]) if heads else rows.flatten(0, 1)
        )
        keys, _ = self.locate_passage()
        columns = {"position": keys, "token": [self.text[key] for key in keys]}
        return pd.DataFrame(columns | {"attention": selected.mean(0)[keys].numpy()})

    def plot_attention(self, stretch: AnswerSpan = None, heads: Heads = None) -> Figure:
        """Plot the table of `attention`."""
        words = self.example.answer[slice(*self._resolve_span(stretch))]
        return plots.attention(self.attention(stretch, heads), words, heads)

    def _find_head(self, layer: int, head: int) -> tuple[int, int]:
        if layer not in self.layers or not 0 <= head < self.answer_rows.shape[1]:
            raise InputError(
                f"There is no head {head} of layer {layer}. The view has {self.answer_rows.shape[1]} heads "
                f"in each of the layers {self.layers}."
            )
        return self.layers.index(layer), head

    def _resolve_span(self, span: AnswerSpan) -> tuple[int, int]:
        answer = self.example.answer
        if isinstance(span, str):
            start, end = answer.find(span), answer.find(span) + len(span)
        else:
            start, end = (0, len(answer)) if span is None else span
        if not 0 <= start < end <= len(answer):
            raise InputError(f"stretch={span!r} is not a part of the answer's {len(answer)} characters.")
        return start, end

    def locate_passage(self) -> tuple[Indices, Indices]:
        """Return the positions of the passage's tokens, and the end offset of each in `example.context`.

        Without a passage, the positions are those of the whole prompt.
        """
        context, prompt = self.example.context or "", self.text[: self.tokens.context_end]
        passage, edges = normalize_text(context), np.cumsum([0, *map(len, prompt)])
        start = "".join(prompt).rfind(passage)
        if not passage or start < 0:  # A tokenizer that normalizes text does not decode it verbatim.
            return np.arange(len(prompt)), edges[1:] * len(context) // edges[-1]
        keys = _find_overlapping_tokens(np.c_[edges[:-1], edges[1:]], (start, start + len(passage)))
        return keys, map_normalized_offsets(context, edges[1:][keys] - start)


@dataclass(frozen=True, eq=False, repr=False)
class View(AnswerAttention):
    """One example's whole activations, in the layers that have attention.

    Attributes:
        text: Each position's token.
        resid_post: The residual stream after each block, as `layer pos d_model`.
        pattern: The attention weights, as `layer head query key`.
        lookback: The lookback ratios, as `layer head answer_pos`.
    """

    resid_post: Float[Tensor, "layer pos d_model"]
    pattern: Float[Tensor, "layer head query key"]
    lookback: Float[Tensor, "layer head answer_pos"]

    def along(self, direction: Vector, origin: Vector | None = None) -> pd.DataFrame:
        """Return a layer × position table of the cosine between `resid_post - origin` and `direction`."""
        resid = self.resid_post if origin is None else self.resid_post - self._split_by_layer(origin)
        cosines = torch.cosine_similarity(resid, self._split_by_layer(direction), dim=-1)
        axes = pd.Index(self.layers, name="layer"), pd.RangeIndex(len(self.text), name="position")
        return pd.DataFrame(cosines.numpy(), *axes)

    def plot_along(self, direction: Vector, origin: Vector | None = None, *, prompt: bool = False) -> Figure:
        """Plot the table of `along` for the answer's tokens or, with `prompt`, for all."""
        start = 0 if prompt else self.tokens.answer_start
        table = self.along(direction, origin).iloc[:, start:]
        return plots.by_layer(table, self.text[start:], "Cosine of resid_post to the direction")

    def plot_pattern(self, layer: int, head: int) -> Figure:
        """Plot one head's attention."""
        weights = self.pattern[self._find_head(layer, head)].numpy()
        return plots.pattern(weights, self.text, f"Attention of layer {layer}, head {head}")

    def plot_lookback(self) -> Figure:
        """Plot the lookback ratio of each answer token and head."""
        index = pd.MultiIndex.from_product([self.layers, range(self.lookback.shape[1])])
        rows = rearrange(self.lookback, "layer head answer_pos -> (layer head) answer_pos")
        return plots.lookback(pd.DataFrame(rows.numpy(), index), self.text[self.tokens.answer_start :])

    def __repr__(self) -> str:
        return f"View({', '.join(f'{name}={shape}' for name, shape in self._get_shapes().items())})"

    def _repr_html_(self) -> str:
        return plots.render_view(
            self.text, self.tokens.context_end, self.tokens.answer_start, self._get_shapes()
        )

    def _get_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(getattr(self, name).shape) for name in ("resid_post", "pattern", "lookback")}

    def _split_by_layer(self, vector: Vector) -> Float[Tensor, "#layer 1 d_model"]:
        vector = torch.as_tensor(vector).detach().float().cpu()
        layer_count, _, width = self.resid_post.shape
        if vector.numel() not in (width, layer_count * width):
            raise InputError(
                f"The vector must have {width} values, or that many for each of the view's {layer_count} "
                f"layers, got {vector.numel()}. Choose the layers with `inspect(..., layers=)`."
            )
        return vector.reshape(-1, 1, width)


def compute_view(
    backend: Backend, example: Example, tokens: Tokens, layers: Sequence[int] | None, budget: int | None
) -> View:
    layers = Signal("lookback", layers).get_layers(backend.architecture)
    byte_count = 4 * len(layers) * backend.architecture.n_heads * len(tokens.ids) ** 2
    if byte_count > _MAX_PATTERN_BYTES:
        raise InputError(
            f"The attention patterns of {len(tokens.ids)} tokens take {byte_count / 2**30:.0f} GB. "
            "Pass fewer `layers`."
        )
    every_row_read = copy.replace(tokens, roles=np.full_like(tokens.roles, ANSWER))
    pattern, resid_post = _capture_rows(
        backend, every_row_read, layers, len(tokens.ids), budget, with_resid=True
    )
    tree = PrefixTree()
    tree.add(ROOT, tokens.ids.numpy(), tokens.roles)
    batch, rows = tree.take_batch(), pattern[:, :, tokens.answer_start - 1 :]
    side_sums = rearrange(
        rows @ torch.from_numpy(batch.sides).float(), "layer head row side -> row layer head side"
    )
    lookback = rearrange(
        compute_lookback(side_sums, batch)[:-1], "answer_pos layer head -> layer head answer_pos"
    )
    text = _decode_pieces(backend.tokenizer.backend_tokenizer, tokens.ids.tolist())
    answer_rows = rows[:, :, :-1, : tokens.answer_start]
    return View(example, tokens, text, layers, answer_rows, resid_post, pattern, lookback)


def compute_answer_attention(
    backend: Backend,
    example: Example,
    tokens: Tokens,
    layers: Sequence[int] | None,
    budget: int | None,
    prefixes: PrefixCache | None,
) -> AnswerAttention:
    layers = Signal("lookback", layers).get_layers(backend.architecture)
    rows, _ = _capture_rows(backend, tokens, layers, tokens.answer_start, budget, prefixes)
    text = _decode_pieces(backend.tokenizer.backend_tokenizer, tokens.ids.tolist())
    return AnswerAttention(example, tokens, text, layers, rows[:, :, :-1])


@show_activity("Running the model")
@torch.no_grad()
def _capture_rows(
    backend: Backend,
    tokens: Tokens,
    layers: list[int],
    key_count: int,
    budget: int | None,
    prefixes: PrefixCache | None = None,
    with_resid: bool = False,
) -> tuple[Float[Tensor, "layer head read_row key"], Float[Tensor, "layer read_row d_model"]]:
    """Return the attention to the first `key_count` keys and, `with_resid`, the residual stream."""
    architecture, length, is_read = backend.architecture, len(tokens.ids), tokens.roles >= PROMPT_END
    layout, read_count = backend.select_layout([length])[length], int(is_read.sum())
    captures = set(product([PATTERN, "resid_post"] if with_resid else [PATTERN], layers))
    pattern = torch.zeros(len(layers), architecture.n_heads, read_count, key_count)
    resid = torch.zeros(len(layers), read_count if with_resid else 0, architecture.d_model)
    max_read_rows = max(1, _PASS_PATTERN_BYTES // (4 * len(layers) * architecture.n_heads * length))

    def run(budget: int) -> None:
        runner, tree, row = create_runner(backend, layout, captures), PrefixTree(), 0
        path = prefixes.restore(runner, tree, [tokens], budget) if prefixes else ROOT
        start, sizes = len(path), np.where(is_read, -(-budget // max_read_rows), 1)
        for indices in plan_batches(sizes[start:], budget if layout in ("fused", "masked") else sizes.sum()):
            positions = start + indices
            path = tree.add(path, tokens.ids.numpy()[positions], tokens.roles[positions])
            captured, rows = runner.run(tree.take_batch()), slice(row, row + is_read[positions].sum())
            row = rows.stop
            for index, layer in enumerate(layers):
                pattern[index, :, rows, : len(path)] = captured[PATTERN, layer][..., :key_count].transpose(
                    0, 1
                )
                if with_resid:
                    resid[index, rows] = captured["resid_post", layer]

    retry_with_half_budget(run, budget or get_default_budget(backend, []))
    backend.check_finite(pattern, "attention")
    backend.check_finite(resid, "resid_post")
    return pattern, resid


def _find_overlapping_tokens(offsets: Int[np.ndarray, "token 2"], characters: tuple[int, int]) -> Indices:
    """Return the tokens that hold any of these characters, or a part of one."""
    starts, ends = offsets.T
    return np.flatnonzero((ends > characters[0]) & (np.minimum(starts, ends - 1) < characters[1]))


def _decode_pieces(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """Decoded one by one, the tokens that share a character would each show as U+FFFD."""
    decoder, pieces, first = DecodeStream(skip_special_tokens=False), [""] * len(ids), 0
    for position, token_id in enumerate(ids):
        if (piece := decoder.step(tokenizer, token_id)) is not None:
            pieces[first], first = piece, position + 1
    return pieces
