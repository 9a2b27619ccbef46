"""Integer weights with a scale for each group of inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .base import INPUT_SCALE, CanonicalTensor, WeightFormat
from .blocks import block_max, pack_nibbles, spread, unpack_nibbles, usable_scale


@dataclass(frozen=True, kw_only=True)
class IntFormat(WeightFormat):
    """Q[n, j] = (weight_codes[n, j] - zero) * weight_scale[n, j // group_size].

    Codes are unsigned. `zero` is half their range or, with `has_zero_point`, the group's uint8
    `weight_zero`. The last group may be ragged, and a `group_size` of 0 is the whole row.

    With `has_input_order` (GPTQ's act-order), column j of w1 or w3 multiplies input
    `input_order[j]`. w2 needs no order: a reader folds it into the rows of w1 and w3.
    With `has_pre_quant_scale` (AWQ), input k is first multiplied by fp32 `pre_quant_scale[k]`.
    """

    bits: ClassVar[int]
    group_size: int = 0
    scale_dtype: torch.dtype = torch.float32
    has_zero_point: bool = False
    has_input_order: bool = False
    has_pre_quant_scale: bool = False

    def __post_init__(self) -> None:
        if self.group_size < 0 or self.group_size % self.input_multiple:
            raise ValueError(f"{self.name} cannot have groups of {self.group_size}")
        if self.scale_dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"scales are float32, float16 or bfloat16, got {self.scale_dtype}")

    @property
    def features(self) -> frozenset[str]:
        used = {
            self.name: True,
            "int_zero_point": self.has_zero_point,
            "int_input_order": self.has_input_order,
            "int_pre_quant_scale": self.has_pre_quant_scale,
        }
        return frozenset(feature for feature, is_used in used.items() if is_used)

    @property
    def input_multiple(self) -> int:
        return 8 // self.bits

    def tensors(self, projection: str, dtype: torch.dtype) -> dict[str, CanonicalTensor]:
        def per_group(dtype: torch.dtype) -> CanonicalTensor:
            return CanonicalTensor(dtype=dtype, n_block=1, k_block=self.group_size)

        tensors = {
            "weight_codes": CanonicalTensor(dtype=torch.uint8, n_block=1, k_block=8 // self.bits),
            "weight_scale": per_group(self.scale_dtype),
            "input_scale": INPUT_SCALE,
        }
        if self.has_zero_point:
            tensors["weight_zero"] = per_group(torch.uint8)
        if self.has_input_order and projection != "w2":
            tensors["input_order"] = CanonicalTensor(dtype=torch.int32, k_block=1)
        if self.has_pre_quant_scale:
            tensors["pre_quant_scale"] = CanonicalTensor(dtype=torch.float32, k_block=1)
        return tensors

    def check_values(self, tensors: Mapping[str, Tensor]) -> None:
        # Kernels gather through the order, so a bad one would read out of bounds.
        if (order := tensors.get("input_order")) is not None:
            identity = torch.arange(len(order), dtype=order.dtype, device=order.device)
            if not torch.equal(order.sort().values, identity):
                raise ValueError(f"input_order is not a permutation of 0..{len(order) - 1}")

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        stored = tensors["weight_codes"]
        codes = (unpack_nibbles(stored) if self.bits == 4 else stored).float()
        zero = self._spread(tensors["weight_zero"], codes) if self.has_zero_point else self._middle
        weight = (codes - zero) * self._spread(tensors["weight_scale"], codes)
        if "input_order" in tensors:
            weight = weight[:, tensors["input_order"].argsort()]
        return weight * tensors["pre_quant_scale"] if self.has_pre_quant_scale else weight

    def quantize(self, weight: Tensor, projection: str) -> dict[str, Tensor]:
        weight, top = weight.float(), 2**self.bits - 1
        high, low = block_max(weight, 1, self.group_size), block_max(-weight, 1, self.group_size)
        if self.has_zero_point:
            scale = usable_scale(((high + low) / top).to(self.scale_dtype))
            zero = (low / scale).round().clamp(0, top)
        else:
            wanted = torch.maximum(high / (self._middle - 1), low / self._middle)
            scale = usable_scale(wanted.to(self.scale_dtype))
            zero = torch.full_like(high, self._middle)
        levels = (weight / self._spread(scale, weight)).round() + self._spread(zero, weight)
        codes = levels.clamp(0, top).to(torch.uint8)
        tensors = {
            "weight_codes": pack_nibbles(codes) if self.bits == 4 else codes,
            "weight_scale": scale,
            "weight_zero": zero.to(torch.uint8),
            "input_order": torch.arange(weight.shape[1], dtype=torch.int32, device=weight.device),
            "pre_quant_scale": torch.ones_like(weight[0]),
        }
        needed = self.tensors(projection, weight.dtype)
        return {suffix: tensor for suffix, tensor in tensors.items() if suffix in needed}

    @property
    def _middle(self) -> int:
        return 1 << (self.bits - 1)

    def _spread(self, per_group: Tensor, like: Tensor) -> Tensor:
        return spread(per_group.float(), 1, self.group_size, like.shape)


@dataclass(frozen=True, kw_only=True)
class Int4Format(IntFormat):
    """`weight_codes` is uint8 [N, K/2], with the even element in the low nibble."""

    name = "int4"
    bits = 4


@dataclass(frozen=True, kw_only=True)
class Int8Format(IntFormat):
    """`weight_codes` is uint8 [N, K]."""

    name = "int8"
    bits = 8
