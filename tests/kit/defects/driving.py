"""Defects that show only in one way of calling a unit."""

from dataclasses import replace
from typing import ClassVar

import torch.nn.functional as F

from moe_contracts import (
    ActivationType,
    MoEImplBase,
    SwigluActivation,
)
from tests.kit.sound import Steps

from .register import WRONG, caught_by


@caught_by("contract", "a compiler is told")
class PaddedOutputRows(Steps, MoEImplBase):
    def run_moe(self, ctx):
        return F.pad(super().run_moe(ctx), (0, 8))[:, :-8]


@caught_by("inputs", WRONG)
class IgnoredStorageOffset(Steps, MoEImplBase):
    def widen(self, ctx):
        return ctx.x.as_strided(ctx.x.shape, ctx.x.stride(), 0).float()


@caught_by("borrowed", WRONG)
class AssumedStride(Steps, MoEImplBase):
    @classmethod
    def borrowed_matrix(cls, stack, expert):
        return stack[expert].as_strided(stack.shape[1:], (stack.shape[2], 1)).float()


@caught_by("borrowed", WRONG)
class OffsetsIn32Bits(Steps, MoEImplBase):
    @classmethod
    def borrowed_matrix(cls, stack, expert):
        offset = (stack.storage_offset() + expert * stack.stride(0)) % 2**31
        return stack.as_strided(stack.shape[1:], stack.stride()[1:], offset).float()


@caught_by("borrowed", "after the weights changed in place")
class CachesBorrowedWeights(Steps, MoEImplBase):
    copies: ClassVar = {}

    @classmethod
    def borrowed_matrix(cls, stack, expert):
        return cls.copies.setdefault((stack, expert), stack[expert].float())


@caught_by("tuning", WRONG)
class OneBadTileChoice(Steps, MoEImplBase):
    @classmethod
    def tuning_choices(cls, problem, deployment):
        return ("rows=1024,warps=8", "rows=64,warps=4")

    def choices(self, ctx, slot):
        is_short = self.setup.tuned_choice(len(ctx.x)) == "rows=64,warps=4"
        return tuple(indices[: 64 if is_short else None] for indices in super().choices(ctx, slot))


@caught_by("backward", "slopes")
class NoGradientThroughTheGate(Steps, MoEImplBase):
    def activate(self, gate, up):
        return super().activate(gate.detach(), up)


@caught_by("backward", "cut off from autograd")
class ClaimsABackward(Steps, MoEImplBase):
    def run_moe(self, ctx):
        return super().run_moe(ctx).detach()


@caught_by("borrowed", WRONG)
class BorrowsWithOneGating(Steps, MoEImplBase):
    @classmethod
    def run_borrowed(cls, problem, weights, ctx):
        if problem.activation.kind is ActivationType.Geglu:
            problem = replace(problem, activation=SwigluActivation())
        return super().run_borrowed(problem, weights, ctx)


@caught_by("backward", "slopes", "unquantized int8")
class NoGradientInOneKernel(Steps, MoEImplBase):
    def widen(self, ctx):
        x = super().widen(ctx)
        return x if self.setup.problem.weight_format.name == "unquantized" else x.detach() + 0 * x


@caught_by("share", WRONG)
class TakesIdsForGlobal(Steps, MoEImplBase):
    def choices(self, ctx, slot):
        return super().choices(ctx, slot + self.binding.slot_start)
