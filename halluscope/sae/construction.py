"""Builds a frozen inference SAE from a SAE-Lens config and weights."""

import copy
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import torch
from torch import Tensor
lazy from sae_lens import SAE

from halluscope.errors import InputError

PRUNED_TOPK = "halluscope_pruned_topk"
# Each of these encodes tokens independently, and reconstructs its own input.
SUPPORTED_ARCHITECTURES = (
    "standard", "gated", "jumprelu", "topk", "abstopk", "matching_pursuit", "befond", "topk_bsf",
    "jumprelu_bsf",
)  # fmt: skip


def validate_architecture(config: dict[str, Any]) -> None:
    architecture, output_hook = config["architecture"], config.get("metadata", {}).get("hook_name_out")
    if "transcoder" in architecture or output_hook:
        reason = "it is a transcoder, which predicts another activation and does not reconstruct its input"
    elif architecture == "temporal":
        reason = "a temporal SAE encodes whole sequences, not single tokens"
    elif architecture not in (*SUPPORTED_ARCHITECTURES, PRUNED_TOPK):
        reason = f"the supported architectures are {', '.join(SUPPORTED_ARCHITECTURES)}"
    else:
        return
    raise InputError(f"Cannot use a dictionary with architecture {architecture!r}: {reason}.")


def split_metadata(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A config to construct the SAE with, and the metadata to pass to `finalize_sae`.

    `model_from_pretrained_kwargs` asks SAE-Lens's caller to process the model's weights. `Dictionary` applies
    the equivalent preprocessing, so the constructor does not receive it.
    """
    validate_architecture(config)
    metadata = copy.deepcopy(config.get("metadata", {}))
    return config | {"metadata": metadata | {"model_from_pretrained_kwargs": None}}, metadata


def build_sae(config: dict[str, Any], weights: dict[str, Tensor]) -> Any:
    """The SAE shares `weights`. It is constructed on the meta device, which draws no random numbers."""
    config, metadata = split_metadata(config)
    sae = SAE.from_dict(config | {"device": "meta", "reshape_activations": "none"})
    sae.cfg.reshape_activations = config["reshape_activations"]
    sae.load_state_dict({name: weight.contiguous() for name, weight in weights.items()}, assign=True)
    return finalize_sae(sae, metadata)


def finalize_sae(sae: Any, metadata: dict[str, Any]) -> Any:
    """Freeze `sae` in float32, with concatenated heads as its `hook_z` input, and set its metadata."""
    for key, value in metadata.items():
        sae.cfg.metadata[key] = strip_absolute_paths(value)
    sae.turn_off_forward_pass_hook_z_reshaping()
    return sae.to(torch.float32).eval().requires_grad_(False)


def strip_absolute_paths(value: Any) -> Any:
    """Replace each absolute path in a JSON value by its last component, so that it is safe to share."""
    if isinstance(value, dict):
        return {key: strip_absolute_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(strip_absolute_paths, value))
    paths = (PurePosixPath(value), PureWindowsPath(value)) if isinstance(value, str) else ()
    return next((path.name for path in paths if path.is_absolute()), value)
