"""Trains a dictionary at the layer that best separates the training answers' classes."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from halluscope.data import Example, Examples, load_examples
from halluscope.errors import InputError
from halluscope.model import Feature, HookedModel, Mean, Signal, resolve_layers, to_hooked_model
from halluscope.probes.base import TrainingSet, get_middle_layers
from halluscope.probes.linear import compute_layer_aurocs
from halluscope.sae import Dictionary
from halluscope.sae.training import train_dictionary
from halluscope.sae.validation import require_integer

_EXTRA_TEXT_PROMPT = "Write something."  # each chunk of extra text is encoded as an answer to this
_CHUNK_CHARACTERS = 500
_MAX_MEMORY_BYTES = 2**30  # of one layer's activations; more are streamed from a temporary directory


def train_sae(
    model: Any,
    examples: Any,
    *,
    text: Sequence[str] = (),
    layer: int | None = None,
    latents: int | None = None,
    k: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
) -> Dictionary:
    """Train a JumpReLU dictionary on the `resid_post` of answer tokens, which need not fit in memory.

    Args:
        model: A `HookedModel`, or anything that constructs one.
        examples: Training examples. Do not include test examples.
        text: Additional unlabeled documents.
        layer: The default is the middle layer that best separates the classes, or without labels the layer
            at 60% of the depth.
        latents: The dictionary size. The default is one latent for every 20 tokens, from 256 to 4 × d_model.
        k: The mean number of active latents per token. The default is at most 24.
        steps: Optimizer steps. The default is ten epochs within 100 to 800 steps, and at least one epoch.
        seed: Seeds the initialization and the batches.
        out: A new or empty directory to save the dictionary to, in SAE-Lens's format.
    """
    for name, value in {"latents": latents, "k": k, "steps": steps}.items():
        require_integer(name, value, minimum=1, optional=True)
    output_directory = None if out is None else Path(out).expanduser()
    if output_directory and (output_directory.is_file() or any(output_directory.glob("*"))):
        raise InputError(f"out must be a new or empty directory, but {output_directory} is not empty.")
    examples, model = load_examples(examples), to_hooked_model(model)
    documents = [text] if isinstance(text, str) else text
    chunks = [*textwrap.wrap(document, _CHUNK_CHARACTERS) for document in documents]
    texts = model.encode_many(examples + Examples(Example(_EXTRA_TEXT_PROMPT, chunk) for chunk in chunks))
    byte_count = 4 * model.d_model * sum(tokens.answer_length for tokens in texts)
    part_count = 1 + byte_count // _MAX_MEMORY_BYTES
    # The layer is selected on a sample that fits in memory.
    sample = examples[examples.question_ids % part_count == 0]
    if layer is None and {0, 1} <= set(sample.labels):
        labeled = sample.select_labelled()
        features = model.extract(labeled, get_candidate_features(model))
        layer = select_best_layer(TrainingSet(model, labeled, features, labeled.folds(seed=seed)))
    layer = model.n_layers * 6 // 10 if layer is None else resolve_layers([layer], model.n_layers)[0]
    with TemporaryDirectory(prefix="halluscope-") as cache:
        feature = Feature(Signal("resid_post", [layer]), None)
        features = model.read(texts, [feature], cache=cache if part_count > 1 else None)
        dictionary = train_dictionary(model, features, layer, latents=latents, k=k, steps=steps, seed=seed)
    if output_directory:
        dictionary.save(output_directory)
    return dictionary


def get_candidate_features(model: HookedModel) -> list[Feature]:
    """The inputs of `select_best_layer`, and the token activations of every layer that it can return."""
    signal = Signal("resid_post", get_middle_layers(model))
    return [Feature(signal, Mean()), Feature(signal, None)]


def select_best_layer(data: TrainingSet) -> int:
    """The middle layer whose mean residual has the highest out-of-fold AUROC."""
    layers = get_middle_layers(data.model)
    return layers[int(np.argmax(compute_layer_aurocs(data, layers)))]
