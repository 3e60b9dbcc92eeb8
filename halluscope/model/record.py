"""The record of a model that a saved detector holds, and the check against it."""

import os
from pathlib import Path
from typing import Any

from halluscope.data import Example
from halluscope.errors import InputError, ModelMismatchError
from halluscope.model.fingerprint import compute_fingerprint, find_differences, matches_format_1_samples
from halluscope.model.hooked_model import HookedModel
from halluscope.model.loading import DTYPES, get_default_dtype, resolve_device
from halluscope.model.tokens import Tokens

# Its ids differ under another tokenizer or template.
_REFERENCE_INPUT = Example("Is it 4°C?", "No, it's 12.", "It is 12.")


def compute_model_fingerprint(model: HookedModel) -> dict[str, Any]:
    """Return JSON values by which `find_model_differences` recognizes `model` in any dtype."""
    return compute_fingerprint(model.backend, _encode_reference_input(model))


def find_model_differences(model: HookedModel, fingerprint: dict[str, Any] | list[float]) -> list[str]:
    """Describe how `model` differs from the one that gave `fingerprint`, which is a list in format 1."""
    if isinstance(fingerprint, list):
        return [] if matches_format_1_samples(model.backend, fingerprint) else ["its weights differ"]
    return find_differences(model.backend, _encode_reference_input(model), fingerprint)


def create_model_record(model: HookedModel, directory: Path, fingerprint: Any = None) -> dict[str, Any]:
    """Return JSON values that identify `model`, for a detector that is saved in `directory`.

    Args:
        fingerprint: The model's, if it is known. Computing it takes a forward pass.
    """
    is_local = Path(model.name).is_absolute()
    return {
        "name": Path(model.name).name if is_local else model.name,
        "path": _get_portable_path(Path(model.name), directory) if is_local and model.is_reloadable else None,
        "revision": model.revision,
        "reloadable": model.is_reloadable,
        "dtype": str(model.dtype).removeprefix("torch."),
        "native": get_default_dtype(model.dtype, model.device) == model.dtype,
        "template": model.template,
        "system": model.prompt_encoder.system,
        "prompt_version": model.prompt_encoder.version,
        "processing": "processed" if model.backend.is_processed else "raw",
        "specimen": _encode_reference_input(model).ids.tolist(),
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


def _compare_with_record(model: HookedModel, record: dict[str, Any]) -> list[str]:
    actual = {
        "processing": "processed" if model.backend.is_processed else "raw",
        "template": model.template,
        "system": model.prompt_encoder.system,
    }
    messages = {
        "processing": "its weights are {}, not {}",
        "template": "its template is {!r}, not {!r}",
        "system": "its system prompt is {!r}, not {!r}",
    }
    differences = [
        messages[key].format(value, record[key]) for key, value in actual.items() if value != record[key]
    ]
    if _encode_reference_input(model).ids.tolist() != record["specimen"]:
        differences.append("its tokenizer or chat template differs")
    return differences or find_model_differences(model, record["fingerprint"])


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
