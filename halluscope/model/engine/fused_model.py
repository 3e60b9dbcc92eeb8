"""A weight-sharing `transformers` copy with prefix-tree attention and TransformerLens's hook names."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from torch.utils.hooks import RemovableHandle
lazy from transformers import AttentionInterface

from halluscope.model.hooks import FINAL_HOOK, HOOK_NAMES, Hook
from halluscope.model.weights import copy_sharing_weights

# Tokens of these architectures interact only through the attention interface or a gated delta rule. The tests
# compare every one with plain `transformers`.
FUSED_MODEL_TYPES = {
    *("gemma", "gemma2", "gemma3", "gemma3_text", "gemma4", "gemma4_text"),
    *("gemma4_unified", "qwen3_5_moe", "qwen3_5_moe_text"),
    *("gpt2", "gpt_neox", "gpt_oss", "llama", "smollm3", "phi", "phi3"),
    *("ministral3", "mistral", "mistral3", "mixtral"),
    *("olmo", "olmo2", "olmo3", "olmoe"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text"),
}
# These normalize in float32 and then multiply by `weight`, which one kernel does in place of seven.
_STANDARD_RMS_NORMS = {
    f"{name}RMSNorm" for name in ("Llama", "Mistral", "Mixtral", "Phi3", "Qwen2", "Qwen3", "SmolLM3")
}
_IMPLEMENTATION = "halluscope"

active_pass: ContextVar[Any] = ContextVar("active_pass")  # has `attend` and `run_linear_attention`


@dataclass(frozen=True)
class _HookSite:
    module: nn.Module
    is_input: bool

    def register(self, hook: Hook) -> RemovableHandle:
        def apply(activation: Tensor) -> Tensor:
            replacement = hook(activation)
            return activation if replacement is None else replacement

        def apply_to_first(values: Any) -> Any:
            return (apply(values[0]), *values[1:]) if isinstance(values, tuple) else apply(values)

        if self.is_input:
            return self.module.register_forward_pre_hook(lambda module, inputs: apply_to_first(inputs))
        return self.module.register_forward_hook(lambda module, inputs, output: apply_to_first(output))


class FusedModel:
    """Runs only inside a pass that has set `active_pass`. Its weights take no gradient."""

    def __init__(self, hf_model: Any) -> None:
        AttentionInterface.register(_IMPLEMENTATION, _attend)
        self.model = copy_sharing_weights(hf_model, frozen=True)
        self._config = self.model.config.get_text_config()
        self._config._attn_implementation = _IMPLEMENTATION
        decoder = self.model.get_decoder()
        self.blocks = _find_child(decoder, "layers", "h")
        self._final_norm = _find_child(decoder, "norm", "ln_f", "final_layer_norm", "final_layernorm")
        self.hook_sites = {
            "hook_embed": _HookSite(self.model.get_input_embeddings(), is_input=False),
            FINAL_HOOK: _HookSite(self.model.get_output_embeddings(), is_input=True),
        }
        for layer, block in enumerate(self.blocks):
            sites = self._find_block_sites(block)
            self.hook_sites |= {HOOK_NAMES[kind].format(layer): site for kind, site in sites.items()}
            if (mixer := _find_child(block, "linear_attn")) is not None:
                mixer.forward = partial(_run_linear_attention, mixer.forward, layer)
        for module in self.model.modules():
            if type(module).__name__ in _STANDARD_RMS_NORMS and module.weight.is_cuda:
                # Under a `device_map`, `forward` is Accelerate's wrapper, which calls `_old_forward`.
                name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
                setattr(module, name, partial(_apply_rms_norm, module))

    def compute_logits(self, final: Float[Tensor, "row d_model"]) -> Float[Tensor, "row vocab"]:
        logits = self.model.get_output_embeddings()(final)
        softcap = getattr(self._config, "final_logit_softcapping", None)
        return softcap * torch.tanh(logits / softcap) if softcap else logits

    def unembed_residual(self, resid: Float[Tensor, "row d_model"]) -> Float[Tensor, "row vocab"]:
        return self.model.get_output_embeddings()(self._final_norm(resid))

    def _find_block_sites(self, block: Any) -> dict[str, _HookSite]:
        attention = _find_child(block, "self_attn", "attn", "attention", "linear_attn")
        sites = {"resid_pre": _HookSite(block, True), "resid_post": _HookSite(block, False)}
        sites["mlp_in"] = _HookSite(block.mlp, True)
        if (projection := _find_child(attention, "o_proj", "c_proj", "dense")) is not None:
            sites["z"] = _HookSite(projection, True)
        if hasattr(block, "post_feedforward_layernorm"):  # each sublayer's output is normalized
            attention_end, mlp_end = block.post_attention_layernorm, block.post_feedforward_layernorm
            mlp_start = _find_child(block, "pre_feedforward_layernorm", "mlp")
        else:
            attention_end, mlp_end = attention, block.mlp
            mlp_start = _find_child(block, "post_attention_layernorm", "ln_2")
        sites |= {"attn_out": _HookSite(attention_end, False), "mlp_out": _HookSite(mlp_end, False)}
        if mlp_start is not None and not getattr(self._config, "use_parallel_residual", False):
            sites["resid_mid"] = _HookSite(mlp_start, True)
        return sites


def _find_child(module: nn.Module, *names: str) -> Any:
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple:
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return active_pass.get().attend(module.layer_idx, query, key, value, options)[None], None


def _run_linear_attention(forward: Callable, layer: int, hidden_states: Tensor, **options: Any) -> Tensor:
    return active_pass.get().run_linear_attention(forward, layer, hidden_states[0])[None]


def _apply_rms_norm(module: Any, hidden: Float[Tensor, "*pos d"]) -> Float[Tensor, "*pos d"]:
    return rms_norm(hidden, module.weight.shape, module.weight, module.variance_epsilon)
