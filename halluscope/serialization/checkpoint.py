"""A checkpoint directory: `detector.json`, and the immutable `state-…` directory that it names.

Replacing `detector.json` commits a save, so a save is atomic. Writers hold a file lock. Readers need no
write access: they retry if a save commits while they read. Other files in the directory are not modified.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors import SafetensorError
lazy from safetensors.torch import load_file, save_file

from halluscope.errors import CheckpointError, HalluscopeError, InputError
lazy from halluscope.sae import Dictionary, load_sae
lazy from halluscope.serialization.codec import StateEncoder, decode_state
lazy from halluscope.serialization.migrations import migrate_encoding

FORMAT = 3
MANIFEST = "detector.json"
_TENSORS, _LOCK = "tensors.safetensors", ".detector.lock"
_STATE_NAME = re.compile(r"state-[0-9a-f]{32}")

type Manifest = dict[str, Any]


def check_destination(path: str | Path, overwrite: bool) -> Path:
    """Raise unless a checkpoint may be saved at `path`, and return the expanded path."""
    directory = Path(path).expanduser()
    try:
        # Listed before the manifest is read, so that a concurrent commit is not taken for a foreign file.
        has_foreign_files = directory.is_file() or any(
            not (_STATE_NAME.fullmatch(entry.name) or entry.name.startswith(_LOCK))
            for entry in directory.glob("*")
        )
        if _read_manifest(directory):
            if not overwrite:
                raise InputError(
                    f"{directory} holds a detector. To replace it, pass overwrite=True (--overwrite)."
                )
        elif has_foreign_files:
            raise InputError(f"{directory} exists and is not a detector. Save to a new or empty directory.")
        ancestor = next(parent for parent in [directory, *directory.absolute().parents] if parent.exists())
        tempfile.TemporaryFile(dir=ancestor, prefix=_LOCK).close()
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error.strerror}.") from None
    return directory


def save_checkpoint(path: str | Path, state: dict[str, Any], overwrite: bool = False) -> None:
    """Write `state` atomically. A concurrent save to the same directory waits for this one."""
    directory, encoder = check_destination(path, overwrite), StateEncoder()
    manifest = {"halluscope_format": FORMAT, "detector": encoder.encode(state)}
    try:
        with _lock_directory(directory):
            check_destination(directory, overwrite)
            state_directory = directory / f"state-{uuid.uuid4().hex}"
            state_directory.mkdir()
            save_file(encoder.tensors, state_directory / _TENSORS)
            for index, dictionary in enumerate(encoder.dictionaries):
                dictionary.save(state_directory / f"dictionary-{index}")
            _commit_manifest(manifest, state_directory)
    except (OSError, SafetensorError) as error:
        raise HalluscopeError(f"Could not save to {directory}, which is unchanged: {error}") from None


def load_checkpoint(path: str | Path, *, load_dictionaries: bool = True) -> tuple[int, dict[str, Any]]:
    """Return the format version and the verified state dict, which is in that version's schema.

    Args:
        path: The checkpoint directory.
        load_dictionaries: If false, SAE dictionaries are None and SAE-Lens is not imported.
    """

    def read_state(manifest: Manifest, state_directory: Path) -> tuple[int, dict[str, Any]]:
        def load_dictionary(index: int, config: dict[str, Any]) -> Dictionary | None:
            sae_directory = state_directory / f"dictionary-{index}"
            return Dictionary(load_sae(sae_directory), **config) if load_dictionaries else None

        version = manifest["halluscope_format"]
        tensors = {name: tensor.clone() for name, tensor in load_file(state_directory / _TENSORS).items()}
        return version, decode_state(migrate_encoding(manifest, version), tensors, load_dictionary)

    return _read_consistently(path, read_state)


def check_checkpoint(path: str | Path) -> None:
    """Raise unless `path` is an intact checkpoint of a supported format."""
    _read_consistently(path, lambda manifest, state_directory: None)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. On exit, remove everything that the committed manifest does not name."""
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(directory / _LOCK):
            try:
                yield
            finally:
                committed = _read_manifest(directory).get("state")
                for entry in directory.glob("state-*"):
                    if _STATE_NAME.fullmatch(entry.name) and entry.name != committed:
                        shutil.rmtree(entry, ignore_errors=True)
                with suppress(PermissionError):  # On Windows, filelock removes the file itself.
                    (directory / _LOCK).unlink()  # A waiting writer detects this and locks a new file.
    finally:
        if is_new:
            with suppress(OSError):  # Succeeds only after a failed save.
                directory.rmdir()


def _commit_manifest(manifest: Manifest, state_directory: Path) -> None:
    manifest = manifest | {"state": state_directory.name, "files": _hash_files(state_directory)}
    staged = state_directory / MANIFEST
    staged.write_text(json.dumps(manifest | {"checksum": _hash_manifest(manifest)}))
    for file in filter(Path.is_file, state_directory.rglob("*")):
        shutil.copymode(staged, file)  # safetensors ignores the umask.
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
    staged.replace(state_directory.parent / MANIFEST)


def _read_consistently[T](path: str | Path, read: Callable[[Manifest, Path], T]) -> T:
    directory = Path(path).expanduser()
    if not (directory / MANIFEST).is_file():
        raise CheckpointError(f"{directory} is not a saved detector: it has no {MANIFEST}.")
    while True:
        manifest = _read_manifest(directory)
        try:
            return read(manifest, _verify_files(directory, manifest))
        except HalluscopeError, OSError, RuntimeError, SafetensorError:
            if _read_manifest(directory).get("state") == manifest.get("state"):
                raise


def _verify_files(directory: Path, manifest: Manifest) -> Path:
    """Check the version and all checksums, and return the state directory."""
    if isinstance(version := manifest.get("halluscope_format"), int) and version > FORMAT:
        raise CheckpointError(
            f"{directory} is in format version {version}, which is newer than {FORMAT}. Upgrade halluscope."
        )
    has_valid_state_name = _STATE_NAME.fullmatch(str(manifest.get("state")))
    if manifest.get("checksum") != _hash_manifest(manifest) or not has_valid_state_name:
        raise CheckpointError(f"{directory / MANIFEST} is damaged: it was truncated or modified.")
    state_directory = directory / manifest["state"]
    actual = _hash_files(state_directory)
    for name, expected in manifest["files"].items():
        if actual.get(name) != expected:
            raise CheckpointError(
                f"{state_directory / name} is damaged: it is missing, truncated or modified."
            )
    return state_directory


def _read_manifest(directory: Path) -> Manifest:
    """The manifest, or an empty dict if there is none that parses."""
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
    except OSError, ValueError:
        return {}
    return manifest if isinstance(manifest, dict) and "halluscope_format" in manifest else {}


def _hash_manifest(manifest: Manifest) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _hash_files(directory: Path) -> dict[str, str]:
    checksums = {}
    for path in filter(Path.is_file, sorted(directory.rglob("*"))):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        checksums[path.relative_to(directory).as_posix()] = digest.hexdigest()
    return checksums
