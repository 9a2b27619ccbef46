"""FlashInfer's CuTe DSL calls, after fused_moe/cute_dsl/sm90_fused_moe.py and moe_w4a16.py."""

import functools

import torch
import torch.nn.functional as F

from .boundary import expect, expect_aligned, expect_multiple, not_modelled, require
from .numerics import (
    FP8,
    HALVES,
    alternate_runs,
    ceil_div,
    nvfp4_matrix,
    require_distinct,
    route,
    swiglu,
)

SWIGLU, RELU2, GEGLU_TANH = 3, 6, 8
NO_LIMIT = torch.finfo(torch.float32).max


def _activation(kind, run, alpha, beta, limit, situ_beta, situ_linear_beta):
    """A function of the first product, in which up and gate alternate in runs of `run`."""
    require(kind in (SWIGLU, RELU2, GEGLU_TANH), f"unsupported activation_type {kind}")
    require(situ_beta is None or kind == SWIGLU, "SiTU needs the Swiglu activation type")
    require(situ_linear_beta is None or situ_beta is not None, "situ_linear_beta needs situ_beta")
    require(0 < limit <= NO_LIMIT, "swiglu_limit must be positive and finite")

    def activate(both):
        if kind == RELU2:
            return both.relu().square()
        up, gate = alternate_runs(both, run)
        if kind == GEGLU_TANH:
            return F.gelu(gate, approximate="tanh") * up
        if situ_beta is None:
            return swiglu(gate, up, alpha, beta, limit)
        if situ_linear_beta is not None:
            up = situ_linear_beta * torch.tanh(up / situ_linear_beta)
        return situ_beta * torch.tanh(gate / situ_beta) * gate.sigmoid() * up

    return activate


def _run(x, ids, weights, placement, fused_finalize, output, first, activate, second):
    num_experts, top_k, experts, first_expert = placement
    expect("token_selected_experts", ids, (torch.int32, torch.int64), (len(x), top_k))
    expect("token_final_scales", weights, torch.float32, ids.shape)
    require(top_k <= min(32, num_experts), "top_k is at most 32 and num_experts")
    require_distinct(ids, num_experts)
    output = torch.empty_like(x) if output is None else output
    expect("moe_output", output, x.dtype, x.shape)
    expect_aligned(x=x, moe_output=output)

    def run_expert(expert, tokens, weights_M1):
        inner_MI = activate(first(expert, x[tokens].float())).to(x.dtype)
        out_MH = second(expert, inner_MI.float())
        return (out_MH if fused_finalize else out_MH.to(x.dtype)) * weights_M1

    # The fused finalize adds each choice straight into the output, rounding every time.
    accumulator = x.dtype if fused_finalize else torch.float32
    total = route(ids - first_expert, weights, experts, x.shape[1], run_expert, accumulator)
    return output.copy_(total)


def mma_scale_shape(experts, outputs, inputs):
    """The six-axis view of tiled NVFP4 scales that FlashInfer's CuTe DSL calls take."""
    return (32, 4, ceil_div(outputs, 128), 4, ceil_div(inputs, 64), experts)


