"""Block integers in safetensors. No other writer has them, so the canonical tensors are stored."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_contracts import BlockIntFormat

from .encoding import Encoding, Field, code_shape
from .stored import StoredTensor

PACKING = "moe-core-block-int-1"  # with the layout's version


@dataclass(frozen=True, kw_only=True)
class BlockIntTensors(Encoding):
    weight_format: BlockIntFormat

    def fields(self, n: int, k: int) -> dict[str, Field]:
        fields = {}
        for suffix, tensor in self.weight_format.tensors("w1", torch.float32).items():
            role, stored = ("codes", "weight_packed") if suffix == "weight_codes" else (suffix,) * 2
            fields[role] = Field((stored,), tensor.spec(n, k).shape, (tensor.dtype,))
        return fields

    def matrix_shape(self, stored: Mapping[str, StoredTensor]) -> tuple[int, int]:
        n, row_bytes = code_shape(stored)
        return n, row_bytes * 8 // self.weight_format.low_bits

    def decode(self, tensors: Mapping[str, Tensor], n: int, k: int) -> dict[str, Tensor]:
        return {"weight_codes" if role == "codes" else role: t for role, t in tensors.items()}
