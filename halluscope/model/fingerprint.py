"""Identifies a model: exactly for the feature cache, and up to its dtype and device for saved detectors."""

import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn
lazy from accelerate.utils import align_module_device

from halluscope.model.checksum import compute_checksum
from halluscope.model.engine.backend import Backend
from halluscope.model.engine.cache import FeatureCache
from halluscope.model.engine.extraction import extract_features
from halluscope.model.loading import DTYPES
from halluscope.model.reducers import Mean
from halluscope.model.signals import Feature, Signal
from halluscope.model.tokens import Tokens
from halluscope.model.weight_sharing import (
    describe_adapter_state,
    get_active_adapters,
    get_address,
    iterate_adapter_layers,
    list_expert_tensors,
    list_own_tensors,
)

# Configuration keys that say where a model came from or how it is run, and not what it computes.
_INCIDENTAL_SETTING = re.compile(
    r"^_|dtype|version|device|name|architectures|use_cache|token_id|dropout|pdrop|output_|return_dict"
    r"|initializer|max_position|quantization|label"
)
_SAMPLED_UNITS = 16
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 2e-3, 0.15  # relative, on the activations of one text
_FORMAT_1_SAMPLES = 32


class WeightsDigest:
    """A digest of every weight, buffer and setting, which is computed again only after a sign of change.

    The signs are each tensor's address and version counter, the adapters' state and the configuration.
    A write through `.data` increments no counter, so one value of every row and column is compared too.
    """

    def __init__(self) -> None:
        self._tables: list[dict] = []
        self._members: list = []
        self._tensors: list[Tensor] = []
        self._adapter_layers: list[nn.Module] = []
        self._state: list = []
        self._views: list[list[Tensor]] = []
        self._samples: list[Tensor] = []
        self._digest = ""

    def get(self, backend: Backend, verify: bool) -> str:
        config = backend.lens.cfg if backend.config is None else backend.config
        self._update_members(backend.get_roots())
        state = [
            [(get_address(tensor), tensor.is_inference() or tensor._version) for tensor in self._tensors],
            describe_adapter_state(self._adapter_layers),
            dict(vars(config)),
        ]
        views = self._views if state == self._state else _create_sample_views(self._tensors)
        samples = [torch.cat(group).view(torch.uint8) for group in views]  # as bytes, so that NaN equals NaN
        if verify or state != self._state or not all(map(torch.equal, samples, self._samples, strict=True)):
            root = backend.root
            parts = [str(backend.dtype), _select_settings(config.to_dict()), _describe_adapters(root)]
            parts += [compute_checksum(tensor).hex() for tensor in _iterate_tensors(root, all_buffers=True)]
            self._state, self._views, self._samples, self._digest = state, views, samples, _hash(parts)
        return self._digest

    def _update_members(self, roots: list[nn.Module]) -> None:
        """Traversing the modules takes milliseconds, so it is repeated only if any has a new member."""
        members = [*roots, *(member for table in self._tables for member in table.values())]
        if list(map(id, members)) != list(map(id, self._members)):
            modules = [module for root in roots for module in root.modules()]
            self._tables = [*(module._modules, module._parameters, module._buffers) for module in modules]
            self._members = [*roots, *(member for table in self._tables for member in table.values())]
            self._tensors = [t for module in modules for t in list_own_tensors(module) if not t.is_meta]
            self._adapter_layers = [layer for root in roots for _, layer in iterate_adapter_layers(root)]


