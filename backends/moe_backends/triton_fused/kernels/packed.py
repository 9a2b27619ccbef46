"""Upcasting packed weights in registers. `packing.py` describes what is stored.

No integer is converted to a float, which is slow. A code's bits are moved into a bf16 instead, two
codes to an instruction, and one exact operation then corrects its offset or its exponent.
"""

import math
import struct

import triton
import triton.language as tl

from moe_contracts.formats.block_int import NONLINEAR_LEVELS

from .numerics import INTERPRETED, narrow, widen

# The nonlinear levels as int8 codes, four to a register.
_LEVELS = tl.constexpr(struct.unpack("<4I", bytes(level + 128 for level in NONLINEAR_LEVELS)))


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


@triton.constexpr_function
def _look_up_as_ptx(byte, table):
    # prmt picks from eight bytes, so a code's top bit picks between the table's two halves.
    return (
        f"{{ .reg .b32 c, s, a, b; prmt.b32 c, $1, 0, {0x20 + 0x11 * byte}; "
        f"and.b32 s, c, {0x7777}; "
        f"prmt.b32 a, {table[0]}, {table[1]}, s; prmt.b32 b, {table[2]}, {table[3]}, s; "
        f"shr.b32 s, c, 1; and.b32 s, s, {0x4444}; or.b32 s, s, {0x3210}; "
        "prmt.b32 $0, a, b, s; }"
    )


@triton.jit
def _look_up(words, BYTE: tl.constexpr):
    """Words of two int8 codes, for the two nonlinear codes in this byte of each word."""
    if INTERPRETED:
        found = tl.zeros(words.shape, tl.int64)
        for place in tl.static_range(2):
            codes = (words.to(tl.int64) >> (8 * BYTE + 4 * place)) & 15
            for register in tl.static_range(4):
                levels = (tl.full((), _LEVELS.value[register], tl.int64) >> (codes % 4 * 8)) & 255
                found |= tl.where(codes // 4 == register, levels << (8 * place), 0)
        return found.to(tl.int16)
    else:
        ptx: tl.constexpr = _look_up_as_ptx(BYTE, _LEVELS)
        return tl.inline_asm_elementwise(ptx, "=r,r", [words], tl.int16, is_pure=True, pack=2)


@triton.jit
def _decode_byte(words, LOW: tl.constexpr, math_dtype: tl.constexpr):
    # bf16 has room for seven bits above 128. The eighth turns another 128 into 256.
    low = _move_bits(words, -LOW, 0x007F, 0, 0, 0x4300, math_dtype)
    return low + (_move_bits(words, -LOW, 0x0080, 0, 0, 0x4300, math_dtype) - 256.0)


@triton.jit
def _decode(words, LOW: tl.constexpr, CODES: tl.constexpr, math_dtype: tl.constexpr):
    """The value of the code that starts at bit LOW of each word; for int2 to int7, 128 more."""
    if CODES == "e2m1":
        return _move_bits(words, 6 - LOW, 0x01C0, 12 - LOW, 0x8000, 0, math_dtype) * 2.0**126
    elif CODES == "e4m3":
        return _move_bits(words, 4 - LOW, 0x07F0, 8 - LOW, 0x8000, 0, math_dtype) * 2.0**120
    elif CODES == "int2":
        return _move_bits(words, -LOW, 0x0003, 0, 0, 0x4300, math_dtype)
    elif CODES == "int4":
        return _move_bits(words, -LOW, 0x000F, 0, 0, 0x4300, math_dtype)
    elif CODES == "int7":
        return _move_bits(words, -LOW, 0x007F, 0, 0, 0x4300, math_dtype)
    elif CODES == "nonlinear":
        return _decode_byte(_look_up(words, LOW // 8), LOW % 8 * 2, math_dtype)
    else:
        return _decode_byte(words, LOW, math_dtype)


@triton.jit
def _decode_pair(words, LOW: tl.constexpr, CODES: tl.constexpr, math_dtype: tl.constexpr):
    """The codes that start at bit LOW of a word's two bytes."""
    low = _decode(words, LOW, CODES, math_dtype)
    return tl.join(low, _decode(words, LOW + 8, CODES, math_dtype))


@triton.jit
def _decode_tile(words, ENCODING: tl.constexpr, math_dtype: tl.constexpr):
    """[N, K / codes per word] to [N, K]. Each value stays in the thread that multiplies it."""
    CODES: tl.constexpr = ENCODING.codes
    PER_WORD: tl.constexpr = ENCODING.per_element
    if PER_WORD == 8:
        even = _decode_pair(words, 0, CODES, math_dtype)
        even = tl.join(even, _decode_pair(words, 4, CODES, math_dtype))
        odd = _decode_pair(words, 2, CODES, math_dtype)
        odd = tl.join(odd, _decode_pair(words, 6, CODES, math_dtype))
    elif PER_WORD == 4:
        even = _decode_pair(words, 0, CODES, math_dtype)
        odd = _decode_pair(words, 4, CODES, math_dtype)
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
def _times_factors(
    per_group, factors, slot, outputs, N, start, K, ENCODING: tl.constexpr, TILE: tl.constexpr
):
    """fp32 [N, runs] times each subgroup's int8 factor, if there are any. This is exact."""
    if factors is not None:
        stored = _load_groups(factors, slot, outputs, N, start, K, ENCODING.subgroup, TILE)
        # Added to the bits of 1.5 * 2**23, a small integer adds itself to that number.
        values = (stored.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
        return _spread(per_group, values.shape[1]) * values
    else:
        return per_group


@triton.jit
def widen_weights(
    words,
    group_scale,
    group_offset,
    subscale,
    suboffset,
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
    elif ENCODING.codes == "int8" or ENCODING.codes == "nonlinear":
        values -= 1.0 * ENCODING.middle
    elif ENCODING.middle != 0:
        values -= 128.0 + ENCODING.middle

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
        scales = _times_factors(scales, subscale, slot, outputs, N, start, K, ENCODING, TILE)
        if group_offset is not None:
            offsets = widen(
                _load_groups(group_offset, slot, outputs, N, start, K, ENCODING.group, TILE)
            )
            offsets = _times_factors(offsets, suboffset, slot, outputs, N, start, K, ENCODING, TILE)
            # Counted from the middle code, the two terms do not cancel, so they can be rounded.
            offsets += ENCODING.middle * scales
            if INTERPRETED and dtype == tl.bfloat16:
                offsets = widen(narrow(offsets, dtype))
        if INTERPRETED and dtype == tl.bfloat16 and input_factors is None:
            scales = widen(narrow(scales, dtype))  # as a GPU does on the next line
        scales = _spread(scales.to(math_dtype), BK)
        if group_offset is None:
            values *= scales
        else:
            values = tl.fma(values, scales, _spread(offsets.to(math_dtype), BK))

    if input_factors is not None:
        values *= input_factors[None, :]
    return narrow(values, dtype)
