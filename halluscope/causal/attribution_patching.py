"""Attribution patching: first-order estimates of ablation effects, from one backward pass per batch.

Replacing an activation a by b changes a metric m by about (b − a) · ∂m/∂a.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import torch
from einops import reduce
from jaxtyping import Float, Int
from scipy import sparse, stats
from torch import Tensor

from halluscope import plots
from halluscope.causal.preference import PairedAnswers
from halluscope.data import Examples, build_example
from halluscope.errors import InputError
from halluscope.model import HookedModel, Signal, Tokens, to_hooked_model
from halluscope.model.gradients import ActivationGradients, build_gradient_batches, freeze_parameters
from halluscope.plots.text import format_latent_names, format_token
from halluscope.progress import track_progress
from halluscope.sae.dictionary import Dictionary, compute_max_norm
from halluscope.sae.encoding import compute_latent_contributions, load_for_examples
from halluscope.sae.validation import require_choice, require_integer

Component = Literal["head", "layer", "token", "latent"]
type Site = tuple[str, int]

_SHRINKAGE_Z = 2  # an estimate this many standard errors from zero is halved


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(plots.TableResult):
    """One row for each part, with its estimated `effect`. A positive effect favors the wrong answer.

    Attributes:
        by: The kind of part.
        preference: The right answer's mean log-probability per token minus the wrong answer's.
    """

    by: Component
    preference: float

    def plot(self, k: int = 20) -> plots.Figure:
        """Plot the `k` parts with the largest absolute effect, in the order of `table`."""
        require_integer("k", k, minimum=1)
        largest = self.table.effect.abs().nlargest(k).index
        return plots.plot_attribution(self.table.loc[largest.sort_values()], self.by)


def estimate_ablation_effects(paired: PairedAnswers, dictionaries: Sequence[Dictionary]) -> pd.DataFrame:
    """One row for each latent: the estimated change in mean preference if it were zero at every position.

    `causal_effect`, `causal_low` and `causal_high` are the estimate and its 95% interval. `causal` is the
    estimate shrunk by z² / (z² + 4), so that an effect that depends on a few questions ranks low.
    """
    clusters = paired.cluster_indices[paired.question_indices]
    cluster_sizes = np.bincount(paired.cluster_indices)
    blocks, block_clusters = [], []
    sites = list(dict.fromkeys(dictionary.site for dictionary in dictionaries))
    for text_indices, result in _iterate_gradients(paired.model, paired.texts, paired.weights, sites):
        # A row that several questions share is assigned to one of them. This keeps the mean exact, and
        # overstates the variance.
        rows, first_uses = np.unique(np.concatenate(result.text_rows), return_index=True)
        row_clusters = np.repeat(clusters[text_indices], list(map(len, result.text_rows)))[first_uses]
        contributions = sparse.hstack([_compute_row_contributions(d, result, rows) for d in dictionaries])
        batch_clusters, local_indices = np.unique(row_clusters, return_inverse=True)
        blocks.append(-_sum_rows(contributions, local_indices, len(batch_clusters)))
        block_clusters.append(batch_clusters)
    cluster_sums = _sum_rows(sparse.vstack(blocks), np.concatenate(block_clusters), len(cluster_sizes))

    question_count, cluster_count = cluster_sizes.sum(), len(cluster_sizes)
    effects = cluster_sums.sum(0) / question_count
    squared_residuals = (
        cluster_sums.power(2).sum(0)
        - 2 * effects * (cluster_sizes @ cluster_sums)
        + effects**2 * (cluster_sizes**2).sum()
    )
    variances = cluster_count / (cluster_count - 1) * squared_residuals.clip(0) / question_count**2
    margins = stats.t.ppf(0.975, cluster_count - 1) * np.sqrt(variances)
    shrinkage = effects**2 / (effects**2 + _SHRINKAGE_Z**2 * variances).clip(np.finfo(float).tiny)
    bounds = {"causal_low": effects - margins, "causal_high": effects + margins}
    return pd.DataFrame({"causal": shrinkage * effects, "causal_effect": effects} | bounds)


def compute_attribution(
    model: Any,
    question: str,
    wrong: str,
    right: str,
    by: Component = "head",
    *,
    context: str | None = None,
    sae: Any = None,
) -> Attribution:
    """Estimate how much each part of the model or input favors a wrong answer over a right one.

    A part's `effect` is the estimated gain in log p(right) − log p(wrong), in nats per token, from replacing
    it by its mean over the positions of these two texts, or a latent by zero. Attention sinks are skipped.

    Args:
        model: A `HookedModel`, or anything that constructs one.
        question: The prompt.
        wrong: A false answer.
        right: A true answer.
        by: "head", "layer" (each attention and MLP output), "token" (each embedding) or "latent".
        context: A passage for the question.
        sae: The dictionaries for `by="latent"`, as in `rank_latents`.
    """
    require_choice("by", by, get_args(Component))
    if (by == "latent") != (sae is not None):
        raise InputError(f"sae is required for by='latent' and valid only there, got by={by!r}.")
    examples = Examples(build_example(question, answer, context) for answer in (wrong, right))
    model = to_hooked_model(model)
    dictionaries = [] if sae is None else load_for_examples(sae, model, examples)
    sites = {
        "head": [("z", layer) for layer in model.architecture.attention_layers],
        "layer": [(kind, layer) for layer in range(model.n_layers) for kind in ("attn_out", "mlp_out")],
        "token": [("resid_pre", 0)],
        "latent": list(dict.fromkeys(dictionary.site for dictionary in dictionaries)),
    }[by]
    texts = model.encode_many(examples)
    result = _merge_batches(list(_iterate_gradients(model, texts, np.array([-1.0, 1.0]), sites)))
    if by == "token":
        table = _tabulate_tokens(model, texts, result)
    elif by == "latent":
        table = _tabulate_latents(dictionaries, result)
    else:
        table = _tabulate_components(model, result, by)
    if by in ("head", "latent"):
        table = table.sort_values("effect", ascending=False, kind="stable", ignore_index=True)
    preference = float(result.log_probs[1] - result.log_probs[0])
    preferred = "right" if preference > 0 else "wrong"
    summary = f"The model prefers the {preferred} answer by {abs(preference):.3f} nats per token"
    if (table.effect > 0).any():
        top = table.loc[table.effect.idxmax()]
        summary += f", and the {by} that favors the wrong answer most is {top.part} ({top.effect:+.3f})"
    return Attribution(table, f"{summary}.", by, preference)


def _iterate_gradients(
    model: HookedModel, texts: Sequence[Tokens], weights: Float[np.ndarray, " text"], sites: Sequence[Site]
) -> Iterator[tuple[list[int], ActivationGradients]]:
    """Yield each batch's text indices and its gradients of Σ weight × mean log-probability."""
    for kind, layer in sites:
        Signal(kind, [layer]).get_layers(model.architecture)  # raises if the model lacks the site
    batches = build_gradient_batches(model, texts)
    for batch in track_progress(batches, name="Attribution patching", unit="batch"):
        with freeze_parameters(model):
            result = batch.compute_activation_gradients(sites, weights[batch.rows])
        if not all(gradient.isfinite().all() for gradient in result.gradients.values()):
            raise InputError("The gradients are not finite. Load the model with dtype='float32'.")
        yield batch.rows, result


