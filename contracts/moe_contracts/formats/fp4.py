"""Formats whose `weight` is uint8 [N, K/2]: two E2M1 codes a byte, the even element low."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .base import INPUT_SCALE, CanonicalTensor, WeightFormat
from .blocks import (
    apply_mx_scales,
    block_max,
    extract_mx_scales,
    pack_nibbles,
    spread,
    unpack_nibbles,
    usable_scale,
)
from .fp8 import FP8_MAX, round_to_fp8

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_CODES = CanonicalTensor(dtype=torch.uint8, n_block=1, k_block=2)


def _decode(packed: Tensor) -> Tensor:
    magnitudes = torch.tensor(_MAGNITUDES, dtype=torch.float32, device=packed.device)
    return torch.cat((magnitudes, -magnitudes))[unpack_nibbles(packed).int()]


def _encode(values: Tensor) -> Tensor:
    magnitudes = values.new_tensor(_MAGNITUDES)
    midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
    nearest = torch.bucketize(values.abs().contiguous(), midpoints, out_int32=True)
    return pack_nibbles(nearest.to(torch.uint8) | ((values < 0).to(torch.uint8) << 3))


@dataclass(frozen=True, kw_only=True)
class Nvfp4Format(WeightFormat):
    """W[n, k] = e2m1 * weight_scale[n, k // 16] (e4m3) * weight_scale_2 (fp32)."""

    name = "nvfp4"
    input_multiple = 16

    def tensors(self, projection: str, dtype: torch.dtype) -> dict[str, CanonicalTensor]:
        return {
            "weight": _CODES,
            "weight_scale": CanonicalTensor(dtype=torch.float8_e4m3fn, n_block=1, k_block=16),
            "weight_scale_2": CanonicalTensor(dtype=torch.float32),
            "input_scale": INPUT_SCALE,
        }

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        values = _decode(tensors["weight"])
        scale = tensors["weight_scale"].float() * tensors["weight_scale_2"]
        return values * spread(scale, 1, 16, values.shape)

    def quantize(self, weight: Tensor, projection: str) -> dict[str, Tensor]:
        weight = weight.float()
        wanted = block_max(weight.abs(), 1, 16) / _MAGNITUDES[-1]
        global_scale = usable_scale(wanted.max() / FP8_MAX)
        scale = round_to_fp8(wanted / global_scale)
        step = spread(usable_scale(scale.float()) * global_scale, 1, 16, weight.shape)
        codes = _encode(weight / step)
        return {"weight": codes, "weight_scale": scale, "weight_scale_2": global_scale}


@dataclass(frozen=True, kw_only=True)
class Mxfp4Format(WeightFormat):
    """W[n, k] = e2m1 * 2 ** (weight_scale[n, k // 32] - 127)."""

    name = "mxfp4"
    input_multiple = 32

    def tensors(self, projection: str, dtype: torch.dtype) -> dict[str, CanonicalTensor]:
        scale = CanonicalTensor(dtype=torch.uint8, n_block=1, k_block=32)
        return {"weight": _CODES, "weight_scale": scale, "input_scale": INPUT_SCALE}

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return apply_mx_scales(_decode(tensors["weight"]), tensors["weight_scale"])

    def quantize(self, weight: Tensor, projection: str) -> dict[str, Tensor]:
        # Values up to 7 still round to the top code, 6, so the smaller scale serves them better.
        values, scale = extract_mx_scales(weight, largest=7)
        return {"weight": _encode(values), "weight_scale": scale}
