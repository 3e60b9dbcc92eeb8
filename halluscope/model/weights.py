"""A model's weights: copies of a `transformers` model that share them, their adapters, and their digest."""

import copy
import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor, nn
lazy from accelerate.utils import align_module_device
lazy from transformer_lens.model_bridge.sources import build_bridge_from_module

from halluscope.errors import InputError

# TransformerLens splits these projections by their `weight`, which would drop an adapter's effect.
_JOINT_PROJECTIONS = ("c_attn", "query_key_value", "qkv_proj", "gate_up_proj")
_LIBRARY_MODULES = ("transformer_lens.model_bridge", "transformers.", "accelerate.", "peft.", "halluscope.")
# Configuration keys that say where a model came from or how it is run, and not what it computes.
_INCIDENTAL_SETTING = re.compile(
    r"^_|dtype|version|device|name|architectures|use_cache|token_id|dropout|pdrop|output_|return_dict"
    r"|initializer|max_position|quantization|label"
)
_ROW_WORDS = 2**12
_CPU_CHUNK_ROWS, _GPU_CHUNK_ROWS = 2**3, 2**12  # a CPU's chunk stays in its cache


def copy_sharing_weights(model: Any, *, frozen: bool = False) -> Any:
    """Return a copy in evaluation mode, with modules of its own over the same tensor storage."""
    memo: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for weight in model.parameters():
        is_plain = type(weight) is nn.Parameter  # a quantized weight is a subclass, with state of its own
        # Unlike `.data`, `detach` shares the version counter, by which an in-place update is detected.
        requires_grad = weight.requires_grad and not frozen
        memo[id(weight)] = nn.Parameter(weight.detach(), requires_grad) if is_plain else weight
    for module in model.modules():
        offloaded = getattr(vars(module).get("_hf_hook"), "weights_map", None)
        # A hook may be a bound method of an object that is large, or that collects what the hook sees.
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        weights = [value for value in vars(module).values() if isinstance(_unwrap_tensor(value), Tensor)]
        memo |= {id(shared): shared for shared in (offloaded, *hooks, *weights) if shared is not None}
    return copy.deepcopy(model, memo).eval()


def build_lens(hf_model: Any, tokenizer: Any, name: str) -> Any:
    """Return a `TransformerBridge` over a weight-sharing copy.

    `boot_transformers` is avoided, because it installs packages for a multimodal model's processor.
    """
    model = copy_sharing_weights(hf_model)
    model.set_attn_implementation("eager")
    for path, adapter in list(iterate_adapter_layers(model)):
        if path.endswith(_JOINT_PROJECTIONS):
            base = adapter.get_base_layer()
            if not adapter.disable_adapters and not adapter.merged:
                base.weight = nn.Parameter(base.weight.detach().clone())
                adapter.merge()
            model.set_submodule(path, base)
    lens_tokenizer = copy.deepcopy(tokenizer)
    # With this flag, TransformerLens does not download the tokenizer again. It detects a missing BOS itself.
    lens_tokenizer.init_kwargs |= {"name_or_path": name, "add_bos_token": True}
    try:
        return build_bridge_from_module(
            model, type(model).__name__, hf_config=model.config, tokenizer=lens_tokenizer, model_name=name
        )
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"TransformerLens cannot wrap the model {name!r}: {error}") from error


def iterate_adapter_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the path and the module of every PEFT layer."""
    return ((path, layer) for path, layer in model.named_modules() if _is_adapter_layer(layer))


def _is_adapter_layer(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def get_active_adapters(layer: Any) -> list[str]:
    """Return the names of the adapters that a PEFT layer adds to its base weights in a forward pass."""
    is_merged = getattr(layer, "merged", False)  # the wrappers of `modules_to_save` lack this attribute
    return [] if layer.disable_adapters or is_merged else list(layer.active_adapters)


def reject_activated_lora(model: nn.Module) -> None:
    """Such an adapter acts only from offsets that `PeftModel.forward` computes for each whole text."""
    for _, layer in iterate_adapter_layers(model):
        for name, variant in getattr(layer, "lora_variant", {}).items():
            if type(variant).__name__.startswith("ALora") and name in get_active_adapters(layer):
                raise InputError(f"The adapter {name!r} is an activated LoRA, which is not supported.")


def is_library_hook(hook: Callable) -> bool:
    """Whether a library installed `hook` as a part of the model, and not the user."""
    hook = hook.func if isinstance(hook, partial) else hook
    return str(getattr(hook, "__module__", "")).startswith(_LIBRARY_MODULES)


def list_own_tensors(module: nn.Module) -> list[Tensor]:
    """Return the weights and buffers of `module`, without those of its children."""
    tensors = (*module._parameters.values(), *module._buffers.values(), *list_expert_tensors(module))
    return [tensor for tensor in tensors if tensor is not None]


def list_expert_tensors(module: nn.Module) -> list[Tensor]:
    """MXFP4 experts hold their weights and scales in plain attributes, which PyTorch does not list."""
    values = vars(module).values() if type(module).__name__.endswith("Experts") else ()
    return [tensor for tensor in map(_unwrap_tensor, values) if isinstance(tensor, Tensor)]


def _unwrap_tensor(value: Any) -> Any:
    """Return the tensor inside a Triton kernel's wrapper or `PrecisionConfig`."""
    for name in ("weight_scale", "storage", "data"):
        value = value if isinstance(value, Tensor) else getattr(value, name, value)
    return value


def get_address(tensor: Tensor) -> int:
    """A quantized tensor may be a wrapper that has no storage, and is identified by its `id`."""
    return tensor.data_ptr() if type(tensor) in (nn.Parameter, Tensor) else id(tensor)


