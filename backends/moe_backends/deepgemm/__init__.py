"""DeepGEMM's grouped GEMMs, in bf16 and in FP8 with 128 x 128 blocks."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from moe_contracts import Fp8BlockFormat, MoEDeployment, MoEProblem, MoERunContext

from ..shared import provider_limits as limits
from ..shared.capabilities import ANY_ACTIVATION_AND_BIAS
from ..shared.choices import add_bias, distinct_choices, expected_rows_per_slot
from ..shared.fp8_rows import quantize_rows
from ..shared.packed_unit import PackedUnit
from ..shared.sorted_rows import activate, weighted_sum
from .grouped import ContiguousGroups, Groups, MaskedGroups, fits_masked_layout
from .scales import BLOCK, packing, quantize_rows_ue8m0


class DeepGemmFusedMoE(PackedUnit):
    """Two grouped GEMMs: masked for decoding, contiguous for more tokens than a mask holds."""

    family = "DEEPGEMM"
    providers = (limits.DEEP_GEMM,)
    capabilities = replace(ANY_ACTIVATION_AND_BIAS, weight_formats={"unquantized", "fp8_block"})
    _packing = staticmethod(packing)

    @classmethod
    def _requirements(cls, problem: MoEProblem, deployment: MoEDeployment) -> limits.Verdicts:
        yield limits.needs_sm(deployment, (90, *limits.BLACKWELL), "DeepGEMM")
        if isinstance(problem.weight_format, Fp8BlockFormat):
            yield limits.needs_128_blocks(problem.weight_format)
            yield limits.quantizes_to(problem, "fp8")

    def quantize_input(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._quantize(self.quant_method.pad_rows(x))

    def run_moe(self, ctx: MoERunContext) -> Tensor:
        num_slots = self.setup.deployment.num_local_slots
        expected_rows = math.ceil(expected_rows_per_slot(self.setup, ctx.slot_ids))
        groups: Groups
        if fits_masked_layout(len(ctx.x)):
            ctx = distinct_choices(ctx)  # so that no slot gets more rows than there are tokens
            groups = MaskedGroups(ctx.slot_ids, num_slots, expected_rows)
        else:
            groups = ContiguousGroups(ctx.slot_ids, num_slots, expected_rows)

        x_sf = None if ctx.x_sf is None else ctx.x_sf[:, None]
        projected = groups.multiply(ctx.x[:, None], x_sf, *self._matrix(1))
        projected = add_bias(projected, self.weights.get("bias1"), ctx.slot_ids)
        activated = activate(projected, self.setup.problem.activation)
        rows, scales = self._quantize(activated.flatten(0, 1))
        scales = None if scales is None else scales.unflatten(0, ctx.slot_ids.shape)
        outputs = groups.multiply(rows.unflatten(0, ctx.slot_ids.shape), scales, *self._matrix(2))
        outputs = add_bias(outputs, self.weights.get("bias2"), ctx.slot_ids)
        return self.quant_method.trim_rows(weighted_sum(outputs, ctx), ctx)

    def _quantize(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.setup.activation_format is None:
            return rows.to(torch.bfloat16), None
        if self.setup.deployment.env.sm in limits.BLACKWELL:
            return quantize_rows_ue8m0(rows)
        return quantize_rows(rows, BLOCK)

    def _matrix(self, gemm: int) -> tuple[Tensor, Tensor | None]:
        exponents = self.weights.get(f"exponents{gemm}")
        scales = self.weights.get(f"scale{gemm}") if exponents is None else exponents.mT
        return self.weights[f"weight{gemm}"], scales
