"""Upcasting packed weights in registers. `packing.py` describes what is stored.

No integer is converted to a float, which is slow. A code's bits are moved into a bf16 instead, two
codes to an instruction, and one exact operation then corrects its offset or its exponent.
"""

import math

import triton
import triton.language as tl

from .numerics import INTERPRETED, narrow, widen


@triton.constexpr_function
def _moves_as_ptx(shift_a, mask_a, shift_b, mask_b, ones):
    def move(register, shift, mask):
        instruction = "shl" if shift >= 0 else "shr"
        return (
            f"{instruction}.b32 {register}, $1, {abs(shift)}; "
            f"and.b32 {register}, {register}, {mask * 0x10001}; "
        )

    moves = move("a", shift_a, mask_a) + move("b", shift_b, mask_b)
    return "{ .reg .b32 a, b; " + moves + f"or.b32 a, a, b; or.b32 $0, a, {ones * 0x10001}; }}"


@triton.jit
def _move_bits(
    words,
    SHIFT_A: tl.constexpr,
    MASK_A: tl.constexpr,
    SHIFT_B: tl.constexpr,
    MASK_B: tl.constexpr,
    ONES: tl.constexpr,
    math_dtype: tl.constexpr,
):
    """The bf16 whose bits are (word << SHIFT_A) & MASK_A | (word << SHIFT_B) & MASK_B | ONES."""
    if INTERPRETED:
        wide = words.to(tl.uint16, bitcast=True).to(tl.uint64)
        bits = (wide << (16 + SHIFT_A)) & (MASK_A << 16) | (wide << (16 + SHIFT_B)) & (MASK_B << 16)
        return (bits | (ONES << 16)).to(tl.uint32).to(tl.float32, bitcast=True)
    else:
        # Two words share a register. What a shift carries between them lies outside the masks.
        ptx: tl.constexpr = _moves_as_ptx(SHIFT_A, MASK_A, SHIFT_B, MASK_B, ONES)
        moved = tl.inline_asm_elementwise(ptx, "=r,r", [words], tl.bfloat16, is_pure=True, pack=2)
        return moved.to(math_dtype)


@triton.jit
def _decode(words, LOW: tl.constexpr, CODES: tl.constexpr, math_dtype: tl.constexpr):
    """The value of the code that starts at bit LOW of each word; for int4, 128 more than that."""
    if CODES == "e2m1":
        return _move_bits(words, 6 - LOW, 0x01C0, 12 - LOW, 0x8000, 0, math_dtype) * 2.0**126
    elif CODES == "e4m3":
        return _move_bits(words, 4 - LOW, 0x07F0, 8 - LOW, 0x8000, 0, math_dtype) * 2.0**120
    elif CODES == "int4":
        return _move_bits(words, -LOW, 0x000F, 0, 0, 0x4300, math_dtype)
    else:
        # bf16 has room for seven bits above 128. The eighth turns another 128 into 256.
        low = _move_bits(words, -LOW, 0x007F, 0, 0, 0x4300, math_dtype)
        return low + (_move_bits(words, -LOW, 0x0080, 0, 0, 0x4300, math_dtype) - 256.0)


