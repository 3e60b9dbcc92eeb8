"""Trains the token head: one small network for each fold, on all the other folds."""

from dataclasses import dataclass, field

import numpy as np
import torch
from activations import CLEAN, CONTRADICTION, UNKNOWN, UNSUPPORTED
from corpus import FOLD_COUNT
from torch.nn.functional import binary_cross_entropy_with_logits, dropout

# The share of each source in a batch of answers.
SOURCE_SHARES = {
    "ragtruth": 0.11,
    "summedits": 0.08,
    "pairs": 0.39,
    "edited passages": 0.04,
    "documents": 0.02,
    "statements": 0.09,
    "counterfact": 0.06,
    "facts": 0.10,
    "own answers": 0.11,
}


@dataclass(frozen=True)
class HeadConfig:
    width: int = 64
    steps: int = 1500
    batch_size: int = 96
    learning_rate: float = 1e-3
    weight_decay: float = 0.1
    input_dropout: float = 0.3
    token_loss_weight: float = 1.0
    shares: dict = field(default_factory=SOURCE_SHARES.copy)
    seed: int = 0


def sample_batches(tokens, shares, step_count, batch_size, seed):
    """Yield row indices, drawn so that each source has its share.

    Rows are drawn two at a time, since adjacent rows share a prompt, whose effect then cancels in a gradient.
    """
    rows = tokens.rows
    weights = rows.source.map(shares).fillna(0) * rows.is_learnable
    weights /= rows.is_learnable.groupby(rows.source).transform("sum").clip(lower=1)
    generator = torch.Generator(tokens.device).manual_seed(seed)
    weights = tokens.to_tensor(weights)
    drawn = torch.multinomial(weights, step_count * batch_size // 2, True, generator=generator)
    offsets = rows.groupby("source").cumcount().to_numpy()
    partners = np.minimum(np.arange(len(rows)) + (offsets ^ 1) - offsets, len(rows) - 1)
    partners = tokens.to_tensor(partners)[drawn]
    partners = torch.where(weights[partners] > 0, partners, drawn)
    return torch.stack([drawn, partners], dim=1).flatten().split(batch_size)


def pool_logits(logits, answers, answer_count):
    """Return the log-sum-exp of `logits[token, ...]` over each answer."""
    peaks = pool_maxima(logits.detach(), answers, answer_count)
    return peaks + torch.zeros_like(peaks).index_add(0, answers, (logits - peaks[answers]).exp()).log()


def pool_maxima(values, answers, answer_count):
    indices = answers.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    empty = values.new_zeros(answer_count, *values.shape[1:])
    return empty.scatter_reduce(0, indices, values, "amax", include_self=False)


def compute_masked_loss(logits, targets, mask):
    """The mean cross-entropy, weighted by `mask`. The arguments broadcast to one shape."""
    logits, targets, mask = torch.broadcast_tensors(logits, targets.float(), mask.float())
    return binary_cross_entropy_with_logits(logits, targets, mask, reduction="sum") / mask.sum().clamp(min=1)


def create_dropout(rate, width, device):
    """Return a bfloat16 dropout that reuses rows of one random mask, since new ones dominate a CPU's time."""
    masks = dropout(torch.ones(1024, width, dtype=torch.bfloat16, device=device), rate)
    return lambda inputs: inputs.mul_(masks[torch.randint(len(masks), (len(inputs),), device=device)])


def compute_moments(inputs):
    sample = inputs[:: max(1, len(inputs) // 30_000)].float()
    return sample.mean(0), sample.std(0).clamp(min=0.02)


def create_optimizer(parameters, learning_rate, weight_decay, step_count):
    """Return a function that takes one AdamW step on a loss, with a warm-up and a cosine decay."""
    optimizer = torch.optim.AdamW(parameters, learning_rate, weight_decay=weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, total_steps=step_count, pct_start=0.1, cycle_momentum=False
    )

    def step(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    return step


def train_head(tokens, config):
    """Return the head's weights, and each token's outputs from the member that was not trained on it.

    The outputs are a logit that is pooled into the answer's score, and a logit for each kind of error.
    """
    torch.manual_seed(config.seed)
    mean, std = compute_moments(tokens.inputs)
    width, device = config.width, tokens.device
    weights = {
        "hidden_weight": torch.randn(len(mean), FOLD_COUNT, width, device=device) * 0.3 / len(mean) ** 0.5,
        "hidden_bias": torch.zeros(FOLD_COUNT, width, device=device),
        "output_weight": torch.randn(FOLD_COUNT, width, 3, device=device) / width**0.5,
        "output_bias": torch.full((FOLD_COUNT, 3), -4.0, device=device),
    }
    # These absorb the sources' error rates, which the calibration groups handle in the detector.
    strata = tokens.to_tensor(tokens.rows.stratum)
    stratum_biases = torch.zeros(int(strata.max()) + 1, FOLD_COUNT, device=device)
    parameters = [weight.requires_grad_() for weight in (*weights.values(), stratum_biases)]
    step = create_optimizer(parameters, config.learning_rate, config.weight_decay, config.steps)
    mean, scale = mean.bfloat16(), (1 / std).bfloat16()
    drop_inputs = create_dropout(config.input_dropout, len(mean), device)

    def compute_outputs(inputs, is_training=False):
        standardized = (inputs - mean).mul_(scale)
        standardized = drop_inputs(standardized) if is_training else standardized
        hidden = (standardized @ weights["hidden_weight"].flatten(1).bfloat16()).view(-1, FOLD_COUNT, width)
        hidden = (hidden + weights["hidden_bias"]).relu()
        return torch.einsum("tmh,mho->tmo", hidden, weights["output_weight"]) + weights["output_bias"]

    answer_labels = tokens.to_tensor(tokens.rows.hallucinated)
    members = torch.arange(FOLD_COUNT, device=device)
    kinds = torch.tensor([CONTRADICTION, UNSUPPORTED], device=device)
    for rows in sample_batches(tokens, config.shares, config.steps, config.batch_size, config.seed):
        indices, answers = tokens.select_tokens(rows)
        outputs = compute_outputs(tokens.inputs[indices], is_training=True)
        is_trained = tokens.folds[rows, None] != members
        scores = pool_logits(outputs[..., 0], answers, len(rows)) + stratum_biases[strata[rows]]
        labels = tokens.labels[indices, None, None]
        # The pooled logit has the token target too, so that the risk is attributed to the wrong words.
        targets = torch.cat([labels != CLEAN, labels == kinds], dim=-1)
        # Without this weight, the long answers would supply most of the token loss.
        token_weights = tokens.lengths[rows][answers, None, None] ** -0.5
        token_loss = compute_masked_loss(
            outputs, targets, (is_trained[answers, :, None] & (labels != UNKNOWN)) * token_weights
        )
        answer_loss = compute_masked_loss(scores, answer_labels[rows, None], is_trained)
        step(answer_loss + 3 * config.token_loss_weight * token_loss)

    with torch.no_grad():
        chunks = zip(tokens.inputs.split(2**12), tokens.folds[tokens.row_indices].split(2**12), strict=True)
        held_out = torch.cat([compute_outputs(x)[np.arange(len(x)), folds] for x, folds in chunks])
    moments = {"mean": mean.float(), "std": 1 / scale.float()}
    return {name: weight.detach() for name, weight in weights.items()} | moments, held_out
