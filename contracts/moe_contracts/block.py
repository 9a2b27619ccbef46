"""A whole block, for units that can run it in one call. Shapes: [N, K] is [outputs, inputs]."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from .routing import RoutingSpec

# (x, whether the ids are wanted) -> (the block's output, int32 [T, top_k] expert ids or None)
BlockCall = Callable[[Tensor, bool], tuple[Tensor, Tensor | None]]


class PackedMatrix(ABC):
    """A quantized [N, K] matrix, in the layout of the kernel that packed it. It never changes."""

    shape: tuple[int, int]

    @abstractmethod
    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """As `F.linear`; None if the kernel cannot read these tensors."""

    @abstractmethod
    def dequantize(self, rows: Tensor | None = None) -> Tensor:
        """The fp32 matrix, or its rows at these int64 indices."""


@dataclass(frozen=True, eq=False)
class MoELinear:
    """x @ weight.T + bias. Tensors are contiguous, and in the same dtype."""

    weight: Tensor | PackedMatrix
    bias: Tensor | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class MoEBlockSpec:
    """experts(x, routing(router(x))) + sigmoid(shared_gate(x)) * shared(x), summed in fp32.

    The tensors stay the model's. Their values may change between calls, but not their addresses.
    """

    router: MoELinear  # [E, H]; its logits are not rounded to its dtype
    routing: RoutingSpec
    # The projections of one more expert, with the same activation: "w1", "w2" and perhaps "w3".
    shared: Mapping[str, MoELinear] = field(default_factory=dict)
    shared_gate: MoELinear | None = None  # [1, H]
