"""Trains one steering vector at one layer and strength, with periodic validation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from jaxtyping import Float
from sklearn.metrics import roc_auc_score
from torch import Tensor

from halluscope.errors import InputError
from halluscope.model.gradients import GradientBatch
from halluscope.probes.steering import vmf
from halluscope.progress import track_progress

type MicroBatches = Sequence[tuple[GradientBatch, vmf.PerClass]]  # forward passes, with their soft labels

_VALIDATIONS_PER_STAGE = 10
_MAX_STALE_VALIDATIONS = 4


@dataclass(frozen=True)
class Checkpoint:
    vector: Float[Tensor, " d_model"]
    centroids: vmf.Centroids
    score: tuple[float, float]  # the validation AUROC, then the negated validation loss
    history_index: int


@dataclass(eq=False)
class SteeringTrainer:
    layer: int
    strength: float
    scale: float
    centroids: vmf.Centroids
    validation: MicroBatches
    kappa: float
    decay: float
    learning_rate: float
    batch_size: int  # the minimum answer count per step
    seed: int

    def __post_init__(self) -> None:
        self.vector = torch.zeros(self.centroids.shape[1], requires_grad=True)
        self.optimizer = torch.optim.AdamW([self.vector], lr=self.learning_rate)
        self.rng = np.random.default_rng(self.seed)
        self.history: list[dict] = []
        self.step = 0
        self.best = Checkpoint(self.vector.detach().clone(), self.centroids, (-np.inf, -np.inf), 0)

    @property
    def scaled_vector(self) -> Float[Tensor, " d_model"]:
        """The vector that is added to the residual stream."""
        return self.strength * self.scale * self.vector

    def train_stage(self, data: MicroBatches, step_count: int, stage: str, completed_steps: int = 0) -> None:
        """Train for the rest of `step_count` steps, then restore the best checkpoint."""
        self.train(data, step_count - completed_steps, max(1, step_count // _VALIDATIONS_PER_STAGE), stage)
        self.vector.data, self.centroids = self.best.vector.clone(), self.best.centroids

    def train(self, data: MicroBatches, step_count: int, validation_interval: int, stage: str) -> None:
        """Stop early after `_MAX_STALE_VALIDATIONS` consecutive validations without an improvement."""
        losses, stale_count = [], 0
        batches = islice(self._iterate_batches(data), step_count)
        progress = track_progress(batches, name=f"Steering at layer {self.layer}", total=step_count)
        for step, batch in enumerate(progress, 1):
            losses.append(self.train_step(batch))
            if step % validation_interval == 0 or step == step_count:
                stale_count = 0 if self._validate(stage, float(np.mean(losses))) else stale_count + 1
                losses = []
                if stale_count == _MAX_STALE_VALIDATIONS:
                    break

    def train_step(self, batch: MicroBatches) -> float:
        """Update the vector by gradient descent, then the centroids by moving average. Return the loss."""
        batch_targets, states, total_loss = torch.cat([targets for _, targets in batch]), [], 0.0
        self.optimizer.zero_grad()
        for micro_batch, targets in batch:
            states.append(micro_batch.compute_final_states(self.layer, self.scaled_vector))
            log_probs = vmf.compute_log_posterior(states[-1], self.centroids, self.kappa)
            loss = vmf.compute_cross_entropy(log_probs, targets).sum() / len(batch_targets)
            loss.backward(inputs=[self.vector])
            total_loss += loss.item()
        if not np.isfinite(total_loss):
            raise InputError(f"The steering loss is {total_loss}. Load the model with dtype='float32'.")
        self.optimizer.step()
        batch_states = torch.cat(states).detach()
        self.centroids = vmf.update_centroids_ema(self.centroids, batch_states, batch_targets, self.decay)
        self.step += 1
        return total_loss

    def group_batches(self, data: MicroBatches) -> list[MicroBatches]:
        """One epoch's batches: consecutive micro-batches with at least `batch_size` answers."""
        batches: list[list[tuple[GradientBatch, vmf.PerClass]]] = []
        for micro_batch in data:
            if not batches or sum(len(targets) for _, targets in batches[-1]) >= self.batch_size:
                batches.append([])
            batches[-1].append(micro_batch)
        return list(batches)

    def _iterate_batches(self, data: MicroBatches) -> Iterator[MicroBatches]:
        while True:
            yield from self.group_batches([data[index] for index in self.rng.permutation(len(data)).tolist()])

    @torch.no_grad()
    def _validate(self, stage: str, training_loss: float) -> bool:
        """Append a row to `history`, and return whether it is the best so far."""
        states = [batch.compute_final_states(self.layer, self.scaled_vector) for batch, _ in self.validation]
        targets = torch.cat([targets for _, targets in self.validation])
        log_probs = vmf.compute_log_posterior(torch.cat(states), self.centroids, self.kappa)
        has_both_classes = targets.sum(0).all()
        auroc = roc_auc_score(targets[:, 1], log_probs[:, 1] - log_probs[:, 0]) if has_both_classes else 0.5
        loss = float(vmf.compute_cross_entropy(log_probs, targets).mean())
        if improved := (auroc, -loss) > self.best.score:
            vector = self.vector.detach().clone()
            self.best = Checkpoint(vector, self.centroids, (auroc, -loss), len(self.history))
        row = {"stage": stage, "layer": self.layer, "strength": self.strength, "step": self.step}
        self.history.append(row | {"loss": training_loss, "validation_loss": loss, "validation_auroc": auroc})
        return improved
