"""Groups that act as NCCL's. Their values travel over gloo, and a call returns when they have."""

import contextlib
import functools
import inspect
import threading
import weakref

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map

from . import memory, streams
from .streams import CudaError

# Each call's arguments that it writes.
_WRITTEN = {
    "all_reduce": "tensor",
    "broadcast": "tensor",
    "all_gather": "tensor_list",
    "all_gather_into_tensor": "output_tensor",
    "all_gather_single": "output_tensor",
    "all_to_all_single": "output",
    "reduce_scatter_tensor": "output",
    "reduce_scatter_single": "output",
    "recv": "tensor",
    "irecv": "tensor",
    "send": None,
    "isend": None,
}
_ON_HOST = ("barrier", "all_gather_object", "broadcast_object_list")
_communicators = weakref.WeakKeyDictionary()  # by group
_inside = threading.local()


class _Communicator:
    def __init__(self, backend, device=None, is_fake=False):
        self.backend, self.is_fake = backend, is_fake
        self.config = backend if ":" in backend else "cuda:nccl"
        self.stream = None if device is None else streams.Stream(device)

    def check(self, name, tensors):
        """Whether NCCL takes the call. A rank has one GPU: the first that it names."""
        if all(t.is_cpu for t in tensors):
            if "cpu:" not in self.config:
                raise CudaError(f"{name}: no backend type associated with device type cpu")
            streams.note("message", f"gloo.{name}")
            return False
        self.stream = self.stream or streams.Stream(next(t.device for t in tensors if t.is_cuda))
        for tensor in tensors:
            if tensor.device != self.stream.device:
                raise CudaError(f"{name} got {tensor.device}, on the rank of {self.stream.device}")
            if not tensor.is_contiguous():
                raise CudaError(f"{name} needs contiguous tensors")
        return True

    def launch(self, name, run, tensors, written, is_async):
        """An asynchronous call runs on the group's own stream."""
        stream = streams.current_stream(self.stream.device)
        if is_async:
            self.stream.wait_stream(stream)
            stream = self.stream
        reads, writes = ([*map(memory.allocation_of, ts)] for ts in (tensors, written))
        memory.launch(f"nccl.{name}", stream, run, reads, writes)
        run()
        return _Work(stream, tensors) if is_async else None


class _Work:
    def __init__(self, stream, tensors):
        self._stream, self._event, self._kept = stream, stream.record_event(), tensors

    def wait(self, timeout=None):
        streams.current_stream(self._stream.device).wait_event(self._event)
        self._kept = None
        return True

    def is_completed(self):
        return self._event.query()


def _communicator(group):
    group = group or dist.group.WORLD
    is_group = isinstance(group, dist.ProcessGroup) and not getattr(_inside, "call", False)
    return _communicators.get(group) if is_group else None


@contextlib.contextmanager
def _over_gloo():
    _inside.call = True
    try:
        yield
    finally:
        _inside.call = False


