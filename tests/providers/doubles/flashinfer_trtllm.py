"""FlashInfer's routed TRTLLM-Gen calls, after fused_moe/core.py and its launcher and runner.

The GEMMs ship as binaries, so their layouts follow FlashInfer's own weight preparation.
"""

from dataclasses import dataclass
from enum import IntEnum

import torch

from .boundary import expect, expect_aligned, expect_multiple, not_modelled, require
from .numerics import (
    FP8,
    HALVES,
    entry,
    from_e4m3,
    from_fp4,
    from_scale_tiles,
    from_ue8m0,
    quantize_nvfp4,
    require_distinct,
    round_up,
    scaled,
    swiglu,
    through_fp8,
)

SWIGLU = 3
ROUTING_TILE = 8


class SfLayout(IntEnum):
    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


def nvfp4_quantize(a, a_global_sf, sfLayout=0, *, per_token_activation=False, nvfp4_4over6=None):
    not_modelled(
        swizzled_scales=sfLayout != SfLayout.layout_linear,
        one_global_scale=not per_token_activation,
        nvfp4_4over6=nvfp4_4over6,
    )
    _, inputs = expect("a", a, HALVES, (None, None))
    expect_multiple(16, k=inputs)
    token_scales = a.float().abs().amax(-1) * float(a_global_sf)
    codes, scales = quantize_nvfp4(a, torch.where(token_scales > 0, 1 / token_scales, 0)[:, None])
    return codes, scales.view(torch.uint8), token_scales


def _from_nvfp4_rows(codes, scales, token_scales):
    return scaled(from_fp4(codes), from_e4m3(scales), 16) * token_scales[:, None]


def _unshuffled(out_MN):
    """Within each 32 outputs, output 4 a + b comes from stored row 8 b + a."""
    return out_MN.unflatten(-1, (-1, 4, 8)).mT.flatten(-3)


def _up_and_gate(out_MN):
    both = _unshuffled(out_MN)
    return both[:, 0::2], both[:, 1::2]


