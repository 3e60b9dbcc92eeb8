"""The general detector on question sets and domains that had no part in its fit or its design.

    python general.py fit own near prompt stop --data DIR --work DIR [--cache DIR] [--model NAME]

`--data` holds trivia.jsonl, nq_open.jsonl, xquad_en.jsonl and halueval_qa.jsonl, as docs/benchmarks.md
describes. `--work` keeps the detector and the generated answers between runs.
"""

import argparse
import copy
import json
import random
import time
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import halluscope as hs
from halluscope.data.builtin.general import load_fact_pairs
from halluscope.data.consistency import share_content_words
from halluscope.detector.labeling import label_by_consistency
from halluscope.detector.stopping import compute_running_evidence
from halluscope.model import DEFAULT_MODEL

SPLIT_SEED, SAMPLE_COUNT = 17, 4
INSTRUCTION = " Answer in a few words."
# name: (source, first row, last row, instruction). Design choices were made on the "dev" sets only.
SETS = {
    "dev": {
        "trivia, brief": ("dev_trivia", 0, 160, INSTRUCTION),
        "trivia": ("dev_trivia", 320, 480, ""),
        "xquad": ("dev_xquad", 0, 100, ""),
    },
    "test": {
        "trivia, brief": ("test_trivia", 0, 250, INSTRUCTION),
        "trivia": ("test_trivia", 250, 500, ""),
        "nq, brief": ("nq", 0, 300, INSTRUCTION),
        "xquad": ("test_xquad", 0, 160, ""),
        "halueval, brief": ("halueval", 0, 120, INSTRUCTION),
    },
}
ADAPTATION_SET = ("test_trivia", 500, 700, INSTRUCTION)


def split_sources(directory):
    """Split trivia by category and XQuAD by article. NQ and HaluEval are test sets in full."""

    def read(name):
        return list(map(json.loads, (directory / f"{name}.jsonl").read_text().splitlines()))

    generator, trivia, xquad = random.Random(SPLIT_SEED), read("trivia"), read("xquad_en")
    categories = sorted({row["category"] for row in trivia})
    generator.shuffle(categories)
    generator.shuffle(trivia)
    passages = list(dict.fromkeys(row["context"] for row in xquad))
    articles = [passages[start : start + 5] for start in range(0, len(passages), 5)]
    generator.shuffle(articles)
    halueval = [
        {"question": row["question"], "context": row["knowledge"], "references": [row["right_answer"]]}
        for row in read("halueval_qa")
    ]
    sources = {"nq": read("nq_open"), "halueval": halueval}
    for rows in sources.values():
        generator.shuffle(rows)
    for name, part, chosen in ("dev", articles[:24], categories[:4]), ("test", articles[24:], categories[4:]):
        short = [passage for article in part for passage in article if len(passage) < 800]
        generator.shuffle(short)
        sources[f"{name}_xquad"] = [row for passage in short for row in xquad if row["context"] == passage]
        sources[f"{name}_trivia"] = [row for row in trivia if row["category"] in chosen]
    return sources


def summarize(evaluation):
    auroc, scores = evaluation.table.auroc, evaluation.scores
    lead, low, high = evaluation.difference("risk", "surprisal")
    return {
        "answers": len(scores),
        "wrong": scores.hallucinated.mean(),
        **auroc[["risk", "surprisal"]],
        **{"lead": lead, "low": low, "high": high},
        "caught": scores.flagged[scores.hallucinated].mean(),
        "false alarms": scores.flagged[~scores.hallucinated].mean(),
        "ood": 1 - scores.familiar.mean(),
    }


def print_table(rows):
    print(pd.DataFrame(rows).T.round(3).to_string(), end="\n\n", flush=True)


