"""The shipped detector and its red flags, on data that had no part in training, ranking or design.

    python pretrained.py accuracy flags formatting --data DIR --work DIR [--model NAME] [--sets ...]

`--data` has the files that docs/pretraining.md lists, and ragtruth_test.parquet. `--work` keeps each
answer's results, so that a run resumes, and so that all stages share one forward pass for each answer.
"""

import argparse
import copy
import pickle
import re
import time
import tomllib
import zlib
from functools import cached_property
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from question_sets import SETS, label_by_match, split_sources
from sklearn.metrics import f1_score, roc_auc_score

import halluscope as hs
from halluscope.data.builtin.general import _expand_alternatives, load_fact_pairs
from halluscope.data.sentences import find_sentences
from halluscope.evaluation.baselines import count_new_words
from halluscope.model import DEFAULT_MODEL
from halluscope.model.generation import generate_answers
from halluscope.model.sampling import Sampler
from halluscope.probes.spans import get_character_labels
from halluscope.sae import load_dictionaries

DIRECTORY = Path(__file__).parent
SET_NAMES = ["product", "near misses", "podcast", "ragtruth", "own answers"]
LOCATED_SETS = ["product", "podcast", "ragtruth"]
BATCH_ROWS = 60


def load_product_pairs():
    pairs = tomllib.loads((DIRECTORY / "product_pairs.toml").read_text())["pairs"]
    return hs.Examples(
        *_expand_alternatives(hs.Example(q, "", context), answer) for context, q, answer in pairs
    )


def compute_auroc(table, scores):
    return roc_auc_score(table.label, scores)


def print_table(rows):
    print(pd.DataFrame(rows).T.infer_objects().round(3).to_string(), end="\n\n", flush=True)


