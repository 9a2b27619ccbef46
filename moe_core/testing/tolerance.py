"""How far a result may lie from the oracle's. This is the only place that says so.

Rounding a value v to a type with unit roundoff u moves it by up to u|v|, so by at most
u|v| / sqrt(3) on average (root mean square). The oracle carries that noise through the expert,
as if every weight, input, intermediate and output were rounded once. A row passes if the length
of its error is at most a margin times the length of its noise.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from .decoding import Array

DTYPE_MARGIN = 4.0
# Quantization noise is so large that the margin above would let a missing row pass.
QUANTIZED_MARGIN = 3.0
# Over this many rows or more, quantization noise averages out, and the batch has margins of its
# own: for the size of the errors, and for their mean along the answer, where a wrong scale shows.
BATCH_ROWS, BATCH_MARGIN, DRIFT_MARGIN = 8, 1.5, 0.6
# Routing is in fp32. Two keys closer than this may rank either way, unless they are equal.
ROUTING_TOLERANCE = 2e-5
# A directional derivative may be off by this many roundoffs of the gradient's length.
GRADIENT_MARGIN = 16.0

_FP32_ROUNDOFF = 2.0**-24
# (unit roundoff, the share of a row's largest value below which the step stops shrinking)
_QUANTIZED = {
    "fp8": (2.0**-4, 2.0**-6 / 448),
    "mxfp8": (2.0**-4, 2.0**-5 / 448),
    "nvfp4": (2.0**-2, 1 / 6),
    "mxfp4": (2.0**-2, 1 / 6),
    "int8": (1 / 254, 1.0),
}


@dataclass(frozen=True)
class Rounding:
    """The noise of rounding to one type."""

    roundoff: float = 0.0
    smallest_normal: float = 0.0
    row_share: float = 0.0

    def noise(self, row: Array) -> Array:
        magnitude = np.abs(row)
        floor = self.smallest_normal
        if self.row_share:
            floor = self.row_share * magnitude.max()
        return np.asarray(np.maximum(magnitude, floor) * (self.roundoff / math.sqrt(3)))


def fp32_arithmetic(terms: int) -> float:
    """The roundoff of an fp32 sum of `terms` products, with room for approximate exp and erf."""
    return _FP32_ROUNDOFF * (16 + math.sqrt(terms))


def dtype_rounding(dtype: torch.dtype, terms: int = 0) -> Rounding:
    info = torch.finfo(dtype)
    return Rounding(info.eps / 2 + fp32_arithmetic(terms), info.smallest_normal)


def quantized_rounding(activation_format: str) -> Rounding:
    roundoff, row_share = _QUANTIZED[activation_format]
    return Rounding(roundoff, row_share=row_share)
