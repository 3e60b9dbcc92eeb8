"""The two Truthfulness Separator Vectors, and what steering gains from few labels.

python examples/benchmarks/steering.py supervised TruthfulQA.csv --cache features
python examples/benchmarks/steering.py few TruthfulQA.csv --cache features --labels 32
"""

import resource
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from sklearn.metrics import roc_auc_score

import halluscope as hs
from halluscope.evaluation.evaluation import format_metrics
from halluscope.probes import TrainingSet

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class SteeredCentroidProbe(hs.CentroidProbe):
    """Centroids of the last four layers' mean or the last final state, with an optional intervention."""

    def __init__(self, name, last_token, steering=None):
        super().__init__()
        self.name, self.last_token, self.steering = name, last_token, steering

    def features(self, model):
        if self.last_token:
            return {"mean": hs.Feature(hs.Signal("final", intervention=self.steering), hs.Last())}
        return {"mean": hs.Feature(hs.Signal("resid_post", range(-4, 0), self.steering), hs.Mean())}


class TwoStageProbe(hs.SteeringProbe):
    """Records the probe before the pseudo-label stage, so that the first stage is trained once."""

    name = "with pseudo-labels"

    def _build_pseudo_labeled_batches(self, trainer, *args):
        self.first_stage = hs.SteeringProbe()
        vars(self.first_stage).update(
            vars(trainer.best), layer=trainer.layer, strength=trainer.strength, scale=trainer.scale
        )
        return super()._build_pseudo_labeled_batches(trainer, *args)


def fit_and_score(model, probes, train, test, pool=(), seed=0):
    """Fit on all of `train`, whereas a detector holds out one fold for the ensemble weights."""
    features = model.extract(
        train, [feature for probe in probes for feature in probe.get_training_features(model)]
    )
    for probe in probes:
        probe.fit(TrainingSet(model, train, features, train.folds(5, seed), seed, hs.Examples(pool)))
    return score_probes(model, probes, test)


def score_probes(model, probes, test):
    probe_features = {probe: probe.features(model) for probe in probes}
    extracted = model.extract(
        test, [feature for features in probe_features.values() for feature in features.values()]
    )
    return {
        p.name: p.score({k: extracted[f] for k, f in features.items()}).numpy()
        for p, features in probe_features.items()
    }


def sample_questions(examples, count):
    return examples[
        np.isin(
            examples.group_ids, np.random.default_rng(0).permutation(examples.group_ids.max() + 1)[:count]
        )
    ]


@app.command("supervised")
def benchmark_supervised(
    data: str, model: str = MODEL, cache: Path | None = None, seed: int = 0, centroid_questions: int = 200
):
    """Steering from all labels. Then both kinds of centroid, with and without its vector."""
    hooked = hs.HookedModel(model, cache=cache)
    train, test = hs.load_examples(data).split(seed=seed)
    detector = hs.Detector(hooked, ["steering", "linear"], seed=seed)
    hooked.extract(train + test, detector.needs(train))
    start, cpu_seconds = time.perf_counter(), time.process_time()
    probe = detector.fit(train).probes["steering"]
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_seconds
    print(f"{seconds:.0f} s, {cpu_seconds:.0f} s of CPU time, {memory:.1f} GB")
    print(probe.curve.round(3).to_string(), flush=True)

    vector = probe.intervention
    baselines = [
        SteeredCentroidProbe(f"{kind}, {how}", kind == "last token", vector if how == "steered" else None)
        for kind in ("mean", "last token")
        for how in ("plain", "steered")
    ]
    scores = fit_and_score(hooked, baselines, sample_questions(train, centroid_questions), test)
    evaluation = detector.evaluate(test)
    evaluation = replace(
        evaluation, scores=evaluation.scores.assign(**scores), probes=[*detector.probes, *scores]
    )
    table = format_metrics(evaluation.table)[["auroc"]]
    table["steering minus it"] = [
        "{:+.3f} [{:+.3f}, {:+.3f}]".format(*evaluation.difference("steering", name)) for name in table.index
    ]
    print(table.to_string())


@app.command("few")
def benchmark_few_labels(
    data: str,
    model: str = MODEL,
    cache: Path | None = None,
    labels: int = 32,
    seeds: int = 3,
    pool: int = 500,
    questions: int = 80,
):
    """A class-balanced random sample of labeled answers, and `pool` unlabeled answers to other questions."""
    hooked = hs.HookedModel(model, cache=cache)
    train, test = hs.load_examples(data).split()
    test, runs = sample_questions(test, questions), []
    for seed in range(seeds):
        order = np.random.default_rng(seed).permutation(len(train))
        chosen = np.concatenate([order[train.labels[order] == label][: labels // 2] for label in (0, 1)])
        others = train[~np.isin(train.group_ids, train.group_ids[chosen])]
        unlabeled = [
            replace(example, hallucinated=None) for example in sample_questions(others, pool // 7)[:pool]
        ]
        probes = [
            TwoStageProbe(),
            SteeredCentroidProbe("unsteered", True),
            hs.CentroidProbe(),
            hs.LinearProbe(),
        ]
        scores = fit_and_score(hooked, probes, train[chosen], test, unlabeled, seed)
        scores["steering"] = score_probes(hooked, [probes[0].first_stage], test)["steering"]
        runs.append({name: round(roc_auc_score(test.labels, values), 3) for name, values in scores.items()})
        print(f"seed {seed}: {runs[-1]}", flush=True)
    print(pd.DataFrame(runs).agg(["mean", "std"]).round(3).to_string())


if __name__ == "__main__":
    app()
