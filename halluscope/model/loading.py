"""Loads a `transformers` model and its tokenizer by name, in the right precision."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
lazy import transformers
lazy from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars

from halluscope.errors import InputError
from halluscope.progress import ProgressBar, show_activity

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MISSING_KEYS_SHOWN = 5


def get_default_dtype(checkpoint_dtype: torch.dtype | None, device: torch.device) -> torch.dtype:
    """Return the checkpoint's own dtype where the hardware runs it natively, else float32."""
    if device.type == "cuda" and checkpoint_dtype == torch.float16:
        return torch.float16
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if checkpoint_dtype == torch.bfloat16 and has_bfloat16 else torch.float32


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Return the requested device. The default is CUDA if it is available."""
    try:
        resolved = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=resolved)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {str(device)!r} is not available: {error}") from None
    return resolved


def resolve_commit(name: str, revision: str | None) -> str | None:
    """Return the Hub commit that `revision` points to, or `revision` itself for a local directory."""
    return getattr(transformers.utils.hub.resolve_revision(name, revision), "resolved", revision)


@contextmanager
def _replace_progress_bars() -> Iterator[type[ProgressBar] | None]:
    """Replace the libraries' bars, which leave a widget in a notebook. Yield the class for downloads."""
    logging = transformers.utils.logging
    bar_class = None if are_progress_bars_disabled() else ProgressBar
    create_bar = ProgressBar if logging.is_progress_bar_enabled() else logging.EmptyTqdm
    previous = logging.set_tqdm_hook(lambda _, args, options: create_bar(*args, **options))
    try:
        with disable_progress_bars():
            yield bar_class
    finally:
        logging.set_tqdm_hook(previous)


@show_activity("Loading the model")
def load_model(
    name: str, dtype: Any, device: Any, revision: str | None, device_map: Any, tokenizer: Any
) -> tuple[Any, Any]:
    """Return the model, which has its adapter if `name` is a PEFT adapter, and the tokenizer."""
    if isinstance(dtype, str):
        if dtype not in DTYPES:
            raise InputError(f"Unknown dtype {dtype!r}. Choose from {', '.join(DTYPES)}.")
        dtype = DTYPES[dtype]
    device = resolve_device(device)
    try:
        with _replace_progress_bars() as bar_class:
            adapter_file = transformers.utils.find_adapter_config_file(name, revision=revision)
            base_name, base_revision = name, revision
            if adapter_file:
                adapter_config = json.loads(Path(adapter_file).read_text())
                base_name = adapter_config["base_model_name_or_path"]
                base_revision = adapter_config.get("revision")
            model = _load_weights(base_name, base_revision, dtype, device, device_map, bar_class)
            if adapter_file:
                report = model.load_adapter(name, adapter_kwargs={"revision": revision})
                _reject_missing_keys(report.missing_keys)
            has_own_tokenizer = not adapter_file or _find_file(name, "tokenizer_config.json", revision)
            source, source_revision = (name, revision) if has_own_tokenizer else (base_name, base_revision)
            return model, tokenizer or load_tokenizer(source, source_revision)
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"Could not load the model {name!r}, which must be a Hugging Face model id or a local directory: "
            f"{str(error).strip().splitlines()[0]}"
        ) from error


@_replace_progress_bars()
def load_tokenizer(name: str, revision: str | None = None) -> Any:
    # With `mistral-common` installed, the default for Mistral is a tokenizer without character offsets.
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, revision=revision, trust_remote_code=False, mistral_format=False
    )
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):
        raise ValueError("It has no tokenizer files.")
    # A multimodal checkpoint may store the template with its processor only.
    if not tokenizer.chat_template and (path := _find_file(name, "chat_template.json", revision)):
        tokenizer.chat_template = json.loads(Path(path).read_bytes()).get("chat_template")
    return tokenizer


def _find_file(name: str, filename: str, revision: str | None) -> str | None:
    options = {f"_raise_exceptions_for_{kind}": False for kind in ("missing_entries", "connection_errors")}
    return transformers.utils.cached_file(name, filename, revision=revision, **options)


def _select_dtype(config: Any, device: torch.device) -> torch.dtype | str:
    """Return the default dtype, or "auto" if only the weights have it and the device runs half precision."""
    if config.model_type == "gpt_neox":  # Pythia's attention scores exceed float16's range and precision
        return torch.float32
    stored = config.dtype or config.get_text_config().dtype
    if stored is None and get_default_dtype(torch.bfloat16, device) == torch.bfloat16:
        return "auto"
    return get_default_dtype(stored, device)


def _load_weights(
    name: str, revision: str | None, dtype: Any, device: torch.device, device_map: Any, bar_class: Any
) -> Any:
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(name, **options)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    loader: Any = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    dtype = dtype or _select_dtype(config, device)
    options |= {"dtype": dtype, "device_map": device if device_map is None else device_map}
    model, report = loader.from_pretrained(name, output_loading_info=True, tqdm_class=bar_class, **options)
    _reject_missing_keys(report["missing_keys"])
    is_emulated = dtype == "auto" and get_default_dtype(model.dtype, device) != model.dtype
    return model.float() if is_emulated else model


def _reject_missing_keys(keys: Any) -> None:
    if keys:
        shown = ", ".join(sorted(keys)[:_MISSING_KEYS_SHOWN])
        raise ValueError(f"The checkpoint has {len(keys)} missing keys, which would be random: {shown}.")
