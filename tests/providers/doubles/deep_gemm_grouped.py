"""DeepGEMM's M-grouped products, after its csrc/apis/gemm.hpp, layout.hpp and scheduler."""

import torch

from .boundary import expect, expect_aligned, expect_multiple, not_modelled, require
from .numerics import FP8, ceil_div, from_ue8m0, round_up, scaled


def check_block_scales(name, scales, experts, outputs, inputs):
    """SM90's fp32 scale per 128 x 128 block."""
    shape = (experts, ceil_div(outputs, 128), ceil_div(inputs, 128))
    expect(name, scales, torch.float32, shape, contiguous=False)
    require(scales.is_contiguous() or scales.mT.is_contiguous(), f"{name} must be dense")


def check_packed_scales(name, scales, leading, inputs, group):
    """SM100's UE8M0 scales: four to an int32, with the rows adjacent in memory."""
    words = ceil_div(inputs, 4 * group)
    expect(name, scales, torch.int32, (*leading, words), contiguous=False)
    pitch = round_up(leading[-1], 4)
    strides = (pitch * words, 1, pitch)[-scales.dim() :]
    require(
        scales.stride() == strides,
        f"{name} must be MN-major with strides {strides}, not {scales.stride()}",
    )
    expect_aligned(**{name: scales})


def _check_matrix(name, tensor, dtype, shape):
    expect(name, tensor, dtype, shape, contiguous=False)
    require(tensor.stride(-1) == 1, f"{name} must be contiguous along its last axis")
    require(
        tensor.dim() == 2 or tensor.stride(0) == tensor.shape[1] * tensor.shape[2],
        f"the groups of {name} must be adjacent",
    )
    expect_multiple(16, **{f"{name}'s row stride in bytes": tensor.stride(-2) * dtype.itemsize})
    expect_aligned(**{name: tensor})
    return tensor.shape


def _contiguous_rows(grouped_layout, a_MC, experts, tile_rows):
    """Yields each expert with its rows. A tile takes its expert from its first row alone."""
    expect("grouped_layout", grouped_layout, torch.int32, (len(a_MC),))
    require(bool((grouped_layout < experts).all()), "grouped_layout names a group past the last")
    row = torch.arange(len(a_MC))
    owner = grouped_layout[row - row % tile_rows]
    # Each 64 rows of a tile are skipped if they start with padding.
    leader = grouped_layout[row - row % tile_rows % 64]
    computed = (owner >= 0) & (grouped_layout >= 0) & (leader >= 0)
    for expert in owner[computed].unique().tolist():
        yield expert, row[computed & (owner == expert)]


def _psum_rows(ends, a_MC, experts, tile_rows):
    """A group starts at the first tile after the end of the last. No other tile is visited."""
    expect("grouped_layout", ends, torch.int32, (experts,))
    start = 0
    for expert, end in enumerate(ends.tolist()):
        require(start <= end <= len(a_MC), f"group {expert} starts at {start} and ends at {end}")
        if end > start:
            yield expert, slice(start, end)
        start = round_up(end, tile_rows)


def _masked_rows(masked_m, expected_m, a_EMC, experts):
    expect("masked_m", masked_m, torch.int32, (experts,))
    require(len(a_EMC) == experts, "a and b must have as many groups")
    require(isinstance(expected_m, int) and expected_m > 0, "expected_m must be a positive int")
    require(a_EMC.shape[1] > 0, "a must have rows")
    for expert, count in enumerate(masked_m.tolist()):
        require(0 <= count <= a_EMC.shape[1], f"masked_m holds {count}, outside the group")
        if count:
            yield expert, (expert, slice(count))


