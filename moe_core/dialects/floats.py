"""FP8 and FP4 checkpoints. Their dialects differ in names and scale dtypes, not in packing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moe_contracts.formats.blocks import decode_e8m0

from .encoding import FLOATS, Encoding, Field, code_shape, optional
from .stored import StoredTensor

_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_FP4_BYTES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_SCALE_SUFFIXES = (
    "weight_scale",
    "weight_scale_inv",
    "scale_inv",
    "scale",
    "scales",
    "weight.scales",
)


@dataclass(frozen=True, kw_only=True)
class FloatCodes(Encoding):
    """Any of the FP8, MXFP8, MXFP4 and NVFP4 formats, from any of their writers."""

    # compressed-tensors stores NVFP4's global scales as divisors, under other names.
    divides_by_global_scale: bool = False

    def fields(self, n: int, k: int) -> dict[str, Field]:
        specs = self.weight_format.tensors("w1", torch.float32)
        codes, scale = specs["weight"].spec(n, k), specs[self._scale_suffix].spec(n, k)
        code_dtypes = _FP4_BYTES if codes.dtype == torch.uint8 else (codes.dtype,)
        scale_dtypes = {torch.float32: FLOATS + _E8M0, torch.uint8: _E8M0 + FLOATS}
        fields = {
            "codes": Field(("weight", "", "weight_packed"), codes.shape, code_dtypes),
            "scale": Field(
                _SCALE_SUFFIXES, scale.shape, scale_dtypes.get(scale.dtype, (scale.dtype,))
            ),
            "input_scale": optional(("input_scale", "activation_scale")),
        }
        if "weight_scale_2" in specs and self.divides_by_global_scale:
            fields["global_scale"] = Field(("weight_global_scale",), (), FLOATS)
            fields["input_scale"] = optional(("input_global_scale",))
        elif "weight_scale_2" in specs:
            fields["global_scale"] = Field(("weight_scale_2",), (), FLOATS)
        return fields

    def decode(self, tensors: Mapping[str, Tensor], n: int, k: int) -> dict[str, Tensor]:
        specs = self.weight_format.tensors("w1", torch.float32)
        canonical = {
            "weight": tensors["codes"].view(specs["weight"].dtype),
            self._scale_suffix: _convert_scale(tensors["scale"], specs[self._scale_suffix].dtype),
        }
        for role, suffix in (("global_scale", "weight_scale_2"), ("input_scale", "input_scale")):
            if role in tensors and suffix in specs:
                value = tensors[role].float()
                canonical[suffix] = 1 / value if self.divides_by_global_scale else value
        return canonical

    def matrix_shape(self, stored: Mapping[str, StoredTensor]) -> tuple[int, int]:
        n, columns = code_shape(stored)
        return n, columns * (self.weight_format.tensors("w1", torch.float32)["weight"].k_block or 1)

    @property
    def _scale_suffix(self) -> str:
        specs = self.weight_format.tensors("w1", torch.float32)
        return "weight_scale" if "weight_scale" in specs else "weight_scale_inv"


class Nvfp4PairedGroups(FloatCodes):
    """ModelOpt's W4A8_NVFP4_FP8: one scale serves two of NVFP4's groups of 16."""

    def fields(self, n: int, k: int) -> dict[str, Field]:
        fields = super().fields(n, k)
        return fields | {"scale": replace(fields["scale"], shape=(n, -(-k // 32)))}

    def decode(self, tensors: Mapping[str, Tensor], n: int, k: int) -> dict[str, Tensor]:
        scale = tensors["scale"].repeat_interleave(2, dim=1)[:, : k // 16]
        return super().decode({**tensors, "scale": scale}, n, k)


class Mxfp4Blocks(FloatCodes):
    """gpt-oss: each block of 32 codes has an axis of its own."""

    def fields(self, n: int, k: int) -> dict[str, Field]:
        codes = Field(("blocks", "weight.blocks"), (n, k // 32, 16), _FP4_BYTES)
        return super().fields(n, k) | {"codes": codes}

    def decode(self, tensors: Mapping[str, Tensor], n: int, k: int) -> dict[str, Tensor]:
        return super().decode({**tensors, "codes": tensors["codes"].flatten(1)}, n, k)


def _convert_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Exactly. A byte is an E8M0 exponent, so it is reinterpreted and never cast."""
    if scale.dtype in _E8M0:
        exponents = scale.view(torch.uint8)
        return exponents if dtype == torch.uint8 else decode_e8m0(exponents)
    if dtype != torch.uint8:
        return scale.to(dtype)
    exponents = scale.to(torch.float8_e8m0fnu).view(torch.uint8)
    if not torch.equal(decode_e8m0(exponents), scale.float()):
        raise ValueError("its scales are not powers of two, as those of an MX format are")
    return exponents
