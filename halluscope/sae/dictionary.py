"""A SAE-Lens SAE with its input preprocessing."""

import copy
import shutil
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from halluscope.errors import InputError
from halluscope.model import Feature, Signal
from halluscope.model.hooks import HOOK_NAMES, Hook
from halluscope.sae.construction import parse_hook_name
from halluscope.sae.validation import require_choice

type HiddenStates = Float[Tensor, "token width"]  # the model's activations at a dictionary's site
type Codes = Float[Tensor, "token latent"]
type NamedHook = tuple[str, Hook]

# An SAE that normalizes its input stores the scale in `encode` and consumes it in the next `decode`.
_SAE_LOCK = threading.RLock()
_OUTLIER_NORM_RATIO = 5


@dataclass(frozen=True, eq=False, repr=False)
class Dictionary:
    """An SAE and the preprocessing that maps a model's activations to its inputs. Thread-safe.

    Attributes:
        sae: The SAE-Lens object.
        name: Identifies the dictionary in tables, such as "resid_post.18".
        centered: Subtract each token's mean, for an SAE trained with `center_writing_weights`.
        input_offset: Subtracted from the activations, for an SAE trained with `fold_value_biases`.
        max_norm: Tokens whose input norm exceeds this are attention sinks, and encode to zero.
        retained_latents: For a pruned dictionary, the original index of each of its latents.
    """

    sae: Any
    name: str
    centered: bool = False
    input_offset: Float[Tensor, " width"] | None = None
    max_norm: float | None = None
    retained_latents: Int[np.ndarray, " latent"] | None = None

    @property
    def site(self) -> tuple[str, int]:
        """The signal kind and the layer index of its input."""
        return parse_hook_name(self.sae.cfg.metadata.hook_name)

    @property
    def signal(self) -> Signal:
        kind, layer = self.site
        return Signal(kind, [layer])

    @property
    def feature(self) -> Feature:
        """The unreduced activations of the answer tokens at `site`."""
        return Feature(self.signal, None)

    @property
    def hook_name(self) -> str:
        """The TransformerLens hook at `site`."""
        kind, layer = self.site
        return HOOK_NAMES[kind].format(layer)

    @property
    def size(self) -> int:
        return self.sae.cfg.d_sae

    @property
    def latent_indices(self) -> Int[np.ndarray, " latent"]:
        """The latent index of each column of `encode`."""
        return np.arange(self.size) if self.retained_latents is None else self.retained_latents

    @cached_property
    def labels(self) -> pd.DataFrame:
        """Each `latent` with its `label` ("" if none), `label_score` and whether it is `supervised`."""
        metadata, indices = self.sae.cfg.metadata, self.latent_indices
        stored = metadata.latent_labels or {}
        rows = [(index, *stored.get(str(index), ("", None))) for index in indices.tolist()]
        table = pd.DataFrame(rows, columns=["latent", "label", "label_score"]).astype({"label_score": float})
        return table.assign(supervised=np.isin(indices, metadata.supervised_latents or []))

    @property
    def input_slice(self) -> slice:
        """The units that the SAE reads: all of them, or one attention head's."""
        start = (self.sae.cfg.metadata.hook_head_index or 0) * self.sae.cfg.d_in
        return slice(start, start + self.sae.cfg.d_in)

    def __repr__(self) -> str:
        return f"Dictionary({self.name!r}, {self.size} latents on {self.sae.cfg.metadata.hook_name})"

    def with_labels(self, table: pd.DataFrame) -> Self:
        """A copy that shares the weights, and has the labels of `table` in its SAE-Lens metadata.

        Args:
            table: The columns `latent`, `label` and `label_score`, as from `describe_latents`.
        """
        self.find_columns(table.latent.tolist())
        sae = copy.copy(self.sae)
        sae.cfg = copy.deepcopy(sae.cfg)
        sae.cfg.metadata.latent_labels = (sae.cfg.metadata.latent_labels or {}) | {
            str(latent): [label, None if pd.isna(score) else round(float(score), 4)]
            for latent, label, score in zip(table.latent, table.label, table.label_score, strict=True)
        }
        return replace(self, sae=sae)

    def find_columns(self, latents: Sequence[int]) -> list[int]:
        """The columns of `encode` that hold these latent indices."""
        indices = self.latent_indices
        if len(missing := np.setdiff1d(latents, indices)):
            pruned_reason = "a saved detector retains only the latents that it scores or lists"
            reason = f"it has {self.size} latents" if self.retained_latents is None else pruned_reason
            raise InputError(f"There is no latent {missing[0]} in {self.name}: {reason}.")
        return indices.searchsorted(latents).tolist()

    def preprocess(self, activations: Float[Tensor, "*token width"]) -> Float[Tensor, "*token d_in"]:
        inputs = activations.to(self.sae.W_dec)
        if self.input_offset is not None:
            inputs = inputs - self.input_offset.to(inputs)
        inputs = inputs[..., self.input_slice]
        return inputs - inputs.mean(-1, keepdim=True) if self.centered else inputs

    def normalize(self, inputs: Float[Tensor, "*token d_in"]) -> Float[Tensor, "*token d_in"]:
        """Apply the SAE's own input normalization and subtract its decoder bias."""
        with _SAE_LOCK:
            return self.sae.process_sae_in(inputs)

    def get_outlier_mask(self, inputs: Float[Tensor, "*token d_in"]) -> Bool[Tensor, "*token"]:
        return inputs.norm(dim=-1) > (np.inf if self.max_norm is None else self.max_norm)

    def encode(self, activations: Float[Tensor, "*token width"]) -> Float[Tensor, "*token latent"]:
        """The latent activations, which are zero for attention sinks."""
        inputs = self.preprocess(activations)
        with _SAE_LOCK:
            codes = self.sae.encode(inputs)
        return codes.masked_fill(self.get_outlier_mask(inputs)[..., None], 0).to(activations.device)

    def encode_columns(self, activations: HiddenStates, columns: Int[Tensor, " latent"]) -> Codes:
        """`encode(activations)[:, columns]`. JumpReLU latents are independent, so no others are computed."""
        sae = self.sae
        # Gathering most of the encoder costs more than it saves.
        if sae.cfg.architecture() != "jumprelu" or 2 * len(columns) > self.size:
            return self.encode(activations)[:, columns]
        inputs = self.preprocess(activations)
        codes = torch.addmm(sae.b_enc[columns], self.normalize(inputs), sae.W_enc[:, columns])
        is_zero = (codes <= sae.threshold[columns].clamp(min=0)) | self.get_outlier_mask(inputs)[:, None]
        return codes.masked_fill(is_zero, 0).to(activations.device)

    def reconstruct(self, activations: HiddenStates) -> tuple[Codes, Float[Tensor, "token d_in"]]:
        """`encode` as a sparse COO tensor, and its reconstruction of `preprocess(activations)`."""
        sae, inputs = self.sae, self.preprocess(activations)
        with _SAE_LOCK:
            if sae.cfg.architecture() != "jumprelu":
                codes = self.encode(activations.to(inputs.device))
                return codes.to_sparse(), sae.decode(codes)
            # The widest dictionaries are JumpReLU, where dense intermediates would dominate the run time.
            preactivations = torch.addmm(sae.b_enc, sae.process_sae_in(inputs), sae.W_enc)
            indices = (preactivations > sae.threshold.clamp(min=0)).nonzero().T
            indices = indices[:, ~self.get_outlier_mask(inputs)[indices[0]]]
            values, shape = preactivations[*indices], preactivations.shape
            codes = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True, is_coalesced=True)
            return codes, sae.decode(codes)

    def compute_deviation(self, activations: HiddenStates) -> HiddenStates:
        """The latents' output plus the reconstruction error: all but the decoder bias. Zero for sinks."""
        inputs = self.preprocess(activations)
        with _SAE_LOCK:
            bias = self.sae.decode(torch.zeros_like(self.sae.encode(inputs)))
        deviation, is_sink = torch.zeros_like(activations), self.get_outlier_mask(inputs)
        deviation[:, self.input_slice] = (inputs - bias).masked_fill(is_sink[:, None], 0)
        return deviation

    def compute_contributions(self, activations: HiddenStates, gradients: HiddenStates) -> Codes:
        """Each latent's activation × (its decoder direction · gradient), in the model's own scale."""
        with _SAE_LOCK, torch.enable_grad():
            codes = self.encode(activations.to(self.sae.W_dec.device)).detach().requires_grad_()
            output_gradients = gradients[:, self.input_slice].to(codes)
            (code_gradients,) = torch.autograd.grad(self.sae.decode(codes), codes, output_gradients)
        return codes.detach() * code_gradients

    def build_scaling_hook(self, latents: Sequence[int], factor: float, offset: float = 0.0) -> NamedHook:
        """A hook that sets `latents` to factor × activation + offset, and keeps the reconstruction error."""
        columns = self.find_columns(latents)

        def scale_latents(activations: Float[Tensor, "batch pos *unit"]) -> Float[Tensor, "batch pos *unit"]:
            flattened = activations.flatten(2).clone()
            is_inlier = ~self.get_outlier_mask(self.preprocess(flattened))[..., None]
            with _SAE_LOCK:
                codes = self.encode(flattened.to(self.sae.W_dec.device))
                delta = torch.zeros_like(codes)
                delta[..., columns] = (factor - 1) * codes[..., columns] + offset * is_inlier
                # A single call, because `decode` consumes the normalization state.
                decoded_delta, decoded_zero = self.sae.decode(torch.stack([delta, torch.zeros_like(delta)]))
            flattened[..., self.input_slice] += (decoded_delta - decoded_zero).to(flattened)
            return flattened.view(activations.shape)

        return self.hook_name, scale_latents

    def get_neuronpedia_url(self, latent: int) -> str | None:
        page = self.sae.cfg.metadata.neuronpedia_id
        return f"https://www.neuronpedia.org/{page}/{latent}" if page else None

    def save(self, directory: str | Path) -> None:
        """Write the SAE to `directory` in SAE-Lens's format, in float16 if that changes no weight."""
        sae = self.sae
        if all(torch.equal(weight.half().to(weight), weight) for weight in sae.state_dict().values()):
            sae = copy.deepcopy(sae).to(torch.float16)
        weights_path, config_path = sae.save_model(directory)
        shutil.copymode(config_path, weights_path)  # safetensors ignores the umask


