"""The providers that several units share, and checks of what their kernels require."""

import math
from collections.abc import Collection, Iterable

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
    "deepgemm", module="deep_gemm", distribution="sgl-deep-gemm", versions=">=0.1.5.post1,<0.4"
)
FLASHINFER = from_extra(
    "flashinfer",
    module="flashinfer",
    distribution="flashinfer-python",
    versions=">=0.7.6.post1,<=0.7.8",
)
BLACKWELL = (100, 103)

Verdicts = Iterable[MoEEligibility]


def require(holds: bool, reason: MoERejectReason, detail: str) -> MoEEligibility:
    return MoEEligibility.accept() if holds else MoEEligibility.refuse(reason, detail)


def needs_sm(deployment: MoEDeployment, sms: Collection[int], kernel: str) -> MoEEligibility:
    detail = f"{kernel} runs on SM {', '.join(map(str, sms))}, not on SM {deployment.env.sm}"
    return require(deployment.env.sm in sms, MoERejectReason.SM_UNSUPPORTED, detail)


def needs_bf16(problem: MoEProblem, kernel: str) -> MoEEligibility:
    detail = f"{kernel} takes bfloat16, not {problem.dtype}"
    return require(problem.dtype == torch.bfloat16, MoERejectReason.DTYPE_UNSUPPORTED, detail)


def quantizes_to(problem: MoEProblem, activation_format: ActivationFormat) -> MoEEligibility:
    """For a kernel that always quantizes activations. Its acceptance declares the format."""
    if problem.activation_format == activation_format:
        return MoEEligibility.accept(activation_format=activation_format)
    return MoEEligibility.refuse(
        MoERejectReason.QUANT_UNSUPPORTED,
        f"the kernel for {problem.weight_format.name} weights quantizes activations to "
        f'{activation_format}; allow that with activation_format="{activation_format}"',
    )


def needs_128_blocks(weight_format: Fp8BlockFormat) -> MoEEligibility:
    detail = f"FP8 blocks must be (128, 128), got {weight_format.block}"
    return require(weight_format.block == (128, 128), MoERejectReason.QUANT_UNSUPPORTED, detail)


def needs_no_bias(problem: MoEProblem) -> MoEEligibility:
    detail = f"the kernel for {problem.weight_format.name} weights takes no bias"
    return require(not problem.bias, MoERejectReason.BIAS_UNSUPPORTED, detail)


def needs_linear_up(problem: MoEProblem) -> MoEEligibility:
    """For a kernel with one scale for gate and up: see `expert_scales.up_to_gate_ratio`."""
    activation = problem.activation
    is_linear = activation.kind not in (ActivationType.SwigluBias, ActivationType.SiTu)
    return require(
        is_linear and math.isinf(activation.constants.limit),
        MoERejectReason.ACTIVATION_UNSUPPORTED,
        f"the kernel for {problem.weight_format.name} weights applies the up projection's own "
        f"scale after the activation, which is wrong for {activation}",
    )


def at_most(limit: int, value: int, name: str) -> MoEEligibility:
    detail = f"{name} can be at most {limit}, got {value}"
    return require(value <= limit, MoERejectReason.SHAPE_UNSUPPORTED, detail)