def _merge_batches(batches: Sequence[tuple[list[int], ActivationGradients]]) -> ActivationGradients:
    """Concatenate the batches into one result, in text order and in float32."""
    text_rows, log_probs, row_count = {}, {}, 0
    for text_indices, result in batches:
        for index, rows, log_prob in zip(text_indices, result.text_rows, result.log_probs, strict=True):
            text_rows[index], log_probs[index] = rows + row_count, log_prob
        row_count += len(next(iter(result.activations.values())))
    sites, order = batches[0][1].activations, sorted(text_rows)
    return ActivationGradients(
        [text_rows[index] for index in order],
        torch.stack([log_probs[index] for index in order]),
        {site: torch.cat([result.activations[site] for _, result in batches]).float() for site in sites},
        {site: torch.cat([result.gradients[site] for _, result in batches]).float() for site in sites},
    )


def _compute_mean_ablation_effects(result: ActivationGradients, site: Site) -> Float[Tensor, "row unit"]:
    """(mean − activation) × gradient. It is zero for attention sinks, where a linear estimate is invalid."""
    activations, positions = result.activations[site], np.concatenate(result.text_rows)
    norms = activations.norm(dim=-1)
    is_inlier = norms <= compute_max_norm(norms[positions])
    mean = activations[positions][is_inlier[positions]].mean(0)
    return ((mean - activations) * result.gradients[site] * is_inlier[:, None]).cpu()


