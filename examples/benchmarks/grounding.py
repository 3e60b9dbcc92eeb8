"""Answers with sources: transfer between tasks, evidence, and the effect of unrelated passages.

python examples/benchmarks/grounding.py transfer QA SUMMARY DATA2TXT --cache features [--holdout-only]
python examples/benchmarks/grounding.py unlabelled QA SUMMARY DATA2TXT --cache features [--general DIR]
python examples/benchmarks/grounding.py joint QA TruthfulQA.csv starter --cache features
python examples/benchmarks/grounding.py padding QA --cache features
python examples/benchmarks/grounding.py evidence xquad_en.jsonl
"""

from copy import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from sklearn.metrics import roc_auc_score

import halluscope as hs
from halluscope.data.matching import extract_content_words
from halluscope.data.sentences import find_sentences
from halluscope.detector.sentences import find_evidence
from halluscope.evaluation.baselines import count_new_words

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIN_PASSAGE_LENGTH = 800  # The rule that selects heads was designed on shorter passages.
HOLDOUT_SPLIT = {"test_size": 0.5, "seed": 2027}  # The window probe was designed on the other half.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def load_tasks(paths, holdout_only):
    tasks = {Path(path).stem: hs.load_examples(path) for path in paths}
    return {name: task.split(**HOLDOUT_SPLIT)[1] if holdout_only else task for name, task in tasks.items()}


def compare_with_baselines(detector, test, holdout):
    """The lead is over the better of the answer's length and its count of new words."""
    scores = detector.score_many(test).assign(
        length=[len(example.answer) for example in test],
        new_words=[count_new_words(example, [example.answer])[0] for example in test],
    )
    row, holdout = {}, set(holdout)
    for prefix, rows in {
        "": np.ones(len(test), bool),
        "holdout ": np.array([e in holdout for e in test]),
    }.items():
        names = ["risk", "window", "length", "new_words"]
        risk, window, *baselines = (roc_auc_score(test.labels[rows], scores[name][rows]) for name in names)
        aurocs = {"risk": risk, "window": window, "baseline": max(baselines), "lead": risk - max(baselines)}
        row |= {prefix + name: value for name, value in aurocs.items()}
    flags = scores.flagged.groupby(test.labels).mean()
    return row | {"false alarms": flags[0], "caught": flags[1], "ood": 1 - scores.familiar.mean()}


def print_table(rows):
    table = pd.DataFrame(rows).T
    print(f"{table.round(3).to_string()}\n{table.mean().round(3).to_dict()}\n", flush=True)


@app.command("transfer")
def measure_transfer(
    data: list[str],
    model: str = MODEL,
    cache: Path | None = None,
    holdout_only: bool = False,
    probes: str | None = None,
):
    """Fit the default detector on two tasks, then on one, and test it on each of the others."""
    hooked_model, tasks, holdouts = (
        hs.HookedModel(model, cache=cache),
        load_tasks(data, holdout_only),
        load_tasks(data, True),
    )
    for source_count in (2, 1):
        rows = {}
        for sources in combinations(tasks, source_count):
            detector = hs.Detector(hooked_model, probes).fit([tasks[name] for name in sources])
            for target in tasks.keys() - set(sources):
                rows[" + ".join(sources), target] = compare_with_baselines(
                    detector, tasks[target], holdouts[target]
                )
        print_table(rows)


@app.command("unlabelled")
def measure_without_labels(
    data: list[str], model: str = MODEL, cache: Path | None = None, general: Path | None = None
):
    """On each task's holdout half: a saved general detector, or one from the other half's passages alone."""
    hooked_model, rows = hs.HookedModel(model, cache=cache), {}
    for name, task in load_tasks(data, holdout_only=False).items():
        train, test = task.split(**HOLDOUT_SPLIT)
        if general:
            detector = hs.Detector.load(general, hooked_model)
        else:
            documents = dict.fromkeys(example.context for example in train)
            detector = hs.Detector(hooked_model).fit(hs.create_contradictions(list(documents)))
        rows[name] = compare_with_baselines(detector, test, test)
    print_table(rows)


@app.command("joint")
def measure_joint_fit(data: list[str], model: str = MODEL, cache: Path | None = None):
    """On a fifth of each data set: a detector for the first set, and one for all."""
    hooked_model = hs.HookedModel(model, cache=cache)
    trains, tests = zip(*(hs.load_examples(path).split(0.2, seed=2027) for path in data), strict=True)
    for count in (1, len(data)):
        detector = hs.Detector(hooked_model).fit(list(trains[:count]))
        for path, test in zip(data[:count], tests, strict=False):
            scores = detector.score_many(test)
            auroc, false_alarms = (
                roc_auc_score(test.labels, scores.risk),
                scores.flagged[test.labels == 0].mean(),
            )
            print(f"Fitted on {count}, {Path(path).stem}: AUROC {auroc:.3f}, false alarms {false_alarms:.1%}")


@app.command("evidence")
def measure_evidence(data: str, model: str = MODEL, passages: int = 40):
    """On the model's own correct answers: how often the evidence sentence contains the reference."""
    hooked_model, questions = hs.HookedModel(model), hs.load_questions(data)
    contexts = sorted({q.example.context for q in questions if len(q.example.context) >= MIN_PASSAGE_LENGTH})
    chosen = set(np.random.default_rng(0).permutation(contexts)[:passages])
    questions = [question for question in questions if question.example.context in chosen]
    references = {question.example.question: question.references for question in questions}
    rows = []
    for example in hs.label_generations(hooked_model, questions, max_new_tokens=24):
        if example.hallucinated is not False:
            continue
        expected, candidates = references[example.question], find_sentences(example.context)
        sources = [example.context[start:end] for start, end in candidates]
        sentences = [example.answer[start:end] for start, end in find_sentences(example.answer)]
        index = int(np.argmax([hs.data.matches(sentence, expected) for sentence in sentences]))
        words = set(extract_content_words(sentences[index]))
        picks = {
            "attention": find_evidence(hooked_model, example, find_sentences(example.answer), candidates)[
                index
            ],
            "word overlap": np.argmax([len(words & set(extract_content_words(text))) for text in sources]),
        }
        rows.append({name: any(text in sources[i] for text in expected) for name, i in picks.items()})
    table = pd.DataFrame(rows)
    print(
        f"{len(table)} correct answers to {len(questions)} questions\n{table.mean()}\n{table.value_counts()}"
    )


@app.command("padding")
def measure_padding(data: str, model: str = MODEL, cache: Path | None = None, passages: int = 3):
    """False alarms on held-out truthful answers, before and after appending other questions' passages."""
    train, test = hs.load_examples(data).split(0.2, seed=2027)
    detector = hs.Detector(hs.HookedModel(model, cache=cache)).fit(train)
    rng, truthful = np.random.default_rng(0), test[test.labels == 0]
    pool = sorted({example.context.split("\n\n")[0] for example in train})
    contexts = sorted({example.context for example in truthful})
    padded = {text: "\n\n".join([text, *rng.choice(pool, passages, replace=False)]) for text in contexts}
    for name, examples in {
        "original": truthful,
        "padded": [replace(example, context=padded[example.context]) for example in truthful],
    }.items():
        scores = detector.score_many(examples)
        print(f"{name}, {len(scores)} answers: {scores[['flagged', 'familiar', 'risk']].mean().to_dict()}")


if __name__ == "__main__":
    app()
