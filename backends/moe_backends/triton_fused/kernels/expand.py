"""Quantized matrices written out as plain ones, which `project` can read along either axis."""

import triton
import triton.language as tl

from .numerics import await_previous_kernel, narrow, widen
from .packed import widen_weights


@triton.jit(do_not_specialize=["part"], do_not_specialize_on_alignment=["slots"])
def expand(
    # One projection of all slots; see `Projection`. Each slot's codes are contiguous.
    codes,
    output_scale,
    group_scale,
    group_offset,
    subscale,
    suboffset,
    zero,
    input_order,
    input_factor,
    slots,  # int32 [S]
    out,  # [S, width, K]
    part,  # which of the PARTS alternating matrices
    width,
    K,
    slot_stride,
    num_elements,
    PARTS: tl.constexpr,
    ENCODING: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
):
    ELEMENTS: tl.constexpr = TILE.inputs // ENCODING.per_element
    await_previous_kernel(CHAINED)
    step, index = tl.program_id(0), tl.program_id(2).to(tl.int64)
    slot = tl.load(slots + index).to(tl.int64)
    rows = tl.program_id(1) * TILE.outputs + tl.arange(0, TILE.outputs)
    outputs, N, start = rows * PARTS + part, width * PARTS, step * TILE.inputs
    inputs = start + tl.arange(0, TILE.inputs)
    is_row, is_input = rows < width, inputs < K
    if input_order is not None:
        inputs = tl.load(input_order + slot * K + inputs, is_input, other=0)

    elements = step * ELEMENTS + tl.arange(0, ELEMENTS)
    code_starts = codes + slot * slot_stride + outputs.to(tl.int64)[:, None] * num_elements
    is_code = is_row[:, None] & (elements < num_elements)[None, :]
    w = tl.load(code_starts + elements[None, :], is_code, 0.0)
    if ENCODING.codes == "fp8":
        w = widen(w)
        if group_scale is not None:
            tl.static_assert(ENCODING.group % TILE.inputs == 0)
            group = slot * tl.cdiv(K, ENCODING.group) + start // ENCODING.group
            blocks = group * tl.cdiv(width, ENCODING.row_block) + rows // ENCODING.row_block
            w *= tl.load(group_scale + blocks * PARTS + part, is_row, other=0.0)[:, None]
    else:
        if input_factor is None:
            factors: tl.constexpr = None
        else:
            factors = tl.load(input_factor + slot * K + inputs, is_input, other=0.0)
        w = widen_weights(
            w, group_scale, group_offset, subscale, suboffset, zero, factors,
            slot, outputs, start, N, K, tl.float32, ENCODING, PARTS, TILE,
        )  # fmt: skip
    if output_scale is not None:
        w *= tl.load(output_scale + slot * N + outputs, is_row, other=0.0)[:, None]

    places = (index * width + rows)[:, None] * K + inputs[None, :]
    tl.store(out + places, narrow(w, out.dtype.element_ty), is_row[:, None] & is_input[None, :])
