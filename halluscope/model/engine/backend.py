"""One hook interface over the fused model, a TransformerBridge and a HookedTransformer."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from halluscope.errors import HalluscopeError
from halluscope.model import weights
from halluscope.model.architecture import Architecture
from halluscope.model.engine.fused_model import FUSED_MODEL_TYPES, FusedModel
from halluscope.model.engine.overlap import compute_token_classes
from halluscope.model.hooks import Hook, Hooks
from halluscope.model.tokenization import find_turn_end_id

# How texts are laid out in a forward pass: as a prefix tree in the fused model, as a prefix tree under a mask
# in the lens, as padded rows in the lens, or one text at a time in the lens.
Layout = Literal["fused", "masked", "padded", "single"]
TREE_LAYOUTS = ("fused", "masked")

# The architectures whose bridge obeys a tree-shaped mask and position ids. The tests cover each.
MASKED_MODEL_TYPES = frozenset(
    ["gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "phi3", "qwen2", "qwen3"]
)
_backends_by_lens: WeakValueDictionary[int, Backend] = WeakValueDictionary()


class _PassFinished(Exception):
    """Ends a forward pass once its last reader has run."""


class Backend:
    """Forward passes are serialized by `lock`, and hooks act only on the thread that registered them.

    Args:
        model: A `transformers` model, which stays unchanged, or a TransformerLens object.
        tokenizer: The tokenizer of a `transformers` model.
        name: The model's name, for messages.
    """

    def __init__(self, model: Any, tokenizer: Any = None, name: str = "") -> None:
        self.lock = threading.RLock()
        self.tokenizer, self.name = tokenizer, name
        self._thread_state, self._digest = threading.local(), weights.WeightsDigest()
        self._lens: Any = None
        self.fused: FusedModel | None = None
        if hasattr(model, "hook_dict"):
            self.hf_model: Any = None
            self._set_lens(model)
            self.config = getattr(self._lens_root, "config", None)
            self.tokenizer = model.tokenizer
            self.name = getattr(model.cfg, "tokenizer_name", None) or model.cfg.model_name
        else:
            weights.reject_activated_lora(model)
            self.hf_model, self.config = model, model.config
            self.fused = FusedModel(model) if model.config.model_type in FUSED_MODEL_TYPES else None
            # Until there is a lens, these hold the hooks that the user's model had when it was copied.
            self._hook_tables = weights.get_hook_tables(self.fused.model.modules() if self.fused else ())
        self.architecture = Architecture.from_configs(self.config, None if self.fused else self.lens.cfg)

    @staticmethod
    def from_lens(lens: Any) -> Backend:
        """Return the backend that already wraps `lens`, so that its lock and fused model are shared."""
        return _backends_by_lens.get(id(lens)) or Backend(lens)

    @property
    def lens(self) -> Any:
        """The TransformerLens object. That of a `transformers` model is built on first use."""
        with self.lock:
            if self._lens is None:
                self._set_lens(weights.build_lens(self.hf_model, self.tokenizer, self.name))
                self._initial_lens_state = self._get_lens_state()
            return self._lens

    @property
    def root(self) -> nn.Module:
        """The module whose weights the forward passes use."""
        if self.hf_model is not None and self._is_lens_unchanged():
            return self.fused.model if self.fused else self.hf_model
        return self._lens_root

    @property
    def dtype(self) -> torch.dtype:
        return self._get_first_weight().dtype

    @property
    def device(self) -> torch.device:
        """Where inputs go, and where captures are gathered."""
        device = self._get_first_weight().device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def is_processed(self) -> bool:
        """Whether TransformerLens has folded or centered the weights."""
        if self._lens is None:
            return False
        is_folded = str(self._lens.cfg.normalization_type).endswith("Pre")
        return is_folded or getattr(self._lens, "_weights_processed", False)

    @cached_property
    def token_classes(self) -> Int[np.ndarray, " vocab"]:
        return compute_token_classes(self.tokenizer)

    @property
    def active_edits(self) -> Hooks:
        """The hooks of this thread's open `edit` blocks."""
        return getattr(self._thread_state, "edits", ())

    def get_blocks(self, layout: Layout) -> Sequence[nn.Module]:
        return self.fused.blocks if layout == "fused" and self.fused else self.lens.blocks

    def get_weights_digest(self, verify: bool = False) -> str:
        with self.lock:
            roots = [self.fused.model if self.fused else self.hf_model, self._lens and self._lens_root]
            roots, config = [root for root in roots if root is not None], self.config or self.lens.cfg
            return self._digest.get(roots, config, lambda: self.root, verify)

    def get_lens_parameters(self) -> list[nn.Parameter]:
        return [] if self._lens is None else list(self._lens_root.parameters())

    def has_user_hooks(self) -> bool:
        with self.lock:
            hooks = (hook for table in self._hook_tables if table for hook in table.values())
            return not all(map(weights.is_library_hook, hooks))

    def has_lens_hooks(self) -> bool:
        """Whether any hook point of the lens has a hook, of the user's or of an open `edit` block."""
        return self._lens is not None and any(point._forward_hooks for point in self._hook_points.values())

    def select_layout(self, lengths: Collection[int], edits: Hooks = ()) -> dict[int, Layout]:
        """Return, for each text length, the fastest layout that changes no result under these hooks."""
        if self.has_user_hooks():  # such a hook may index by position, or from the end of a row
            return dict.fromkeys(lengths, "single")
        architecture, names = self.architecture, {name for name, _ in (*edits, *self.active_edits)}
        layout: Layout = "padded"
        limit = architecture.n_ctx
        if self.fused and names <= self.fused.hook_sites.keys() and self._is_lens_unchanged():
            layout = "fused"
        elif self.config is not None and self.config.model_type in MASKED_MODEL_TYPES:
            layout, limit = "masked", architecture.sliding_window or limit  # the mask replaces the window
        rope_limit = architecture.rope_limit or architecture.n_ctx
        return {n: "single" if n > rope_limit else "padded" if n > limit else layout for n in lengths}

    @contextmanager
    def edit(self, hooks: Hooks) -> Iterator[None]:
        """Apply `hooks` to this thread's forward passes, those that call the lens directly included."""
        previous = self.active_edits
        with self._register_hooks(hooks, is_fused=False):
            self._thread_state.edits = [*previous, *hooks]
            try:
                yield
            finally:
                self._thread_state.edits = previous

    def run(
        self,
        token_ids: Int[Tensor, "batch pos"],
        readers: Mapping[str, Callable[[Tensor], Any]],
        edits: Hooks = (),
        *,
        is_fused: bool = False,
        **inputs: Any,
    ) -> dict[str, Any]:
        """Run one forward pass, as far as the last reader. Return each reader's result, by hook name."""
        results: dict[str, Any] = {}

        def read(name: str, activation: Tensor) -> None:
            results[name] = readers[name](activation)
            if len(results) == len(readers):
                raise _PassFinished

        hooks = [*(self.active_edits if is_fused else ()), *edits]
        hooks += [(name, partial(read, name)) for name in readers]
        with self.lock, self._register_hooks(hooks, is_fused), suppress(_PassFinished):
            if is_fused and self.fused:
                self.fused.model(token_ids, use_cache=False, **inputs)
            elif self.lens is self._lens_root:
                self.lens(token_ids)
            else:
                self._lens_root(token_ids, use_cache="past_key_values" in inputs, **inputs)
        if missing := readers.keys() - results.keys():
            raise HalluscopeError(f"The hook {min(missing)!r} never fired, so this model lacks that signal.")
        return results

    def compute_logits(self, final: Float[Tensor, "row d"], is_fused: bool) -> Float[Tensor, "row vocab"]:
        with self.lock:  # another thread's pass has a hook on the unembedding
            if is_fused and self.fused:
                return self.fused.compute_logits(final)
            logits = self.lens.unembed(final[None])
        if self.lens is not self._lens_root:
            return self.lens.adapter.apply_output_logits_transform(logits)[0]
        softcap = self.lens.cfg.output_logits_soft_cap
        return (softcap * torch.tanh(logits / softcap) if softcap > 0 else logits)[0]

    @torch.no_grad()
    def apply_logit_lens(self, direction: Float[Tensor, " d_model"]) -> Float[Tensor, " vocab"]:
        """Return a residual direction's direct effect on the logits, up to the final norm's scale."""
        # The difference of two opposite inputs drops the biases and keeps the gain.
        inputs = torch.stack([direction, -direction]).to(self.device, self.dtype)
        with self.lock:
            if self.fused and self._is_lens_unchanged():
                logits = self.fused.unembed_residual(inputs)
            else:
                logits = self.lens.unembed(self.lens.ln_final(inputs[None]))[0]
        effect = (logits[0].float() - logits[1].float()).cpu() / 2
        return effect - effect.mean()

    @property
    def generating_model(self) -> Any:
        """The `transformers` model that has the generation settings, or None for a HookedTransformer."""
        model = self.hf_model or self._lens_root
        return model if getattr(model, "generation_config", None) is not None else None

    def get_end_token_ids(self) -> set[int]:
        """Return the tokens that end the model's turn."""
        ids = self.generating_model and self.generating_model.generation_config.eos_token_id
        ids = ids if isinstance(ids, list) else [ids]
        return {i for i in (self.tokenizer.eos_token_id, self._turn_end_id, *ids) if i is not None}

    def check_finite(self, values: Float[Tensor, "*shape"], name: str) -> None:
        """Raise if any of the model's outputs `values` is NaN or infinite."""
        if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
            advice = "" if self.dtype == torch.float32 else " Try dtype='float32'."
            raise HalluscopeError(f"The model's {name} is not finite in {self.dtype}.{advice}")

    @cached_property
    def _turn_end_id(self) -> int | None:
        return find_turn_end_id(self.tokenizer)

    def _set_lens(self, lens: Any) -> None:
        self._lens_root = getattr(lens.eval(), "original_model", lens).eval()
        self._hook_points = lens.hook_dict
        modules = {*lens.modules(), *self._hook_points.values(), *self._lens_root.modules()}
        self._hook_tables = weights.get_hook_tables(modules)
        self._lens, _backends_by_lens[id(lens)] = lens, self

    def _get_first_weight(self) -> Tensor:
        model = self.fused.model if self._lens is None and self.fused else self._lens_root
        return next(weight for weight in model.parameters() if weight.is_floating_point())

    def _get_lens_state(self) -> list:
        """Identify the lens's weights: by address those that it shares, and by content those of its own."""
        originals = [weight for weight in self.hf_model.parameters() if type(weight) is nn.Parameter]
        shared = {weight.untyped_storage().data_ptr() for weight in originals}
        state: list = []
        for weight in self._lens_root.parameters():
            if type(weight) is nn.Parameter and not weight.is_meta:
                is_shared = weight.untyped_storage().data_ptr() in shared
                state.append(weight.data_ptr() if is_shared else weights.compute_checksum(weight))
        buffers = [b for b in self._lens_root.buffers() if b.is_floating_point() and not b.is_meta]
        return [*state, *map(weights.compute_checksum, buffers)]

    def _is_lens_unchanged(self) -> bool:
        """Whether the lens still computes the `transformers` model. A user may process, move or edit it."""
        if self._lens is None:
            return True
        return not self.is_processed and self._get_lens_state() == self._initial_lens_state

    @contextmanager
    def _register_hooks(self, hooks: Hooks, is_fused: bool) -> Iterator[None]:
        """Add hooks after any that are there, and remove exactly these."""
        sites: Any = self.fused.hook_sites if is_fused and self.fused else self.lens and self._hook_points
        handles = ExitStack()
        try:
            with self.lock:
                for name, hook in hooks:
                    if name not in sites:
                        raise HalluscopeError(f"This model has no hook named {name!r}.")
                    if is_fused:
                        handles.enter_context(sites[name].register(hook))
                    else:
                        handles.enter_context(sites[name].register_forward_hook(_bind_to_thread(hook)))
            yield
        finally:
            with self.lock:
                handles.close()


def _bind_to_thread(hook: Hook) -> Callable[..., Tensor | None]:
    thread = threading.get_ident()
    return lambda module, inputs, output: hook(output) if threading.get_ident() == thread else None
