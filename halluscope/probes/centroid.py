"""The Truthfulness Separator Vector as two centroids."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float
from sklearn.covariance import ledoit_wolf
from torch import Tensor
from torch.nn.functional import normalize

from halluscope import plots
from halluscope.data import Examples
from halluscope.model import Feature, HookedModel, Mean, Signal, resolve_layers
from halluscope.probes.base import Probe, Scores, TrainingSet, Values


class CentroidProbe(Probe):
    """cos(h, μ_hallucinated) − cos(h, μ_truthful), where h is the answer's mean `resid_post`.

    Args:
        layers: The layers that are concatenated to h. The default is the last four.
        whiten: Center h and whiten it by its Ledoit-Wolf covariance first.
    """

    name = "centroid"
    config_keys = ("layers", "whiten", "pooled_layers")
    state_keys = ("truthful", "hallucinated", "mean", "whitening")
    pooled_layers: list[int] | None = None  # `layers`, resolved by `fit`.
    truthful: Float[Tensor, " pooled"]
    hallucinated: Float[Tensor, " pooled"]
    mean: Float[Tensor, " pooled"]
    whitening: Float[Tensor, "pooled pooled"]

    def __init__(self, layers: Sequence[int] | None = None, *, whiten: bool = False) -> None:
        self.layers = None if layers is None else list(layers)
        self.whiten = whiten

    @property
    def direction(self) -> Float[Tensor, " pooled"]:
        """The truth direction, μ_truthful − μ_hallucinated, with the layers concatenated."""
        return self.truthful - self.hallucinated

    def features(self, model: HookedModel) -> dict[str, Feature]:
        layers = self.pooled_layers or self._select_layers(model)
        return {"mean": Feature(Signal("resid_post", layers), Mean())}

    def fit(self, data: TrainingSet) -> None:
        self.pooled_layers = self._select_layers(data.model)
        h = data.values(self)["mean"].flatten(1)
        self.truthful, self.hallucinated = compute_class_weights(data.examples) @ h
        if self.whiten:
            variances, axes = torch.linalg.eigh(torch.from_numpy(ledoit_wolf(h.double().numpy())[0]))
            self.mean, self.whitening = h.mean(0), (axes / variances.clamp(min=1e-12).sqrt()).float()

    def score(self, values: Values) -> Scores:
        h, centroids = values["mean"].flatten(1), torch.stack([self.truthful, self.hallucinated])
        if self.whiten:
            h, centroids = ((x - self.mean) @ self.whitening for x in (h, centroids))
        return compute_cosine_difference(h, centroids)

    def build_projection_table(self, examples: Examples, scores: pd.DataFrame) -> pd.DataFrame:
        """A row for each answer and each centroid, with this probe's score as `x`."""
        centroids = rearrange([self.truthful, self.hallucinated], "centroid pooled -> centroid 1 pooled")
        rows = [
            ("answer", example.hallucinated, x, example.question, example.answer)
            for example, x in zip(examples, scores[self.name], strict=True)
        ]
        centroid_scores = self.score({"mean": centroids}).tolist()
        rows += [("centroid", bool(label), x, "", "") for label, x in enumerate(centroid_scores)]
        return pd.DataFrame(rows, columns=["kind", "hallucinated", "x", "question", "answer"])

    def create_figures(self, examples: Examples | None, scores: pd.DataFrame | None) -> list[plots.Figure]:
        if examples is None or scores is None or self.name not in scores:
            return []
        return [plots.truth_direction(self.build_projection_table(examples, scores))]

    def _select_layers(self, model: HookedModel) -> list[int]:
        layers = resolve_layers(self.layers, model.n_layers)
        return layers[-4:] if self.layers is None else layers


def compute_cosine_difference(h: Float[Tensor, "example d"], centroids: Float[Tensor, "2 d"]) -> Scores:
    """The cosine to the second centroid minus that to the first. h's norm is detached, for attribution."""
    truthful, hallucinated = normalize(centroids, dim=-1)
    return h @ (hallucinated - truthful) / h.detach().norm(dim=-1).clamp(min=1e-12)


def compute_class_weights(examples: Examples) -> Float[Tensor, "2 example"]:
    """Each example's weight in the truthful mean and in the hallucinated mean.

    If at least half of the questions have answers of both classes, only those are used, and each has the
    same weight in both means, so that its topic cancels.
    """
    indicators = pd.DataFrame({"truthful": 1 - examples.labels, "hallucinated": examples.labels})
    by_question = indicators.groupby(examples.question_ids)
    weights = indicators.to_numpy()
    if (by_question.sum() > 0).all(axis=1).mean() >= 0.5:
        counts = by_question.transform("sum").to_numpy()
        weights = weights / np.maximum(counts, 1) * counts.all(1, keepdims=True)
    return torch.from_numpy(weights / weights.sum(0).clip(1e-12)).T.float()
