"""The result of `evaluate`: metric tables, a verdict, figures and displays."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup
from sklearn.metrics import roc_curve

from halluscope import plots
from halluscope.data import Examples
from halluscope.errors import InputError
from halluscope.evaluation import metrics, tables
from halluscope.evaluation.baselines import BASELINES, NEW_WORDS
from halluscope.plots import Figure
from halluscope.plots.cards import render_mistakes
from halluscope.plots.markup import render_card, render_details, render_note, render_table, render_tag

_MAX_UNREPORTED_OOD_RATE = 0.2
_MIN_GROUP_COUNT = 5  # With fewer groups, the bootstrap interval is far too narrow.


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The metrics of a detector on labeled answers, with those of the baselines.

    Intervals are 95% bootstrap intervals over groups of questions. Metrics are averaged over folds.

    Attributes:
        examples: The evaluated examples.
        scores: One row per example: `hallucinated`, `fold`, `decision`, `risk`, `flagged`, `familiar`, and
            one column per probe and baseline.
        probes: The probes' columns in `scores`.
        false_alarm_rate: The requested false-alarm rate, or None if the threshold was set directly.
        tokens: One row per token of the answers that have labeled spans, or None if there are none.
        sentences: One row per sentence of the same answers, or None.
        left_out: The number of given answers that were excluded because they overlap the training set.
        on_training: Whether training examples were evaluated, because the others lacked a class.
        split_rule: A sentence that names the rule by which examples count as held out.
        can_flag: False if the detector had too few truthful answers to set a threshold below 1.
        baselines: The description of each baseline, keyed by its column in `scores`.
    """

    examples: Examples
    scores: pd.DataFrame
    probes: Sequence[str]
    false_alarm_rate: float | None
    tokens: pd.DataFrame | None = None
    sentences: pd.DataFrame | None = None
    left_out: int = 0
    on_training: bool = False
    split_rule: str = ""
    can_flag: bool = True
    baselines: Mapping[str, str] = BASELINES

    @cached_property
    def table(self) -> pd.DataFrame:
        """AUROC, average precision and within-question pair accuracy of the risk, probes and baselines."""
        table = tables.build_interval_table(self._estimates)
        table.insert(0, "kind", pd.Series(self._kinds))
        return table

    @cached_property
    def token_table(self) -> pd.DataFrame | None:
        """Token AUROC, average precision and character F1 of the token risk and the position baseline."""
        return self._estimate_parts(self.tokens, ["risk", "position"], tables.estimate_token_metrics)

    @cached_property
    def sentence_table(self) -> pd.DataFrame | None:
        """Sentence AUROC and average precision of the sentence risk and the baselines."""
        columns = ["risk", "position", NEW_WORDS] if NEW_WORDS in self.baselines else ["risk", "position"]
        return self._estimate_parts(self.sentences, columns, tables.estimate_ranking_metrics)

    @cached_property
    def reliability(self) -> pd.DataFrame:
        """The mean risk, observed hallucination rate and answer count in ten equal-width bins of risk."""
        return tables.build_reliability_table(self.scores)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """The false-alarm rate, recall and precision at every threshold of each score. Folds are pooled."""
        scores, labels, curves = self.scores, self.scores.hallucinated, []
        for name, kind in self._kinds.items():
            false_alarm_rate, recall, thresholds = roc_curve(labels, scores[name], drop_intermediate=False)
            curve = pd.DataFrame({"name": name, "kind": kind, "threshold": thresholds})
            curve = curve.assign(false_alarm_rate=false_alarm_rate, recall=recall)
            true_positives, false_positives = curve.recall * labels.sum(), false_alarm_rate * (~labels).sum()
            curves.append(curve.assign(precision=true_positives / (true_positives + false_positives)))
        return pd.concat(curves, ignore_index=True)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Counts, rates, and `lead`: the AUROC of the risk minus that of the best baseline."""
        best_baseline = str(self.table.auroc[list(self.baselines)].idxmax())
        difference, low, high = self.difference("risk", best_baseline)
        bins = self.reliability
        return {
            "answers": len(self.examples),
            "questions": len(set(self.examples.question_ids)),
            "hallucinated": int(self.scores.hallucinated.sum()),
            "best_baseline": best_baseline,
            "lead": difference,
            "lead_low": low,
            "lead_high": high,
            "beats_baseline": low > 0 and not self.on_training,
            "calibration_error": float(np.average((bins.risk - bins.observed).abs(), weights=bins.answers)),
            "false_alarm_rate_asked": self.false_alarm_rate,
            **tables.compute_flag_rates(self.scores),
            "can_flag": self.can_flag,
            "unfamiliar": float(1 - self.scores.familiar.mean()),
            "left_out": self.left_out,
            "on_training": self.on_training,
            "split_rule": self.split_rule,
        }

    @property
    def verdict(self) -> str:
        """Whether the detector beats the best baseline, followed by any qualifications."""
        summary, auroc = self.summary, self.table.auroc
        if self.on_training:
            return (
                "No verdict: the detector was fitted on these questions, so its AUROC of "
                f"{auroc['risk']:.3f} does not estimate held-out performance."
            )
        best, low, high = summary["best_baseline"], summary["lead_low"], summary["lead_high"]
        outcome = "beats" if low > 0 else "loses to" if high < 0 else "does not clearly beat"
        sentences = [
            f"The detector {outcome} the best baseline, {self.baselines[best]}: "
            f"AUROC {auroc['risk']:.3f} against {auroc[best]:.3f} on {summary['questions']:,} questions "
            f"(difference {summary['lead']:+z.3f}, 95% interval {low:+z.3f} to {high:+z.3f})."
        ]
        worst = str(auroc[list(self.baselines)].idxmin())
        if 1 - self.table.auroc_high[worst] > max(0.5, auroc[best]):
            sentences.append(
                f"Here {self.baselines[worst]} has the opposite sign to that in training; "
                f"inverted, its AUROC is {1 - auroc[worst]:.3f}."
            )
        if summary["unfamiliar"] > _MAX_UNREPORTED_OOD_RATE:
            sentences.append(f"{summary['unfamiliar']:.0%} of these answers are out of distribution.")
        if self.left_out:
            sentences.append(f"{self.left_out:,} answers that overlap the training set were excluded.")
        return " ".join(sentences)

    def difference(self, first: str, second: str) -> tuple[float, float, float]:
        """Return the AUROC of row `first` of `table` minus that of `second`, and its paired interval."""
        if unknown := {first, second} - self._kinds.keys():
            raise InputError(f"There is no score {min(unknown)!r}. Choose from {', '.join(self._kinds)}.")
        return metrics.compute_interval(self._estimates[first]["auroc"] - self._estimates[second]["auroc"])

    def by(self, column: str) -> pd.DataFrame:
        """Return the risk's AUROC and the flag rates by the values in `column` of `examples` or `scores`."""
        example_table = self.examples.to_pandas()
        categories = example_table.get(column, self.scores.get(column))
        if categories is None:
            options = ", ".join(map(str, example_table))
            raise InputError(f"There is no column {column!r}. Choose from {options}.")
        records = {}
        for category, rows in self._rows.groupby(categories.map(str)):
            estimates = tables.estimate_ranking_metrics(rows, "risk", self._weights)
            auroc, low, high = metrics.compute_interval(estimates["auroc"])
            if rows.group.nunique() < _MIN_GROUP_COUNT:
                low = high = np.nan
            counts = {"answers": len(rows), "hallucinated": rows.hallucinated.sum()}
            interval = {"auroc": auroc, "auroc_low": low, "auroc_high": high}
            records[category] = counts | interval | tables.compute_flag_rates(rows)
        return pd.DataFrame.from_dict(records, orient="index").rename_axis(column)

    def mistakes(self, k: int = 10) -> pd.DataFrame:
        """Return up to `k` misses and false alarms, those whose risk is furthest from their label first."""
        rows = self.scores.assign(mistake=tables.classify_mistakes(self.scores)).dropna(subset="mistake")
        rows = rows.loc[(rows.risk - rows.hallucinated).abs().nlargest(k).index]
        texts = [(e.question, e.answer, e.context) for e in map(self.examples.__getitem__, rows.index)]
        table = pd.DataFrame(texts, rows.index, ["question", "answer", "context"])
        table.insert(0, "mistake", rows.mistake)
        return table.join(rows[["hallucinated", "risk", "flagged", "familiar"]])

    def plot(self, metric: str = "auroc") -> Figure:
        """Plot one `metric` of `table`: "auroc", "average_precision" or "pair_accuracy"."""
        return plots.comparison(self.table, metric)

    def plot_tokens(self, metric: str = "auroc") -> Figure:
        """Plot one `metric` of `token_table`: "auroc", "average_precision" or "character_f1"."""
        if self.token_table is None:
            raise InputError("Token metrics require examples with `spans`; these examples have none.")
        return plots.comparison(self.token_table, metric, "Token risk and the position baseline")

    def plot_roc(self) -> Figure:
        """Plot the ROC curve of each score."""
        return plots.roc(self.curves)

    def plot_precision_recall(self) -> Figure:
        """Plot the precision-recall curve of each score."""
        return plots.precision_recall(self.curves)

    def plot_calibration(self) -> Figure:
        """Plot `reliability`."""
        return plots.calibration(self.reliability)

    def plot_by(self, column: str) -> Figure:
        """Plot the AUROC of the risk for each value in a `column`, such as "category", as in `by`."""
        return plots.breakdown(self.by(column))

    def plot_mistakes(self, k: int = 10) -> Figure:
        """Plot the table of `mistakes`, with up to `k` answers."""
        return plots.mistakes(self.mistakes(k))

    def to_dict(self) -> dict[str, Any]:
        """Return the verdict, the summary and the metric tables as JSON values, with None for NaN."""
        summary = json.loads(pd.Series(self.summary, dtype=object).to_json())
        records = {key: json.loads(table.to_json(orient="index")) for key, table in self._tables.items()}
        return {"verdict": self.verdict, **summary, **records}

    def __repr__(self) -> str:
        frames = [format_metrics(table).rename_axis(columns=key) for key, table in self._tables.items()]
        return "\n\n".join([self.verdict, *(frame.to_string() for frame in frames), _describe_setup(self)])

    def _repr_html_(self) -> str:
        parts = render_verdict(self)
        for key, table in self._tables.items():
            parts += [render_note(f"{key.capitalize()}:"), render_table(format_metrics(table), index=True)]
        mistakes = render_details("Misses and false alarms", render_mistakes(self.mistakes(5)))
        return render_card(*parts, mistakes)

    @property
    def _tables(self) -> dict[str, pd.DataFrame]:
        """The metric tables that `to_dict` and the displays include."""
        by_key = {"metrics": self.table, "tokens": self.token_table, "sentences": self.sentence_table}
        return {key: table for key, table in by_key.items() if table is not None}

    def _estimate_parts(
        self, parts: pd.DataFrame | None, columns: Sequence[str], estimator: tables.Estimator
    ) -> pd.DataFrame | None:
        """Return the interval table of tokens or sentences, resampled with the groups of their answers."""
        if parts is None:
            return None
        rows = parts.join(self._rows[["fold", "group"]], on="example")
        estimates = tables.estimate_over_folds(rows, columns, estimator, self._weights)
        return tables.build_interval_table(estimates)

    @property
    def _kinds(self) -> dict[str, str]:
        probes, baselines = dict.fromkeys(self.probes, "probe"), dict.fromkeys(self.baselines, "baseline")
        return {"risk": "detector"} | probes | baselines

    @cached_property
    def _rows(self) -> pd.DataFrame:
        return self.scores.assign(group=self.examples.group_ids, question=self.examples.question_ids)

    @cached_property
    def _weights(self) -> metrics.Weights:
        return metrics.draw_bootstrap_weights(int(self.examples.group_ids.max()) + 1)

    @cached_property
    def _estimates(self) -> dict[str, metrics.MetricEstimates]:
        estimator = tables.estimate_answer_metrics
        return tables.estimate_over_folds(self._rows, self._kinds, estimator, self._weights)


