"""Scales one latent, and measures the change in the model's preference for true answers."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from halluscope.causal.preference import PairedAnswers, estimate_mean
from halluscope.errors import HalluscopeError
from halluscope.progress import track_progress
from halluscope.sae.dictionary import Dictionary
from halluscope.sae.encoding import EncodedExamples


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
    """One row for `latent`, then one for each random control latent with a similar firing rate.

    Only questions with a true and a false answer on which the latent is active are tested. The latents in
    `label_related` are never controls.
    """
    model, examples, activations = encoded.model, encoded.examples, encoded.activations
    rng, (target,) = np.random.default_rng(seed), dictionary.find_columns([latent])
    columns = np.flatnonzero(activations.latents.dictionary == dictionary.name)
    is_active = activations.pooled[:, [columns[target]]].toarray()[:, 0] != 0
    answers = pd.DataFrame({"question": examples.question_ids, "label": examples.labels, "active": is_active})
    questions = answers.groupby("question").agg(class_count=("label", "nunique"), active=("active", "any"))
    selected = rng.permutation(questions.index[(questions.class_count == 2) & questions.active])[
        :question_count
    ]
    if len(selected) < 2:
        raise HalluscopeError(
            "The causal test requires two questions with a true and a false answer on which latent "
            f"{latent} is active, got {len(selected)}."
        )
    answers = answers[answers.question.isin(selected)]
    paired = PairedAnswers.from_examples(model, examples[answers.index.to_numpy()])

    token_rows = np.flatnonzero(np.isin(activations.example_indices, answers.index))
    firing_rates = (activations.tokens[token_rows][:, columns] != 0).sum(0) / len(token_rows)
    by_similarity = np.argsort(np.abs(firing_rates - firing_rates[target]), kind="stable")
    is_candidate = ~np.isin(dictionary.latent_indices, [latent, *label_related])
    controls = rng.permutation(by_similarity[is_candidate[by_similarity]][: 3 * control_count])[
        :control_count
    ]

    baseline, rows = paired.compute_log_probs(), []
    for column in track_progress([target, *controls], name="Causal test", unit="latent"):
        index = int(dictionary.latent_indices[column])
        with model.edit([dictionary.build_scaling_hook([index], factor)]):
            changes = paired.compute_preferences(paired.compute_log_probs() - baseline)
        rows.append(
            (index, column != target, *estimate_mean(changes, paired.cluster_indices), firing_rates[column])
        )
    table = pd.DataFrame(rows, columns=["latent", "control", "change", "low", "high", "firing_rate"])
    return table.assign(factor=factor, questions=len(selected))
