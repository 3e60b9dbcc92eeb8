"""Builds the training corpus: one row for each answer, with its source and its cross-validation fold."""

import copy
import json
import random
import sys
import zlib
from pathlib import Path

import minimal_pairs
import numpy as np
import pandas as pd

import halluscope as hs
from halluscope.data import has_negation, is_refusal, matches
from halluscope.data.builtin import general
from halluscope.data.claims import extract_claims
from halluscope.data.example import example_to_row
from halluscope.detector.scoring import MEAN_LIKELIHOOD, compute_summed_surprisal
from halluscope.model.generation import generate_answers
from halluscope.model.sampling import Sampler

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from question_sets import INSTRUCTION, split_sources

FOLD_COUNT = 4
TEST_DOMAIN = "podcast"  # This SummEdits domain is left out of everything. Each other domain is one fold.
_MIN_PAGE_VIEWS = 5000  # Small models know few PopQA subjects below this.
_MAX_NEW_TOKENS = 24
_MIN_MARGIN = 1.0  # Half of the difference in surprisal, in nats, between a known fact and its false version.
_MAX_CHAT_LENGTH = 1200


def build_written_rows(source, row_count, data_directory):
    """Return up to `row_count` rows of a source that does not depend on the model."""

    def read_table(name):
        return pd.read_parquet(data_directory / f"{name}.parquet")

    match source:
        case "ragtruth":
            table = read_table("ragtruth_train")
            table["span_kinds"] = [
                ["contradiction" if "Conflict" in kind else "unsupported" for kind in kinds]
                for kinds in table.span_kinds
            ]
        case "summedits":
            table = read_table(source).query("task != @TEST_DOMAIN", local_dict=globals())
            folds = pd.factorize(table.task, sort=True)[0] % FOLD_COUNT
            table = table.assign(group=table.context.map(_hash_text), fold=folds)
        case "statements":
            table = read_table(source).query("task != 'counterfact'")
            # A statement and its negation share their subject, and so their fold.
            table = table.assign(group=table.answer.str.split().map(lambda words: max(words[:4], key=len)))
        case "counterfact":
            table = read_table("statements").query("task == 'counterfact'")
        case "dolly":
            table = read_table("dolly_chats")
            table = table.assign(group=table.question)[table.answer.str.len() < _MAX_CHAT_LENGTH]
        case "pairs":
            table = pd.DataFrame(minimal_pairs.generate_pairs(row_count, seed=0))
        case "edited passages":
            passages = {row["context"] for row in split_sources(data_directory)["dev_xquad"]}
            passages |= {text for text in read_table("dolly_chats").answer if 200 < len(text) < 600}
            table = pd.DataFrame(minimal_pairs.edit_passages(sorted(passages), row_count, seed=0))
        case "facts":
            table = _to_table(general.load_fact_pairs() + general.load_nonexistent_pairs())
        case "documents":
            table = _to_table(general.load_passage_pairs())
    # Whole groups in a random order, so that any prefix is a sample and the engine shares each prompt.
    order = table.group.map(lambda group: _hash_text(f"order{group}")).to_numpy().argsort(kind="stable")
    return _finish_rows(source, table.iloc[order[:row_count]])


def build_own_rows(model, question_count, data_directory):
    """Return the model's greedy and sampled answers to questions that no benchmark tests."""
    sources, generator = split_sources(data_directory), random.Random(0)
    popqa = pd.read_parquet(data_directory / "popqa.parquet")
    popqa = popqa[popqa.subject_page_views >= _MIN_PAGE_VIEWS].rename(columns={"subject": "group"})
    rows = [row | {"task": "trivia"} for row in sources["dev_trivia"]]
    rows += [row | {"task": "xquad", "group": _hash_text(row["context"])} for row in sources["dev_xquad"]]
    rows += popqa.assign(task="popqa").sample(len(rows) // 3, random_state=0).to_dict("records")
    questions = [
        (
            hs.Example(
                row["question"] + generator.choice(["", INSTRUCTION]),
                "",
                row.get("context"),
                group=str(row.get("group", row["question"])),
                extra={"task": row["task"]},
            ),
            tuple(row["references"]),
        )
        for row in rows
    ]
    questions += [
        (copy.replace(e, extra={"task": "general"}), r) for e, r in general.load_general_questions()
    ]
    questions = generator.sample(questions, min(question_count, len(questions)))
    questions.sort(key=lambda question: question[0].context or "")
    samplers = [Sampler(), Sampler(0.8, 0.95, 0)]
    answers = generate_answers(model, [prompt for prompt, _ in questions], _MAX_NEW_TOKENS, samplers)
    examples = [
        copy.replace(prompt, answer=text, hallucinated=not matches(text, references))
        for (prompt, references), texts in zip(questions, answers, strict=True)
        for text in dict.fromkeys(texts)
        # A denial of a nonexistent subject is correct, though it matches no reference.
        if text.strip() and not is_refusal(text) and (references or not has_negation(text))
    ]
    return _finish_rows("own answers", _to_table(examples))


def find_known_facts(model, rows):
    """Return whether the model finds each row's true statement clearly more probable than its false one.

    A model's state cannot show an error in a fact that it does not know, so the other pairs are label noise.
    """
    surprisal = compute_summed_surprisal(model.extract(to_examples(rows), [MEAN_LIKELIHOOD], keep=False))
    margins = (surprisal * (2 * rows.hallucinated - 1)).groupby(rows.group).transform("mean")
    return margins > _MIN_MARGIN


def to_examples(rows):
    """Convert corpus rows to `Examples`, with `source` and `task` as extra columns."""
    return hs.Examples(
        hs.Example(
            row.question,
            row.answer,
            row.context or None,
            None if pd.isna(row.hallucinated) else bool(row.hallucinated),
            None if row.spans == "null" else tuple(map(tuple, json.loads(row.spans))),
            row.group,
            history=tuple((turn["role"], turn["content"]) for turn in json.loads(row.history)),
            extra={"source": row.source, "task": row.task},
        )
        for row in rows.itertuples()
    )


def _finish_rows(source, table):
    """Give all sources the same columns, and reduce each answer to its claims, as the detector does."""
    records = []
    for row in table.to_dict("records"):
        row = {key: value for key, value in row.items() if np.iterable(value) or not pd.isna(value)}
        claims = extract_claims(row["answer"])
        spans = claims.map_from_answer(np.array([*map(list, row.get("spans", []))], int).reshape(-1, 2))
        kinds = np.array(row.get("span_kinds", ["contradiction"] * len(spans)), str)
        is_kept = spans[:, 0] < spans[:, 1]
        if not claims.text.strip() or (len(spans) and row["hallucinated"] and not is_kept.any()):
            continue
        is_located = row.get("hallucinated") and is_kept.any()
        group = str(row.get("group", row.get("question", "")))
        records.append(
            {
                "question": row.get("question", ""),
                "context": row.get("context", ""),
                "history": json.dumps(list(row.get("history", []))),
                "answer": claims.text,
                "hallucinated": float(row.get("hallucinated", np.nan)),
                "spans": json.dumps(spans[is_kept].tolist() if is_located else None),
                "span_kinds": json.dumps(kinds[is_kept].tolist() if is_located else []),
                "error_kind": row.get("error_kind", ""),
                "source": source,
                "task": row.get("task", source),
                "group": group,
                "fold": int(row.get("fold", _hash_text(group) % FOLD_COUNT)),
            }
        )
    return pd.DataFrame(records)


def _to_table(examples):
    return pd.DataFrame(map(example_to_row, examples))


def _hash_text(text):
    return zlib.crc32(text.encode())
