"""Unadjusted per-latent statistics, including the published rankings."""

from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy import sparse, special
from torch import Tensor

from halluscope.model import Feature, Features, Max
from halluscope.progress import track_progress
from halluscope.sae.dictionary import Dictionary

_BIN_COUNT = 20
_BLOCK_LATENTS = 2048

type Labels = Float[np.ndarray, " example"]


def compute_class_statistics(pooled: sparse.csc_array, labels: Labels) -> pd.DataFrame:
    """Each column's AUROC, firing rates, and the statistics of Ferrando et al. and Kantamneni et al."""
    starts = range(0, pooled.shape[1], _BLOCK_LATENTS)
    tables = [
        _compute_block_statistics(pooled[:, start : start + _BLOCK_LATENTS], labels) for start in starts
    ]
    return pd.concat(tables, ignore_index=True)


def compute_mutual_information(
    dictionary: Dictionary, features: Features, pooled: sparse.csc_array, labels: Labels
) -> Float[np.ndarray, " latent"]:
    """RAGLens's statistic: bits between the label and the binned peak pre-activation, signed by direction.

    An SAE without a linear encoder column for each latent is ranked by `pooled`, its peak activations.
    """
    encoder = getattr(dictionary.sae, "W_enc", None)
    has_linear_encoder = encoder is not None and encoder.shape[1] == dictionary.size
    class_indicator, blocks = np.stack([labels, 1 - labels]), []
    for columns in track_progress(
        torch.arange(dictionary.size).split(_BLOCK_LATENTS), name="Binning latents"
    ):
        if has_linear_encoder:
            project = partial(_compute_preactivations, dictionary, columns)
            peaks = features[Feature(dictionary.signal, Max(), project)].numpy()
        else:
            peaks = pooled[:, columns.numpy()].toarray()
        edges = np.quantile(peaks, np.arange(1, _BIN_COUNT) / _BIN_COUNT, axis=0)
        bins = np.sum([peaks > edge for edge in edges], axis=0)
        joint = np.stack([class_indicator @ (bins == index) for index in range(_BIN_COUNT)]) / len(peaks)
        independent = joint.sum(0) * joint.sum(1, keepdims=True)
        bits = special.rel_entr(joint, independent).sum((0, 1)) / np.log(2)
        blocks.append(bits * np.sign((labels - labels.mean()) @ peaks))
    return np.concatenate(blocks)


def _compute_preactivations(
    dictionary: Dictionary, columns: Int[Tensor, " latent"], activations: Float[Tensor, "token 1 width"]
) -> Float[Tensor, "token latent"]:
    """Without each latent's bias and scale, which change no quantile bin. Attention sinks get the minimum."""
    inputs = dictionary.preprocess(activations[:, 0])
    preactivations = dictionary.normalize(inputs) @ dictionary.sae.W_enc[:, columns]
    return torch.where(
        dictionary.get_outlier_mask(inputs)[:, None], preactivations.amin(0), preactivations
    ).cpu()


def _compute_block_statistics(pooled: sparse.csc_array, labels: Labels) -> pd.DataFrame:
    class_indicator = np.stack([labels, 1 - labels])
    class_sizes = class_indicator.sum(1, keepdims=True)
    firing_rates, means, mean_squares = (
        class_indicator @ values / class_sizes
        for values in (pooled != 0, pooled, pooled.astype(float).power(2))
    )
    squared_standard_errors = (mean_squares - means**2).clip(0) / np.maximum(class_sizes - 1, 1)
    return pd.DataFrame(
        {
            "auroc": _compute_sparse_auroc(pooled, labels),
            "rate_hallucinated": firing_rates[0],
            "rate_truthful": firing_rates[1],
            "firing_rate": firing_rates[0] - firing_rates[1],
            "mean_difference": means[0] - means[1],
            "welch": (means[0] - means[1]) / np.sqrt(squared_standard_errors.sum(0)).clip(1e-12),
        }
    )


def _compute_sparse_auroc(pooled: sparse.csc_array, labels: Labels) -> Float[np.ndarray, " latent"]:
    """The Mann-Whitney statistic, in which each column's implicit zeros share one rank."""
    is_positive, wins = labels[pooled.indices] == 1, np.empty(pooled.shape[1])
    positive_count, negative_count = labels.sum(), len(labels) - labels.sum()
    for column, (start, end) in enumerate(pairwise(pooled.indptr)):
        values, mask = pooled.data[start:end], is_positive[start:end]
        # The last query is the positives' implicit zero. A tie counts as half.
        queries, negatives = np.r_[np.sort(values[mask]), 0], np.sort(values[~mask])
        counts = (negatives.searchsorted(queries, "left") + negatives.searchsorted(queries, "right")) / 2
        counts += (negative_count - len(negatives)) * np.heaviside(queries, 0.5)
        wins[column] = counts[:-1].sum() + counts[-1] * (positive_count - mask.sum())
    return wins / (positive_count * negative_count)
