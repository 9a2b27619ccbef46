"""A unit with fused communication: it does its own exchange, as MegaMoE's kernels do.

Tokens travel round a ring of ranks with their running sums, and each rank adds its own experts.
It gets global slot ids and the group, and is launched for every chunk, even one without rows.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import (
    MoEDeployment,
    MoEEligibility,
    MoEImplBase,
    MoEProblem,
    MoEQuantMethod,
    MoERunContext,
    MoESchedulerKind,
    MoEStaticCapability,
    PlainQuantMethod,
)


class RingMoE(MoEImplBase):
    family = "RING"
    scheduler_kind = MoESchedulerKind.FUSED_COMM
    capabilities = MoEStaticCapability(device_types={"cpu"}, supports_eplb=True, syncs_host=True)

    @classmethod
    def can_implement(cls, problem: MoEProblem, deployment: MoEDeployment) -> MoEEligibility:
        return MoEEligibility.accept()

    def _get_quant_method(self) -> MoEQuantMethod:
        return PlainQuantMethod(self.setup)

    def quantize_input(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return x, None

    def run_moe(self, ctx: MoERunContext) -> Tensor:
        x, ids, weights = ctx.x.float(), ctx.slot_ids, ctx.weights
        sums = torch.zeros_like(x)
        for _ in range(self.setup.deployment.ep_size):
            for slot in range(self.binding.slot_start, self.binding.slot_end):
                tokens, columns = (ids == slot).nonzero(as_tuple=True)
                rows = self._expert(slot - self.binding.slot_start, x[tokens])
                sums.index_add_(0, tokens, weights[tokens, columns, None] * rows)
            x, ids, weights, sums = self._pass_on(x, ids, weights, sums)
        return sums.to(ctx.output_dtype)

    def _expert(self, slot: int, rows: Tensor) -> Tensor:
        w1, w3, w2 = (self.weights[f"{name}.weight"][slot].float() for name in ("w1", "w3", "w2"))
        return F.linear(F.silu(F.linear(rows, w1)) * F.linear(rows, w3), w2)

    def _pass_on(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Send these rows to the next rank, and take over those of the one before."""
        if self.setup.group is None:
            return tensors
        count = int(self._shift(torch.tensor([len(tensors[0])]), 1))
        return tuple(self._shift(tensor, count) for tensor in tensors)

    def _shift(self, outgoing: Tensor, count: int) -> Tensor:
        group = self.setup.group
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        sent = [len(outgoing) * (peer == (rank + 1) % size) for peer in range(size)]
        received = [count * (peer == (rank - 1) % size) for peer in range(size)]
        incoming = outgoing.new_empty(count, *outgoing.shape[1:])
        dist.all_to_all_single(incoming, outgoing, received, sent, group=group)
        return incoming