def _create_sample_views(tensors: list[Tensor]) -> list[list[Shaped[Tensor, " sample"]]]:
    """Return a strided view of each distinct tensor, grouped by device and dtype."""
    groups: dict[tuple, dict] = defaultdict(dict)
    for tensor in tensors:
        if type(tensor) in (nn.Parameter, Tensor) and tensor.numel():
            tensor = torch.atleast_1d(tensor.detach().permute(tensor.dim_order()))
            width = tensor.shape[-1]
            # A stride that is coprime to the width reaches every column.
            strides = range(min(width, tensor.numel() // width), 0, -1)
            stride = next(stride for stride in strides if math.gcd(stride, width) == 1)
            groups[tensor.device, tensor.dtype][tensor.data_ptr(), tensor.shape] = tensor.flatten()[::stride]
    return [list(group.values()) for group in groups.values()]


def compute_fingerprint(backend: Backend, reference_input: Tokens) -> dict[str, Any]:
    """Return JSON values by which `find_differences` recognizes this model in any dtype."""
    dtypes = [name for name, dtype in DTYPES.items() if backend.dtype in (dtype, torch.float32)]
    return {
        **_describe_structure(backend),
        "checksums": {name: _checksum_weights(backend.root, DTYPES[name]) for name in dtypes},
        "activations": _sample_activations(backend, reference_input).tolist(),
    }


def find_differences(backend: Backend, reference_input: Tokens, expected: dict[str, Any]) -> list[str]:
    """Describe how the model differs from the one that gave the fingerprint `expected`."""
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
        is_float32 = "float32" in comparable
        values, reference = _sample_activations(backend, reference_input), np.array(expected["activations"])
        is_equal = values.shape == reference.shape and np.all(
            np.linalg.norm(values - reference, axis=1)
            <= (_FLOAT32_TOLERANCE if is_float32 else _HALF_TOLERANCE) * np.linalg.norm(reference, axis=1)
        )
    return differences if is_equal else ["its weights differ", *differences]


def matches_format_1_samples(backend: Backend, expected: list[float]) -> bool:
    """Compare with all that format 1 recorded: samples of some weights, in TransformerLens's layout."""
    modules = [(backend.lens.embed, ["W_E"])]
    modules += [(block, ["attn.W_Q", "attn.W_O", "mlp.W_out"]) for block in backend.lens.blocks]
    samples = []
    for module, names in modules:
        with _load_offloaded(*module.modules()):
            for name in names:
                try:
                    weight = attrgetter(name)(module).detach()
                except AttributeError:  # a recurrent or mixture-of-experts block
                    continue
                indices = torch.arange(1, _FORMAT_1_SAMPLES + 1) * 2654435761 % weight.numel()
                samples.append(weight[torch.unravel_index(indices, weight.shape)].float().cpu())
    actual = torch.cat(samples)
    return len(actual) == len(expected) and torch.allclose(
        actual, torch.tensor(expected), rtol=2**-7, atol=1e-6
    )


def _describe_structure(backend: Backend) -> dict[str, Any]:
    settings = {} if backend.config is None else backend.config.get_text_config().to_dict()
    return {
        "settings": _select_settings(settings),
        "adapters": _describe_adapters(backend.root),
        "shapes": _hash([list(tensor.shape) for tensor in _iterate_tensors(backend.root)]),
    }


def _select_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten the settings, so that a key which a later `transformers` adds at any depth is not compared."""
    selected: dict[str, Any] = {}
    for key, value in settings.items():
        if _INCIDENTAL_SETTING.search(str(key)) and key != "original_max_position_embeddings":
            continue
        if isinstance(value, dict):
            selected |= _select_settings(value, f"{prefix}{key}.")
        else:
            selected[f"{prefix}{key}"] = json.loads(json.dumps(value, default=str))
    return selected


def _describe_adapters(root: nn.Module) -> list[list[float]]:
    """The scaling of the active adapters in each layer that has any. Their weights are among the tensors."""
    scalings = (
        [float(getattr(layer, "scaling", {}).get(name, 1)) for name in get_active_adapters(layer)]
        for _, layer in iterate_adapter_layers(root)
    )
    return list(filter(None, scalings))


def _checksum_weights(root: nn.Module, dtype: torch.dtype) -> str:
    return _hash([compute_checksum(tensor, dtype).hex() for tensor in _iterate_tensors(root)])


def _iterate_tensors(root: nn.Module, *, all_buffers: bool = False) -> Iterator[Tensor]:
    """Yield the weights that a forward pass uses, and the persistent buffers or all of them."""
    inactive = {
        id(part)
        for _, layer in iterate_adapter_layers(root)
        for container in (attrgetter(name)(layer) for name in layer.adapter_layer_names)
        for adapter_name, adapter in container.items()
        if adapter_name not in get_active_adapters(layer)
        for part in (adapter.modules() if isinstance(adapter, nn.Module) else [adapter])
    }
    for module in root.modules():
        if id(module) not in inactive and list_own_tensors(module):
            with _load_offloaded(module):
                yield from (
                    weight for weight in module.parameters(recurse=False) if id(weight) not in inactive
                )
                yield from list_expert_tensors(module)
                for name, buffer in module.named_buffers(recurse=False):
                    # A dynamic rotary embedding replaces `inv_freq` according to the length of its input.
                    is_dynamic = "inv_freq" in name and hasattr(module, name.replace("inv_", "original_inv_"))
                    if name not in module._non_persistent_buffers_set or (all_buffers and not is_dynamic):
                        yield buffer


def _sample_activations(backend: Backend, reference_input: Tokens) -> Float[np.ndarray, "row unit"]:
    """Random projections of the text's residual stream and logits, which no weight layout affects."""
    features = [Feature(Signal(kind), Mean()) for kind in ("resid_post", "final")]
    extracted = extract_features(backend, FeatureCache(), [reference_input], features, None)
    resid, final = (extracted[feature][0] for feature in features)
    is_fused = set(backend.select_layout([1]).values()) == {"fused"}
    with torch.no_grad():
        log_probs = backend.compute_logits(final.to(backend.device, backend.dtype), is_fused).float().cpu()
    rows = [*resid, log_probs[0] - log_probs.mean()]
    return np.stack([_project(row.numpy()) for row in rows])


def _project(vector: Float[np.ndarray, " unit"]) -> Float[np.ndarray, " sample"]:
    bits = np.frombuffer(hashlib.shake_128(b"halluscope").digest(len(vector) * _SAMPLED_UNITS // 8), np.uint8)
    return vector @ (2.0 * np.unpackbits(bits).reshape(len(vector), _SAMPLED_UNITS) - 1)


def _hash(values: list) -> str:
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=12).hexdigest()


@contextmanager
def _load_offloaded(*modules: nn.Module) -> Iterator[None]:
    """Bring in the weights that `device_map` has offloaded."""
    with ExitStack() as stack:
        for module in modules:
            if "_hf_hook" in vars(module):
                stack.enter_context(align_module_device(module))
        yield