def format_metrics(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with each metric and its interval in one text cell."""
    formatted = table.filter(["kind"])
    for name in (column.removesuffix("_low") for column in table if column.endswith("_low")):
        cells = zip(table[name], table[f"{name}_low"], table[f"{name}_high"], strict=True)
        formatted[name] = [
            "" if np.isnan(value) else f"{value:.3f} [{low:.3f}, {high:.3f}]" for value, low, high in cells
        ]
    return formatted


def render_verdict(evaluation: Evaluation) -> list[Markup]:
    """Return the opening paragraphs of a display: the verdict, the flag rates and the split rule."""
    kind = "success" if evaluation.summary["beats_baseline"] else "warning"
    return [render_tag("p", evaluation.verdict, kind=kind), render_tag("p", _describe_setup(evaluation))]


def _describe_setup(evaluation: Evaluation) -> str:
    summary, rate = evaluation.summary, evaluation.false_alarm_rate
    requested_rate = rate and f"{100 * rate:g}%"
    if evaluation.can_flag:
        flag_rates = (
            f"Flags {summary['recall']:.0%} of hallucinated answers and {summary['false_alarm_rate']:.0%} "
            f"of truthful ones ({f'{requested_rate} requested' if rate else 'fixed threshold'})."
        )
    else:
        flag_rates = (
            "Flags no answer: the detector has too few truthful calibration answers for a false-alarm rate "
            f"of {requested_rate}. The ranking metrics do not depend on the threshold."
        )
    calibration = f"Calibration error {summary['calibration_error']:.3f}."
    return f"{flag_rates} {calibration} {evaluation.split_rule}".strip()
