"""Each latent's association with errors, within questions and adjusted for confounders."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import sparse, stats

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
    question_ids: Int[np.ndarray, " example"]
    group_ids: Int[np.ndarray, " example"]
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
        strata = (
            design.question_ids if is_paired.mean() >= 0.5 else np.where(is_paired, design.question_ids, -1)
        )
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
        return {
            name: _safe_divide((labels * peaks).sum(0), (labels**2).sum(0))
            for name, labels in residual_labels.items()
        }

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

    def __init__(self, topics: np.ndarray, group_ids: Int[np.ndarray, " example"]) -> None:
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


@dataclass(frozen=True)
class _TokenModel:
    """Predicts a latent's peak from the presence of its top tokens, or its mean from their frequency."""

    occurrences: sparse.csc_array  # observation × token id
    combine: np.ufunc
    token_ids: Int[np.ndarray, "latent rank"]
    mean_activations: Float[np.ndarray, "latent rank"]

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
    token_model = _fit_token_model(activations, active, design.segments)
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
    table["stability"] = np.where(
        table.effect > 0, _compute_top_rate(resampled_effects, 1), _compute_top_rate(resampled_effects, -1)
    )
    # Benjamini-Yekutieli holds under any dependence between latents, and involves no random split.
    table["q_value"] = stats.false_discovery_control(table.p_value, method="by")
    table["shortcut"] = table.survives < 0.5
    strongest_confounder = table.filter(like="survives_").idxmin(axis=1).str.removeprefix("survives_")
    table["explained_by"] = strongest_confounder.where(table.shortcut, "")
    top_tokens = zip(token_model.token_ids, token_model.mean_activations, strict=True)
    table["top_tokens"] = [ids[means > 0].tolist() for ids, means in top_tokens]
    return table


def count_active_groups(
    pooled: sparse.csc_array, group_ids: Int[np.ndarray, " example"]
) -> Int[np.ndarray, " latent"]:
    return (build_indicator_matrix(group_ids) @ abs(pooled)).count_nonzero(axis=0)


def build_indicator_matrix(ids: Int[np.ndarray, " item"]) -> sparse.csr_array:
    """Distinct id × item. Multiplying by it sums the items of each id."""
    rows = np.unique(ids, return_inverse=True)[1].astype(np.int32)
    return sparse.csr_array(
        (np.ones(len(ids), dtype=np.float32), (rows, np.arange(len(ids), dtype=np.int32)))
    )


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


def _fit_token_model(
    activations: Activations, latents: Int[np.ndarray, " latent"], segments: sparse.csr_array | None
) -> _TokenModel:
    """Rank token ids by the sum of squares that they explain, which is neutral to their frequency."""
    ids = activations.token_ids.astype(np.int32)
    positions = np.arange(len(ids), dtype=np.int32)
    id_indicator = sparse.csr_array((np.ones(len(ids), dtype=np.float32), (ids, positions)))
    id_counts = np.bincount(ids).astype(np.float32)
    sums = (id_indicator @ activations.tokens).tocsc()  # token id × latent
    explained_squares = sums.data**2 / (id_counts[sums.indices] + 1)
    top_ids = np.zeros((len(latents), TOP_TOKEN_COUNT), dtype=np.int64)
    top_sums = np.zeros(top_ids.shape, dtype=np.float32)
    for row, (start, end) in enumerate(zip(sums.indptr[latents], sums.indptr[latents + 1], strict=True)):
        cells = start + np.argsort(-explained_squares[start:end], kind="stable")[:TOP_TOKEN_COUNT]
        top_ids[row, : len(cells)], top_sums[row, : len(cells)] = sums.indices[cells], sums.data[cells]
    means = _safe_divide(top_sums, id_counts[top_ids])
    if segments is not None:
        return _TokenModel(sparse.csc_array(segments @ id_indicator.T), np.add, top_ids, means)
    presence = sparse.csc_array(build_indicator_matrix(activations.example_indices) @ id_indicator.T > 0)
    return _TokenModel(presence, np.maximum, top_ids, means)


def _project_out(values: Matrix, orthonormal_basis: Matrix) -> Matrix:
    return values - orthonormal_basis @ (orthonormal_basis.T @ values)


def _residualize_columns(values: Matrix, regressors: Matrix) -> Matrix:
    """Subtract from each column of `values` its projection on the same column of `regressors`."""
    return values - regressors * _safe_divide((values * regressors).sum(0), (regressors**2).sum(0))


def _safe_divide(
    numerator: Float[np.ndarray, "*shape"], denominator: Float[np.ndarray, "*#shape"]
) -> Float[np.ndarray, "*shape"]:
    """Zero where the denominator is numerically zero."""
    return numerator / np.where(np.abs(denominator) > 1e-5, denominator, np.inf).astype(denominator.dtype)