class Benchmark:
    def __init__(self, options):
        self.options, self.data = options, options.data
        self.detector = hs.Detector.load(options.detector, options.model)
        self.model, self.probe = self.detector.model, self.detector.probes["sae"]
        self.flags = self.probe.monitored_flags

    def load_set(self, name):
        match name:
            case "product":
                return load_product_pairs()
            case "near misses":
                return load_fact_pairs(DIRECTORY / "near_misses.toml")
            case "podcast":
                table = pd.read_parquet(self.data / "summedits.parquet").query("task == 'podcast'")
                table = table.assign(spans=table.spans.where(table.hallucinated, None))
                return hs.load_examples(table.sort_values("context").drop(columns="edit_kinds"))
            case "ragtruth":  # Sources in a random order, so that --limit takes a sample.
                table = pd.read_parquet(self.data / "ragtruth_test.parquet").drop(columns="span_kinds")
                table = table.sort_values("group", key=lambda g: g.map(lambda x: zlib.crc32(str(x).encode())))
                return hs.load_examples(table[: self.options.limit])
        sources = split_sources(self.data)
        rows = [
            row | {"question": row["question"] + instruction, "task": task}
            for task, (source, start, stop, instruction) in SETS["test"].items()
            for row in sources[source][start:stop]
        ]
        return self.load_or_compute(
            name, lambda: list(hs.label_generations(self.model, rows, judge=label_by_match).select_labelled())
        )

    def load_or_compute(self, name, compute):
        if not (path := self.options.work / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps(compute()))
        return pickle.loads(path.read_bytes())

    @cached_property
    def tables(self):
        """A row for each answer, by set. The tasks of RAGTruth and of the own answers are sets too."""
        tables = {}
        for name in self.options.sets:
            records = [
                *self.load_or_compute(
                    f"{name}-{index}",
                    lambda batch=batch: list(map(self.describe, self.detector.results(batch))),
                )
                for index, batch in enumerate(
                    map(list, batched(self.load_set(name), BATCH_ROWS, strict=False))
                )
            ]
            tables[name] = pd.DataFrame(records)
            if tables[name].task.nunique() > 1:
                tables |= {f"{name}: {task}": table for task, table in tables[name].groupby("task")}
        return tables

    def describe(self, result):
        example, tokens = result.example, result.tokens
        is_error = get_character_labels(example)
        is_error = np.zeros(len(example.answer), bool) if is_error is None else is_error
        is_marked = np.zeros(len(example.answer), bool)
        for start, end in zip(result.spans.start, result.spans.end, strict=True):
            is_marked[start:end] = True
        return {
            "task": example.extra.get("task", ""),
            "label": example.hallucinated,
            **{name: getattr(result, name) for name in ("risk", "threshold", "flagged", "familiar")},
            **result.signals,
            "length": len(example.answer),
            "new words": count_new_words(example, [example.answer])[0],
            "overlap": (is_error & is_marked).sum(),
            "marked": is_marked.sum() + is_error.sum(),
            "is_error": np.array(
                [is_error[a:b].any() for a, b in zip(tokens.start, tokens.end, strict=True)]
            ),
            "riskiest": tokens.risk.argmax(),
            "activations": result.values["sae", "latents"][:, self.flags.slot.tolist()].numpy(),
            "shown": result.red_flags.position.tolist(),
        }

    def run_accuracy(self):
        rows = {}
        for name, table in self.tables.items():
            right, wrong = table[~table.label], table[table.label]
            baselines = {key: compute_auroc(table, table[key]) for key in ("length", "new words")}
            rows[name] = {
                "answers": len(table),
                **{key: compute_auroc(table, table[key]) for key in ("risk", "sae")},
                **baselines,
                "caught": wrong.flagged.mean(),
                "false alarms": right.flagged[right.familiar].mean(),
                "familiar": table.familiar.mean(),
                "caught at 10%": (wrong.risk > right.risk.quantile(0.9, interpolation="higher")).mean(),
                "F1": f1_score(table.label, table.flagged),
                "tuned F1": f1_score(table.label, table.risk > self.options.f1_threshold),
                "span F1": 2 * table.overlap.sum() / max(1, table.marked.sum()),
                "riskiest is wrong": np.mean([row.is_error[row.riskiest] for row in wrong.itertuples()]),
            }
        print_table(rows)

    def run_flags(self):
        """Each red flag's figures. Those of tokens pool the sets whose errors are marked."""
        table, rows = self.flags[["latent", "label", "label_score", "supervised"]].copy(), {}
        for name, answers in self.tables.items():
            peaks = np.stack([activations.max(0) for activations in answers.activations])
            table[name] = [compute_auroc(answers, column) for column in peaks.T]
            wrong, counts = answers[answers.label], answers.shown.map(len)
            rows[name] = {
                "shown, right": counts[~answers.label].mean(),
                "shown, wrong": counts[answers.label].mean(),
                "top three hit": np.mean([row.is_error[row.shown[:3]].any() for row in wrong.itertuples()]),
            }
        located = pd.concat(self.tables[name] for name in self.options.sets if name in LOCATED_SETS)
        activations, is_error = (
            np.concatenate(list(located.activations)),
            np.concatenate(list(located.is_error)),
        )
        table["top 100"] = is_error[np.argsort(-activations, axis=0)[:100]].mean(0)
        correlations, distinct = np.corrcoef(activations.T), []
        for index in np.flatnonzero((table["top 100"] >= 5 * is_error.mean()) & (table.label_score >= 0.7)):
            if (correlations[index, distinct] < 0.5).all():
                distinct.append(index)
        print(table.round(3).to_string(), end="\n\n")
        print(f"Base rate {is_error.mean():.3f}. Distinct named flags at five times it: {len(distinct)}")
        print_table(rows)

    def run_formatting(self):
        """The change in risk when markup is added around the claims of the first product pairs."""
        examples = load_product_pairs()[:40]
        styles = {
            "plain": lambda text: text,
            "bold": lambda text: re.sub(r"(\w{5,}|\d+)", r"**\1**", text),
            "list": lambda text: "- " + text.replace(". ", ".\n- "),
            "table": lambda text: "| Answer |\n| --- |\n| " + text.replace(". ", ". |\n| ") + " |",
            "citation": lambda text: re.sub(r"\.( |$)", r" [1].\1", text),
        }
        styled = [copy.replace(e, answer=f(e.answer), spans=None) for e in examples for f in styles.values()]
        risks = self.detector.score_many(styled).risk.to_numpy().reshape(-1, len(styles))
        changes = pd.DataFrame(abs(risks - risks[:, :1]), columns=list(styles))
        print_table({"mean": changes.mean(), "max": changes.max(), "within 0.1": (changes <= 0.1).mean()})

    def run_match(self):
        """The best correlation, over tokens, of each top flag with a latent of the dictionary `--other`."""
        first, second = self.probe.dictionaries[0], load_dictionaries(self.options.other, self.model)[0]
        examples = load_product_pairs() + self.load_set("near misses") + self.load_set("podcast")[:120]
        inputs = self.model.extract(examples, [first.feature])[first.feature][:, 0]
        top = first.encode(inputs)[:, self.flags.latent[:10].tolist()]
        correlations = torch.corrcoef(torch.cat([top, second.encode(inputs)], 1).T)[:10, 10:].nan_to_num()
        print(self.flags[["latent", "supervised"]][:10].assign(correlation=correlations.amax(1)))

    def run_entities(self):
        """Latents that separate rare from popular PopQA subjects of equal length, at their last token."""
        table = pd.read_parquet(self.data / "popqa.parquet").drop_duplicates("subject")
        table["label"], views = table.subject_page_views < 200, table.subject_page_views
        table["length"] = [len(ids) for ids in self.model.tokenizer(table.subject.tolist()).input_ids]
        cells = (
            table[table.label | (views > 20_000)]
            .sample(frac=1, random_state=0)
            .groupby(["relation", "length"])
        )
        # Equal numbers of both classes in each cell, so that neither length nor relation predicts the label.
        table = pd.concat(
            cell.groupby("label").head(min(8, cell.label.sum(), (~cell.label).sum())) for _, cell in cells
        )
        dictionary = self.probe.dictionaries[0]
        feature = hs.Feature(dictionary.signal, hs.Last())
        examples = [hs.Example("Name something.", subject) for subject in table.subject]
        codes = dictionary.encode(self.model.extract(examples, [feature])[feature][:, 0]).numpy()
        is_test = table.subject.map(lambda subject: zlib.crc32(subject.encode()) % 2 == 1).to_numpy()
        labels, is_active = table.label.to_numpy(), codes > 0
        gaps = is_active[~is_test & labels].mean(0) - is_active[~is_test & ~labels].mean(0)
        print(f"{is_test.sum()} test subjects")
        for latent in [*np.argsort(-gaps)[:3], *np.argsort(gaps)[:2]]:
            print(
                latent,
                f"{roc_auc_score(labels[is_test], codes[is_test, latent]):.3f}",
                dictionary.labels.label[latent],
            )

    def run_ablation(self):
        """The fraction of greedy answers that change when one top flag, or one other latent, is zeroed."""
        prompts = [*load_product_pairs()[:20:2], *self.load_set("near misses")[::28]]
        others = self.probe.table.query("q_value > 0.05").latent.sample(3, random_state=0)

        def generate(hooks):
            with self.model.edit(hooks):
                return np.array(generate_answers(self.model, prompts, 12, [Sampler()]))

        expected = generate([])
        for latent in [*self.flags.latent[:10], *others]:
            changed = generate(self.probe.build_ablation_hooks([latent])) != expected
            print(latent, f"{changed.sum()} of {len(prompts)}", flush=True)

    def run_nli(self):
        """BART-large-MNLI on each sentence of the product pairs, where the least entailed one counts."""
        name, examples = "facebook/bart-large-mnli", load_product_pairs()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        rival = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=self.model.dtype)

        @torch.inference_mode()
        def score_with_rival(example):
            claims = [example.answer[start:end] for start, end in find_sentences(example.answer)]
            inputs = tokenizer([example.context] * len(claims), claims, padding=True, return_tensors="pt")
            return 1 - rival(**inputs).logits.float().softmax(1)[:, 2].min().item()

        rows, labels = {}, examples.labels == 1
        for key, score in {
            name: score_with_rival,
            "halluscope": lambda e: self.detector.score(e).risk,
        }.items():
            start, scores = time.process_time(), np.array(list(map(score, examples)))
            threshold = np.quantile(scores[~labels], 0.9, method="higher")
            rows[key] = {
                "auroc": roc_auc_score(labels, scores),
                "caught at 10%": (scores[labels] > threshold).mean(),
                "CPU seconds": time.process_time() - start,
            }
        print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    stages = [name.removeprefix("run_") for name in vars(Benchmark) if name.startswith("run_")]
    parser.add_argument("stages", nargs="+", choices=stages)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--detector", default="general")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--sets", nargs="+", choices=SET_NAMES, default=SET_NAMES)
    parser.add_argument("--limit", type=int, help=f"RAGTruth's row count, a multiple of {BATCH_ROWS}")
    parser.add_argument("--f1-threshold", type=float, default=0.5, help="the one in the model card")
    parser.add_argument("--other", help="for `match`: a dictionary from another seed")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(arguments)
    for stage in arguments.stages:
        getattr(benchmark, f"run_{stage}")()
