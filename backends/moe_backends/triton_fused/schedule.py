"""Sorting a call's (token, choice) pairs into tiles, without telling the host how many."""

from typing import NamedTuple

import torch
from torch import Tensor

from .kernels.sort import count_pairs, cut_waves, place_pairs
from .plan import Planner
from .tiles import Tile

_ONE_BLOCK = 512


class Schedule(NamedTuple):
    """With ids [[2, 0], [-1, 2]] and tiles of one row: totals [3, 3], pairs [1, 0, 3, ?], positions
    [1, 0, ?, 2], and tiles [[0, 0, 1], [2, 1, 3], [2, 2, 3]]. Slot 1 has no rows, and so no tile.

    If there is not a row for every pair, the tokens take turns, in waves whose local pairs fit.
    There are enough waves for any routing, and those that it does not need are empty.
    """

    totals: Tensor  # int32: tiles in use, rows in use
    tiles: Tensor  # int32 [most_tiles, 3]: slot, first row, end of the slot's rows
    pairs: Tensor  # int32 [rows]: token * top_k + choice of each row
    weights: Tensor  # fp32 [rows]: the routing weight of each row
    positions: Tensor  # int32 [P]: the row of each pair
    num_rows: int
    most_tiles: int
    top_k: int
    num_waves: int = 1
    bounds: Tensor | None = None  # int32 [num_waves + 1]: the first token of each wave
    # Each pair is a tile of its own: `tiles` holds their slots, and the other int32s are unused.
    unsorted: bool = False


def make_schedule(
    plan: Planner, ids: Tensor, weights: Tensor, num_slots: int, tile: Tile, most_rows: int
) -> Schedule:
    """Room for one wave, which `sort_wave` fills."""
    (num_tokens, top_k), num_pairs = ids.shape, ids.numel()
    if num_tokens == 1 and tile.takes_unsorted:
        # One token shares no weights between its rows, so a sort would only add a launch.
        return Schedule(ids, ids, ids, weights, ids, num_pairs, num_pairs, top_k, unsorted=True)

    num_rows, num_waves, bounds = min(num_pairs, max(most_rows, 2 * top_k)), 1, None
    if num_rows < num_pairs:
        most_share = num_rows - (top_k - 1)  # a wave also takes the rest of its last token
        num_waves = -(-num_pairs // most_share)
        bounds = plan.scratch((num_waves + 1,), torch.int32)
        plan.launch(
            cut_waves, (1,),
            ids, bounds, num_tokens, top_k, num_slots, most_share, num_waves,
            BLOCK=8192, num_warps=16,
        )  # fmt: skip
    slots_used = min(num_slots, num_rows)
    most_tiles = slots_used + (num_rows - slots_used) // tile.rows
    return Schedule(
        totals=plan.scratch((2,), torch.int32),
        tiles=plan.scratch((most_tiles, 3), torch.int32),
        pairs=plan.scratch((num_rows,), torch.int32),
        weights=plan.scratch((num_rows,), torch.float32),
        positions=plan.scratch((num_pairs,), torch.int32),
        num_rows=num_rows,
        most_tiles=most_tiles,
        top_k=top_k,
        num_waves=num_waves,
        bounds=bounds,
    )


def sort_wave(
    plan: Planner,
    schedule: Schedule,
    ids: Tensor,
    weights: Tensor,
    num_slots: int,
    tile: Tile,
    wave: int,
) -> None:
    if schedule.unsorted:
        return
    tokens = schedule.bounds, wave, *ids.shape
    counts, block, warps = None, _ONE_BLOCK, 4
    if ids.numel() > _ONE_BLOCK:
        counts, block, warps = plan.scratch((num_slots,), torch.int32), 4096, 16
        plan.launch(count_pairs, (num_slots,), ids, counts, *tokens, BLOCK=8192, num_warps=16)
    plan.launch(
        place_pairs, (num_slots,),
        ids, weights, counts,
        schedule.totals, schedule.tiles, schedule.pairs, schedule.weights, schedule.positions,
        *tokens, tile.rows,
        BINS=padded_experts(num_slots) if counts is None else 1024, BLOCK=block, num_warps=warps,
    )  # fmt: skip


def padded_experts(count: int) -> int:
    return max(128, 1 << (count - 1).bit_length())
