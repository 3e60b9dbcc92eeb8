"""Trains the dictionary, its supervised latents, and their readout, which becomes the `sae` probe."""

from typing import NamedTuple

import numpy as np
import torch
from activations import CLEAN, CONTRADICTION, UNKNOWN, UNSUPPORTED
from corpus import FOLD_COUNT
from heads import (
    SOURCE_SHARES,
    compute_masked_loss,
    compute_moments,
    create_dropout,
    create_optimizer,
    pool_logits,
    pool_maxima,
    sample_batches,
)

from halluscope.sae.construction import build_sae, finalize_sae
from halluscope.sae.dictionary import compute_max_norm
from halluscope.sae.training import train_jumprelu_sae

_BATCH_SIZE, _READOUT_BATCH_SIZE, _TOKEN_BATCH_SIZE = 96, 1024, 1024
_ACTIVE_LATENT_COUNT = 24
_ERROR_REPETITIONS = 4  # Contradictions are under 2% of the tokens, too few to get latents of their own.


class Target(NamedTuple):
    """What one supervised latent is trained to find.

    Attributes:
        query: Selects the answers whose errors count, from the corpus rows.
        token_label: The kind of their tokens that count.
        firing_rate: The fraction of correct tokens on which the latent is active.
    """

    query: str
    token_label: int
    firing_rate: float


TARGETS = {
    "false fact": Target("context == ''", CONTRADICTION, 0.15),
    "addition": Target("context != ''", UNSUPPORTED, 0.05),
    "contradiction": Target("context != '' and source != 'ragtruth'", CONTRADICTION, 0.08),
    "number": Target("error_kind.str.contains('number|range')", CONTRADICTION, 0.01),
    "unit": Target("error_kind.str.contains('unit')", CONTRADICTION, 0.01),
    "name": Target("error_kind.str.contains('entity|name|role|other_value')", CONTRADICTION, 0.01),
    "negation": Target("error_kind.str.contains('negation|yes|status')", CONTRADICTION, 0.01),
    "opposite": Target("error_kind.str.contains('antonym|direction')", CONTRADICTION, 0.01),
    "record": Target("task == 'Data2txt'", CONTRADICTION, 0.01),
    "record addition": Target("task == 'Data2txt'", UNSUPPORTED, 0.01),
}
_BROAD_TARGET_COUNT = 3  # The first targets also have a loss on whole answers.


def train_unsupervised_latents(tokens, residuals, latent_count, seed):
    """Train a dictionary for one epoch on all tokens, in which those of contradictions are repeated."""
    norms = torch.cat([chunk.float().norm(dim=1) for chunk in residuals.split(2**14)])
    max_norm = compute_max_norm(norms)
    counts = (norms <= max_norm) * torch.where(tokens.labels == CONTRADICTION, _ERROR_REPETITIONS, 1)
    indices = torch.repeat_interleave(counts)
    order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(seed))
    batches = indices[order.to(tokens.device)].split(_TOKEN_BATCH_SIZE)
    sae = train_jumprelu_sae(
        (residuals[batch] for batch in batches),
        latent_count=latent_count,
        k=_ACTIVE_LATENT_COUNT,
        steps=len(batches),
        seed=seed,
    )
    return {"config": sae.cfg.to_dict(), "weights": dict(sae.state_dict()), "max_norm": max_norm}


def merge_latents(unsupervised, supervised_weights, metadata):
    """Return the SAE with the supervised latents appended, and with weights that float16 represents."""
    weights, added = dict(unsupervised["weights"]), dict(supervised_weights)
    count = len(weights["b_enc"])
    added["b_enc"] = added["b_enc"] + weights["b_dec"].half().float() @ added["W_enc"]  # It reads x - b_dec.
    added["threshold"] = torch.zeros_like(added["b_enc"])
    for name, weight in added.items():
        weights[name] = torch.cat([weights[name], weight], dim=-1 if name == "W_enc" else 0)
    config = unsupervised["config"] | {"d_sae": count + len(TARGETS)}
    sae = build_sae(config, {name: weight.half().float() for name, weight in weights.items()})
    indices = list(range(count, count + len(TARGETS)))
    return finalize_sae(sae, metadata | {"max_norm": unsupervised["max_norm"], "supervised_latents": indices})


