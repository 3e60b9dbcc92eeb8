"""Sparse latent activations of a data set, and each dictionary's reconstruction quality on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy import sparse

from halluscope.data import Examples
from halluscope.errors import ModelMismatchError
from halluscope.model import Features, HookedModel, plan_batches
from halluscope.progress import track_progress
from halluscope.sae.dictionary import Codes, Dictionary, HiddenStates, compute_max_norm
from halluscope.sae.loading import compute_value_bias, load_dictionaries

MIN_EXPLAINED_VARIANCE = 0.3
_VALIDATION_EXAMPLES = 64
_MIN_PREPROCESSING_GAIN = 0.005  # in explained variance
_BLOCK_TOKENS = 2**14
_MAX_DENSE_CELLS = 2**24  # token × latent


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """Latent activations of answer tokens.

    Attributes:
        tokens: Token × latent. The rows concatenate all answers, and the columns all dictionaries.
        token_ids: Each row's vocabulary id.
        lengths: Each answer's token count.
        latents: Each column's row of `build_latent_table`.
    """

    tokens: sparse.csr_array
    token_ids: Int[np.ndarray, " token"]
    lengths: Int[np.ndarray, " example"]
    latents: pd.DataFrame

    def get_answer_values(self, example_index: int, column: int) -> Float[np.ndarray, " token"]:
        return self.tokens[np.flatnonzero(self.example_indices == example_index)][:, [column]].toarray()[:, 0]

    @cached_property
    def example_indices(self) -> Int[np.ndarray, " token"]:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def pooled(self) -> sparse.csc_array:
        """Example × latent: the maximum over each answer's tokens."""
        offsets = np.r_[0, self.lengths.cumsum()]
        blocks = [
            _max_pool(self.tokens[offsets[rows[0]] : offsets[rows[-1] + 1]], self.lengths[rows])
            for rows in plan_batches(self.lengths, _BLOCK_TOKENS)
        ]
        return sparse.vstack(blocks, format="csr").tocsc()


@dataclass(frozen=True, eq=False, repr=False)
class EncodedExamples:
    """Labeled examples with their latent activations, and the model and dictionaries that produced them."""

    model: HookedModel
    dictionaries: list[Dictionary]
    examples: Examples
    features: Features
    activations: Activations
    health: pd.DataFrame


def encode_features(dictionaries: list[Dictionary], features: Features) -> tuple[Activations, pd.DataFrame]:
    """The activations, and one row for each dictionary with its L0, explained variance and dead fraction."""
    blocks, health = zip(*(_encode_tokens(dictionary, features) for dictionary in dictionaries), strict=True)
    tokens = blocks[0] if len(blocks) == 1 else sparse.hstack(blocks, format="csr")
    token_ids = np.concatenate([text.ids[text.answer_start :] for text in features.tokens])
    activations = Activations(tokens, token_ids, features.lengths, build_latent_table(dictionaries))
    return activations, pd.DataFrame(health)


def build_latent_table(dictionaries: Sequence[Dictionary]) -> pd.DataFrame:
    """The `dictionary` name and the `Dictionary.labels` row of each column of the concatenated encodings."""
    tables = {dictionary.name: dictionary.labels for dictionary in dictionaries}
    return pd.concat(tables, names=["dictionary"]).reset_index("dictionary").reset_index(drop=True)


def compute_latent_contributions(
    dictionary: Dictionary, activations: HiddenStates, gradients: HiddenStates
) -> sparse.csr_array:
    """`Dictionary.compute_contributions` as a sparse token × latent matrix, with bounded memory."""
    chunk_size = get_chunk_size(dictionary)
    chunks = zip(activations.split(chunk_size), gradients.split(chunk_size), strict=True)
    blocks = [_convert_to_scipy(dictionary.compute_contributions(*chunk).to_sparse()) for chunk in chunks]
    return sparse.vstack(blocks, format="csr")


def load_for_examples(sae: Any, model: HookedModel, examples: Examples) -> list[Dictionary]:
    """Load dictionaries, and fit on `examples` the preprocessing of those that have none yet."""
    return [
        fit_preprocessing(dictionary, model, model.extract(examples, [dictionary.feature], keep=False))
        if dictionary.max_norm is None
        else dictionary
        for dictionary in load_dictionaries(sae, model)
    ]


def fit_max_norm(dictionary: Dictionary, features: Features) -> Dictionary:
    """Set the attention-sink threshold from the answer tokens of `features`."""
    chunks = _iterate_chunks(dictionary, features)
    norms = torch.cat([dictionary.preprocess(chunk).norm(dim=-1) for chunk in chunks])
    return replace(dictionary, max_norm=compute_max_norm(norms))


def fit_preprocessing(dictionary: Dictionary, model: HookedModel, features: Features) -> Dictionary:
    """Fit what the metadata omits: `max_norm`, and the weight processing that reconstructs best."""
    metadata = dictionary.sae.cfg.metadata
    if metadata.max_norm is not None:
        return replace(dictionary, max_norm=metadata.max_norm)
    if metadata.model_from_pretrained_kwargs is None and dictionary.retained_latents is None:
        kind, layer = dictionary.site
        if kind == "z":
            offset = compute_value_bias(model, layer, True) if dictionary.input_offset is None else None
            alternative = replace(dictionary, input_offset=offset)
        else:
            alternative = replace(dictionary, centered=not dictionary.centered)
        sample = _sample_examples(features)
        baseline = _compute_explained_variance(fit_max_norm(dictionary, sample), sample)
        candidate = _compute_explained_variance(fit_max_norm(alternative, sample), sample)
        if candidate > baseline + _MIN_PREPROCESSING_GAIN:
            dictionary = alternative
    return fit_max_norm(dictionary, features)


