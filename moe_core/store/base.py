"""What the pipeline asks of a store, and the simplest one: over the caller's own tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import (
    MoEAdapters,
    MoEBorrowedWeights,
    MoEImplBase,
    MoEProblem,
    MoERunContext,
    RoutingSpec,
)
from moe_contracts.adapters import GroupedProduct
from moe_core.row_ops import RowOps
from moe_core.tensors import plain

from .adapters import Adapter
from .slots import SlotTable

# Gets some slots, and a product that can multiply by theirs for as long as it runs.
WaveRunner = Callable[[Sequence[int], GroupedProduct], None]
Reopener = Callable[[MoEBorrowedWeights | None], "Store"]
_Result = TypeVar("_Result")


class Store(ABC):
    version = 0  # changes with every write, and is the same on all of a layer's ranks
    contents = 0  # likewise, but not when experts only move
    adapters: Sequence[Adapter] = ()  # the loaded ones, with an entry for each slot
    span: range  # this rank's part of the expert width

    @property
    @abstractmethod
    def local_experts(self) -> Sequence[int]:
        """The expert of each of this rank's slots."""

    @abstractmethod
    def check_ready(self) -> None:
        """Raise if it cannot be run."""

    def route(self, spec: RoutingSpec, logits: Tensor) -> tuple[Tensor, Tensor] | None:
        """As the unit's `route`."""
        return None

    @abstractmethod
    def to_slots(self, expert_ids: Tensor, ops: RowOps, is_counted: bool = True) -> Tensor:
        """As `SlotTable.to_slots`."""

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """As the unit's `quantize_input`, and contiguous."""
        return x, None

    @abstractmethod
    def run(self, ctx: MoERunContext) -> Tensor:
        """As the unit's `run_moe`."""

    def run_backward(self, ctx: MoERunContext, dy: Tensor) -> tuple[Tensor, Tensor] | None:
        """As the unit's."""
        return None

    def run_with_adapters(self, ctx: MoERunContext, adapters: MoEAdapters) -> Tensor | None:
        """As the unit's."""
        return None

    @abstractmethod
    def in_waves(self, rows: Mapping[int, int], run: WaveRunner) -> None:
        """Give `run` each of these slots once, a few at a time. `rows` has their counts."""

    @abstractmethod
    def reopener(self) -> Reopener:
        """What a backward pass keeps. It holds no borrowed weights, which autograd may drop."""

    def read(self, run: Callable[[], _Result]) -> _Result:
        """`run()`, with no write under way."""
        return run()


class BorrowedStore(Store):
    """For one call. Nothing is ever written. Without a table, its slots are its experts."""

    def __init__(
        self,
        unit: type[MoEImplBase],
        problem: MoEProblem,
        weights: MoEBorrowedWeights,
        slots: SlotTable | None = None,
    ) -> None:
        given = {name: t for name, t in vars(weights).items() if t is not None}
        copies = {name: copy for name, t in given.items() if (copy := plain(t)) is not t}
        self._unit, self._problem, self._slots = unit, problem, slots
        self._weights = replace(weights, **copies) if copies else weights

    @property
    def local_experts(self) -> Sequence[int]:
        return self._slots.local_experts if self._slots else range(self._problem.num_experts)

    def check_ready(self) -> None:
        if not (self._weights.w1.data_ptr() and self._weights.w2.data_ptr()):
            raise RuntimeError("the experts have no memory: they are on meta, offloaded or sharded")

    def to_slots(self, expert_ids: Tensor, ops: RowOps, is_counted: bool = True) -> Tensor:
        return self._slots.to_slots(expert_ids, ops, is_counted) if self._slots else expert_ids

    def run(self, ctx: MoERunContext) -> Tensor:
        return self._unit.run_borrowed(self._problem, self._weights, ctx)

    def in_waves(self, rows: Mapping[int, int], run: WaveRunner) -> None:
        tensors = vars(self._weights)
        for slot in rows:
            own = {name: t[slot] for name, t in tensors.items() if t is not None}
            pairs = {f"w{n}": (own[f"w{n}"], own.get(f"b{n}")) for n in "132" if f"w{n}" in own}
            run([slot], product_of_one_expert(pairs, self._problem.dtype))

    def reopener(self) -> Reopener:
        unit, problem, slots = self._unit, self._problem, self._slots
        return lambda weights: BorrowedStore(unit, problem, weights, slots)  # type: ignore[arg-type]


def product_of_one_expert(
    linears: Mapping[str, tuple[Tensor, Tensor | None]], dtype: torch.dtype
) -> GroupedProduct:
    """In plain torch, from each projection's matrix and bias."""
    dtype = product_dtype(linears["w1"][0], dtype)
    matrices = {name: matrix.to(dtype) for name, (matrix, _) in linears.items()}

    def multiply(name: str, rows: Tensor, counts: Mapping[int, int], transposed: bool) -> Tensor:
        matrix, bias = matrices[name], None if transposed else linears[name][1]
        y = F.linear(rows.to(dtype), matrix.T if transposed else matrix).float()
        return y if bias is None else y.add_(bias)

    return multiply


def product_dtype(tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Many CPUs have no 16-bit products, and a GPU's are far faster than its fp32 ones."""
    return torch.float32 if tensor.is_cpu or dtype == torch.float16 else dtype
