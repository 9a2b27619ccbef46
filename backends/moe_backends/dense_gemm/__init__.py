"""DenseGEMMFusedMoE: every expert on every token, as two wide products.

Shapes: T tokens, H hidden size, I expert width, K experts per token, L slots.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moe_contracts import (
    MoEDeployment,
    MoEEligibility,
    MoEInputRequirement,
    MoEProblem,
    MoERunContext,
)

from ..shared.capabilities import ANY_ACTIVATION_AND_BIAS
from ..shared.packed_unit import PackedUnit
from ..shared.packing import Packing, Stored, check_finite, gate_up
from ..shared.rearrange import TRANSPOSE
from ..shared.sorted_rows import activate


class DenseGEMMFusedMoE(PackedUnit):
    """No sort, and L / K times the arithmetic: for few tokens and small experts."""

    family = "DENSEGEMM"
    capabilities = replace(
        ANY_ACTIVATION_AND_BIAS,
        device_types={"cuda", "cpu"},
        dtypes={torch.float32, torch.float16, torch.bfloat16},
    )
    input_requirement = MoEInputRequirement(max_num_tokens=256)  # scratch is [T, L, 2I] in fp32

    @classmethod
    def can_implement(cls, problem: MoEProblem, deployment: MoEDeployment) -> MoEEligibility:
        return MoEEligibility.accept("it computes every expert for every token")

    @classmethod
    def _packing(cls, problem: MoEProblem, deployment: MoEDeployment) -> Packing:
        stored = {
            "first": Stored(gate_up("weight", problem)),
            "last": Stored(("w2.weight",), (TRANSPOSE,)),
        }
        if problem.bias:
            stored["first_bias"] = Stored(gate_up("bias", problem))
        check = partial(check_finite, keys=("w2.weight", "w2.bias"), unit=cls.__name__)
        return Packing(hidden_multiple=1, width_multiple=1, stored=stored, check=check)

    def run_moe(self, ctx: MoERunContext) -> Tensor:
        problem, first, last = self.setup.problem, self.weights["first"], self.weights["last"]
        slots = torch.arange(len(first), dtype=torch.int32, device=first.device)
        chosen = ctx.slot_ids[:, :, None] == slots  # [T, K, L]
        shares = torch.where(chosen, ctx.weights[:, :, None], 0).sum(dim=1)  # [T, L]

        projected = _product(ctx.x, first.flatten(0, 1).T).unflatten(1, first.shape[:2])
        if problem.bias:
            projected = projected + self.weights["first_bias"]
        hidden = activate(projected, problem.activation) * shares[:, :, None]
        # A share of zero would not hide an unused expert's NaN or overflow.
        hidden = torch.where(chosen.any(dim=1)[:, :, None], hidden, 0)

        y = _product(hidden.flatten(1).to(problem.dtype), last.flatten(0, 1))
        if problem.bias:
            y += shares @ self.weights["w2.bias"].float()
        return y.to(ctx.output_dtype)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In fp32 throughout. Only CUDA has a product of 16-bit operands with an fp32 result."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()
