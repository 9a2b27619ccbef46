"""FlashInfer's two NVFP4 calls for SM120, after b12x's moe_dispatch.py and the CUTLASS binding."""

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from . import cutlass_runner
from .boundary import expect, expect_aligned, expect_multiple, not_modelled, require
from .flashinfer_cute import mma_scale_shape
from .numerics import (
    FP8,
    HALVES,
    ceil_div,
    entry,
    nvfp4_matrix,
    round_up,
    route,
    swiglu,
    through_nvfp4,
)


def _nvfp4_product(codes, tiles, multiplier, alpha):
    """Quantizes `rows * multiplier`, and multiplies the accumulator by `alpha` alone."""

    def product(expert, x_MC):
        x_MC = through_nvfp4(x_MC, entry(multiplier, expert))
        return x_MC @ nvfp4_matrix(codes[expert], tiles[expert]).T * entry(alpha, expert)

    return product


class Sm120Kernels:
    def __init__(self, sm):
        self._major = sm // 10
        self._cached_copies = WeakTensorKeyDictionary()

    def _require_unchanged(self, tensor):
        first_seen = self._cached_copies.setdefault(tensor, tensor.view(torch.uint8).clone())
        require(
            torch.equal(first_seen, tensor.view(torch.uint8)),
            "b12x caches a copy of this tensor by address, and would miss the change made to it",
        )

    def b12x_fused_moe(
        self, x, w1_weight, w1_weight_sf, w2_weight, w2_weight_sf, token_selected_experts,
        token_final_scales, num_experts, top_k, *, w1_alpha, w2_alpha, fc2_input_scale=None,
        input_global_scale=None, output=None, output_dtype=torch.bfloat16, activation="silu",
        quant_mode=None,
    ):  # fmt: skip
        not_modelled(
            activation=activation != "silu", quant_mode=quant_mode not in (None, "nvfp4", "w4a4")
        )
        require(self._major == 12, "b12x needs SM120")
        require(output_dtype == torch.bfloat16, "b12x gives bf16")
        require(fc2_input_scale is not None, "nvfp4 needs fc2_input_scale")
        ids, weights, inner = token_selected_experts, token_final_scales, 2 * w2_weight.shape[-1]
        tokens, hidden = expect("x", x, torch.bfloat16, (None, None))
        expect("token_selected_experts", ids, (torch.int32, torch.int64), (tokens, top_k))
        expect("token_final_scales", weights, (torch.float32, *HALVES), ids.shape)
        require(bool((ids < num_experts).all()), "an id past the last expert is out of bounds")
        expect_multiple(128, hidden_size=hidden)
        expect_multiple(16, intermediate_size=inner)
        output = torch.empty_like(x) if output is None else output
        expect("output", output, torch.bfloat16, x.shape)
        expect_aligned(x=x, output=output)

        def product(name, codes, scales, input_scale, alpha, outputs, inputs):
            expect(f"{name}_weight", codes, torch.uint8, (num_experts, outputs, inputs // 2))
            shape = mma_scale_shape(num_experts, outputs, inputs)
            expect(f"{name}_weight_sf", scales, (FP8, torch.uint8), shape, contiguous=False)
            expect(f"{name}_alpha", alpha, torch.float32, (num_experts,))
            require(input_scale.numel() in (1, num_experts), "an input scale has the wrong size")
            tiles = scales.permute(5, 2, 4, 0, 1, 3)
            padded = inner % 128 != 0 or inner == 128
            if padded or not tiles.is_contiguous():
                self._require_unchanged(scales)
            if inner <= 128 or inner % 32:
                self._require_unchanged(codes)
            return _nvfp4_product(codes, tiles, 1 / input_scale.float(), alpha)

        # The first input scale is folded into its alpha. The second is left to the caller.
        if input_global_scale is None:
            input_global_scale = w1_alpha
        else:
            w1_alpha = w1_alpha.float() * input_global_scale.float()
        first = product(
            "w1", w1_weight, w1_weight_sf, input_global_scale, w1_alpha, 2 * inner, hidden
        )
        second = product("w2", w2_weight, w2_weight_sf, fc2_input_scale, w2_alpha, hidden, inner)

        def run_expert(expert, rows, weights_M1):
            up, gate = first(expert, x[rows]).chunk(2, -1)
            return second(expert, swiglu(gate, up).bfloat16()) * weights_M1

        if tokens <= 8:  # the smallest kernels give an id of -1 to expert 0, with a weight of 0
            ids, weights = ids.clamp(min=0), torch.where(ids < 0, 0, weights)
        return output.copy_(route(ids, weights, num_experts, hidden, run_expert, torch.bfloat16))

    def cutlass_fused_moe(
        self, input, token_selected_experts, token_final_scales, fc1_expert_weights,
        fc2_expert_weights, output_dtype, quant_scales, *, output=None, tune_max_num_tokens=8192,
        use_fused_finalize=None, nvfp4_4over6=None, ep_size=1,
    ):  # fmt: skip
        w1, w2 = fc1_expert_weights, fc2_expert_weights
        not_modelled(weights_other_than_nvfp4=w1.dtype != torch.int64, nvfp4_4over6=nvfp4_4over6)
        require(ep_size >= 1, "ep_size must be positive")  # rank 0 skips ids past its own
        require(self._major in (10, 12), "NVFP4 needs SM100 or SM120")
        require(output_dtype in HALVES, "output_dtype must have 16 bits")
        _, hidden = expect("input", input, output_dtype, (None, None))
        experts, inner = len(w2), 16 * w2.shape[-1]
        expect_multiple(32, hidden_size=hidden)
        expect_multiple(64, inter_size=inner)
        cutlass_runner.check_routing(input, token_selected_experts, token_final_scales)
        require(len(quant_scales) == 6, "NVFP4 takes six quant_scales")

        def product(name, codes, multiplier, tiles, alpha, outputs, inputs):
            expect(f"{name}_expert_weights", codes, torch.int64, (experts, outputs, inputs // 16))
            shape = (experts, round_up(outputs, 128), ceil_div(inputs, 64))
            expect(f"{name} weight block", tiles, torch.int32, shape)
            expect(f"{name} act global", multiplier, torch.float32, (experts,)[: multiplier.dim()])
            expect(f"{name} global", alpha, torch.float32, (experts,))
            expect_aligned(weights=codes, scales=tiles)
            multiply = _nvfp4_product(codes, tiles, multiplier, alpha)
            return lambda expert, x_MC: multiply(expert, x_MC.to(output_dtype))

        first = product("fc1", w1, *quant_scales[:3], 2 * inner, hidden)
        second = product("fc2", w2, *quant_scales[3:], hidden, inner)
        output = torch.empty_like(input) if output is None else output
        expect("output", output, output_dtype, input.shape)
        total = cutlass_runner.run(
            input, token_selected_experts, token_final_scales, experts, output_dtype, first, second
        )
        # A list, despite the annotation. The other three entries serve min_latency_mode.
        return [output.copy_(total), *(torch.empty(0) for _ in range(3))]