def describe_adapter_state(layers: Iterable[nn.Module]) -> list:
    """Return the active adapters and the scalings of each PEFT layer."""
    return [(get_active_adapters(layer), dict(getattr(layer, "scaling", {}))) for layer in layers]


def get_adapter_scalings(model: nn.Module) -> list[list[float]]:
    """The scaling of the active adapters in each layer that has any. Their weights are among the tensors."""
    states = describe_adapter_state(filter(_is_adapter_layer, model.modules()))
    return [[float(scalings.get(name, 1)) for name in names] for names, scalings in states if names]


def describe_mutable_state(model: nn.Module) -> list:
    """Return a value that changes with whatever a copy would not follow: storage, hooks and adapters."""
    modules = list(model.modules())
    weights = [weight for module in modules for weight in module._parameters.values() if weight is not None]
    tables, adapters = get_hook_tables(modules), describe_adapter_state(filter(_is_adapter_layer, modules))
    hooks = [key for table in tables if table for key, hook in table.items() if not is_library_hook(hook)]
    return [list(map(get_address, weights)), hooks, adapters]


def get_hook_tables(modules: Iterable[nn.Module]) -> list[dict]:
    return [*(module._forward_hooks, module._forward_pre_hooks) for module in modules]


def iterate_tensors(root: nn.Module, *, all_buffers: bool = False) -> Iterator[Tensor]:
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
        if id(module) in inactive or not list_own_tensors(module):
            continue
        with load_offloaded(module):
            yield from (weight for weight in module.parameters(recurse=False) if id(weight) not in inactive)
            yield from list_expert_tensors(module)
            for name, buffer in module.named_buffers(recurse=False):
                # A dynamic rotary embedding replaces `inv_freq` according to the length of its input.
                is_dynamic = "inv_freq" in name and hasattr(module, name.replace("inv_", "original_inv_"))
                if name not in module._non_persistent_buffers_set or (all_buffers and not is_dynamic):
                    yield buffer


@contextmanager
def load_offloaded(*modules: nn.Module) -> Iterator[None]:
    """Bring in the weights that `device_map` has offloaded."""
    with ExitStack() as stack:
        for module in modules:
            if "_hf_hook" in vars(module):
                stack.enter_context(align_module_device(module))
        yield


def compute_checksum(tensor: Shaped[Tensor, "*shape"], dtype: torch.dtype | None = None) -> bytes:
    """Return a digest of the values of `tensor`, after casting it to `dtype` if it is floating-point."""
    tensor = tensor.detach()
    if hasattr(tensor, "__tensor_flatten__"):  # a quantized tensor that wraps plain ones
        return b"".join(compute_checksum(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    tensor = tensor.as_subclass(Tensor)
    if dtype is not None and tensor.is_floating_point() and tensor.itemsize > 1:
        tensor = tensor.to(dtype)
    data = tensor.flatten().contiguous().view(torch.uint8)
    padding = -len(data) % (8 * _ROW_WORDS)
    if padding or data.data_ptr() % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(padding)])
    sums, multipliers = [], _get_multipliers(data.device)
    rows = data.view(torch.int64).view(-1, _ROW_WORDS)
    for words in rows.split(_CPU_CHUNK_ROWS if data.is_cpu else _GPU_CHUNK_ROWS):
        # A product carries bits upward only, so the high bits are first mixed into the low ones.
        sums.append((words >> 32).bitwise_xor_(words).mul_(multipliers).sum(1))
    return hashlib.blake2b(torch.cat(sums).cpu().numpy().tobytes(), digest_size=16).digest()


@cache
def _get_multipliers(device: torch.device) -> Int[Tensor, " word"]:
    """Odd constants. Saved detectors record checksums, so these must never change."""
    constants = np.frombuffer(hashlib.shake_128(b"halluscope").digest(8 * _ROW_WORDS), dtype="<i8")
    return torch.from_numpy(constants | 1).to(device)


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

    def get(
        self, roots: list[nn.Module], config: Any, get_root: Callable[[], nn.Module], verify: bool
    ) -> str:
        """Watch all `roots` for changes. `get_root` returns the one whose weights the forward passes use."""
        self._update_members(roots)
        state = [
            [(get_address(tensor), tensor.is_inference() or tensor._version) for tensor in self._tensors],
            describe_adapter_state(self._adapter_layers),
            dict(vars(config)),
        ]
        views = self._views if state == self._state else _create_sample_views(self._tensors)
        samples = [torch.cat(group).view(torch.uint8) for group in views]  # as bytes, so that NaN equals NaN
        if verify or state != self._state or not all(map(torch.equal, samples, self._samples, strict=True)):
            root = get_root()
            dtype = next(weight.dtype for weight in root.parameters() if weight.is_floating_point())
            parts = [str(dtype), select_settings(config.to_dict()), get_adapter_scalings(root)]
            parts += [compute_checksum(tensor).hex() for tensor in iterate_tensors(root, all_buffers=True)]
            self._state, self._views, self._samples, self._digest = state, views, samples, hash_json(parts)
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


def select_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten the settings, so that a key which a later `transformers` adds at any depth is not compared."""
    selected: dict[str, Any] = {}
    for key, value in settings.items():
        if _INCIDENTAL_SETTING.search(str(key)) and key != "original_max_position_embeddings":
            continue
        if isinstance(value, dict):
            selected |= select_settings(value, f"{prefix}{key}.")
        else:
            selected[f"{prefix}{key}"] = json.loads(json.dumps(value, default=str))
    return selected


def hash_json(values: list) -> str:
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=12).hexdigest()
