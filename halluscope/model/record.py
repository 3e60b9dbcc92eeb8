"""The record of a model that a saved detector holds, and the check against it."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.linalg import norm

from halluscope.data import Example
from halluscope.errors import InputError, ModelMismatchError
from halluscope.model import weights
from halluscope.model.engine.backend import Backend
from halluscope.model.hooked_model import HookedModel
from halluscope.model.loading import DTYPES, get_default_dtype, resolve_device
from halluscope.model.signals import Feature, Mean, Signal
from halluscope.model.tokens import Tokens

_SAMPLED_UNITS = 16
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 2e-3, 0.15  # relative, on the activations of one text
# Its ids differ under another tokenizer or template.
_REFERENCE_INPUT = Example("Is it 4°C?", "No, it's 12.", "It is 12.")
_MISMATCH_MESSAGES = {
    "processing": "its weights are {}, not {}",
    "template": "its template is {!r}, not {!r}",
    "system": "its system prompt is {!r}, not {!r}",
    "specimen": "its tokenizer or chat template differs",
}


def create_model_record(model: HookedModel, directory: Path, fingerprint: Any = None) -> dict[str, Any]:
    """Return JSON values that identify `model`, for a detector that is saved in `directory`.

    Without a `fingerprint`, computing one takes a forward pass.
    """
    is_local = Path(model.name).is_absolute()
    return {
        "name": Path(model.name).name if is_local else model.name,
        "path": _get_portable_path(Path(model.name), directory) if is_local and model.is_reloadable else None,
        "revision": model.revision,
        "reloadable": model.is_reloadable,
        "dtype": str(model.dtype).removeprefix("torch."),
        "native": get_default_dtype(model.dtype, model.device) == model.dtype,
        "prompt_version": model.prompt_encoder.version,
        **_describe_inputs(model),
        "fingerprint": fingerprint or compute_model_fingerprint(model),
    }


def load_matching_model(
    record: dict[str, Any], directory: Path, model: Any, options: dict[str, Any]
) -> HookedModel:
    """Return the model that `record` describes, and raise if it differs in anything but dtype and device.

    Args:
        directory: Where the detector is saved.
        model: A model or a name to use in place of the recorded name, or None.
        options: Options for `HookedModel`. Those that are None are ignored.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if not isinstance(model, HookedModel):
        if model is None:
            model, options = _locate_model(record, directory), {"revision": record["revision"], **options}
        if isinstance(model, str | Path):
            dtype, device = DTYPES.get(record["dtype"]), resolve_device(options.get("device"))
            options.setdefault("dtype", get_default_dtype(dtype, device) if record["native"] else dtype)
        model = HookedModel(model, template=record["template"], system=record["system"], **options)
    elif options:
        raise InputError(f"{', '.join(options)} cannot be changed on a model that is already loaded.")
    if record["prompt_version"] != model.prompt_encoder.version:
        model = model.with_prompt_version(record["prompt_version"])
    if differences := _compare_with_record(model, record):
        raise ModelMismatchError(
            f"The detector was fitted on {record['name']}, and the model {model.name} does not match: "
            f"{'; '.join(differences)}. Pass the right one as model=, or fit again."
        )
    return model


def _describe_inputs(model: HookedModel) -> dict[str, Any]:
    return {
        "template": model.template,
        "system": model.prompt_encoder.system,
        "processing": "processed" if model.backend.is_processed else "raw",
        "specimen": _encode_reference_input(model).ids.tolist(),
    }


def _compare_with_record(model: HookedModel, record: dict[str, Any]) -> list[str]:
    actual, fingerprint = _describe_inputs(model), record["fingerprint"]
    keys = [key for key in _MISMATCH_MESSAGES if actual[key] != record[key]]
    if keys or fingerprint is None:  # without one, the caller compares the weights
        return [_MISMATCH_MESSAGES[key].format(actual[key], record[key]) for key in keys]
    return find_model_differences(model, fingerprint)


def _encode_reference_input(model: HookedModel) -> Tokens:
    return model.prompt_encoder.encode([_REFERENCE_INPUT])[0]


def _get_portable_path(path: Path, directory: Path) -> str:
    """An absolute path would reveal the user's name to whoever receives the detector."""
    if path.is_relative_to(Path.home()):
        return ("~" / path.relative_to(Path.home())).as_posix()
    return Path(os.path.relpath(path, directory.expanduser().resolve())).as_posix()


