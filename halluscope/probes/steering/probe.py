"""The Truthfulness Separator Vector as a steering vector (Park et al. 2025)."""

from collections.abc import Sequence
from itertools import product
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from halluscope import plots
from halluscope.data import Examples, load_examples
from halluscope.errors import InputError
from halluscope.model import Feature, HookedModel, Last, Signal, Steering, Tokens, resolve_layers
from halluscope.model.gradients import build_gradient_batches, freeze_parameters
from halluscope.probes.base import OutOfFoldResult, Probe, Scores, TrainingSet, Values
from halluscope.probes.centroid import compute_cosine_difference
from halluscope.probes.steering import vmf
from halluscope.probes.steering.trainer import MicroBatches, SteeringTrainer
from halluscope.sae.validation import require_finite, require_finite_list, require_integer

UNSTEERED = Feature(Signal("final"), Last())
_VALIDATION_ANSWERS = 400
_MAX_UNLABELED = 1000
_SINKHORN_EPSILON = 0.05


class SteeringProbe(Probe):
    """Learns a vector that, added to one layer, separates the classes' normalized final states.

    Each pair of a layer and a strength gets a short trial. The best on validation questions continues, and
    its best checkpoint is kept. If there are unlabeled examples, a second stage adds pseudo-labeled ones.

    Args:
        layers: Candidate injection layers. The default is those at a third and a half of the depth.
        strengths: Candidate multipliers of the vector.
        relative: Also multiply by the median residual norm ÷ √d_model, so that a strength suits any model.
        kappa: The concentration of the von Mises-Fisher classes.
        decay: The decay of the centroids' exponential moving average.
        learning_rate: AdamW's learning rate.
        batch: The minimum answer count per step. The default is one forward pass.
        epochs: The maximum epoch count of each stage.
        max_steps: The maximum step count of each stage, or None for no limit.
        selected: The number of unlabeled examples to pseudo-label, by confidence. 0 skips the second stage.
    """

    name = "steering"
    config_keys = (
        "layers", "strengths", "relative", "kappa", "decay", "learning_rate", "batch", "epochs", "max_steps",
        "selected", "layer", "strength",
    )  # fmt: skip
    state_keys = ("scale", "vector", "centroids", "curve")
    vector: Float[Tensor, " d_model"]  # `strength × scale × vector` is added at `layer`
    layer: int
    strength: float
    scale: float
    centroids: vmf.Centroids
    curve: pd.DataFrame  # every validation of every trial; `chosen` marks the checkpoint that was kept

    def __init__(
        self,
        layers: Sequence[int] | None = None,
        strengths: Sequence[float] = (2.5, 5.0),
        *,
        relative: bool = True,
        kappa: float = 10.0,
        decay: float = 0.9,
        learning_rate: float = 5e-3,
        batch: int | None = None,
        epochs: int = 20,
        max_steps: int | None = 400,
        selected: int = 128,
    ) -> None:
        require_finite_list("strengths", strengths)
        require_finite("decay", decay)
        if not 0 <= decay <= 1:
            raise InputError(f"decay must be in [0, 1], got {decay!r}.")
        require_finite("kappa", kappa, positive=True)
        require_finite("learning_rate", learning_rate, positive=True)
        require_integer("batch", batch, minimum=1, optional=True)
        require_integer("epochs", epochs, minimum=1)
        require_integer("max_steps", max_steps, minimum=1, optional=True)
        require_integer("selected", selected, minimum=0)
        self.layers, self.strengths, self.relative = layers, strengths, relative
        self.kappa, self.decay, self.learning_rate, self.batch = kappa, decay, learning_rate, batch
        self.epochs, self.max_steps, self.selected = epochs, max_steps, selected

    @classmethod
    def paper(cls, layers: Sequence[int] | None = None) -> Self:
        """The published settings. The paper finds `layers` 4 to 10 of 32 best."""
        return cls(layers, [5.0], relative=False, decay=0.99, batch=128, max_steps=None)

    @property
    def intervention(self) -> Steering:
        """The learned intervention, under which the final state is read."""
        return Steering(self.strength * self.scale * self.vector, self.layer)

    def get_training_features(self, model: HookedModel) -> Sequence[Feature]:
        return [UNSTEERED]

    def features(self, model: HookedModel) -> dict[str, Feature]:
        return {"final": _create_steered_feature(self.intervention)}

    def score(self, values: Values) -> Scores:
        """The log-odds of the hallucinated class."""
        return self.kappa * compute_cosine_difference(values["final"][:, 0], self.centroids)

    def cross_fit(self, data: TrainingSet) -> OutOfFoldResult:
        """Train only once, which is expensive. One fold is held out to fit the probe's ensemble weight."""
        labels = data.examples.labels
        fold = next(i for i in np.unique(data.folds).tolist() if len(set(labels[data.folds == i])) == 2)
        is_held_out = data.folds == fold
        self.fit(data.take(np.flatnonzero(~is_held_out)))
        feature = self.features(data.model)["final"]
        features = data.model.read(data.features.take(np.flatnonzero(is_held_out)).tokens, [feature])
        scores = torch.full((len(labels),), torch.nan)
        scores[is_held_out] = self.score({"final": features[feature]})
        return OutOfFoldResult({fold: self}, scores)

    def fit(self, data: TrainingSet) -> None:
        model, targets = data.model, one_hot(data.labels.long(), 2).float()
        candidate_layers = [model.n_layers // 3, model.n_layers // 2] if self.layers is None else self.layers
        layers = sorted(set(resolve_layers(candidate_layers, model.n_layers)))
        is_validation = _get_validation_mask(data.examples, data.seed)
        training, validation = (
            _build_micro_batches(data, data.features.take(np.flatnonzero(mask)).tokens, targets[mask], layers)
            for mask in (~is_validation, is_validation)
        )
        centroids = vmf.compute_centroids(data[UNSTEERED][~is_validation, 0], targets[~is_validation])
        settings = self.kappa, self.decay, self.learning_rate, self.batch or 1, data.seed
        with freeze_parameters(model):
            scales = {layer: self._compute_scale(training, layer) for layer in layers}
            trainers = [
                SteeringTrainer(layer, strength, scales[layer], centroids, validation, *settings)
                for layer, strength in product(layers, self.strengths)
            ]
            trial_steps = 0
            if len(trainers) > 1:
                trial_steps = max(1, self._count_steps(trainers[0], training) // 20)
                for trainer in trainers:
                    trainer.train(training, trial_steps, trial_steps, "trial")
            selected = max(trainers, key=lambda trainer: trainer.best.score)
            for micro_batch, _ in [*training, *validation]:
                micro_batch.select_layer(selected.layer)
            selected.train_stage(training, self._count_steps(selected, training), "labelled", trial_steps)
            if self.selected and len(data.unlabelled):
                training = [*training, *self._build_pseudo_labeled_batches(selected, data)]
                selected.train_stage(training, self._count_steps(selected, training), "pseudo-labelled")
        self.layer, self.strength, self.scale = selected.layer, selected.strength, selected.scale
        self.vector, self.centroids = selected.best.vector, selected.best.centroids
        self.curve = pd.DataFrame(
            row | {"chosen": trainer is selected and index == selected.best.history_index}
            for trainer in trainers
            for index, row in enumerate(trainer.history)
        )

    def create_figures(self, examples: Examples | None, scores: pd.DataFrame | None) -> list[plots.Figure]:
        return [plots.training(self.curve)]

    def sphere(self, model: HookedModel, examples: Any) -> pd.DataFrame:
        """A 2-D projection of the normalized final states and the centroids, before and after steering.

        `x` points from the truthful centroid to the hallucinated one, and `y` is the first principal
        component orthogonal to it. Before steering, the centroids are the class means of `examples`.

        Args:
            model: The model that the probe was fitted on.
            examples: Labeled examples.
        """
        examples, steered = load_examples(examples).select_labelled(), self.features(model)["final"]
        features, tables = model.extract(examples, [UNSTEERED, steered]), []
        targets = one_hot(torch.from_numpy(examples.labels).long(), 2).float()
        for view, feature in (("before", UNSTEERED), ("after", steered)):
            states = normalize(features[feature][:, 0], dim=-1)
            centroids = self.centroids if view == "after" else vmf.compute_centroids(states, targets)
            points = torch.cat([states, centroids]) - centroids.mean(0)
            class_axis = normalize(centroids.diff(dim=0))[0]
            residuals = points - (points @ class_axis)[:, None] * class_axis
            principal_axis = torch.linalg.eigh(residuals.T.cov()).eigenvectors[:, -1]
            columns = {
                "view": view,
                "kind": [*["answer"] * len(examples), "centroid", "centroid"],
                "hallucinated": [*(examples.labels == 1), False, True],
                "x": points @ class_axis,
                "y": residuals @ principal_axis,
                "question": [*(example.question for example in examples), "", ""],
                "answer": [*(example.answer for example in examples), "", ""],
            }
            tables.append(pd.DataFrame(columns))
        return pd.concat(tables, ignore_index=True)

    def _compute_scale(self, training: MicroBatches, layer: int) -> float:
        first_batch, _ = training[0]
        residual = first_batch.get_residual(layer)
        return float(residual.norm(dim=-1).median()) / residual.shape[1] ** 0.5 if self.relative else 1.0

    def _count_steps(self, trainer: SteeringTrainer, training: MicroBatches) -> int:
        step_count = self.epochs * len(trainer.group_batches(training))
        return min(step_count, self.max_steps or step_count)

    def _build_pseudo_labeled_batches(self, trainer: SteeringTrainer, data: TrainingSet) -> MicroBatches:
        class_priors = one_hot(data.labels.long(), 2).float().mean(0)
        sample = np.random.default_rng(data.seed).permutation(len(data.unlabelled))[:_MAX_UNLABELED]
        texts = data.model.encode_many(data.unlabelled[sample])
        feature = _create_steered_feature(Steering(trainer.scaled_vector, trainer.layer))
        states = data.model.read(texts, [feature], keep=False)[feature][:, 0]
        log_probs = vmf.compute_log_posterior(states, trainer.centroids, self.kappa)
        targets = vmf.solve_sinkhorn(log_probs, class_priors, _SINKHORN_EPSILON)
        rows = vmf.select_confident(log_probs, targets, class_priors, self.selected).tolist()
        return _build_micro_batches(data, [texts[row] for row in rows], targets[rows], [trainer.layer])


def _create_steered_feature(intervention: Steering) -> Feature:
    return Feature(Signal("final", intervention=intervention), Last())


def _build_micro_batches(
    data: TrainingSet, texts: Sequence[Tokens], targets: vmf.PerClass, layers: Sequence[int]
) -> MicroBatches:
    batches = build_gradient_batches(data.model, texts, layers, data.seed)
    return [(batch, targets[batch.rows]) for batch in batches]


def _get_validation_mask(examples: Examples, seed: int) -> Bool[np.ndarray, " example"]:
    """One fold, of at most about a fifth of the groups, whose complement has both classes."""
    fold_count = min(len(set(examples.group_ids)), max(5, len(examples) // _VALIDATION_ANSWERS))
    folds = examples.folds(fold_count, seed)
    return folds == next(fold for fold in range(fold_count) if len(set(examples.labels[folds != fold])) == 2)
