"""Sorting a call's (token, choice) pairs into tiles, without telling the host how many."""

from dataclasses import dataclass

from torch import Tensor

from moe_contracts import MoERunContext

from .device import Device
from .kernels.sort import count_pairs, place_pairs
from .tiles import Tile

_ONE_BLOCK = 512


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """With ids [[2, 0], [-1, 2]] and tiles of one row: totals [3, 3], pairs [1, 0, 3, ?], and
    tiles [[0, 0, 1], [2, 1, 3], [2, 2, 3]]. Slot 1 has no rows, and so no tile.
    """

    totals: Tensor  # int32: tiles in use, rows in use
    tiles: Tensor  # int32 [most_tiles, 3]: slot, first row, end of the slot's rows
    pairs: Tensor  # int32 [P]: token * top_k + choice of each row
    weights: Tensor  # fp32 [P]: the routing weight of each row
    most_tiles: int
    top_k: int
    # Each pair is a tile of its own: `tiles` holds their slots; `totals` and `pairs` are unused.
    unsorted: bool = False


def make_schedule(device: Device, ctx: MoERunContext, num_slots: int, tile: Tile) -> Schedule:
    ids, num_pairs = ctx.slot_ids, ctx.slot_ids.numel()
    num_tokens, top_k = ids.shape
    if num_tokens == 1 and tile.takes_unsorted:
        # One token shares no weights between its rows, so a sort would only add a launch.
        return Schedule(
            totals=ids, tiles=ids, pairs=ids, weights=ctx.weights,
            most_tiles=num_pairs, top_k=top_k, unsorted=True,
        )  # fmt: skip

    slots_used = min(num_slots, num_pairs)
    most_tiles = slots_used + (num_pairs - slots_used) // tile.rows
    schedule = Schedule(
        totals=ids.new_empty(2),
        tiles=ids.new_empty((most_tiles, 3)),
        pairs=ids.new_empty(num_pairs),
        weights=ctx.weights.new_empty(num_pairs),
        most_tiles=most_tiles,
        top_k=top_k,
    )
    counts, block, warps = None, _ONE_BLOCK, 4
    if num_pairs > _ONE_BLOCK:
        counts, block, warps = ids.new_empty(num_slots), 4096, 16
        device.launch(count_pairs, (num_slots,), ids, counts, num_pairs, BLOCK=8192, num_warps=16)
    device.launch(
        place_pairs, (num_slots,),
        ids, ctx.weights, counts,
        schedule.totals, schedule.tiles, schedule.pairs, schedule.weights,
        num_pairs, tile.rows,
        BINS=padded_experts(num_slots) if counts is None else 1024, BLOCK=block, num_warps=warps,
    )  # fmt: skip
    return schedule


def padded_experts(count: int) -> int:
    return max(128, 1 << (count - 1).bit_length())
