"""Locates the shipped detectors. Each directory has a model's name, and holds its dictionary too."""

from pathlib import Path

_ROOT = Path(__file__).parent


def find_pretrained_directory(model_name: str) -> Path | None:
    """Return the directory of the detector for a Hub id or a local copy of that model, if one is shipped."""
    directory = _ROOT / Path(model_name).name
    return directory if (directory / "detector.json").is_file() else None
