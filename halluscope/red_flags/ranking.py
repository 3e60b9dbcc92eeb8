"""Ranks latents by their association with errors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from halluscope import plots
from halluscope.causal.attribution_patching import estimate_ablation_effects
from halluscope.causal.interventions import LatentIntervention
from halluscope.causal.preference import PairedAnswers, select_held_out
from halluscope.data import Examples, load_examples
from halluscope.errors import InputError
from halluscope.model import Feature, Features, HookedModel, to_hooked_model
from halluscope.plots import Figure, Labels
from halluscope.progress import show_activity
from halluscope.red_flags import statistics
from halluscope.red_flags.descriptions import describe_activations
from halluscope.red_flags.design import Unit, build_design
from halluscope.red_flags.latent import Latent, select_label_related
from halluscope.red_flags.replication import Replication, compare_effects, match_by_correlation
from halluscope.red_flags.token_properties import PROPERTY_FEATURES, compute_token_properties
from halluscope.sae import Dictionary, encoding, load_dictionaries
from halluscope.sae.dictionary import resolve_latents
from halluscope.sae.validation import require_choice, require_finite, require_integer

Direction = Literal["hallucinated", "truthful"]
_TABLE_SORT_KEYS = ("effect", "raw_effect", "firing_rate", "welch", "mean_difference")
SORT_KEYS = (*_TABLE_SORT_KEYS, "mutual_information", "causal")  # the last two are computed on request
_LEADING_COLUMNS = [
    "dictionary", "latent", "label", "label_score", "supervised", "effect", "q_value", "low", "high", "auroc",
    "rate_hallucinated", "rate_truthful",
]  # fmt: skip
_EXAMPLES_PER_LATENT = 3


@dataclass(frozen=True, eq=False, repr=False)
class Ranking(encoding.EncodedExamples):
    """Latents ranked on labeled examples. Other attributes delegate to `table`: `ranking.head()`.

    Attributes:
        table: One row for each latent that is active in at least three questions, by descending effect.
        unit: What the effects compare: each "token" of the errors with control tokens, or each "answer".
        health: Each dictionary's L0, explained variance and fraction of dead latents on these examples.
        activations: The latents' activations, as sparse matrices by example and by token.
        dictionaries: The ranked dictionaries.
    """

    table: pd.DataFrame  # indexed by the column in `activations`
    unit: Unit
    adjust_for: Sequence[str]
    force_sae: bool
    seed: int

    @cached_property
    def causal_table(self) -> pd.DataFrame:
        """`table` with each latent's estimated ablation effect. The first access runs the backward passes."""
        paired = PairedAnswers.from_examples(self.model, self.examples)
        return self.table.join(estimate_ablation_effects(paired, self.dictionaries))

    def top(self, k: int = 20, *, direction: Direction = "hallucinated", by: str = "effect") -> pd.DataFrame:
        """The highest-ranked latents, each with its `label` and its top examples.

        Args:
            k: The maximum row count.
            direction: "hallucinated" or "truthful": the class that the latents indicate.
            by: "effect", "raw_effect", "firing_rate", "welch", "mean_difference", "mutual_information", or
                "causal": the latents whose ablation most raises the preference for true answers.
        """
        _validate_selection(k, direction, by)
        table = self.causal_table if by == "causal" else self.table
        if by == "mutual_information":
            table = table.assign(mutual_information=self._mutual_information)
        table = select_top_latents(table, k, direction, by)
        examples = [self._find_top_examples(column) for column in table.index]
        return table.assign(examples=examples).reset_index(drop=True)

    def attach_examples(self, k: int) -> pd.DataFrame:
        """The full table, with examples for the top `k` latents in each direction."""
        top = {*select_top_latents(self.table, k, side).index for side in get_args(Direction)}
        examples = [self._find_top_examples(column) if column in top else [] for column in self.table.index]
        return self.table.assign(examples=examples)

    def latent(self, latent: int, dictionary: str | None = None) -> Latent:
        """The latent with index `latent`. The `dictionary` name is required if there are several."""
        reference = latent if dictionary is None else (dictionary, latent)
        ((owner, (index,)),) = resolve_latents(self.dictionaries, [reference]).items()
        return Latent(owner, index, self, self.table)

    def ablate(self, latents: Any) -> LatentIntervention:
        """An intervention for `run_intervention` that zeroes `latents`, which are given as in `clamp`."""
        return self.clamp(latents, 0.0)

    def clamp(self, latents: Any, value: float) -> LatentIntervention:
        """An intervention for `run_intervention` that fixes latents at every position.

        Args:
            latents: Indices, (dictionary, index) pairs or rows of `top`.
            value: Their activation.
        """
        require_finite("value", value)
        if not (grouped := resolve_latents(self.dictionaries, latents)):
            raise InputError("latents must have at least one latent, got none.")
        tokens, candidates = self.activations.tokens, self.activations.latents[["dictionary", "latent"]]
        candidates["mean_activation"] = abs(tokens).sum(0) / tokens.shape[0]
        candidates["is_label_related"] = candidates.index.isin(select_label_related(self.table).index)
        return LatentIntervention(grouped, value, candidates, self.examples)

    def check_replication(
        self, examples: Any, k: int = 10, *, direction: Direction = "hallucinated"
    ) -> Replication:
        """Test whether the top latents have an effect of the same sign on other data.

        Args:
            examples: Labeled examples. Those that overlap the ranking's own are excluded.
            k: The number of latents to test.
            direction: As in `top`.
        """
        top = select_top_latents(self.table, k, direction)
        held_out = select_held_out(load_examples(examples), self.examples).select_labelled()
        features = self.model.extract(held_out, get_ranking_features(self.dictionaries))
        unit: Unit | None = "answer" if self.unit == "answer" else None
        options = self.adjust_for, self.force_sae, self.seed, unit
        other = build_ranking(self.model, self.dictionaries, held_out, features, *options)
        return compare_effects(top, other.table, len(set(held_out.question_ids)))

    def plot_causal(self, k: int = 20, *, labels: Labels | None = None) -> Figure:
        """Correlational against causal effect, with the top `k` of each marked. `labels` is as in `plot`."""
        correlated = select_top_latents(self.causal_table, k, "hallucinated").index
        causal = select_top_latents(self.causal_table, k, "hallucinated", "causal").index
        return plots.plot_causal_scatter(self.causal_table, correlated, causal, labels)

    def plot(self, k: int = 20, *, labels: Labels | None = None) -> Figure:
        """The effects of the top `k` latents, with intervals. `labels` maps latents to display names."""
        return plots.ranking(self.top(k), labels)

    def plot_volcano(self, *, labels: Labels | None = None) -> Figure:
        """Effect against q-value. `labels` maps latents to display names."""
        return plots.volcano(self.table, labels)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, key: Any) -> Any:
        return self.table[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("table", "causal_table"):
            raise AttributeError(name)
        return getattr(self.table, name)

    def __repr__(self) -> str:
        columns = ["dictionary", "latent", "label", "label_score", "supervised", "effect", "q_value"]
        tables = [self.health, self.top(10)[[*columns, "shortcut"]]]
        if len(specific := self._topic_specific_flags):
            tables.append(specific[[*columns, "specific_to"]])
        return "\n\n".join(table.round(3).to_string(index=False) for table in tables)

    def _repr_html_(self) -> str:
        return plots.render_ranking(pd.concat([self.top(10), self._topic_specific_flags]), self.health)

    @property
    def _topic_specific_flags(self) -> pd.DataFrame:
        """The strongest significant latents that `top` omits for being specific to a topic."""
        rows = self.table.query("specific_to != '' and effect > 0 and q_value < 0.05")[:5]
        return rows.assign(examples=[self._find_top_examples(column) for column in rows.index])

    @cached_property
    def _mutual_information(self) -> pd.Series:
        names, labels, blocks = self.activations.latents.dictionary, self.examples.labels, []
        for dictionary in self.dictionaries:
            pooled = self.activations.pooled[:, np.flatnonzero(names == dictionary.name)]
            blocks.append(statistics.compute_mutual_information(dictionary, self.features, pooled, labels))
        return pd.Series(np.concatenate(blocks))

    def _find_top_examples(self, column: int) -> list[dict]:
        """The answers with the highest peaks, from distinct questions. `start` and `end` bound the peak."""
        peaks = self.activations.pooled[:, [column]].tocoo()
        by_question: dict[str, dict] = {}
        for cell in np.argsort(-peaks.data, kind="stable"):
            row, example = peaks.row[cell], self.examples[peaks.row[cell]]
            if example.question_key in by_question:
                continue
            values = self.activations.get_answer_values(row, column)
            start, end = self.features.tokens[row].offsets[values.argmax()]
            record = {"question": example.question, "answer": example.answer, "context": example.context}
            record |= {"hallucinated": example.hallucinated, "activation": float(peaks.data[cell])}
            by_question[example.question_key] = record | {"start": int(start), "end": int(end)}
            if len(by_question) == _EXAMPLES_PER_LATENT:
                break
        return list(by_question.values())


def rank_latents(
    model: Any,
    sae: Any,
    examples: Any,
    *,
    adjust_for: Sequence[str] = (),
    unit: Unit | None = None,
    force_sae: bool = False,
    seed: int = 0,
) -> Ranking:
    """Rank latents by their effect, adjusted for length, negation, refusals and their own top tokens.

    Args:
        model: A `HookedModel`, or anything that constructs one.
        sae: "general", "release:id", a SAE-Lens or sparsify directory, an `SAE`, a `Dictionary`, or a list.
        examples: Labeled examples, or anything that `load_examples` reads.
        adjust_for: Names of further columns of the examples to adjust for.
        unit: "token" compares the tokens of errors with control tokens, and "answer" compares whole answers.
            The default is "token" if spans or minimal pairs locate at least half of the errors.
        force_sae: Accept a dictionary that explains under 0.3 of the activations' variance.
        seed: Seeds the resampling of questions.
    """
    examples, model = load_examples(examples).select_labelled(), to_hooked_model(model)
    dictionaries = load_dictionaries(sae, model)
    features = model.extract(examples, get_ranking_features(dictionaries))
    dictionaries = [encoding.fit_preprocessing(dictionary, model, features) for dictionary in dictionaries]
    return build_ranking(model, dictionaries, examples, features, adjust_for, force_sae, seed, unit)


def match_latents(
    first: Ranking, second: Ranking, examples: Any, k: int = 10, *, direction: Direction = "hallucinated"
) -> Replication:
    """For each top latent of one ranking, find the latent of another that has the most similar activations.

    The rankings may differ in dictionary, seed, layer and model. Half of the questions choose each match, and
    the other half measure its `correlation`.

    Args:
        first: The ranking whose top latents are matched.
        second: The ranking to search.
        examples: The answers on which peak activations are compared. They need no labels.
        k: The number of latents to match.
        direction: As in `Ranking.top`.
    """
    for name, ranking in {"first": first, "second": second}.items():
        if not isinstance(ranking, Ranking):
            raise InputError(f"{name} must be a Ranking, got {type(ranking).__name__}.")
    top, examples = select_top_latents(first.table, k, direction), load_examples(examples)
    is_selection = examples.folds(2, first.seed) == 0
    peaks = []
    for ranking, rows in ((first, top), (second, second.table)):
        features = ranking.model.extract(examples, [d.feature for d in ranking.dictionaries])
        activations, _ = encoding.encode_features(ranking.dictionaries, features)
        peaks.append(activations.pooled[:, rows.index.to_numpy()])
    return match_by_correlation(top, second.table, peaks, is_selection)


@show_activity("Ranking latents")
def build_ranking(
    model: HookedModel,
    dictionaries: list[Dictionary],
    examples: Examples,
    features: Features,
    adjust_for: Sequence[str] = (),
    force_sae: bool = False,
    seed: int = 0,
    unit: Unit | None = None,
) -> Ranking:
    """`rank_latents` for the extracted `get_ranking_features`, and dictionaries with fitted preprocessing."""
    design = build_design(examples, features, adjust_for, unit)
    if not force_sae:
        for dictionary in dictionaries:
            encoding.validate_reconstruction(dictionary, features)
    activations, health = encoding.encode_features(dictionaries, features)
    if len(unlabeled_columns := np.flatnonzero(activations.latents.label == "")):
        properties = compute_token_properties(examples, features)
        labels = describe_activations(activations, properties, examples, unlabeled_columns, seed=seed)
        dictionaries = [d.with_labels(labels[labels.dictionary == d.name]) for d in dictionaries]
        activations = replace(activations, latents=encoding.build_latent_table(dictionaries))

    table = statistics.compute_latent_effects(activations, design, seed).join(activations.latents)
    table = table.join(statistics.compute_class_statistics(activations.pooled, examples.labels))
    token_ids = sorted({*ids for ids in table.top_tokens})
    token_text = dict(zip(token_ids, model.decode_tokens(token_ids), strict=True))
    table["top_tokens"] = [[token_text[token_id] for token_id in ids] for ids in table.top_tokens]
    table = table[[*_LEADING_COLUMNS, *table.columns.drop(_LEADING_COLUMNS)]]
    table = table.sort_values("effect", ascending=False, kind="stable")
    encoded = model, dictionaries, examples, features, activations, health
    unit = "answer" if design.segments is None else "token"
    return Ranking(*encoded, table, unit, adjust_for, force_sae, seed)


def get_ranking_features(dictionaries: Sequence[Dictionary]) -> list[Feature]:
    """The dictionaries' inputs, and the inputs of the descriptions if any latent has no label."""
    features = [dictionary.feature for dictionary in dictionaries]
    has_labels = all((dictionary.labels.label != "").all() for dictionary in dictionaries)
    return features if has_labels else [*features, *PROPERTY_FEATURES]


def _validate_selection(k: int, direction: Direction, by: str) -> None:
    require_integer("k", k, minimum=0)
    require_choice("direction", direction, get_args(Direction))
    require_choice("by", by, SORT_KEYS)


def select_top_latents(table: pd.DataFrame, k: int, direction: Direction, by: str = "effect") -> pd.DataFrame:
    _validate_selection(k, direction, by)
    scores = table[by] if direction == "hallucinated" else -table[by]
    if by == "effect":  # If the adjustment reverses the sign, an activation is evidence of the other class.
        scores = scores[(table.survives > 0) & (table.specific_to == "")]
    return table.loc[scores[scores > 0].nlargest(k).index]
