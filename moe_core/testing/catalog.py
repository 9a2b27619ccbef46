"""The dtypes, weight formats, activations and routing methods that a case can name."""

import re
from typing import Any, get_args

import torch

from moe_contracts import (
    Activation,
    ActivationFormat,
    BlockIntFormat,
    Fp8BlockFormat,
    Fp8ChannelFormat,
    Fp8TensorFormat,
    Int4Format,
    Int8Format,
    MixedFormat,
    Mxfp4Format,
    Mxfp8Format,
    Nvfp4Format,
    RoutingSpec,
    SimpleActivation,
    SiTuActivation,
    SwigluActivation,
    SwigluBiasActivation,
    UnquantizedFormat,
    WeightFormat,
)

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp16": torch.float16}
ACTIVATION_FORMATS: tuple[ActivationFormat, ...] = get_args(ActivationFormat)

_BF16, _FP16 = torch.bfloat16, torch.float16
# As in GGUF's Q4_K and Q6_K, but with shorter super-groups, which keep the cases small.
_LIKE_Q4_K = BlockIntFormat(super_group=64, has_offset=True)
_LIKE_Q6_K = BlockIntFormat(bits=6, group_size=16, super_group=64)
# A name is the format's own, then what sets this variant apart.
FORMATS: dict[str, WeightFormat] = {
    "unquantized": UnquantizedFormat(),
    "fp8_tensor": Fp8TensorFormat(),
    "fp8_channel": Fp8ChannelFormat(),
    "fp8_block": Fp8BlockFormat(),
    "fp8_block-32x64": Fp8BlockFormat(block=(32, 64)),
    "mxfp8": Mxfp8Format(),
    "nvfp4": Nvfp4Format(),
    "mxfp4": Mxfp4Format(),
    "int8": Int8Format(),
    "int8-g32-bf16": Int8Format(group_size=32, scale_dtype=_BF16),
    "int8-g64-fp16-zero-order": Int8Format(
        group_size=64, scale_dtype=_FP16, has_zero_point=True, has_input_order=True
    ),
    "int4": Int4Format(),
    "int4-g32-bf16": Int4Format(group_size=32, scale_dtype=_BF16),
    "int4-g128-fp16": Int4Format(group_size=128, scale_dtype=_FP16),
    "int4-g32-fp16-zero": Int4Format(group_size=32, scale_dtype=_FP16, has_zero_point=True),
    "int4-g32-fp16-order": Int4Format(group_size=32, scale_dtype=_FP16, has_input_order=True),
    "int4-g128-prescale": Int4Format(group_size=128, has_pre_quant_scale=True),
    "int4-g32-zero-order-prescale": Int4Format(
        group_size=32, has_zero_point=True, has_input_order=True, has_pre_quant_scale=True
    ),
    "block_int-2-g16-super-offset": BlockIntFormat(
        bits=2, group_size=16, super_group=64, has_offset=True
    ),
    "block_int-3-g16-super": BlockIntFormat(bits=3, group_size=16, super_group=64),
    "block_int-4-offset": BlockIntFormat(has_offset=True),
    "block_int-4-super-nonlinear": BlockIntFormat(super_group=64, is_nonlinear=True),
    "block_int": BlockIntFormat(bits=5),
    "block_int-5-super-offset": BlockIntFormat(bits=5, super_group=64, has_offset=True),
    "mixed-kinds": MixedFormat(
        w1=Mxfp4Format(), w3=UnquantizedFormat(), w2=Int8Format(group_size=32, scale_dtype=_FP16)
    ),
    "mixed": MixedFormat(w1=_LIKE_Q4_K, w3=_LIKE_Q4_K, w2=_LIKE_Q6_K),
}

# Gate and up are of order 1 in a case, so each constant here changes the answer.
ACTIVATIONS: dict[str, Activation] = {
    "swiglu": SwigluActivation(),
    "swiglu-clamp": SwigluActivation(clamp=0.75),
    "swiglu_clamp_after": SwigluActivation(clamp=0.75, clamp_after_silu=True),
    "swiglu_bias": SwigluBiasActivation(2.5, 0.5),
    "swiglu_bias-clamp": SwigluBiasActivation(1.702, 1.0, clamp=0.75),
    "swiglu_bias-gpt_oss": SwigluBiasActivation(1.702, 1.0, clamp=7.0),
    "situ": SiTuActivation(0.75, 1.5),
    **{
        kind: SimpleActivation(kind)
        for kind in ("geglu", "geglu_tanh", "relu2", "relu", "silu", "gelu", "identity")
    },
}


def _routing(scoring: Any, renormalize: bool, **settings: Any) -> RoutingSpec:
    settings = {"norm_epsilon": 1e-20} | settings
    return RoutingSpec(top_k=1, scoring=scoring, renormalize=renormalize, **settings)


# A case sets `top_k`, and gives a selection bias to each method whose name has "biased".
ROUTINGS = {
    "softmax": _routing("softmax", False),
    "softmax-renormalized": _routing("softmax", True),
    "softmax-biased-floor": _routing("softmax", True, norm_floor=0.75),
    "softmax-grouped": _routing(
        "softmax", False, n_group=4, topk_group=2, group_score="max", scaling_factor=1.5
    ),
    "sigmoid": _routing("sigmoid", False),
    "sigmoid-renormalized": _routing("sigmoid", True, norm_epsilon=0.25),
    "sigmoid-biased": _routing("sigmoid", True, scaling_factor=2.0),
    "sigmoid-biased-grouped": _routing(
        "sigmoid", True, n_group=4, topk_group=2, scaling_factor=2.5
    ),
    "sqrt_softplus-biased": _routing("sqrt_softplus", True, scaling_factor=1.5),
}
ID_PATTERNS = ("distinct", "repeated", "holes", "skewed", "idle", "none", "edges")


def base_name(variant: str) -> str:
    """'int4-g32-bf16' -> 'int4'"""
    return re.split(r"[-+]", variant)[0]