def _tiled_scales(name, scales, experts, outputs, inputs):
    """The kernel takes only the address, so the order in memory counts and the view does not."""
    require(scales.dtype in (FP8, torch.uint8), f"{name} must hold E4M3 bytes")
    size = torch.Size(mma_scale_shape(experts, outputs, inputs)).numel()
    require(scales.numel() == size, f"{name} must hold {size} scales, not {scales.numel()}")
    expect_aligned(**{name: scales})
    return scales.as_strided((experts, size // experts), (size // experts, 1))


class CuteKernels:
    def __init__(self, sm):
        self._major = sm // 10

    def cute_dsl_fused_moe_bf16(
        self, x, token_selected_experts, token_final_scales, w1_weight, w2_weight, num_experts,
        top_k, num_local_experts=None, local_expert_offset=0, use_fused_finalize=True,
        moe_output=None, enable_pdl=True, activation_type=SWIGLU, swiglu_alpha=1.0,
        swiglu_beta=0.0, swiglu_limit=NO_LIMIT, situ_beta=None, situ_linear_beta=None,
    ):  # fmt: skip
        require(self._major == 9, "cute_dsl_fused_moe_bf16 needs SM90")
        experts, gated = num_local_experts or num_experts, activation_type != RELU2
        _, hidden = expect("x", x, HALVES, (None, None))
        _, _, inner = expect("w2_weight", w2_weight, x.dtype, (experts, hidden, None))
        expect("w1_weight", w1_weight, x.dtype, (experts, inner * (1 + gated), hidden))
        expect_multiple(8, hidden=hidden)
        expect_multiple(32 if gated else 8, intermediate=inner)
        expect_aligned(w1_weight=w1_weight, w2_weight=w2_weight)
        activate = _activation(
            activation_type, 32, swiglu_alpha, swiglu_beta, swiglu_limit, situ_beta,
            situ_linear_beta,
        )  # fmt: skip

        def product(weight, expert, x_MC):
            return x_MC @ weight[expert].float().T

        return _run(
            x, token_selected_experts, token_final_scales,
            (num_experts, top_k, experts, local_expert_offset), use_fused_finalize, moe_output,
            functools.partial(product, w1_weight), activate, functools.partial(product, w2_weight),
        )  # fmt: skip

    def cute_dsl_fused_moe(
        self, x, x_sf, token_selected_experts, token_final_scales, w1_weight, w1_weight_sf,
        w1_alpha, fc2_input_scale, w2_weight, w2_weight_sf, w2_alpha, num_experts, top_k,
        num_local_experts=None, local_expert_offset=0, output_dtype=torch.bfloat16,
        use_fused_finalize=True, moe_output=None, *, activation_type=SWIGLU, swiglu_alpha=1.0,
        swiglu_beta=0.0, swiglu_limit=NO_LIMIT, situ_beta=None, situ_linear_beta=None,
        quant_mode="w4a4", swap_ab=False,
    ):  # fmt: skip
        not_modelled(quant_mode=quant_mode != "w4a16", swap_ab=swap_ab)
        require(self._major == 10, "cute_dsl_fused_moe needs SM100")
        require(x_sf is None and fc2_input_scale is None, "w4a16 takes no activation scales")
        require(output_dtype == torch.bfloat16, "w4a16 gives bf16")
        experts, gated = num_local_experts or num_experts, activation_type != RELU2
        _, hidden = expect("x", x, torch.bfloat16, (None, None))
        inner = 2 * w2_weight.shape[-1]
        expect_multiple(32, hidden=hidden)
        expect_multiple(64 if gated else 32, intermediate=inner)
        activate = _activation(
            activation_type, 64, swiglu_alpha, swiglu_beta, swiglu_limit, situ_beta,
            situ_linear_beta,
        )  # fmt: skip

        def product(name, codes, scales, alpha, outputs, inputs):
            expect(f"{name}_weight", codes, torch.uint8, (experts, outputs, inputs // 2))
            expect(f"{name}_alpha", alpha, torch.float32, (experts,))
            tiles = _tiled_scales(f"{name}_weight_sf", scales, experts, outputs, inputs)
            return lambda e, x_MC: x_MC @ nvfp4_matrix(codes[e], tiles[e]).T * alpha[e]

        first = product("w1", w1_weight, w1_weight_sf, w1_alpha, inner * (1 + gated), hidden)
        second = product("w2", w2_weight, w2_weight_sf, w2_alpha, hidden, inner)
        return _run(
            x, token_selected_experts, token_final_scales,
            (num_experts, top_k, experts, local_expert_offset), use_fused_finalize, moe_output,
            first, activate, second,
        )  # fmt: skip
