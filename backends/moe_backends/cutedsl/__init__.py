"""FlashInfer's CuTe DSL kernels: 16-bit weights on Hopper, NVFP4 weights on Blackwell."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moe_contracts import (
    Activation,
    ActivationType,
    MoEDeployment,
    MoEProblem,
    MoERunContext,
    MoEUnitSetup,
    Nvfp4Format,
)

from ..shared import provider_limits as limits
from ..shared.autotuning import Autotuner
from ..shared.capabilities import BF16_ON_CUDA
from ..shared.choices import distinct_choices
from ..shared.expert_scales import check_weight_scales, swiglu_arguments, weight_only_alphas
from ..shared.flashinfer_calls import (
    ACTIVATION_CODES,
    WORKSPACE,
    mma_scale_view,
    sort_limits,
    sorted_expert_count,
)
from ..shared.packed_unit import PackedUnit
from ..shared.packing import Packing, both_gemms, up_gate
from ..shared.rearrange import SWIZZLE_128X4, interleave_halves


class CuteDslFusedMoE(PackedUnit):
    """The first GEMM gathers its rows and activates them, so x is never copied into slot order."""

    family = "CUTEDSL"
    providers = (limits.FLASHINFER,)
    capabilities = replace(
        BF16_ON_CUDA,
        dtypes={torch.bfloat16, torch.float16},
        weight_formats={"unquantized", "nvfp4"},
        activations=set(ACTIVATION_CODES),
        supports_activation_clamp=True,
    )

    def __init__(self, setup: MoEUnitSetup) -> None:
        super().__init__(setup)
        self._autotuner = Autotuner()

    @classmethod
    def _requirements(cls, problem: MoEProblem, deployment: MoEDeployment) -> limits.Verdicts:
        if isinstance(problem.weight_format, Nvfp4Format):
            yield limits.needs_sm(deployment, limits.BLACKWELL, "the NVFP4 kernel")
            yield limits.needs_bf16(problem, "the NVFP4 kernel")
            yield limits.needs_linear_up(problem)
        else:
            yield limits.needs_sm(deployment, (90,), "the 16-bit kernel")
        yield from sort_limits(problem, deployment)

    @classmethod
    def _packing(cls, problem: MoEProblem, deployment: MoEDeployment) -> Packing:
        is_nvfp4 = isinstance(problem.weight_format, Nvfp4Format)
        pairing = interleave_halves(64 if is_nvfp4 else 32) if problem.activation.is_gated else None
        stored = both_gemms("weight", up_gate("weight", problem), pairing=pairing)
        if not is_nvfp4:
            return Packing(hidden_multiple=8, width_multiple=32, stored=stored)
        scales = up_gate("weight_scale", problem)
        stored |= both_gemms("scale", scales, SWIZZLE_128X4, pairing=pairing)
        return Packing(
            hidden_multiple=128,
            width_multiple=128,
            stored=stored,
            derive=weight_only_alphas,
            check=partial(check_weight_scales, suffix="weight_scale_2"),
        )

    def run_moe(self, ctx: MoERunContext) -> Tensor:
        from flashinfer import autotune

        ctx = distinct_choices(ctx)
        self._autotuner.tune_once(ctx, autotune, lambda: self._run(self._largest_call(ctx)))
        return self._run(ctx)

    def _largest_call(self, ctx: MoERunContext) -> MoERunContext:
        """These kernels are tuned up to the call's token count, on inputs of the tuner's own."""
        shape = (self.setup.deployment.max_num_tokens, ctx.slot_ids.shape[1])
        return replace(
            ctx,
            x=ctx.x.new_zeros(shape[0], ctx.x.shape[1]),
            slot_ids=ctx.slot_ids.new_full(shape, -1),
            weights=ctx.weights.new_zeros(shape),
        )

    def _run(self, ctx: MoERunContext) -> Tensor:
        from flashinfer import fused_moe

        problem, deployment, weights = self.setup.problem, self.setup.deployment, self.weights
        common = {
            "x": self.quant_method.pad_rows(ctx.x),
            "token_selected_experts": ctx.slot_ids,
            "token_final_scales": ctx.weights,
            "w1_weight": weights["weight1"],
            "w2_weight": weights["weight2"],
            "num_experts": sorted_expert_count(self.setup),
            "top_k": ctx.slot_ids.shape[1],
            "num_local_experts": deployment.num_local_slots,
            "activation_type": ACTIVATION_CODES[problem.activation.kind],
            "use_fused_finalize": False,  # the fused one adds 16-bit values in any order
        }
        with WORKSPACE.use(ctx.x.device):
            if isinstance(problem.weight_format, Nvfp4Format):
                y = fused_moe.cute_dsl_fused_moe(
                    quant_mode="w4a16",
                    x_sf=None,
                    fc2_input_scale=None,
                    w1_weight_sf=mma_scale_view(weights["scale1"]),
                    w2_weight_sf=mma_scale_view(weights["scale2"]),
                    w1_alpha=weights["alpha1"],
                    w2_alpha=weights["alpha2"],
                    **common,
                )
            else:
                y = fused_moe.cute_dsl_fused_moe_bf16(**common, **_constants(problem.activation))
        return self.quant_method.trim_rows(y, ctx)


def _constants(activation: Activation) -> dict[str, float]:
    constants = activation.constants
    if activation.kind is ActivationType.SiTu:
        return {"situ_beta": constants.alpha, "situ_linear_beta": constants.beta}
    return swiglu_arguments(activation)
