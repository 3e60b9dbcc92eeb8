"""Reduces a large dictionary to the weights that determine a subset of its latents."""

from dataclasses import dataclass, field, replace
from typing import override

import numpy as np
import torch
from jaxtyping import Float, Int
from sae_lens import TopKSAE, TopKSAEConfig
from sae_lens.registry import SAE_CLASS_REGISTRY
from sae_lens.saes.abstopk_sae import AbsTopK
from torch import Tensor, nn

from halluscope.sae.construction import PRUNED_TOPK, build_sae
from halluscope.sae.dictionary import Dictionary

_LATENT_AXES = {"W_enc": 1, "W_dec": 0, "b_enc": 0, "threshold": 0, "b_gate": 0, "b_mag": 0, "r_mag": 0}


@dataclass
class PrunedTopKSAEConfig(TopKSAEConfig):
    encoder_size: int = 0
    retained_latents: list[int] = field(default_factory=list)
    signed: bool = False  # AbsTopK

    @override
    @classmethod
    def architecture(cls) -> str:
        return PRUNED_TOPK


class PrunedTopKSAE(TopKSAE):
    """The full encoder, since all latents compete for the top k, and the retained latents' decoder rows."""

    cfg: PrunedTopKSAEConfig

    @override
    def initialize_weights(self) -> None:
        super().initialize_weights()
        self.W_enc = nn.Parameter(self.W_dec.new_zeros(self.cfg.d_in, self.cfg.encoder_size))
        self.b_enc = nn.Parameter(self.W_dec.new_zeros(self.cfg.encoder_size))
        self.preactivation_scale = nn.Parameter(self.W_dec.new_ones(self.cfg.encoder_size))

    @override
    def encode(self, x: Float[Tensor, "*token d_in"]) -> Float[Tensor, "*token latent"]:
        preactivations = (self.process_sae_in(x) @ self.W_enc + self.b_enc) * self.preactivation_scale
        activation_function = AbsTopK(self.cfg.k) if self.cfg.signed else self.activation_fn
        return activation_function(preactivations)[..., self.cfg.retained_latents]


def register_pruned_architecture() -> None:
    """Let SAE-Lens construct and load `PrunedTopKSAE`. Idempotent."""
    SAE_CLASS_REGISTRY[PRUNED_TOPK] = (PrunedTopKSAE, PrunedTopKSAEConfig)


def prune_dictionary(dictionary: Dictionary, latents: Int[np.ndarray, " latent"]) -> Dictionary:
    """A dictionary of only `latents` (sorted indices), with the same activations and decoder rows.

    An architecture whose encoder also reads the decoder, such as matching pursuit, is returned unchanged.
    """
    sae, indices = dictionary.sae, torch.from_numpy(latents).to(dictionary.sae.device)
    architecture, weights = sae.cfg.architecture(), sae.state_dict()
    config = sae.cfg.to_dict() | {"d_sae": len(latents)}
    if labels := sae.cfg.metadata.latent_labels:
        retained_labels = {key: labels[key] for key in map(str, latents) if key in labels}
        config["metadata"] = config["metadata"] | {"latent_labels": retained_labels}
    if architecture in ("standard", "gated", "jumprelu"):
        for name in weights.keys() & _LATENT_AXES.keys():
            weights[name] = weights[name].index_select(_LATENT_AXES[name], indices)
    elif architecture in ("topk", "abstopk"):
        register_pruned_architecture()
        scale = sae.W_dec.norm(dim=-1) if sae.cfg.rescale_acts_by_decoder_norm else torch.ones_like(sae.b_enc)
        weights |= {"W_dec": sae.W_dec[indices], "preactivation_scale": scale}
        config |= {"architecture": PRUNED_TOPK, "encoder_size": dictionary.size}
        config |= {"retained_latents": latents.tolist(), "signed": architecture == "abstopk"}
    else:
        return dictionary
    return replace(dictionary, sae=build_sae(config, weights), retained_latents=latents)
