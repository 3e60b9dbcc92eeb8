"""Decomposes a risk logit into additive parts: by feature and token, or by the latents of any dictionary."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from einops import reduce
from jaxtyping import Float, Shaped
from torch import Tensor

from halluscope import plots
from halluscope.data import Example, Examples
from halluscope.detector.calibration import Calibration
from halluscope.detector.ensemble import FeatureKey, PerToken, ProbeEnsemble, Reduced, select_probe_values
from halluscope.detector.risk_model import BASE_PART
from halluscope.errors import InputError
from halluscope.model import Feature, HookedModel, Max, Tokens
from halluscope.model.gradients import compute_differentiable_signals, freeze_parameters
from halluscope.model.hooks import ATTENTION_KINDS
from halluscope.plots.text import Labels, format_latent_names, format_token
from halluscope.probes.pooling import SoftWindow, Sum
from halluscope.progress import track_progress
from halluscope.sae.dictionary import Dictionary
from halluscope.sae.encoding import compute_latent_contributions, load_for_examples
from halluscope.sae.validation import require_integer

_DTYPES = {"position": "Int64", "layer": "Int64", "head": "Int64", "dictionary": "str", "latent": "Int64"}
_ERROR_PART, _REMAINDER_PART = "reconstruction error", "remainder"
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


@torch.inference_mode(False)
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
    attribution: pd.DataFrame, by: str, k: int | None, labels: Labels | None, descriptions: pd.DataFrame
) -> pd.DataFrame:
    """The base, the `k` largest groups by absolute contribution, and the sum of the others."""
    if by not in _GROUP_COLUMNS:
        raise InputError(f"Cannot split the logit by {by!r}. Choose from {', '.join(_GROUP_COLUMNS)}.")
    base, parts, columns = attribution[:1], attribution[1:], _GROUP_COLUMNS[by]
    sums = parts.groupby(columns, sort=False).contribution.sum()
    largest = sums.iloc[np.argsort(-sums.abs().to_numpy(), kind="stable")[:k]].reset_index()
    rows = largest.to_dict("records")
    if by == "latent":
        names = format_latent_names(largest.merge(descriptions, how="left").to_dict("records"), labels)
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
    layers = signal.get_layers(model.architecture)
    return [{"layer": layer, "head": head} for layer in layers for head in heads]


@dataclass(frozen=True, eq=False, repr=False)
class LatentExplanation(plots.TableResult):
    """Rows whose `contribution` sums to the risk logit.

    They are the base, the reconstruction error, the remainder, and each active latent by descending
    magnitude, with the `position` and `token` of its largest contribution.
    """

    threshold: float

    def plot(self, k: int = 12, *, labels: plots.Labels | None = None) -> plots.Figure:
        """Plot a waterfall of the `k` largest latents and the other rows. `labels` maps latents to names."""
        require_integer("k", k, minimum=0)
        others, latents = self.table[self.table.latent.isna()], self.table.dropna(subset="latent")
        parts = [others[:1], latents[:k].assign(part=_format_parts(latents[:k], labels))]
        if len(latents) > k:
            name, total = f"{len(latents) - k:,} other latents", latents.contribution[k:].sum()
            parts.append(pd.DataFrame({"part": [name], "contribution": total}))
        return plots.waterfall(pd.concat([*parts, others[1:]]), self.threshold, "The risk logit by latent")


@torch.inference_mode(False)
def explain_latents(
    ensemble: ProbeEnsemble,
    calibration: Calibration,
    example: Example,
    pieces: Sequence[str],
    logit: float,
    threshold: float,
    sae: Any,
    steps: int,
) -> LatentExplanation:
    """Implements `Result.explain_latents`.

    The path of integration scales the answer tokens' latents and reconstruction error together, from zero to
    their values. The remainder is the logit at that path's start, minus the base, plus the
    integration error.
    """
    require_integer("steps", steps, minimum=1)
    model = ensemble.model
    dictionaries = load_for_examples(sae, model, Examples([example]))
    if len(dictionaries) > 1:
        raise InputError(f"sae must be a single dictionary, got {len(dictionaries)}.")
    (dictionary,), (text,) = dictionaries, model.encode_many([example])
    activations = model.read([text], [dictionary.feature], keep=False)[dictionary.feature][:, 0]
    deviation = dictionary.compute_deviation(activations)
    midpoints = track_progress((np.arange(steps) + 0.5) / steps, name="Integrating gradients")
    compute_gradient = partial(_compute_logit_gradient, ensemble, calibration, text, dictionary)
    mean_gradient = torch.stack([compute_gradient((x - 1) * deviation) for x in midpoints]).mean(0)

    by_token = compute_latent_contributions(dictionary, activations, mean_gradient).tocsc()
    columns = np.flatnonzero(np.diff(by_token.indptr))
    by_token = by_token[:, columns].toarray().astype(float)
    positions = np.abs(by_token).argmax(0)
    latents = pd.DataFrame({"dictionary": dictionary.name, "latent": dictionary.latent_indices[columns]})
    tokens = [pieces[position] for position in positions]
    latents = latents.assign(position=positions, token=tokens, contribution=by_token.sum(0))
    latents = latents.sort_values("contribution", key=np.abs, ascending=False, kind="stable")
    latents = latents.merge(dictionary.labels[["latent", "label", "supervised"]], how="left")
    latents.insert(0, "part", _format_parts(latents, None))

    base, latent_total = calibration.intercept, float(latents.contribution.sum())
    error = float((mean_gradient.double() * deviation).sum()) - latent_total
    remainder = logit - base - latent_total - error
    others = {"part": [BASE_PART, _ERROR_PART, _REMAINDER_PART], "contribution": [base, error, remainder]}
    table = pd.concat([pd.DataFrame(others), latents], ignore_index=True)[latents.columns]
    summary = (
        f"The logit {logit:+z.2f} is the base ({base:+z.2f}), {len(latents):,} latents of {dictionary.name} "
        f"({latent_total:+z.2f}), their reconstruction error ({error:+z.2f}) and a "
        f"remainder ({remainder:+z.2f})."
    )
    return LatentExplanation(table.astype({"latent": "Int64", "position": "Int64"}), summary, threshold)


def _compute_logit_gradient(
    ensemble: ProbeEnsemble,
    calibration: Calibration,
    text: Tokens,
    dictionary: Dictionary,
    shift: Float[Tensor, "token width"],
) -> Float[Tensor, "token width"]:
    """The logit's gradient to the answer's activations at the dictionary's site, with `shift` added."""
    shift = shift.clone().requires_grad_()
    hook = dictionary.hook_name, partial(_shift_answer, shift, text.answer_start)
    with freeze_parameters(ensemble.model):
        signals = compute_differentiable_signals(ensemble.model, text, ensemble.signals, [hook])
        scores = ensemble.compute_scores(ensemble.reduce_answer(ensemble.compute_token_values(signals)))[0]
        logit = scores @ torch.from_numpy(calibration.slope * calibration.weights)
        if not logit.requires_grad:  # every probe reads upstream of the site
            return torch.zeros_like(shift)
        return torch.autograd.grad(logit, shift)[0]


def _shift_answer(
    shift: Float[Tensor, "token width"], answer_start: int, activations: Float[Tensor, "1 pos *unit"]
) -> Float[Tensor, "1 pos *unit"]:
    padded = torch.nn.functional.pad(shift, (0, 0, answer_start, 0))
    return activations + padded.to(activations).reshape(activations.shape)


def _format_parts(latents: pd.DataFrame, labels: plots.Labels | None) -> list[str]:
    rows = [row | {"top_tokens": [row["token"]]} for row in latents.to_dict("records")]
    return format_latent_names(rows, labels)
