"""Formats whose `weight` is float8_e4m3fn [N, K]."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .base import INPUT_SCALE, CanonicalTensor, WeightFormat
from .blocks import apply_mx_scales, block_max, extract_mx_scales, spread, usable_scale

FP8_MAX = 448.0
_CODES = CanonicalTensor(dtype=torch.float8_e4m3fn, n_block=1, k_block=1)


def round_to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def _quantize(weight: Tensor, n_block: int, k_block: int) -> tuple[Tensor, Tensor]:
    weight = weight.float()
    scale = usable_scale(block_max(weight.abs(), n_block, k_block) / FP8_MAX)
    return round_to_fp8(weight / spread(scale, n_block, k_block, weight.shape)), scale


@dataclass(frozen=True, kw_only=True)
class Fp8TensorFormat(WeightFormat):
    """W = weight * weight_scale, with one fp32 scale for each projection."""

    name = "fp8_tensor"

    def tensors(self, projection: str, dtype: torch.dtype) -> dict[str, CanonicalTensor]:
        scale = CanonicalTensor(dtype=torch.float32)
        return {"weight": _CODES, "weight_scale": scale, "input_scale": INPUT_SCALE}

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors["weight"].float() * tensors["weight_scale"]

    def quantize(self, weight: Tensor, projection: str) -> dict[str, Tensor]:
        codes, scale = _quantize(weight, 0, 0)
        return {"weight": codes, "weight_scale": scale.reshape(())}


@dataclass(frozen=True, kw_only=True)
class Fp8ChannelFormat(WeightFormat):
    """W[n, k] = weight[n, k] * weight_scale[n]."""

    name = "fp8_channel"

    def tensors(self, projection: str, dtype: torch.dtype) -> dict[str, CanonicalTensor]:
        scale = CanonicalTensor(dtype=torch.float32, n_block=1)
        return {"weight": _CODES, "weight_scale": scale, "input_scale": INPUT_SCALE}

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors["weight"].float() * tensors["weight_scale"][:, None]

    def quantize(self, weight: Tensor, projection: str) -> dict[str, Tensor]:
        codes, scale = _quantize(weight, 1, 0)
        return {"weight": codes, "weight_scale": scale[:, 0]}


@dataclass(frozen=True, kw_only=True)
class Fp8BlockFormat(WeightFormat):
    """W = weight * weight_scale_inv of its block (a product, despite the name).

    The last block of either axis may be ragged.
    """

    name = "fp8_block"
    block: tuple[int, int] = (128, 128)

    def __post_init__(self) -> None:
        if len(self.block) != 2 or min(self.block) < 1:
            raise ValueError(f"an FP8 block is two positive sizes, got {self.block}")
        object.__setattr__(self, "block", tuple(self.block))  # a config gives a list

    def tensors(self, projection: str, dtype: torch.dtype) -> dict[str, CanonicalTensor]:
        scale = CanonicalTensor(dtype=torch.float32, n_block=self.block[0], k_block=self.block[1])
        return {"weight": _CODES, "weight_scale_inv": scale}

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        codes = tensors["weight"].float()
        return codes * spread(tensors["weight_scale_inv"], *self.block, codes.shape)

    def quantize(self, weight: Tensor, projection: str) -> dict[str, Tensor]:
        codes, scale = _quantize(weight, *self.block)
        return {"weight": codes, "weight_scale_inv": scale}


@dataclass(frozen=True, kw_only=True)
class Mxfp8Format(WeightFormat):
    """W[n, k] = weight[n, k] * 2 ** (weight_scale[n, k // 32] - 127)."""

    name = "mxfp8"
    input_multiple = 32

    def tensors(self, projection: str, dtype: torch.dtype) -> dict[str, CanonicalTensor]:
        scale = CanonicalTensor(dtype=torch.uint8, n_block=1, k_block=32)
        return {"weight": _CODES, "weight_scale": scale}

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return apply_mx_scales(tensors["weight"].float(), tensors["weight_scale"])

    def quantize(self, weight: Tensor, projection: str) -> dict[str, Tensor]:
        values, scale = extract_mx_scales(weight, largest=FP8_MAX)
        return {"weight": round_to_fp8(values), "weight_scale": scale}
