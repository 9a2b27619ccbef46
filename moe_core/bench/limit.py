"""The fastest that a layer could run here, from rates measured in the same run."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch

from ..resolution.discovery import cpu_limits
from .machine import flush_bytes, now
from .world import World


@dataclass(frozen=True, kw_only=True)
class Limit:
    bytes_per_s: float
    flops: float  # in the layer's dtype
    int8_flops: float  # where both factors are int8
    method: str

    def seconds(self, *, bytes_read: float, flops: float, in_int8: bool) -> float:
        rate = self.int8_flops if in_int8 else self.flops
        return max(bytes_read / self.bytes_per_s, flops / rate)


def median_limit(limits: Sequence[Limit]) -> Limit:
    return Limit(
        bytes_per_s=median(limit.bytes_per_s for limit in limits),
        flops=median(limit.flops for limit in limits),
        int8_flops=median(limit.int8_flops for limit in limits),
        method=limits[0].method,
    )


def limit_meter(device: torch.device, dtype: torch.dtype, ranks: World) -> Callable[[], Limit]:
    """Reads the median rank's limit. All measure at once, since they may share a memory bus.

    A CPU's limit wanders with whatever shares the machine, so each reading is a new one. A GPU is
    measured once: a large product between two passes would change its clock.
    """

    def on_all_ranks(measure: Callable[[], Limit]) -> Limit:
        ranks.barrier()
        return median_limit(ranks.gather(measure()))

    if device.type == "cpu":
        with suppress(ImportError):
            return partial(on_all_ranks, _cpu_loops(dtype))
        dtype = torch.float32
    limit = on_all_ranks(partial(_by_torch, device, dtype))
    return lambda: limit


def _cpu_loops(dtype: torch.dtype) -> Callable[[], Limit]:
    loops = cpu_limits()
    memory = loops.BandwidthMeter(flush_bytes(torch.device("cpu")) + 200_000_000)
    return lambda: Limit(
        bytes_per_s=memory.read(),
        flops=loops.multiply_rate("bf16" if dtype == torch.bfloat16 else "fp32"),
        int8_flops=loops.multiply_rate("int8"),
        method="read and multiply-add loops",
    )


def _by_torch(device: torch.device, dtype: torch.dtype) -> Limit:
    size, length = (8192, 2**29) if device.type == "cuda" else (1024, flush_bytes(device) // 4)
    stream = torch.ones(length, dtype=torch.float32, device=device)
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    flops = 2 * size**3 / _best_seconds(lambda: matrix @ matrix.T, device)
    return Limit(
        bytes_per_s=stream.nbytes / _best_seconds(stream.sum, device),
        flops=flops,
        int8_flops=flops,
        method="torch.sum and torch.mm",
    )


def _best_seconds(run: Callable[[], object], device: torch.device) -> float:
    def seconds_each(repeats: int = 4) -> float:
        start = now(device)
        for _ in range(repeats):
            run()
        return (now(device) - start) / repeats

    return min(seconds_each() for _ in range(4))
