"""The duration in seconds of each public call and command, by example count and text length.

python examples/benchmarks/timings.py MODEL [--sizes 10,1000,10000] [--long]

The examples are random words, so no model or setting was tuned to them. With a tiny model, the durations are
halluscope's overhead.
"""

import copy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import typer

import halluscope as hs

WORDS = "the a of in river city book wrote long small north year people water found made first old"


def write_examples(path, example_count, long, seed):
    rng = np.random.default_rng(seed)

    def sample_words(word_count):
        return " ".join(rng.choice(WORDS.split(), word_count))

    questions = [
        {"question": f"{sample_words(6)} {seed} {i}?", "context": sample_words(80) if long else None}
        for i in range(example_count // 2)
    ]
    rows = [
        q | {"answer": sample_words(40 if long else 5), "hallucinated": label}
        for q in questions
        for label in (False, True)
    ]
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


def measure_durations(model_name, example_count, long, directory):
    seconds = {}

    def time_call(label, call, *arguments):
        start = time.perf_counter()
        result = call(*arguments)
        seconds[label] = time.perf_counter() - start
        return result

    def run_command(*arguments):
        subprocess.run([sys.executable, "-m", "halluscope", *arguments], check=True, capture_output=True)

    files = [write_examples(directory / f"{seed}.csv", example_count, long, seed) for seed in (0, 1)]
    train, test = time_call("load_examples", hs.load_examples, files[0]), hs.load_examples(files[1])
    time_call("split", train.split)
    time_call("pairs", train.pairs)
    time_call("to_pandas", train.to_pandas)
    questions = time_call("load_questions", hs.load_questions, files[1])
    model = time_call("HookedModel", hs.HookedModel, model_name)
    time_call("inspect", model.inspect, test[0])
    detector = hs.Detector(model, false_alarm_rate=0.2)  # The smallest size has only 5 truthful answers.
    time_call("extract", model.extract, train, detector.needs(train))
    time_call("fit", detector.fit, train)
    time_call("score_many", detector.score_many, test)
    evaluation = time_call("evaluate", detector.evaluate, test)
    time_call("Evaluation.table", repr, evaluation)
    time_call("calibrate", detector.calibrate, test)
    result = time_call("score", detector.score, test[0])
    time_call("Result.plot", result.plot)
    time_call("Result.sentences", lambda: result.sentences)
    time_call("Result.to_dict", result.to_dict)
    time_call("results", lambda: list(detector.results(test)))
    time_call("set_threshold", lambda: copy.copy(detector).set_threshold(precision=0.5, examples=test))
    time_call(
        "cross_validate", hs.Detector(model, "linear", false_alarm_rate=0.5).cross_validate, train + test
    )
    time_call("compare_evaluations", hs.compare_evaluations, {"a": evaluation, "b": evaluation})
    time_call("sweep_layers", hs.sweep_layers, model, train)
    documents = [f"The {example.answer} was {example.question}" for example in train]
    time_call("create_contradictions", hs.create_contradictions, documents)
    time_call("stream", lambda: list(detector.stream(test[0], None, 16)))
    time_call("generate", detector.generate, test[0], None, 16)
    time_call("generate, resample", lambda: detector.generate(test[0], None, 16, on_risk="resample"))
    time_call("label_generations", lambda: hs.label_generations(model, questions, max_new_tokens=4))
    time_call("red_flags", detector.red_flags)
    time_call("train_sae", hs.train_sae, model, train)
    dictionaries = detector.probes["sae"].dictionaries
    ranking = time_call("rank_latents", hs.rank_latents, model, dictionaries, train)
    causes = time_call("Ranking.top, causal", lambda: ranking.top(4, by="causal"))
    options = {"strengths": [1], "controls": 1, "max_new_tokens": 0}
    time_call("run_intervention", lambda: hs.run_intervention(model, test, ranking.ablate(causes), **options))
    time_call("check_replication", ranking.check_replication, test)
    time_call("match_latents", hs.match_latents, ranking, ranking, train + test)
    time_call("Latent.causal_test", ranking.latent(causes.latent.iloc[0]).causal_test)
    time_call("explain_latents", result.explain_latents, dictionaries)
    time_call("compute_attribution", hs.compute_attribution, model, "Which city?", "Oslo", "Lima")
    time_call("Latent.plot", lambda: detector.latent(0).plot())
    time_call("report", detector.report, evaluation, directory / "report.html")
    time_call("save", detector.save, directory / "detector")
    time_call("load", hs.Detector.load, directory / "detector", model)
    time_call("halluscope --help", run_command, "--help")
    common_arguments = [files[0], "--model", model_name, "--cache", directory / "cache"]
    time_call("halluscope extract", run_command, "extract", *common_arguments)
    time_call(
        "halluscope fit",
        run_command,
        "fit",
        *common_arguments,
        "--test-size",
        "0",
        "--out",
        directory / "second",
    )
    time_call(
        "halluscope generate",
        run_command,
        "generate",
        directory / "detector",
        "Why?",
        "--max-new-tokens",
        "16",
    )
    time_call("halluscope red-flags", run_command, "red-flags", directory / "detector")
    time_call("halluscope score", run_command, "score", directory / "detector", files[1])
    time_call(
        "halluscope score --sentences", run_command, "score", directory / "detector", files[1], "--sentences"
    )
    time_call("halluscope evaluate", run_command, "evaluate", directory / "detector", files[1])
    return seconds


def main(model: str, sizes: str = "10,1000,10000", long: bool = False):
    table = {}
    for example_count in map(int, sizes.split(",")):
        with tempfile.TemporaryDirectory() as directory:
            table[example_count] = measure_durations(model, example_count, long, Path(directory))
    print(pd.DataFrame(table).round(2).to_string())


if __name__ == "__main__":
    typer.run(main)