class GroupedGemms:
    def __init__(self, sm):
        self._major = sm // 10
        self._tile_rows = 128

    def get_mk_alignment_for_contiguous_layout(self):
        return self._tile_rows

    def set_mk_alignment_for_contiguous_layout(self, new_value):
        self._tile_rows = new_value

    def m_grouped_bf16_gemm_nt_contiguous(
        self, a, b, d, grouped_layout, compiled_dims="nk", **psum
    ):
        experts = self._check_operands(a, b, d, torch.bfloat16, leading=1)
        self._multiply_bf16(a, b, d, self._groups(grouped_layout, a, experts, **psum))

    def m_grouped_bf16_gemm_nt_masked(self, a, b, d, masked_m, expected_m, compiled_dims="nk"):
        experts = self._check_operands(a, b, d, torch.bfloat16, leading=2)
        self._multiply_bf16(a, b, d, _masked_rows(masked_m, expected_m, a, experts))

    def m_grouped_fp8_fp4_gemm_nt_contiguous(self, a, b, d, grouped_layout, recipe=None, **psum):
        not_modelled(recipe=recipe)
        experts = self._check_operands(a[0], b[0], d, FP8, leading=1)
        self._multiply_fp8(a, b, d, self._groups(grouped_layout, a[0], experts, **psum))

    def m_grouped_fp8_fp4_gemm_nt_masked(self, a, b, d, masked_m, expected_m, recipe=None):
        not_modelled(recipe=recipe)
        experts = self._check_operands(a[0], b[0], d, FP8, leading=2)
        self._multiply_fp8(a, b, d, _masked_rows(masked_m, expected_m, a[0], experts))

    def _groups(self, layout, a, experts, use_psum_layout=False, expected_m_for_psum_layout=None):
        if expected_m_for_psum_layout is not None:
            require(use_psum_layout, "only the psum layout takes an expected m")
            require(isinstance(expected_m_for_psum_layout, int), "the expected m must be an int")
        rows = _psum_rows if use_psum_layout else _contiguous_rows
        return rows(layout, a, experts, self._tile_rows)

    def _check_operands(self, a, b, d, dtype, leading):
        require(self._major in (9, 10), "the grouped GEMMs need SM90 or SM100")
        experts, outputs, inputs = _check_matrix("b", b, dtype, (None,) * 3)
        require(b.numel() > 0, "b must not be empty")
        *rows, _ = _check_matrix("a", a, dtype, (*[None] * leading, inputs))
        _check_matrix("d", d, torch.bfloat16, (*rows, outputs))
        if leading == 2:  # whole tiles are stored, and one that overhangs lands in the next group
            expect_multiple(128 if self._major == 9 else self._tile_rows, capacity=rows[1])
        return experts

    def _multiply_bf16(self, a, b, d, groups):
        if self._major == 9:
            expect_multiple(64, k=b.shape[2])
        d.fill_(torch.nan)
        for expert, rows in groups:
            d[rows] = (a[rows].float() @ b[expert].float().T).bfloat16()

    def _multiply_fp8(self, a, b, d, groups):
        (a, a_scales), (b, b_scales) = a, b
        a_scales = self._row_scales("a's scales", a_scales, a.shape[:-1], a.shape[-1])
        block_rows = 128 if b_scales.dtype == torch.float32 else 1
        if self._major == 9:
            check_block_scales("b's scales", b_scales, *b.shape)
        else:
            leading = (len(b), ceil_div(b.shape[1], block_rows))
            b_scales = self._row_scales("b's scales", b_scales, leading, b.shape[2])
        d.fill_(torch.nan)
        for expert, rows in groups:
            a_MC = scaled(a.view(torch.uint8)[rows].view(FP8), a_scales[rows], 128)
            d[rows] = (a_MC @ scaled(b[expert], b_scales[expert], 128, block_rows).T).bfloat16()

    def _row_scales(self, name, scales, leading, inputs):
        if self._major == 10 and scales.dtype == torch.int32:
            check_packed_scales(name, scales, leading, inputs, 128)
            return from_ue8m0(scales)
        expect(name, scales, torch.float32, (*leading, ceil_div(inputs, 128)), contiguous=False)
        if self._major == 9:
            return scales
        # The packing kernel visits every row, padding included, and traps on any other bit.
        bits = scales.view(torch.int32)
        require(not (bits & ~0x7F800000).any(), f"{name} must be powers of two on SM100")
        return from_ue8m0((bits >> 23).to(torch.uint8))
