"""Each weight format, in the kernel's terms."""

import math
from dataclasses import dataclass, replace

import torch

from moe_contracts import ActivationFormat, BlockIntFormat, IntFormat, MoEProblem, WeightFormat

PANEL = 16  # outputs
LINE = 64  # bytes
BANDS = 4  # the streams in which a thread reads a matrix

FLOAT_CODECS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_CODECS = {
    "fp8_tensor": "e4m3",
    "fp8_channel": "e4m3",
    "fp8_block": "e4m3",
    "mxfp8": "e4m3",
    "nvfp4": "e2m1",
    "mxfp4": "e2m1",
    "int8": "int8",
    "int4": "int4",
}
_INT_EXTRAS = ("int_zero_point", "int_input_order", "int_pre_quant_scale")
WEIGHT_FORMATS = frozenset({"unquantized", *_CODECS, *_INT_EXTRAS, "block_int", "mixed"})
CODE_SUFFIXES = ("weight", "weight_codes")
SCALE_SUFFIXES = ("weight_scale", "weight_scale_inv")


@dataclass(frozen=True, kw_only=True)
class PanelLayout:
    codec: str  # one of the extension's `Codec` names
    bits: int
    group: int = 0  # inputs that share a scale; 0 for all
    int8_block: int = 0  # inputs that share an int8 scale; 0 if activations are not quantized
    block_int: BlockIntFormat | None = None

    @property
    def line_inputs(self) -> int:
        return 8 * LINE // (PANEL * self.bits)

    def depth(self, inputs: int) -> int:
        """`inputs`, padded to whole lines and whole blocks."""
        return inputs + -inputs % (self.int8_block or self.line_inputs)


def float_encoding(dtype: torch.dtype) -> PanelLayout:
    return PanelLayout(codec=FLOAT_CODECS[dtype], bits=8 * dtype.itemsize)


def choose_encoding(
    weight_format: WeightFormat, dtype: torch.dtype, activation_format: ActivationFormat | None
) -> PanelLayout:
    if weight_format.name == "unquantized":
        return float_encoding(dtype)
    if isinstance(weight_format, BlockIntFormat):
        return _block_int_encoding(weight_format, activation_format)
    tensors = weight_format.tensors("w1", dtype)
    codec = _CODECS[weight_format.name]
    has_zeros = isinstance(weight_format, IntFormat) and weight_format.has_zero_point
    encoding = PanelLayout(
        codec=f"{codec}_zero" if has_zeros else codec,
        bits=4 if codec in ("int4", "e2m1") else 8,
        group=next(tensors[s].k_block or 0 for s in SCALE_SUFFIXES if s in tensors),
    )
    block = math.gcd(encoding.group, 32)
    if activation_format == "int8" and codec != "e4m3" and (block == 32 or codec == "e2m1"):
        return replace(encoding, int8_block=block)
    return encoding


def _block_int_encoding(
    weight_format: BlockIntFormat, activation_format: ActivationFormat | None
) -> PanelLayout:
    """The kernel widens all but plain nibbles to bytes, as it reads them."""
    group = weight_format.group_size
    is_int4 = (weight_format.bits, group, weight_format.is_nonlinear) == (4, 32, False)
    return PanelLayout(
        codec="int4" if is_int4 else "int8",
        bits=weight_format.low_bits,
        group=group,
        int8_block=group if activation_format == "int8" else 0,
        block_int=weight_format,
    )


def encodings_of(
    problem: MoEProblem, activation_format: ActivationFormat | None
) -> dict[str, PanelLayout]:
    return {
        name: choose_encoding(problem.weight_format.of(name), problem.dtype, activation_format)
        for name in problem.projections(problem.intermediate_size)
    }
