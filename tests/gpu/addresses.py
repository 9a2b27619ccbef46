"""Watches the addresses that kernels use in Triton's interpreter.

The interpreter runs one program at a time, so a race between programs gives the right result there,
and so may a stray access. In each launch under `checked_addresses`:

- every unmasked access is aligned, and lies in the elements of a tensor argument;
- no byte is stored to by two programs, or stored to by one and loaded by another.

Atomic operations are held to the first rule only.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter


class AddressFault(Exception):
    pass


class Extent:
    """The bytes of a tensor's elements: runs of bytes, repeated along the outer axes."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.start = name, tensor.data_ptr()
        self.run = self.length = tensor.itemsize if tensor.numel() else 0
        self.outer: list[tuple[int, int]] = []  # (stride in bytes, size), outermost first
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if size > 1 and stride and self.length:
                stride *= tensor.itemsize
                leaves_gaps = stride > self.length
                self.length += (size - 1) * stride
                if leaves_gaps or self.outer:
                    self.outer.insert(0, (stride, size))
                else:
                    self.run = self.length

    def holds(self, addresses: np.ndarray, width: int) -> np.ndarray:
        offsets = addresses - self.start
        for stride, size in self.outer:
            offsets = offsets - np.clip(offsets // stride, 0, size - 1) * stride
        return (offsets >= 0) & (offsets + width <= self.run)


@dataclass(frozen=True)
class Access:
    program: tuple[int, int, int]
    addresses: np.ndarray
    width: int  # in bytes
    low: int
    high: int  # just past its last byte

    def meets(self, extent: Extent) -> bool:
        return self.low < extent.start + extent.length and extent.start < self.high

    def units(self, unit: int) -> np.ndarray:
        return (self.addresses[:, None] + np.arange(0, self.width, unit)).ravel()


class Launch:
    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self.extents: list[Extent] = []
        self.accesses: dict[str, list[Access]] = {"load": [], "store": [], "atomic": []}

    def take(self, arguments: Iterable[tuple[str, object]]) -> None:
        self.extents = [Extent(name, t) for name, value in arguments for t in _tensors(value)]

    def add(self, kind: str, pointers: np.ndarray, mask: np.ndarray | bool, width: int) -> None:
        """Raises before a stray access is made, which could end the process."""
        addresses = pointers[np.broadcast_to(mask, pointers.shape).astype(bool)].view(np.int64)
        if not addresses.size:
            return
        program = interpreter.interpreter_builder.grid_idx
        access = Access(program, addresses, width, addresses.min(), addresses.max() + width)
        if np.bitwise_or.reduce(addresses) % width:
            raise self.fault(f"program {program}: misaligned {kind}", addresses[0])
        stray = addresses
        for extent in filter(access.meets, self.extents):
            stray = stray[~extent.holds(stray, width)]
        if stray.size:
            raise self.fault(f"program {program}: {kind} outside every tensor", stray[0])
        self.accesses[kind].append(access)

    def check_races(self) -> None:
        stores = self.accesses["store"]
        if not stores:
            return
        written = [extent for extent in self.extents if any(s.meets(extent) for s in stores)]
        loads = [load for load in self.accesses["load"] if any(map(load.meets, written))]
        unit = min(access.width for access in stores + loads)
        stored = [store.units(unit) for store in stores]
        addresses, first = np.unique(np.concatenate(stored), return_index=True)
        programs = np.array([store.program for store in stores])
        writers = programs[np.repeat(np.arange(len(stores)), list(map(len, stored)))[first]]
        for verb, accesses in (("stores to", stores), ("loads", loads)):
            for access in accesses:
                used = access.units(unit)
                at = np.searchsorted(addresses, used).clip(max=len(addresses) - 1)
                races = at[(addresses[at] == used) & (writers[at] != access.program).any(axis=1)]
                if races.size:
                    writer = tuple(writers[races[0]].tolist())
                    what = f"program {access.program} {verb} what program {writer} stores"
                    raise self.fault(what, addresses[races[0]])

    def fault(self, what: str, address: int) -> AddressFault:
        def distance(extent: Extent) -> int:
            return max(extent.start - int(address), int(address) + 1 - extent.start - extent.length)

        near = min(self.extents, key=distance)
        place = f"byte {int(address) - near.start} of {near.name}, which spans {near.length}"
        return AddressFault(f"{self.kernel}: {what}, at {place}")


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)
    elif hasattr(value, "base"):  # a tensor descriptor, or a tensor under another dtype
        yield from _tensors(value.base)


class _WatchedMemory:
    """Stands in for the interpreter's native module, through which every access goes."""

    def __init__(self, native: object, launch: Launch) -> None:
        self.native, self.launch = native, launch
        self.is_atomic = False

    def __getattr__(self, name: str) -> object:
        return getattr(self.native, name)

    def load(self, pointers, mask, other, dtype):
        kind = "atomic" if self.is_atomic else "load"
        self.launch.add(kind, pointers, mask, np.dtype(dtype).itemsize)
        return self.native.load(pointers, mask, other, dtype)

    def store(self, pointers, values, mask):
        self.launch.add("atomic" if self.is_atomic else "store", pointers, mask, values.itemsize)
        return self.native.store(pointers, values, mask)

    def atomic_rmw(self, operation, pointers, values, mask, order):
        self.launch.add("atomic", pointers, mask, values.itemsize)
        return self.native.atomic_rmw(operation, pointers, values, mask, order)

    def atomic_cas(self, pointers, expected, values, order):
        self.launch.add("atomic", pointers, True, values.itemsize)
        return self.native.atomic_cas(pointers, expected, values, order)

    def as_atomic(self, method):
        def call(*args):
            with mock.patch.object(self, "is_atomic", True):
                return method(*args)

        return call


@contextlib.contextmanager
def checked_addresses() -> Iterator[list[AddressFault]]:
    """A faulty launch raises. The list keeps its error too, in case the caller swallows it."""
    faults: list[AddressFault] = []
    executor_class, builder = interpreter.GridExecutor, interpreter.interpreter_builder
    run, to_host = executor_class.__call__, executor_class._init_args_hst

    def checked_run(executor, *args, **keywords):
        launch = Launch(executor.fn.__name__)
        memory = _WatchedMemory(interpreter._interpreter, launch)

        def note_arguments(*arguments):
            # The kernel gets copies of any tensors that are on a device.
            args, keywords = to_host(executor, *arguments)
            launch.take([*zip(executor.arg_names, args, strict=False), *keywords.items()])
            return args, keywords

        executor._init_args_hst = note_arguments
        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.object(interpreter, "_interpreter", memory))
            # Later releases have these too, and run them as plain loads and stores.
            for name in ("create_atomic_load", "create_atomic_store", "create_atomic_poll"):
                if method := getattr(builder, name, None):
                    patches.enter_context(
                        mock.patch.object(builder, name, memory.as_atomic(method))
                    )
            try:
                run(executor, *args, **keywords)
                launch.check_races()
            except Exception as error:
                cause = error
                while cause is not None and not isinstance(cause, AddressFault):
                    cause = cause.__cause__  # the interpreter wraps what a kernel raises
                if cause is None:
                    raise
                faults.append(cause)
                raise cause from None

    with mock.patch.object(executor_class, "__call__", checked_run):
        yield faults
