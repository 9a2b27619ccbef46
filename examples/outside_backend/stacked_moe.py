"""An execution unit with its own packing. Shapes: T tokens, H hidden, I width, K choices."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

import moe_contracts as mc


class StackedPacking(mc.MoEQuantMethod):
    """Gate and up side by side and input-major, so that one product gives both."""

    def layout(self) -> dict[str, mc.TensorSpec]:
        hidden, dtype = self.setup.problem.hidden_size, self.setup.problem.dtype
        width = self.setup.deployment.local_intermediate_size  # this rank's share of I
        return {
            "gate_up": mc.TensorSpec(shape=(hidden, 2 * width), dtype=dtype),
            "down": mc.TensorSpec(shape=(width, hidden), dtype=dtype),
        }

    def pack(self, canonical: Mapping[str, Tensor]) -> dict[str, Tensor]:
        gate_up = torch.cat((canonical["w1.weight"], canonical["w3.weight"]))
        return {"gate_up": gate_up.T, "down": canonical["w2.weight"].T}

    def unpack(self, packed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        gate, up = packed["gate_up"].T.chunk(2)
        return {"w1.weight": gate, "w3.weight": up, "w2.weight": packed["down"].T}


class StackedMoE(mc.MoEImplBase):
    family = "STACKED"
    # The defaults declare unquantized SwiGLU without biases. All else is refused for this unit.
    capabilities = mc.MoEStaticCapability(supports_eplb=True, syncs_host=True)

    @classmethod
    def can_implement(
        cls, problem: mc.MoEProblem, deployment: mc.MoEDeployment
    ) -> mc.MoEEligibility:
        if problem.hidden_size % 8:
            detail = f"it needs a hidden size that divides by 8, not {problem.hidden_size}"
            return mc.MoEEligibility.refuse(mc.MoERejectReason.SHAPE_UNALIGNED, detail)
        return mc.MoEEligibility.accept()

    def _get_quant_method(self) -> mc.MoEQuantMethod:
        return StackedPacking(self.setup)

    def quantize_input(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return x, None

    def run_moe(self, ctx: mc.MoERunContext) -> Tensor:
        # Rows whose id is -1 stay zero. Their weights may be NaN, so they are never read.
        rows_TKH = ctx.x.new_zeros((*ctx.slot_ids.shape, ctx.x.shape[1]), dtype=torch.float32)
        for slot in ctx.slot_ids[ctx.slot_ids >= 0].unique().tolist():
            tokens, choices = (ctx.slot_ids == slot).nonzero(as_tuple=True)
            gate, up = (ctx.x[tokens].float() @ self.weights["gate_up"][slot].float()).chunk(2, 1)
            output = (F.silu(gate) * up) @ self.weights["down"][slot].float()
            rows_TKH[tokens, choices] = ctx.weights[tokens, choices, None] * output
        return rows_TKH.sum(dim=1).to(ctx.output_dtype)
