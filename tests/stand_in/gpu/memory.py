"""Tensors that torch takes for CUDA's, over host memory, and the streams that use each."""

import contextlib
import ctypes
import weakref

import torch

from . import streams
from .streams import CudaError

UNWRITTEN = 0xFF
CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_AUTOCAST = torch.DispatchKeySet(torch.DispatchKey.AutocastCPU)
_DLPACK_CUDA = 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@contextlib.contextmanager
def unobserved():
    """The stand-in's own work is hidden from the caller's modes, autocast and autograd."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._ExcludeDispatchKeyGuard(_AUTOCAST),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


class Allocation:
    """The memory of one storage. Streams are checked for all of it, even if they use parts."""

    def __init__(self, host_storage, stream):
        self.host, self.stream, self.graph = host_storage, stream, stream.graph
        self.is_freed = False
        self.recorded = set()  # by `record_stream`
        self._write, self._uses = {}, {}  # clocks

    def use(self, name, stream, writes):
        for other, number in (self._uses if writes else self._write).items():
            if not stream.follows(other, number):
                raise CudaError(f"{name} races with another stream, for which it has not waited")
        self._uses[stream] = stream.clock[stream]
        if writes:
            self._write = {stream: stream.clock[stream]}

    def free(self):
        self.is_freed = True
        for other, number in self._uses.items():
            if not (self.graph or other in self.recorded or self.stream.follows(other, number)):
                streams.late_errors.append(
                    "memory was freed while another stream may use it, without record_stream"
                )


def allocation_of(tensor):
    return tensor.untyped_storage().allocation


def bytes_of(host_storage):
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(host_storage)


def on_host(value):
    """A CPU tensor over the same memory. Anything else is returned as it is."""
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    twin = torch.empty(0, dtype=value.dtype, device="cpu")
    return twin.set_(allocation_of(value).host, *_geometry(value))


def on_device(tensor, index):
    """A CUDA tensor that takes over the memory of a new CPU tensor."""
    streams.forbid_in_capture("an allocation", in_own_thread=False)
    streams.note("allocation", f"{tensor.nbytes} bytes", index)
    host = tensor.untyped_storage()
    # DLPack is the one way to tell torch which device an address is on. Its record begins with the
    # address, the device's type and the device's index.
    whole = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(host)
    capsule = torch.utils.dlpack.to_dlpack(whole)
    address = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(address)[:] = _DLPACK_CUDA, index
    result = torch.utils.dlpack.from_dlpack(capsule)
    storage = result.untyped_storage()
    storage.allocation = allocation = Allocation(host, streams.current_stream(index))
    weakref.finalize(storage, allocation.free).atexit = False
    return point_at(result, storage, tensor)


def point_at(tensor, storage, like):
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    set_storage.redispatch(CPU_KERNEL, tensor, storage, *_geometry(like))
    return tensor


def _geometry(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def pin(tensor):
    streams.forbid_in_capture("pinning memory", in_own_thread=False)
    tensor.untyped_storage().pinned = True
    return tensor


def is_pinned(tensor, device=None):
    return hasattr(tensor.untyped_storage(), "pinned")


def launch(name, stream, run, reads=(), writes=()):
    """One device operation, on these allocations. A graph that captures it calls `run` again."""
    with streams.lock:
        if streams.late_errors:
            raise CudaError(streams.late_errors.pop())
        streams.note("operation", name, stream.device.index)
        stream.clock[stream] += 1
        for allocation in {*reads, *writes}:
            allocation.use(name, stream, allocation in writes)
        if stream.graph is not None:
            stream.graph.add(run, reads, writes)
