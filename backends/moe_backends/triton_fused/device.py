"""Where kernels run: a GPU, or Triton's interpreter standing in for one."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from .kernels.numerics import INTERPRETED

# The interpreter keeps the current program's index in a global.
_interpreter_lock = threading.RLock()


@dataclass(frozen=True, kw_only=True)
class Device:
    sm: int
    multiprocessors: int
    interpreted: bool = False

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **keywords: Any) -> None:
        chained = self.sm >= 90 and not self.interpreted
        # Fused multiply-adds are asked for by name, because Triton's default differs by release.
        self.run(
            kernel, grid, *args,
            CHAINED=chained, launch_pdl=chained, enable_fp_fusion=True, **keywords,
        )  # fmt: skip

    def run(self, kernel: Any, grid: tuple[int, ...], *args: Any, **keywords: Any) -> None:
        kernel[grid](*args, **keywords)


@functools.cache
def _describe_gpu(index: int) -> Device:
    found = torch.cuda.get_device_properties(index)
    return Device(sm=10 * found.major + found.minor, multiprocessors=found.multi_processor_count)


@contextlib.contextmanager
def running_on(device: torch.device) -> Iterator[Device]:
    if INTERPRETED:
        # Hopper's tiles, and so few multiprocessors that a persistent program takes several.
        with _interpreter_lock, numpy.errstate(all="ignore"):
            yield Device(sm=90, multiprocessors=3, interpreted=True)
    elif device.type == "cuda":
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(device):
            yield _describe_gpu(device.index)
    else:
        raise RuntimeError(
            f"Triton kernels run on {device} only if TRITON_INTERPRET=1 is set before triton "
            "is imported"
        )
