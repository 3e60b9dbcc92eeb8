"""TransformerLens hook names for each kind of signal."""

from collections.abc import Callable

from torch import Tensor

Hook = Callable[[Tensor], Tensor | None]  # returns a replacement for the activation, or None
FINAL_HOOK = "unembed.hook_in"
HOOK_NAMES = {
    "resid_pre": "blocks.{}.hook_resid_pre",
    "resid_mid": "blocks.{}.hook_resid_mid",
    "resid_post": "blocks.{}.hook_resid_post",
    "attn_out": "blocks.{}.hook_attn_out",
    "mlp_in": "blocks.{}.mlp.hook_in",  # after the norm
    "mlp_out": "blocks.{}.hook_mlp_out",
    "z": "blocks.{}.attn.hook_z",  # the heads' outputs, concatenated
    "lookback": "blocks.{}.attn.hook_pattern",  # from the row that predicts the token
    "lookback_own": "blocks.{}.attn.hook_pattern",  # from the token's own row
    "likelihood": FINAL_HOOK,  # the token's surprisal, and the entropy of the distribution that predicts it
    "overlap": FINAL_HOOK,  # matches with the context's tokens; it has one layer, but reads no activation
    "final": FINAL_HOOK,  # the last layer's state, after the final norm
}
ATTENTION_KINDS = ("z", "lookback", "lookback_own")  # absent from layers with linear attention
