"""CutlassFusedMoE: CUTLASS's grouped GEMM as torch ships it, between our sort and our sum."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import (
    MoEDeployment,
    MoEEligibility,
    MoEProblem,
    MoEProvider,
    MoERejectReason,
    MoERunContext,
    UnquantizedFormat,
)

from ..shared import provider_limits as limits
from ..shared.capabilities import ANY_ACTIVATION_AND_BIAS
from ..shared.fp8_rows import quantize_rows
from ..shared.packed_unit import PackedUnit
from ..shared.packing import Packing, Tensors, gate_up, weights_and_biases
from ..shared.sorted_rows import SortedRows, activate, combine, sort_by_slot

_MOST_GROUPS = 1023
_ALIGNMENT_BYTES = 16


class CutlassFusedMoE(PackedUnit):
    """torch's grouped GEMM: bf16 on SM90 and SM100, and FP8 with row scales on SM90."""

    family = "CUTLASS"
    auto_priority = 50
    providers = (MoEProvider(module="torch", versions=">=2.10", install="pip install -U torch"),)
    capabilities = replace(
        ANY_ACTIVATION_AND_BIAS,
        device_types={"cuda", "cpu"},
        dtypes={torch.float32, torch.float16, torch.bfloat16},
        weight_formats={"unquantized", "fp8_tensor", "fp8_channel"},
    )

    @classmethod
    def can_implement(cls, problem: MoEProblem, deployment: MoEDeployment) -> MoEEligibility:
        verdict = super().can_implement(problem, deployment)
        if not verdict or deployment.env.device_type != "cpu":
            return verdict
        notes = ("on the CPU, torch loops over the experts without CUTLASS", verdict.detail)
        return MoEEligibility.accept("; ".join(filter(None, notes)), by_name_only=True)

    @classmethod
    def _requirements(cls, problem: MoEProblem, deployment: MoEDeployment) -> limits.Verdicts:
        is_fp8 = _is_fp8(problem)
        if deployment.env.device_type == "cpu":
            detail = "torch has no scaled grouped GEMM on the CPU"
            yield limits.require(not is_fp8, MoERejectReason.QUANT_UNSUPPORTED, detail)
            return
        # Outside these limits torch reads the offsets back and loops, which no graph can capture.
        kernel = f"torch's CUTLASS {'FP8 ' if is_fp8 else ''}grouped GEMM"
        yield limits.needs_sm(deployment, (90,) if is_fp8 else (90, *limits.BLACKWELL), kernel)
        yield limits.needs_bf16(problem, kernel)
        if is_fp8:
            yield limits.quantizes_to(problem, "fp8")
        yield limits.at_most(_MOST_GROUPS, deployment.num_local_slots, "the experts on a rank")

    @classmethod
    def _packing(cls, problem: MoEProblem, deployment: MoEDeployment) -> Packing:
        def row_scales(expert: Tensors) -> dict[str, Tensor]:
            """Gate and up keep their own scales, even where each has only one."""

            def of(*keys: str) -> Tensor:
                return torch.cat([expert[f"{key}_scale"].expand(len(expert[key])) for key in keys])

            return {"scale1": of(*gate_up("weight", problem)), "scale2": of("w2.weight")}

        multiple = _ALIGNMENT_BYTES // (1 if _is_fp8(problem) else problem.dtype.itemsize)
        return Packing(
            hidden_multiple=multiple,
            width_multiple=multiple,
            stored=weights_and_biases(problem, gate_up),
            derive=row_scales if _is_fp8(problem) else lambda expert: {},
        )

    def quantize_input(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return quantize_rows(x) if _is_fp8(self.setup.problem) else (x, None)

    def run_moe(self, ctx: MoERunContext) -> Tensor:
        problem = self.setup.problem
        # Each expert's row scales are read from an address of their own, so keep those aligned.
        align = 1 if ctx.x_sf is None else _ALIGNMENT_BYTES
        rows = sort_by_slot(ctx.slot_ids, self.setup.deployment.num_local_slots, align=align)
        if ctx.x_sf is None:
            projected = self._project("1", rows, self.quant_method.pad_rows(ctx.x)[rows.tokens])
            hidden = activate(projected, problem.activation)
            outputs = self._project("2", rows, hidden.to(problem.dtype))
        else:
            codes = self.quant_method.pad_rows(ctx.x.view(torch.uint8))[rows.tokens]
            projected = self._project("1", rows, codes.view(ctx.x.dtype), ctx.x_sf[rows.tokens])
            hidden = activate(projected, problem.activation)
            outputs = self._project("2", rows, *quantize_rows(hidden))
        return combine(outputs[:, : problem.hidden_size], rows, ctx)

    def _project(
        self, stage: str, rows: SortedRows, inputs: Tensor, scales: Tensor | None = None
    ) -> Tensor:
        """Output rows past the last expert's are uninitialized, and `combine` skips them."""
        matrices = self.weights[f"weight{stage}"].mT
        if scales is None:
            outputs = F.grouped_mm(inputs, matrices, offs=rows.ends)
        else:
            outputs = torch._scaled_grouped_mm(
                inputs,
                matrices,
                scales.flatten(),
                self.weights[f"scale{stage}"],
                offs=rows.ends,
                out_dtype=torch.bfloat16,
            )
        if self.setup.problem.bias:
            return outputs.float() + self.weights[f"bias{stage}"][rows.slots]
        return outputs


def _is_fp8(problem: MoEProblem) -> bool:
    return not isinstance(problem.weight_format, UnquantizedFormat)
