"""Quantizing a matrix while it is loaded."""

from torch import Tensor

from moe_contracts import WeightFormat
from moe_core.resolution.discovery import dense_kernels


def quantize(weight: Tensor, weight_format: WeightFormat, projection: str) -> dict[str, Tensor]:
    """The format's canonical tensors. Where the CPU kernel can, it searches for the best scales."""
    kernels = dense_kernels()
    if kernels and (tensors := kernels.quantize(weight.cpu(), weight_format)):
        return tensors
    if not (weight := weight.float()).sum().isfinite():
        raise ValueError(f"NaN and infinity cannot be quantized to {weight_format.name}")
    tensors = weight_format.quantize(weight, projection)
    if "weight_scale_2" in tensors:
        # compressed-tensors stores its reciprocal. Only a reciprocal comes back from that exactly.
        tensors["weight_scale_2"] = 1 / (1 / tensors["weight_scale_2"])
    return tensors
