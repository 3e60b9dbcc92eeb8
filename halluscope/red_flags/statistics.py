"""Each latent's association with errors: adjusted for confounders within questions, and unadjusted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy import sparse, special, stats
from torch import Tensor

from halluscope.model import Feature, Features, Max
from halluscope.progress import track_progress
from halluscope.sae.dictionary import Dictionary
from halluscope.sae.encoding import Activations

TOP_TOKEN_COUNT = 5
STABILITY_RANK = 20  # `stability` is the fraction of bootstrap resamples in which a latent reaches this rank
_MIN_ACTIVE_GROUPS = 3
_RESAMPLE_COUNT = 200
_MAX_CLUSTERS = 2048  # more groups are merged, which keeps the clusters independent and bounds the cost
_MIN_TOPIC_GROUPS = 5
# Outside any one topic, a general latent retains this fraction of its effect, or this significant effect.
_MIN_GENERAL_FRACTION, _MIN_GENERAL_EFFECT = 1 / 3, 0.2
_MIN_TOPIC_Z_SCORE = 2.5
_MAX_DENSE_CELLS = 2**22  # example × latent
_BIN_COUNT = 20
_BLOCK_LATENTS = 2048

type Labels = Float[np.ndarray, " example"]
type Ids = Int[np.ndarray, " example"]
type Matrix = Float[np.ndarray, "example latent"]
type PerLatent = Float[np.ndarray, " latent"]


@dataclass(frozen=True)
class Design:
    """The labels, clusters and covariates of the regression's observations.

    Attributes:
        topics: Partitions of the observations, as topic names.
        segments: Observation × token weights, which average the error tokens or the control tokens of one
            answer. With None, an observation is an answer's peak.
    """

    labels: Float[np.ndarray, " example"]
    question_ids: Ids
    group_ids: Ids
    covariates: dict[str, Float[np.ndarray, "example column"]]
    topics: Sequence[np.ndarray] = ()
    segments: sparse.csr_array | None = None


class _FixedEffectsRegression:
    """Regresses latents on the label, with an intercept for each question that has both classes.

    `token_predictions` is one more covariate for each latent: its activation as predicted from token ids.
    """

    def __init__(self, design: Design) -> None:
        error_rates = pd.Series(design.labels).groupby(design.question_ids).transform("mean").to_numpy()
        is_paired = (error_rates > 0) & (error_rates < 1)
        # If under half of the rows are paired, the unpaired questions share one intercept.
        strata = np.where(is_paired | (is_paired.mean() >= 0.5), design.question_ids, -1)
        self.group_indicator = build_indicator_matrix(design.group_ids % _MAX_CLUSTERS)
        self._segment_sizes = None if design.segments is None else np.diff(design.segments.indptr)
        self._stratum_indicator = build_indicator_matrix(strata)
        self._stratum_sizes = self._stratum_indicator.sum(1)[:, None].astype(np.float32)
        self._labels = self._demean(design.labels[:, None])
        self._bases = {name: self._compute_basis(values) for name, values in design.covariates.items()}
        all_covariates = np.hstack([np.zeros_like(self._labels), *design.covariates.values()])
        self._joint_basis = self._compute_basis(all_covariates)

    def compute_slopes(self, peaks: Matrix, token_predictions: Matrix) -> dict[str | None, PerLatent]:
        """The class difference adjusted for each covariate alone. The key None is the unadjusted one."""
        peaks = self._demean(peaks)
        residual_labels: dict[str | None, Matrix] = {None: self._labels}
        residual_labels["tokens"] = _residualize_columns(self._labels, self._demean(token_predictions))
        for name, basis in self._bases.items():
            residual_labels[name] = _project_out(self._labels, basis)
        return {name: _compute_slopes(peaks, labels) for name, labels in residual_labels.items()}

    def residualize(self, peaks: Matrix, token_predictions: Matrix) -> tuple[Matrix, Matrix]:
        """The labels and the peaks, each adjusted for all covariates."""
        labels, peaks, token_predictions = (
            _project_out(values, self._joint_basis)
            for values in (self._labels, self._demean(peaks), self._demean(token_predictions))
        )
        return _residualize_columns(labels, token_predictions), _residualize_columns(peaks, token_predictions)

    def compute_z_scores(self, labels: Matrix, peaks: Matrix) -> PerLatent:
        """A score test on residuals. Each variance is too small for some rare latents: use the larger."""
        group_scores = self.group_indicator @ (labels * peaks)
        degrees_of_freedom = max(1, len(peaks) - len(self._stratum_sizes) - self._joint_basis.shape[1] - 1)
        clustered_variance = (group_scores**2).sum(0)
        homoscedastic_variance = (labels**2).sum(0) * (peaks**2).sum(0) / degrees_of_freedom
        variance = np.maximum(clustered_variance, homoscedastic_variance)
        if self._segment_sizes is not None:
            # A rare latent is absent from most short segments, which both estimates would take for an effect.
            variance = np.maximum(variance, (1 / self._segment_sizes).astype(np.float32) @ labels**2)
        return _safe_divide(group_scores.sum(0), np.sqrt(variance))

    def _demean(self, values: Matrix) -> Matrix:
        values = values.astype(np.float32)
        stratum_means = self._stratum_indicator @ values / self._stratum_sizes
        return values - self._stratum_indicator.T @ stratum_means

    def _compute_basis(self, covariates: Matrix) -> Matrix:
        scaled = covariates / (np.abs(covariates).max(0) + 1e-12)
        vectors, singular_values, _ = np.linalg.svd(self._demean(scaled), full_matrices=False)
        return vectors[:, singular_values > 1e-4]


class _TopicTest:
    """Finds the latents whose effect is mostly lost without one topic of a partition."""

    def __init__(self, topics: np.ndarray, group_ids: Ids) -> None:
        topic_ids, self._names = pd.factorize(topics)
        cell_ids = topic_ids * _MAX_CLUSTERS + group_ids % _MAX_CLUSTERS
        self._cell_indicator = build_indicator_matrix(cell_ids)
        self._topic_indicator = build_indicator_matrix(np.unique(cell_ids) // _MAX_CLUSTERS)
        self._is_testable = (self._topic_indicator.sum(1) >= _MIN_TOPIC_GROUPS) & (self._names != "")

    def find_topics(self, products: Matrix, squares: Matrix, effect: PerLatent) -> np.ndarray:
        """Each latent's topic, or "". `effect` is the sum of `products` over the sum of `squares`."""
        products, squares = self._cell_indicator @ products, self._cell_indicator @ squares
        terms = products, squares, (products - effect * squares) ** 2, products**2
        inside = np.stack([self._topic_indicator @ term for term in terms])
        outside = inside.sum(1, keepdims=True) - inside
        inside_effect, outside_effect = (_safe_divide(sums[0], sums[1]) for sums in (inside, outside))
        variance = sum(_safe_divide(sums[2], sums[1] ** 2) for sums in (inside, outside))
        excess = np.sign(effect) * (inside_effect - outside_effect)
        remaining_fraction = _safe_divide(outside_effect, effect)
        is_specific = self._is_testable[:, None] & (outside[1] > 0.05 * inside[1])
        is_specific &= (remaining_fraction < _MIN_GENERAL_FRACTION) & (excess > 0)
        is_specific &= excess**2 > _MIN_TOPIC_Z_SCORE**2 * variance
        is_significant_outside = outside[0] ** 2 > _MIN_TOPIC_Z_SCORE**2 * outside[3]
        is_specific &= ~(is_significant_outside & (np.sign(effect) * outside_effect >= _MIN_GENERAL_EFFECT))
        best = np.where(is_specific, remaining_fraction, np.inf).argmin(0)
        return np.where(is_specific.any(0), self._names[best], "")


