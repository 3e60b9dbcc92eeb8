"""The general detector on question sets and domains that had no part in its fit or its design.

    python general.py fit own near prompt stop --data DIR --work DIR [--cache DIR] [--model NAME]

`--data` holds trivia.jsonl, nq_open.jsonl, xquad_en.jsonl and halueval_qa.jsonl, as docs/benchmarks.md
describes. `--work` keeps the detector and the generated answers between runs.
"""

import argparse
import copy
import time
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from question_sets import INSTRUCTION, SETS, label_by_match, split_sources
from sklearn.metrics import roc_auc_score

import halluscope as hs
from halluscope.data.builtin.general import load_fact_pairs
from halluscope.data.consistency import share_content_words
from halluscope.detector.labeling import label_by_consistency
from halluscope.detector.monitor import MIN_TOKENS_BEFORE_STOP
from halluscope.model import DEFAULT_MODEL

SAMPLE_COUNT = 4
ADAPTATION_SET = ("test_trivia", 500, 700, INSTRUCTION)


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
            answers = hs.label_generations(self.model, rows, samples=samples, judge=label_by_match)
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
        tables, fitted = {}, self.detector.fitted_detector
        for name, answers in self.own_answers.items():
            is_stopped = []
            for result in self.detector.results(answers):
                prefixes = fitted.ensemble.reduce_prefixes(result.values, MIN_TOKENS_BEFORE_STOP)
                examples = [result.example] * len(next(iter(prefixes.values())))
                is_stopped.append(fitted.predict(prefixes, examples, is_stopping=True).is_flagged.any())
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
