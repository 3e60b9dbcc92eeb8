"""Metric tables from tables of scores.

`rows` has one row per answer or token, with the score columns and `hallucinated`, `fold` and `group`.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from halluscope.evaluation import metrics
from halluscope.evaluation.metrics import Estimates, Weights
from halluscope.progress import track_progress

type MetricEstimates = dict[str, Estimates]
type Estimator = Callable[[pd.DataFrame, str, Weights], MetricEstimates]

_MIN_GROUP_COUNT = 5  # With fewer groups, the bootstrap interval is far too narrow.
_RELIABILITY_BIN_COUNT = 10


def estimate_ranking_metrics(rows: pd.DataFrame, column: str, weights: Weights) -> MetricEstimates:
    scores, labels = rows[column].to_numpy(), rows.hallucinated.to_numpy(float)
    return metrics.compute_ranking_metrics(scores, labels, rows.group.to_numpy(), weights)


def estimate_answer_metrics(rows: pd.DataFrame, column: str, weights: Weights) -> MetricEstimates:
    """Add pair accuracy to the ranking metrics. `rows` also needs the `question` id."""
    scores, labels = rows[column].to_numpy(), rows.hallucinated.to_numpy(float)
    questions, groups = rows.question.to_numpy(), rows.group.to_numpy()
    pair_accuracy = metrics.compute_pair_accuracy(scores, labels, questions, groups, weights)
    return estimate_ranking_metrics(rows, column, weights) | {"pair_accuracy": pair_accuracy}


def estimate_token_metrics(rows: pd.DataFrame, column: str, weights: Weights) -> MetricEstimates:
    """Add character F1 to the ranking metrics.

    `rows` also needs each token's character counts: `marked` (in a labeled span), `{column}_found` (in a
    predicted span) and `{column}_hit` (in both).
    """
    labeled, predicted, both = rows[["marked", f"{column}_found", f"{column}_hit"]].to_numpy().T
    character_f1 = metrics.compute_ratio(2 * both, labeled + predicted, rows.group.to_numpy(), weights)
    return estimate_ranking_metrics(rows, column, weights) | {"character_f1": character_f1}


def estimate_over_folds(
    rows: pd.DataFrame, columns: Iterable[str], estimator: Estimator, weights: Weights
) -> dict[str, MetricEstimates]:
    """Apply `estimator` to each score column, and average each metric over the folds that define it."""
    estimates = {}
    for column in track_progress(columns, name="Resampling", unit="score"):
        folds = [estimator(fold_rows, column, weights) for _, fold_rows in rows.groupby("fold")]
        estimates[column] = {
            metric: pd.DataFrame([fold[metric] for fold in folds]).mean().to_numpy() for metric in folds[0]
        }
    return estimates


def build_interval_table(estimates: Mapping[str, MetricEstimates]) -> pd.DataFrame:
    """Return one row per score, with the columns `{metric}`, `{metric}_low` and `{metric}_high`."""
    rows = {
        name: {
            f"{metric}{suffix}": value
            for metric, values in by_metric.items()
            for suffix, value in zip(("", "_low", "_high"), metrics.compute_interval(values), strict=True)
        }
        for name, by_metric in estimates.items()
    }
    return pd.DataFrame.from_dict(rows, orient="index")


def classify_mistakes(scores: pd.DataFrame) -> pd.Series:
    """Return "miss", "false alarm" or a missing value for each row, from `hallucinated` and `flagged`."""
    kinds = scores.hallucinated.map({True: "miss", False: "false alarm"})
    return kinds.where(scores.flagged != scores.hallucinated)


def compute_flag_rates(rows: pd.DataFrame) -> dict[str, float]:
    return {
        "false_alarm_rate": float(rows.flagged[~rows.hallucinated].mean()),
        "recall": float(rows.flagged[rows.hallucinated].mean()),
    }


def build_breakdown_table(rows: pd.DataFrame, categories: pd.Series, weights: Weights) -> pd.DataFrame:
    """Return the AUROC of `risk` and the flag rates for each distinct value of `categories`."""
    records = {}
    for category, subset in rows.groupby(categories.map(str)):
        auroc, low, high = metrics.compute_interval(
            estimate_ranking_metrics(subset, "risk", weights)["auroc"]
        )
        if subset.group.nunique() < _MIN_GROUP_COUNT:
            low = high = np.nan
        counts = {"answers": len(subset), "hallucinated": subset.hallucinated.sum()}
        interval = {"auroc": auroc, "auroc_low": low, "auroc_high": high}
        records[category] = counts | interval | compute_flag_rates(subset)
    return pd.DataFrame.from_dict(records, orient="index").rename_axis(categories.name)


def build_reliability_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the mean risk, observed hallucination rate and answer count in equal-width bins of risk."""
    bin_indices = np.minimum(rows.risk.to_numpy() * _RELIABILITY_BIN_COUNT // 1, _RELIABILITY_BIN_COUNT - 1)
    bins = rows.groupby(bin_indices).agg(
        risk=("risk", "mean"), observed=("hallucinated", "mean"), answers=("risk", "size")
    )
    return bins.reset_index(drop=True)


def build_curve_table(rows: pd.DataFrame, kinds: Mapping[str, str]) -> pd.DataFrame:
    """Return the false-alarm rate, recall and precision at every threshold of each column in `kinds`."""
    positive_count, negative_count, curves = rows.hallucinated.sum(), (~rows.hallucinated).sum(), []
    for name, kind in kinds.items():
        false_alarm_rate, recall, thresholds = roc_curve(
            rows.hallucinated, rows[name], drop_intermediate=False
        )
        curve = pd.DataFrame({"name": name, "kind": kind, "threshold": thresholds})
        curve = curve.assign(false_alarm_rate=false_alarm_rate, recall=recall)
        true_positives, false_positives = curve.recall * positive_count, false_alarm_rate * negative_count
        curves.append(curve.assign(precision=true_positives / (true_positives + false_positives)))
    return pd.concat(curves, ignore_index=True)
