"""Accuracy of the default detector. Every hyperparameter is selected on the training questions.

python examples/benchmarks/accuracy.py folds TruthfulQA.csv --cache features
python examples/benchmarks/accuracy.py small TruthfulQA.csv --cache features
python examples/benchmarks/accuracy.py transfer starter TruthfulQA.csv ragtruth_qa.jsonl --cache features
python examples/benchmarks/accuracy.py saved runs/detector TruthfulQA.csv --cache features
python examples/benchmarks/accuracy.py lmprobe TruthfulQA.csv    # after `pip install lmprobe==0.10.3`
"""

import os
import tempfile
import time
from copy import replace
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from sklearn.metrics import roc_auc_score
lazy import lmprobe

import halluscope as hs
from halluscope.evaluation.evaluation import format_metrics
from halluscope.evaluation.tables import build_reliability_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOLDOUT_SPLIT = {"test_size": 0.2, "seed": 2027}  # Questions that were not used to design the probes.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class MeansProbe(hs.LogisticProbe):
    """The reference for `linear`: the mean `resid_post` of the middle layers."""

    name = "means"

    def features(self, model):
        layers = range(round(0.4 * model.n_layers), round(0.8 * model.n_layers))
        return {"mean": hs.Feature(hs.Signal("resid_post", layers), hs.Mean())}


def remove_spans(examples):
    """Token metrics from attribution require an additional forward pass."""
    return hs.Examples(replace(example, spans=None) for example in examples)


@app.command("folds")
def measure_cross_validation(
    data: str, model: str = MODEL, cache: Path | None = None, probes: str | None = None
):
    """Five folds by question; then the same held-out scores, on the holdout questions alone."""
    examples, hooked_model = hs.load_examples(data), hs.HookedModel(model, cache=cache)
    evaluation = hs.Detector(hooked_model, probes).cross_validate(examples)
    print(evaluation)
    if evaluation.sentences is not None:
        bins = build_reliability_table(evaluation.sentences)
        error = np.average((bins.risk - bins.observed).abs(), weights=bins.answers)
        print(f"Calibration error of sentences: {error:.3f}\n{bins.round(3)}")
    means = hs.Detector(hooked_model, [MeansProbe()]).cross_validate(remove_spans(examples)).scores.means
    holdout_examples = set(examples.split(**HOLDOUT_SPLIT)[1])
    rows = np.array([example in holdout_examples for example in evaluation.examples])
    scores = evaluation.scores.assign(means=means)[rows].reset_index(drop=True)
    holdout = replace(
        evaluation,
        examples=evaluation.examples[rows],
        scores=scores,
        probes=["means"],
        tokens=None,
        sentences=None,
    )
    print(f"\nThe 20% holdout set:\n{format_metrics(holdout.table)[['auroc']]}")
    print("risk - means: {:+.3f} [{:+.3f}, {:+.3f}]".format(*holdout.difference("risk", "means")))


@app.command("small")
def measure_small_training_sets(
    data: str, model: str = MODEL, cache: Path | None = None, sizes: str = "50,100,200", splits: int = 8
):
    """AUROC and false-alarm rate for small training sets, averaged over splits."""
    examples, hooked_model = hs.load_examples(data), hs.HookedModel(model, cache=cache)
    table = {}
    for size in map(int, sizes.split(",")):
        runs = []
        for seed in range(splits):
            order = np.random.default_rng(seed).permutation(examples.group_ids.max() + 1)
            train, test = (
                examples[np.isin(examples.group_ids, part)] for part in (order[:size], order[size:][-200:])
            )
            detector = hs.Detector(hooked_model, seed=seed).fit(train)
            scores = detector.score_many(test)
            aurocs = {name: roc_auc_score(test.labels, scores[name]) for name in ["risk", *detector.probes]}
            runs.append({**aurocs, "false alarms": scores.flagged[test.labels == 0].mean()})
        table[size] = pd.DataFrame(runs).mean()
    print(pd.DataFrame(table).T.round(3).to_string())


