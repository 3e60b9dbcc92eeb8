"""Encodes a state dict as JSON with references to tensors and SAE dictionaries. No pickle is involved.

JSON values, lists and string-keyed dicts are stored as they are. Any other value is an object with one
key, a tag that starts with "$".
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor

from halluscope.errors import InputError
from halluscope.sae import Dictionary

_NUMERIC_KINDS = "biuf"


@dataclass
class StateEncoder:
    """Collects the tensors and dictionaries that the encoded values refer to."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    dictionaries: list[Dictionary] = field(default_factory=list)

    def encode(self, value: Any, path: str = "") -> Any:
        """`path` is the dotted location of `value`, for tensor names and error messages."""
        match value:
            case np.generic():
                return self.encode(value.item(), path)
            case None | str() | bool() | int() | float():
                return value
            case list():
                return [self.encode(item, path) for item in value]
            case tuple() | range():
                return {"$tuple": self.encode(list(value), path)}
            case dict() if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return {key: self.encode(item, f"{path}.{key}".lstrip(".")) for key, item in value.items()}
            case dict():
                return {"$dict": self.encode([list(item) for item in value.items()], path)}
            case Tensor():
                return {"$tensor": self._add_tensor(value, path)}
            case np.ndarray() if value.dtype.kind in _NUMERIC_KINDS:
                return {"$array": self._add_tensor(torch.from_numpy(value.copy()), path)}
            case pd.DataFrame():
                columns = {name: _to_sequence(column) for name, column in value.items()}
                return {"$table": self.encode([_to_sequence(value.index), columns], path)}
            case Dictionary():
                self.dictionaries.append(value)
                names = [item.name for item in fields(value) if item.name != "sae"]
                config = {name: getattr(value, name) for name in names}
                return {"$dictionary": [len(self.dictionaries) - 1, self.encode(config, path)]}
        raise InputError(
            f"Cannot save {path}, which has type {type(value).__name__}. A probe's public attributes may be "
            "tensors, arrays, DataFrames, JSON values, and lists and dicts of these."
        )

    def _add_tensor(self, tensor: Tensor, path: str) -> str:
        name = f"{len(self.tensors)}:{path}"
        self.tensors[name] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        return name


def decode_state(
    encoded: Any, tensors: Mapping[str, Tensor], load_dictionary: Callable[[int, dict[str, Any]], Any]
) -> Any:
    """The inverse of `StateEncoder.encode`. `load_dictionary` receives a dictionary's index and config."""

    def decode(value: Any) -> Any:
        match value:
            case list():
                return list(map(decode, value))
            case {"$tuple": items}:
                return tuple(decode(items))
            case {"$dict": items}:
                return dict(decode(items))
            case {"$tensor": name}:
                return tensors[name]
            case {"$array": name}:
                return tensors[name].numpy()
            case {"$table": [index, columns]}:
                return pd.DataFrame(decode(columns), decode(index))
            case {"$dictionary": [index, config]}:
                return load_dictionary(index, decode(config))
            case dict():
                return {key: decode(item) for key, item in value.items()}
        return value

    return decode(encoded)


def hash_state(state: Any) -> str:
    """The SHA-256 of all values in `state`, including the weights of its dictionaries."""
    encoder = StateEncoder()
    encoded = encoder.encode(state)
    weights = encoder.encode([dict(dictionary.sae.state_dict()) for dictionary in encoder.dictionaries])
    digest = hashlib.sha256(json.dumps([encoded, weights]).encode())
    digest.update(safetensors.torch.save(encoder.tensors))
    return digest.hexdigest()


def _to_sequence(column: pd.Series | pd.Index) -> np.ndarray | list:
    # An empty list decodes as a numeric column, and must encode alike again, for `hash_state`.
    return column.to_numpy() if column.dtype.kind in _NUMERIC_KINDS and len(column) else column.tolist()
