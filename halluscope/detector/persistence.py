"""Converts a fitted detector to and from a checkpoint."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch

from halluscope.detector.detector import DetectorState, FittedDetector, ModelSignature
from halluscope.model.record import create_model_record, load_matching_model
from halluscope.probes import Probe
from halluscope.probes.protocols import (
    DeviceMovable,
    RedFlagSource,
    TrainingTextHolder,
    find_probe,
    require_probe,
)
from halluscope.probes.registry import PROBE_REGISTRY, restore_probe
from halluscope.progress import show_activity
from halluscope.red_flags import Direction
from halluscope.serialization import migrations
from halluscope.serialization.checkpoint import check_destination, load_checkpoint, save_checkpoint
from halluscope.serialization.codec import hash_state
from halluscope.serialization.hub import locate_checkpoint, upload_checkpoint

_MODEL_LOCATION_KEYS = ("name", "path", "revision", "reloadable")
_MODEL_CARD = """---
library_name: halluscope
tags: [hallucination-detection]
---
# A hallucination detector for {model}

It reads the activations of {model}, and estimates the probability that an answer is hallucinated.

```python
import halluscope as hs

detector = hs.Detector.load({arguments})
detector.score("What is the capital of Peru?", "It is Oslo.").decision
```

It has the probes {probes}, and was fitted on {question_count:,} questions.
Input that no calibration group covers, or whose group is at chance, is out of distribution.

{groups}
"""


@show_activity("Saving")
def save_detector(
    detector: FittedDetector, path: str | Path, overwrite: bool, include_examples: bool
) -> None:
    directory = check_destination(path, overwrite)
    save_checkpoint(directory, _create_checkpoint(detector, directory, include_examples), overwrite)


@show_activity("Uploading")
def push_detector(detector: FittedDetector, repo_id: str, private: bool) -> str:
    with TemporaryDirectory(prefix="halluscope-") as name:
        checkpoint = _create_checkpoint(detector, directory := Path(name), include_examples=False)
        record = checkpoint["model"]
        if record["path"]:  # It is private, and valid only on this machine.
            record |= {"path": None, "reloadable": False}
        save_checkpoint(directory, checkpoint)
        card = _MODEL_CARD.format(
            model=record["name"],
            arguments=f'"{repo_id}"' if record["reloadable"] else f'"{repo_id}", model=model',
            probes=", ".join(f"`{probe_name}`" for probe_name in detector.probes),
            question_count=detector.state.provenance.question_count,
            groups="\n".join(
                f"- Group *{group_name}*: held-out AUROC {f'{group.auroc:.3f}' if group.auroc else 'unknown'}"
                for group_name, group in detector.risk_model.groups.items()
            ),
        )
        (directory / "README.md").write_text(card)
        return upload_checkpoint(directory, repo_id, private)


def _create_checkpoint(detector: FittedDetector, directory: Path, include_examples: bool) -> dict[str, Any]:
    detector.check_model()
    state = detector.state if include_examples else _remove_training_text(detector.state)
    record = create_model_record(detector.model, directory, detector.signature.fingerprint)
    header = {"model": record, "settings": detector.settings, "auto_window": detector.auto_window}
    return header | state.state_dict()


@show_activity("Loading the detector")
@torch.inference_mode(False)  # Attribution differentiates through the loaded tensors.
def load_detector(
    path: str | Path, model: Any, custom_classes: Sequence[type[Probe]], options: dict[str, Any]
) -> FittedDetector:
    directory = locate_checkpoint(path, model)
    version, checkpoint = load_checkpoint(directory)
    model = load_matching_model(migrations.migrate_model_record(checkpoint), directory, model, options)
    migrations.check_format_1_weights(model, checkpoint["model"])
    checkpoint = migrations.migrate_state(checkpoint, version, model.n_layers)
    state = DetectorState.from_state_dict(checkpoint, custom_classes)
    for probe in state.probes.values():
        if isinstance(probe, DeviceMovable):
            probe.move_to_device(model.device)
    signature = ModelSignature(model, checkpoint["model"]["fingerprint"])
    settings = checkpoint["settings"] | {"auto_window": checkpoint["auto_window"]}
    return FittedDetector(model, state, signature, **settings)


def load_red_flags(path: str | Path, k: int, direction: Direction, by: str) -> pd.DataFrame:
    """Read a checkpoint's red flags without loading the model or SAE-Lens."""
    version, checkpoint = load_checkpoint(path, load_dictionaries=False)
    entries = [
        entry for entry in migrations.migrate_probes(checkpoint, version) if entry["kind"] in PROBE_REGISTRY
    ]
    probes = {entry["name"]: restore_probe(entry) for entry in entries}
    probe: RedFlagSource = require_probe(find_probe(probes, RedFlagSource), "sae")
    return probe.get_red_flags(k, direction, by)


def compute_identity(detector: FittedDetector) -> str:
    """A hash of the state, the settings and the model, independent of where any of them is stored."""
    record: Mapping[str, Any] = create_model_record(detector.model, Path.cwd())
    model = {key: value for key, value in record.items() if key not in _MODEL_LOCATION_KEYS}
    del model["fingerprint"]["activations"]  # Their rounding depends on the hardware.
    return hash_state([model, detector.settings, _remove_training_text(detector.state).state_dict()])


def _remove_training_text(state: DetectorState) -> DetectorState:
    probes = {
        name: probe.without_training_text() if isinstance(probe, TrainingTextHolder) else probe
        for name, probe in state.probes.items()
    }
    return copy.replace(state, probes=probes)