@app.command("transfer")
def measure_transfer(data: list[str], model: str = MODEL, cache: Path | None = None):
    """A detector for each data set and one for all, on the holdout questions of each."""
    hooked_model = hs.HookedModel(model, cache=cache)
    splits = {Path(name).stem: hs.load_examples(name).split(**HOLDOUT_SPLIT) for name in data}
    training_sets = {name: train for name, (train, _) in splits.items()}
    for source, train in (training_sets | {"all": hs.load_examples(list(training_sets.values()))}).items():
        detector = hs.Detector(hooked_model).fit(train)
        detector.requires_context = False  # Some target data sets have no passages.
        for target, (_, test) in splits.items():
            evaluation = detector.evaluate(remove_spans(test))
            auroc, summary = format_metrics(evaluation.table).auroc["risk"], evaluation.summary
            print(
                f"{source} -> {target}: AUROC {auroc}, unfamiliar {summary['unfamiliar']:.0%}, "
                f"false alarms {summary['false_alarm_rate']:.0%}",
                flush=True,
            )


@app.command("saved")
def measure_saved_detector(directory: Path, data: str, cache: Path | None = None, answers: int = 200):
    """With a detector from `halluscope fit DATA`: the time to refit it, and the error due to bfloat16."""
    train, test = hs.load_examples(data).split()
    detector = hs.Detector.load(directory, dtype="float32", cache=cache)
    new_detector = hs.Detector(detector.model, sae=detector.probes["sae"].dictionaries)
    detector.model.extract(train, new_detector.needs(train))
    start = time.perf_counter()
    new_detector.fit(train)
    print(f"Fitting, given features and a dictionary: {time.perf_counter() - start:.0f} s", flush=True)

    test = test[:answers]
    float32_scores, bfloat16_scores = (
        d.score_many(test) for d in (detector, hs.Detector.load(directory, dtype="bfloat16"))
    )
    risk_errors = (float32_scores.risk - bfloat16_scores.risk).abs()
    print(f"bfloat16 risk error: mean {risk_errors.mean():.4f}, maximum {risk_errors.max():.4f}")
    print(f"{(float32_scores.flagged != bfloat16_scores.flagged).sum()} of {len(test)} flags change")
    print(
        "AUROC",
        [round(roc_auc_score(test.labels, scores.risk), 4) for scores in (float32_scores, bfloat16_scores)],
    )


@app.command("lmprobe")
def compare_with_lmprobe(data: str, model: str = MODEL, questions: int = 0):
    """Fitting and scoring with a linear probe alone, model loading included, against lmprobe's defaults."""
    cache_directory = tempfile.TemporaryDirectory()
    os.environ["LMPROBE_CACHE_DIR"] = cache_directory.name  # Prevents reuse across runs.

    examples = hs.load_examples(data)
    group_ids = np.random.default_rng(0).permutation(examples.group_ids.max() + 1)[: questions or None]
    train, test = examples[np.isin(examples.group_ids, group_ids)].split()

    probe_class = lmprobe.Probe  # Triggers the import outside the timed section.

    def run_halluscope():
        return (
            hs.Detector(hs.HookedModel(model, "float32", "cpu"), ["linear"]).fit(train).score_many(test).risk
        )

    def run_lmprobe():
        def format_texts(rows):
            return [f"Q: {row.question}\nA: {row.answer}" for row in rows]

        probe = probe_class(model=model, device="cpu", dtype="float32", random_state=0)
        probe.fit(format_texts(train[train.labels == 1]), format_texts(train[train.labels == 0]))
        return probe.predict_proba(format_texts(test))[:, 1]

    for name, run in {"halluscope": run_halluscope, "lmprobe": run_lmprobe}.items():
        start = time.perf_counter()
        auroc = roc_auc_score(test.labels, run())
        print(f"{name}: {time.perf_counter() - start:.0f} s, AUROC {auroc:.3f} ({train}; {test})", flush=True)


if __name__ == "__main__":
    app()
