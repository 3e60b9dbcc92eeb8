"""Decomposes a risk logit into additive parts, and aggregates them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from einops import reduce
from jaxtyping import Float, Shaped
from torch import Tensor

from halluscope.detector.calibration import Calibration
from halluscope.detector.columns import BASE_PART
from halluscope.detector.ensemble import FeatureKey, PerToken, ProbeEnsemble, Reduced, select_probe_values
from halluscope.errors import HalluscopeError
from halluscope.model import Feature, HookedModel, Max
from halluscope.model.hooks import ATTENTION_KINDS
from halluscope.plots.text import Labels, format_latent_names, format_token
from halluscope.probes.pooling import SoftWindow, Sum

_DTYPES = {"position": "Int64", "layer": "Int64", "head": "Int64", "dictionary": "str", "latent": "Int64"}
_NO_INDICES = np.full((1, len(_DTYPES)), None)
_GROUP_COLUMNS = {
    "probe": ["probe"],
    "feature": ["probe", "feature"],
    "token": ["position", "token"],
    "layer": ["layer"],
    "head": ["layer", "head"],
    "latent": ["dictionary", "latent"],
}
_NAME_FORMATS = {
    "probe": "{probe}",
    "feature": "{probe}: {feature}",
    "layer": "layer {layer}",
    "head": "L{layer} H{head}",
}


type _Indices = Shaped[np.ndarray, "part column"]  # The columns of `_DTYPES`, as objects.


class _Block(NamedTuple):
    """The attribution rows of one feature."""

    probe: str
    feature: str
    indices: _Indices
    contributions: Float[np.ndarray, " part"]


def attribute_logit(
    ensemble: ProbeEnsemble, values: PerToken, feature_means: Reduced, calibration: Calibration
) -> pd.DataFrame:
    """Gradient × (value − training mean), which is exact for a probe that is linear in its features.

    The reducer's gradient assigns a mean to every token, a maximum to its token and a last value to the
    last token. The remainder of each probe's score is its "rest" row.
    """
    with torch.enable_grad():
        leaves = {key: value.clone().requires_grad_() for key, value in values.items()}
        reduced = ensemble.reduce_answer(leaves)
        scores = ensemble.compute_scores(reduced)[0]
        weights = calibration.slope * torch.from_numpy(calibration.weights)
        probe_totals = weights * (scores - torch.from_numpy(calibration.means))
        if probe_totals.requires_grad:
            probe_totals.sum().backward(inputs=list(leaves.values()))

    blocks = [_Block(BASE_PART, BASE_PART, _NO_INDICES, np.array([calibration.intercept]))]
    for name, remainder in zip(ensemble.probes, probe_totals.tolist(), strict=True):
        for feature_name, leaf in select_probe_values(leaves, name).items():
            if leaf.grad is not None:
                key = name, feature_name
                token_count = len(leaf) if isinstance(ensemble.reducers[key], Sum) else 1
                parts = leaf.grad.double() * (values[key] - feature_means[key] / token_count)
                if isinstance(ensemble.reducers[key], SoftWindow):  # Its value exceeds the weighted mean.
                    shares = (leaf.grad / leaf.grad.sum(0)).nan_to_num()
                    parts += leaf.grad * (reduced[key].detach() - (shares * values[key]).sum(0))
                blocks.append(_Block(*key, *_tabulate_parts(parts, values[key], ensemble, key)))
                remainder -= float(parts.sum())
        blocks.append(_Block(name, "rest", _NO_INDICES, np.array([remainder])))
    return _build_table(blocks)


def aggregate_contributions(
    attribution: pd.DataFrame, by: str, k: int | None, labels: Labels | None
) -> pd.DataFrame:
    """The base, the `k` largest groups by absolute contribution, and the sum of the others."""
    if by not in _GROUP_COLUMNS:
        raise HalluscopeError(f"Cannot split the logit by {by!r}. Choose from {', '.join(_GROUP_COLUMNS)}.")
    base, parts, columns = attribution[:1], attribution[1:], _GROUP_COLUMNS[by]
    sums = parts.groupby(columns, sort=False).contribution.sum()
    largest = sums.iloc[np.argsort(-sums.abs().to_numpy(), kind="stable")[:k]].reset_index()
    rows = largest.to_dict("records")
    if by == "latent":
        names = format_latent_names(rows, labels)
    elif by == "token":
        names = [f"{row['position']}: {format_token(row['token'])}" for row in rows]
    else:
        names = [_NAME_FORMATS[by].format_map(row) for row in rows]
    tables = [base[["contribution"]].assign(part=BASE_PART), largest.assign(part=names)]
    if len(largest) < len(sums) or parts[columns].isna().any(axis=None):
        remainder = parts.contribution.sum() - largest.contribution.sum()
        tables.append(pd.DataFrame({"part": ["everything else"], "contribution": remainder}))
    return pd.concat(tables, ignore_index=True)[["part", *columns, "contribution"]]


def sort_by_contribution(table: pd.DataFrame, attribution: pd.DataFrame) -> pd.DataFrame:
    """Sort a table whose index levels are columns of `attribution`, and whose columns are tokens."""
    sums = attribution.groupby(table.index.names).contribution.sum()
    magnitudes = sums.abs().reindex(table.index, fill_value=0).to_numpy()
    return table.iloc[np.argsort(-magnitudes, kind="stable")].rename_axis(columns="position")


def _build_table(blocks: Sequence[_Block]) -> pd.DataFrame:
    """One constructor call, since a DataFrame for each feature would cost more than the gradients."""
    probes, features, indices, contributions = zip(*blocks, strict=True)
    lengths = list(map(len, contributions))
    columns = {"probe": np.repeat(probes, lengths), "feature": np.repeat(features, lengths)}
    for (name, dtype), column in zip(_DTYPES.items(), np.concatenate(indices).T, strict=True):
        columns[name] = pd.array(column if dtype == "str" else column.astype(float), dtype)
    return pd.DataFrame(columns | {"contribution": np.concatenate(contributions)})


def _tabulate_parts(
    parts: Float[Tensor, "token *shape"],
    values: Float[Tensor, "token *shape"],
    ensemble: ProbeEnsemble,
    key: FeatureKey,
) -> tuple[_Indices, Float[np.ndarray, " part"]]:
    feature = ensemble.features[key]
    labels = _get_feature_labels(feature, ensemble.model)

    def reduce_by_label(x: Float[Tensor, "token *shape"], reduction: str) -> Float[np.ndarray, "token label"]:
        flat = x.reshape(len(x), -1)
        return reduce(flat, "token (label unit) -> token label", reduction, label=len(labels)).numpy()

    sums = reduce_by_label(parts, "sum")
    positions, label_indices = sums.nonzero()
    indices = np.array([[label.get(name) for name in _DTYPES] for label in labels], object)[label_indices]
    indices[:, 0] = positions
    if isinstance(feature.reducer, Max):  # A latent that is never active has no peak token.
        indices[reduce_by_label(values.abs(), "max").max(0)[label_indices] == 0, 0] = None
    return indices, sums[positions, label_indices]


def _get_feature_labels(feature: Feature, model: HookedModel) -> Sequence[dict]:
    """One label for each equal slice of the feature's flattened values."""
    signal = feature.signals[0]
    if feature.transform is not None:
        return feature.labels or [{}]
    if signal.kind in ("likelihood", "overlap"):
        return [{}]
    heads = range(model.n_heads) if signal.kind in ATTENTION_KINDS else [None]
    return [
        {"layer": layer, "head": head} for layer in signal.get_layers(model.architecture) for head in heads
    ]
