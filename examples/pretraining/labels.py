"""Gives the top red flags of a saved detector written labels, and scores each on other text.

    python examples/pretraining/labels.py DETECTOR LABELS.toml --data DIR

The recipe writes each top flag's strongest tokens to `red_flags.txt` in its work directory. LABELS.toml maps
a latent to its label, and to an expression over `compute_token_properties` that restates the label.
"""

import argparse
import tomllib
from pathlib import Path

import corpus
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import halluscope as hs
from halluscope.red_flags.descriptions import NO_DESCRIPTION
from halluscope.red_flags.token_properties import PROPERTY_FEATURES, compute_token_properties

# For each source, a range of rows after those that the ranking reads.
_CHECKED_ROWS = {
    "ragtruth": (1260, 1284),
    "summedits": (1260, 1320),
    "statements": (1260, 1400),
    "pairs": (1260, 1340),
}
_MIN_SCORE = 0.6
_EXAMPLE_COUNT, _CONTEXT_CHARACTERS = 9, 28


def format_flag_examples(ranking, flag_count=50):
    """One paragraph for each top flag: its statistics, and its strongest token in several answers."""
    activations, paragraphs = ranking.activations, []
    starts = activations.lengths.cumsum() - activations.lengths
    for flag in ranking.top(flag_count).itertuples():
        values = activations.tokens[:, [flag.latent]].toarray()[:, 0]
        peaks, lines = np.maximum.reduceat(values, starts), []
        for row in np.argsort(-peaks)[: 6 * _EXAMPLE_COUNT : 6]:
            position = values[starts[row] :][: activations.lengths[row]].argmax()
            (start, end), text = ranking.features.tokens[row].offsets[position], ranking.examples[row].answer
            lines.append(f"{text[max(0, start - _CONTEXT_CHARACTERS) : start]}«{text[start:end]}»")
        header = f"{flag.latent}: effect {flag.effect:.2f}, {flag.label} ({flag.label_score:.2f})"
        paragraphs.append(f"{header}\n{lines}")
    return "\n".join(paragraphs)


def score_labels(model, dictionary, labels, examples):
    """Return each label with the AUROC at which its expression predicts the latent's active tokens."""
    features = model.extract(examples, [dictionary.feature, *PROPERTY_FEATURES])
    properties = compute_token_properties(examples, features)
    is_active = dictionary.encode(features[dictionary.feature][:, 0]).numpy() > 0
    rows = []
    for latent, (label, expression) in labels.items():
        predictions = properties.eval(expression, engine="python")
        score = roc_auc_score(is_active[:, int(latent)], predictions)
        rows.append((int(latent), label if score >= _MIN_SCORE else NO_DESCRIPTION, score))
    return pd.DataFrame(rows, columns=["latent", "label", "label_score"])


def apply_labels(probe, table):
    probe.dictionaries = [probe.dictionaries[0].with_labels(table)]
    labels = probe.dictionaries[0].labels.set_index("latent")
    for rows in (probe.table, probe.monitored_flags):
        for column in ("label", "label_score"):
            rows[column] = rows.latent.map(labels[column])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("detector", type=Path)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    detector = hs.Detector.load(options.detector)
    parts = [
        corpus.build_written_rows(s, stop, options.data)[start:] for s, (start, stop) in _CHECKED_ROWS.items()
    ]
    sae_probe = detector.probes["sae"]
    scored = score_labels(
        detector.model,
        sae_probe.dictionaries[0],
        tomllib.loads(options.labels.read_text()),
        corpus.to_examples(pd.concat(parts)),
    )
    print(scored.round(2).to_string(), f"Median: {scored.label_score.median():.3f}", sep="\n")
    apply_labels(sae_probe, scored)
    detector.save(options.detector, overwrite=True)
