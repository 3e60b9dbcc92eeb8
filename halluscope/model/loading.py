"""Loads a `transformers` model and its tokenizer by name, in the right precision."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
lazy import transformers

from halluscope.errors import HalluscopeError
from halluscope.progress import show_activity

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MISSING_KEYS_SHOWN = 5


def get_default_dtype(checkpoint_dtype: torch.dtype | None, device: torch.device) -> torch.dtype:
    """Return the checkpoint's own dtype where the hardware runs it natively, else float32."""
    if device.type == "cuda":
        native = {torch.float16, *[torch.bfloat16] * torch.cuda.is_bf16_supported(including_emulation=False)}
    else:
        native = (
            {torch.bfloat16}
            if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
            else set()
        )
    return checkpoint_dtype if checkpoint_dtype is not None and checkpoint_dtype in native else torch.float32


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Return the requested device. The default is CUDA if it is available."""
    try:
        resolved = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=resolved)
    except (RuntimeError, AssertionError) as error:
        raise HalluscopeError(f"The device {str(device)!r} is not available: {error}") from None
    return resolved


def resolve_commit(name: str, revision: str | None) -> str | None:
    """Return the Hub commit that `revision` points to, or `revision` itself for a local directory."""
    return getattr(transformers.utils.hub.resolve_revision(name, revision), "resolved", revision)


@show_activity("Loading the model")
def load_model(
    name: str,
    dtype: str | torch.dtype | None,
    device: Any,
    revision: str | None,
    device_map: Any,
    tokenizer: Any,
) -> tuple[Any, Any]:
    """Return the model, which has its adapter if `name` is a PEFT adapter, and the tokenizer."""
    if isinstance(dtype, str):
        if dtype not in DTYPES:
            raise HalluscopeError(f"Unknown dtype {dtype!r}. Choose from {', '.join(DTYPES)}.")
        dtype = DTYPES[dtype]
    device = resolve_device(device)
    try:
        with _delay_progress_bars():
            adapter_file = transformers.utils.find_adapter_config_file(name, revision=revision)
            base_name, base_revision = name, revision
            if adapter_file:
                adapter_config = json.loads(Path(adapter_file).read_text())
                base_name, base_revision = (
                    adapter_config["base_model_name_or_path"],
                    adapter_config.get("revision"),
                )
            model = _load_weights(base_name, base_revision, dtype, device, device_map)
            if adapter_file:
                _reject_missing_keys(
                    model.load_adapter(name, adapter_kwargs={"revision": revision}).missing_keys
                )
            has_own_tokenizer = not adapter_file or transformers.utils.cached_file(
                name, "tokenizer_config.json", revision=revision, _raise_exceptions_for_missing_entries=False
            )
            source, source_revision = (name, revision) if has_own_tokenizer else (base_name, base_revision)
            return model, tokenizer or load_tokenizer(source, source_revision)
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise HalluscopeError(
            f"Could not load the model {name!r}, which must be a Hugging Face model id or a local directory: "
            f"{str(error).strip().splitlines()[0]}"
        ) from error


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):
        raise ValueError("It has no tokenizer files.")
    return tokenizer


def _load_weights(
    name: str, revision: str | None, dtype: torch.dtype | None, device: torch.device, device_map: Any
) -> Any:
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(name, **options)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    loader: Any = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    model, report = loader.from_pretrained(
        name,
        dtype=dtype or get_default_dtype(config.dtype, device),
        device_map=device if device_map is None else device_map,
        output_loading_info=True,
        **options,
    )
    _reject_missing_keys(report["missing_keys"])
    return model


def _reject_missing_keys(keys: Any) -> None:
    if keys:
        shown = ", ".join(sorted(keys)[:_MISSING_KEYS_SHOWN])
        raise ValueError(
            f"The checkpoint has {len(keys)} missing keys, whose weights would be random: {shown}."
        )


@contextmanager
def _delay_progress_bars() -> Iterator[None]:
    """Show the progress bars of `transformers` only for slow work, and erase them at its end."""
    logging = transformers.utils.logging
    previous = logging.set_tqdm_hook(
        lambda create, args, kwargs: create(*args, **kwargs | {"delay": 2, "leave": False})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
