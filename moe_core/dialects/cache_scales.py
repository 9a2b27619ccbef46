"""The scales and zero points that quantizers store for the KV cache and for attention."""

import re

_NAMES = (
    # AutoFP8's single scale, then llm-compressor's and ModelOpt's for each of Q, K and V.
    r"(q|k|v|kv|prob)_(scale|zero_point|global_scale)",
    # ModelOpt's affine cache. Under another module these names are real biases, as in BEiT.
    r"\w+_proj\w*\.(k|v)_bias",
    # Quark, and llm-compressor before it named them k_scale and v_scale.
    r"(q|k|v|qkv)_proj\.output_(scale|zero_point)|prob_output_(scale|zero_point)",
    r"(k|v)_cache\.scale",
    # The state of ModelOpt's own quantizers, where an export left it.
    r"(q|k|v|p)_bmm_quantizer\._(amax|bias_value)",
)
_CACHE_SCALE = re.compile(rf"(^|\.)({'|'.join(_NAMES)})$")


def is_cache_scale(key: str) -> bool:
    """Whether a quantized checkpoint's tensor serves only a quantized cache or attention.

    >>> [is_cache_scale(f"self_attn.k_proj.{name}") for name in ("k_scale", "weight_scale")]
    [True, False]
    """
    return _CACHE_SCALE.search(key) is not None