def _echo(name, given):
    """What a collective gives if every rank sends what this one does, and expects as much."""
    if name == "all_gather":
        for part in given["tensor_list"]:
            part.copy_(given["tensor"])
    elif name.startswith("all_gather"):
        sent = given["input_tensor"].flatten()
        given["output_tensor"].view(-1, len(sent) or 1).copy_(sent)
    elif name == "all_to_all_single":
        size, rank = dist.get_world_size(given.get("group")), dist.get_rank(given.get("group"))
        sent, parts = (
            given[key].split(given.get(f"{key}_split_sizes") or [len(given[key]) // size] * size)
            for key in ("input", "output")
        )
        for part in parts:
            part.copy_(sent[rank]) if part.shape == sent[rank].shape else part.zero_()
    elif name.startswith("reduce_scatter"):
        given["output"].copy_(given["input"].view(-1, *given["output"].shape)[0])


def _collective(name, original):
    def call(*args, **kwargs):
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if (communicator := _communicator(given.get("group"))) is None:
            return original(*args, **kwargs)
        tensors = [t for t in tree_leaves(given) if isinstance(t, torch.Tensor)]
        is_nccl = communicator.check(name, tensors)
        with memory.unobserved():
            on_host = tree_map(memory.on_host, dict(given))

        def run():
            with _over_gloo(), memory.unobserved():
                work = original(**on_host)
                if communicator.is_fake:
                    _echo(name, on_host)
            if is_nccl and hasattr(work, "wait"):
                work.wait()
            return work

        if not is_nccl:
            return run()
        written = tree_leaves(given.get(_WRITTEN[name], []))
        is_async = given.get("async_op") or name in ("isend", "irecv")
        return communicator.launch(name, run, tensors, written, is_async)

    return call


def _batch(name, original):
    def call(operations):
        communicator, tensors = _communicator(operations[0].group), [o.tensor for o in operations]
        if communicator is None or not communicator.check(name, tensors):
            with _over_gloo():
                return original(operations)
        posts = [
            functools.partial(o.op, memory.on_host(o.tensor), o.peer, o.group) for o in operations
        ]

        def run():
            with _over_gloo():
                for work in [post() for post in posts]:
                    work.wait()

        written = [o.tensor for o in operations if o.op is dist.irecv]
        return [communicator.launch(name, run, tensors, written, is_async=True)]

    return call


def _on_host(name, original):
    def call(*args, **kwargs):
        group = inspect.signature(original).bind(*args, **kwargs).arguments.get("group")
        if (communicator := _communicator(group)) is None:
            return original(*args, **kwargs)
        if "cpu:" not in communicator.config:  # torch then uses the current device
            communicator.check(name, [torch.empty(0, device="cuda")])
            streams.wait(name, streams.current_stream().clock)
        with _over_gloo():
            return original(*args, **kwargs)

    return call


def _making_groups(name, original):
    def call(*args, **kwargs):
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        world = _communicator(None)
        backend = given.get("backend") or (world.backend if world else "")
        if "nccl" not in backend:
            return original(*args, **kwargs)
        is_fake, device = bool(world and world.is_fake), given.pop("device_id", None)
        with _over_gloo():
            group = original(**given | {"backend": "fake" if is_fake else "gloo"})
        if isinstance(made := group or dist.group.WORLD, dist.ProcessGroup):
            _communicators[made] = _Communicator(backend, device, is_fake)
        return group

    return call


def _describing(name, original):
    def call(group=None):
        if (communicator := _communicator(group)) is None:
            return original(group)
        return communicator.backend if name == "get_backend" else communicator.config

    return call


def register():
    wrappers = {
        **dict.fromkeys(_WRITTEN, _collective),
        **dict.fromkeys(_ON_HOST, _on_host),
        **dict.fromkeys(("init_process_group", "new_group"), _making_groups),
        **dict.fromkeys(("get_backend", "get_backend_config"), _describing),
        "batch_isend_irecv": _batch,
    }
    for name, wrap in wrappers.items():
        if original := getattr(dist, name, None):  # some are new in recent releases
            wrapper = functools.wraps(original)(wrap(name, original))
            vars(dist)[name] = vars(distributed_c10d)[name] = wrapper


@contextlib.contextmanager
def nccl_world(backend="nccl", device=None):
    """The gloo world acts as if initialized with `backend`. `device` is this rank's GPU."""
    _communicators[dist.group.WORLD] = _Communicator(backend, device)
    try:
        yield
    finally:
        del _communicators[dist.group.WORLD]


@contextlib.contextmanager
def fake_world(size, backend="nccl", device=None, rank=0):
    """One rank of `size`, with no others. It receives what it sends, and sums change nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    _communicators[dist.group.WORLD] = _Communicator(backend, device, is_fake=True)
    try:
        yield
    finally:
        dist.destroy_process_group()
