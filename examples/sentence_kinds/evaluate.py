"""Print the sentence classifier's errors and its confusion counts.

python examples/sentence_kinds/evaluate.py examples/sentence_kinds/test.txt [--ragtruth TRAIN.parquet]
"""

import argparse
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
from corpus import is_held_out, read_lines

from halluscope.data.claims import segment_answer


def classify_text(text):
    """Return "claim" if any sentence of `text` is one, then "refusal" likewise, and otherwise "courtesy"."""
    return min(segment_answer(text).kinds, key=["claim", "refusal", "courtesy"].index)


def evaluate_sentences(path):
    """`path` has one sentence per line, under the headings `[claim]`, `[refusal]` and `[courtesy]`."""
    counts = {}
    for line in read_lines(path):
        if line in ("[claim]", "[refusal]", "[courtesy]"):
            expected = line.strip("[]")
            counts.setdefault(expected, Counter())
            continue
        predicted = classify_text(line)
        counts[expected][predicted] += 1
        if predicted != expected:
            print(f"{expected} as {predicted}: {line}")
    for expected, predictions in counts.items():
        print(f"{predictions.total()} of kind {expected}: {dict(predictions)}")


def evaluate_ragtruth(path):
    """Count the hidden sentences among those with an annotated span, in the sources that training omits."""
    hidden_count = sentence_count = 0
    for row in pq.read_table(path).to_pylist():
        if not (row["spans"] and is_held_out(row)):
            continue
        segmentation = segment_answer(row["answer"])
        for (start, end), kind in zip(segmentation.sentences, segmentation.kinds, strict=True):
            if any(span_start < end and start < span_end for span_start, span_end in row["spans"]):
                sentence_count += 1
                if kind != "claim":
                    hidden_count += 1
                    print(f"annotated {kind}: {row['answer'][start:end]}")
    print(f"{hidden_count} of {sentence_count} annotated sentences are not claims")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--ragtruth", type=Path)
    arguments = parser.parse_args()
    evaluate_sentences(arguments.sentences)
    if arguments.ragtruth:
        evaluate_ragtruth(arguments.ragtruth)
