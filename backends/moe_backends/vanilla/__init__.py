"""The reference unit: the layer's definition, in plain torch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import (
    ANY_WEIGHT_FORMAT,
    ActivationType,
    MoEBorrowedWeights,
    MoEDeployment,
    MoEEligibility,
    MoEImplBase,
    MoEProblem,
    MoEQuantMethod,
    MoERunContext,
    MoEStaticCapability,
    PlainQuantMethod,
    projection_tensors,
)

# (slot, "w1" | "w3" | "w2") -> that projection's matrix and bias
_Projection = Callable[[int, str], tuple[Tensor, Tensor | None]]


class VanillaMoE(MoEImplBase):
    """Plain torch in fp32, one expert at a time, on any device and in any format."""

    family = "VANILLA"
    auto_priority = 0
    capabilities = MoEStaticCapability(
        weight_formats={ANY_WEIGHT_FORMAT, "mixed"},
        activations=set(ActivationType),
        supports_activation_clamp=True,
        supports_bias=True,
        supports_eplb=True,
        supports_backward=True,
        supports_borrowed_weights=True,
        syncs_host=True,
    )

    @classmethod
    def can_implement(cls, problem: MoEProblem, deployment: MoEDeployment) -> MoEEligibility:
        return MoEEligibility.accept()

    def _get_quant_method(self) -> MoEQuantMethod:
        return PlainQuantMethod(self.setup)

    def quantize_input(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return x, None

    def run_moe(self, ctx: MoERunContext) -> Tensor:
        problem = self.setup.problem

        def projection(slot: int, name: str) -> tuple[Tensor, Tensor | None]:
            tensors = {k: t[slot] for k, t in projection_tensors(self.weights, name).items()}
            return problem.weight_format.of(name).dequantize(tensors), tensors.get("bias")

        return _weighted_sum_of_experts(problem, projection, ctx)

    @classmethod
    def run_borrowed(
        cls, problem: MoEProblem, weights: MoEBorrowedWeights, ctx: MoERunContext
    ) -> Tensor:
        stacks = {"w1": (weights.w1, weights.b1), "w2": (weights.w2, weights.b2)}
        if weights.w3 is not None:
            stacks["w3"] = (weights.w3, weights.b3)

        def projection(slot: int, name: str) -> tuple[Tensor, Tensor | None]:
            matrices, biases = stacks[name]
            return matrices[slot].float(), None if biases is None else biases[slot]

        return _weighted_sum_of_experts(problem, projection, ctx)


def _weighted_sum_of_experts(
    problem: MoEProblem, projection: _Projection, ctx: MoERunContext
) -> Tensor:
    def linear(rows: Tensor, slot: int, name: str) -> Tensor:
        matrix, bias = projection(slot, name)
        return F.linear(rows, matrix, None if bias is None else bias.float())

    y = torch.zeros_like(ctx.x, dtype=torch.float32)
    # In the order of first use, so that it does not matter which slot holds which expert.
    for slot in dict.fromkeys(ctx.slot_ids[ctx.slot_ids >= 0].tolist()):
        chosen = ctx.slot_ids == slot
        tokens = chosen.any(dim=1).nonzero()[:, 0]
        # A token may name a slot twice. Adding its weights first keeps the sum in a fixed order.
        weight = torch.where(chosen, ctx.weights, 0)[tokens].sum(dim=1, keepdim=True)
        rows = ctx.x[tokens].float()
        up = linear(rows, slot, "w3") if problem.activation.is_gated else None
        hidden = problem.activation.apply(linear(rows, slot, "w1"), up)
        y.index_add_(0, tokens, weight * linear(hidden, slot, "w2"))
    return y.to(ctx.output_dtype)
