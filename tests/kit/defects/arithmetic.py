"""Wrong sums, activations and sizes."""

import math
from dataclasses import replace

import torch.nn.functional as F

from moe_contracts import (
    ActivationType,
    MoEImplBase,
)
from tests.kit.sound import Steps

from .register import WRONG, caught_by


@caught_by("values", WRONG)
class SwappedHalves(Steps, MoEImplBase):
    def activate(self, gate, up):
        return super().activate(gate, up) if up is None else super().activate(up, gate)


@caught_by("values", WRONG, dtype="")
class DownBiasOutsideTheWeight(Steps, MoEImplBase):
    def weighted_rows(self, ctx):
        rows = super().weighted_rows(ctx)
        if self.setup.problem.bias:
            rows += (1 - ctx.weights[..., None]) * self.weights["w2.bias"][ctx.slot_ids]
        return rows


@caught_by("values", WRONG, dtype="fp32")
class Tf32Products(Steps, MoEImplBase):
    def matrix(self, slot, name):
        return super().matrix(slot, name).half().float()


@caught_by("exact", "must be exactly")
class SumsInTheOutputDtype(Steps, MoEImplBase):
    def run_moe(self, ctx):
        return sum(self.weighted_rows(ctx).to(ctx.output_dtype).unbind(1))


@caught_by("activations", WRONG)
class IgnoredClamp(Steps, MoEImplBase):
    def activate(self, gate, up):
        if self.setup.problem.activation.kind is ActivationType.Swiglu:
            return F.silu(gate) * up
        return super().activate(gate, up)


@caught_by("activations", WRONG)
class GateClampedFromBelowToo(Steps, MoEImplBase):
    def activate(self, gate, up):
        return super().activate(gate.clamp(min=-self.setup.problem.activation.constants.limit), up)


@caught_by("activations", WRONG, dtype="fp32")
class TanhFormForGelu(Steps, MoEImplBase):
    def activate(self, gate, up):
        if self.setup.problem.activation.kind is ActivationType.Geglu:
            return F.gelu(gate, approximate="tanh") * up
        return super().activate(gate, up)


@caught_by("activations", "is nan")
class OverflowingSigmoid(Steps, MoEImplBase):
    def activate(self, gate, up):
        if self.setup.problem.activation.kind is ActivationType.Silu:
            return gate * gate.exp() / (1 + gate.exp())
        return super().activate(gate, up)


@caught_by("shapes", WRONG)
class DroppedLastColumns(Steps, MoEImplBase):
    def matrix(self, slot, name):
        matrix = super().matrix(slot, name).clone()
        matrix[:, matrix.shape[1] // 16 * 16 :] = 0
        return matrix


@caught_by("shapes", WRONG)
class ExpertIdsInOneByte(Steps, MoEImplBase):
    def expert(self, rows, slot):
        return super().expert(rows, slot % 256)


@caught_by("tiles", WRONG)
class FixedCapacity(Steps, MoEImplBase):
    def choices(self, ctx, slot):
        return tuple(indices[:128] for indices in super().choices(ctx, slot))


@caught_by("ids", WRONG)
class DroppedRepeatedId(Steps, MoEImplBase):
    def choices(self, ctx, slot):
        tokens = (ctx.slot_ids == slot).any(1).nonzero()[:, 0]
        return tokens, (ctx.slot_ids[tokens] == slot).int().argmax(1)


@caught_by("ids", "is nan")
class MaskingByMultiplication(Steps, MoEImplBase):
    def run_moe(self, ctx):
        weights = ctx.weights * (ctx.slot_ids >= 0)
        return super().run_moe(replace(ctx, slot_ids=ctx.slot_ids.clamp(min=0), weights=weights))


@caught_by("options", "expected torch.float")
class IgnoredOutputDtype(Steps, MoEImplBase):
    def run_moe(self, ctx):
        return super().run_moe(replace(ctx, output_dtype=ctx.x.dtype))


@caught_by("unfinalized", "Error")
class AssumedTopK(Steps, MoEImplBase):
    def run_moe(self, ctx):
        return super().run_moe(replace(ctx, weights=ctx.weights.view(-1, self.setup.problem.top_k)))


@caught_by("capacity", WRONG)
class PairIndexIn16Bits(Steps, MoEImplBase):
    def choices(self, ctx, slot):
        tokens, columns = super().choices(ctx, slot)
        pairs = (tokens * ctx.slot_ids.shape[1] + columns) % 2**16
        return pairs // ctx.slot_ids.shape[1], pairs % ctx.slot_ids.shape[1]


@caught_by("capacity", "Error")
class WorkspaceForFewRows(Steps, MoEImplBase):
    def new_rows(self, ctx):
        return super().new_rows(ctx)[:4096]


@caught_by("share", WRONG)
class ReadsTheUnshardedWidth(Steps, MoEImplBase):
    """Right on one rank."""

    def activate(self, gate, up):
        share = gate.shape[1] / self.setup.problem.intermediate_size
        return super().activate(gate, up) * math.sqrt(share)
