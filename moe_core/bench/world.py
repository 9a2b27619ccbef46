"""The processes of a run. Every decision is gathered first, so that no rank is left waiting.

A layer's `Ranks` exchange JSON within one stage. These exchange Python objects among all ranks.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

_T = TypeVar("_T")


@dataclass(frozen=True)
class World:
    size: int = 1
    rank: int = 0

    @classmethod
    def current(cls) -> "World":
        return cls(dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else cls()

    def gather(self, value: _T) -> list[_T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def first_error(self, error: str | None) -> str | None:
        return next(filter(None, self.gather(error)), None)

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier()
