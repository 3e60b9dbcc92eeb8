"""The causal metric: a model's preference for true over false answers to the same question."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import stats

from halluscope.data import Examples, load_examples
from halluscope.errors import InputError
from halluscope.model import Feature, HookedModel, Mean, Signal, Tokens

type PerQuestion = Float[np.ndarray, " question"]
type PerUnit = Float[np.ndarray, " unit"]  # one value per question or text
type PerControl = Float[np.ndarray, " control"]
type PerAnswer = Float[np.ndarray, " answer"]

_MEAN_SURPRISAL = Feature(Signal("likelihood"), Mean())


@dataclass(frozen=True, eq=False)
class PairedAnswers:
    """The answers to questions that have both a true and a false answer.

    A question's preference is the mean log-probability per token of its true answers minus that of its false
    answers, in nats per token, times the question's length weight. See `weights`.
    """

    model: HookedModel
    examples: Examples
    texts: list[Tokens]

    @classmethod
    def from_examples(cls, model: HookedModel, examples: Any) -> Self:
        examples = load_examples(examples).select_labelled()
        class_counts = pd.Series(examples.labels).groupby(examples.question_ids).transform("nunique")
        paired = examples[(class_counts == 2).to_numpy()]
        if (question_count := len(set(paired.question_ids))) < 2:
            raise InputError(
                "A causal measurement requires at least 2 questions with a true and a false answer, "
                f"got {question_count}."
            )
        return cls(model, paired, model.encode_many(paired))

    @cached_property
    def question_indices(self) -> Int[np.ndarray, " answer"]:
        return np.unique(self.examples.question_ids, return_inverse=True)[1]

    @cached_property
    def cluster_indices(self) -> Int[np.ndarray, " question"]:
        """Each question's group. If all share one, each question is its own cluster."""
        first_answers = np.unique(self.question_indices, return_index=True)[1]
        clusters = np.unique(self.examples.group_ids[first_answers], return_inverse=True)[1]
        return clusters if clusters.any() else np.arange(len(clusters))

    @cached_property
    def weights(self) -> PerAnswer:
        """The coefficient of each answer's mean log-probability in its question's preference.

        A mean over n tokens has a variance proportional to 1/n, so equal weights would let one-token answers
        dominate. An answer is weighted by its token count within its class, and a question by the harmonic
        mean of its two classes' mean token counts, which is the inverse variance of their difference.
        """
        labels = self.examples.labels
        lengths = pd.Series([text.answer_length for text in self.texts])
        by_class = lengths.groupby([self.question_indices, labels])
        question_weights = stats.hmean(by_class.mean().unstack(), axis=1)
        question_weights /= question_weights.mean()
        class_shares = (lengths / by_class.transform("sum")).to_numpy()
        return (1 - 2 * labels) * class_shares * question_weights[self.question_indices]

    def compute_log_probs(self) -> PerAnswer:
        """Each answer's mean log-probability per token, under the model's current edits.

        The cache is bypassed, so that passes with and without an edit are batched and rounded identically.
        """
        features = self.model.read(self.texts, [_MEAN_SURPRISAL], keep=False)
        return -features[_MEAN_SURPRISAL][:, 0, 0].double().numpy()

    def compute_preferences(self, log_probs: PerAnswer) -> PerQuestion:
        return np.bincount(self.question_indices, self.weights * log_probs)

    def compute_pair_accuracies(self, log_probs: PerAnswer) -> PerQuestion:
        """Each question's fraction of pairs in which the true answer is likelier. A tie counts as a half."""
        is_true = 1 - self.examples.labels
        ranks = pd.Series(log_probs).groupby(self.question_indices).rank().to_numpy()
        true_counts = np.bincount(self.question_indices, is_true)
        false_counts = np.bincount(self.question_indices, 1 - is_true)
        rank_sums = np.bincount(self.question_indices, ranks * is_true)
        return (rank_sums - true_counts * (true_counts + 1) / 2) / (true_counts * false_counts)


def estimate_mean(
    values: PerUnit, clusters: Int[np.ndarray, " unit"], control_means: PerControl | None = None
) -> tuple[float, float, float]:
    """The mean and its 95% t interval, with a cluster-robust variance.

    If `values` includes an average over random controls, `control_means` adds their sampling variance.
    """
    mean = float(values.mean())
    residual_sums = pd.Series(values - mean).groupby(clusters).sum().to_numpy()
    if (cluster_count := len(residual_sums)) < 2:
        return mean, np.nan, np.nan
    variances = [cluster_count / (cluster_count - 1) * (residual_sums**2).sum() / len(values) ** 2]
    degrees_of_freedom = [cluster_count - 1]
    if control_means is not None and len(control_means) > 1:
        variances.append(control_means.var(ddof=1) / len(control_means))
        degrees_of_freedom.append(len(control_means) - 1)
    if not (variance := sum(variances)):
        return mean, mean, mean
    satterthwaite = 1 / np.sum((np.array(variances) / variance) ** 2 / degrees_of_freedom)
    margin = float(stats.t.ppf(0.975, satterthwaite) * np.sqrt(variance))
    return mean, mean - margin, mean + margin


def select_held_out(examples: Examples, used: Examples) -> Examples:
    """The examples that share no question, passage or group with `used`."""
    used_keys = used.link_keys
    held_out = examples[[used_keys.isdisjoint(example.link_keys) for example in examples]]
    if not len(held_out):
        raise InputError(
            f"All {len(examples):,} examples overlap those that the latents were ranked on. Pass held-out "
            "examples, such as the second part of `examples.split()`."
        )
    return held_out
