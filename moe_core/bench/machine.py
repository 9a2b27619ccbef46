"""The machine's memory, caches and clock."""

import ctypes
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import TypeVar

import torch

_T = TypeVar("_T")
_LEAST_FLUSH_BYTES = 192 * 2**20


def now(device: torch.device) -> float:
    """Seconds, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter()


def flush_bytes(device: torch.device) -> int:
    """How much must be read between two uses of a weight, for it to have left the caches."""
    if device.type == "cuda":
        cache = int(torch.cuda.get_device_properties(device).L2_cache_size)
    else:
        sizes = {
            (size.parent / "shared_cpu_list").read_text(): int(size.read_text().strip("K\n"))
            for size in Path("/sys/devices/system/cpu").glob("cpu*/cache/index3/size")
        }
        cache = 1024 * sum(sizes.values())
    return max(4 * cache, _LEAST_FLUSH_BYTES)


def with_peak_memory(run: Callable[[], _T], device: torch.device) -> tuple[_T, int | None]:
    """The result of `run`, and how far memory in use rose meanwhile, where that can be known."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return run(), torch.cuda.max_memory_allocated(device) - before
    reset = Path("/proc/self/clear_refs")
    if platform.libc_ver()[0] != "glibc" or not os.access(reset, os.W_OK):
        return run(), None
    ctypes.CDLL(None).malloc_trim(0)  # or freed pages would be used again unseen
    reset.write_text("5")  # restarts the high-water mark
    before = _kernel_figure("/proc/self/status", "VmRSS")
    return run(), max(0, _kernel_figure("/proc/self/status", "VmHWM") - before)


def _kernel_figure(path: str, name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+) kB", Path(path).read_text())[0])
