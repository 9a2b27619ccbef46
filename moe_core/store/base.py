"""What the pipeline asks of a store. The defaults suit one whose slots are its experts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from moe_contracts import MoERunContext, RoutingSpec


class Store(ABC):
    version = 0  # changes with every write, and is the same on all of a layer's ranks
    parameters: Sequence[Tensor | None] = ()  # the weights that could ask for a gradient

    def check_ready(self) -> None:  # noqa: B027
        """Raise if it cannot be run."""

    def route(self, spec: RoutingSpec, logits: Tensor) -> tuple[Tensor, Tensor] | None:
        """As the unit's `route`."""
        return None

    def to_slots(self, expert_ids: Tensor) -> Tensor:
        """As `SlotTable.to_slots`."""
        return expert_ids

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """As the unit's `quantize_input`, and contiguous."""
        return x, None

    @abstractmethod
    def run(self, ctx: MoERunContext) -> Tensor:
        """As the unit's `run_moe`."""
