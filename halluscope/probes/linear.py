"""A logistic regression on the layers that separate the classes best."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from halluscope import plots
from halluscope.data import Examples
from halluscope.model import Feature, HookedModel, Last, Max, Mean, Signal, resolve_layers
from halluscope.probes.base import OutOfFoldResult, TrainingSet
from halluscope.probes.logistic import LogisticProbe
from halluscope.probes.solver import cross_fit

_MEAN_LAYER_COUNT, _MAX_BAND_LAYERS = 3, 12


class LinearProbe(LogisticProbe):
    """A logistic regression on residuals, MLP outputs and attention head outputs.

    Args:
        layers: The layers of all four features. By default they are selected as follows.

    Attributes:
        mean_layers: The layers of the mean `resid_post`: the three with the best out-of-fold AUROC.
        band_layers: The layers of the maximum `resid_post`, the mean MLP output and the last token's head
            outputs: up to 12, from 40 to 80% of the depth.
        by_layer: Each layer's out-of-fold AUROC, from its mean `resid_post` alone.
    """

    name = "linear"
    config_keys = ("layers", "mean_layers", "band_layers")
    state_keys = (*LogisticProbe.state_keys, "by_layer")
    mean_layers: list[int]
    band_layers: list[int]
    by_layer: pd.DataFrame

    def __init__(self, layers: Sequence[int] | None = None) -> None:
        self.layers = None if layers is None else list(layers)

    def features(self, model: HookedModel) -> dict[str, Feature]:
        return _create_features(model, self.mean_layers, self.band_layers)

    def get_training_features(self, model: HookedModel) -> Sequence[Feature]:
        return list(_create_features(model, self.layers, self._select_band_layers(model)).values())

    def cross_fit(self, data: TrainingSet) -> OutOfFoldResult:
        candidates = resolve_layers(self.layers, data.model.n_layers)
        self.by_layer = pd.DataFrame({"layer": candidates, "auroc": compute_layer_aurocs(data, candidates)})
        best_layers = sorted(self.by_layer.nlargest(_MEAN_LAYER_COUNT, "auroc").layer)
        self.mean_layers = candidates if self.layers else best_layers
        self.band_layers = self._select_band_layers(data.model)
        return super().cross_fit(data)

    def plot_layers(self) -> plots.Figure:
        return plots.layers(self.by_layer, self.mean_layers)

    def create_figures(self, examples: Examples | None, scores: pd.DataFrame | None) -> list[plots.Figure]:
        return [self.plot_layers()]

    def _select_band_layers(self, model: HookedModel) -> list[int]:
        if self.layers:
            return resolve_layers(self.layers, model.n_layers)
        first = round(0.4 * model.n_layers)
        last = max(first, round(0.8 * model.n_layers) - 1)
        return np.unique(np.linspace(first, last, _MAX_BAND_LAYERS).round()).astype(int).tolist()


def compute_layer_aurocs(data: TrainingSet, layers: Sequence[int]) -> list[float]:
    """Each layer's out-of-fold AUROC, from its mean `resid_post` alone."""
    labels, means = data.labels, data[Feature(Signal("resid_post", layers), Mean())]
    device, folds = data.model.device, data.folds
    fits = [cross_fit(x.clone(), labels, folds, [0.25], device=device) for x in means.unbind(1)]
    return [float(roc_auc_score(labels, fit.held_out)) for fit in fits]


def _create_features(
    model: HookedModel, mean_layers: Sequence[int] | None, band_layers: Sequence[int]
) -> dict[str, Feature]:
    attention_layers = model.architecture.attention_layers
    head_layers = [layer for layer in band_layers if layer % model.n_layers in attention_layers]
    head_layers = head_layers or model.architecture.find_attention_layers(band_layers)
    return {
        "mean": Feature(Signal("resid_post", mean_layers), Mean()),
        "peak": Feature(Signal("resid_post", band_layers), Max()),
        "mlp": Feature(Signal("mlp_out", band_layers), Mean()),
        "heads": Feature(Signal("z", head_layers), Last()),
    }
