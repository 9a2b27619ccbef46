"""DeepGEMM's mega kernels, after its csrc/apis/*mega.hpp and impls/*mega_moe*.cuh."""

import torch

from .boundary import expect, expect_aligned, expect_multiple, not_modelled, require
from .deep_gemm_grouped import check_block_scales, check_packed_scales
from .exchange import route_over_ranks
from .numerics import (
    FP8,
    alternate_runs,
    from_fp4,
    from_ue8m0,
    quantize_fp8,
    round_up,
    scaled,
    swiglu,
    through_fp8,
)

GATE_UP_RUN = 8


class SymmBuffer:
    """The input slots of a symmetric buffer. Making one is a collective, and zeroes it."""

    def __init__(self, group, experts, tokens, top_k, hidden, intermediate, scale_dtype):
        expect_multiple(group.size(), num_experts=experts)
        require(top_k <= 32, "a token's choices must fit in one warp")
        self.group = group
        self.num_experts = experts
        self.num_max_tokens_per_rank = tokens
        self.num_topk = top_k
        self.hidden = hidden
        self.intermediate_hidden = intermediate
        self.x = torch.zeros(tokens, hidden, dtype=FP8)
        self.x_sf = torch.zeros(tokens, hidden // 128, dtype=scale_dtype)
        self.topk_idx = torch.zeros(tokens, top_k, dtype=torch.int64)
        self.topk_weights = torch.zeros(tokens, top_k)
        group.barrier()

    def destroy(self):
        self.group = self.x = self.x_sf = None


def _stage(x, ids, weights, buf_x, buf_x_sf, buf_ids, buf_weights, tokens, codes, scales):
    capacity, hidden = expect("buf_x", buf_x, FP8, (None, x.shape[1]))
    _, top_k = expect("buf_topk_idx", buf_ids, torch.int64, (capacity, None))
    expect("buf_topk_weights", buf_weights, torch.float32, (capacity, top_k))
    expect("buf_x_sf", buf_x_sf, scales.dtype, (capacity, scales.shape[1]))
    expect("x", x, torch.bfloat16, (tokens, hidden))
    expect("topk_idx", ids, torch.int32, (tokens, top_k))
    expect("topk_weights", weights, torch.float32, (tokens, top_k))
    expect_aligned(x=x)
    require(tokens <= capacity, f"{tokens} tokens do not fit a buffer of {capacity}")
    require(top_k <= hidden // 8 <= 1024, "one block of at most 1024 threads stages a token")
    buf_x[:tokens], buf_x_sf[:tokens] = codes, scales
    buf_ids[:tokens], buf_weights[:tokens] = ids, weights
    buf_ids[tokens:], buf_weights[tokens:] = -1, 0


def _check_launch(y, l1, l2, buffer, dtype, per_byte, clamp):
    require(buffer.group is not None, "the symmetric buffer was destroyed")
    experts = buffer.num_experts // buffer.group.size()
    hidden, intermediate = buffer.hidden, buffer.intermediate_hidden
    expect("l1_weights", l1, dtype, (experts, 2 * intermediate, hidden // per_byte))
    expect("l2_weights", l2, dtype, (experts, hidden, intermediate // per_byte))
    expect("y", y, torch.bfloat16, (None, hidden))
    expect_aligned(y=y, l1_weights=l1, l2_weights=l2)
    require(len(y) <= buffer.num_max_tokens_per_rank, "y has more rows than the buffer")
    require(clamp is None or clamp >= 0, "activation_clamp must not be negative")


def _launch(y, x_TH, buffer, local_experts, run_expert):
    ids_TK, weights_TK = buffer.topk_idx[: len(y)], buffer.topk_weights[: len(y)]
    y.copy_(
        route_over_ranks(
            buffer.group, x_TH, ids_TK, weights_TK, local_experts, run_expert, buffer.hidden
        )
    )


def _mxfp4_matrix(weights, expert):
    """Within each 128 rows, the scales of row 32 a + b are stored at row 4 b + a."""
    codes, scales = weights
    row = torch.arange(codes.shape[1])
    stored_at = row // 128 * 128 + row % 32 * 4 + row % 128 // 32
    return scaled(from_fp4(codes[expert]), from_ue8m0(scales[expert][stored_at]), 32)


def _rescaling_product(a_MC, a_scales, b_NC, b_scales):
    """SM90's kReuseAccumAsFinal: the sum is divided by a block's scale, added to, and scaled back.

    The kernel does this from 64 tokens an expert on, and the double always.
    """
    total_MN = torch.zeros(len(a_MC), len(b_NC))
    blocks = zip(a_MC.float().split(128, 1), b_NC.float().split(128, 1), strict=True)
    for block, (a, b) in enumerate(blocks):
        scales_MN = a_scales[:, block, None] * b_scales[:, block].repeat_interleave(128)
        if block:
            total_MN *= 1 / scales_MN.masked_fill(scales_MN.abs() < 2.0**-126, 0)  # rcp.ftz
        total_MN = (total_MN + a @ b.T) * scales_MN
    return total_MN


class MegaKernels:
    def __init__(self, sm):
        self._major = sm // 10

    def get_symm_buffer_for_sm90_mega_moe(
        self, group, num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
    ):
        require(group.size() <= 32, "0.2.5 keeps a flag for each rank in one warp")
        expect_multiple(512, hidden=hidden)
        expect_multiple(256, intermediate_hidden=intermediate_hidden)
        # For large batches, 0.1.5 combines a row in chunks that must each be a multiple of 256.
        chunks = 7 if hidden % 7 == 0 else 4 if hidden >= 1024 else 1
        expect_multiple(256 * chunks, hidden=hidden)
        tokens = round_up(num_max_tokens_per_rank, 128)
        return SymmBuffer(
            group, num_experts, tokens, num_topk, hidden, intermediate_hidden, torch.float32
        )

    def get_symm_buffer_for_mega_moe(
        self,
        group,
        num_experts,
        num_max_tokens_per_rank,
        num_topk,
        hidden,
        intermediate_hidden,
        *,
        mma_type="fp8xfp4",
        activation="swiglu",
    ):
        not_modelled(
            sm90=self._major == 9, mma_type=mma_type != "fp8xfp4", activation=activation != "swiglu"
        )
        # 0.1.5 wants each token's scales, one byte per 32 values, in whole 16-byte units.
        expect_multiple(512, hidden=hidden, intermediate_hidden=intermediate_hidden)
        tokens = round_up(num_max_tokens_per_rank, 384)
        return SymmBuffer(
            group, num_experts, tokens, num_topk, hidden, intermediate_hidden, torch.int32
        )

    def mega_moe_pre_dispatch_sm90(
        self,
        x,
        topk_idx,
        topk_weights,
        buf_x,
        buf_x_sf,
        buf_topk_idx,
        buf_topk_weights,
        num_tokens,
        group_size=128,
        routed_scaling_factor=1.0,
    ):
        require(group_size == 128, "group_size must be 128")
        slots = (buf_x, buf_x_sf, buf_topk_idx, buf_topk_weights)
        _stage(x, topk_idx, topk_weights, *slots, num_tokens, *quantize_fp8(x, 128, floor=1e-10))
        buf_topk_weights *= routed_scaling_factor

    def mega_moe_pre_dispatch(
        self,
        x,
        topk_idx,
        topk_weights,
        buf_x,
        buf_x_sf,
        buf_topk_idx,
        buf_topk_weights,
        num_tokens,
        group_size=32,
    ):
        require(group_size in (32, 64, 128), "group_size must be 32, 64 or 128")
        codes, scales = quantize_fp8(x, group_size, floor=1e-4, power_of_two=True)
        words = (scales.view(torch.int32) >> 23).to(torch.uint8).view(torch.int32)
        slots = (buf_x, buf_x_sf, buf_topk_idx, buf_topk_weights)
        _stage(x, topk_idx, topk_weights, *slots, num_tokens, codes, words)

    def fp8_mega_moe(
        self,
        y,
        l1_weights,
        l2_weights,
        sym_buffer,
        *,
        recipe=(128, 128, 128),
        activation="swiglu",
        activation_clamp=None,
        fast_math=True,
    ):
        (l1, l1_scales), (l2, l2_scales) = l1_weights, l2_weights
        require(self._major == 9, "fp8_mega_moe needs SM90")
        require(tuple(recipe) == (128, 128, 128), "recipe must be (128, 128, 128)")
        require(activation == "swiglu", "activation must be swiglu")
        require(sym_buffer.intermediate_hidden <= 4096, "intermediate_hidden is at most 4096")
        _check_launch(y, l1, l2, sym_buffer, FP8, 1, activation_clamp)
        expect("x_sf", sym_buffer.x_sf, torch.float32, (None, None))
        check_block_scales("l1 scales", l1_scales, *l1.shape)
        check_block_scales("l2 scales", l2_scales, *l2.shape)

        def run_expert(expert, rows, weights_M1):
            x = rows.split([sym_buffer.hidden, sym_buffer.hidden // 128], 1)
            # Gate and up rows alternate, but their scales stay in two halves.
            halves_HI = alternate_runs(l1[expert].float().T, GATE_UP_RUN)
            gate, up = (
                _rescaling_product(*x, half.T, scales)
                for half, scales in zip(halves_HI, l1_scales[expert].chunk(2), strict=True)
            )
            inner_MI = swiglu(gate, up, limit=activation_clamp) * weights_M1
            inner = quantize_fp8(inner_MI, 128, floor=1e-10)
            return _rescaling_product(*inner, l2[expert], l2_scales[expert]).bfloat16()

        # A token's codes and scales travel together.
        rows = torch.cat((sym_buffer.x[: len(y)].float(), sym_buffer.x_sf[: len(y)]), 1)
        _launch(y, rows, sym_buffer, len(l1), run_expert)

    def fp8_fp4_mega_moe(
        self,
        y,
        l1_weights,
        l2_weights,
        sym_buffer,
        *,
        recipe=(1, 1, 32),
        activation="swiglu",
        activation_clamp=None,
        fast_math=True,
    ):
        (l1, l1_scales), (l2, l2_scales) = l1_weights, l2_weights
        require(self._major == 10, "fp8_fp4_mega_moe needs SM100")
        require(tuple(recipe) == (1, 1, 32), "recipe must be (1, 1, 32)")
        not_modelled(activation=activation != "swiglu")
        _check_launch(y, l1, l2, sym_buffer, torch.int8, 2, activation_clamp)
        expect("x_sf", sym_buffer.x_sf, torch.int32, (None, None))
        check_packed_scales("l1 scales", l1_scales, l1.shape[:2], 2 * l1.shape[2], 32)
        check_packed_scales("l2 scales", l2_scales, l2.shape[:2], 2 * l2.shape[2], 32)

        def run_expert(expert, x_MH, weights_M1):
            both = (x_MH @ _mxfp4_matrix(l1_weights, expert).T).bfloat16().float()
            inner_MI = swiglu(*alternate_runs(both, GATE_UP_RUN), limit=activation_clamp)
            inner_MI = through_fp8(inner_MI * weights_M1, 32, floor=1e-30, power_of_two=True)
            return (inner_MI @ _mxfp4_matrix(l2_weights, expert).T).bfloat16()

        x_TH = scaled(sym_buffer.x[: len(y)], from_ue8m0(sym_buffer.x_sf[: len(y)]), 32)
        _launch(y, x_TH, sym_buffer, len(l1), run_expert)
