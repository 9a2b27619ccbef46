"""The small steps round a unit's kernel, in plain torch.

On a GPU each would take several launches, which at one token cost more than the experts do. There
`layer/row_kernels.py` gives a layer Triton's versions, of one launch each and with the same bits.
Every tensor is contiguous. Shapes: T tokens, K experts per token, E experts, H hidden size.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class RowOps(Protocol):
    def clean_routing(self, ids: Tensor, weights: Tensor, end: int) -> tuple[Tensor, Tensor]:
        """int32 ids, with -1 for those outside [0, end), and fp32 weights."""
        return self.keep_ids(ids, 0, end), weights.float()

    def keep_ids(self, ids: Tensor, first: int, end: int, num_rows: int | None = None) -> Tensor:
        """int32 `ids - first` if in [first, end); -1 for the others, and from row `num_rows` on."""
        ids = ids.int() if ids.element_size() < 4 else ids
        ids = torch.where((ids >= first) & (ids < end), ids - first if first else ids, -1).int()
        if num_rows is not None:
            ids[num_rows:] = -1
        return ids

    def deal_slots(
        self, ids: Tensor, table: Sequence[Tensor], counts: Tensor | None, first_turn: int
    ) -> Tensor:
        """Slots for int32 ids in [-1, E), which are added to `counts`. `SlotTable` has the table.

        Sorted stably, the pairs take turns, so an expert's replicas differ by at most one token.
        """
        slots, first, replicas = table
        entries = ids.view(-1) + 1
        if counts is not None:
            counts.index_add_(0, entries, counts.new_ones(1).expand_as(entries))
        if len(slots) == len(replicas):
            return slots.index_select(0, entries).view_as(ids)
        entries, order = entries.sort(stable=True)
        turns = torch.arange(first_turn, first_turn + len(order), device=ids.device)
        places = first.index_select(0, entries) + turns % replicas.index_select(0, entries)
        dealt = slots.index_select(0, places)
        return torch.empty_like(dealt).index_copy_(0, order, dealt).view_as(ids)

    def pack(self, parts: Sequence[Tensor], num_rows: int) -> Tensor:
        """uint8 [num_rows, bytes]: the parts' T rows side by side, repeated if T is smaller.

        If T is 0, the values are arbitrary.
        """
        wire = torch.cat([as_bytes(part) for part in parts], dim=1)
        if len(wire) == num_rows:
            return wire
        if not len(wire):
            return wire.new_zeros(num_rows, wire.shape[1])
        return wire.repeat(-(-num_rows // len(wire)), 1)[:num_rows]

    def unpack(self, wire: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
        """The parts again, with a row for each of the wire's."""
        parts = [part.new_empty(len(wire), part.shape[1]) for part in like]
        views = [*map(as_bytes, parts)]
        for view, columns in zip(views, wire.split([v.shape[1] for v in views], 1), strict=True):
            view.copy_(columns)
        return parts

    def sum_ranks(self, rows: Tensor, num_ranks: int, dtype: torch.dtype) -> Tensor:
        """[num_ranks x T, H] to [T, H], summed in fp32 in the order of the ranks."""
        by_rank = rows.float().view(num_ranks, len(rows) // num_ranks, rows.shape[1]).unbind()
        return sum(by_rank[1:], by_rank[0]).to(dtype)


class TorchRowOps(RowOps):
    pass


TORCH_ROW_OPS = TorchRowOps()


def as_bytes(rows: Tensor) -> Tensor:
    # Flat first: a [T, 1] or empty tensor may have strides that a dtype view refuses.
    flat = rows.as_strided((rows.numel(),), (1,))
    return flat.view(torch.uint8).view(len(rows), rows.shape[1] * rows.element_size())