@triton.jit
def _decode_tile(words, ENCODING: tl.constexpr, math_dtype: tl.constexpr):
    """[N, K / codes per word] to [N, K]. Each value stays in the thread that multiplies it."""
    CODES: tl.constexpr = ENCODING.codes
    PER_WORD: tl.constexpr = ENCODING.per_element
    if PER_WORD == 4:
        even = tl.join(_decode(words, 0, CODES, math_dtype), _decode(words, 8, CODES, math_dtype))
        odd = tl.join(_decode(words, 4, CODES, math_dtype), _decode(words, 12, CODES, math_dtype))
    else:
        even = _decode(words, 0, CODES, math_dtype)
        odd = _decode(words, 8, CODES, math_dtype)
    runs = tl.reshape(tl.join(even, odd), (words.shape[0], words.shape[1] // 8, 8, PER_WORD))
    return tl.reshape(tl.permute(runs, (0, 1, 3, 2)), (words.shape[0], words.shape[1] * PER_WORD))


@triton.jit
def _decode_scales(stored, ENCODING: tl.constexpr):
    if ENCODING.scales == "e8m0":
        return (stored.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    elif ENCODING.scales == "e4m3":
        byte = stored.to(tl.uint32)
        bits = ((byte & 0x80) << 24) | ((byte & 0x7F) << 20)
        return bits.to(tl.float32, bitcast=True) * 2.0**120
    else:
        return widen(stored)


@triton.constexpr_function
def _run_length(group, bits, tile):
    """A stretch of inputs that never crosses the edge of a group.

    Triton prefetches only what gives each thread 32 bits. Shorter runs load a group's entry more
    than once, but in time.
    """
    least_runs = max(32 * 32 * tile.warps // (bits * tile.outputs), 1)
    return math.gcd(group, max(tile.inputs // least_runs, 1))


@triton.jit
def _load_groups(
    table, slot, columns, num_columns, start, K, GROUP: tl.constexpr, TILE: tl.constexpr
):
    """[N, runs] of an [L, groups, num_columns] table, for the tile's inputs from `start` on."""
    RUN: tl.constexpr = _run_length(GROUP, table.dtype.element_ty.primitive_bitwidth, TILE)
    num_groups = (K - 1) // GROUP + 1
    groups = (start + tl.arange(0, TILE.inputs // RUN) * RUN) // GROUP
    table += slot * num_groups * num_columns
    inside = (columns < num_columns)[:, None] & (groups < num_groups)[None, :]
    return tl.load(table + columns[:, None] + groups[None, :] * num_columns, inside, other=0)


@triton.jit
def _spread(per_run, BK: tl.constexpr):
    """[N, runs] to something that broadcasts against [N, BK]."""
    if per_run.shape[1] == 1:
        return per_run
    else:
        ROWS: tl.constexpr = per_run.shape[0]
        RUNS: tl.constexpr = per_run.shape[1]
        spread = tl.broadcast_to(per_run[:, :, None], (ROWS, RUNS, BK // RUNS))
        return tl.reshape(spread, (ROWS, BK))


@triton.jit
def widen_weights(
    words,
    group_scale,
    zero,
    input_factors,
    slot,
    outputs,
    start,
    N,
    K,
    dtype: tl.constexpr,
    ENCODING: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Weight rows `outputs` at inputs start.., in `dtype`, short of their per-row scale."""
    BK: tl.constexpr = TILE.inputs
    # fp16 lacks the range for scales, and a third rounding would cost too much accuracy.
    IN_BF16: tl.constexpr = dtype == tl.bfloat16 and input_factors is None and not INTERPRETED
    math_dtype: tl.constexpr = tl.bfloat16 if IN_BF16 else tl.float32
    values = _decode_tile(words, ENCODING, math_dtype)

    if zero is not None:
        zeros = _load_groups(zero, slot, outputs, N, start, K, ENCODING.group, TILE).to(tl.float32)
        if ENCODING.codes == "int4":
            zeros += 128.0
        values -= _spread(zeros.to(math_dtype), BK)
    elif ENCODING.codes == "int4":
        values -= 136.0
    elif ENCODING.codes == "int8":
        values -= 128.0

    if group_scale is not None:
        if ENCODING.row_block == 1:
            columns, num_columns = outputs, N
        else:
            columns = outputs // (PARTS * ENCODING.row_block) * PARTS + outputs % PARTS
            num_columns = tl.cdiv(N, PARTS * ENCODING.row_block) * PARTS
        stored = _load_groups(
            group_scale, slot, columns, num_columns, start, K, ENCODING.group, TILE
        )
        scales = _decode_scales(stored, ENCODING)
        if INTERPRETED and dtype == tl.bfloat16 and input_factors is None:
            scales = widen(narrow(scales, dtype))  # as a GPU does on the next line
        values *= _spread(scales.to(math_dtype), BK)

    if input_factors is not None:
        values *= input_factors[None, :]
    return narrow(values, dtype)
