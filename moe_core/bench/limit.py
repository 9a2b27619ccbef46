"""The fastest that a layer could run here, from rates measured in the same run."""

from collections.abc import Callable
from dataclasses import dataclass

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


def measure_limit(device: torch.device, dtype: torch.dtype, ranks: World) -> Limit:
    """The mean rank's limit. All measure at once, since they may share a memory bus."""
    ranks.barrier()
    own = _by_torch(device, dtype) if device.type == "cuda" else _on_cpu(dtype)
    limits = ranks.gather(own)
    return Limit(
        bytes_per_s=sum(limit.bytes_per_s for limit in limits) / ranks.size,
        flops=sum(limit.flops for limit in limits) / ranks.size,
        int8_flops=sum(limit.int8_flops for limit in limits) / ranks.size,
        method=own.method,
    )


def _on_cpu(dtype: torch.dtype) -> Limit:
    try:
        loops = cpu_limits()
    except ImportError:
        return _by_torch(torch.device("cpu"), torch.float32)
    return Limit(
        bytes_per_s=loops.read_bandwidth(),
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
