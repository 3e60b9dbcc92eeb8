"""Converts a fitted detector to and from a checkpoint."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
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
from halluscope.serialization.checkpoint import check_destination, load_checkpoint, save_checkpoint
from halluscope.serialization.codec import hash_state
from halluscope.serialization.migrations import migrate_model_record, migrate_probes, migrate_state

_MODEL_LOCATION_KEYS = ("name", "path", "revision", "reloadable")


@show_activity("Saving")
def save_detector(
    detector: FittedDetector, path: str | Path, *, auto_window: bool, overwrite: bool, include_examples: bool
) -> None:
    directory = check_destination(path, overwrite)
    detector.check_model()
    state = detector.state if include_examples else _remove_training_text(detector.state)
    checkpoint = {
        "model": create_model_record(detector.model, directory, detector.signature.fingerprint),
        "settings": detector.settings,
        "auto_window": auto_window,
        **state.state_dict(),
    }
    save_checkpoint(directory, checkpoint, overwrite)


@show_activity("Loading the detector")
@torch.inference_mode(False)  # Attribution differentiates through the loaded tensors.
def load_detector(
    path: str | Path, model: Any, custom_classes: Sequence[type[Probe]], options: dict[str, Any]
) -> tuple[FittedDetector, bool]:
    """Return the detector on a matching model, and its `auto_window` setting."""
    version, checkpoint = load_checkpoint(path)
    model = load_matching_model(migrate_model_record(checkpoint), Path(path).expanduser(), model, options)
    checkpoint = migrate_state(checkpoint, version, model.n_layers)
    state = DetectorState.from_state_dict(checkpoint, custom_classes)
    for probe in state.probes.values():
        if isinstance(probe, DeviceMovable):
            probe.move_to_device(model.device)
    signature = ModelSignature(model, checkpoint["model"]["fingerprint"])
    return FittedDetector(model, state, signature, **checkpoint["settings"]), checkpoint["auto_window"]


def load_red_flags(path: str | Path, k: int, direction: Direction, by: str) -> pd.DataFrame:
    """Read a checkpoint's red flags without loading the model or SAE-Lens."""
    version, checkpoint = load_checkpoint(path, load_dictionaries=False)
    entries = [entry for entry in migrate_probes(checkpoint, version) if entry["kind"] in PROBE_REGISTRY]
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
