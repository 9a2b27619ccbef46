"""Kernels that pass over whole rows: the sum over a token's experts, and FP8 quantization."""

import triton
import triton.language as tl

from .numerics import await_previous_kernel, narrow, widen
from .sort import tokens_of_wave


@triton.jit(
    do_not_specialize=["wave", "num_tokens", "top_k", "num_slots"],
    do_not_specialize_on_alignment=["slot_ids"],
)
def sum_choices(
    terms,  # [rows, SPLITS, width]
    slot_ids,
    positions,  # None if the pairs are unsorted
    out,
    bounds,
    wave,
    num_tokens,
    top_k,
    width,
    num_slots,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Adds each token's rows in a fixed order. Rows that are not here are not read."""
    await_previous_kernel(CHAINED)
    first_token, end_token = tokens_of_wave(bounds, wave, num_tokens)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    for token in range(first_token + tl.program_id(0), end_token, tl.num_programs(0)):
        total = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, top_k * SPLITS, 8):
            parts = first + tl.arange(0, 8)
            pairs = token * top_k + parts // SPLITS
            slots = tl.load(slot_ids + pairs, parts < top_k * SPLITS, other=-1)
            is_here = (slots >= 0) & (slots < num_slots)
            rows = pairs if positions is None else tl.load(positions + pairs, is_here, other=0)
            starts = terms + (rows.to(tl.int64) * SPLITS + parts % SPLITS) * width
            is_term = is_here[:, None] & (columns < width)[None, :]
            total += tl.sum(
                widen(tl.load(starts[:, None] + columns[None, :], is_term, 0.0)), axis=0
            )
        places = out + tl.cast(token, tl.int64) * width + columns
        tl.store(places, narrow(total, out.dtype.element_ty), columns < width)


@triton.jit(do_not_specialize=["num_rows"])
def quantize_groups(
    rows,
    totals,  # a schedule's, whose idle rows are skipped; or None
    codes,
    scales,
    num_rows,
    width,
    group_size,  # a multiple of BLOCK, or the whole width
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """[rows, width] to e4m3, with real = code * scale for each group of a row."""
    await_previous_kernel(CHAINED)
    if totals is not None:
        num_rows = tl.load(totals + 1)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(1) * group_size

    largest = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, group_size, BLOCK):
        columns = first + start + tl.arange(0, BLOCK)
        inside = (row < num_rows)[:, None] & (columns < width)[None, :]
        values = widen(tl.load(rows + row[:, None] * width + columns[None, :], inside, other=0.0))
        # A maximum drops NaN. As infinity it reaches the scale, and so the row's output.
        largest = tl.maximum(largest, tl.where(values == values, tl.abs(values), float("inf")))
    scale = tl.maximum(tl.max(largest, axis=1) * (1 / 448), 1e-30)
    tl.store(scales + row * tl.num_programs(1) + tl.program_id(1), scale, row < num_rows)

    for start in range(0, group_size, BLOCK):
        columns = first + start + tl.arange(0, BLOCK)
        inside = (row < num_rows)[:, None] & (columns < width)[None, :]
        places = row[:, None] * width + columns[None, :]
        scaled = widen(tl.load(rows + places, inside, other=0.0)) * (1 / scale)[:, None]
        tl.store(codes + places, narrow(scaled, tl.float8e4nv), inside)
