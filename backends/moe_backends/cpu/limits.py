"""This CPU's limits, measured on torch's threads with the instructions that the kernel uses."""

from typing import Literal

import torch

from . import _kernels
from ._kernels import Operand
from .binding import BEST_PATH

__all__ = ["BEST_PATH", "multiply_rate", "read_bandwidth"]


def read_bandwidth(num_bytes: int = 10**9) -> float:
    """Bytes a second, from a buffer that should be far larger than the caches.

    Avoid a power of two: the streams would then compete for the same banks, and read less.
    """
    return _kernels.read_bandwidth(BEST_PATH, num_bytes, torch.get_num_threads())


def multiply_rate(arithmetic: Literal["fp32", "bf16", "int8"] = "fp32") -> float:
    """Operations a second, two to a multiply-add. Without bf16 instructions, bf16 runs as fp32."""
    bf16 = Operand.bf16 if _kernels.has_bf16_dot(BEST_PATH) else Operand.f32
    operand = {"fp32": Operand.f32, "bf16": bf16, "int8": Operand.int8x32}[arithmetic]
    return _kernels.multiply_rate(BEST_PATH, operand, torch.get_num_threads())