def compute_max_norm(norms: Float[Tensor, " token"]) -> float:
    """The threshold that separates attention sinks from the other tokens of a data set."""
    return float(_OUTLIER_NORM_RATIO * norms.median())


def resolve_latents(dictionaries: Sequence[Dictionary], latents: Any) -> dict[Dictionary, list[int]]:
    """Group latent indices by dictionary.

    Args:
        dictionaries: The dictionaries that the latents may belong to.
        latents: An index, a (dictionary, index) pair, a ranking row, or any collection of these.
    """
    if isinstance(latents, pd.DataFrame):
        latents = [row for _, row in latents.iterrows()]
    elif not np.iterable(latents) or isinstance(latents, str) or _parse_latent(latents):
        latents = [latents]
    by_name = {dictionary.name: dictionary for dictionary in dictionaries}
    grouped: dict[Dictionary, list[int]] = {}
    for entry in latents:
        if not (parsed := _parse_latent(entry)):
            raise InputError(
                f"A latent must be an integer, a (dictionary, integer) pair or a ranking row, got {entry!r}."
            )
        name, index = parsed
        if name is None and len(by_name) > 1:
            raise InputError(f"There are several dictionaries. Specify one of: {', '.join(by_name)}.")
        name = dictionaries[0].name if name is None else name
        require_choice("dictionary", name, by_name)
        dictionary = by_name[name]
        dictionary.find_columns([index])
        if index not in grouped.setdefault(dictionary, []):
            grouped[dictionary].append(index)
    return grouped


def _parse_latent(entry: Any) -> tuple[str | None, int] | None:
    """The dictionary name and the index, or None if `entry` is not a single latent."""
    match entry:
        case bool():
            return None
        case Integral():
            return None, int(entry)
        case object(dictionary=str(name), latent=Integral() as index):
            return name, int(index)
        case {"dictionary": str(name), "latent": Integral() as index} | [str(name), Integral() as index]:
            return name, int(index)
    return None
