"""Putting the stand-in in the place of `torch.cuda`."""

import functools
from types import SimpleNamespace

import torch

from . import device_guard, graphs, kernels, memory, nccl, operators, streams

_H100 = SimpleNamespace(
    name="stand-in",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 << 30,
    L2_cache_size=1 << 20,  # benchmarks flush it, so it is small
    shared_memory_per_block_optin=227 << 10,
)


def _constant(value):
    return lambda *args, **kwargs: value


def _set_sync_debug_mode(mode):
    type(streams.current).waits_raise = mode in ("error", 2)


def _record_stream(tensor, stream):
    memory.allocation_of(tensor).recorded.add(stream)


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    if storage.device.type != "cuda":
        return clone(storage)
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.clone().untyped_storage()


@functools.cache
def install():
    if torch.backends.cuda.is_built():
        raise RuntimeError("the stand-in needs a CPU build of torch")
    kernels.register()
    device_guard.register()
    operators.register()
    nccl.register()
    idle = ("_lazy_init", "init", "empty_cache", "reset_peak_memory_stats", "set_rng_state")
    unmeasured = ("memory_allocated", "memory_reserved", "max_memory_allocated")
    replacements = {
        **{name: _constant(None) for name in (*idle, "graph_pool_handle")},
        **{name: _constant(0) for name in unmeasured},
        "is_available": _constant(True),
        "is_bf16_supported": _constant(True),
        "device_count": _constant(streams.DEVICE_COUNT),
        "get_device_properties": _constant(_H100),
        "get_device_name": _constant(_H100.name),
        "get_device_capability": _constant((_H100.major, _H100.minor)),
        "get_rng_state": _constant(torch.get_rng_state()),
        "mem_get_info": _constant((_H100.total_memory, _H100.total_memory)),
        "current_device": lambda: streams.current.device,
        "set_device": streams.set_device,
        "device": streams.DeviceGuard,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.on_stream,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "synchronize": streams.synchronize,
        "set_sync_debug_mode": _set_sync_debug_mode,
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.capture,
        "is_current_stream_capturing": lambda: streams.current_stream().graph is not None,
    }
    vars(torch.cuda).update(replacements)
    torch.Generator = operators.Generator
    torch.Tensor.record_stream = _record_stream
    torch.UntypedStorage.clone = _clone_storage
