"""Per-expert numbers for kernels that take them as [L] tensors."""

import math

import torch
from torch import Tensor

from moe_contracts import Activation, ActivationType, MoEProblem

from .packing import Tensors


def up_to_gate_ratio(expert: Tensors, suffix: str) -> Tensor:
    """What is left of the up projection's scale when a kernel applies the gate's to both.

    silu(g) * u is linear in u, so the rest can be applied after the activation. No weight is
    quantized again, as it would be if the two scales were merged.
    """
    gate = expert[f"w1.{suffix}"]
    return expert.get(f"w3.{suffix}", gate) / gate


def check_weight_scales(expert: Tensors, suffix: str) -> None:
    """Kernels divide by `up_to_gate_ratio`, so it must be finite and not zero."""
    for key in (f"w1.{suffix}", f"w3.{suffix}"):
        if key in expert and expert[key] <= 0:
            raise ValueError(f"{key} must be positive for this backend, got {expert[key].item()}")


def check_static_scales(expert: Tensors, suffix: str) -> None:
    check_weight_scales(expert, suffix)
    for key in ("w1.input_scale", "w3.input_scale", "w2.input_scale"):
        if expert[key] <= 0:
            raise ValueError(
                f"{key} is missing or not positive. This backend quantizes activations with the "
                "checkpoint's calibrated scales: choose another for weights that have none"
            )


def static_scales(expert: Tensors, suffix: str) -> dict[str, Tensor]:
    """The scales of two GEMMs on statically quantized rows, where real = code * step.

    The activation's output is too small by `up_to_gate_ratio`. Dividing `step2` by the same ratio
    gives the codes that the true output would have.
    """
    step1 = torch.maximum(expert["w1.input_scale"], expert["w3.input_scale"])
    step2 = expert["w2.input_scale"] / up_to_gate_ratio(expert, suffix)
    return {
        "step1": step1,
        "step2": step2,
        "inverse_step1": 1 / step1,
        "inverse_step2": 1 / step2,
        "alpha1": step1 * expert[f"w1.{suffix}"],
        "alpha2": expert["w2.input_scale"] * expert[f"w2.{suffix}"],
    }


def weight_only_alphas(expert: Tensors) -> dict[str, Tensor]:
    """The output scales of two GEMMs on NVFP4 weights and 16-bit rows."""
    return {
        "alpha1": expert["w1.weight_scale_2"],
        "alpha2": expert["w2.weight_scale_2"] * up_to_gate_ratio(expert, "weight_scale_2"),
    }


def swiglu_arguments(activation: Activation) -> dict[str, float]:
    constants = activation.constants
    return {
        "swiglu_alpha": constants.alpha,
        "swiglu_beta": constants.beta,
        "swiglu_limit": min(constants.limit, torch.finfo(torch.float32).max),
    }


def swiglu_constants(expert: Tensors, problem: MoEProblem) -> dict[str, Tensor]:
    """`swiglu_arguments` as tensors. Plain Swiglu needs none."""
    activation = problem.activation
    if activation.kind is ActivationType.Swiglu and math.isinf(activation.constants.limit):
        return {}
    like, values = expert["w2.weight"], swiglu_arguments(activation)
    return {name: like.new_full((), value, dtype=torch.float32) for name, value in values.items()}
