"""Trains a BatchTopK dictionary with SAE-Lens, and converts it to JumpReLU for inference."""

import logging
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
lazy from sae_lens import BatchTopKTrainingSAE, BatchTopKTrainingSAEConfig
lazy from sae_lens.config import SAETrainerConfig
lazy from sae_lens.training.sae_trainer import SAETrainer

from halluscope.errors import InputError
from halluscope.model import Feature, Features, HookedModel, Signal
from halluscope.model.hooks import HOOK_NAMES
from halluscope.model.loading import get_default_dtype
from halluscope.progress import clear_progress, track_progress
from halluscope.sae.construction import finalize_sae
from halluscope.sae.dictionary import Dictionary, compute_max_norm
from halluscope.sae.loading import GENERAL_RELEASE, load_sae, pretrained_releases

type Batch = Float[Tensor, "token d_in"]

_BATCH_SIZE = 512
_EPOCHS = 10
_MIN_STEPS, _MAX_STEPS = 100, 800
_MAX_ACTIVE_LATENTS = 24
_BUFFER_TOKENS = 2**16  # the shuffle buffer, which bounds the memory
_STANDARDIZATION_BATCHES = 16
_MIXUP_STD = 0.3
_LISTED_RELEASES = 8


def train_dictionary(
    model: HookedModel,
    features: Features,
    layer: int,
    *,
    latents: int | None = None,
    k: int | None = None,
    steps: int | None = None,
    seed: int = 0,
) -> Dictionary:
    """Train on the answer tokens' `resid_post` at `layer`. The default sizes grow with the token count."""
    if releases := [name for name in pretrained_releases(model) if name != GENERAL_RELEASE]:
        listed = ", ".join(releases[:_LISTED_RELEASES]) + (", ..." if releases[_LISTED_RELEASES:] else "")
        _log_once(
            f"Training a dictionary. SAE-Lens has pretrained ones for {model.name}, which you can pass as "
            f"sae='RELEASE:ID' (--sae). Releases: {listed}"
        )
    token_count, width = int(features.lengths.sum()), model.d_model
    latents = min(4 * width, max(256, token_count // 20)) if latents is None else latents
    k = max(1, min(_MAX_ACTIVE_LATENTS, latents // 8, width // 4)) if k is None else k
    epoch_steps = token_count / _BATCH_SIZE
    if steps is None:
        steps = int(max(epoch_steps, np.clip(_EPOCHS * epoch_steps, _MIN_STEPS, _MAX_STEPS)))

    generator = torch.Generator().manual_seed(seed)
    buffers = _iterate_buffers(features, Feature(Signal("resid_post", [layer]), None), generator)
    max_norm = compute_max_norm(next(buffers).norm(dim=-1))
    batches = _iterate_batches(buffers, max_norm, generator, use_mixup=steps > 2 * epoch_steps)
    sae = train_jumprelu_sae(batches, latent_count=latents, k=k, steps=steps, seed=seed, device=model.device)
    metadata = {
        "model_name": model.name,
        "hook_name": HOOK_NAMES["resid_post"].format(layer),
        "context_size": max(len(text.ids) for text in features.tokens),
        "prepend_bos": int(features.tokens[0].ids[0]) == model.tokenizer.bos_token_id,
        "model_from_pretrained_kwargs": {},
        "max_norm": max_norm,
    }
    return Dictionary(finalize_sae(sae, metadata), f"resid_post.{layer}", max_norm=max_norm)


@torch.inference_mode(False)
@torch.enable_grad()
def train_jumprelu_sae(
    batches: Iterable[Batch],
    *,
    latent_count: int,
    k: int,
    steps: int,
    seed: int = 0,
    learning_rate: float = 2e-3,
    device: torch.device | str | None = None,
) -> Any:
    """Train BatchTopK on standardized activations, and return a frozen JumpReLU SAE that reads raw ones.

    Args:
        batches: At least `steps` shuffled batches without attention sinks, in any dtype and on any device.
            The first 16 determine each unit's mean and standard deviation.
        latent_count: The dictionary size.
        k: The mean number of active latents per token.
        steps: Optimizer steps.
        seed: Seeds the initialization.
        learning_rate: The peak of the schedule.
        device: The training device. The default is that of the batches.
    """
    if k > latent_count:
        raise InputError(f"k must be at most latents ({latent_count}), got {k}.")
    remaining_batches = (batch.to(device).float() for batch in batches)
    first_batches = list(islice(remaining_batches, _STANDARDIZATION_BATCHES))
    std, mean = torch.std_mean(torch.cat(first_batches), dim=0, correction=0)
    std = std.clamp(min=max(0.1 * float(std.median()), 1e-6))  # a constant unit must not amplify noise
    sae = _create_training_sae(len(mean), latent_count, k, steps, seed).to(mean.device)
    config = SAETrainerConfig(
        total_training_samples=steps * len(first_batches[0]),
        train_batch_size_samples=len(first_batches[0]),
        lr=learning_rate,
        lr_end=learning_rate / 100,
        lr_warm_up_steps=steps // 20,
        lr_decay_steps=steps // 2,
        dead_feature_window=100,
        autocast=get_default_dtype(torch.bfloat16, mean.device) == torch.bfloat16,
        device=str(mean.device),
    )
    trainer = SAETrainer(sae=sae, cfg=config, data_provider=iter(()))
    training_batches = islice(chain(first_batches, remaining_batches), steps)
    for batch in track_progress(training_batches, name="Training a dictionary", total=steps):
        trainer.step((batch - mean) / std)
        trainer.n_training_steps += 1
    if trainer.n_training_steps < steps:
        raise InputError(f"batches must yield steps={steps} batches, got {trainer.n_training_steps}.")
    inference_sae = load_sae(sae)
    inference_sae.W_enc.div_(std[:, None])
    inference_sae.W_dec.mul_(std)
    inference_sae.b_dec.mul_(std).add_(mean)
    return inference_sae


@cache
def _log_once(message: str) -> None:
    clear_progress()
    logging.getLogger("halluscope").warning(message)


def _iterate_buffers(features: Features, feature: Feature, generator: torch.Generator) -> Iterator[Batch]:
    """The tokens of randomly ordered answers, in buffers of similar size, for unlimited epochs."""
    buffer_count = min(len(features), 1 + int(features.lengths.sum()) // _BUFFER_TOKENS)
    while True:
        for rows in torch.randperm(len(features), generator=generator).tensor_split(buffer_count):
            yield features.take(rows.tolist())[feature][:, 0]


def _iterate_batches(
    buffers: Iterator[Batch], max_norm: float, generator: torch.Generator, *, use_mixup: bool
) -> Iterator[Batch]:
    for buffer in buffers:
        inputs = buffer[buffer.norm(dim=-1) <= max_norm]
        if not len(inputs):
            continue
        mean, order = inputs.mean(0), torch.randperm(len(inputs), generator=generator)
        for rows in order.tensor_split(max(1, round(len(inputs) / _BATCH_SIZE))):
            batch = inputs[rows]
            if use_mixup:  # A random multiple of a second token prevents memorization of a small data set.
                mixup_weights = _MIXUP_STD * torch.randn(len(rows), 1, generator=generator)
                batch += mixup_weights * (batch.roll(1, 0) - mean)
            yield batch


def _create_training_sae(width: int, latent_count: int, k: int, steps: int, seed: int) -> Any:
    """SAE-Lens's initialization with a halved encoder, drawn from `seed` and not the global generator."""
    config = BatchTopKTrainingSAEConfig(
        d_in=width,
        d_sae=latent_count,
        k=k,
        aux_loss_coefficient=1 / 32,
        decoder_init_norm=1.0,
        # The JumpReLU threshold is a moving average that starts at 0, and must converge within `steps`.
        topk_threshold_lr=float(np.clip(20 / steps, 0.01, 1)),
        device="meta",
    )
    decoder = torch.empty(latent_count, width).uniform_(-1, 1, generator=torch.Generator().manual_seed(seed))
    decoder /= decoder.norm(dim=-1, keepdim=True)
    weights = {"W_dec": decoder, "W_enc": 0.5 * decoder.T.contiguous(), "topk_threshold": torch.tensor(0.0)}
    weights |= {"b_enc": torch.zeros(latent_count), "b_dec": torch.zeros(width)}
    sae = BatchTopKTrainingSAE(config)
    sae.load_state_dict(weights, assign=True)
    return sae
