"""FlashInfer's TRTLLM-Gen kernels for Blackwell, through the calls that take chosen experts."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moe_contracts import Fp8BlockFormat, MoEDeployment, MoEProblem, MoERunContext, MoEUnitSetup

from ..shared import provider_limits as limits
from ..shared.autotuning import Autotuner
from ..shared.capabilities import SWIGLU_AND_BIAS
from ..shared.choices import distinct_choices
from ..shared.flashinfer_calls import ACTIVATION_CODES, sort_limits, sorted_expert_count
from ..shared.fp8_rows import quantize_rows
from ..shared.packed_unit import PackedUnit
from .weights import packing

# RoutingMethodType.Renormalize. With chosen experts it only picks the sort; weights pass unchanged.
_ROUTING_METHOD = 1
# Makes a token's largest value the largest code (6) under the largest block scale (448).
_NVFP4_TOKEN_STEP = 1 / (448 * 6)


class TRTLLMGenFusedMoE(PackedUnit):
    """Sort, both GEMMs and the weighted sum in one call to prebuilt kernels."""

    family = "TRTLLM"
    providers = (limits.FLASHINFER,)
    capabilities = replace(
        SWIGLU_AND_BIAS, weight_formats={"unquantized", "fp8_block", "nvfp4", "mxfp4"}
    )
    _packing = staticmethod(packing)

    def __init__(self, setup: MoEUnitSetup) -> None:
        super().__init__(setup)
        self._autotuner = Autotuner()

    @classmethod
    def _requirements(cls, problem: MoEProblem, deployment: MoEDeployment) -> limits.Verdicts:
        weight_format = problem.weight_format
        yield limits.needs_sm(deployment, limits.BLACKWELL, "TRTLLM-Gen")
        if isinstance(weight_format, Fp8BlockFormat):
            yield limits.needs_128_blocks(weight_format)
            yield limits.quantizes_to(problem, "fp8")
        if weight_format.name == "nvfp4":
            yield limits.quantizes_to(problem, "nvfp4")
        if weight_format.name != "mxfp4":
            yield limits.needs_no_bias(problem)
        if weight_format.name == "nvfp4":
            yield limits.needs_linear_up(problem)
        yield from sort_limits(problem, deployment)

    def quantize_input(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.setup.activation_format == "fp8":
            return quantize_rows(self.quant_method.pad_rows(x), 128)
        return x, None

    def run_moe(self, ctx: MoERunContext) -> Tensor:
        from flashinfer import autotune

        ctx = distinct_choices(ctx)
        self._autotuner.tune_once(ctx, autotune, lambda: self._run(ctx))
        return self._run(ctx)

    def _run(self, ctx: MoERunContext) -> Tensor:
        from flashinfer import fused_moe

        problem, deployment, weights = self.setup.problem, self.setup.deployment, self.weights
        x = self.quant_method.pad_rows(ctx.x)
        y = torch.empty_like(x, dtype=torch.bfloat16)
        common = {
            "topk_ids": (ctx.slot_ids, ctx.weights),
            "gemm1_weights": weights["weight1"],
            "gemm2_weights": weights["weight2"],
            "num_experts": sorted_expert_count(self.setup),
            "top_k": ctx.slot_ids.shape[1],
            "n_group": None,
            "topk_group": None,
            "intermediate_size": self.quant_method.width,
            "local_expert_offset": 0,
            "local_num_experts": deployment.num_local_slots,
            "routed_scaling_factor": None,
            "routing_method_type": _ROUTING_METHOD,
            "activation_type": ACTIVATION_CODES[problem.activation.kind],
            "gemm1_alpha": weights.get("swiglu_alpha"),
            "gemm1_beta": weights.get("swiglu_beta"),
            "gemm1_clamp_limit": weights.get("swiglu_limit"),
            "tune_max_num_tokens": deployment.max_num_tokens,
            "output": y,
        }
        if "scale1" in weights:
            common |= {
                "routing_bias": None,
                "gemm1_weights_scale": weights["scale1"],
                "gemm2_weights_scale": weights["scale2"],
            }
        if problem.weight_format.name == "unquantized":
            fused_moe.trtllm_bf16_routed_moe(hidden_states=x, **common)
        elif ctx.x_sf is not None:
            fused_moe.trtllm_fp8_block_scale_routed_moe(
                hidden_states=x, hidden_states_scale=ctx.x_sf.T.contiguous(), **common
            )
        else:
            fused_moe.trtllm_fp4_block_scale_routed_moe(
                gemm1_bias=weights.get("bias1"),
                gemm2_bias=weights.get("bias2"),
                output1_scale_scalar=weights.get("w3.weight_scale_2"),
                output1_scale_gate_scalar=weights.get("w1.weight_scale_2"),
                output2_scale_scalar=weights.get("w2.weight_scale_2"),
                **self._fp4_rows(x),
                **common,
            )
        return self.quant_method.trim_rows(y, ctx)

    def _fp4_rows(self, x: Tensor) -> dict[str, Any]:
        if self.setup.activation_format is None:
            return {"hidden_states": x, "hidden_states_scale": None}
        from flashinfer import SfLayout, nvfp4_quantize

        # A scale for each token. The static alternative is one maximum over the experts present.
        codes, block_scales, token_scales = nvfp4_quantize(
            x,
            _NVFP4_TOKEN_STEP,
            sfLayout=SfLayout.layout_linear,
            per_token_activation=True,
            nvfp4_4over6=None,
        )
        return {
            "hidden_states": codes,
            "hidden_states_scale": block_scales.view(torch.float8_e4m3fn).reshape(len(x), -1),
            "hidden_states_scale_layout": SfLayout.layout_linear,
            "per_token_scale": token_scales,
            "nvfp4_4over6": None,
        }
