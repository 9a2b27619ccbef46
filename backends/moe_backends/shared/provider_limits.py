"""The providers that several units share, and refusals in common words.

Each function gives a refusal, or None if the problem is within the limit.
"""

import math
from collections.abc import Collection

import torch

from moe_contracts import (
    ActivationFormat,
    ActivationType,
    Fp8BlockFormat,
    MoEDeployment,
    MoEEligibility,
    MoEProblem,
    MoEProvider,
    MoERejectReason,
)


def from_extra(extra: str, *, module: str, distribution: str, versions: str) -> MoEProvider:
    install = f'pip install "moe-core[{extra}]"'
    return MoEProvider(
        module=module, distributions=(distribution,), versions=versions, install=install
    )


DEEP_GEMM = from_extra(
    "deepgemm", module="deep_gemm", distribution="sgl-deep-gemm", versions=">=0.1.5.post1,<0.3"
)
FLASHINFER = from_extra(
    "flashinfer", module="flashinfer", distribution="flashinfer-python", versions="==0.7.8"
)
BLACKWELL = (100, 103)

Refusal = MoEEligibility | None


def needs_sm(deployment: MoEDeployment, sms: Collection[int], kernel: str) -> Refusal:
    if deployment.env.sm in sms:
        return None
    return MoEEligibility.refuse(
        MoERejectReason.SM_UNSUPPORTED,
        f"{kernel} runs on SM {', '.join(map(str, sms))}, not on SM {deployment.env.sm}",
    )


def needs_bf16(problem: MoEProblem, kernel: str) -> Refusal:
    if problem.dtype == torch.bfloat16:
        return None
    return MoEEligibility.refuse(
        MoERejectReason.DTYPE_UNSUPPORTED, f"{kernel} takes bfloat16, not {problem.dtype}"
    )


def needs_rows_in(problem: MoEProblem, row_format: ActivationFormat) -> Refusal:
    if problem.activation_format == row_format:
        return None
    return MoEEligibility.refuse(
        MoERejectReason.QUANT_UNSUPPORTED,
        f"the kernel for {problem.weight_format.name} weights rounds activations to {row_format}; "
        f'allow that with activation_format="{row_format}"',
    )


def needs_128_blocks(problem: MoEProblem) -> Refusal:
    weight_format = problem.weight_format
    if not isinstance(weight_format, Fp8BlockFormat) or tuple(weight_format.block) == (128, 128):
        return None
    return MoEEligibility.refuse(
        MoERejectReason.QUANT_UNSUPPORTED,
        f"FP8 blocks must be (128, 128), got {weight_format.block}",
    )


def needs_no_bias(problem: MoEProblem) -> Refusal:
    if not problem.bias:
        return None
    return MoEEligibility.refuse(
        MoERejectReason.BIAS_UNSUPPORTED,
        f"the kernel for {problem.weight_format.name} weights takes no bias",
    )


def needs_linear_up(problem: MoEProblem) -> Refusal:
    """For a kernel with one scale for gate and up: see `expert_scales.up_to_gate_ratio`."""
    activation = problem.activation
    is_linear = activation.kind not in (ActivationType.SwigluBias, ActivationType.SiTu)
    if is_linear and math.isinf(activation.constants.limit):
        return None
    return MoEEligibility.refuse(
        MoERejectReason.ACTIVATION_UNSUPPORTED,
        f"the kernel for {problem.weight_format.name} weights applies the up projection's own "
        f"scale after the activation, which is wrong for {activation}",
    )


def at_most(limit: int, value: int, name: str) -> Refusal:
    if value <= limit:
        return None
    return MoEEligibility.refuse(
        MoERejectReason.SHAPE_UNSUPPORTED, f"{name} can be at most {limit}, got {value}"
    )
