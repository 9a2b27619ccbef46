"""This CPU's limits, measured on torch's threads with the instructions that the kernel uses."""

from typing import Literal

import torch

from . import _kernels
from ._kernels import Operand
from .binding import BEST_PATH, operand_of
from .encoding import float_encoding

__all__ = ["BandwidthMeter", "multiply_rate"]


class BandwidthMeter:
    """Holds a buffer to read, which should be far larger than the caches.

    Avoid a power of two: the streams would then compete for the same banks, and read less.
    """

    def __init__(self, num_bytes: int) -> None:
        self._buffer = torch.empty(num_bytes, dtype=torch.uint8, device="cpu")
        _kernels.prefer_huge_pages(self._buffer.data_ptr(), num_bytes)
        self._buffer.fill_(1)

    def read(self) -> float:
        """Bytes a second."""
        address, size = self._buffer.data_ptr(), self._buffer.nbytes
        return _kernels.read_bandwidth(BEST_PATH, address, size, torch.get_num_threads())


def multiply_rate(arithmetic: Literal["fp32", "bf16", "int8"] = "fp32") -> float:
    """Operations a second, two to a multiply-add. Without bf16 instructions, bf16 runs as fp32."""
    bf16 = operand_of(BEST_PATH, float_encoding(torch.bfloat16), torch.bfloat16)
    operand = {"fp32": Operand.f32, "bf16": bf16, "int8": Operand.int8x32}[arithmetic]
    return _kernels.multiply_rate(BEST_PATH, operand, torch.get_num_threads())
