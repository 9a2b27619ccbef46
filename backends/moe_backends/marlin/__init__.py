"""vLLM's Marlin GEMM: 4-bit weights, expanded in registers, against 16-bit activations."""

from dataclasses import replace

import torch
from torch import Tensor

from moe_contracts import (
    Int4Format,
    MoEDeployment,
    MoEProblem,
    MoERejectReason,
    MoERunContext,
    Mxfp4Format,
)

from ..shared import provider_limits as limits
from ..shared.capabilities import ANY_ACTIVATION_AND_BIAS
from ..shared.choices import add_bias, expected_rows_per_slot
from ..shared.packed_unit import PackedUnit
from ..shared.sorted_rows import activate, weighted_sum
from .gemm import MarlinGemm, weight_type_id
from .weights import packing

_GROUP_SIZES = (0, 32, 64, 128)


class MarlinFusedMoE(PackedUnit):
    """Two Marlin GEMMs. Biases, the activation and the weighted sum are torch's, in fp32."""

    family = "MARLIN"
    # The op is private to vLLM, and its arguments change from one release to the next.
    providers = (
        limits.from_extra(
            "marlin", module="vllm", distribution="vllm", versions=">=0.35.0,<=0.36.0"
        ),
    )
    capabilities = replace(
        ANY_ACTIVATION_AND_BIAS,
        dtypes={torch.bfloat16, torch.float16},
        weight_formats={"int4", "int_zero_point", "nvfp4", "mxfp4"},
        nondeterministic=True,  # atomics order the rows, and a row's tile decides how K is split
    )
    _packing = staticmethod(packing)

    @classmethod
    def _requirements(cls, problem: MoEProblem, deployment: MoEDeployment) -> limits.Verdicts:
        weight_format = problem.weight_format
        yield limits.needs_sm(deployment, (80, 86, 87, 89, 90, 100, 103, 120, 121), "Marlin")
        if isinstance(weight_format, Mxfp4Format):
            yield limits.needs_bf16(problem, "the MXFP4 kernel")
        yield limits.at_most(992, deployment.num_local_slots, "the number of slots on one rank")
        if isinstance(weight_format, Int4Format):
            yield limits.require(
                weight_format.group_size in _GROUP_SIZES,
                MoERejectReason.QUANT_UNSUPPORTED,
                f"Marlin's groups are 32, 64, 128 or a whole row, got {weight_format.group_size}",
            )

    def run_moe(self, ctx: MoERunContext) -> Tensor:
        problem, weights, ids = self.setup.problem, self.weights, ctx.slot_ids
        rows_per_slot = expected_rows_per_slot(self.setup, ids)
        gemm = MarlinGemm(ctx, weights, weight_type_id(problem.weight_format), rows_per_slot)
        projected = gemm.multiply(self.quant_method.pad_rows(ctx.x), 1)
        if (rest := weights.get("rest1")) is not None:
            halves = projected.unflatten(2, (rest.shape[1], -1))
            projected = (halves * rest[ids][..., None]).flatten(2)
        activated = activate(add_bias(projected, weights.get("bias1"), ids), problem.activation)
        outputs = gemm.multiply(activated.flatten(0, 1).to(problem.dtype), 2)
        y = weighted_sum(add_bias(outputs, weights.get("bias2"), ids), ctx)
        return self.quant_method.trim_rows(y, ctx)
