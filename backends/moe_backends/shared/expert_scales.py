"""Per-expert numbers for kernels that take them as [L] tensors."""

import math

import torch
from torch import Tensor

from moe_contracts import ActivationType, MoEProblem

from .packing import Tensors


def up_to_gate_ratio(expert: Tensors, suffix: str) -> Tensor:
    """What is left of the up projection's scale when a kernel applies the gate's to both.

    silu(g) * u is linear in u, so the rest can be applied after the activation. No weight is
    rounded again, as it would be if the two scales were merged.
    """
    gate = expert[f"w1.{suffix}"]
    return expert.get(f"w3.{suffix}", gate) / gate


def check_weight_scales(expert: Tensors, suffix: str) -> None:
    """`up_to_gate_ratio` and its inverse must exist."""
    for key in (f"w1.{suffix}", f"w3.{suffix}"):
        if key in expert and expert[key] <= 0:
            raise ValueError(f"{key} must be positive for this backend, got {expert[key].item()}")


def check_static_scales(expert: Tensors, suffix: str) -> None:
    check_weight_scales(expert, suffix)
    for key in ("w1.input_scale", "w3.input_scale", "w2.input_scale"):
        if expert[key] <= 0:
            raise ValueError(
                f"{key} is missing or not positive. This backend rounds activations with the "
                "checkpoint's calibrated scales: choose another for weights that have none"
            )


def static_scales(expert: Tensors, suffix: str) -> dict[str, Tensor]:
    """The scales of two GEMMs on statically quantized rows, where real = code * step.

    The activation comes out divided by the ratio. So does its step, which cancels it.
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


def swiglu_constants(expert: Tensors, problem: MoEProblem) -> dict[str, Tensor]:
    """Nothing for plain Swiglu; else its three constants."""
    constants = problem.activation.constants
    if problem.activation.kind is ActivationType.Swiglu and math.isinf(constants.limit):
        return {}
    values = {
        "swiglu_alpha": constants.alpha,
        "swiglu_beta": constants.beta,
        "swiglu_limit": min(constants.limit, torch.finfo(torch.float32).max),
    }
    like = expert["w2.weight"]
    return {name: like.new_full((), value, dtype=torch.float32) for name, value in values.items()}
