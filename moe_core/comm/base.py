"""The interface of a communication strategy.

Shapes: T tokens, H hidden size, K experts per token, L slots on a rank.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_contracts import MoEDeployment, MoEEligibility, MoEProblem
from moe_contracts.registry import Registry
from moe_core.config import Mapping

_Result = TypeVar("_Result")
STRATEGY_REGISTRY: "Registry[Communication]" = Registry()


@dataclass(frozen=True, kw_only=True, slots=True)
class TokenBatch:
    """Rows and their routing, all contiguous and 2-D."""

    x: Tensor  # [T, ...] as the unit quantized it
    x_sf: Tensor | None
    slot_ids: Tensor  # int32 [T, K], global; -1 for none
    weights: Tensor  # fp32 [T, K]


@dataclass(frozen=True, kw_only=True, slots=True)
class Transfer(Generic[_Result]):
    """An exchange under way. `state` is whatever its strategy wants back in `combine`."""

    wait: Callable[[], _Result]
    bytes_sent: int = 0  # to other ranks
    state: Any = None


@dataclass(frozen=True, kw_only=True)
class CommunicationSetup:
    problem: MoEProblem
    deployment: MoEDeployment
    mapping: Mapping
    group: ProcessGroup | None  # group rank r holds slots from (r % ep_size) * L on
    low_precision_combine: bool


class Communication(ABC):
    """Takes each rank's tokens to the ranks that hold their experts, and the sums back.

    It keeps nothing between calls: several dispatches may be in flight.
    Subclassing registers it under `name`.
    """

    name: ClassVar[str]
    auto_priority: ClassVar[int | None] = None  # None: by name only. Never inherited
    supports_low_precision_combine: ClassVar[bool] = False

    def __init__(self, setup: CommunicationSetup) -> None:
        self.setup = setup

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.name = cls.__dict__.get("name", cls.__name__).upper()
        cls.auto_priority = cls.__dict__.get("auto_priority")
        STRATEGY_REGISTRY.add(cls)

    @classmethod
    def can_implement(cls, problem: MoEProblem, deployment: MoEDeployment) -> MoEEligibility:
        """A pure function, as a unit's is."""
        return MoEEligibility.accept()

    @abstractmethod
    def dispatch(
        self, batch: TokenBatch, counts: list[int], fixed_shape: bool
    ) -> Transfer[TokenBatch]:
        """Start sending. `counts` has each rank's rows; any may be 0.

        With `fixed_shape` it must not read tensor values on the host.
        """

    @abstractmethod
    def combine(
        self, dispatched: Transfer[TokenBatch], rows: Tensor, output_dtype: torch.dtype
    ) -> Transfer[Tensor]:
        """Start returning `rows`, one for each row received; the result is [own T, H]."""


class LocalCommunication(Communication):
    """Tokens stay where they are: there is one rank, or every rank has them all already."""

    name = "LOCAL"

    def dispatch(
        self, batch: TokenBatch, counts: list[int], fixed_shape: bool
    ) -> Transfer[TokenBatch]:
        return Transfer(wait=lambda: batch)

    def combine(
        self, dispatched: Transfer[TokenBatch], rows: Tensor, output_dtype: torch.dtype
    ) -> Transfer[Tensor]:
        return Transfer(wait=lambda: rows)
