"""NVFP4 on SM120: FlashInfer's b12x kernel for few tokens, its CUTLASS grouped GEMM for many."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moe_contracts import MoEDeployment, MoEProblem, MoERunContext, MoEUnitSetup

from ..shared import provider_limits as limits
from ..shared.autotuning import Autotuner
from ..shared.capabilities import BF16_ON_CUDA
from ..shared.choices import choice_spread, distinct_choices
from ..shared.expert_scales import check_static_scales, static_scales
from ..shared.flashinfer_calls import WORKSPACE, mma_scale_view
from ..shared.packed_unit import PackedUnit
from ..shared.packing import Packing, Tensors, both_gemms, check_finite
from ..shared.rearrange import SWIZZLE_128X4

# TensorRT-LLM's threshold between the two kernels. It has not been measured here.
_GROUPED_GEMM_MIN_TOKENS = 64


def _check_scales(expert: Tensors) -> None:
    # For a few tokens, b12x runs slot 0 in place of each id of -1, and multiplies it by zero.
    check_finite(expert, (key for key in expert if "scale" in key), "CuteDslB12xFusedMoE")
    check_static_scales(expert, "weight_scale_2")


class CuteDslB12xFusedMoE(PackedUnit):
    """Both kernels quantize a row to NVFP4 with its expert's calibrated scale."""

    family = "CUTEDSL"
    providers = (limits.FLASHINFER,)
    capabilities = replace(
        BF16_ON_CUDA,
        weight_formats={"nvfp4"},
        nondeterministic=True,  # b12x adds a token's experts with bf16 atomics
        syncs_host=True,  # b12x refuses graph capture when its cache misses, as it always does here
    )

    def __init__(self, setup: MoEUnitSetup) -> None:
        super().__init__(setup)
        self._autotuner = Autotuner()

    @classmethod
    def _requirements(cls, problem: MoEProblem, deployment: MoEDeployment) -> limits.Verdicts:
        yield limits.needs_sm(deployment, (120, 121), "b12x")
        yield limits.quantizes_to(problem, "nvfp4")

    @classmethod
    def _packing(cls, problem: MoEProblem, deployment: MoEDeployment) -> Packing:
        # Both kernels read this one copy. At other widths b12x would pad and cache its own.
        return Packing(
            hidden_multiple=128,
            width_multiple=128,
            min_width=256,
            stored={
                **both_gemms("weight", ("w3.weight", "w1.weight")),
                **both_gemms("scale", ("w3.weight_scale", "w1.weight_scale"), SWIZZLE_128X4),
            },
            derive=partial(static_scales, suffix="weight_scale_2"),
            check=_check_scales,
        )

    def run_moe(self, ctx: MoERunContext) -> Tensor:
        from flashinfer import autotune

        x, ctx = self.quant_method.pad_rows(ctx.x), distinct_choices(ctx)
        if len(x) < _GROUPED_GEMM_MIN_TOKENS:
            y = self._run_b12x(x, ctx)  # it has no tactics to tune
        else:
            self._autotuner.tune_once(ctx, autotune, lambda: self._run_grouped_gemm(x, ctx))
            y = self._run_grouped_gemm(x, ctx)
        return self.quant_method.trim_rows(y, ctx)

    def _run_b12x(self, x: Tensor, ctx: MoERunContext) -> Tensor:
        from flashinfer import fused_moe

        # b12x caches products of scales by address, until one of the tensors that it was given is
        # dropped. Views made for this call end the entry with it, so a reload is never missed.
        weights = {name: tensor[:] for name, tensor in self.weights.items()}
        y = torch.empty_like(x)
        with WORKSPACE.use(x.device):
            fused_moe.b12x_fused_moe(
                x=x,
                w1_weight=weights["weight1"],
                w1_weight_sf=mma_scale_view(weights["scale1"]),
                w2_weight=weights["weight2"],
                w2_weight_sf=mma_scale_view(weights["scale2"]),
                token_selected_experts=ctx.slot_ids,
                token_final_scales=ctx.weights,
                num_experts=self.setup.deployment.num_local_slots,
                top_k=ctx.slot_ids.shape[1],
                w1_alpha=weights["w1.weight_scale_2"],  # b12x multiplies this by step1 itself
                w2_alpha=weights["alpha2"],
                input_global_scale=weights["step1"],
                fc2_input_scale=weights["step2"],
                output=y,
                activation="silu",
                quant_mode="nvfp4",
            )
        return y

    def _run_grouped_gemm(self, x: Tensor, ctx: MoERunContext) -> Tensor:
        from flashinfer import fused_moe

        weights, y = self.weights, torch.empty_like(x)
        fused_moe.cutlass_fused_moe(
            input=x,
            token_selected_experts=ctx.slot_ids,
            token_final_scales=ctx.weights,
            fc1_expert_weights=weights["weight1"].view(torch.int64),
            fc2_expert_weights=weights["weight2"].view(torch.int64),
            output_dtype=y.dtype,
            quant_scales=[
                weights["inverse_step1"],
                weights["scale1"].view(torch.int32),
                weights["alpha1"],
                weights["inverse_step2"],
                weights["scale2"].view(torch.int32),
                weights["alpha2"],
            ],
            output=y,
            # It picks tiles for 1 / ep_size of the ids. Ours are local, so we pose as rank 0.
            ep_size=choice_spread(self.setup),
            tune_max_num_tokens=self.setup.deployment.max_num_tokens,
            use_fused_finalize=False,
            nvfp4_4over6=None,
        )
        return y
