"""Parses a SAE-Lens config's architecture and hook name, and builds a frozen inference SAE from it."""

import copy
import re
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import torch
from torch import Tensor
lazy from sae_lens import SAE

from halluscope.errors import InputError
from halluscope.model.hooks import HOOK_NAMES

PRUNED_TOPK = "halluscope_pruned_topk"
# Each of these encodes tokens independently, and reconstructs its own input.
SUPPORTED_ARCHITECTURES = (
    "standard", "gated", "jumprelu", "topk", "abstopk", "matching_pursuit", "befond", "topk_bsf",
    "jumprelu_bsf",
)  # fmt: skip
# A TransformerLens hook name, or the path of a `transformers` module whose output is read.
_HOOK_PATTERN = re.compile(r"(?:\w+\.)*?(?:blocks|layers|h)\.(?P<layer>\d+)(?:\.(?P<suffix>.+))?")
# With post-sublayer norms (Gemma 2), these precede the norm, and hook_mlp_out and hook_attn_out follow it.
_MODULE_OUTPUT_KINDS = {
    **dict.fromkeys(["mlp", "mlp.hook_out"], "mlp_out"),
    **dict.fromkeys(["attn", "self_attn", "attention", "attn.hook_out"], "attn_out"),
}
_KINDS_BY_SUFFIX = {
    **{f"hook_{kind}": kind for kind in ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")},
    **dict.fromkeys(["attn.hook_z", "hook_z", "attn.o.hook_in"], "z"),
    **dict.fromkeys(["hook_out", None], "resid_post"),
    "hook_in": "resid_pre",
    "mlp.hook_in": "mlp_in",
    **_MODULE_OUTPUT_KINDS,
}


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


def parse_hook_name(hook_name: str | None) -> tuple[str, int]:
    """Return the signal kind and the layer index."""
    match = _HOOK_PATTERN.fullmatch(hook_name or "")
    if not match or _KINDS_BY_SUFFIX.get(match["suffix"]) not in HOOK_NAMES:
        raise InputError(
            f"The dictionary's hook_name is {hook_name!r}. It must be a block's residual stream, MLP input "
            "or output, attention output or hook_z, such as 'blocks.6.hook_resid_post'."
        )
    return _KINDS_BY_SUFFIX[match["suffix"]], int(match["layer"])


def is_module_output(hook_name: str) -> bool:
    """Whether the hook is the output of the MLP or attention module itself, before any post-sublayer norm."""
    match = _HOOK_PATTERN.fullmatch(hook_name)
    return match is not None and match["suffix"] in _MODULE_OUTPUT_KINDS
