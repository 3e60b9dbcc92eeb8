"""Lookback Lens: each head's attention to the prompt, relative to its attention to the answer."""

from collections.abc import Sequence

import pandas as pd
import torch
from einops import rearrange
from scipy.stats import rankdata

from halluscope import plots
from halluscope.data import Examples
from halluscope.model import Feature, HookedModel, Last, Mean, Signal
from halluscope.probes.base import OutOfFoldResult, TrainingSet
from halluscope.probes.logistic import LogisticProbe
from halluscope.probes.protocols import TokenValues

_GROUNDING_HEAD_COUNT = 8


class LookbackProbe(LogisticProbe):
    """A logistic regression on all heads' lookback ratios.

    The attention row that predicts a token does not depend on it, so each token's own row is a feature too.

    Attributes:
        lookback_layers: The layers that are read: those whose attention always reaches the context.
        heads: By feature, layer and head: each class's mean ratio, the standardized weight and the AUROC.
    """

    name = "lookback"
    config_keys = ("lookback_layers",)
    state_keys = (*LogisticProbe.state_keys, "heads")
    lookback_layers: list[int]
    heads: pd.DataFrame

    def features(self, model: HookedModel) -> dict[str, Feature]:
        return _create_features(self.lookback_layers)

    def get_training_features(self, model: HookedModel) -> Sequence[Feature]:
        return list(_create_features(model.architecture.lookback_layers).values())

    def cross_fit(self, data: TrainingSet) -> OutOfFoldResult:
        self.lookback_layers = list(data.model.architecture.lookback_layers)
        out_of_fold, is_positive, values = super().cross_fit(data), data.labels == 1, data.values(self)
        ratios = torch.stack(list(values.values()), dim=1)
        positive_count, negative_count = int(is_positive.sum()), int((~is_positive).sum())
        mean_positive_rank = rankdata(ratios.flatten(1), axis=0)[is_positive].mean(0)
        columns = {
            "truthful": ratios[~is_positive].mean(0).flatten(),
            "hallucinated": ratios[is_positive].mean(0).flatten(),
            "weight": (torch.stack(list(self.weight.values())) * ratios.std(0)).flatten(),
            "auroc": (mean_positive_rank - (positive_count + 1) / 2) / negative_count,
        }
        levels = [list(values), self.lookback_layers, range(ratios.shape[3])]
        index = pd.MultiIndex.from_product(levels, names=["feature", "layer", "head"])
        self.heads = pd.DataFrame(columns, index).reset_index()
        return out_of_fold

    def get_lookback_table(self, values: TokenValues) -> pd.DataFrame:
        ratios = values["predicting"]
        levels = [self.lookback_layers, range(ratios.shape[2])]
        index = pd.MultiIndex.from_product(levels, names=["layer", "head"])
        return pd.DataFrame(rearrange(ratios, "token layer head -> (layer head) token").numpy(), index)

    def select_grounding_heads(self) -> list[tuple[int, int]]:
        best = self.heads[self.heads.feature == "predicting"].nsmallest(_GROUNDING_HEAD_COUNT, "auroc")
        return list(zip(best["layer"], best["head"], strict=True))

    def plot_heads(self, value: str, feature: str = "predicting") -> plots.Figure:
        return plots.heads(self.heads, value, feature)

    def create_figures(self, examples: Examples | None, scores: pd.DataFrame | None) -> list[plots.Figure]:
        return [self.plot_heads(value) for value in ("ratio", "difference", "auroc", "weight")]


def _create_features(layers: Sequence[int]) -> dict[str, Feature]:
    return {
        "predicting": Feature(Signal("lookback", layers), Mean()),
        "own": Feature(Signal("lookback_own", layers), Mean()),
        "last": Feature(Signal("lookback_own", layers), Last()),
    }
