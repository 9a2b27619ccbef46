"""A store over the caller's own tensors, for one call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from moe_contracts import MoEBorrowedWeights, MoEImplBase, MoEProblem, MoERunContext
from moe_core.tensors import plain

from .base import Store


class BorrowedStore(Store):
    def __init__(
        self, unit: type[MoEImplBase], problem: MoEProblem, tensors: Sequence[Any]
    ) -> None:
        """`tensors` are w1, w3, w2, b1, b3 and b2."""
        self._unit, self._problem, self.parameters = unit, problem, tensors
        readable: list[Any] = [t if t is None else plain(t) for t in tensors]
        w1, w3, w2, b1, b3, b2 = readable
        self._weights = MoEBorrowedWeights(w1=w1, w3=w3, w2=w2, b1=b1, b3=b3, b2=b2)

    def check_ready(self) -> None:
        if not (self._weights.w1.data_ptr() and self._weights.w2.data_ptr()):
            raise RuntimeError("the experts' weights have no memory: they are offloaded or sharded")

    def run(self, ctx: MoERunContext) -> Tensor:
        return self._unit.run_borrowed(self._problem, self._weights, ctx)
