"""Maps where in a model errors are linearly decodable."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import pandas as pd
import torch

from halluscope import plots
from halluscope.data import load_examples
from halluscope.errors import InputError
from halluscope.evaluation import metrics, tables
from halluscope.model import Feature, Last, Max, Mean, Signal, to_hooked_model
from halluscope.probes.solver import cross_fit
from halluscope.progress import track_progress

_REDUCERS = {"prompt_end": Last(), "answer_mean": Mean(), "answer_max": Max(), "answer_last": Last()}
_PENALTY = 0.25  # fixed, so that nothing is chosen on the held-out folds


@dataclass(frozen=True, eq=False, repr=False)
class LayerSweep(plots.TableResult):
    """One row for each `position` and `layer`, with its held-out `auroc` and a 95% interval."""

    def plot(self) -> plots.Figure:
        """Plot AUROC against the layer, with one line for each position."""
        return plots.plot_layer_sweep(self.table)


def sweep_layers(
    model: Any,
    examples: Any,
    *,
    layers: Sequence[int] | None = None,
    positions: Sequence[str] = tuple(_REDUCERS),
    kind: str = "resid_post",
    seed: int = 0,
) -> LayerSweep:
    """Cross-validate a logistic regression at each layer and position, from one forward pass.

    Args:
        model: A `HookedModel`, or anything that constructs one.
        examples: Labeled examples. The five folds separate questions, passages and groups.
        layers: The default is every layer that has `kind`.
        positions: Any of "prompt_end" (before the answer), "answer_mean", "answer_max" and "answer_last".
        kind: The kind of `Signal`, such as "mlp_out" or "z".
        seed: Seeds the folds and the bootstrap.
    """
    positions = [positions] if isinstance(positions, str) else list(dict.fromkeys(positions))
    if not positions or not set(positions) <= _REDUCERS.keys():
        raise InputError(f"positions must be among {', '.join(_REDUCERS)}, got {positions!r}.")
    examples = load_examples(examples).select_labelled()
    folds, model = examples.assign_training_folds(seed), to_hooked_model(model)
    layers = sorted(set(Signal(kind, layers).get_layers(model.architecture)))

    def create_feature(position: str, feature_layers: Sequence[int]) -> Feature:
        signal = Signal(kind, feature_layers, position="prompt_end" if position == "prompt_end" else "answer")
        return Feature(signal, _REDUCERS[position])

    features = model.extract(examples, [create_feature(position, layers) for position in positions])
    labels, cells = torch.from_numpy(examples.labels).float(), list(product(positions, layers))
    scores = {}
    for position, layer in track_progress(cells, name="Sweeping layers", unit="probe"):
        inputs = features[create_feature(position, [layer])][:, 0].clone()
        fitted = cross_fit(inputs, labels, folds, [_PENALTY], device=model.device)
        scores[f"{position}.{layer}"] = fitted.held_out
    rows = pd.DataFrame(scores).assign(hallucinated=examples.labels, fold=folds, group=examples.group_ids)
    weights = metrics.draw_bootstrap_weights(int(examples.group_ids.max()) + 1, seed)
    estimates = tables.estimate_over_folds(rows, scores, tables.estimate_ranking_metrics, weights)
    intervals = (metrics.compute_interval(by_metric["auroc"]) for by_metric in estimates.values())
    records = [(*cell, *interval) for cell, interval in zip(cells, intervals, strict=True)]
    table = pd.DataFrame(records, columns=["position", "layer", "auroc", "low", "high"])
    best = table.sort_values("auroc", ascending=False, kind="stable").iloc[0]
    summary = (
        f"The highest of {len(table)} held-out AUROCs is {best.auroc:.3f} (95% interval {best.low:.3f} to "
        f"{best.high:.3f}), at layer {best.layer} and position {best.position}."
    )
    return LayerSweep(table, summary)
