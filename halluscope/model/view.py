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
from tokenizers.decoders import DecodeStream
from torch import Tensor

from halluscope import plots
from halluscope.data import Example
from halluscope.data.normalization import map_normalized_offsets, normalize_text
from halluscope.errors import InputError
from halluscope.model.engine.backend import TREE_LAYOUTS, Backend
from halluscope.model.engine.batching import Indices, plan_batches, retry_with_half_budget
from halluscope.model.engine.prefix_tree import ROOT, PrefixTree
from halluscope.model.engine.runners import PATTERN, PrefixCache, create_runner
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
        positions = _find_overlapping_tokens(self.tokens.offsets, self._resolve_span(stretch))
        rows = self.answer_rows[:, :, positions].mean(2)
        selected = [rows[self._find_head(*head)] for head in heads] if heads else list(rows.flatten(0, 1))
        keys, _ = self.locate_passage()
        columns = {"position": keys, "token": [self.text[key] for key in keys]}
        return pd.DataFrame(columns | {"attention": torch.stack(selected).mean(0)[keys].numpy()})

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
        tokens = self.tokens
        return plots.render_view(self.text, tokens.context_end, tokens.answer_start, self._get_shapes())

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


@dataclass(frozen=True)
class Inspection:
    """The forward passes, of at most `budget` tokens, that capture one example's attention."""

    backend: Backend
    example: Example
    tokens: Tokens
    budget: int | None
    prefixes: PrefixCache | None = None

    def read_view(self, layers: Sequence[int] | None) -> View:
        tokens, layers = self.tokens, Signal("lookback", layers).get_layers(self.backend.architecture)
        byte_count = 4 * len(layers) * self.backend.architecture.n_heads * len(tokens.ids) ** 2
        if byte_count > _MAX_PATTERN_BYTES:
            raise InputError(
                f"The attention patterns of {len(tokens.ids)} tokens take {byte_count / 2**30:.0f} GB. "
                "Pass fewer `layers`."
            )
        every_row_read = copy.replace(tokens, roles=np.full_like(tokens.roles, ANSWER))
        pattern, resid_post = self._capture_rows(every_row_read, layers, is_whole=True)
        tree = PrefixTree()
        tree.add_text(ROOT, tokens)
        batch, rows = tree.take_batch(), pattern[:, :, tokens.answer_start - 1 :]
        side_sums = (rows @ torch.from_numpy(batch.sides).float()).movedim(2, 0)
        lookback = compute_lookback(side_sums, batch)[:-1].movedim(0, 2)
        answer_rows, text = rows[:, :, :-1, : tokens.answer_start], self._decode_pieces()
        return View(self.example, tokens, text, layers, answer_rows, resid_post, pattern, lookback)

    def read_attention(self, layers: Sequence[int] | None) -> AnswerAttention:
        layers = Signal("lookback", layers).get_layers(self.backend.architecture)
        rows, _ = self._capture_rows(self.tokens, layers, is_whole=False)
        return AnswerAttention(self.example, self.tokens, self._decode_pieces(), layers, rows[:, :, :-1])

    @show_activity("Running the model")
    @torch.no_grad()
    def _capture_rows(
        self, tokens: Tokens, layers: list[int], is_whole: bool
    ) -> tuple[Float[Tensor, "layer head read_row key"], Float[Tensor, "layer read_row d_model"]]:
        """Return the attention to the prompt or, if `is_whole`, to every key, with the residual stream."""
        backend, length, is_read = self.backend, len(tokens.ids), tokens.roles >= PROMPT_END
        layout, read_count = backend.select_layout([length])[length], int(is_read.sum())
        head_count, key_count = backend.architecture.n_heads, length if is_whole else tokens.answer_start
        captures = set(product([PATTERN, "resid_post"] if is_whole else [PATTERN], layers))
        pattern = torch.zeros(len(layers), head_count, read_count, key_count)
        resid = torch.zeros(len(layers), read_count if is_whole else 0, backend.architecture.d_model)
        max_read_rows = max(1, _PASS_PATTERN_BYTES // (4 * len(layers) * head_count * length))

        def run(budget: int) -> None:
            runner, tree, row = create_runner(backend, layout, captures), PrefixTree(), 0
            path = self.prefixes.restore(runner, tree, [tokens], budget) if self.prefixes else ROOT
            sizes = np.where(is_read, -(-budget // max_read_rows), 1)[len(path) :]
            for indices in plan_batches(sizes, budget if layout in TREE_LAYOUTS else int(sizes.sum())):
                path = tree.add_text(path, tokens, len(path) + len(indices))
                captured, rows = runner.run(tree.take_batch()), slice(row, is_read[: len(path)].sum())
                row = int(rows.stop)
                for index, layer in enumerate(layers):
                    weights = captured[PATTERN, layer][..., :key_count]
                    pattern[index, :, rows, : len(path)] = weights.transpose(0, 1)
                    if is_whole:
                        resid[index, rows] = captured["resid_post", layer]

        retry_with_half_budget(run, self.budget or get_default_budget(backend, []))
        backend.check_finite(pattern, "attention")
        backend.check_finite(resid, "resid_post")
        return pattern, resid

    def _decode_pieces(self) -> list[str]:
        """Decoded one by one, the tokens that share a character would each show as U+FFFD."""
        decoder, pieces, first = DecodeStream(skip_special_tokens=False), [""] * len(self.tokens.ids), 0
        for position, token_id in enumerate(self.tokens.ids.tolist()):
            if (piece := decoder.step(self.backend.tokenizer.backend_tokenizer, token_id)) is not None:
                pieces[first], first = piece, position + 1
        return pieces


def _find_overlapping_tokens(offsets: Int[np.ndarray, "token 2"], characters: tuple[int, int]) -> Indices:
    """Return the tokens that hold any of these characters, or a part of one."""
    starts, ends = offsets.T
    return np.flatnonzero((ends > characters[0]) & (np.minimum(starts, ends - 1) < characters[1]))
