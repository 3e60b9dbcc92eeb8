"""Finds a checkpoint by its path, its shipped name or its Hub id, and uploads one to the Hub."""

import re
from pathlib import Path
from typing import Any

lazy import huggingface_hub

from halluscope.errors import CheckpointError, HalluscopeError, InputError
from halluscope.pretrained import find_pretrained_directory
from halluscope.serialization.checkpoint import MANIFEST
lazy from halluscope.model import DEFAULT_MODEL, to_hooked_model

GENERAL_DETECTOR = "general"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_STATE_PATTERN = "state-*"


def locate_checkpoint(source: str | Path, model: Any = None) -> Path:
    """Return a local directory, after downloading a Hub id. `model` selects among the shipped detectors."""
    path = Path(source).expanduser()
    if source == GENERAL_DETECTOR and not (path / MANIFEST).exists():
        name = _get_model_name(DEFAULT_MODEL if model is None else model)
        if directory := find_pretrained_directory(name):
            return directory
        raise InputError(
            f"No general detector is shipped for {name}, only for SmolLM2-360M-Instruct and "
            "SmolLM2-135M-Instruct. Fit one with Detector(model).fit(), or `halluscope fit --model NAME`."
        )
    # If the first component exists, as in "runs/detectr", the source is a local path.
    if isinstance(source, Path) or not _HUB_ID.fullmatch(source) or path.parent.exists():
        return path
    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=[MANIFEST, _STATE_PATTERN]))
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"{source} is not a saved detector: there is no such directory, and the Hub has no accessible "
            f"repository of that name ({type(error).__name__})."
        ) from error


def upload_checkpoint(directory: Path, repo_id: str, private: bool) -> str:
    """Replace the repository's detector in one commit, and return the repository's URL."""
    api = huggingface_hub.HfApi()
    try:
        url = api.create_repo(repo_id, private=private, exist_ok=True)
        if private and not api.repo_info(url.repo_id).private:  # An existing one keeps its visibility.
            raise InputError(f"{url.repo_id} is public. To publish the detector there, pass private=False.")
        api.upload_folder(repo_id=url.repo_id, folder_path=directory, delete_patterns=_STATE_PATTERN)
    except (OSError, ValueError) as error:
        raise HalluscopeError(f"Could not upload to {repo_id}: {error}") from error
    return str(url)


def _get_model_name(model: Any) -> str:
    if isinstance(model, str | Path):
        return str(model)
    return getattr(model, "name_or_path", None) or to_hooked_model(model).name
