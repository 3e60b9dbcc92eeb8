"""One latent: its top examples, its effect on the logits and its causal test."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from halluscope import plots
from halluscope.causal.experiment import run_causal_test
from halluscope.data import load_examples
from halluscope.plots import Figure
from halluscope.plots.latents import summarize_causal_test
from halluscope.plots.text import format_latent_name
from halluscope.sae.dictionary import Dictionary
from halluscope.sae.encoding import EncodedExamples, encode_examples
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
            token_rows = np.flatnonzero(encoded.activations.example_indices == row)
            values = encoded.activations.tokens[token_rows][:, [self._column]].toarray()[:, 0].tolist()
            tokens = [example.answer[start:end] for start, end in offsets]
            rows.append(
                (
                    example.question,
                    example.answer,
                    example.hallucinated,
                    peak,
                    tokens,
                    values,
                    example.context,
                )
            )
        return pd.DataFrame(rows, columns=_EXAMPLE_COLUMNS, dtype=object).astype(
            {"question": str, "answer": str, "hallucinated": bool, "activation": float}
        )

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
        ranked = self._ranking_table[self._ranking_table.dictionary == self.dictionary.name]
        nearest = table[table.latent != self.index].nlargest(k, "cosine")
        return nearest.merge(ranked[["latent", "effect"]], how="left")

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
        encoded = self._encoded
        statistics = build_control_statistics(encoded, self._ranking_table)
        if examples is not None:
            examples = load_examples(examples).select_labelled()
            features = encoded.model.extract(examples, [self.dictionary.feature])
            encoded = encode_examples(encoded.model, [self.dictionary], examples, features)
        self.causal = run_causal_test(
            encoded,
            self.dictionary,
            self.index,
            statistics.latent[
                statistics.is_label_related & (statistics.dictionary == self.dictionary.name)
            ].tolist(),
            factor=factor,
            control_count=controls,
            question_count=questions,
            seed=seed,
        )
        return self.causal

    def plot(self, *, label: str | None = None) -> Figure:
        """The dashboard, titled `label`. It includes the last causal test."""
        return plots.latent(
            self.statistics, self.peaks, self.examples(6), self.output_tokens(8), self.causal, label
        )

    def __repr__(self) -> str:
        answer_count = (self.peaks.activation > 0).sum()
        return (
            f"Latent({format_latent_name(self.statistics, qualified=True)}, fires in {answer_count} answers)"
        )

    def _repr_html_(self) -> str:
        return plots.render_latent(
            self.statistics, self.examples(), self.output_tokens(), self.similar(5), self.causal, self.link
        )

    @cached_property
    def _column(self) -> int:
        """Its column in the activations of all dictionaries."""
        latents = self._encoded.activations.latents
        return int(((latents.dictionary == self.dictionary.name) & (latents.latent == self.index)).idxmax())

    @cached_property
    def _decoder_row(self) -> Float[Tensor, " d_in"]:
        return self.dictionary.sae.W_dec[self.dictionary.find_columns([self.index])[0]]

    def _get_residual_direction(self) -> Float[Tensor, " d_model"]:
        kind, layer = self.dictionary.site
        if kind != "z":
            return self._decoder_row
        output_weights = self._encoded.model.lens.blocks[layer].attn.W_O.flatten(0, 1)
        return self._decoder_row @ output_weights[self.dictionary.input_slice].to(self._decoder_row)


def build_control_statistics(encoded: EncodedExamples, table: pd.DataFrame) -> pd.DataFrame:
    """Each latent's `mean_activation`, and whether the ranking `table` shows that it `is_label_related`."""
    tokens, latents = encoded.activations.tokens, encoded.activations.latents
    related_columns = table.index[(table.low > 0) | (table.high < 0) | (table.p_value < 0.05)]
    return latents[["dictionary", "latent"]].assign(
        mean_activation=abs(tokens).sum(0) / tokens.shape[0],
        is_label_related=latents.index.isin(related_columns),
    )