@dataclass
class Launch:
    """The arguments that the three calls have in common."""

    sm: int
    routing: tuple
    tokens: int
    hidden: int
    intermediate: int
    num_experts: int
    top_k: int
    first_expert: int
    experts: int
    swiglu_parameters: tuple
    do_finalize: bool
    output: torch.Tensor | None

    def __post_init__(self):
        require(self.sm // 10 == 10, "the TRTLLM-Gen kernels need SM100")
        not_modelled(packed_routing=not isinstance(self.routing, tuple))
        ids, weights = self.routing
        expect("topk_ids", ids, torch.int32, (self.tokens, self.top_k))
        expect("topk_weights", weights, (torch.bfloat16, torch.float32), ids.shape)
        require(0 < self.top_k <= min(32, self.num_experts), "top_k is at most 32 and num_experts")
        require(self.num_experts <= 2048, "the routing takes at most 2048 experts")
        last = self.first_expert + self.experts
        require(0 <= self.first_expert < last <= self.num_experts, "local experts out of range")
        require_distinct(ids, self.num_experts)
        expect_multiple(128, hidden_size=self.hidden, intermediate_size=self.intermediate)
        for values in self.swiglu_parameters:
            if values is not None:
                expect("gemm1 alpha, beta or clamp_limit", values, torch.float32, (self.experts,))
        if self.output is not None:
            expect("output", self.output, torch.bfloat16, (self.tokens, self.hidden))

    def activate(self, expert, up, gate):
        return swiglu(gate, up, *(entry(values, expert) for values in self.swiglu_parameters))

    def run(self, run_expert):
        """Returns [output], or [expert rows, routing weights, the row of each choice or -1]."""
        ids, weights = self.routing
        local = ids.flatten() - self.first_expert
        capacity = ids.numel() + self.experts * ROUTING_TILE
        rows = torch.full((capacity, self.hidden), torch.nan, dtype=torch.bfloat16)
        row_of, start = torch.full_like(local, -1), 0
        for expert in local[(local >= 0) & (local < self.experts)].unique().tolist():
            (slots,) = torch.where(local == expert)
            rows[start : start + len(slots)] = run_expert(expert, slots // self.top_k)
            row_of[slots] = torch.arange(start, start + len(slots), dtype=torch.int32)
            start += round_up(len(slots), ROUTING_TILE)
        if not self.do_finalize:
            return [rows, weights, row_of]
        weighted = rows[row_of].float() * weights.flatten()[:, None]
        weighted[row_of < 0] = 0
        total = weighted.unflatten(0, ids.shape).sum(1).bfloat16()
        return [total if self.output is None else self.output.copy_(total)]


def _refuse_other_routing(n_group, topk_group, scaling_factor, method, activation_type):
    not_modelled(
        expert_groups=bool(n_group or topk_group),
        routed_scaling_factor=scaling_factor not in (None, 1),
        routing_method_type=method not in (0, 1, 4, 5),
        activation_type=activation_type != SWIGLU,
    )


def _fp4_product(x_MC, codes, scales, bias, expert, group):
    """Codes, scales and bias all have their rows in the same shuffled order."""
    values_NC = from_fp4(codes[expert])
    scale_bytes = from_scale_tiles(scales[expert], len(values_NC), values_NC.shape[1] // group)
    decode = from_e4m3 if group == 16 else from_ue8m0
    return x_MC @ scaled(values_NC, decode(scale_bytes), group).T + entry(bias, expert, 0)


class TrtllmKernels:
    def __init__(self, sm):
        self._sm = sm

    def trtllm_bf16_routed_moe(
        self, topk_ids, hidden_states, gemm1_weights, gemm2_weights, num_experts, top_k, n_group,
        topk_group, intermediate_size, local_expert_offset, local_num_experts,
        routed_scaling_factor=None, routing_method_type=0, *, do_finalize=True,
        tune_max_num_tokens=8192, activation_type=SWIGLU, gemm1_alpha=None, gemm1_beta=None,
        gemm1_clamp_limit=None, output=None,
    ):  # fmt: skip
        _refuse_other_routing(
            n_group, topk_group, routed_scaling_factor, routing_method_type, activation_type
        )
        tokens, hidden = expect("hidden_states", hidden_states, torch.bfloat16, (None, None))
        experts, inner = local_num_experts, intermediate_size
        launch = Launch(
            self._sm, topk_ids, tokens, hidden, inner, num_experts, top_k, local_expert_offset,
            experts, (gemm1_alpha, gemm1_beta, gemm1_clamp_limit), do_finalize, output,
        )  # fmt: skip
        # The inputs are cut into blocks of 128 bytes, and the block is the outer axis.
        w1, w2 = gemm1_weights, gemm2_weights
        expect("gemm1_weights", w1, torch.bfloat16, (experts, hidden // 64, 2 * inner, 64))
        expect("gemm2_weights", w2, torch.bfloat16, (experts, inner // 64, hidden, 64))
        expect_aligned(hidden_states=hidden_states, gemm1_weights=w1, gemm2_weights=w2)

        def product(x_MC, blocks):
            return x_MC.float() @ blocks.transpose(0, 1).flatten(1).float().T

        def run_expert(expert, rows):
            both = product(hidden_states[rows], w1[expert])
            inner_MI = launch.activate(expert, *_up_and_gate(both)).bfloat16()
            return _unshuffled(product(inner_MI, w2[expert]))

        results = launch.run(run_expert)
        return results[0] if do_finalize else results

    def trtllm_fp8_block_scale_routed_moe(
        self, topk_ids, routing_bias, hidden_states, hidden_states_scale, gemm1_weights,
        gemm1_weights_scale, gemm2_weights, gemm2_weights_scale, num_experts, top_k, n_group,
        topk_group, intermediate_size, local_expert_offset, local_num_experts,
        routed_scaling_factor, routing_method_type=0, *, do_finalize=True, output=None,
        tune_max_num_tokens=8192, activation_type=SWIGLU, gemm1_alpha=None, gemm1_beta=None,
        gemm1_clamp_limit=None,
    ):  # fmt: skip
        not_modelled(routing_bias=routing_bias)
        _refuse_other_routing(
            n_group, topk_group, routed_scaling_factor, routing_method_type, activation_type
        )
        tokens, hidden = expect("hidden_states", hidden_states, FP8, (None, None))
        experts, inner = local_num_experts, intermediate_size
        launch = Launch(
            self._sm, topk_ids, tokens, hidden, inner, num_experts, top_k, local_expert_offset,
            experts, (gemm1_alpha, gemm1_beta, gemm1_clamp_limit), do_finalize, output,
        )  # fmt: skip
        expect_multiple(4, num_experts=num_experts)
        require(num_experts > top_k, "num_experts must exceed top_k")
        w1, s1, w2, s2 = gemm1_weights, gemm1_weights_scale, gemm2_weights, gemm2_weights_scale
        expect("hidden_states_scale", hidden_states_scale, torch.float32, (hidden // 128, tokens))
        expect("gemm1_weights", w1, FP8, (experts, 2 * inner, hidden))
        expect("gemm2_weights", w2, FP8, (experts, hidden, inner))
        expect("gemm1_weights_scale", s1, torch.float32, (experts, inner // 64, hidden // 128))
        expect("gemm2_weights_scale", s2, torch.float32, (experts, hidden // 128, inner // 128))
        expect_aligned(hidden_states=hidden_states, gemm1_weights=w1, gemm2_weights=w2)
        x_TH = scaled(hidden_states, hidden_states_scale.T, 128)

        def run_expert(expert, rows):
            # The activation is a kernel of its own, whose input and output are both FP8.
            both = x_TH[rows] @ scaled(w1[expert], s1[expert], 128, 128).T
            inner_MI = launch.activate(expert, *through_fp8(both, 128, floor=1e-30).chunk(2, -1))
            down_HI = scaled(w2[expert], s2[expert], 128, 128)
            return through_fp8(inner_MI, 128, floor=1e-30) @ down_HI.T

        results = launch.run(run_expert)
        return results[0] if do_finalize else results

    def trtllm_fp4_block_scale_routed_moe(
        self, topk_ids, routing_bias, hidden_states, hidden_states_scale, gemm1_weights,
        gemm1_weights_scale, gemm1_bias, gemm1_alpha, gemm1_beta, gemm1_clamp_limit, gemm2_weights,
        gemm2_weights_scale, gemm2_bias, output1_scale_scalar, output1_scale_gate_scalar,
        output2_scale_scalar, num_experts, top_k, n_group, topk_group, intermediate_size,
        local_expert_offset, local_num_experts, routed_scaling_factor, routing_method_type=0, *,
        do_finalize=True, activation_type=SWIGLU, per_token_scale=None, output=None,
        tune_max_num_tokens=8192, hidden_states_scale_layout=None, nvfp4_4over6=None,
    ):  # fmt: skip
        not_modelled(routing_bias=routing_bias, nvfp4_4over6=nvfp4_4over6)
        _refuse_other_routing(
            n_group, topk_group, routed_scaling_factor, routing_method_type, activation_type
        )
        x, experts, inner = hidden_states, local_num_experts, intermediate_size
        tokens, width = expect("hidden_states", x, (torch.bfloat16, torch.uint8), (None, None))
        nvfp4 = x.dtype == torch.uint8
        hidden, group = (2 * width, 16) if nvfp4 else (width, 32)
        launch = Launch(
            self._sm, topk_ids, tokens, hidden, inner, num_experts, top_k, local_expert_offset,
            experts, (gemm1_alpha, gemm1_beta, gemm1_clamp_limit), do_finalize, output,
        )  # fmt: skip
        first = (gemm1_weights, gemm1_weights_scale, gemm1_bias)
        second = (gemm2_weights, gemm2_weights_scale, gemm2_bias)
        for name, (codes, scales, bias), outputs, inputs in (
            ("gemm1", first, 2 * inner, hidden),
            ("gemm2", second, hidden, inner),
        ):
            expect(f"{name}_weights", codes, torch.uint8, (experts, outputs, inputs // 2))
            expect(f"{name}_weights_scale", scales, FP8, (experts, outputs, inputs // group))
            expect_aligned(hidden_states=x, weights=codes, scales=scales)
            if bias is not None:
                expect(f"{name}_bias", bias, torch.float32, (experts, outputs))
        scalars = (output1_scale_scalar, output1_scale_gate_scalar, output2_scale_scalar)
        if nvfp4:
            extras = (gemm1_bias, gemm2_bias, gemm1_beta, gemm1_clamp_limit)
            not_modelled(
                static_activation_scales=per_token_scale is None,
                nvfp4_bias_or_clamp=any(extra is not None for extra in extras),
            )
            expect_multiple(256, hidden_size=hidden)
            require(hidden_states_scale_layout in (None, 2), "the scales must be in linear layout")
            expect("hidden_states_scale", hidden_states_scale, FP8, (tokens, hidden // 16))
            expect("per_token_scale", per_token_scale, torch.float32, (tokens,))
            for values in scalars:
                expect("each output scale", values, torch.float32, (experts,))
            x_TH = _from_nvfp4_rows(x, hidden_states_scale, per_token_scale)
        else:
            given = (hidden_states_scale, per_token_scale, *scalars)
            not_modelled(scales_with_bf16_rows=any(value is not None for value in given))
            x_TH = x.float()

        def run_expert(expert, rows):
            up_scale, gate_scale, down_scale = (entry(values, expert, 1) for values in scalars)
            up, gate = _up_and_gate(_fp4_product(x_TH[rows], *first, expert, group))
            inner_MI = (launch.activate(expert, up, gate * gate_scale) * up_scale).bfloat16()
            if nvfp4:
                quantized = nvfp4_quantize(
                    inner_MI, 1 / (448 * 6), SfLayout.layout_linear, per_token_activation=True
                )
                inner_MI = _from_nvfp4_rows(*quantized)
            return _unshuffled(_fp4_product(inner_MI.float(), *second, expert, group)) * down_scale

        return launch.run(run_expert)
