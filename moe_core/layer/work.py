"""A call's routed tokens: cutting them into chunks, and joining the chunks' results.

Shapes: T tokens, H hidden size, K experts per token.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

PhaseHook = Callable[[str, int], None]


@dataclass(slots=True)
class Work:
    """One call's routed tokens on this rank."""

    x: Tensor  # [T, H]
    slot_ids: Tensor  # int32 [T, K], global
    weights: Tensor  # fp32 [T, K]
    counts: list[int]  # T on each rank that has tokens of its own
    fixed_shape: bool
    output_dtype: torch.dtype
    hooks: Mapping[int, PhaseHook]

    def rows(self, start: int, size: int) -> "Work":
        """The rows from `start` on, at most `size` of them, on every rank."""
        part = slice(start, start + size)
        counts = [min(max(count - start, 0), size) for count in self.counts]
        x, slot_ids, weights = self.x[part], self.slot_ids[part], self.weights[part]
        return Work(x, slot_ids, weights, counts, self.fixed_shape, self.output_dtype, self.hooks)

    def chunks(self, size: int) -> list["Work"]:
        """The same number on every rank; none if no rank has a token."""
        most = max(self.counts)
        return [self] if 0 < most <= size else [self.rows(i, size) for i in range(0, most, size)]

    def finished(self, phase: str, bytes_sent: int = 0) -> None:
        for hook in self.hooks.values():
            hook(phase, bytes_sent)


def joined(parts: Iterator[Tensor], num_rows: int) -> Tensor:
    """Like torch.cat, but each part is freed once it is copied."""
    y = next(parts)
    filled = y.shape[0]
    if filled < num_rows:
        y = F.pad(y, (0, 0, 0, num_rows - filled))
    for part in parts:  # to the end even when y is full: other ranks may have more chunks
        y[filled : filled + len(part)] = part
        filled += len(part)
    return y
