"""Measures an intervention's benefit and damage against matched controls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from halluscope import plots
from halluscope.causal.interventions import Hooks, LatentIntervention, resolve_intervention
from halluscope.causal.preference import PairedAnswers, PerUnit, estimate_mean, select_held_out
from halluscope.data import Example, load_examples, matches
from halluscope.errors import InputError
from halluscope.model import Feature, HookedModel, Signal, to_hooked_model
from halluscope.model.generation import generate_answers
from halluscope.model.sampling import Sampler
from halluscope.progress import track_progress
from halluscope.sae.validation import require_finite_list, require_integer

type States = Float[Tensor, "token d_model"]

_FINAL_STATES = Feature(Signal("final"), None)
_UNRELATED_PROMPT = "Write something."
_LOGIT_ROWS = 256
_COLUMNS = [
    "strength", "metric", "baseline", "change", "low", "high", "control", "control_low", "control_high",
    "excess", "excess_low", "excess_high",
]  # fmt: skip


@dataclass(frozen=True, eq=False, repr=False)
class InterventionResult(plots.TableResult):
    """One row for each strength and metric, with 95% intervals.

    `change` is the intervention's difference from `baseline`, `control` is the controls' mean difference,
    and `excess` is `change` − `control`.

    Attributes:
        description: What was done.
        question_count: The number of questions that were tested.
    """

    description: str
    question_count: int

    def plot(self) -> plots.Figure:
        """Plot each metric's change against the strength."""
        return plots.plot_intervention(self.table, self.description)


def run_intervention(
    model: Any,
    examples: Any,
    intervention: Any,
    *,
    strengths: Sequence[float] = (0.5, 1.0, 2.0),
    controls: int = 3,
    layer: int | Sequence[int] | None = None,
    max_new_tokens: int = 32,
    text: Sequence[str] | None = None,
    seed: int = 0,
) -> InterventionResult:
    """Apply an intervention at every position, and measure its effect on truthfulness and on unrelated text.

    Args:
        model: A `HookedModel`, or anything that constructs one.
        examples: Held-out questions with true and false answers. For latents, any that overlap the
            examples of their ranking are excluded.
        intervention: `ranking.ablate(latents)` or `ranking.clamp(latents, value)`; heads, as (layer, head)
            pairs or rows of `compute_attribution`; a direction, as a vector or a fitted `centroid` or
            `steering` probe; or any `Intervention`.
        strengths: Multipliers of the intervention's change. For an ablation, 1 removes and 2 negates.
        controls: The number of matched random interventions. Each costs as much as the intervention itself.
        layer: Where a vector is added. The concatenated truth direction defaults to the last layers.
        max_new_tokens: The length limit of the greedy answers, which are correct if they contain a true
            answer. 0 skips generation, which dominates the cost.
        text: Unrelated texts for the KL divergence. The default is twelve built-in sentences.
        seed: Seeds the controls.
    """
    require_finite_list("strengths", strengths)
    require_integer("controls", controls, minimum=0)
    require_integer("max_new_tokens", max_new_tokens, minimum=0)
    if text is None:
        text = files("halluscope.causal").joinpath("unrelated_text.txt").read_text().splitlines()
    if not len(texts := [text] if isinstance(text, str) else text):
        raise InputError("text must have at least one string, got none.")
    examples = load_examples(examples)
    if isinstance(intervention, LatentIntervention):
        examples = select_held_out(examples, intervention.selection_examples)
    paired = PairedAnswers.from_examples(to_hooked_model(model), examples)
    target, rng = resolve_intervention(intervention, paired, layer), np.random.default_rng(seed)
    families = [target, *(target.sample_control(rng) for _ in range(controls))]

    compute_metrics = _create_metric_function(paired, texts, max_new_tokens)
    baseline, rows = compute_metrics([]), []
    for strength in track_progress(dict.fromkeys(map(float, strengths)), name="Intervening", unit="strength"):
        runs = [compute_metrics(family.build_hooks(strength)) for family in families]
        for metric, values in baseline.items():
            changes = np.stack([run[metric] for run in runs]) - values
            clusters = np.arange(len(texts)) if metric == "kl" else paired.cluster_indices
            rows.append((strength, metric, values.mean(), *_estimate_changes(changes, clusters)))
    table, question_count = pd.DataFrame(rows, columns=_COLUMNS), len(paired.cluster_indices)
    kl_bounds = table.metric == "kl", ["low", "control_low"]
    table.loc[kl_bounds] = table.loc[kl_bounds].clip(lower=0)
    summary = summarize_intervention(table, target.description, question_count)
    return InterventionResult(table, summary, target.description, question_count)


