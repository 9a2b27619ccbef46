"""Kernels that pass over whole rows: the sum over a token's experts, and FP8 quantization."""

import triton
import triton.language as tl

from .numerics import await_previous_kernel, narrow, widen


@triton.jit(do_not_specialize=["top_k", "num_slots"], do_not_specialize_on_alignment=["slot_ids"])
def sum_choices(
    terms, slot_ids, out, width, top_k, num_slots, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    """[T, top_k, width] to [T, width], in a fixed order. Rows that are not here are not read."""
    await_previous_kernel(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, top_k, 8):
        choices = first + tl.arange(0, 8)
        pairs = token * top_k + choices
        slots = tl.load(slot_ids + pairs, choices < top_k, other=-1)
        is_term = ((slots >= 0) & (slots < num_slots))[:, None] & (columns < width)[None, :]
        rows = tl.load(terms + pairs[:, None] * width + columns[None, :], is_term, other=0.0)
        total += tl.sum(widen(rows), axis=0)
    tl.store(out + token * width + columns, narrow(total, out.dtype.element_ty), columns < width)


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
