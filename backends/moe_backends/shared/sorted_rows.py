"""The steps around a grouped GEMM, in plain torch: sort by slot, activate, and sum per token.

No shape depends on the routing and nothing is read back, so all of it can be captured in a graph.

Shapes: T tokens, K experts per token, L slots, R sorted rows, H hidden size, I expert width.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_contracts import Activation, MoERunContext

from .packing import round_up


@dataclass(frozen=True, kw_only=True)
class SortedRows:
    """One row for each (token, choice), grouped by slot, and in token order within a slot.

    >>> rows = sort_by_slot(torch.tensor([[2, 0], [-1, 2]], dtype=torch.int32), num_slots=3)
    >>> rows.tokens.tolist(), rows.slots.tolist(), rows.ends.tolist(), rows.positions.tolist()
    ([0, 0, 1, 1], [0, 2, 2, -1], [1, 1, 3], [[1, 0], [3, 2]])
    """

    tokens: Tensor  # int64 [R]; always a valid token, so `x[tokens]` is the GEMM's input
    slots: Tensor  # int32 [R]; -1 for a row that is padding or not here
    ends: Tensor  # int32 [L]; where each slot's rows end, padding included
    unpadded_ends: Tensor  # int32 [L]
    positions: Tensor  # int64 [T, K]; the row of each choice, past `ends[-1]` if its id is -1


def sort_by_slot(slot_ids: Tensor, num_slots: int, *, align: int = 1) -> SortedRows:
    """Sort [T, K] ids. Each slot's rows start at a multiple of `align`, and R is one too."""
    num_pairs, top_k, device = slot_ids.numel(), slot_ids.shape[1], slot_ids.device
    keys, pairs = torch.where(slot_ids < 0, num_slots, slot_ids).flatten().sort(stable=True)
    every_slot = torch.arange(num_slots, dtype=keys.dtype, device=device)
    ends = torch.searchsorted(keys, every_slot, right=True, out_int32=True)
    tokens, slots = pairs // top_k, torch.where(keys == num_slots, -1, keys)
    rows, unpadded_ends = torch.arange(num_pairs, device=device), ends
    if align > 1:
        zero = ends.new_zeros(1)
        padding = (-ends.diff(prepend=zero) % align).cumsum(0, dtype=torch.int32)
        padding_before = torch.cat((zero, padding))
        rows, unpadded_ends = rows + padding_before[keys], ends + padding_before[:-1]
        ends = ends + padding
        capacity = padded_capacity(num_pairs, num_slots, align)
        tokens = tokens.new_zeros(capacity).scatter_(0, rows, tokens)
        slots = slots.new_full((capacity,), -1).scatter_(0, rows, slots)
    positions = torch.empty_like(pairs).scatter_(0, pairs, rows).view(slot_ids.shape)
    return SortedRows(
        tokens=tokens, slots=slots, ends=ends, unpadded_ends=unpadded_ends, positions=positions
    )


def padded_capacity(num_pairs: int, num_slots: int, align: int) -> int:
    """The most rows that any routing needs, if each slot's are padded to a multiple of `align`."""
    return round_up(num_pairs + min(num_slots, num_pairs) * (align - 1), align)


def activate(projected: Tensor, activation: Activation) -> Tensor:
    """[..., 2I] with gate before up, or [..., I] if not gated, to fp32 [..., I]."""
    projected = projected.float()
    if activation.is_gated:
        return activation.apply(*projected.chunk(2, dim=-1))
    return activation.apply(projected)


def weighted_sum(outputs: Tensor, ctx: MoERunContext) -> Tensor:
    """[T, K, H] to [T, H], in fp32. Outputs at an id of -1 are skipped, even if NaN."""
    is_here = (ctx.slot_ids >= 0)[:, :, None]
    terms = torch.where(is_here, outputs, 0) * torch.where(is_here, ctx.weights[:, :, None], 0)
    return terms.sum(dim=1).to(ctx.output_dtype)


def combine(outputs: Tensor, rows: SortedRows, ctx: MoERunContext) -> Tensor:
    """The layer's result from sorted [R, H] outputs, whose unused rows may hold anything."""
    return weighted_sum(outputs[rows.positions], ctx)
