"""Leaks between rows, experts, calls and threads."""

import itertools
import time
from dataclasses import replace
from typing import ClassVar

import torch

from moe_contracts import (
    MoEImplBase,
)
from tests.kit.sound import Steps

from .register import caught_by


@caught_by("bad_rows", "is nan")
class CombinesByAMatrixProduct(Steps, MoEImplBase):
    def run_moe(self, ctx):
        rows = self.weighted_rows(ctx).sum(1)
        return (torch.eye(len(rows)) @ rows).to(ctx.output_dtype)


@caught_by("unused_experts", "is nan")
class ZeroWeightsForUnusedExperts(Steps, MoEImplBase):
    def run_moe(self, ctx):
        y = 0
        for slot in range(self.setup.deployment.num_local_slots):
            weight = torch.where(ctx.slot_ids == slot, ctx.weights, 0).sum(1, keepdim=True)
            y = y + weight * self.expert(ctx.x.float(), slot)
        return y.to(ctx.output_dtype)


@caught_by("scratch", "NaN in all scratch memory")
class UnwrittenRows(Steps, MoEImplBase):
    def new_rows(self, ctx):
        return torch.empty(*ctx.slot_ids.shape, ctx.x.shape[1]) * 0


@caught_by("scratch", "NaN in all scratch memory")
class StaleWorkspace(Steps, MoEImplBase):
    def __init__(self, setup):
        super().__init__(setup)
        self.workspace = torch.zeros(256, setup.problem.top_k, setup.problem.hidden_size)

    def new_rows(self, ctx):
        return self.workspace[: len(ctx.x), : ctx.slot_ids.shape[1]].mul_(0)


@caught_by("scratch", "wrote outside")
class StoresPastTheEnd(Steps, MoEImplBase):
    def new_rows(self, ctx):
        rows = super().new_rows(ctx)
        # A raw kernel would not ask; torch lets this write only where the storage goes on.
        if rows.untyped_storage().nbytes() > rows.nbytes:
            rows.as_strided((rows.numel() + 1,), (1,)).zero_()
        return rows


@caught_by("aliasing", "wrote to its input x")
class WritesIntoItsInput(Steps, MoEImplBase):
    def run_moe(self, ctx):
        return ctx.x.copy_(super().run_moe(ctx))


@caught_by("aliasing", "changed an earlier result")
class ReusedOutput(Steps, MoEImplBase):
    outputs: ClassVar = {}

    def run_moe(self, ctx):
        y = super().run_moe(ctx)
        return self.outputs.setdefault((y.shape, y.dtype), y).copy_(y)


@caught_by("determinism", "other bits", dtype="fp32")
class SumsInOrderOfArrival(Steps, MoEImplBase):
    calls = itertools.count()

    def run_moe(self, ctx):
        return sum(self.weighted_rows(ctx).roll(next(self.calls), 1).unbind(1))


@caught_by("threads", "")
class ScratchSharedByThreads(Steps, MoEImplBase):
    def run_moe(self, ctx):
        self.rows = self.weighted_rows(ctx)
        time.sleep(0.002)  # a kernel releases the GIL
        return self.rows.sum(1).to(ctx.output_dtype)


@caught_by("batch_invariance", "other bits", dtype="fp32")
class OtherOrderForOneToken(Steps, MoEImplBase):
    capabilities = replace(Steps.capabilities, batch_invariant=True)

    def run_moe(self, ctx):
        rows = self.weighted_rows(ctx)
        return sum((rows.flip(1) if len(rows) == 1 else rows).unbind(1))