def validate_reconstruction(dictionary: Dictionary, features: Features) -> None:
    """Raise unless the dictionary reconstructs these answers. A pruned one has no reconstruction to check."""
    if dictionary.retained_latents is not None:
        return
    sample, config = _sample_examples(features), dictionary.sae.cfg
    explained_variance = _compute_explained_variance(dictionary, sample)
    if explained_variance >= MIN_EXPLAINED_VARIANCE:
        return
    metadata, causes = config.metadata, []
    if max(len(text.ids) for text in sample.tokens) > (metadata.context_size or np.inf):
        causes.append(f"these texts are longer than the {metadata.context_size} tokens it was trained on")
    if config.normalize_activations == "expected_average_only_in":
        causes.append("its activation scale was never folded into its weights")
    causes.append(f"it was trained on another model or layer ({metadata.model_name}, {metadata.hook_name})")
    if metadata.prepend_bos:
        causes.append("it expects a BOS token or plain text (try template='plain')")
    causes.append("the model's weights were folded or centered differently")
    raise ModelMismatchError(
        f"The dictionary {dictionary.name} does not reconstruct this text: its explained variance is "
        f"{explained_variance:.2f}, and the minimum is {MIN_EXPLAINED_VARIANCE}. Likely causes: "
        f"{'; '.join(causes)}. To use it anyway, pass force_sae=True (--force-sae)."
    )


def _sample_examples(features: Features) -> Features:
    return features.take(np.unique(np.linspace(0, len(features) - 1, _VALIDATION_EXAMPLES).astype(int)))


def _compute_explained_variance(dictionary: Dictionary, features: Features) -> float:
    return _encode_tokens(dictionary, features)[1]["explained_variance"]


def _iterate_chunks(dictionary: Dictionary, features: Features) -> Iterator[HiddenStates]:
    """The activations at the dictionary's site, in chunks whose dense encodings have a bounded size."""
    for block in features.split_batches(_BLOCK_TOKENS):
        yield from block[dictionary.feature][:, 0].split(get_chunk_size(dictionary))


def get_chunk_size(dictionary: Dictionary) -> int:
    """The token count for one call of `dictionary.encode`: small, but enough to amortize reading weights."""
    config = dictionary.sae.cfg
    max_token_count = _MAX_DENSE_CELLS // getattr(config, "encoder_size", dictionary.size)
    return max(1, max_token_count // 4, min(config.d_in // 2, max_token_count))


@torch.no_grad()
def _encode_tokens(dictionary: Dictionary, features: Features) -> tuple[sparse.csr_array, dict]:
    blocks, inlier_count, squared_error, input_squares = [], 0, 0.0, 0.0
    input_sum = torch.zeros(dictionary.sae.cfg.d_in, dtype=torch.float64)
    with track_progress(name="Encoding", total=int(features.lengths.sum()), unit="token") as progress:
        for chunk in _iterate_chunks(dictionary, features):
            inputs = dictionary.preprocess(chunk)
            is_inlier = ~dictionary.get_outlier_mask(inputs)
            codes, reconstruction = dictionary.reconstruct(chunk)
            squared_error += float((reconstruction - inputs)[is_inlier].square().sum())
            if len(inliers := inputs[is_inlier]):
                # Centered moments are exact enough in float32, so the inputs stay on the device.
                variance, mean = torch.stack(torch.var_mean(inliers, dim=0, correction=0)).cpu().double()
                inlier_count += len(inliers)
                input_sum += len(inliers) * mean
                input_squares += len(inliers) * float((variance + mean**2).sum())
            blocks.append(_convert_to_scipy(codes))
            progress.update(len(chunk))
    tokens = sparse.vstack(blocks, format="csr")
    total_variance = input_squares - float(input_sum.square().sum()) / max(inlier_count, 1)
    can_reconstruct = inlier_count and dictionary.retained_latents is None
    is_dead = np.ones(dictionary.size, dtype=bool)
    is_dead[tokens.indices] = False
    return tokens, {
        "dictionary": dictionary.name,
        "latents": dictionary.size,
        "l0": tokens.nnz / max(inlier_count, 1),
        "explained_variance": 1 - squared_error / max(total_variance, 1e-30) if can_reconstruct else np.nan,
        "dead": float(is_dead.mean()),
    }


def _convert_to_scipy(coo_tensor: Codes) -> sparse.csr_array:
    coordinates = tuple(coo_tensor.indices().int().cpu())
    return sparse.csr_array((coo_tensor.values().cpu(), coordinates), coo_tensor.shape)


def _max_pool(tokens: sparse.csr_array, lengths: Int[np.ndarray, " example"]) -> sparse.csr_array:
    cells = tokens.tocsc().tocoo()  # sorted by latent, then by token
    rows, columns = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[cells.row], cells.col
    starts = np.flatnonzero((np.diff(rows, prepend=-1) != 0) | (np.diff(columns, prepend=-1) != 0))
    rows, columns, peaks = rows[starts], columns[starts], np.maximum.reduceat(cells.data, starts)
    # With signed activations (AbsTopK), an implicit zero exceeds a negative maximum.
    is_stored = (peaks > 0) | (np.diff(starts, append=cells.nnz) == lengths[rows])
    coordinates = (rows[is_stored], columns[is_stored])
    return sparse.csr_array((peaks[is_stored], coordinates), (len(lengths), tokens.shape[1]))