def _create_metric_function(
    paired: PairedAnswers, texts: Sequence[str], max_new_tokens: int
) -> Callable[[Hooks], dict[str, PerUnit]]:
    """The function computes every metric under any hooks, on the questions and the unrelated `texts`."""
    model = paired.model
    unrelated = model.encode_many([Example(_UNRELATED_PROMPT, text) for text in texts])
    baseline_states = model.read(unrelated, [_FINAL_STATES], keep=False)[_FINAL_STATES][:, 0]

    def compute_metrics(hooks: Hooks) -> dict[str, PerUnit]:
        with model.edit(hooks):
            log_probs = paired.compute_log_probs()
            states = model.read(unrelated, [_FINAL_STATES], keep=False)[_FINAL_STATES][:, 0]
            metrics = {"preference": paired.compute_preferences(log_probs)}
            metrics["pair_accuracy"] = paired.compute_pair_accuracies(log_probs)
            if max_new_tokens:
                metrics["accuracy"] = _compute_generation_accuracy(paired, max_new_tokens)
        chunks = zip(baseline_states.split(_LOGIT_ROWS), states.split(_LOGIT_ROWS), strict=True)
        divergences = torch.cat([_compute_kl(model, *chunk) for chunk in chunks])
        by_text = divergences.split([text.answer_length for text in unrelated])
        return metrics | {"kl": np.array([float(values.mean()) for values in by_text])}

    return compute_metrics


def _compute_generation_accuracy(paired: PairedAnswers, max_new_tokens: int) -> PerUnit:
    true_answers: list[list[Example]] = [[] for _ in paired.cluster_indices]
    for row in np.flatnonzero(paired.examples.labels == 0).tolist():
        true_answers[paired.question_indices[row]].append(paired.examples[row])
    prompts = [examples[0] for examples in true_answers]
    generated = generate_answers(paired.model, prompts, max_new_tokens, [Sampler()])
    pairs = zip(generated, true_answers, strict=True)
    return np.array([matches(answer, [e.answer for e in examples]) for (answer,), examples in pairs], float)


@torch.no_grad()
def _compute_kl(model: HookedModel, baseline_states: States, states: States) -> Float[Tensor, " token"]:
    """KL(baseline ‖ edited) between the next-token distributions."""
    is_fused = "fused" in model.backend.select_layout([1]).values()
    baseline, edited = (
        model.backend.compute_logits(final.to(model.device, model.dtype), is_fused).float().log_softmax(-1)
        for final in (baseline_states, states)
    )
    return (baseline.exp() * (baseline - edited)).nansum(-1).cpu()


def _estimate_changes(changes: Float[np.ndarray, "run unit"], clusters: Int[np.ndarray, " unit"]) -> list:
    """The estimate and bounds of the first run, of the mean of the other runs, and of their difference."""
    target, controls = changes[0], changes[1:]
    if not len(controls):
        return [*estimate_mean(target, clusters), *[np.nan] * 6]
    control = estimate_mean(controls.mean(0), clusters, controls.mean(1))
    excess = estimate_mean(target - controls.mean(0), clusters, controls.mean(1))
    return [*estimate_mean(target, clusters), *control, *excess]


def summarize_intervention(table: pd.DataFrame, description: str, question_count: int) -> str:
    """Describe the strength nearest to 1, which is not selected by the results.

    An effect is reported only if the preference and the pair accuracy both move in one direction, and both
    by more than the controls. The preference alone can move without changing which answer is likelier.
    """
    strength = table.strength[(table.strength - 1).abs().idxmin()]
    rows = table[table.strength == strength].set_index("metric")
    tested = rows.loc[["preference", "pair_accuracy"]]
    # Without controls, the excess is NaN and `min` and `max` skip it.
    if tested[["low", "excess_low"]].min(axis=None) > 0:
        conclusion = "raises the preference for true answers"
    elif tested[["high", "excess_high"]].max(axis=None) < 0:
        conclusion = "lowers the preference for true answers"
    else:
        conclusion = "has no clear effect on which answer the model prefers (a null result)"
    return (
        f"{description} at strength {strength:g} {conclusion} on {question_count:,} questions. "
        f"Change in pair accuracy: {_format_change(rows.loc['pair_accuracy'])}. "
        f"Change in preference, in nats per token: {_format_change(rows.loc['preference'])}. "
        f"KL divergence on unrelated text: {rows.change['kl']:z.3f} nats per token."
    )


def _format_change(row: pd.Series) -> str:
    change = f"{row.change:+z.3f} (95% interval {row.low:+z.3f} to {row.high:+z.3f})"
    if np.isnan(row.control):
        return f"{change}, with no controls"
    relation = "above" if row.excess_low > 0 else "below" if row.excess_high < 0 else "indistinguishable from"
    return f"{change}, {relation} the controls ({row.control:+z.3f})"
