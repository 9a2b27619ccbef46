"""A weight format, reduced to what the kernels need to know about it."""

from dataclasses import dataclass
from typing import Literal

from moe_contracts import (
    BlockIntFormat,
    Fp8BlockFormat,
    Fp8ChannelFormat,
    Fp8TensorFormat,
    IntFormat,
    MoEProblem,
    Mxfp4Format,
    Mxfp8Format,
    Nvfp4Format,
    UnquantizedFormat,
    WeightFormat,
)

WHOLE_ROW = 1 << 30
FP8_BLOCK = 128  # the one block size at which activations are quantized too

_Codes = Literal["plain", "fp8", "e4m3", "e2m1", "int2", "int4", "int7", "int8", "nonlinear"]
_PER_WORD = {"int2": 8, "e2m1": 4, "int4": 4, "nonlinear": 4, "e4m3": 2, "int7": 2, "int8": 2}
# Odd widths take the next that divides a word. A byte without its top bit is upcast in one move.
_BLOCK_CODES: dict[int, _Codes] = {2: "int2", 3: "int4", 4: "int4", 5: "int7", 6: "int7"}


@dataclass(frozen=True, kw_only=True)
class KernelFormat:
    """`plain` and `fp8` codes go to the tensor cores as they are; the others are upcast."""

    codes: _Codes = "plain"
    scales: Literal["float", "e8m0", "e4m3"] = "float"
    group: int = WHOLE_ROW  # inputs that share a scale
    row_block: int = 1  # outputs that share it
    subgroup: int = 0  # inputs that share a factor of that scale
    middle: int = 0  # the integer code that is read as 0, short of a zero point

    @property
    def per_element(self) -> int:
        """Codes in one stored element. Packed codes are stored in 16-bit words."""
        return _PER_WORD.get(self.codes, 1)

    @property
    def is_grouped(self) -> bool:
        return self.group != WHOLE_ROW


def can_multiply_in_fp8(problem: MoEProblem) -> bool:
    """Whether the problem allows FP8 activations, and its scales suit them."""
    weight_format = problem.weight_format
    return problem.activation_format == "fp8" and (
        isinstance(weight_format, Fp8TensorFormat | Fp8ChannelFormat)
        or weight_format == Fp8BlockFormat(block=(FP8_BLOCK, FP8_BLOCK))
    )


def encodings_of(weight_format: WeightFormat, *, fp8_activations: bool) -> dict[str, KernelFormat]:
    return {name: _encoding(weight_format.of(name), fp8_activations) for name in ("w1", "w3", "w2")}


def _encoding(weight_format: WeightFormat, fp8_activations: bool) -> KernelFormat:
    fp8: Literal["fp8", "e4m3"] = "fp8" if fp8_activations else "e4m3"
    match weight_format:
        case UnquantizedFormat():
            return KernelFormat()
        case Fp8TensorFormat() | Fp8ChannelFormat():
            return KernelFormat(codes=fp8)
        case Fp8BlockFormat(block=(rows, inputs)):
            return KernelFormat(codes=fp8, group=inputs, row_block=rows)
        case Mxfp8Format():
            return KernelFormat(codes="e4m3", scales="e8m0", group=32)
        case Mxfp4Format():
            return KernelFormat(codes="e2m1", scales="e8m0", group=32)
        case Nvfp4Format():
            return KernelFormat(codes="e2m1", scales="e4m3", group=16)
        case IntFormat(bits=bits, group_size=group):
            return KernelFormat(
                codes="int4" if bits == 4 else "int8",
                group=group or WHOLE_ROW,
                middle=2 ** (bits - 1),
            )
        case BlockIntFormat(bits=bits, group_size=group, super_group=super_group):
            return KernelFormat(
                codes="nonlinear" if weight_format.is_nonlinear else _BLOCK_CODES[bits],
                group=super_group or group,
                subgroup=group if super_group else 0,
                middle=128 if weight_format.is_nonlinear else 2 ** (bits - 1),
            )
    raise ValueError(f"the Triton kernels cannot read {weight_format}")
