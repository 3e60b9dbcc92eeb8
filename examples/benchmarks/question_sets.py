"""The question sets for a model's own answers. Training and design use the "dev" parts only."""

import json
import random

from halluscope.data import is_refusal, matches

SPLIT_SEED = 17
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


def label_by_match(example, references):
    """A judge under which an answer that reaches the token limit without a reference is wrong."""
    return None if is_refusal(example.answer) else not matches(example.answer, references)
