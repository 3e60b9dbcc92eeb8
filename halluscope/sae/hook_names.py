"""Maps the hook name in an SAE's metadata to a signal kind and a layer."""

import re

from halluscope.errors import InputError
from halluscope.model.hooks import HOOK_NAMES

# A TransformerLens hook name, or the path of a `transformers` module whose output is read.
_HOOK_PATTERN = re.compile(r"(?:\w+\.)*?(?:blocks|layers|h)\.(?P<layer>\d+)(?:\.(?P<suffix>.+))?")
# With post-sublayer norms (Gemma 2), these precede the norm, and hook_mlp_out and hook_attn_out follow it.
_MODULE_OUTPUT_KINDS = {
    **dict.fromkeys(["mlp", "mlp.hook_out"], "mlp_out"),
    **dict.fromkeys(["attn", "self_attn", "attention", "attn.hook_out"], "attn_out"),
}
_KINDS_BY_SUFFIX = {
    **{f"hook_{kind}": kind for kind in ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")},
    **dict.fromkeys(["attn.hook_z", "hook_z", "attn.o.hook_in"], "z"),
    **dict.fromkeys(["hook_out", None], "resid_post"),
    "hook_in": "resid_pre",
    "mlp.hook_in": "mlp_in",
    **_MODULE_OUTPUT_KINDS,
}


def parse_hook_name(hook_name: str | None) -> tuple[str, int]:
    """Return the signal kind and the layer index."""
    match = _HOOK_PATTERN.fullmatch(hook_name or "")
    if not match or _KINDS_BY_SUFFIX.get(match["suffix"]) not in HOOK_NAMES:
        raise InputError(
            f"The dictionary's hook_name is {hook_name!r}. It must be a block's residual stream, MLP input "
            "or output, attention output or hook_z, such as 'blocks.6.hook_resid_post'."
        )
    return _KINDS_BY_SUFFIX[match["suffix"]], int(match["layer"])


def is_module_output(hook_name: str) -> bool:
    """Whether the hook is the output of the MLP or attention module itself, before any post-sublayer norm."""
    match = _HOOK_PATTERN.fullmatch(hook_name)
    return match is not None and match["suffix"] in _MODULE_OUTPUT_KINDS
