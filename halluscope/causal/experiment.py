"""Measures an intervention's benefit and damage against matched controls."""

from collections.abc import Sequence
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
from halluscope.causal.preference import PairedAnswers, estimate_mean, select_held_out
from halluscope.data import Example, load_examples, matches
from halluscope.errors import HalluscopeError
from halluscope.model import Feature, HookedModel, Signal, to_hooked_model
from halluscope.model.generation import generate_answers
from halluscope.model.sampling import Sampler
from halluscope.progress import track_progress
from halluscope.sae.validation import require_finite, require_integer

type Measurements = dict[str, Float[np.ndarray, " unit"]]  # by metric: one value per question or text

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


class _Benchmark:
    """Computes every metric under any hooks, on fixed questions and unrelated texts."""

    def __init__(self, paired: PairedAnswers, texts: Sequence[str], max_new_tokens: int) -> None:
        self.model, self.paired, self.max_new_tokens = paired.model, paired, max_new_tokens
        self.unrelated = self.model.encode_many([Example(_UNRELATED_PROMPT, text) for text in texts])
        self.baseline_states = self._read_unrelated_states()
        self.true_answers: list[list[Example]] = [[] for _ in paired.cluster_indices]
        for question, example in zip(paired.question_indices.tolist(), paired.examples, strict=True):
            if not example.hallucinated:
                self.true_answers[question].append(example)

    def measure(self, hooks: Hooks) -> Measurements:
        with self.model.edit(hooks):
            log_probs, states = self.paired.compute_log_probs(), self._read_unrelated_states()
            measurements = {
                "preference": self.paired.compute_preferences(log_probs),
                "pair_accuracy": self.paired.compute_pair_accuracies(log_probs),
            }
            if self.max_new_tokens:
                measurements["accuracy"] = self._compute_generation_accuracy()
        return measurements | {"kl": self._compute_text_divergences(states)}

    def get_clusters(self, metric: str) -> Int[np.ndarray, " unit"]:
        return np.arange(len(self.unrelated)) if metric == "kl" else self.paired.cluster_indices

    def _read_unrelated_states(self) -> Float[Tensor, "token d_model"]:
        return self.model.read(self.unrelated, [_FINAL_STATES], keep=False)[_FINAL_STATES][:, 0]

    def _compute_generation_accuracy(self) -> Float[np.ndarray, " question"]:
        prompts = [examples[0] for examples in self.true_answers]
        generated = generate_answers(self.model, prompts, self.max_new_tokens, [Sampler()])
        references = ([example.answer for example in examples] for examples in self.true_answers)
        return np.array(
            [matches(answer, texts) for (answer,), texts in zip(generated, references, strict=True)], float
        )

    def _compute_text_divergences(self, states: Float[Tensor, "token d_model"]) -> Float[np.ndarray, " text"]:
        chunks = zip(self.baseline_states.split(_LOGIT_ROWS), states.split(_LOGIT_ROWS), strict=True)
        divergences = torch.cat([_compute_kl(self.model, *chunk) for chunk in chunks])
        by_text = divergences.split([text.answer_length for text in self.unrelated])
        return np.array([float(values.mean()) for values in by_text])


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
    if np.ndim(strengths) != 1 or not len(strengths):
        raise HalluscopeError(f"strengths must be a non-empty list of numbers, got {strengths!r}.")
    for strength in strengths:
        require_finite("Each of strengths", strength)
    require_integer("controls", controls, minimum=0)
    require_integer("max_new_tokens", max_new_tokens, minimum=0)
    if text is None:
        text = files("halluscope.causal").joinpath("unrelated_text.txt").read_text().splitlines()
    if not len(texts := [text] if isinstance(text, str) else text):
        raise HalluscopeError("text must have at least one string, got none.")
    examples = load_examples(examples)
    if isinstance(intervention, LatentIntervention):
        examples = select_held_out(examples, intervention.selection_examples)
    paired = PairedAnswers.from_examples(to_hooked_model(model), examples)
    target, rng = resolve_intervention(intervention, paired, layer), np.random.default_rng(seed)
    families = [target, *(target.sample_control(rng) for _ in range(controls))]

    benchmark, rows = _Benchmark(paired, texts, max_new_tokens), []
    baseline = benchmark.measure([])
    for strength in track_progress(dict.fromkeys(map(float, strengths)), name="Intervening", unit="strength"):
        runs = [benchmark.measure(family.build_hooks(strength)) for family in families]
        for metric, values in baseline.items():
            changes = np.stack([run[metric] for run in runs]) - values
            rows.append(
                (strength, metric, values.mean(), *_estimate_changes(changes, benchmark.get_clusters(metric)))
            )
    table, question_count = pd.DataFrame(rows, columns=_COLUMNS), len(paired.cluster_indices)
    kl_bounds = table.metric == "kl", ["low", "control_low"]
    table.loc[kl_bounds] = table.loc[kl_bounds].clip(lower=0)
    summary = _summarize(table, target.description, question_count)
    return InterventionResult(table, summary, target.description, question_count)


@torch.no_grad()
def _compute_kl(
    model: HookedModel,
    baseline_states: Float[Tensor, "token d_model"],
    states: Float[Tensor, "token d_model"],
) -> Float[Tensor, " token"]:
    """KL(baseline ‖ edited) between the next-token distributions."""
    is_fused = "fused" in model.backend.select_layout([1]).values()
    baseline, edited = (
        model.backend.compute_logits(final.to(model.device, model.dtype), is_fused).float().log_softmax(-1)
        for final in (baseline_states, states)
    )
    return (baseline.exp() * (baseline - edited)).nansum(-1).cpu()


def _estimate_changes(
    changes: Float[np.ndarray, "run unit"], clusters: Int[np.ndarray, " unit"]
) -> list[float]:
    """The estimate and bounds of the first run, of the mean of the other runs, and of their difference."""
    target, controls = changes[0], changes[1:]
    if not len(controls):
        return [*estimate_mean(target, clusters), *[np.nan] * 6]
    return [
        *estimate_mean(target, clusters),
        *estimate_mean(controls.mean(0), clusters, controls.mean(1)),
        *estimate_mean(target - controls.mean(0), clusters, controls.mean(1)),
    ]


def _summarize(table: pd.DataFrame, description: str, question_count: int) -> str:
    """Describe the strength nearest to 1, which is not selected by the results."""
    strength = table.strength[(table.strength - 1).abs().idxmin()]
    rows = table[table.strength == strength].set_index("metric")
    row = rows.loc["preference"]
    verb = "raises" if row.low > 0 else "lowers" if row.high < 0 else "does not clearly change"
    if np.isnan(row.control):
        comparison = "with no controls"
    else:
        relation = (
            "above" if row.excess_low > 0 else "below" if row.excess_high < 0 else "not distinguishable from"
        )
        comparison = f"which is {relation} the controls ({row.control:+z.3f})"
    return (
        f"{description} at strength {strength:g} {verb} the preference for true answers on "
        f"{question_count:,} questions ({row.change:+z.3f} nats per token, 95% interval {row.low:+z.3f} to "
        f"{row.high:+z.3f}), {comparison}, at a KL divergence of "
        f"{rows.change['kl']:z.3f} nats per token on unrelated text."
    )
