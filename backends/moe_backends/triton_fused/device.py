"""Where kernels run: a GPU, or Triton's interpreter standing in for one."""

import functools
import threading
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from packaging.version import Version
from triton.backends.nvidia.compiler import get_ptxas

from .kernels.numerics import INTERPRETED

# The interpreter keeps the current program's index in a global.
_interpreter_lock = threading.RLock()


@dataclass(frozen=True, kw_only=True, eq=False)
class Device:
    place: torch.device
    sm: int
    multiprocessors: int
    interpreted: bool = False

    @property
    def has_wgmma_race(self) -> bool:
        """Before 13.3, ptxas reuses registers that an asynchronous wgmma may still be reading."""
        is_compiled_for_hopper = self.sm == 90 and not self.interpreted
        return is_compiled_for_hopper and Version(get_ptxas(90).version) < Version("13.3")

    def run(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
        """Launches the kernel, and returns what Triton compiled for it: None if interpreted."""
        if not self.interpreted:
            return kernel[grid](*args, **options)
        with _interpreter_lock, numpy.errstate(all="ignore"):
            kernel[grid](*args, **options)
        return None


@functools.cache
def device_of(place: torch.device) -> Device:
    if INTERPRETED:
        # Hopper's tiles, and so few multiprocessors that a persistent program takes several.
        return Device(place=place, sm=90, multiprocessors=3, interpreted=True)
    if place.type != "cuda":
        raise RuntimeError(
            f"Triton kernels run on {place} only if TRITON_INTERPRET=1 is set before triton "
            "is imported"
        )
    found = torch.cuda.get_device_properties(place)
    sm = 10 * found.major + found.minor
    return Device(place=place, sm=sm, multiprocessors=found.multi_processor_count)
