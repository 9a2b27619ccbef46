"""TensorRT-LLM's own CUTLASS op, in bf16, fp16 and FP8 with one scale for each matrix."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moe_contracts import Fp8TensorFormat, MoEDeployment, MoEProblem, MoERunContext, MoEUnitSetup
from moe_contracts.formats.fp8 import round_to_fp8

from ..shared import provider_limits as limits
from ..shared.autotuning import Autotuner
from ..shared.capabilities import SWIGLU_AND_BIAS
from ..shared.choices import choice_spread, distinct_choices
from ..shared.expert_scales import (
    check_static_scales,
    static_scales,
    swiglu_constants,
    up_to_gate_ratio,
)
from ..shared.packed_unit import PackedUnit
from ..shared.packing import Packing, Tensors, up_gate, weights_and_biases
from ..shared.sorted_rows import weighted_sum

_FP8_SMS = (89, 90, 100, 103, 120, 121)
_MAX_FP16_RATIO = 16


class TrtllmCutlassFusedMoE(PackedUnit):
    """Sort, both grouped GEMMs and the weighted sum in one call to torch.ops.trtllm.fused_moe."""

    family = "CUTLASS"
    providers = (
        limits.from_extra(
            "trtllm", module="tensorrt_llm", distribution="tensorrt-llm", versions="==1.2.1"
        ),
    )
    capabilities = replace(
        SWIGLU_AND_BIAS,
        dtypes={torch.bfloat16, torch.float16},
        weight_formats={"unquantized", "fp8_tensor"},
    )

    def __init__(self, setup: MoEUnitSetup) -> None:
        super().__init__(setup)
        self._autotuner = Autotuner()

    @classmethod
    def _requirements(cls, problem: MoEProblem, deployment: MoEDeployment) -> limits.Verdicts:
        if isinstance(problem.weight_format, Fp8TensorFormat):
            yield limits.needs_sm(deployment, _FP8_SMS, "the FP8 kernel")
            yield limits.quantizes_to(problem, "fp8")
            yield limits.needs_no_bias(problem)
            yield limits.needs_linear_up(problem)
        else:
            yield limits.needs_sm(deployment, (80, 86, *_FP8_SMS), "TensorRT-LLM")

    @classmethod
    def _packing(cls, problem: MoEProblem, deployment: MoEDeployment) -> Packing:
        stored = weights_and_biases(problem, up_gate)
        packing = Packing(hidden_multiple=64, width_multiple=64, stored=stored)
        if not isinstance(problem.weight_format, Fp8TensorFormat):
            return replace(packing, derive=partial(swiglu_constants, problem=problem))
        return replace(
            packing,
            derive=partial(static_scales, suffix="weight_scale"),
            check=partial(_check_fp8, dtype=problem.dtype),
        )

    def run_moe(self, ctx: MoERunContext) -> Tensor:
        from tensorrt_llm._torch.autotuner import autotune  # also registers torch.ops.trtllm

        self._autotuner.tune_once(ctx, autotune, lambda: self._run(ctx))
        return self._run(ctx)

    def _run(self, ctx: MoERunContext) -> Tensor:
        x = self.quant_method.pad_rows(ctx.x)
        if self.setup.activation_format is None:
            y = self._fused_moe(replace(distinct_choices(ctx), x=x), [], rows_per_token=1)
        else:
            y = self._run_fp8(x, ctx)
        return self.quant_method.trim_rows(y, ctx)

    def _run_fp8(self, x: Tensor, ctx: MoERunContext) -> Tensor:
        # The op takes quantized rows. Making each choice a token of its own lets it
        # have its expert's scale, rather than a maximum over whichever experts are on this rank.
        weights, ids = self.weights, ctx.slot_ids
        codes = round_to_fp8(x[:, None] * weights["inverse_step1"][ids][..., None]).flatten(0, 1)
        ones = ctx.weights.new_ones(len(codes), 1)
        choices = replace(ctx, x=codes, slot_ids=ids.reshape(-1, 1), weights=ones)
        # The last scale is read only for LoRA.
        scales = [weights["alpha1"], weights["inverse_step2"], weights["alpha2"], ones[0, 0]]
        outputs = self._fused_moe(choices, scales, rows_per_token=self.setup.problem.top_k)
        return weighted_sum(outputs.unflatten(0, ids.shape), ctx)

    def _fused_moe(
        self, ctx: MoERunContext, quant_scales: list[Tensor], *, rows_per_token: int
    ) -> Tensor:
        weights = self.weights
        outputs: list[Tensor] = torch.ops.trtllm.fused_moe(
            input=ctx.x,
            token_selected_experts=ctx.slot_ids,
            token_final_scales=ctx.weights,
            fc1_expert_weights=weights["weight1"],
            fc1_expert_biases=weights.get("bias1"),
            fc2_expert_weights=weights["weight2"],
            fc2_expert_biases=weights.get("bias2"),
            output_dtype=self.setup.problem.dtype,
            quant_scales=quant_scales,
            swiglu_alpha=weights.get("swiglu_alpha"),
            swiglu_beta=weights.get("swiglu_beta"),
            swiglu_limit=weights.get("swiglu_limit"),
            # It picks tiles for 1 / ep_size of the ids. Ours are local, so we pose as rank 0.
            ep_size=choice_spread(self.setup),
            use_fused_finalize=False,  # the fused one adds 16-bit values in any order
            tune_max_num_tokens=self.setup.deployment.max_num_tokens * rows_per_token,
        )
        return outputs[0]


def _check_fp8(expert: Tensors, dtype: torch.dtype) -> None:
    check_static_scales(expert, "weight_scale")
    # Between the GEMMs, up is held in the layer's dtype at the gate's scale.
    ratio = up_to_gate_ratio(expert, "weight_scale")
    if dtype == torch.float16 and torch.maximum(ratio, 1 / ratio) > _MAX_FP16_RATIO:
        raise ValueError(
            f"w3.weight_scale is {ratio.item():.3g} times w1.weight_scale, which could leave the "
            "range of float16 in this backend. Use bfloat16"
        )
