"""Queries SAE-Lens's registry of pretrained releases."""

import re
from typing import Any

lazy from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

from halluscope.errors import InputError
from halluscope.model import HookedModel
from halluscope.progress import show_activity

_UNSUPPORTED_KINDS = ("transcoder", "crosscoder", "temporal")
# The parts of a model's name that distinguish fine-tunes, revisions and mirrors of one base model.
_VARIANT_PATTERN = re.compile(r"^meta-|(-(it|instruct|chat|thinking|pt|base|small|hf|v\d+\.\d+|\d{4}))+$")


@show_activity("Loading SAE-Lens")
def pretrained_releases(model: HookedModel | str) -> list[str]:
    """The supported releases in SAE-Lens's registry for a model or for its base model.

    Args:
        model: A model, or its name.
    """
    base_name = _get_base_model_name(model if isinstance(model, str) else model.name)
    return [
        release
        for release, entry in get_pretrained_saes_directory().items()
        if _get_base_model_name(entry.model) == base_name and not _find_unsupported_kind(entry)
    ]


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
