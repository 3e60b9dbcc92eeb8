"""Trains a small TopK dictionary with SAE-Lens, for a model without a pretrained one."""

import logging
from functools import cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
lazy from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
lazy from sae_lens.config import SAETrainerConfig
lazy from sae_lens.training.sae_trainer import SAETrainer

from halluscope.errors import HalluscopeError
from halluscope.model import Feature, Features, HookedModel, Signal
from halluscope.model.hooks import HOOK_NAMES
from halluscope.model.loading import get_default_dtype
from halluscope.progress import clear_progress, track_progress
from halluscope.sae.construction import finalize_sae
from halluscope.sae.dictionary import Dictionary, compute_max_norm
from halluscope.sae.loading import load_sae
from halluscope.sae.releases import pretrained_releases

_BATCH_SIZE = 512
_EPOCHS = 10
_MIN_STEPS, _MAX_STEPS = 100, 800
_MAX_TOKENS = 250_000
_LEARNING_RATE = 2e-3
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
    if releases := pretrained_releases(model):
        listed = ", ".join(releases[:_LISTED_RELEASES]) + (", ..." if releases[_LISTED_RELEASES:] else "")
        _log_once(
            f"Training a small dictionary. SAE-Lens has pretrained ones for {model.name}, which you can pass "
            f"as sae='RELEASE:ID' (--sae). Releases: {listed}"
        )
    order = np.random.default_rng(seed).permutation(len(features))
    example_count = 1 + features.lengths[order].cumsum().searchsorted(_MAX_TOKENS)
    sample = features.take(np.sort(order[:example_count]))
    inputs = sample[Feature(Signal("resid_post", [layer]), None)][:, 0]
    norms = inputs.norm(dim=-1)
    max_norm = compute_max_norm(norms)
    inputs = inputs[norms <= max_norm].to(model.device)

    token_count, width = inputs.shape
    latents = min(4 * width, max(256, token_count // 20)) if latents is None else latents
    k = max(1, min(64, latents // 8, width // 4)) if k is None else k
    if steps is None:
        steps = int(np.clip(_EPOCHS * token_count // _BATCH_SIZE, _MIN_STEPS, _MAX_STEPS))
    if k > latents:
        raise HalluscopeError(f"k must be at most latents ({latents}), got {k}.")
    with torch.enable_grad():
        sae = load_sae(_fit_topk_sae(inputs, latents, k, steps, torch.Generator().manual_seed(seed)))
    metadata = {
        "model_name": model.name,
        "hook_name": HOOK_NAMES["resid_post"].format(layer),
        "context_size": max(len(text.ids) for text in sample.tokens),
        "prepend_bos": int(sample.tokens[0].ids[0]) == model.tokenizer.bos_token_id,
        "model_from_pretrained_kwargs": {},
    }
    return Dictionary(finalize_sae(sae, metadata), f"resid_post.{layer}", max_norm=max_norm)


@cache
def _log_once(message: str) -> None:
    clear_progress()
    logging.getLogger("halluscope").warning(message)


def _create_training_sae(width: int, latents: int, k: int, generator: torch.Generator) -> Any:
    """SAE-Lens's initialization with a halved encoder, drawn from `generator` and not the global one."""
    config = TopKTrainingSAEConfig(
        d_in=width, d_sae=latents, k=k, aux_loss_coefficient=1 / 32, decoder_init_norm=1.0, device="meta"
    )
    decoder = torch.nn.init.kaiming_uniform_(torch.empty(latents, width), generator=generator)
    decoder /= decoder.norm(dim=-1, keepdim=True)
    weights = {"W_dec": decoder, "W_enc": 0.5 * decoder.T.contiguous()}
    sae = TopKTrainingSAE(config)
    sae.load_state_dict(weights | {"b_enc": torch.zeros(latents), "b_dec": torch.zeros(width)}, assign=True)
    return sae


def _fit_topk_sae(
    inputs: Float[Tensor, "token d_model"], latents: int, k: int, steps: int, generator: torch.Generator
) -> Any:
    mean = inputs.mean(0)
    std = max(float((inputs - mean).square().mean().sqrt()), 1e-12)
    inputs, batch_size = (inputs - mean) / std, min(_BATCH_SIZE, len(inputs))
    sae = _create_training_sae(inputs.shape[1], latents, k, generator).to(inputs.device)
    config = SAETrainerConfig(
        total_training_samples=steps * batch_size,
        train_batch_size_samples=batch_size,
        lr=_LEARNING_RATE,
        lr_end=_LEARNING_RATE / 100,
        lr_warm_up_steps=steps // 20,
        lr_decay_steps=steps // 2,
        dead_feature_window=100,
        autocast=get_default_dtype(torch.bfloat16, inputs.device) == torch.bfloat16,
        device=str(inputs.device),
    )
    trainer = SAETrainer(sae=sae, cfg=config, data_provider=iter(()))
    for _ in track_progress(range(steps), name="Training a dictionary"):
        # Adding a random multiple of a second token prevents memorization of a small data set.
        primary, secondary = inputs[torch.randint(len(inputs), (2, batch_size), generator=generator)]
        coefficients = _MIXUP_STD * torch.randn(batch_size, 1, generator=generator).to(inputs)
        trainer.step(primary + coefficients * secondary)
        trainer.n_training_steps += 1
    sae.fold_activation_norm_scaling_factor(1 / std)
    sae.b_dec.data += mean
    return sae
