"""GGUF's block types. A row is a run of blocks, each with its own scales and codes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from moe_contracts import (
    BlockIntFormat,
    Int4Format,
    Int8Format,
    Mxfp4Format,
    UnquantizedFormat,
    WeightFormat,
)
from moe_contracts.formats.blocks import pack_nibbles

from .encoding import Encoding, Field, code_shape
from .stored import StoredTensor

# From uint8 [blocks, bytes], to `codes` [blocks, weights] and the format's other tensors.
_Split = Callable[[Tensor], dict[str, Tensor]]


def gguf_package() -> ModuleType:
    try:
        import gguf
    except ImportError:
        raise ImportError(
            'GGUF files need the gguf package: pip install "moe-core[gguf]"'
        ) from None
    return gguf


def block_of(ggml_type: str) -> tuple[int, int]:
    """Its weights and its bytes."""
    gguf = gguf_package()
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[ggml_type]]
    return weights, size


def _fields(data: Tensor, run: int, bits: int) -> Tensor:
    """In each `run` of bytes, the first values lie in the lowest bits, the next above them."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts).bitwise_and_(2**bits - 1).flatten(1)


def _half(data: Tensor, at: int) -> Tensor:
    return data[:, at : at + 2].flatten().clone().view(torch.float16)


def _simple(has_offset: bool, has_fifth_bit: bool) -> _Split:
    def split(data: Tensor) -> dict[str, Tensor]:
        codes = _fields(data[:, -16:], 16, 4)
        if has_fifth_bit:
            codes |= _fields(data[:, -20:-16], 1, 1) << 4
        offset = {"weight_offset": _half(data, 2)} if has_offset else {}
        return {"codes": codes, "weight_scale": _half(data, 0), **offset}

    return split


def _q8_0(data: Tensor) -> dict[str, Tensor]:
    return {"codes": data[:, 2:] ^ 0x80, "weight_scale": _half(data, 0)}


def _mxfp4(data: Tensor) -> dict[str, Tensor]:
    return {"codes": _fields(data[:, 1:], 16, 4), "weight_scale": data[:, 0]}


def _q2_k(data: Tensor) -> dict[str, Tensor]:
    return {
        "codes": _fields(data[:, 16:80], 32, 2),
        "weight_scale": _half(data, 80),
        "weight_subscale": data[:, :16] & 15,
        "weight_offset": -_half(data, 82),
        "weight_suboffset": data[:, :16] >> 4,
    }


def _q3_k(data: Tensor) -> dict[str, Tensor]:
    return {
        "codes": _fields(data[:, 32:96], 32, 2) | _fields(data[:, :32], 32, 1) << 2,
        "weight_scale": _half(data, 108),
        "weight_subscale": _centred(
            _fields(data[:, 96:104], 8, 4), _fields(data[:, 104:108], 4, 2)
        ),
    }


def _q4_k(data: Tensor) -> dict[str, Tensor]:
    # Four groups have six bits in a byte each. The other four share the rest of those 12 bytes.
    scales, mins, nibbles = data[:, 4:16].split(4, dim=1)
    return {
        "codes": _fields(data[:, -128:], 32, 4),
        "weight_scale": _half(data, 0),
        "weight_subscale": torch.cat((scales & 63, nibbles & 15 | scales >> 6 << 4), dim=1),
        "weight_offset": -_half(data, 2),
        "weight_suboffset": torch.cat((mins & 63, nibbles >> 4 | mins >> 6 << 4), dim=1),
    }


def _q5_k(data: Tensor) -> dict[str, Tensor]:
    tensors = _q4_k(data)
    tensors["codes"] |= _fields(data[:, 16:48], 32, 1) << 4
    return tensors


def _q6_k(data: Tensor) -> dict[str, Tensor]:
    return {
        "codes": _fields(data[:, :128], 64, 4) | _fields(data[:, 128:192], 32, 2) << 4,
        "weight_scale": _half(data, 208),
        "weight_subscale": data[:, 192:208].view(torch.int8),
    }


