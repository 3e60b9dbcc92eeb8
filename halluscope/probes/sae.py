"""A probe on SAE latents, which also reports the red flags that are active in an answer."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, get_args

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from halluscope.data import load_examples
from halluscope.errors import InputError, ModelMismatchError
from halluscope.model import Feature, HookedModel, Max
from halluscope.model.hooks import Hook
from halluscope.probes.base import OutOfFoldResult, TrainingSet
from halluscope.probes.dictionaries import get_candidate_features, select_best_layer
from halluscope.probes.logistic import LogisticProbe
from halluscope.probes.protocols import TokenValues
from halluscope.probes.solver import cross_fit
from halluscope.red_flags import Direction, Ranking
from halluscope.red_flags.ranking import SORT_KEYS, build_ranking, get_ranking_features, select_top_latents
from halluscope.red_flags.statistics import count_active_groups
from halluscope.red_flags.thresholds import FIRED_DTYPES, fit_activation_thresholds, interpolate_thresholds
from halluscope.red_flags.token_properties import PROPERTY_FEATURES
from halluscope.sae import Dictionary, load_dictionaries
from halluscope.sae.dictionary import resolve_latents
from halluscope.sae.encoding import build_latent_table, fit_max_norm, fit_preprocessing, get_chunk_size
from halluscope.sae.loading import GENERAL_RELEASE, find_general_dictionary
from halluscope.sae.training import train_dictionary
from halluscope.sae.validation import require_integer
lazy from halluscope.sae.pruning import prune_dictionary

type Columns = Int[np.ndarray, " column"]  # indices into the concatenated encodings of dictionaries

_MONITORED_COUNT = 50  # red flags that every result is checked for, if they are significant
_MAX_Q_VALUE = 0.05
_LISTED_COUNT = 100  # latents in each direction that keep their examples and survive pruning
_SAVED_ROW_COUNT = 1000  # rows in each direction that a pruned dictionary keeps in a saved ranking
_MAX_REGRESSORS = 4096
_MIN_PRUNED_SIZE = 2**14  # larger than any dictionary of `train_sae`'s default size
_QUANTILE_COUNT = 200
_PENALTIES = (0.05, 0.2, 0.6, 2.0)


class SAEProbe(LogisticProbe):
    """A logistic regression on each latent's maximum over the answer.

    Args:
        sae: Anything that `rank_latents` accepts. The default is "general" if the model has it, and else a
            dictionary that is trained on the training answers.
        k: Limits the regression to this many latents, by recursive elimination within each fold.
        adjust_for: Names of columns of the examples that the ranking is adjusted for.
        force_sae: Accept a dictionary that explains under 0.3 of the activations' variance.
    """

    name = "sae"
    config_keys = ("has_pretrained_sae", "k", "adjust_for", "force_sae")
    _red_flag_keys = ("monitored_flags", "truthful_quantiles", "activation_thresholds")
    state_keys = (*LogisticProbe.state_keys, "dictionaries", "health", "table", "columns", *_red_flag_keys)
    dictionaries: list[Dictionary]  # large ones are pruned to the latents that are scored or listed
    health: pd.DataFrame  # L0, explained variance and dead fraction on the training answers
    table: pd.DataFrame  # the ranking
    columns: Int[Tensor, " latent"]  # the feature's columns in the concatenated encodings of `dictionaries`
    monitored_flags: pd.DataFrame  # the top significant red flags; `slot` indexes `columns`
    truthful_quantiles: Float[Tensor, "quantile red_flag"]  # their peaks in truthful training answers
    activation_thresholds: Float[np.ndarray, "log2_length red_flag"]
    _sae_spec: Any = None
    _full_dictionaries: list[Dictionary] | None = None
    _ranking: Ranking | None = None

    def __init__(
        self,
        sae: Any = None,
        *,
        k: int | None = None,
        adjust_for: Sequence[str] = (),
        force_sae: bool = False,
    ) -> None:
        require_integer("k", k, minimum=1, optional=True)
        self._sae_spec, self.has_pretrained_sae = sae, sae is not None
        self.k, self.adjust_for, self.force_sae = k, adjust_for, force_sae

    @classmethod
    def from_ranking(cls, ranking: Ranking, weight: Float[Tensor, " latent"], bias: float) -> Self:
        """A fitted probe with external weights, one for each latent's peak, and the ranking's red flags."""
        if weight.shape != (latent_count := len(ranking.activations.latents),):
            raise InputError(f"weight must have shape ({latent_count},), got {tuple(weight.shape)}.")
        probe = cls(ranking.dictionaries, adjust_for=ranking.adjust_for, force_sae=ranking.force_sae)
        weight = weight.detach().float().cpu()
        columns = probe._set_ranking(ranking, np.flatnonzero(weight.numpy()))
        probe.weight, probe.bias, probe.penalty = {"latents": weight[columns]}, float(bias), 0.0
        return probe

    def get_training_features(self, model: HookedModel) -> Sequence[Feature]:
        dictionaries = self._load_full_dictionaries(model)
        if self.has_pretrained_sae:
            return get_ranking_features(dictionaries)
        return [*([d.feature for d in dictionaries] or get_candidate_features(model)), *PROPERTY_FEATURES]

    def features(self, model: HookedModel) -> dict[str, Feature]:
        labels, columns, start = [], [], 0
        for dictionary in self.dictionaries:
            own = self.columns[(self.columns >= start) & (self.columns < start + dictionary.size)] - start
            site = {"dictionary": dictionary.name, "layer": dictionary.site[1]}
            labels += [site | {"latent": index} for index in dictionary.latent_indices[own.numpy()].tolist()]
            columns.append(own)
            start += dictionary.size
        signals = tuple(dictionary.signal for dictionary in self.dictionaries)
        transform = partial(_encode_columns, self.dictionaries, columns)
        return {"latents": Feature(signals, Max(), transform, labels)}

    def cross_fit(self, data: TrainingSet) -> OutOfFoldResult:
        ranking = self._fit_ranking(data)

        # The regressors are selected without labels, so the out-of-fold scores are unbiased.
        pooled = ranking.activations.pooled
        group_counts = count_active_groups(pooled, data.examples.group_ids)
        regressor_count = np.clip((group_counts > 1).sum(), 1, _MAX_REGRESSORS)
        regressors = np.argsort(-group_counts, kind="stable")[:regressor_count]
        peaks = torch.from_numpy(pooled[:, regressors].toarray())
        device = data.model.device
        fits = cross_fit(peaks, data.labels, data.folds, _PENALTIES, self.k, power=0.5, device=device)

        has_weight = fits.weight.any(0).numpy()
        columns = self._set_ranking(ranking, regressors[has_weight] if has_weight.any() else regressors)
        weight = torch.zeros(len(fits.weight), len(columns))
        weight[:, columns.searchsorted(regressors[has_weight])] = fits.weight[:, has_weight]
        fold_probes = self.set_fold_weights(replace(fits, weight=weight), {"latents": weight.shape[1:]})
        return OutOfFoldResult(fold_probes, fits.held_out)

    def get_red_flags(self, k: int, direction: Direction, by: str) -> pd.DataFrame:
        if self._ranking is not None:
            return self._ranking.top(k, direction=direction, by=by)
        if by in ("mutual_information", "causal"):
            raise InputError(f"by={by!r} requires examples. Use `detector.ranking(examples).top`.")
        top = select_top_latents(self.table, k, direction, by)
        if len(top) > _SAVED_ROW_COUNT and self.health.latents.max() >= _MIN_PRUNED_SIZE:
            raise InputError(f"k must be at most {_SAVED_ROW_COUNT} for a saved large dictionary, got {k}.")
        return top.reset_index(drop=True)

    def get_ranking(self, model: HookedModel, examples: Any, seed: int) -> Ranking:
        if examples is None:
            if self._ranking is None:
                raise InputError("A saved detector does not store its training examples. Pass `examples`.")
            return self._ranking
        examples, dictionaries = load_examples(examples).select_labelled(), self._get_largest_dictionaries()
        features = model.extract(examples, get_ranking_features(dictionaries))
        dictionaries = [fit_max_norm(d, features) if d.max_norm is None else d for d in dictionaries]
        return build_ranking(model, dictionaries, examples, features, self.adjust_for, self.force_sae, seed)

    def build_ablation_hooks(self, latents: Any) -> list[tuple[str, Hook]]:
        grouped = resolve_latents(self._get_largest_dictionaries(), latents)
        return [dictionary.build_scaling_hook(indices, 0) for dictionary, indices in grouped.items()]

    def find_fired_red_flags(self, values: TokenValues, answer_length: int | None = None) -> pd.DataFrame:
        """Each unusually active red flag at its peak token, by descending effect.

        Args:
            values: The probe's features for the tokens to check.
            answer_length: The token count that the thresholds allow for. The default is that of `values`.
        """
        peaks, positions = values["latents"][:, self.monitored_flags.slot.tolist()].max(0)
        percentiles = (self.truthful_quantiles < peaks).float().mean(0) * 100
        table = self.monitored_flags.assign(
            position=positions.numpy(), activation=peaks.numpy(), percentile=percentiles.numpy()
        )
        length = answer_length or len(values["latents"])
        is_unusual = peaks.numpy() > interpolate_thresholds(self.activation_thresholds, length)
        table = table.loc[is_unusual, list(FIRED_DTYPES)].reset_index(drop=True)
        return table.astype(FIRED_DTYPES)  # A checkpoint has no dtypes for an empty table.

    def state_dict(self) -> dict[str, Any]:
        """Of a pruned dictionary's ranking, only the retained, significant and top rows are included."""
        state = super().state_dict()
        if "table" in state and any(d.retained_latents is not None for d in self.dictionaries):
            table, keys = self.table, ["dictionary", "latent"]
            retained = pd.MultiIndex.from_frame(build_latent_table(self.dictionaries)[keys])
            is_retained = pd.MultiIndex.from_frame(table[keys]).isin(retained)
            is_top = table.index.isin(_find_top_columns(table, _SAVED_ROW_COUNT))
            state["table"] = table[is_retained | is_top | (table.q_value < _MAX_Q_VALUE)]
        return state

    def without_training_text(self) -> Self:
        clone = copy.copy(self)
        clone.table, clone._ranking = self.table.assign(examples=[[] for _ in self.table.index]), None
        return clone

    def move_to_device(self, device: torch.device) -> None:
        for dictionary in self.dictionaries:
            dictionary.sae.to(device)

    def _get_largest_dictionaries(self) -> list[Dictionary]:
        """The unpruned dictionaries, unless the probe was loaded from a checkpoint."""
        return self.dictionaries if self._ranking is None else self._ranking.dictionaries

    def _load_full_dictionaries(self, model: HookedModel) -> list[Dictionary]:
        """Empty if a dictionary must be trained."""
        if not self.has_pretrained_sae:
            return load_dictionaries(GENERAL_RELEASE, model) if find_general_dictionary(model.name) else []
        spec = self._full_dictionaries or (self.dictionaries if self._sae_spec is None else self._sae_spec)
        self._full_dictionaries, self._sae_spec = load_dictionaries(spec, model), None
        if any(dictionary.retained_latents is not None for dictionary in self._full_dictionaries):
            raise InputError(
                "Fitting requires the full dictionary, but a saved detector has only part of a large one. "
                "Create a new Detector, and pass the original as `sae`."
            )
        return self._full_dictionaries

    def _fit_ranking(self, data: TrainingSet) -> Ranking:
        model, examples, features, seed = data.model, data.examples, data.features, data.seed
        if dictionaries := self._load_full_dictionaries(model):
            fitted = [fit_preprocessing(dictionary, model, features) for dictionary in dictionaries]
            try:
                return build_ranking(model, fitted, examples, features, self.adjust_for, self.force_sae, seed)
            except ModelMismatchError:
                if self.has_pretrained_sae:
                    raise
        # There is no default dictionary, or it does not reconstruct this text.
        layer = dictionaries[0].site[1] if dictionaries else select_best_layer(data)
        dictionary = train_dictionary(model, features, layer, seed=seed)
        return build_ranking(model, [dictionary], examples, features, self.adjust_for, True, seed)

    def _set_ranking(self, ranking: Ranking, scored_columns: Columns) -> Columns:
        """Set all state but the weights. Return the ranking's columns that the feature has, in order."""
        self._ranking = ranking
        self.health, self.table = ranking.health, ranking.attach_examples(_LISTED_COUNT)
        top = select_top_latents(ranking.table, _MONITORED_COUNT, "hallucinated")
        columns = np.union1d(scored_columns, top.index)
        self.dictionaries, retained_columns = _prune_dictionaries(ranking, columns)
        self.columns = torch.from_numpy(retained_columns.searchsorted(columns))

        flags, is_truthful = top[top.q_value < _MAX_Q_VALUE], ranking.examples.labels == 0
        slots = columns.searchsorted(flags.index)
        self.monitored_flags = flags.filter(list(FIRED_DTYPES)).assign(slot=slots).reset_index(drop=True)
        self.activation_thresholds = fit_activation_thresholds(ranking.activations, is_truthful, flags)
        peaks = ranking.activations.pooled[:, flags.index.to_numpy()].toarray()
        truthful_peaks = np.sort(peaks[is_truthful], 0)
        ranks = np.linspace(0, len(truthful_peaks) - 1, _QUANTILE_COUNT).round().astype(int)
        self.truthful_quantiles = torch.from_numpy(truthful_peaks[ranks])
        return columns


