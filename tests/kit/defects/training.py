"""Wrong products for a backward pass, and wrong adapters."""

from dataclasses import replace

import torch

from moe_contracts import MoEImplBase
from tests.kit.sound import TrainingSteps

from .register import WRONG, caught_by


@caught_by("backward", "slopes")
class TakesTheGateForUpOnTheWayBack(TrainingSteps, MoEImplBase):
    def product(self, rows, slot, name, transposed):
        return super().product(
            rows, slot, "w1" if transposed and name == "w3" else name, transposed
        )


@caught_by("backward", "slopes")
class GivesTheRoutingWeightsNoGradient(TrainingSteps, MoEImplBase):
    @torch.enable_grad()
    def run_backward(self, ctx, dy):
        x = ctx.x.float().requires_grad_()
        y = self.run_moe(replace(ctx, x=x))
        return torch.autograd.grad(y, x, dy.float())[0], torch.zeros_like(ctx.weights)


@caught_by("products", "w1: ")
class LeavesOutTheBias(TrainingSteps, MoEImplBase):
    def product(self, rows, slot, name, transposed):
        matrix = self.matrix(slot, name)
        return rows @ (matrix if transposed else matrix.T)


@caught_by("products", "transposed", "int4")
class ForgetsTheScalesWhenTransposed(TrainingSteps, MoEImplBase):
    def product(self, rows, slot, name, transposed):
        tensors = self.tensors(slot, name)
        tensors["weight_scale"] = tensors["weight_scale"].abs()
        wrong = self.setup.problem.weight_format.dequantize(tensors)
        return rows @ wrong if transposed else self.linear(rows, slot, name)


@caught_by("products", WRONG)
class TakesTheSlotsToBeInOrder(TrainingSteps, MoEImplBase):
    def bind_products(self):
        multiply = super().bind_products()
        return lambda name, x, counts, back: multiply(name, x, dict(sorted(counts.items())), back)


@caught_by("adapters", "with adapters: ")
class GivesTokensWithoutAnAdapterTheLast(TrainingSteps, MoEImplBase):
    def run_with_adapters(self, ctx, adapters):
        ids = torch.where(adapters.ids < 0, len(adapters.factors) - 1, adapters.ids)
        return super().run_with_adapters(ctx, replace(adapters, ids=ids))


@caught_by("adapters", "with adapters: ")
class IgnoresTheAdaptersScale(TrainingSteps, MoEImplBase):
    def update(self, rows, factors, entry):
        return super().update(rows, replace(factors, scale=1), entry)
