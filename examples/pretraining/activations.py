"""Extracts per-token inputs of the corpus to resumable shards, and loads them onto a device."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from corpus import to_examples
from safetensors.torch import load_file, save_file

from halluscope.detector.ood import create_ood_feature, select_ood_layer
from halluscope.model import Feature, Features, Signal
from halluscope.model.engine.cache import FeatureCache
from halluscope.model.engine.features import Column
from halluscope.model.engine.overlap import MAX_NGRAM

SHARD_ROWS = 240
CLEAN, CONTRADICTION, UNSUPPORTED, UNKNOWN = range(4)  # Token labels.


def create_signals(layers):
    """The inputs of the token head. The forward pass ends at the last of `layers`."""
    attention_layers = list(range(max(layers) + 1))
    lookback_signals = [Signal(kind, attention_layers) for kind in ("lookback", "lookback_own")]
    return [Signal("resid_post", layers), *lookback_signals, Signal("overlap")]


def extract_shards(model, rows, signals, directory):
    """Write the shards that `directory` lacks."""
    features = [Feature(signal, None) for signal in signals]
    ood_feature = create_ood_feature(select_ood_layer(model))
    for start in range(0, len(rows), SHARD_ROWS):
        if (path := directory / f"{start:07}.safetensors").exists():
            continue
        shard = rows[start : start + SHARD_ROWS]
        texts = model.encode_many(to_examples(shard))
        extracted = model.read(texts, [*features, ood_feature], keep=False)
        inputs = [
            torch.cat([batch[feature].flatten(1).bfloat16() for feature in features], dim=1)
            for batch in extracted.split_batches(2048)
        ]
        tensors = {
            "inputs": torch.cat(inputs),
            "lengths": torch.from_numpy(extracted.lengths),
            "ood_features": extracted[ood_feature][:, 0].bfloat16(),
            "token_ids": torch.cat([text.ids[text.answer_start :] for text in texts]),
            "offsets": torch.from_numpy(np.concatenate([text.offsets for text in texts])),
            "labels": torch.from_numpy(
                np.concatenate([*map(_label_tokens, shard.itertuples(), texts, strict=True)])
            ),
        }
        save_file(tensors, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)


@dataclass
class TokenSet:
    """The tokens of all answers, concatenated. `rows` has one row for each answer."""

    rows: pd.DataFrame
    inputs: torch.Tensor
    lengths: torch.Tensor
    ood_features: torch.Tensor
    token_ids: torch.Tensor
    offsets: torch.Tensor
    labels: torch.Tensor

    @classmethod
    def load(cls, directories, device):
        """Load the rows that have a shard, from each source's directory."""
        paths = {directory: sorted(directory.glob("*.safetensors")) for directory in directories}
        tables = [pd.read_parquet(d / "rows.parquet")[: SHARD_ROWS * len(paths[d])] for d in directories]
        shards = [load_file(path) for directory in directories for path in paths[directory]]
        tensors = {
            name: torch.cat([shard[name] for shard in shards]).to(device)
            for name in shards[0].keys() - {"inputs"}
        }
        # Filled in place, since a concatenation would need twice the memory.
        inputs = shards[0]["inputs"].new_empty(
            len(tensors["labels"]), shards[0]["inputs"].shape[1], device=device
        )
        for part, shard in zip(inputs.split([len(shard["labels"]) for shard in shards]), shards, strict=True):
            part.copy_(shard["inputs"])
        return cls(pd.concat(tables, ignore_index=True), inputs, **tensors)

    def __post_init__(self):
        self.device = self.inputs.device
        self.starts = self.lengths.cumsum(0) - self.lengths
        self.row_indices = torch.repeat_interleave(self.lengths)
        self.folds = self.to_tensor(self.rows.fold)
        rows = self.rows
        rows["is_learnable"] = rows.hallucinated.notna() & rows.reindex(columns=["is_known"]).is_known.ne(
            False
        )
        # Sets of rows whose error rate differs from that of the balanced pairs.
        is_natural = rows.source.isin(["ragtruth", "own answers"])
        rows["stratum"] = pd.factorize(rows.task.where(is_natural, ""))[0]

    def to_tensor(self, column):
        return torch.tensor(np.asarray(column), device=self.device)

    def select_tokens(self, row_indices):
        """Return the indices of these answers' tokens, and each token's index in `row_indices`."""
        lengths = self.lengths[row_indices]
        answers = torch.repeat_interleave(lengths)
        shifts = self.starts[row_indices] - (lengths.cumsum(0) - lengths)
        return torch.arange(len(answers), device=self.device) + shifts[answers], answers

    def create_features(self, model, row_indices, signals):
        """Return these answers' `Examples` and `Features`, without a forward pass."""
        examples = to_examples(self.rows.iloc[row_indices])
        texts = model.encode_many(examples)
        inputs = self.inputs[self.select_tokens(self.to_tensor(row_indices))[0]].cpu()
        widths = {"resid_post": model.d_model, "overlap": MAX_NGRAM + 1}
        columns = {
            Column(signal, None).get_tensor_name(layer): widths.get(signal.kind, model.n_heads)
            for signal in signals
            for layer in signal.get_layers(model.architecture)
        }
        shard = FeatureCache().add(
            texts, dict(zip(columns, inputs.split(list(columns.values()), 1), strict=True))
        )
        return examples, Features(
            texts, model.architecture, [[(shard, index)] for index in range(len(texts))]
        )


def _label_tokens(row, text):
    if row.hallucinated == 0 or row.spans == "null":
        return np.full(text.answer_length, CLEAN if row.hallucinated == 0 else UNKNOWN, np.int8)
    starts, ends = text.offsets.T
    spans = json.loads(row.spans)
    # A planted error may show only in the words after it, so those are not known to be clean.
    is_unknown = (ends > min(spans)[0]) & (row.source != "ragtruth")
    labels = np.where(is_unknown, UNKNOWN, CLEAN).astype(np.int8)
    for (start, end), kind in zip(spans, json.loads(row.span_kinds), strict=True):
        labels[(ends > start) & (starts < end)] = CONTRADICTION if kind == "contradiction" else UNSUPPORTED
    return labels