class _TokenModel:
    """Predicts a latent's peak from the presence of its top tokens, or its mean from their frequency."""

    def __init__(self, activations: Activations, latents: Int[np.ndarray, " latent"], design: Design) -> None:
        ids = activations.token_ids.astype(np.int32)
        positions = np.arange(len(ids), dtype=np.int32)
        id_indicator = sparse.csr_array((np.ones(len(ids), dtype=np.float32), (ids, positions)))
        id_counts = np.bincount(ids).astype(np.float32)
        sums = (id_indicator @ activations.tokens).tocsc()  # token id × latent
        # Token ids are ranked by the sum of squares that they explain, which is neutral to their frequency.
        explained_squares = sums.data**2 / (id_counts[sums.indices] + 1)
        top_ids = np.zeros((len(latents), TOP_TOKEN_COUNT), dtype=np.int64)
        top_sums = np.zeros(top_ids.shape, dtype=np.float32)
        for row, (start, end) in enumerate(zip(sums.indptr[latents], sums.indptr[latents + 1], strict=True)):
            cells = start + np.argsort(-explained_squares[start:end], kind="stable")[:TOP_TOKEN_COUNT]
            top_ids[row, : len(cells)], top_sums[row, : len(cells)] = sums.indices[cells], sums.data[cells]
        self.token_ids, self.mean_activations = top_ids, _safe_divide(top_sums, id_counts[top_ids])
        self.combine: np.ufunc = np.maximum if design.segments is None else np.add
        if design.segments is None:
            occurrences = build_indicator_matrix(activations.example_indices) @ id_indicator.T > 0
        else:
            occurrences = design.segments @ id_indicator.T
        self.occurrences = sparse.csc_array(occurrences)  # observation × token id

    def predict(self, latents: Int[np.ndarray, " latent"]) -> Matrix:
        by_rank = zip(self.token_ids[latents].T, self.mean_activations[latents].T, strict=True)
        return reduce(self.combine, (self.occurrences[:, ids].toarray("C") * means for ids, means in by_rank))


