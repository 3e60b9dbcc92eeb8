"""Finds and loads dictionaries from releases, directories and objects, and checks them against a model."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from einops import einsum, repeat
from jaxtyping import Float
from safetensors import SafetensorError
from torch import Tensor
lazy from sae_lens import SAE, TrainingSAE
lazy from sae_lens.loading import pretrained_sae_loaders as loaders
lazy from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

from halluscope.errors import CheckpointError, HalluscopeError, InputError, ModelMismatchError
from halluscope.model import HookedModel
from halluscope.pretrained import find_pretrained_directory
from halluscope.progress import show_activity
from halluscope.sae import construction
from halluscope.sae.dictionary import Dictionary
lazy from halluscope.sae.pruning import register_pruned_architecture

_SPARSIFY_WEIGHTS = "sae.safetensors"
GENERAL_RELEASE = "general"
_UNSUPPORTED_KINDS = ("transcoder", "crosscoder", "temporal")
# The parts of a model's name that distinguish fine-tunes, revisions and mirrors of one base model.
_VARIANT_PATTERN = re.compile(r"^meta-|(-(it|instruct|chat|thinking|pt|base|small|hf|v\d+\.\d+|\d{4}))+$")


def load_dictionaries(spec: Any, model: HookedModel) -> list[Dictionary]:
    """Load dictionaries onto the model's device, each with a unique name.

    Args:
        spec: "general", "release:id", (release, id), a SAE-Lens or sparsify directory, an `SAE`, a
            `Dictionary`, or a list of these.
        model: The model whose activations they will encode.
    """
    dictionaries: list[Dictionary] = []
    for source in spec if isinstance(spec, list | tuple) and not _is_release_pair(spec) else [spec]:
        if source == GENERAL_RELEASE and not (source := find_general_dictionary(model.name)):
            raise ModelMismatchError(
                f"sae='general' is shipped for SmolLM2-360M-Instruct and SmolLM2-135M-Instruct, not for "
                f"{model.name}. Omit `sae` to train a dictionary, or see `pretrained_releases(model)`."
            )
        if isinstance(source, Dictionary):
            _validate_site(source.sae, model)
            dictionary = source
        else:
            dictionary = _create_dictionary(load_sae(source), model)
        if any(other.name == dictionary.name for other in dictionaries):
            dictionary = replace(dictionary, name=f"{dictionary.name}#{len(dictionaries)}")
        dictionary.sae.to(model.device)
        dictionaries.append(dictionary)
    if not dictionaries:
        raise InputError("sae must name at least one dictionary, got an empty list.")
    return dictionaries


@show_activity("Loading a dictionary")
def load_sae(source: Any) -> Any:
    """A frozen float32 inference SAE. An SAE object is copied, and stays unchanged."""
    if isinstance(source, SAE):
        weights = {name: weight.clone() for name, weight in source.state_dict().items()}
        if isinstance(source, TrainingSAE):
            source.process_state_dict_for_saving_inference(weights)
            return construction.build_sae(source.cfg.get_inference_sae_cfg_dict(), weights)
        return construction.build_sae(source.cfg.to_dict(), weights)
    try:
        if isinstance(source, str | Path) and Path(source).expanduser().is_dir():
            return _load_directory(Path(source).expanduser())
        release, _, sae_id = (":".join(source) if _is_release_pair(source) else str(source)).partition(":")
        if sae_id and isinstance(source, str | tuple):
            return _load_release(release, sae_id)
    except HalluscopeError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise CheckpointError(f"Could not load the dictionary {source}: {error}") from None
    raise InputError(
        f"{source!r} is not a dictionary. Pass a SAE-Lens or sparsify directory, 'release:id' or an SAE."
    )


def compute_value_bias(model: HookedModel, layer: int, fold_ln: bool) -> Float[Tensor, " head_d_head"]:
    """The constant that `fold_value_biases` removes from `hook_z`: b_V + ln1.bias @ W_V (if `fold_ln`)."""
    block, config = model.lens.blocks[layer], model.lens.cfg
    value_bias = getattr(block.attn, "b_V", None)
    norm_bias = getattr(block.ln1, "bias", getattr(block.ln1, "b", None)) if fold_ln else None
    terms = [] if value_bias is None else [value_bias.float()]
    if norm_bias is not None:
        terms.append(einsum(norm_bias.float(), block.attn.W_V.float(), "model, head model unit -> head unit"))
    if not terms:
        return torch.zeros(config.n_heads * config.d_head)
    bias = torch.stack(terms).sum(0).detach().cpu()
    return repeat(bias, "head unit -> (head group unit)", group=config.n_heads // len(bias))


def _is_release_pair(spec: Any) -> bool:
    is_string_pair = isinstance(spec, tuple) and len(spec) == 2 and all(isinstance(x, str) for x in spec)
    if not is_string_pair or GENERAL_RELEASE in spec:
        return False
    return ":" not in spec[1] and not Path(spec[1]).expanduser().is_dir()


def _load_directory(directory: Path) -> Any:
    if nested := sorted(path.parent.name for path in directory.glob(f"*/{_SPARSIFY_WEIGHTS}")):
        raise InputError(f"{directory} is a sparsify run. Pass one of its subdirectories: {nested}.")
    is_sparsify = (directory / _SPARSIFY_WEIGHTS).is_file()
    loader = loaders.sparsify_disk_loader if is_sparsify else loaders.sae_lens_disk_loader
    converter, metadata = _wrap_loader(loader)
    register_pruned_architecture()
    sae = SAE.load_from_disk(directory, dtype="float32", converter=converter)
    if is_sparsify:
        # sparsify reads a module's output. SAE-Lens renames it to a hook that follows any post-sublayer norm.
        metadata["hook_name"] = re.sub(r"hook_(mlp|attn)_out$", r"\1.hook_out", metadata["hook_name"])
    return construction.finalize_sae(sae, metadata)


def _load_release(release: str, sae_id: str) -> Any:
    entry = get_pretrained_saes_directory().get(release)
    if entry and (kind := _find_unsupported_kind(entry)):  # checked before the download
        raise InputError(
            f"The release {release!r} holds {kind} dictionaries, which are not supported. "
            f"Supported releases for its model: {', '.join(pretrained_releases(entry.model)) or 'none'}."
        )
    loader = loaders.NAMED_PRETRAINED_SAE_LOADERS[loaders.get_conversion_loader_name(release)]
    converter, metadata = _wrap_loader(loader)
    return construction.finalize_sae(SAE.from_pretrained(release, sae_id, converter=converter), metadata)


def _wrap_loader(loader: Callable[..., tuple]) -> tuple[Callable[..., tuple], dict[str, Any]]:
    """A SAE-Lens converter that applies `split_metadata`, and the dict that it fills with the metadata."""
    metadata: dict[str, Any] = {}

    def convert(*args: Any, **kwargs: Any) -> tuple:
        raw_config, *outputs = loader(*args, **kwargs)
        config, loaded_metadata = construction.split_metadata(loaders.handle_config_defaulting(raw_config))
        metadata.update(loaded_metadata)
        # Without a current version, SAE-Lens would convert the config a second time and drop its metadata.
        return config | {"sae_lens_version": "6.0.0"}, *outputs

    return convert, metadata


def _create_dictionary(sae: Any, model: HookedModel) -> Dictionary:
    kind, layer = _validate_site(sae, model)
    processing = sae.cfg.metadata.model_from_pretrained_kwargs or {}
    dictionary = Dictionary(sae, f"{kind}.{layer}", max_norm=sae.cfg.metadata.max_norm)
    if kind == "z" and processing.get("fold_value_biases"):
        offset = compute_value_bias(model, layer, bool(processing.get("fold_ln")))
        return replace(dictionary, input_offset=offset)
    centered = bool(processing.get("center_writing_weights")) and kind not in ("z", "mlp_in")
    return replace(dictionary, centered=centered)


def _validate_site(sae: Any, model: HookedModel) -> tuple[str, int]:
    """Return the signal kind and the layer index, if the model has that activation at the SAE's width."""
    metadata = sae.cfg.metadata
    kind, layer = construction.parse_hook_name(metadata.hook_name)
    head = metadata.hook_head_index
    if head is not None and not (kind == "z" and 0 <= head < model.n_heads):
        raise InputError(
            f"hook_head_index requires hook_z and a head in [0, {model.n_heads}), "
            f"got {head} on {metadata.hook_name}."
        )
    head_count = model.n_heads if head is None else 1
    width = head_count * model.architecture.d_head if kind == "z" else model.d_model
    if layer >= model.n_layers or sae.cfg.d_in != width:
        raise ModelMismatchError(
            f"The dictionary reads {metadata.hook_name} at width {sae.cfg.d_in}, but {model.name} has "
            f"{model.n_layers} layers and width {width} there. It was trained on {metadata.model_name}."
        )
    post_norm = "ln2_post" if kind == "mlp_out" else "ln1_post"
    if construction.is_module_output(metadata.hook_name) and hasattr(model.lens.blocks[layer], post_norm):
        raise InputError(
            f"The dictionary reads {metadata.hook_name}, which precedes {post_norm} in {model.name}. Only "
            f"the normalized output, blocks.{layer}.hook_{kind}, is supported."
        )
    return kind, layer


@show_activity("Loading SAE-Lens")
def pretrained_releases(model: HookedModel | str) -> list[str]:
    """The shipped "general" dictionary of a model, then SAE-Lens's releases for it or its base model.

    Args:
        model: A model, or its name.
    """
    name = model if isinstance(model, str) else model.name
    base_name, directory = _get_base_model_name(name), get_pretrained_saes_directory()
    releases = [key for key, entry in directory.items() if _get_base_model_name(entry.model) == base_name]
    releases = [key for key in releases if not _find_unsupported_kind(directory[key])]
    return [GENERAL_RELEASE, *releases] if find_general_dictionary(name) else releases


def find_general_dictionary(model_name: str) -> Path | None:
    """The SAE-Lens directory of the shipped dictionary, which is stored once, inside the shipped detector."""
    directory = find_pretrained_directory(model_name)
    return directory and next(directory.glob("state-*/dictionary-0"), None)


def _find_unsupported_kind(entry: Any) -> str | None:
    description = f"{entry.release} {entry.conversion_func}"
    return next((kind for kind in _UNSUPPORTED_KINDS if kind in description), None)


def _get_base_model_name(name: str) -> str:
    return _VARIANT_PATTERN.sub("", name.rstrip("/").split("/")[-1].lower())