def _locate_model(record: dict[str, Any], directory: Path) -> str | Path:
    if not record["reloadable"]:
        raise InputError(
            f"The detector was fitted on a model in memory, {record['name']}. Pass it as model=."
        )
    if not record["path"]:
        return record["name"]
    path = (directory.expanduser().resolve() / Path(record["path"]).expanduser()).resolve()
    if not path.is_dir():
        raise InputError(f"The detector's model is not at {path}. Pass its directory as model= (--model).")
    return path


def compute_model_fingerprint(model: HookedModel) -> dict[str, Any]:
    """Return JSON values by which `find_model_differences` recognizes `model` in any dtype."""
    backend = model.backend
    dtypes = [name for name, dtype in DTYPES.items() if backend.dtype in (dtype, torch.float32)]
    return {
        **_describe_structure(backend),
        "checksums": {name: _checksum_weights(backend.root, DTYPES[name]) for name in dtypes},
        "activations": _sample_activations(model).tolist(),
    }


def find_model_differences(model: HookedModel, expected: dict[str, Any]) -> list[str]:
    """Describe how `model` differs from the one that gave the fingerprint `expected`."""
    backend = model.backend
    actual, differences = _describe_structure(backend), []
    common_keys = actual["settings"].keys() & expected["settings"].keys()
    if keys := sorted(key for key in common_keys if actual["settings"][key] != expected["settings"][key]):
        differences.append(f"its configuration differs in {', '.join(keys)}")
    if actual["adapters"] != expected["adapters"]:
        return ["its weights differ, in the active adapter", *differences]
    # Two copies of one checkpoint are equal bit for bit at the lower of their precisions.
    checksums = expected["checksums"]
    comparable = [name for name in checksums if backend.dtype in (DTYPES[name], torch.float32)]
    if comparable and actual["shapes"] == expected["shapes"]:
        is_equal = _checksum_weights(backend.root, DTYPES[comparable[0]]) == checksums[comparable[0]]
    else:  # the weights are laid out in another way, or both precisions have 16 bits
        tolerance = _FLOAT32_TOLERANCE if "float32" in comparable else _HALF_TOLERANCE
        values, reference = _sample_activations(model), np.array(expected["activations"])
        limits = tolerance * norm(reference, axis=1)
        is_equal = values.shape == reference.shape and np.all(norm(values - reference, axis=1) <= limits)
    return differences if is_equal else ["its weights differ", *differences]


def _describe_structure(backend: Backend) -> dict[str, Any]:
    settings = {} if backend.config is None else backend.config.get_text_config().to_dict()
    return {
        "settings": weights.select_settings(settings),
        "adapters": weights.get_adapter_scalings(backend.root),
        "shapes": weights.hash_json([list(tensor.shape) for tensor in weights.iterate_tensors(backend.root)]),
    }


def _checksum_weights(root: torch.nn.Module, dtype: torch.dtype) -> str:
    checksums = [weights.compute_checksum(tensor, dtype).hex() for tensor in weights.iterate_tensors(root)]
    return weights.hash_json(checksums)


def _sample_activations(model: HookedModel) -> Float[np.ndarray, "row unit"]:
    """Random projections of a text's residual stream and logits, which no weight layout affects."""
    backend, features = model.backend, [Feature(Signal(kind), Mean()) for kind in ("resid_post", "final")]
    extracted = model.read([_encode_reference_input(model)], features, keep=False)
    resid, final = (extracted[feature][0] for feature in features)
    is_fused = set(backend.select_layout([1]).values()) == {"fused"}
    with torch.no_grad():
        log_probs = backend.compute_logits(final.to(backend.device, backend.dtype), is_fused).float().cpu()
    rows = [*resid, log_probs[0] - log_probs.mean()]
    return np.stack([_project(row.numpy()) for row in rows])


def _project(vector: Float[np.ndarray, " unit"]) -> Float[np.ndarray, " sample"]:
    bits = np.frombuffer(hashlib.shake_128(b"halluscope").digest(len(vector) * _SAMPLED_UNITS // 8), np.uint8)
    return vector @ (2.0 * np.unpackbits(bits).reshape(len(vector), _SAMPLED_UNITS) - 1)