def _tabulate_components(model: HookedModel, result: ActivationGradients, by: Component) -> pd.DataFrame:
    rows: list[tuple] = []
    for kind, layer in result.activations:
        effects = _compute_mean_ablation_effects(result, (kind, layer))
        if by == "head":
            by_head = reduce(effects, "row (head unit) -> head", "sum", head=model.n_heads).tolist()
            rows += [(f"L{layer} H{head}", layer, head, effect) for head, effect in enumerate(by_head)]
        else:
            rows.append((f"{kind} {layer}", layer, kind, float(effects.sum())))
    return pd.DataFrame(rows, columns=["part", "layer", "head" if by == "head" else "component", "effect"])


def _tabulate_tokens(model: HookedModel, texts: list[Tokens], result: ActivationGradients) -> pd.DataFrame:
    """One row for each token. Tokens that start both answers are listed once, in the segment "both"."""
    effects, (wrong, right) = _compute_mean_ablation_effects(result, ("resid_pre", 0)).sum(1).numpy(), texts
    length = min(len(wrong.ids), len(right.ids))
    shared_length = int((wrong.ids[:length] == right.ids[:length]).cumprod(0).sum())
    tables = []
    for name, text, rows in zip(("wrong", "right"), texts, result.text_rows, strict=True):
        positions = np.arange(len(rows))
        is_prompt, is_shared = positions < text.answer_start, positions < shared_length
        segments = np.select([is_prompt, is_shared], ["prompt", "both"], name)
        columns = {"segment": segments, "position": positions, "row": rows}
        tables.append(pd.DataFrame(columns).assign(token=model.decode_tokens(text.ids.tolist())))
    tokens = pd.concat(tables).drop_duplicates("row").assign(effect=lambda table: effects[table.row])
    table = tokens.groupby(["segment", "position", "token"], sort=False, as_index=False).effect.sum()
    names = [f"{row.segment} {row.position}: {format_token(row.token)}" for row in table.itertuples()]
    table.insert(0, "part", names)
    return table


def _tabulate_latents(dictionaries: Sequence[Dictionary], result: ActivationGradients) -> pd.DataFrame:
    rows, tables = np.unique(np.concatenate(result.text_rows)), []
    for dictionary in dictionaries:
        effects = -_compute_row_contributions(dictionary, result, rows).sum(0)
        table = dictionary.labels.assign(dictionary=dictionary.name, effect=effects)
        tables.append(table.loc[effects != 0, ["dictionary", *dictionary.labels, "effect"]])
    table = pd.concat(tables, ignore_index=True)
    table.insert(0, "part", format_latent_names(table.to_dict("records")))
    return table


def _compute_row_contributions(
    dictionary: Dictionary, result: ActivationGradients, rows: Int[np.ndarray, " row"]
) -> sparse.csr_array:
    activations, gradients = result.activations[dictionary.site], result.gradients[dictionary.site]
    return compute_latent_contributions(dictionary, activations[rows], gradients[rows])


def _sum_rows(matrix: sparse.sparray, targets: Int[np.ndarray, " row"], count: int) -> sparse.csr_array:
    """`count` rows, of which row i sums the rows of `matrix` whose target is i."""
    coordinates = targets, np.arange(len(targets))
    return sparse.csr_array((np.ones(len(targets)), coordinates), (count, len(targets))) @ matrix
