"""torch's operators for the CUDA dispatch key: the CPU's kernels, under CUDA's rules."""

import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from . import memory, streams
from .memory import CPU_KERNEL, allocation_of, launch, on_device, on_host
from .streams import CudaError

aten = torch.ops.aten
# The host needs their result, or its size.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}
_INDEXING = {"index", "_index_put_impl_"}
_ONLY_GEOMETRY = {"set_", "is_set_to"}
_LARGEST_FILLED = 1 << 24  # larger allocations stay untouched, and so take no memory
_libraries = []
_cuda_generators = {}  # by address, since a kernel gets another Python object for the same one
_CpuGenerator = torch.Generator


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, _CpuGenerator)


class Generator(metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        generator = _CpuGenerator()
        if torch.device(device).type == "cuda":
            _cuda_generators[generator._cdata] = generator
        return generator


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _written(op, args, kwargs):
    arguments = op._schema.arguments
    given = dict(zip((a.name for a in arguments), args, strict=False)) | kwargs
    return _tensors([given.get(a.name) for a in arguments if a.is_write])


def _is_wrapped_number(argument, value):
    """torch wraps the 2 of `x % 2` in a tensor, but hands a Python kernel the number again."""
    return isinstance(argument.type, torch.TensorType) and not isinstance(value, torch.Tensor)


def _device_of(name, args, kwargs, written):
    tensors = _tensors((args, kwargs))
    if name in _INDEXING and args[0].is_cuda:  # indices may come from the host
        tensors = [t for t in tensors if t.is_cuda or all(t is not i for i in args[1])]
    devices = {t.device for t in tensors if t.is_cuda or t.ndim} | {t.device for t in written}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise CudaError(f"Expected all tensors to be on the same device, but {name} got {found}")
    generator = kwargs.get("generator")
    if generator is not None and generator._cdata not in _cuda_generators:
        raise CudaError(f"Expected a 'cuda' device type for the generator of {name}")
    return streams.index_of(devices.pop() if devices else kwargs["device"])


def _waits(name, args):
    if name not in _INDEXING:
        return name in _WAITING
    indices = [index for index in args[1] if index is not None]
    if name != "index" and len(indices) == 1 and args[2].is_cpu and args[2].numel() == 1:
        return indices[0].is_cpu or indices[0].dtype != torch.bool  # a mask makes it masked_fill_
    return any(index.is_cpu or index.dtype == torch.bool for index in indices)


def _compute(op, kernel, *args, **kwargs):
    name, written = op._opname, _written(op, args, kwargs)
    stream = streams.current_stream(_device_of(name, args, kwargs, written))
    index, reads = stream.device.index, _tensors((args, kwargs))
    host_args, host_kwargs = tree_map(on_host, (args, kwargs))
    if "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    # An empty `out` gets its size from the kernel.
    twins = _written(op, host_args, host_kwargs)
    for twin in (twin for twin in twins if not twin.untyped_storage().nbytes()):
        twin.set_(torch.empty(0, dtype=twin.dtype), 0, twin.shape, twin.stride())
    if stream.graph is not None:
        stream.graph.will_write(map(allocation_of, written))
    if kernel is op and any(map(_is_wrapped_number, op._schema.arguments, args)):
        kernel = op.overloadpacket
    result = kernel(*host_args, **host_kwargs)
    for tensor, twin in zip(written, twins, strict=True):
        if tensor.shape != twin.shape:
            memory.point_at(tensor, on_device(twin, index).untyped_storage(), twin)
    given = {id(twin): tensor for tensor, twin in zip(written, twins, strict=True)}
    outputs = tree_map_only(
        torch.Tensor, lambda t: given[id(t)] if id(t) in given else on_device(t, index), result
    )

    def again():
        new = kernel(*host_args, **host_kwargs)
        for old, value in zip(_tensors(result), _tensors(new), strict=True):
            old.copy_(value)

    reads, writes = [t for t in reads if t.is_cuda], written + _tensors(outputs)
    if any(t.numel() for t in reads + writes):
        launch(name, stream, again, *([*map(allocation_of, ts)] for ts in (reads, writes)))
    if _waits(name, args):
        streams.wait("item" if name == "_local_scalar_dense" else name, stream.clock)
    return outputs


def _allocate(op, *args, device=None, pin_memory=None, **kwargs):
    if pin_memory:
        raise CudaError("only CPU tensors can be pinned")
    host = op(*args, device="cpu", **kwargs)
    if host.nbytes <= _LARGEST_FILLED:
        memory.bytes_of(host.untyped_storage()).fill_(memory.UNWRITTEN)
    return on_device(host, streams.index_of(device))


def _resize(tensor, size, memory_format=None):
    twin = on_host(tensor)
    if torch.Size(size).numel() > tensor.numel():
        twin = twin.clone().resize_(size, memory_format=memory_format)
        return memory.point_at(tensor, on_device(twin, tensor.device.index).untyped_storage(), twin)
    return memory.point_at(tensor, tensor.untyped_storage(), twin.resize_(size))


def _copy(target, source, non_blocking=False):
    if not target.numel():
        return target
    to, of = on_host(target), on_host(source)
    reads, writes = ([allocation_of(t)] if t.is_cuda else [] for t in (source, target))
    stream = streams.current_stream((source if source.is_cuda else target).device)
    run = functools.partial(to.copy_, of)
    if reads and writes:  # between two devices, each one's current stream waits for the other's
        other = streams.current_stream(target.device)
        stream.wait_stream(other)
        launch("copy_", stream, run, reads, writes)
        run()
        other.wait_stream(stream)
        return target
    name = "copy to the host" if reads else "copy from the host"
    is_pinned = memory.is_pinned(target if reads else source)
    if not is_pinned:
        streams.forbid_in_capture(f"a {name} that is not pinned")
    launch(name, stream, run, reads, writes)
    if not non_blocking or (reads and not is_pinned):
        streams.wait(name, stream.clock)
    elif reads:
        values = torch.empty_like(to).copy_(of)
        to.fill_(
            torch.nan if to.is_floating_point() else -1 if to.is_signed() else memory.UNWRITTEN
        )
        if stream.graph is None:
            streams.when_finished(stream, torch.inference_mode()(lambda: to.copy_(values)))
        return target
    run()
    return target


def _scaled_grouped_mm(a, b, scale_a, scale_b, offs, bias=None, scale_result=None, out_dtype=None,
                       use_fast_accum=False):  # fmt: skip
    """Rows [M, K] with scales [M], by matrices [G, K, N] with scales [G, N]."""
    out = torch.full((len(a), b.shape[2]), torch.nan, dtype=out_dtype or torch.bfloat16)
    for group, (start, end) in enumerate(zip([0, *offs.tolist()], offs.tolist(), strict=False)):
        rows = a[start:end].float() @ b[group].float()
        out[start:end] = rows * scale_a[start:end, None] * scale_b[group]
    return out


# The CPU has no kernel for these, or one that would read `offs` on the host.
_KERNELS = {
    aten.mm.dtype: lambda a, b, dtype: (a.float() @ b.float()).to(dtype),
    aten.bmm.dtype: lambda a, b, dtype: (a.float() @ b.float()).to(dtype),
    aten._grouped_mm.default: aten._grouped_mm.default,
    aten._scaled_grouped_mm.default: _scaled_grouped_mm,
}


def _cpu_operators():
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten":
            yield getattr(getattr(aten, name), overload or "default")


def _maybe_pinned(select_backend, keys, *args, pin_memory=None, **kwargs):
    tensor = select_backend.call_boxed(keys, *args, **kwargs)
    return memory.pin(tensor) if pin_memory else tensor


def register():
    """Operators that torch builds from others need no kernel here, and count as those others."""
    kernels = {
        op: functools.partial(op.redispatch, CPU_KERNEL)
        if op.is_view or op._opname in _ONLY_GEOMETRY
        else functools.partial(_compute, op, op)
        for op in _cpu_operators()
    }
    kernels |= {op: functools.partial(_compute, op, kernel) for op, kernel in _KERNELS.items()}
    allocators = aten.empty.memory_format, aten.empty_strided.default
    kernels |= {op: functools.partial(_allocate, op) for op in allocators}
    kernels[aten.copy_.default], kernels[aten.resize_.default] = _copy, _resize

    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # of replacing kernels
        for op, kernel in kernels.items():
            library.impl(op, memory.unobserved()(kernel), "CUDA")
        for op in allocators:
            pinning = functools.partial(
                _maybe_pinned, torch.library.get_kernel(op, "BackendSelect")
            )
            library.impl(op, pinning, "BackendSelect", with_keyset=True)
        library.impl("is_pinned", memory.is_pinned, "CPU")
        library.impl("_pin_memory", lambda t, device=None: memory.pin(t.clone()), "CPU")
