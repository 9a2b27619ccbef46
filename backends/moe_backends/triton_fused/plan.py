"""A call's launches, worked out once for each shape and then repeated with new addresses.

Choosing tiles and having Triton inspect each argument take the host several times as long as the
GPU needs for one token. So a function describes its launches to a `Planner`, on meta tensors, and
the plan is kept. Its first run goes through Triton, which returns the compiled kernels, and later
runs call those directly. A plan holds no memory, so layers and threads share it.
"""

import contextlib
import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from .device import Device

_ALIGNMENT = 16  # Triton compiles a kernel of its own for an address that does not divide by it
_SCRATCH_ALIGNMENT = 512  # as torch's allocator gives


class Tma(NamedTuple):
    """An argument that reaches the kernel as a tensor descriptor."""

    tensor: Tensor
    block: list[int]


class _Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]


class Planner:
    """Collects a call's tensors and launches. In a plan, a kernel may get no tensor but these."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.scratches: list[Tensor] = []
        self.launches: list[_Launch] = []

    def output(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.outputs.append(torch.empty(shape, dtype=dtype, device="meta"))
        return self.outputs[-1]

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.scratches.append(torch.empty(shape, dtype=dtype, device="meta"))
        return self.scratches[-1]

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **keywords: Any) -> None:
        if 0 in grid:
            return
        chained = self.device.sm >= 90 and not self.device.interpreted
        # Fused multiply-adds are asked for by name, because Triton's default differs by release.
        keywords |= {"CHAINED": chained, "launch_pdl": chained, "enable_fp_fusion": True}
        args += tuple(keywords.pop(name) for name in kernel.arg_names[len(args) :])
        self.launches.append(_Launch(kernel, (*grid, 1, 1)[:3], args, keywords))

    def run_once(self) -> None:
        """For launches on real tensors, whose shapes seldom recur: no plan is made or kept."""
        place = self.device.place
        with torch.cuda.device(place.index) if place.type == "cuda" else contextlib.nullcontext():
            for kernel, grid, args, options in self.launches:
                given = (TensorDescriptor.from_tensor(*a) if type(a) is Tma else a for a in args)
                self.device.run(kernel, grid, *given, **options)


class _Plan:
    """Each launch picks its arguments from one list: inputs, outputs, scratch, then constants."""

    def __init__(self, planner: Planner) -> None:
        self._device, self._launches = planner.device, planner.launches
        self._gpu_index = (
            planner.device.place.index if planner.device.place.type == "cuda" else None
        )
        self._outputs = [(tuple(t.shape), t.dtype) for t in planner.outputs]
        self._scratches = [(tuple(t.shape), t.dtype) for t in planner.scratches]
        sizes = (t.nbytes + -t.nbytes % _SCRATCH_ALIGNMENT for t in planner.scratches)
        *self._offsets, self._scratch_bytes = itertools.accumulate(sizes, initial=0)

        tensors = [*planner.inputs, *planner.outputs, *planner.scratches]
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        self._constants: list[Any] = []
        self._descriptors: list[tuple[int, int, list[int]]] = []  # place, its tensor's, block

        def place_of(arg: Any) -> int:
            if isinstance(arg, Tensor):
                return places[id(arg)]
            place = len(tensors) + len(self._constants)
            self._constants.append(arg)
            if isinstance(arg, Tma):
                self._descriptors.append((place, place_of(arg.tensor), arg.block))
            return place

        self._pickers = [operator.itemgetter(*map(place_of, each.args)) for each in self._launches]
        self._direct: Sequence[tuple[Callable[..., None], Callable[[list[Any]], Any]]] = []

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        if self._gpu_index is not None and self._gpu_index != torch.cuda.current_device():
            with torch.cuda.device(self._gpu_index):  # Triton launches on the current device
                return self.run(inputs)
        new_empty = inputs[0].new_empty
        outputs = [new_empty(*shape, dtype=dtype) for shape, dtype in self._outputs]
        tensors = inputs + outputs
        values = [tensor.data_ptr() for tensor in tensors]
        is_aligned = math.gcd(_ALIGNMENT, *values) == _ALIGNMENT
        if not (self._direct and is_aligned):
            self._run_through_triton(tensors, is_aligned)
            return outputs
        if self._offsets:
            scratch = new_empty(self._scratch_bytes, dtype=torch.uint8)
            start = scratch.data_ptr()
            values += [start + offset for offset in self._offsets]
        values += self._constants
        stream = driver.active.get_current_stream(self._gpu_index)
        for launch, pick in self._direct:
            launch(*pick(values), stream=stream)
        return outputs

    def _run_through_triton(self, tensors: list[Tensor], is_aligned: bool) -> None:
        scratches = [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in self._scratches]
        values = [*tensors, *scratches, *self._constants]
        for place, tensor, block in self._descriptors:
            values[place] = TensorDescriptor.from_tensor(values[tensor], block)
        direct = []
        for (kernel, grid, _, options), pick in zip(self._launches, self._pickers, strict=True):
            if (compiled := self._device.run(kernel, grid, *pick(values), **options)) is not None:
                direct.append((compiled[grid], pick))
        # A descriptor is made from a tensor, not an address. Only long prefill calls have any.
        if is_aligned and not self._descriptors:
            self._direct = direct


def run_planned(
    device: Device,
    describe: Callable[..., None],
    tensors: Sequence[Tensor | None],
    settings: tuple[Hashable, ...],
    weights: Sequence[Tensor] = (),
) -> list[Tensor]:
    """The outputs of `describe(planner, *tensors, *settings)`, which sees meta tensors.

    `weights` are further inputs, which are not looked at: `settings` must determine their layout,
    and `describe` adds meta tensors for them to `planner.inputs`.
    """
    layouts = [
        None if t is None else (t.shape, t.dtype, t.device, t.is_contiguous()) for t in tensors
    ]
    inputs = [t for t in tensors if t is not None]
    inputs += weights
    return _plan(device, describe, settings, *layouts).run(inputs)


@functools.lru_cache(maxsize=4096)
def _plan(
    device: Device, describe: Callable[..., None], settings: tuple[Hashable, ...], *layouts: Any
) -> _Plan:
    planner = Planner(device)
    for position, layout in enumerate(layouts, start=1):
        if layout is not None:
            shape, dtype, place, is_contiguous = layout
            if place != device.place or not is_contiguous:  # a kernel sees only an address
                name = [*inspect.signature(describe).parameters][: position + 1][-1]
                fault = f"on {place}" if is_contiguous else "not contiguous"
                raise ValueError(f"{name} must be contiguous and on {device.place}, but is {fault}")
            planner.inputs.append(torch.empty(shape, dtype=dtype, device="meta"))
    given = iter(planner.inputs[:])
    describe(planner, *(layout and next(given) for layout in layouts), *settings)
    return _Plan(planner)
