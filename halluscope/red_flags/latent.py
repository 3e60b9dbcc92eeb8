"""One latent: its top examples, its effect on the logits and its causal test."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from numpy.random import Generator
from torch import Tensor

from halluscope import plots
from halluscope.causal.interventions import sample_control_latents
from halluscope.causal.preference import PairedAnswers, estimate_mean
from halluscope.data import load_examples
from halluscope.errors import InputError
from halluscope.plots import Figure
from halluscope.plots.latents import summarize_causal_test
from halluscope.plots.text import format_latent_name
from halluscope.progress import track_progress
from halluscope.sae.dictionary import Dictionary
from halluscope.sae.encoding import EncodedExamples, encode_features
from halluscope.sae.validation import require_finite, require_integer

_EXAMPLE_COLUMNS = ["question", "answer", "hallucinated", "activation", "tokens", "activations", "context"]


@dataclass(eq=False, repr=False)
class Latent:
    """One latent of a ranking, as returned by `ranking.latent(index)`.

    Attributes:
        dictionary: The dictionary that it belongs to.
        index: Its index in that dictionary.
        causal: The result of the last `causal_test`.
    """

    dictionary: Dictionary
    index: int
    _encoded: EncodedExamples
    _ranking_table: pd.DataFrame
    causal: pd.DataFrame | None = None

    @property
    def link(self) -> str | None:
        """The URL of its Neuronpedia page, if there is one."""
        return self.dictionary.get_neuronpedia_url(self.index)

    @property
    def statistics(self) -> dict[str, Any]:
        """Its row of the ranking, or only its index and label if it is too rare to be ranked."""
        is_ranked = self._column in self._ranking_table.index
        table = self._ranking_table if is_ranked else self._encoded.activations.latents
        return table.loc[self._column].to_dict()

    @property
    def causal_summary(self) -> str | None:
        """The conclusion of the last `causal_test` in one sentence, or None before it has run."""
        return None if self.causal is None else summarize_causal_test(self.causal)

    @cached_property
    def peaks(self) -> pd.DataFrame:
        """Each answer's maximum activation and its label."""
        peaks = self._encoded.activations.pooled[:, [self._column]].toarray()[:, 0]
        return pd.DataFrame({"activation": peaks, "hallucinated": self._encoded.examples.labels == 1})

    def examples(self, k: int = 10) -> pd.DataFrame:
        """The `k` answers with the highest peaks, from distinct questions if possible, token by token."""
        require_integer("k", k, minimum=0)
        encoded, rows = self._encoded, []
        peaks = self.peaks.activation[self.peaks.activation > 0].sort_values(ascending=False, kind="stable")
        # Answers to one question often share a prefix, which would repeat one activation.
        rank_in_question = peaks.groupby(encoded.examples.question_ids[peaks.index]).cumcount()
        for row, peak in peaks[rank_in_question.nsmallest(k).index].sort_values(ascending=False).items():
            example, offsets = encoded.examples[row], encoded.features.tokens[row].offsets
            values = encoded.activations.get_answer_values(row, self._column).tolist()
            tokens = [example.answer[start:end] for start, end in offsets]
            question, answer, context = example.question, example.answer, example.context
            rows.append((question, answer, example.hallucinated, peak, tokens, values, context))
        table = pd.DataFrame(rows, columns=_EXAMPLE_COLUMNS, dtype=object)
        return table.astype({"question": str, "answer": str, "hallucinated": bool, "activation": float})

    @torch.no_grad()
    def output_tokens(self, k: int = 10) -> pd.DataFrame:
        """The `k` tokens whose logits it raises most through the direct path, then the `k` it lowers."""
        require_integer("k", k, minimum=0)
        model = self._encoded.model
        logits = model.backend.apply_logit_lens(self._get_residual_direction())[: len(model.tokenizer)]
        k = min(k, len(logits))
        ids = torch.cat([logits.topk(k).indices, logits.topk(k, largest=False).indices.flip(0)])
        return pd.DataFrame({"token": model.decode_tokens(ids.tolist()), "logit": logits[ids].tolist()})

    def similar(self, k: int = 10) -> pd.DataFrame:
        """The `k` latents of its dictionary with the highest decoder cosine similarity."""
        require_integer("k", k, minimum=0)
        decoder = self.dictionary.sae.W_dec
        norms = decoder.norm(dim=-1).clamp(min=1e-8)
        cosines = decoder @ self._decoder_row / (norms * self._decoder_row.norm().clamp(min=1e-8))
        table = self.dictionary.labels.assign(cosine=cosines.cpu().numpy())
        nearest = table[table.latent != self.index].nlargest(k, "cosine")
        return nearest.merge(self._ranked_rows[["latent", "effect"]], how="left")

    def causal_test(
        self,
        examples: Any = None,
        *,
        factor: float = 0.0,
        controls: int = 10,
        questions: int = 40,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Scale the latent, and measure the `change` in the preference for true answers, in nats per token.

        Only questions on which it is active are tested, and the controls are matched on those questions.

        Args:
            examples: Labeled test examples. The default is the ranking's own.
            factor: Multiplies the activation: 0 ablates it, and values above 1 amplify it.
            controls: The number of control latents, each of which costs one pass over the examples.
            questions: The maximum number of questions to test.
            seed: Seeds the choice of questions and controls.
        """
        require_finite("factor", factor)
        require_integer("controls", controls, minimum=0)
        require_integer("questions", questions, minimum=2)
        encoded, dictionary, rng = self._encoded, self.dictionary, np.random.default_rng(seed)
        if examples is not None:
            examples = load_examples(examples).select_labelled()
            features = encoded.model.extract(examples, [dictionary.feature])
            activations, health = encode_features([dictionary], features)
            encoded = EncodedExamples(encoded.model, [dictionary], examples, features, activations, health)
        activations = encoded.activations
        columns = np.flatnonzero(activations.latents.dictionary == dictionary.name)
        answer_rows = self._sample_answers(encoded, columns, questions, rng)
        paired = PairedAnswers.from_examples(encoded.model, encoded.examples[answer_rows])

        tokens = activations.tokens[np.flatnonzero(np.isin(activations.example_indices, answer_rows))]
        tokens, related = tokens[:, columns], select_label_related(self._ranked_rows).latent
        statistics = pd.DataFrame({"mean_activation": abs(tokens).mean(0)}, dictionary.latent_indices)
        statistics["is_label_related"] = statistics.index.isin(related)
        latents = [self.index, *sample_control_latents(statistics, [self.index] * controls, rng)]

        baseline, rows = paired.compute_log_probs(), []
        for index in track_progress(latents, name="Causal test", unit="latent"):
            with encoded.model.edit([dictionary.build_scaling_hook([index], factor)]):
                changes = paired.compute_preferences(paired.compute_log_probs() - baseline)
            rows.append((index, index != self.index, *estimate_mean(changes, paired.cluster_indices)))
        table = pd.DataFrame(rows, columns=["latent", "control", "change", "low", "high"])
        table["firing_rate"] = (tokens[:, dictionary.find_columns(latents)] != 0).mean(0)
        self.causal = table.assign(factor=factor, questions=len(paired.cluster_indices))
        return self.causal

    def plot(self, *, label: str | None = None) -> Figure:
        """The dashboard, titled `label`. It includes the last causal test."""
        examples, output_tokens = self.examples(6), self.output_tokens(8)
        return plots.latent(self.statistics, self.peaks, examples, output_tokens, self.causal, label)

    def __repr__(self) -> str:
        name = format_latent_name(self.statistics, qualified=True)
        return f"Latent({name}, fires in {(self.peaks.activation > 0).sum()} answers)"

    def _repr_html_(self) -> str:
        return plots.render_latent(
            self.statistics, self.examples(), self.output_tokens(), self.similar(5), self.causal, self.link
        )

    @cached_property
    def _column(self) -> int:
        """Its column in the activations of all dictionaries."""
        latents = self._encoded.activations.latents
        return int(((latents.dictionary == self.dictionary.name) & (latents.latent == self.index)).idxmax())

    @property
    def _ranked_rows(self) -> pd.DataFrame:
        return self._ranking_table[self._ranking_table.dictionary == self.dictionary.name]

    @cached_property
    def _decoder_row(self) -> Float[Tensor, " d_in"]:
        return self.dictionary.sae.W_dec[self.dictionary.find_columns([self.index])[0]]

    def _get_residual_direction(self) -> Float[Tensor, " d_model"]:
        kind, layer = self.dictionary.site
        if kind != "z":
            return self._decoder_row
        output_weights = self._encoded.model.lens.blocks[layer].attn.W_O.flatten(0, 1)
        return self._decoder_row @ output_weights[self.dictionary.input_slice].to(self._decoder_row)

    def _sample_answers(
        self, encoded: EncodedExamples, columns: Int[np.ndarray, " latent"], count: int, rng: Generator
    ) -> Int[np.ndarray, " answer"]:
        """The answers to at most `count` questions that have both classes and activate the latent."""
        peaks = encoded.activations.pooled[:, columns[self.dictionary.find_columns([self.index])]]
        question_ids = encoded.examples.question_ids
        is_paired = pd.Series(encoded.examples.labels).groupby(question_ids).transform("nunique") == 2
        testable = np.unique(question_ids[is_paired.to_numpy() & (peaks.toarray()[:, 0] != 0)])
        if len(selected := rng.permutation(testable)[:count]) < 2:
            raise InputError(
                "The causal test requires two questions with a true and a false answer on which latent "
                f"{self.index} is active, got {len(selected)}."
            )
        return np.flatnonzero(np.isin(question_ids, selected))


def select_label_related(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of a ranking that are associated with the label, which therefore cannot be controls."""
    return table[(table.low > 0) | (table.high < 0) | (table.p_value < 0.05)]