def compute_latent_effects(activations: Activations, design: Design, seed: int = 0) -> pd.DataFrame:
    """One row for each latent that is active in at least 3 groups, indexed by its column in `activations`."""
    rng, regression, tokens = np.random.default_rng(seed), _FixedEffectsRegression(design), activations.tokens
    if design.segments is None:
        observations, stds = activations.pooled, _compute_column_stds(activations.pooled)
    else:
        observations, stds = (design.segments @ tokens).tocsc(), _compute_column_stds(tokens)
    active = np.flatnonzero(count_active_groups(observations, design.group_ids) >= _MIN_ACTIVE_GROUPS)
    if not len(active):
        active = np.arange(1)
    cluster_count = regression.group_indicator.shape[0]
    uniform = np.full(cluster_count, 1 / cluster_count)
    bootstrap_counts = rng.multinomial(cluster_count, uniform, _RESAMPLE_COUNT).astype(np.float32)
    token_model = _TokenModel(activations, active, design)
    topic_tests = [_TopicTest(topics, design.group_ids) for topics in design.topics]

    tables, resampled_effects = [], np.empty((_RESAMPLE_COUNT, len(active)), dtype=np.float32)
    block_count = 1 + len(active) * len(design.labels) // _MAX_DENSE_CELLS
    for block in np.array_split(np.arange(len(active)), block_count):
        peaks, std = observations[:, active[block]].toarray("C"), stds[active[block]]
        peaks, token_predictions = _safe_divide(peaks, std), _safe_divide(token_model.predict(block), std)
        residual_labels, residual_peaks = regression.residualize(peaks, token_predictions)
        products, squares = residual_labels * residual_peaks, residual_labels**2
        group_products, group_squares = (regression.group_indicator @ x for x in (products, squares))
        resampled = _safe_divide(bootstrap_counts @ group_products, bootstrap_counts @ group_squares)
        resampled_effects[:, block] = resampled
        slopes = regression.compute_slopes(peaks, token_predictions)
        effect, raw_effect = _safe_divide(group_products.sum(0), group_squares.sum(0)), slopes.pop(None)
        columns = {"effect": effect, "raw_effect": raw_effect, "survives": _safe_divide(effect, raw_effect)}
        columns |= {f"survives_{name}": _safe_divide(slope, raw_effect) for name, slope in slopes.items()}
        z_scores = regression.compute_z_scores(residual_labels, residual_peaks)
        columns["p_value"] = 2 * stats.norm.sf(np.abs(z_scores.astype(float)))
        columns["low"], columns["high"] = np.quantile(resampled, [0.025, 0.975], axis=0)
        columns["specific_to"] = np.full(len(block), "", dtype=object)
        for test in topic_tests:
            topics = test.find_topics(products, squares, effect)
            is_unassigned = (columns["specific_to"] == "") & (columns["p_value"] < 0.05)
            columns["specific_to"][is_unassigned] = topics[is_unassigned]
        tables.append(pd.DataFrame(columns, index=active[block]))

    table = pd.concat(tables).astype({"specific_to": str})
    top_rate, bottom_rate = _compute_top_rate(resampled_effects, 1), _compute_top_rate(resampled_effects, -1)
    table["stability"] = np.where(table.effect > 0, top_rate, bottom_rate)
    # Benjamini-Yekutieli holds under any dependence between latents, and involves no random split.
    table["q_value"] = stats.false_discovery_control(table.p_value, method="by")
    table["shortcut"] = table.survives < 0.5
    strongest_confounder = table.filter(like="survives_").idxmin(axis=1).str.removeprefix("survives_")
    table["explained_by"] = strongest_confounder.where(table.shortcut, "")
    top_tokens = zip(token_model.token_ids, token_model.mean_activations, strict=True)
    table["top_tokens"] = [ids[means > 0].tolist() for ids, means in top_tokens]
    return table


def count_active_groups(pooled: sparse.csc_array, group_ids: Ids) -> Int[np.ndarray, " latent"]:
    return (build_indicator_matrix(group_ids) @ abs(pooled)).count_nonzero(axis=0)


