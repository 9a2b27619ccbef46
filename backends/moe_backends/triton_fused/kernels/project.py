"""One projection of every expert: a grouped product with its gather and epilogue.

Rows are the pairs in sorted order, cut into tiles that each belong to one slot. Where gate and up
are one matrix (PARTS = 2), their rows alternate, so both halves of a channel meet in one thread.
"""

import triton
import triton.language as tl

from .activations import activate, activate_gated
from .numerics import await_previous_kernel, await_product, dot, narrow, widen
from .packed import widen_weights

# Row tiles that run side by side, so that a block of weights is fetched once for all of them.
_BAND = tl.constexpr(8)


@triton.jit
def _block_scales(
    group_scale,
    slot,
    first_output,
    start,
    N,
    K,
    ENCODING: tl.constexpr,
    PARTS: tl.constexpr,
    BN: tl.constexpr,
):
    """[BN] scales of an FP8 tile that lies inside one block of each part."""
    ROWS: tl.constexpr = PARTS * ENCODING.row_block
    num_blocks = tl.cdiv(N, ROWS)
    group = slot * tl.cdiv(K, ENCODING.group) + start // ENCODING.group
    block = group_scale + (group * num_blocks + first_output // ROWS) * PARTS
    return tl.where(tl.arange(0, BN) % PARTS == 0, tl.load(block), tl.load(block + PARTS - 1))


@triton.jit(
    do_not_specialize=["num_pairs", "top_k", "num_slots", "unsorted"],
    do_not_specialize_on_alignment=["totals", "tiles", "pairs", "routing_weights"],
)
def project(
    # Rows: x [T, K] for a first projection, and sorted [P, K] for the last.
    rows,
    row_scales,
    rows_tma,
    # One projection of all slots; see `Projection`.
    codes,
    codes_tma,
    output_scale,
    group_scale,
    group_offset,
    subscale,
    suboffset,
    zero,
    input_order,
    input_factor,
    bias,
    # The schedule; see `Schedule`.
    totals,
    tiles,
    pairs,
    routing_weights,
    # fp32 [P, N] from an earlier launch, if gate and up are two matrices.
    gates,
    out,  # sorted [P, splits, width]
    width,  # of the result: N / PARTS
    K,
    slot_stride,
    output_stride,
    part_stride,
    input_stride,
    num_pairs,
    top_k,
    num_slots,
    unsorted,
    alpha,
    beta,
    limit,
    ACTIVATION: tl.constexpr,  # None for the last projection
    PARTS: tl.constexpr,
    ENCODING: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
):
    BM: tl.constexpr = TILE.rows
    BN: tl.constexpr = TILE.outputs
    BK: tl.constexpr = TILE.inputs
    PER_ELEMENT: tl.constexpr = ENCODING.per_element
    IS_LAST: tl.constexpr = ACTIVATION is None
    FP8_BLOCKS: tl.constexpr = ENCODING.codes == "fp8" and group_scale is not None
    # Where memory is the limit, it is free to move FP8 sums into fp32 after every step.
    FP8_RUN: tl.constexpr = BK if ENCODING.codes == "fp8" and BM < 128 else None
    await_previous_kernel(CHAINED)

    # Unsorted, each pair is a tile of its own, and `tiles` holds the slot ids.
    num_row_tiles = num_pairs if TILE.takes_unsorted and unsorted != 0 else tl.load(totals)
    # Such tiles share no weights, and side by side the absent ones would leave gaps in each wave.
    band = tl.where(unsorted != 0, 1, _BAND) if TILE.takes_unsorted else _BAND
    N = width * PARTS
    num_output_tiles = tl.cdiv(N, BN)
    # Packed rows are padded to 64 codes.
    num_elements = K if PER_ELEMENT == 1 else tl.cdiv(K, 64) * (64 // PER_ELEMENT)

    for work in tl.range(
        tl.program_id(0), num_row_tiles * num_output_tiles, tl.num_programs(0), flatten=TILE.flatten
    ):
        band_start = work // (num_output_tiles * band) * band
        band_height = tl.minimum(num_row_tiles - band_start, band)
        in_band = work - band_start * num_output_tiles
        output_tile = in_band // band_height
        row_tile = band_start + in_band - output_tile * band_height
        first_output = output_tile * BN

        num_steps = tl.cdiv(K, BK)
        if TILE.takes_unsorted and unsorted != 0:
            slot32 = tl.load(tiles + row_tile)
            is_here = (slot32 >= 0) & (slot32 < num_slots)
            slot32 = tl.where(is_here, slot32, 0)
            first_row = row_tile
            end_row = row_tile + is_here.to(tl.int32)
            num_steps = tl.where(is_here, num_steps, 0)
        else:
            slot32 = tl.load(tiles + 3 * row_tile)
            first_row = tl.load(tiles + 3 * row_tile + 1)
            end_row = tl.load(tiles + 3 * row_tile + 2)
        slot = slot32.to(tl.int64)

        # Rows past the tile's end are neither read nor written, so an idle row costs no traffic.
        positions = first_row + tl.arange(0, BM)
        is_row = positions < end_row
        outputs = first_output + tl.arange(0, BN)
        if IS_LAST:
            sources = positions.to(tl.int64)
        elif TILE.takes_unsorted and unsorted != 0:
            sources = (positions // top_k).to(tl.int64)
        else:
            sources = (tl.load(pairs + positions, is_row, other=0) // top_k).to(tl.int64)
        row_starts = rows + sources[:, None] * K
        if part_stride is None:
            offsets = outputs.to(tl.int64) * output_stride
        else:
            offsets = (outputs // 2).to(tl.int64) * output_stride
            offsets += (outputs % 2).to(tl.int64) * part_stride
        code_starts = codes + slot * slot_stride + offsets[:, None]

        # Transposed, the weights are the operand that tensor cores take from registers.
        total = tl.zeros((BN, BM) if TILE.transposed else (BM, BN), tl.float32)
        first_step = 0
        if TILE.splits > 1:
            first_step = tl.program_id(1) * num_steps // TILE.splits
            num_steps = (tl.program_id(1) + 1) * num_steps // TILE.splits
        for step in tl.range(first_step, num_steps, num_stages=TILE.stages):
            start = step * BK
            inputs = start + tl.arange(0, BK)
            is_input = inputs < K
            if input_order is not None:
                inputs = tl.load(input_order + slot * K + inputs, is_input, other=0)
            if rows_tma is None:
                x = tl.load(row_starts + inputs[None, :], is_row[:, None] & is_input[None, :], 0.0)
            else:
                x = rows_tma.load([first_row, start])

            if codes_tma is None:
                elements = step * (BK // PER_ELEMENT) + tl.arange(0, BK // PER_ELEMENT)
                is_code = (outputs < N)[:, None] & (elements < num_elements)[None, :]
                w = tl.load(
                    code_starts + elements.to(tl.int64)[None, :] * input_stride, is_code, 0.0
                )
            else:
                w = codes_tma.load([slot32, first_output, step * (BK // PER_ELEMENT)])
                w = w.reshape(BN, BK // PER_ELEMENT)
            if PER_ELEMENT > 1:
                if input_factor is None:
                    factors: tl.constexpr = None
                else:
                    factors = tl.load(input_factor + slot * K + inputs, is_input, other=0.0)
                w = widen_weights(
                    w, group_scale, group_offset, subscale, suboffset, zero, factors,
                    slot, outputs, start, N, K, x.dtype, ENCODING, PARTS, TILE,
                )  # fmt: skip

            if FP8_BLOCKS:
                x_scales = row_scales + sources * tl.cdiv(K, BK) + step
                x_scales = tl.load(x_scales, is_row, other=0.0)
                w_scales = _block_scales(
                    group_scale, slot, first_output, start, N, K, ENCODING, PARTS, BN
                )
                if TILE.transposed:
                    total += dot(w, x.T, None, None) * (w_scales[:, None] * x_scales[None, :])
                else:
                    total += dot(x, w.T, None, None) * (x_scales[:, None] * w_scales[None, :])
            elif TILE.transposed:
                total = dot(w, x.T, total, FP8_RUN)
            else:
                total = dot(x, w.T, total, FP8_RUN)
            if TILE.synchronous:
                total = await_product(total)

        result = total.T if TILE.transposed else total
        # Only scalars cross the loop: flattened, it keeps a copy of them for each stage.
        positions = first_row + tl.arange(0, BM)
        is_row = positions < end_row
        outputs = first_output + tl.arange(0, BN)
        if row_scales is not None and not FP8_BLOCKS:
            result *= tl.load(row_scales + (positions if IS_LAST else sources), is_row, 0.0)[
                :, None
            ]
        if output_scale is not None:
            result *= tl.load(output_scale + slot * N + outputs, outputs < N, other=0.0)[None, :]
        if bias is not None:
            has_bias = outputs < (N if TILE.splits == 1 else tl.where(tl.program_id(1) == 0, N, 0))
            result += widen(tl.load(bias + slot * N + outputs, has_bias, other=0.0))[None, :]

        columns = output_tile * (BN // PARTS) + tl.arange(0, BN // PARTS)
        is_result = is_row[:, None] & (columns < width)[None, :]
        if IS_LAST:
            result *= tl.load(routing_weights + positions, is_row, other=0.0)[:, None]
        targets = positions.to(tl.int64)
        if TILE.splits > 1:
            targets = targets * TILE.splits + tl.program_id(1)
        places = targets[:, None] * width + columns[None, :]
        if PARTS == 2:
            gate, up = tl.split(tl.reshape(result, (BM, BN // 2, 2)))
            result = activate_gated(gate, up, alpha, beta, limit, ACTIVATION)
        elif gates is not None:
            gate = tl.load(gates + places, is_result, other=0.0)
            result = activate_gated(gate, result, alpha, beta, limit, ACTIVATION)
        elif not IS_LAST:
            result = activate(result, ACTIVATION)
        tl.store(out + places, narrow(result, out.dtype.element_ty), is_result)
