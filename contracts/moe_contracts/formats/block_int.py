"""Codes of 2 to 6 bits whose scales may have two levels, as in GGUF's block types."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .base import CanonicalTensor, WeightFormat
from .blocks import block_max, pack_bits, spread, unpack_bits, usable_scale

NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True, kw_only=True)
class BlockIntFormat(WeightFormat):
    """W[n, k] = scale * levels[code] + offset, with a scale and an offset for each group of inputs.

    `weight_codes` has each code's `low_bits`, and `weight_high` the rest, if any. Both are uint8,
    with the first input in the lowest bits.

    `weight_scale` and `weight_offset` are fp16. With a `super_group`, each serves that many inputs,
    and is multiplied by the group's int8 `weight_subscale` or `weight_suboffset`. The last
    super-group may be ragged.

    >>> BlockIntFormat(bits=2).levels, BlockIntFormat(bits=2, has_offset=True).levels
    ((-2, -1, 0, 1), (0, 1, 2, 3))
    """

    name = "block_int"
    input_multiple = 32
    bits: int = 4
    group_size: int = 32
    super_group: int = 0
    has_offset: bool = False
    is_nonlinear: bool = False  # 4-bit codes whose levels lie closer together near zero

    def __post_init__(self) -> None:
        if self.bits not in range(2, 7) or self.group_size not in (16, 32):
            raise ValueError(f"{self} needs 2 to 6 bits, and groups of 16 or 32")
        if self.super_group < 0 or self.super_group % 32:
            raise ValueError(f"super_group must be a multiple of 32, got {self.super_group}")
        if self.is_nonlinear and (self.bits != 4 or self.has_offset):
            raise ValueError("nonlinear levels have 4 bits and no offset")

    @property
    def low_bits(self) -> int:
        return 2 if self.bits < 4 else 4

    @property
    def levels(self) -> tuple[int, ...]:
        first = 0 if self.has_offset else -(2 ** (self.bits - 1))
        return NONLINEAR_LEVELS if self.is_nonlinear else tuple(range(first, first + 2**self.bits))

    @property
    def shard_multiple(self) -> int:
        return self.super_group or self.input_multiple

    def tensors(self, projection: str, dtype: torch.dtype) -> dict[str, CanonicalTensor]:
        def each(inputs: int, dtype: torch.dtype) -> CanonicalTensor:
            return CanonicalTensor(dtype=dtype, n_block=1, k_block=inputs)

        tensors = {"weight_codes": each(8 // self.low_bits, torch.uint8)}
        if high_bits := self.bits - self.low_bits:
            tensors["weight_high"] = each(8 // high_bits, torch.uint8)
        for term in ("scale", "offset") if self.has_offset else ("scale",):
            tensors[f"weight_{term}"] = each(self.super_group or self.group_size, torch.float16)
            if self.super_group:
                tensors[f"weight_sub{term}"] = each(self.group_size, torch.int8)
        return tensors

    def split_codes(self, codes: Tensor) -> dict[str, Tensor]:
        """From uint8 [N, K], to `weight_codes` and `weight_high`."""
        low = self.low_bits
        if self.bits == low:
            return {"weight_codes": pack_bits(codes, low)}
        high = pack_bits(codes >> low, self.bits - low)
        return {"weight_codes": pack_bits(codes & (2**low - 1), low), "weight_high": high}

    def join_codes(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The inverse of `split_codes`."""
        low = self.low_bits
        codes = unpack_bits(tensors["weight_codes"], low)
        if self.bits > low:
            codes |= unpack_bits(tensors["weight_high"], self.bits - low) << low
        return codes

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        codes: Tensor = self.join_codes(tensors).unflatten(1, (-1, self.group_size))
        if self.is_nonlinear:
            values = codes.new_tensor(self.levels, dtype=torch.float32)[codes.int()]
        else:
            values = codes.float() + self.levels[0]
        values *= self._per_group(tensors, "scale")[..., None]
        if self.has_offset:
            values += self._per_group(tensors, "offset")[..., None]
        return values.flatten(1)

    def quantize(self, weight: Tensor, projection: str) -> dict[str, Tensor]:
        weight, size = weight.float(), self.group_size
        levels = weight.new_tensor(self.levels)
        tensors: dict[str, Tensor] = {}
        if self.has_offset:
            tensors |= self._stored(-block_max(-weight, 1, size), "offset")
            weight = weight - spread(self._per_group(tensors, "offset"), 1, size, weight.shape)
        wanted = block_max(weight, 1, size) / levels[-1]
        if not self.has_offset:
            wanted = wanted.maximum(block_max(-weight, 1, size) / -levels[0])
        tensors |= self._stored(wanted, "scale")
        steps = spread(usable_scale(self._per_group(tensors, "scale")), 1, size, weight.shape)
        codes = torch.bucketize((weight / steps).contiguous(), (levels[1:] + levels[:-1]) / 2)
        return tensors | self.split_codes(codes.to(torch.uint8))

    def _per_group(self, tensors: Mapping[str, Tensor], term: str) -> Tensor:
        values = tensors[f"weight_{term}"].float()
        if not self.super_group:
            return values
        factors = tensors[f"weight_sub{term}"]
        return spread(values, 1, self.super_group // self.group_size, factors.shape) * factors

    def _stored(self, per_group: Tensor, term: str) -> dict[str, Tensor]:
        """The tensors from which `_per_group` gives nearly these values."""
        if not self.super_group:
            return {f"weight_{term}": per_group.half()}
        groups = self.super_group // self.group_size
        # Rounded up, since fp16's subnormals are coarse and no factor may exceed 127.
        unit = (block_max(per_group.abs(), 1, groups) / 126 + 2**-24).half()
        steps = spread(unit.float(), 1, groups, per_group.shape)
        factors = (per_group / steps).round().to(torch.int8)
        return {f"weight_{term}": unit, f"weight_sub{term}": factors}
