"""Rows on their way to and from other ranks. `moe_core/row_ops.py` defines both."""

import triton
import triton.language as tl

from .numerics import await_previous_kernel, narrow, widen


@triton.jit
def _copy_part(
    wire_row, part, row, WIDTH: tl.constexpr, TO_WIRE: tl.constexpr, BLOCK: tl.constexpr
):
    if part is not None:
        part_row = part.to(tl.pointer_type(tl.uint8)) + row * WIDTH
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = columns < WIDTH
            if TO_WIRE:
                tl.store(wire_row + columns, tl.load(part_row + columns, inside), inside)
            else:
                tl.store(part_row + columns, tl.load(wire_row + columns, inside), inside)


@triton.jit(do_not_specialize=["num_rows"])
def copy_parts(
    wire,
    a,
    b,
    c,
    d,
    num_rows,  # of the parts. A longer wire repeats them
    # In bytes. They are constants so that Triton sees how wide its loads may be.
    A: tl.constexpr,
    B: tl.constexpr,
    C: tl.constexpr,
    D: tl.constexpr,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    TO_WIRE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Copies a row of up to four tensors to or from a row of the wire, from byte START on."""
    await_previous_kernel(CHAINED)
    wire_row = wire + tl.program_id(0).to(tl.int64) * WIDTH + START
    row = (tl.program_id(0) % num_rows).to(tl.int64)
    _copy_part(wire_row, a, row, A, TO_WIRE, BLOCK)
    _copy_part(wire_row + A, b, row, B, TO_WIRE, BLOCK)
    _copy_part(wire_row + (A + B), c, row, C, TO_WIRE, BLOCK)
    _copy_part(wire_row + (A + B + C), d, row, D, TO_WIRE, BLOCK)


@triton.jit
def sum_ranks(rows, out, size, RANKS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """[RANKS, size] to [size], in fp32 and in the order of the ranks."""
    await_previous_kernel(CHAINED)
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sources = rows + places
    total = widen(tl.load(sources, places < size, other=0.0))
    for _ in tl.static_range(1, RANKS):
        sources += size
        total += widen(tl.load(sources, places < size, other=0.0))
    tl.store(out + places, narrow(total, out.dtype.element_ty), places < size)