def _iq4_xs(data: Tensor) -> dict[str, Tensor]:
    return {
        "codes": _fields(data[:, 8:], 16, 4),
        "weight_scale": _half(data, 0),
        "weight_subscale": _centred(_fields(data[:, 4:8], 1, 4), _fields(data[:, 2:4], 1, 2)),
    }


def _centred(low: Tensor, high: Tensor) -> Tensor:
    return (low | high << 4).to(torch.int8) - 32


def _k_quant(bits: int, group_size: int, has_offset: bool) -> BlockIntFormat:
    return BlockIntFormat(bits=bits, group_size=group_size, super_group=256, has_offset=has_offset)


_TYPES: dict[str, tuple[WeightFormat, _Split]] = {
    "Q4_0": (Int4Format(group_size=32, scale_dtype=torch.float16), _simple(False, False)),
    "Q4_1": (BlockIntFormat(has_offset=True), _simple(True, False)),
    "Q5_0": (BlockIntFormat(bits=5), _simple(False, True)),
    "Q5_1": (BlockIntFormat(bits=5, has_offset=True), _simple(True, True)),
    "Q8_0": (Int8Format(group_size=32, scale_dtype=torch.float16), _q8_0),
    "Q2_K": (_k_quant(2, 16, True), _q2_k),
    "Q3_K": (_k_quant(3, 16, False), _q3_k),
    "Q4_K": (_k_quant(4, 32, True), _q4_k),
    "Q5_K": (_k_quant(5, 32, True), _q5_k),
    "Q6_K": (_k_quant(6, 16, False), _q6_k),
    "IQ4_NL": (BlockIntFormat(is_nonlinear=True), _simple(False, False)),
    "IQ4_XS": (BlockIntFormat(super_group=256, is_nonlinear=True), _iq4_xs),
    "MXFP4": (Mxfp4Format(), _mxfp4),
}
# The types that stay packed. The gguf package expands any other.
GGML_FORMATS = {name: weight_format for name, (weight_format, _) in _TYPES.items()}


@dataclass(frozen=True, kw_only=True)
class GgmlBlocks(Encoding):
    ggml_type: str

    @classmethod
    def of(cls, ggml_type: str) -> "GgmlBlocks":
        weight_format = GGML_FORMATS.get(ggml_type, UnquantizedFormat())
        return cls(weight_format=weight_format, ggml_type=ggml_type)

    def fields(self, n: int, k: int) -> dict[str, Field]:
        weights, size = block_of(self.ggml_type)
        row_bytes = 0 if k % weights else k // weights * size
        return {"codes": Field(("weight",), (n, row_bytes), (torch.uint8,))}

    def matrix_shape(self, stored: Mapping[str, StoredTensor]) -> tuple[int, int]:
        (n, row_bytes), (weights, size) = code_shape(stored), block_of(self.ggml_type)
        return n, row_bytes // size * weights

    def decode(self, tensors: Mapping[str, Tensor], n: int, k: int) -> dict[str, Tensor]:
        if self.ggml_type not in _TYPES:
            return {"weight": expand(tensors["codes"], self.ggml_type)}
        own, split = _TYPES[self.ggml_type]
        parts = split(tensors["codes"].reshape(-1, block_of(self.ggml_type)[1]))
        codes, specs = parts.pop("codes").view(n, k), own.tensors("w1", torch.float32)
        parts = {s: values.to(specs[s].dtype).reshape(n, -1) for s, values in parts.items()}
        if isinstance(own, BlockIntFormat):
            return parts | own.split_codes(codes)
        suffix = "weight" if "weight" in specs else "weight_codes"
        return parts | {suffix: codes if isinstance(own, Int8Format) else pack_nibbles(codes)}


def expand(data: Tensor, ggml_type: str) -> Tensor:
    """From uint8 [..., bytes of a row], to fp32 [..., weights of a row]."""
    gguf = gguf_package()
    values = gguf.dequantize(data.contiguous().numpy(), gguf.GGMLQuantizationType[ggml_type])
    return torch.from_numpy(values)