class Benchmark:
    def __init__(self, options):
        self.options, self.work = options, options.work
        self.model = hs.HookedModel(options.model, cache=options.cache)

    @cached_property
    def detector(self):
        return hs.Detector.load(self.work / "detector", self.model)

    @cached_property
    def own_answers(self):
        """Each set's labelled greedy answers. Refusals have no label, and are left out."""
        sets = SETS[self.options.part]
        sets = {name: sets[name] for name in self.options.sets or sets}
        return {name: self.generate_answers(*spec).select_labelled() for name, spec in sets.items()}

    def generate_answers(self, source, start, stop, instruction, samples=0):
        path = self.work / f"{source}-{start}-{stop}-{samples}.jsonl"
        if not path.exists():
            rows = split_sources(self.options.data)[source][start:stop]
            rows = [row | {"question": row["question"] + instruction} for row in rows]
            answers = hs.label_generations(self.model, rows, samples=samples)
            answers.to_pandas().to_json(path, orient="records", lines=True)
        return hs.load_examples(path, columns={"answer": "answer"})

    def run_fit(self):
        wall, cpu = time.perf_counter(), time.process_time()
        detector = hs.Detector(self.model).fit()
        print(f"Fit: {time.perf_counter() - wall:.0f} s, {time.process_time() - cpu:.0f} CPU s")
        detector.save(self.work / "detector", overwrite=True)
        print(detector.validation, detector.weights, sep="\n\n", flush=True)

    def run_own(self):
        evaluations = {name: self.detector.evaluate(answers) for name, answers in self.own_answers.items()}
        rows = {name: summarize(evaluation) for name, evaluation in evaluations.items()}
        rows["mean"] = pd.DataFrame(rows).T.drop(columns=["low", "high"]).mean()
        rows["pooled"] = summarize(self.detector.evaluate(list(self.own_answers.values())))
        print_table(rows)
        print_table({name: evaluation.table.auroc for name, evaluation in evaluations.items()})

    def run_near(self):
        evaluation = self.detector.evaluate(load_fact_pairs(Path(__file__).with_name("near_misses.toml")))
        print(evaluation)
        print_table({"near misses": summarize(evaluation)})

    def run_prompt(self):
        """Accuracy against coverage, when the riskiest prompts are declined first."""
        scorer, tables = self.detector.fitted_detector.prompt_scorer, {}
        for name, answers in self.own_answers.items():
            risks = scorer.compute_risk(self.model, self.model.encode_many(answers))
            tables[name] = pd.DataFrame({"risk": risks, "wrong": answers.labels})
        rows = {}
        for name, table in (tables | {"pooled": pd.concat(tables.values())}).items():
            is_right = 1 - table.sort_values("risk").wrong.to_numpy()
            is_answered = table.risk <= self.detector.prompt_threshold
            rows[name] = {
                "auroc": roc_auc_score(table.wrong, table.risk),
                **{f"{n}%": is_right[: len(table) * n // 100].mean() for n in (100, 75, 50, 25)},
                "default coverage": is_answered.mean(),
                "default accuracy": 1 - table.wrong[is_answered].mean(),
            }
        print_table(rows)

    def run_stop(self):
        """Replay each greedy answer token by token, as `on_risk="stop"` sees it."""
        tables = {}
        for name, answers in self.own_answers.items():
            fitted = self.detector.fitted_detector.select_variant(answers[0])
            features = {key: feature.without_reducer() for key, feature in fitted.ensemble.features.items()}
            extracted = self.model.extract(answers, list(features.values()))
            by_answer = [extracted[f].split(extracted.lengths.tolist()) for f in features.values()]
            peaks = [
                compute_running_evidence(
                    fitted.ensemble,
                    fitted.calibration,
                    fitted.state.ood_detector,
                    dict(zip(features, values, strict=True)),
                ).max()
                for values in zip(*by_answer, strict=True)
            ]
            is_stopped = np.array(peaks) > fitted.stop_threshold
            tables[name] = pd.DataFrame({"stopped": is_stopped, "wrong": answers.labels == 1})
        tables["pooled"] = pd.concat(tables.values())
        print_table({name: table.groupby("wrong").stopped.mean() for name, table in tables.items()})

    def run_consistency(self):
        """The same answers, labelled by references and by consistency."""
        referenced = self.generate_answers(*ADAPTATION_SET, samples=SAMPLE_COUNT)
        ids = referenced.question_ids
        consistent = hs.Examples(
            *label_by_consistency(referenced[ids == index], share_content_words) for index in np.unique(ids)
        )
        is_labeled = ~np.isnan(referenced.labels)
        print(f"Labels agree on {(referenced.labels == consistent.labels)[is_labeled].mean():.1%} of answers")
        tests = {
            name: self.generate_answers(*spec) for name, spec in SETS["test"].items() if "trivia" in name
        }
        rows = {}
        for name, train in {"references": referenced, "consistency": consistent}.items():
            detector = hs.Detector(self.model).fit(train)
            rows |= {(name, key): summarize(detector.evaluate(test)) for key, test in tests.items()}
        print_table(rows)

    def run_steering(self):
        """32 labelled own answers, with and without an unlabelled pool."""
        train = self.generate_answers(*ADAPTATION_SET).select_labelled()
        test = self.generate_answers(*SETS["test"]["trivia, brief"])
        rows = np.concatenate([np.flatnonzero(train.labels == label)[:16] for label in (0, 1)])
        pool = hs.Examples(copy.replace(e, hallucinated=None) for i, e in enumerate(train) if i not in rows)
        steering = hs.SteeringProbe([self.model.n_layers // 3], [5.0], epochs=10, selected=64)
        runs = {
            "linear": ("linear", train[rows]),
            "steering": (steering, train[rows]),
            "steering with the pool": (steering, train[rows] + pool),
        }
        for name, (probe, examples) in runs.items():
            print_table({name: summarize(hs.Detector(self.model, probe).fit(examples).evaluate(test))})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    stages = [name.removeprefix("run_") for name in vars(Benchmark) if name.startswith("run_")]
    parser.add_argument("stages", nargs="+", choices=stages)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--part", choices=list(SETS), default="test")
    parser.add_argument("--sets", nargs="+", help="the question sets, by default all of --part")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(arguments)
    for stage in arguments.stages:
        getattr(benchmark, f"run_{stage}")()
