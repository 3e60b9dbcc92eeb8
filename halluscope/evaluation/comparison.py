"""Compares the evaluations of several detectors on the answers that they share."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from halluscope import plots
from halluscope.errors import InputError
from halluscope.evaluation import metrics, tables
from halluscope.evaluation.evaluation import Evaluation

_COLUMNS = ["name", "auroc", "low", "high", "difference", "difference_low", "difference_high"]


@dataclass(frozen=True, eq=False, repr=False)
class EvaluationComparison(plots.TableResult):
    """One row for each evaluation: its AUROC, its paired difference from the first, and its best baseline."""

    def plot(self) -> plots.Figure:
        """Plot the AUROCs and their paired differences."""
        return plots.plot_evaluation_comparison(self.table)


def compare_evaluations(evaluations: Mapping[str, Evaluation]) -> EvaluationComparison:
    """Compare the AUROC of each evaluation's risk with the first one's, by a paired bootstrap over groups.

    Args:
        evaluations: At least two held-out evaluations, by name. Only the answers that all of them contain,
            with the same label, are compared. Their order does not matter.
    """
    if not isinstance(evaluations, Mapping) or len(evaluations) < 2:
        raise InputError("evaluations must be a dict with at least two named evaluations.")
    for name, evaluation in evaluations.items():
        if not isinstance(evaluation, Evaluation):
            raise InputError(f"{name!r} must be an Evaluation, got {type(evaluation).__name__}.")
        if evaluation.on_training:
            raise InputError(f"{name!r} was evaluated on its training examples. Use held-out ones.")
    keys = [_build_answer_keys(evaluation) for evaluation in evaluations.values()]
    shared_rows = np.flatnonzero(np.all([keys[0].isin(other) for other in keys], axis=0))
    shared = next(iter(evaluations.values())).examples[shared_rows]
    if len(set(shared.labels)) < 2:
        raise InputError(f"A comparison requires both classes; the evaluations share {len(shared)} answers.")
    weights = metrics.draw_bootstrap_weights(int(shared.group_ids.max()) + 1)

    records, aurocs = [], []
    for (name, evaluation), own_keys in zip(evaluations.items(), keys, strict=True):
        row_indices = own_keys.get_indexer(keys[0][shared_rows])
        rows = evaluation.scores.iloc[row_indices].assign(group=shared.group_ids)
        columns = ["risk", *evaluation.baselines]
        estimates = tables.estimate_over_folds(rows, columns, tables.estimate_ranking_metrics, weights)
        aurocs.append(estimates.pop("risk")["auroc"])
        baselines = pd.Series({column: by_metric["auroc"][0] for column, by_metric in estimates.items()})
        intervals = *metrics.compute_interval(aurocs[-1]), *metrics.compute_interval(aurocs[-1] - aurocs[0])
        records.append((str(name), *intervals, baselines.idxmax(), baselines.max()))
    table = pd.DataFrame(records, columns=[*_COLUMNS, "best_baseline", "baseline_auroc"])
    return EvaluationComparison(table, _summarize(table, len(shared), max(map(len, keys))))


def _build_answer_keys(evaluation: Evaluation) -> pd.MultiIndex:
    """A unique key for each row. Identical answers are numbered by occurrence."""
    keys = pd.DataFrame([(e.question_key, e.answer, e.hallucinated) for e in evaluation.examples])
    return pd.MultiIndex.from_frame(keys.assign(occurrence=keys.groupby([0, 1, 2]).cumcount()))


def _summarize(table: pd.DataFrame, shared_count: int, max_count: int) -> str:
    clauses = []
    for row in table[1:].itertuples():
        low, high = row.difference_low, row.difference_high
        relation = "above" if low > 0 else "below" if high < 0 else "not clearly different from"
        difference = f"{row.difference:+z.3f}, 95% interval {low:+z.3f} to {high:+z.3f}"
        clauses.append(f"{row.name} is {relation} {table['name'][0]} ({difference})")
    scope = f"{shared_count:,} shared answers" + (f" of {max_count:,}" if shared_count < max_count else "")
    return f"In AUROC on {scope}, {'; '.join(clauses)}."
