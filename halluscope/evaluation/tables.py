"""Metric tables from tables of scores.

`rows` has one row per answer or token, with the score columns and `hallucinated`, `fold` and `group`.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import pandas as pd

from halluscope.evaluation import metrics
from halluscope.evaluation.metrics import MetricEstimates, Weights
from halluscope.progress import track_progress

type Estimator = Callable[[pd.DataFrame, str, Weights], MetricEstimates]

_RELIABILITY_BIN_COUNT = 10


def estimate_ranking_metrics(rows: pd.DataFrame, column: str, weights: Weights) -> MetricEstimates:
    scores, labels = rows[column].to_numpy(), rows.hallucinated.to_numpy(float)
    return metrics.compute_ranking_metrics(scores, labels, rows.group.to_numpy(), weights)


def estimate_answer_metrics(rows: pd.DataFrame, column: str, weights: Weights) -> MetricEstimates:
    """Add pair accuracy: the mean by `question` id of P(a hallucinated answer outscores a truthful one)."""
    labels, ranks = rows.hallucinated.astype(float), rows[column].groupby(rows.question).rank()
    counts = pd.DataFrame({"positives": labels, "negatives": 1 - labels, "rank_sum": ranks * labels})
    totals = counts.groupby(rows.question).sum().query("positives * negatives > 0")
    mann_whitney_u = totals.rank_sum - totals.positives * (totals.positives + 1) / 2
    accuracies = (mann_whitney_u / (totals.positives * totals.negatives)).to_numpy()
    groups = rows.group.groupby(rows.question).first().loc[totals.index].to_numpy()
    pair_accuracy = metrics.compute_ratio(accuracies, np.ones(len(totals)), groups, weights)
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
    rows: dict[str, dict[str, float]] = {name: {} for name in estimates}
    for name, by_metric in estimates.items():
        for metric, values in by_metric.items():
            value, low, high = metrics.compute_interval(values)
            rows[name] |= {metric: value, f"{metric}_low": low, f"{metric}_high": high}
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


def build_reliability_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the mean risk, observed hallucination rate and answer count in equal-width bins of risk."""
    bin_indices = np.minimum(rows.risk.to_numpy() * _RELIABILITY_BIN_COUNT // 1, _RELIABILITY_BIN_COUNT - 1)
    bins = rows.groupby(bin_indices).agg(
        risk=("risk", "mean"), observed=("hallucinated", "mean"), answers=("risk", "size")
    )
    return bins.reset_index(drop=True)