def train_supervised_latents(tokens, residuals, step_count, seed, input_dropout=0.3):
    """Return `W_enc`, `b_enc` and `W_dec` of the latents, and each token's out-of-fold activations."""
    torch.manual_seed(seed)
    mean, std = compute_moments(residuals)
    device, rows, count = tokens.device, tokens.rows, len(TARGETS)
    is_selected = tokens.to_tensor(np.stack([rows.eval(target.query) for target in TARGETS.values()], 1))
    token_labels = tokens.to_tensor([target.token_label for target in TARGETS.values()])
    is_broad = torch.arange(count, device=device) < _BROAD_TARGET_COUNT
    is_wrong, strata = tokens.to_tensor(rows.hallucinated == 1), tokens.to_tensor(rows.stratum)
    weight = torch.zeros(len(mean), FOLD_COUNT, count, device=device, requires_grad=True)
    bias = torch.full((FOLD_COUNT, count), -4.0, device=device, requires_grad=True)
    answer_bias = torch.zeros(int(strata.max()) + 1, FOLD_COUNT, count, device=device, requires_grad=True)
    step = create_optimizer([weight, bias, answer_bias], 3e-3, 0.1, step_count)
    members = torch.arange(FOLD_COUNT, device=device)

    drop_inputs = create_dropout(input_dropout, len(mean), device)

    def compute_logits(inputs, is_training=False):
        standardized = (inputs - mean).div_(std)
        standardized = drop_inputs(standardized) if is_training else standardized
        return torch.einsum("td,dmu->tmu", standardized, weight) + bias

    for batch in sample_batches(tokens, SOURCE_SHARES, step_count, _BATCH_SIZE, seed):
        indices, answers = tokens.select_tokens(batch)
        logits, labels = compute_logits(residuals[indices], True), tokens.labels[indices, None]
        is_trained = (tokens.folds[batch, None] != members)[..., None]
        is_positive = is_selected[batch][answers] & (labels == token_labels)
        # A narrow latent must stay inactive on other errors, or all would become copies of a broad one.
        is_known = is_positive | torch.where(is_broad, labels == CLEAN, labels != UNKNOWN)
        token_weights = tokens.lengths[batch][answers, None, None] ** -0.5
        loss = compute_masked_loss(
            logits, is_positive[:, None], (is_trained[answers] & is_known[:, None]) * token_weights
        )
        has_target = pool_maxima(is_positive.float(), answers, len(batch)).bool()
        is_unlocated = pool_maxima((labels != UNKNOWN).float(), answers, len(batch)) == 0
        is_scored = is_broad & is_selected[batch] & (has_target | is_unlocated | ~is_wrong[batch, None])
        scores = pool_logits(2 * logits, answers, len(batch)) / 2 + answer_bias[strata[batch]]
        answer_loss = compute_masked_loss(
            scores, is_wrong[batch, None, None], is_trained & is_scored[:, None]
        )
        step(count * loss + answer_loss)

    with torch.no_grad():
        chunks = zip(residuals.split(2**12), tokens.folds[tokens.row_indices].split(2**12), strict=True)
        held_out = torch.cat([compute_logits(x)[np.arange(len(x)), folds] for x, folds in chunks])
        clean = held_out[tokens.labels == CLEAN][::7].cpu().numpy()
        thresholds = [
            np.quantile(x, 1 - t.firing_rate) for x, t in zip(clean.T, TARGETS.values(), strict=True)
        ]
        thresholds = tokens.to_tensor(thresholds).float()
        encoder = weight.mean(1) / std[:, None]
        # The regression of the activations on a latent's input. Subtracting it sets that latent to zero.
        sample = residuals[:: max(1, len(residuals) // 30_000)] - mean
        projections = sample @ encoder
        decoder = projections.T @ sample / projections.square().sum(0)[:, None]
        weights = {"W_enc": encoder, "b_enc": bias.mean(0) - thresholds - mean @ encoder, "W_dec": decoder}
        return weights, (held_out - thresholds).relu()


@torch.no_grad()
def compute_peaks(tokens, residuals, sae):
    """Return each latent's maximum over each answer."""
    peaks = []
    for rows in torch.arange(len(tokens.rows), device=tokens.device).split(32):
        indices, answers = tokens.select_tokens(rows)
        peaks.append(pool_maxima(sae.encode(residuals[indices].float()), answers, len(rows)))
    return torch.cat(peaks)


def train_readout(tokens, peaks, step_count, seed, penalty=3e-4):
    """Return non-negative weights of the latents' peaks, and each answer's out-of-fold score.

    With such weights, a latent can only raise the risk, and no prefix scores above its whole answer.
    """
    device, strata = tokens.device, tokens.to_tensor(tokens.rows.stratum)
    labels = tokens.to_tensor(tokens.rows.hallucinated)
    scale = peaks.square().mean(0).sqrt()
    scale = scale + scale.median()
    weight = torch.zeros(len(scale), FOLD_COUNT, device=device, requires_grad=True)
    bias = torch.zeros(int(strata.max()) + 1, FOLD_COUNT, device=device, requires_grad=True)
    means = torch.stack([peaks[strata == stratum].mean(0) for stratum in range(len(bias))])
    step = create_optimizer([weight, bias], 1e-2, 0.0, step_count)
    for rows in sample_batches(tokens, SOURCE_SHARES, step_count, _READOUT_BATCH_SIZE, seed):
        scores = (peaks[rows] - means[strata[rows]]) / scale @ weight + bias[strata[rows]]
        is_trained = tokens.folds[rows, None] != torch.arange(FOLD_COUNT, device=device)
        step(compute_masked_loss(scores, labels[rows, None], is_trained) + penalty * weight.mean(1).sum())
        weight.data.clamp_(min=0)
    weight = weight.detach() / scale[:, None]
    return weight.mean(1), (peaks @ weight).gather(1, tokens.folds[:, None])[:, 0]
