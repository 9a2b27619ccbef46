"""A stable counting sort of the pairs by slot. Each slot has a program, so nothing is atomic."""

import triton
import triton.language as tl

from .numerics import await_previous_kernel


@triton.jit(
    do_not_specialize=["num_tokens", "top_k", "num_slots", "most_share", "num_waves"],
)
def cut_waves(
    slot_ids,
    bounds,
    num_tokens,
    top_k,
    num_slots,
    most_share,
    num_waves,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Shares the local pairs evenly among as few waves as hold them. One program does it all."""
    await_previous_kernel(CHAINED)
    lanes, num_pairs = tl.arange(0, BLOCK), num_tokens * top_k
    matches = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, num_pairs, BLOCK):
        ids = tl.load(slot_ids + start + lanes, start + lanes < num_pairs, other=-1)
        matches += ((ids >= 0) & (ids < num_slots)).to(tl.int32)
    total = tl.maximum(tl.sum(matches), 1)
    waves_used = tl.cdiv(total, most_share)
    share = tl.cdiv(total, waves_used)

    tl.store(bounds, 0)
    for wave in range(waves_used, num_waves + 1):
        tl.store(bounds + wave, num_tokens)
    seen = 0
    for start in range(0, tl.where(waves_used > 1, num_pairs, 0), BLOCK):
        ids = tl.load(slot_ids + start + lanes, start + lanes < num_pairs, other=-1)
        is_here = (ids >= 0) & (ids < num_slots)
        ordinal = seen + tl.cumsum(is_here.to(tl.int32), 0)
        # A wave ends with the token that completes its share.
        is_end = is_here & (ordinal % share == 0) & (ordinal < waves_used * share)
        tl.store(bounds + ordinal // share, (start + lanes) // top_k + 1, is_end)
        seen += tl.sum(is_here.to(tl.int32))


@triton.jit
def tokens_of_wave(bounds, wave, num_tokens):
    if bounds is None:
        return 0, num_tokens
    else:
        return tl.load(bounds + wave), tl.load(bounds + wave + 1)


@triton.jit(
    do_not_specialize=["wave", "num_tokens", "top_k"], do_not_specialize_on_alignment=["slot_ids"]
)
def count_pairs(
    slot_ids, counts, bounds, wave, num_tokens, top_k, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    await_previous_kernel(CHAINED)
    first_token, end_token = tokens_of_wave(bounds, wave, num_tokens)
    slot, end_pair = tl.program_id(0), end_token * top_k
    matches = tl.zeros((BLOCK,), tl.int32)
    for start in range(first_token * top_k, end_pair, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        matches += (tl.load(slot_ids + pair, pair < end_pair, other=-1) == slot).to(tl.int32)
    tl.store(counts + slot, tl.sum(matches))


@triton.jit(do_not_specialize=["wave", "num_tokens", "top_k", "tile_rows"])
def place_pairs(
    slot_ids,
    weights,
    counts,  # None if the pairs fit in one block, and are counted here
    totals,
    tiles,
    pairs,
    sorted_weights,
    positions,
    bounds,
    wave,
    num_tokens,
    top_k,
    tile_rows,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    await_previous_kernel(CHAINED)
    slot, num_slots = tl.program_id(0), tl.num_programs(0)
    bins, lanes = tl.arange(0, BINS), tl.arange(0, BLOCK)
    first_token, end_token = tokens_of_wave(bounds, wave, num_tokens)
    first_pair, end_pair = first_token * top_k, end_token * top_k
    ids = tl.load(slot_ids + first_pair + lanes, first_pair + lanes < end_pair, other=-1)
    if counts is None:
        is_here = (ids >= 0) & (ids < num_slots)
        sizes = tl.histogram(tl.where(is_here, ids, 0), BINS, mask=is_here)
    else:
        sizes = tl.load(counts + bins, bins < num_slots, other=0)

    tiles_of_slots = tl.cdiv(sizes, tile_rows)
    first_row = tl.sum(tl.where(bins < slot, sizes, 0))
    first_tile = tl.sum(tl.where(bins < slot, tiles_of_slots, 0))
    size = tl.sum(tl.where(bins == slot, sizes, 0))
    num_tiles, end_row = tl.cdiv(size, tile_rows), first_row + size
    if slot == num_slots - 1:
        tl.store(totals, first_tile + num_tiles)
        tl.store(totals + 1, end_row)

    for start in range(0, num_tiles, BINS):
        tile = start + bins
        entry = tiles + 3 * (first_tile + tile)
        tl.store(entry, slot, tile < num_tiles)
        tl.store(entry + 1, first_row + tile * tile_rows, tile < num_tiles)
        tl.store(entry + 2, end_row, tile < num_tiles)

    for start in range(first_pair, tl.where(size > 0, end_pair, 0), BLOCK):
        pair = start + lanes
        is_mine = ids == slot
        weight = tl.load(weights + pair, is_mine)
        # The next block is on its way while this one is scanned.
        ids = tl.load(slot_ids + pair + BLOCK, pair + BLOCK < end_pair, other=-1)
        position = first_row + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(pairs + position, pair, is_mine)
        tl.store(positions + pair, position, is_mine)
        tl.store(sorted_weights + position, weight, is_mine)
        first_row += tl.sum(is_mine.to(tl.int32))
