"""What the pipeline asks of a store, and the simplest one: over the caller's own tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from moe_contracts import MoEBorrowedWeights, MoEImplBase, MoEProblem, MoERunContext, RoutingSpec
from moe_core.row_ops import RowOps
from moe_core.tensors import plain


class Store(ABC):
    version = 0  # changes with every write, and is the same on all of a layer's ranks
    parameters: Sequence[Tensor | None] = ()  # the weights that could ask for a gradient

    @abstractmethod
    def check_ready(self) -> None:
        """Raise if it cannot be run."""

    def route(self, spec: RoutingSpec, logits: Tensor) -> tuple[Tensor, Tensor] | None:
        """As the unit's `route`."""
        return None

    def to_slots(self, expert_ids: Tensor, ops: RowOps) -> Tensor:
        """As `SlotTable.to_slots`."""
        return expert_ids

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """As the unit's `quantize_input`, and contiguous."""
        return x, None

    @abstractmethod
    def run(self, ctx: MoERunContext) -> Tensor:
        """As the unit's `run_moe`."""


class BorrowedStore(Store):
    """For one call. Its slots are its experts, and nothing is ever written."""

    def __init__(self, unit: type[MoEImplBase], problem: MoEProblem, weights: MoEBorrowedWeights):
        given = {name: t for name, t in vars(weights).items() if t is not None}
        copies = {name: copy for name, t in given.items() if (copy := plain(t)) is not t}
        self._unit, self._problem, self.parameters = unit, problem, tuple(given.values())
        self._weights = replace(weights, **copies) if copies else weights

    def check_ready(self) -> None:
        if not (self._weights.w1.data_ptr() and self._weights.w2.data_ptr()):
            raise RuntimeError("the experts have no memory: they are on meta, offloaded or sharded")

    def run(self, ctx: MoERunContext) -> Tensor:
        return self._unit.run_borrowed(self._problem, self._weights, ctx)