def build_indicator_matrix(ids: Int[np.ndarray, " item"]) -> sparse.csr_array:
    """Distinct id × item. Multiplying by it sums the items of each id."""
    rows = np.unique(ids, return_inverse=True)[1].astype(np.int32)
    columns = np.arange(len(ids), dtype=np.int32)
    return sparse.csr_array((np.ones(len(ids), dtype=np.float32), (rows, columns)))


def _compute_column_stds(matrix: sparse.sparray) -> PerLatent:
    weights = np.full(matrix.shape[0], 1 / matrix.shape[0])
    variances = weights @ matrix.astype(float).power(2) - (weights @ matrix) ** 2
    return np.sqrt(variances.clip(0)).astype(np.float32)


def _compute_top_rate(resampled_effects: Float[np.ndarray, "resample latent"], sign: int) -> PerLatent:
    """The fraction of resamples in which `sign × effect` ranks within `STABILITY_RANK`."""
    counts = np.zeros(resampled_effects.shape[1])
    for effects in resampled_effects:
        losses = -sign * effects
        cutoff_index = min(STABILITY_RANK, len(losses)) - 1
        candidates = np.flatnonzero(losses <= np.partition(losses, cutoff_index)[cutoff_index])
        counts[candidates] += stats.rankdata(losses[candidates]) <= STABILITY_RANK
    return counts / len(resampled_effects)


def _project_out(values: Matrix, orthonormal_basis: Matrix) -> Matrix:
    return values - orthonormal_basis @ (orthonormal_basis.T @ values)


def _residualize_columns(values: Matrix, regressors: Matrix) -> Matrix:
    """Subtract from each column of `values` its projection on the same column of `regressors`."""
    return values - regressors * _compute_slopes(values, regressors)


def _compute_slopes(values: Matrix, regressors: Matrix) -> PerLatent:
    return _safe_divide((values * regressors).sum(0), (regressors**2).sum(0))


def _safe_divide(
    numerator: Float[np.ndarray, "*shape"], denominator: Float[np.ndarray, "*#shape"]
) -> Float[np.ndarray, "*shape"]:
    """Zero where the denominator is numerically zero."""
    return numerator / np.where(np.abs(denominator) > 1e-5, denominator, np.inf).astype(denominator.dtype)


def compute_class_statistics(pooled: sparse.csc_array, labels: Labels) -> pd.DataFrame:
    """Each column's AUROC, firing rates, and the statistics of Ferrando et al. and Kantamneni et al."""
    blocks = (pooled[:, i : i + _BLOCK_LATENTS] for i in range(0, pooled.shape[1], _BLOCK_LATENTS))
    return pd.concat([_compute_block_statistics(block, labels) for block in blocks], ignore_index=True)


def compute_mutual_information(
    dictionary: Dictionary, features: Features, pooled: sparse.csc_array, labels: Labels
) -> PerLatent:
    """RAGLens's statistic: bits between the label and the binned peak pre-activation, signed by direction.

    An SAE without a linear encoder column for each latent is ranked by `pooled`, its peak activations.
    """
    encoder = getattr(dictionary.sae, "W_enc", None)
    has_linear_encoder = encoder is not None and encoder.shape[1] == dictionary.size
    class_indicator, blocks = np.stack([labels, 1 - labels]), []
    column_blocks = torch.arange(dictionary.size).split(_BLOCK_LATENTS)
    for columns in track_progress(column_blocks, name="Binning latents"):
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
    is_sink = dictionary.get_outlier_mask(inputs)[:, None]
    return torch.where(is_sink, preactivations.amin(0), preactivations).cpu()


def _compute_block_statistics(pooled: sparse.csc_array, labels: Labels) -> pd.DataFrame:
    class_indicator = np.stack([labels, 1 - labels])
    class_sizes = class_indicator.sum(1, keepdims=True)
    firing_rates, means, mean_squares = (
        class_indicator @ values / class_sizes
        for values in (pooled != 0, pooled, pooled.astype(float).power(2))
    )
    squared_standard_errors = (mean_squares - means**2).clip(0) / np.maximum(class_sizes - 1, 1)
    table = pd.DataFrame({"auroc": _compute_sparse_auroc(pooled, labels)})
    table["rate_hallucinated"], table["rate_truthful"] = firing_rates
    table["firing_rate"], table["mean_difference"] = firing_rates[0] - firing_rates[1], means[0] - means[1]
    return table.assign(welch=table.mean_difference / np.sqrt(squared_standard_errors.sum(0)).clip(1e-12))


def _compute_sparse_auroc(pooled: sparse.csc_array, labels: Labels) -> PerLatent:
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
