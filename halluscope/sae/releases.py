"""Finds pretrained dictionaries: the shipped ones, and those in SAE-Lens's registry."""

import re
from pathlib import Path
from typing import Any

lazy from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

from halluscope.errors import InputError
from halluscope.model import HookedModel
from halluscope.pretrained import find_pretrained_directory
from halluscope.progress import show_activity

GENERAL_RELEASE = "general"
_UNSUPPORTED_KINDS = ("transcoder", "crosscoder", "temporal")
# The parts of a model's name that distinguish fine-tunes, revisions and mirrors of one base model.
_VARIANT_PATTERN = re.compile(r"^meta-|(-(it|instruct|chat|thinking|pt|base|small|hf|v\d+\.\d+|\d{4}))+$")


@show_activity("Loading SAE-Lens")
def pretrained_releases(model: HookedModel | str) -> list[str]:
    """The shipped "general" dictionary of a model, then SAE-Lens's releases for it or its base model.

    Args:
        model: A model, or its name.
    """
    name = model if isinstance(model, str) else model.name
    releases = [
        release
        for release, entry in get_pretrained_saes_directory().items()
        if _get_base_model_name(entry.model) == _get_base_model_name(name)
        and not _find_unsupported_kind(entry)
    ]
    return [GENERAL_RELEASE, *releases] if find_general_dictionary(name) else releases


def find_general_dictionary(model_name: str) -> Path | None:
    """The SAE-Lens directory of the shipped dictionary, which is stored once, inside the shipped detector."""
    directory = find_pretrained_directory(model_name)
    return directory and next(directory.glob("state-*/dictionary-0"), None)


def validate_release(release: str) -> None:
    """Reject a registered release of an unsupported kind before it is downloaded."""
    entry = get_pretrained_saes_directory().get(release)
    if entry and (kind := _find_unsupported_kind(entry)):
        raise InputError(
            f"The release {release!r} holds {kind} dictionaries, which are not supported. "
            f"Supported releases for its model: {', '.join(pretrained_releases(entry.model)) or 'none'}."
        )


def _find_unsupported_kind(entry: Any) -> str | None:
    description = f"{entry.release} {entry.conversion_func}"
    return next((kind for kind in _UNSUPPORTED_KINDS if kind in description), None)


def _get_base_model_name(name: str) -> str:
    return _VARIANT_PATTERN.sub("", name.rstrip("/").split("/")[-1].lower())
