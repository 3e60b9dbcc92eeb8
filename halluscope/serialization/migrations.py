"""Converts earlier checkpoint formats to the current one.

The formulas here are frozen copies of the old format's defaults. They must not follow the current ones.
"""

import hashlib
from typing import Any

import numpy as np
import torch

from halluscope.data import Example
from halluscope.evaluation.baselines import convert_format_1_state

type StateDict = dict[str, Any]

_KINDS = {
    "CentroidProbe": "centroid",
    "LookbackProbe": "lookback",
    "SAEProbe": "sae",
    "LinearProbe": "linear",
    "LikelihoodProbe": "likelihood",
    "SteeringProbe": "steering",
    "WindowProbe": "window",
}
# Format 1 records only a class name, so a custom subclass of a built-in probe is recognized by attributes.
_SIGNATURES = {
    "centroid": {"layers", "whiten", "truthful", "hallucinated"},
    "linear": {"layers", "picked", "by_layer", "weight"},
    "lookback": {"heads", "weight", "penalty"},
    "sae": {"dictionaries", "watched", "usual", "weight"},
    "steering": {"vector", "centroids", "curve", "kappa"},
    "window": {"width", "smoothed", "alone", "weight"},
}
_RENAMED_ATTRIBUTES: dict[str, dict[str, str]] = {
    "linear": {"picked": "mean_layers"},
    "sae": {"given": "has_pretrained_sae", "watched": "monitored_flags", "usual": "truthful_quantiles"},
    "window": {"smoothed": "smoothed_platt", "alone": "token_platt", "threshold": "span_threshold"},
}


def migrate_encoding(manifest: StateDict, version: int) -> StateDict:
    """Return the manifest's encoded state dict, with the current codec's tags."""
    if version > 1:
        return manifest["detector"]
    return {
        "model": manifest["model"],
        "settings": manifest["settings"],
        "fitted": _convert_tags(manifest["fitted"])["attributes"],
    }


def migrate_probes(state: StateDict, version: int) -> list[StateDict]:
    """Return the probe entries. Those of format 1 lack their layers, which depend on the model."""
    if version > 1:
        return state["probes"]
    entries = []
    for name, probe in state["fitted"]["probes"].items():
        renamed = _RENAMED_ATTRIBUTES.get(_detect_base_kind(probe["attributes"]), {})
        attributes = {renamed.get(key, key): value for key, value in probe["attributes"].items()}
        if "smoothed_platt" in attributes:  # A window probe, whose weights for `overlap` are zero.
            weight = attributes["weight"]
            zeros = {"unmatched": torch.zeros(1, 8), "unmatched_resid_post": 0 * weight["resid_post"]}
            attributes["weight"] = weight | zeros
        kind = _KINDS.get(probe["class"], probe["class"])
        entries.append({"name": name, "kind": kind, "config": {}, "state": attributes})
    return entries


def migrate_state(state: StateDict, version: int, layer_count: int) -> StateDict:
    """Return the state dict in the current format. `layer_count` is that of the detector's model."""
    if version > 1:
        return state
    fitted, settings = state["fitted"], dict(state["settings"])
    calibration, ood = fitted["calibration"]["attributes"], fitted["familiarity"]["attributes"]
    auto_window = settings.pop("automatic")
    return {
        "settings": settings,
        "auto_window": auto_window,
        "probes": [
            entry | {"config": _resolve_config(probe["attributes"], layer_count)}
            for entry, probe in zip(migrate_probes(state, version), fitted["probes"].values(), strict=True)
        ],
        "calibration": {
            **{key: calibration[key] for key in ("weights", "means", "slope", "intercept")},
            "base_rate": calibration["rate"],
            "truthful_evidence": calibration["truthful"],
            "interpolated_rate": settings["false_alarm_rate"],
        },
        "ood_detector": {
            "layer": layer_count // 2,
            "mean": ood["centre"],
            "std": ood["spread"],
            "components": ood["axes"],
            "variances": ood["variances"],
            "noise_variance": ood["noise"],
            "threshold": ood["limit"],
        },
        "baselines": convert_format_1_state(fitted["baselines"]["attributes"]),
        "provenance": {
            "question_count": len(fitted["seen"]),
            "split_rule": "Training questions are matched by their exact text, passage and history.",
            "training_keys": [],
            "format_1_keys": fitted["seen"],
        },
        "feature_means": fitted["centres"],
        "position_threshold": fitted["position_threshold"],
        "requires_context": False,  # Format 1 does not record it.
        "peak_evidence": fitted["peaks"],
        **dict.fromkeys(["scripts", "prompt_scorer", "fixed_threshold"]),
    }


def compute_format_1_keys(example: Example) -> set[str]:
    """Format 1's question hash of the example, as it is and with the question's whitespace collapsed."""
    history = tuple(map(tuple, example.history))
    questions = example.question, " ".join(example.question.split())
    return {
        hashlib.blake2b(repr((question, example.context, history)).encode(), digest_size=8).hexdigest()
        for question in questions
    }


def _convert_tags(value: Any) -> Any:
    match value:
        case list():
            return list(map(_convert_tags, value))
        case {"object": [class_name, attributes]}:
            return {"class": class_name, "attributes": {k: _convert_tags(v) for k, v in attributes.items()}}
        case {"dictionary": [index, name, centered]}:
            return {"$dictionary": [index, {"name": name, "centered": centered}]}
        case dict():
            return {f"${tag}": _convert_tags(body) for tag, body in value.items()}
    return value


def _detect_base_kind(attributes: StateDict) -> str:
    return next((kind for kind, keys in _SIGNATURES.items() if keys <= attributes.keys()), "")


def _resolve_config(attributes: StateDict, layer_count: int) -> StateDict:
    """The settings that format 1 left implicit, such as layers that it derived from the depth."""
    match _detect_base_kind(attributes):
        case "centroid":
            return {"pooled_layers": attributes["layers"] or list(range(layer_count)[-4:])}
        case "linear":
            first = round(0.4 * layer_count)
            last = max(first, round(0.8 * layer_count) - 1)
            band = np.unique(np.linspace(first, last, 12).round()).astype(int).tolist()
            return {"band_layers": attributes["layers"] or band}
        case "window":
            return {
                "layers": [layer_count * 6 // 10],
                "lookback_layers": list(range(layer_count)),
                "smoothing_widths": [attributes["width"]],
                "temperature": 0,
                "requires_context": False,
            }
        case "lookback":
            return {"lookback_layers": list(range(layer_count))}
    return {}
