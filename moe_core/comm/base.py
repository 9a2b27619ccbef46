"""The interface of a communication strategy.

Shapes: T tokens, H hidden size, K experts per token, L slots on a rank.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_contracts import MoEDeployment, MoEEligibility, MoEProblem, MoEProvider
from moe_contracts.registry import Registry
from moe_core.config import Mapping

from . import messages

_Result = TypeVar("_Result")
_CPU = torch.device("cpu")
STRATEGY_REGISTRY: "Registry[Communication]" = Registry()


@dataclass(frozen=True, kw_only=True, slots=True)
class TokenBatch:
    """Rows and their routing, all contiguous and 2-D."""

    x: Tensor  # [T, ...] as the unit quantized it
    x_sf: Tensor | None
    slot_ids: Tensor  # int32 [T, K], global; -1 for none
    weights: Tensor  # fp32 [T, K]
    adapter_ids: Tensor | None = None  # int32 [T, 1], only with `supports_adapter_ids`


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
    device: torch.device = _CPU


class Communication(ABC):
    """Takes each rank's tokens to the ranks that hold their experts, and the sums back.

    Subclassing registers it under `name`. Each layer builds one, on all ranks at once; if that
    raises on any, AUTO takes the next strategy. Buffers should belong to the group, which all
    layers share.
    """

    name: ClassVar[str]
    auto_priority: ClassVar[int | None] = None  # None: by name only. Never inherited
    device_types: ClassVar[Set[str] | None] = None  # None: any
    providers: ClassVar[tuple[MoEProvider, ...]] = ()
    supports_low_precision_combine: ClassVar[bool] = False
    # Whether a dispatch may start before the previous one's combine has been waited for.
    supports_overlap: ClassVar[bool] = True
    # Whether a CUDA graph can capture it at `fixed_shape`.
    supports_capture: ClassVar[bool] = True
    # Whether it is for ranks that have the same tokens too. It then only sums their results.
    supports_shared_tokens: ClassVar[bool] = False
    # Whether each row's `adapter_ids` arrives with it.
    supports_adapter_ids: ClassVar[bool] = False
    # Whether its exchanges raise when a rank sends its error instead, so no message need precede.
    _hears_errors: ClassVar[bool] = False

    def __init__(self, setup: CommunicationSetup) -> None:
        self.setup = setup

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.name = cls.__dict__.get("name", cls.__name__).upper()
        cls.auto_priority = cls.__dict__.get("auto_priority")
        is_tuple = isinstance(cls.providers, tuple)
        if not (is_tuple and all(isinstance(one, MoEProvider) for one in cls.providers)):
            raise TypeError(f"{cls.__name__}.providers must be a tuple of MoEProvider")
        if not isinstance(cls.auto_priority, int | float | None):
            raise TypeError(f"{cls.__name__}.auto_priority must be a number or None")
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

        If a call fails on all ranks, its dispatch is never combined.
        A token's repeats of one slot may arrive as one, with the sum of their weights.
        With `fixed_shape`, it reads no tensor values on the host if it `supports_capture`.
        """

    @abstractmethod
    def combine(
        self, dispatched: Transfer[TokenBatch], rows: Tensor, output_dtype: torch.dtype
    ) -> Transfer[Tensor]:
        """Start returning `rows`, one for each row received; the result is [own T, H]."""

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        """Each rank's `data`, of any length. Token counts and errors travel this way."""
        return messages.all_gather_bytes(self.setup.group, data, self.setup.device)

    def all_reduce(self, rows: Tensor) -> None:
        """Sum contiguous `rows` over the ranks, in place. All must get the same bits."""
        dist.all_reduce(rows, group=self.setup.group)

    def close(self) -> None:  # noqa: B027
        """A collective. Frees the group's buffers, which a later call would allocate again."""


class LocalCommunication(Communication):
    """Tokens stay where they are: there is one rank, or every rank has them all already."""

    name = "LOCAL"
    supports_adapter_ids = True

    def dispatch(
        self, batch: TokenBatch, counts: list[int], fixed_shape: bool
    ) -> Transfer[TokenBatch]:
        return Transfer(wait=lambda: batch)

    def combine(
        self, dispatched: Transfer[TokenBatch], rows: Tensor, output_dtype: torch.dtype
    ) -> Transfer[Tensor]:
        return Transfer(wait=lambda: rows)
