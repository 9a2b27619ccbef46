"""FlashInfer's mega layer, with its kernel for NVFP4 weights and bf16 rows on Blackwell."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from moe_contracts import (
    MoEDeployment,
    MoEInputRequirement,
    MoEProblem,
    MoEProvider,
    MoERunContext,
    MoESchedulerKind,
)

from ..shared import provider_limits as limits
from ..shared.autotuning import tuning_mode
from ..shared.capabilities import BF16_ON_CUDA
from ..shared.choices import distinct_choices
from ..shared.expert_scales import check_weight_scales, weight_only_alphas
from ..shared.flashinfer_calls import WORKSPACE
from ..shared.fused_group import exchange_group, max_tokens_per_rank
from ..shared.packed_unit import PackedUnit
from ..shared.packing import Packing, both_gemms, gate_up
from ..shared.rearrange import SWIZZLE_128X4, interleave_halves

_NVSHMEM = MoEProvider(
    module="nvshmem",
    distributions=("nvshmem4py-cu13", "nvshmem4py-cu12"),
    install="pip install nvshmem4py-cu13",
)
# What the tuner chose, for each group and shape. Ranks fill it together, so they agree on a miss.
_tuned_knobs: dict[tuple[object, ...], dict[str, Any]] = {}


class MegaMoECuteDsl(PackedUnit):
    """Dispatch, both GEMMs and combine in one kernel, over NVSHMEM."""

    family = "MEGAMOE_CUTEDSL"
    providers = (limits.FLASHINFER, _NVSHMEM)
    scheduler_kind = MoESchedulerKind.FUSED_COMM
    input_requirement = MoEInputRequirement(fixed_top_k=True)
    capabilities = replace(BF16_ON_CUDA, weight_formats={"nvfp4"})

    @classmethod
    def _requirements(cls, problem: MoEProblem, deployment: MoEDeployment) -> limits.Verdicts:
        yield limits.needs_sm(deployment, limits.BLACKWELL, "FlashInfer's NVFP4 mega kernel")
        yield limits.at_most(32, problem.top_k, "top_k")

    @classmethod
    def _packing(cls, problem: MoEProblem, deployment: MoEDeployment) -> Packing:
        pairing = interleave_halves(16)
        stored = both_gemms("weight", gate_up("weight", problem), pairing=pairing)
        scales = gate_up("weight_scale", problem)
        stored |= both_gemms("scale", scales, SWIZZLE_128X4, pairing=pairing)
        return Packing(
            hidden_multiple=128,
            width_multiple=64,
            stored=stored,
            derive=weight_only_alphas,
            check=partial(check_weight_scales, suffix="weight_scale_2"),
        )

    def run_moe(self, ctx: MoERunContext) -> Tensor:
        from flashinfer import moe_ep

        ctx = distinct_choices(ctx)
        tensors = moe_ep.MoEEpTensors(
            hidden_states=self.quant_method.pad_rows(ctx.x),
            topk_ids=ctx.slot_ids,
            topk_weights=ctx.weights,
            fc1_alpha=self.weights["alpha1"],
            fc2_alpha=self.weights["alpha2"],
        )
        layer = self._layer
        with WORKSPACE.use(ctx.x.device):
            y = layer.forward(tensors)
        return self.quant_method.trim_rows(y, ctx)

    @cached_property
    def _layer(self) -> Any:
        """Built by all ranks together, in their first call, which no graph can capture.

        A layer that tunes itself cannot share its exchange buffers, so one is built only to tune.
        """
        from flashinfer import autotune

        setup = self.setup
        shapes = (self.weights["weight1"].shape, setup.problem.top_k, max_tokens_per_rank(setup))
        key = (exchange_group(setup), setup.device, *shapes)
        if key in _tuned_knobs:
            return self._build_layer(_tuned_knobs[key])
        tuner = self._build_layer("auto")
        with tuning_mode(autotune, setup.device), WORKSPACE.use(setup.device):
            tuner.warmup()
        _tuned_knobs[key] = tuner.get_tuned_knobs()
        layer = self._build_layer(_tuned_knobs[key])
        tuner.destroy()  # only now, since the last layer to go shuts NVSHMEM down
        return layer

    def _build_layer(self, knobs: dict[str, Any] | str) -> Any:
        """It holds views of `weights`."""
        from flashinfer import moe_ep

        setup, weights, group = self.setup, self.weights, exchange_group(self.setup)
        return moe_ep.MoEEpMegaLayer(
            bootstrap=moe_ep.BootstrapConfig(
                world_size=group.size(),
                rank=group.rank(),
                device=weights["weight1"].device.index,
                process_group=group,
            ),
            fleet_params=moe_ep.FleetParams(
                num_experts=setup.deployment.num_slots,
                max_tokens_per_rank=max_tokens_per_rank(setup),
                token_hidden_size=self.quant_method.hidden_size,
            ),
            weights=None,
            backend=moe_ep.MegaConfig(
                megakernel=moe_ep.Sm100_Bf16_Nvfp4_Bf16_Cutedsl_MegaMoeConfig(
                    intermediate_size=self.quant_method.width,
                    top_k=setup.problem.top_k,
                    knobs=knobs,
                ),
                preprocess_weights=False,
                transformed_weights=tuple(
                    (
                        weights[f"weight{gemm}"].view(torch.float4_e2m1fn_x2).mT,
                        weights[f"scale{gemm}"].flatten(1),
                    )
                    for gemm in (1, 2)
                ),
            ),
        )