def _find_top_columns(table: pd.DataFrame, k: int) -> Columns:
    """The index of the top `k` rows by each sort key, in each direction."""
    sort_keys = table.columns.intersection(SORT_KEYS)
    tops = [select_top_latents(table, k, side, by) for side in get_args(Direction) for by in sort_keys]
    return np.concatenate([top.index for top in tops])


def _prune_dictionaries(ranking: Ranking, scored_columns: Columns) -> tuple[list[Dictionary], Columns]:
    """Prune large dictionaries to the scored and listed latents. Also return the columns that remain."""
    required_columns = np.union1d(scored_columns, _find_top_columns(ranking.table, _LISTED_COUNT))
    dictionaries, retained_columns, start = [], [], 0
    for dictionary in ranking.dictionaries:
        end = start + dictionary.size
        if dictionary.size >= _MIN_PRUNED_SIZE:
            required = required_columns[(required_columns >= start) & (required_columns < end)] - start
            dictionary = prune_dictionary(dictionary, required if len(required) else np.arange(1))
        dictionaries.append(dictionary)
        retained_columns.append(start + dictionary.latent_indices)
        start = end
    return dictionaries, np.concatenate(retained_columns)


def _encode_columns(
    dictionaries: list[Dictionary],
    columns: list[Int[Tensor, " latent"]],
    *signals: Float[Tensor, "token 1 width"],
) -> Float[Tensor, "token latent"]:
    blocks = []
    for dictionary, own_columns, signal in zip(dictionaries, columns, signals, strict=True):
        chunks = signal[:, 0].split(min(512, get_chunk_size(dictionary)))
        blocks.append(torch.cat([dictionary.encode_columns(chunk, own_columns) for chunk in chunks]))
    return torch.cat(blocks, dim=1)
