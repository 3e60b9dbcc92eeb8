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
from halluscope.causal.interventions import (
    Hooks,
    LatentIntervention,
    resolve_intervention,
    sample_control_latents,
)
from halluscope.causal.preference import PairedAnswers, estimate_mean, select_held_out
from halluscope.data import Example, load_examples, matches
from halluscope.errors import InputError
from halluscope.model import Feature, HookedModel, Signal, to_hooked_model
from halluscope.model.generation import generate_answers
from halluscope.model.sampling import Sampler
from halluscope.progress import track_progress
from halluscope.sae.dictionary import Dictionary
from halluscope.sae.encoding import EncodedExamples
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
        raise InputError(f"strengths must be a non-empty list of numbers, got {strengths!r}.")
    for strength in strengths:
        require_finite("Each of strengths", strength)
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

    benchmark, rows = _Benchmark(paired, texts, max_new_tokens), []
    baseline = benchmark.measure([])
    for strength in track_progress(dict.fromkeys(map(float, strengths)), name="Intervening", unit="strength"):
        runs = [benchmark.measure(family.build_hooks(strength)) for family in families]
        for metric, values in baseline.items():
            changes = np.stack([run[metric] for run in runs]) - values
            estimates = _estimate_changes(changes, benchmark.get_clusters(metric))
            rows.append((strength, metric, values.mean(), *estimates))
    table, question_count = pd.DataFrame(rows, columns=_COLUMNS), len(paired.cluster_indices)
    kl_bounds = table.metric == "kl", ["low", "control_low"]
    table.loc[kl_bounds] = table.loc[kl_bounds].clip(lower=0)
    summary = summarize_intervention(table, target.description, question_count)
    return InterventionResult(table, summary, target.description, question_count)


def run_causal_test(
    encoded: EncodedExamples,
    dictionary: Dictionary,
    latent: int,
    label_related: Sequence[int],
    *,
    factor: float,
    control_count: int,
    question_count: int,
    seed: int,
) -> pd.DataFrame:
    """Return the change in preference from scaling `latent` by `factor`, then a row for each control latent.

    Only questions with a true and a false answer on which the latent is active are tested, and controls are
    matched on those questions. The latents in `label_related` are never controls.
    """
    examples, activations, rng = encoded.examples, encoded.activations, np.random.default_rng(seed)
    columns = np.flatnonzero(activations.latents.dictionary == dictionary.name)
    is_active = activations.pooled[:, columns[dictionary.find_columns([latent])]].toarray()[:, 0] != 0
    answers = pd.DataFrame({"question": examples.question_ids, "label": examples.labels, "active": is_active})
    questions = answers.groupby("question").agg(class_count=("label", "nunique"), active=("active", "any"))
    testable = questions.index[(questions.class_count == 2) & questions.active]
    if len(selected := rng.permutation(testable)[:question_count]) < 2:
        raise InputError(
            "The causal test requires two questions with a true and a false answer on which latent "
            f"{latent} is active, got {len(selected)}."
        )
    answer_indices = np.flatnonzero(answers.question.isin(selected))
    paired = PairedAnswers.from_examples(encoded.model, examples[answer_indices])

    token_rows = np.flatnonzero(np.isin(activations.example_indices, answer_indices))
    tokens = activations.tokens[token_rows][:, columns]
    statistics = pd.DataFrame({"mean_activation": abs(tokens).mean(0)}, dictionary.latent_indices)
    statistics["is_label_related"] = statistics.index.isin(label_related)
    controls = sample_control_latents(statistics, [latent] * control_count, rng)

    baseline, rows = paired.compute_log_probs(), []
    for index in track_progress([latent, *controls], name="Causal test", unit="latent"):
        with encoded.model.edit([dictionary.build_scaling_hook([index], factor)]):
            changes = paired.compute_preferences(paired.compute_log_probs() - baseline)
        rows.append((index, index != latent, *estimate_mean(changes, paired.cluster_indices)))
    table = pd.DataFrame(rows, columns=["latent", "control", "change", "low", "high"])
    firing_rates = (tokens[:, dictionary.find_columns(table.latent.tolist())] != 0).mean(0)
    return table.assign(firing_rate=firing_rates, factor=factor, questions=len(selected))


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
