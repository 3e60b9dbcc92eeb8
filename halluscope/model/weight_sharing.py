"""Copies of a `transformers` model that share its weights, so that the original is never changed."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
lazy from transformer_lens.model_bridge.sources import build_bridge_from_module

from halluscope.errors import InputError

# TransformerLens splits these projections by their `weight`, which would drop an adapter's effect.
_JOINT_PROJECTIONS = ("c_attn", "query_key_value", "qkv_proj", "gate_up_proj")
_LIBRARY_MODULES = ("transformer_lens.model_bridge", "transformers.", "accelerate.", "peft.", "halluscope.")


def copy_sharing_weights(model: Any, *, frozen: bool = False) -> Any:
    """Return a copy in evaluation mode, with modules of its own over the same tensor storage."""
    memo: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for weight in model.parameters():
        is_plain = type(weight) is nn.Parameter  # a quantized weight is a subclass, with state of its own
        # Unlike `.data`, `detach` shares the version counter, by which an in-place update is detected.
        memo[id(weight)] = (
            nn.Parameter(weight.detach(), weight.requires_grad and not frozen) if is_plain else weight
        )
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
    return (
        (path, module)
        for path, module in model.named_modules()
        if hasattr(type(module), "adapter_layer_names")
    )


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


def describe_adapter_state(modules: Iterable[nn.Module]) -> list:
    """Return the active adapters and the scalings of each PEFT layer among `modules`."""
    layers = [module for module in modules if hasattr(type(module), "adapter_layer_names")]
    return [(get_active_adapters(layer), dict(getattr(layer, "scaling", {}))) for layer in layers]


def describe_mutable_state(model: nn.Module) -> list:
    """Return a value that changes with whatever a copy would not follow: storage, hooks and adapters."""
    modules = list(model.modules())
    weights = [weight for module in modules for weight in module._parameters.values() if weight is not None]
    tables = [*(module._forward_hooks, module._forward_pre_hooks) for module in modules]
    hooks = [key for table in tables if table for key, hook in table.items() if not is_library_hook(hook)]
    return [list(map(get_address, weights)), hooks, describe_adapter_state(modules)]
