"""Expert ids on their way to becoming local slot ids. `moe_core/row_ops.py` defines both."""

import triton
import triton.language as tl

from .numerics import await_previous_kernel, widen


@triton.jit(
    do_not_specialize=["num_pairs", "num_real", "first", "end"],
    do_not_specialize_on_alignment=["ids", "weights"],
)
def keep_ids(
    ids,  # of any integer type
    weights,  # of any float type, or None
    ids_out,
    weights_out,
    num_pairs,
    num_real,
    first,
    end,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    await_previous_kernel(CHAINED)
    pairs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = pairs < num_pairs
    values = tl.load(ids + pairs, inside, other=0).to(tl.int64)
    is_kept = (values >= first) & (values < end) & (pairs < num_real)
    tl.store(ids_out + pairs, tl.where(is_kept, values - first, -1).to(tl.int32), inside)
    if weights is not None:
        tl.store(weights_out + pairs, widen(tl.load(weights + pairs, inside, other=0.0)), inside)


@triton.jit(do_not_specialize=["num_pairs", "first_turn"], do_not_specialize_on_alignment=["ids"])
def deal_slots(
    ids,
    slots,
    first_slots,
    replicas,
    counts,  # or None
    out,
    num_pairs,
    first_turn,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A program for each id from -1 on. It finds its pairs' places in a stable sort by counting."""
    await_previous_kernel(CHAINED)
    entry, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    own_slots, num_replicas = slots + tl.load(first_slots + entry), tl.load(replicas + entry)
    lower, equal = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, num_pairs, BLOCK):
        entries = tl.load(ids + start + lanes, start + lanes < num_pairs, other=2**30) + 1
        lower += (entries < entry).to(tl.int32)
        equal += (entries == entry).to(tl.int32)
    turn, count = first_turn + tl.sum(lower), tl.sum(equal)
    if counts is not None:
        # Atomic, because calls on two streams may count at once.
        tl.atomic_add(counts + entry, count.to(tl.int64), count > 0, sem="relaxed")

    for start in range(0, tl.where(count > 0, num_pairs, 0), BLOCK):
        is_mine = tl.load(ids + start + lanes, start + lanes < num_pairs, other=2**30) + 1 == entry
        turns = turn + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(out + start + lanes, tl.load(own_slots + turns % num_replicas, is_mine), is_mine)
        turn += tl.sum(is_mine.to(tl.int32))
