"""Weights that are packed badly, or kept twice."""

from dataclasses import replace

import torch

from moe_contracts import (
    MoEImplBase,
    PlainQuantMethod,
)
from tests.kit.sound import Steps

from .register import WRONG, caught_by


class _CachesMatrices(Steps):
    def matrix(self, slot, name):
        cache = self.__dict__.setdefault("cache", {})
        key = self.cache_key(slot, name)
        if key not in cache:
            cache[key] = super().matrix(slot, name).clone()
        return cache[key]


@caught_by("loading", "after loading other weights")
class KeepsItsFirstWeights(_CachesMatrices, MoEImplBase):
    def cache_key(self, slot, name):
        return slot, name


@caught_by("slots", "moved to the next slot")
class DerivedStateStaysBehind(_CachesMatrices, MoEImplBase):
    def cache_key(self, slot, name):
        return slot, name, self.weights[f"{name}.weight"]._version


class _RoundsScales(PlainQuantMethod):
    def pack(self, canonical):
        return {k: t.bfloat16().float() if "scale" in k else t for k, t in canonical.items()}


@caught_by("packing", "not saved as it was loaded", "int8")
class LossyPacking(Steps, MoEImplBase):
    def _get_quant_method(self):
        return _RoundsScales(self.setup)


class _NegatesInPlace(PlainQuantMethod):
    def pack(self, canonical):
        return {key: tensor.neg_() for key, tensor in canonical.items()}

    def unpack(self, packed):
        return {key: -tensor for key, tensor in packed.items()}


@caught_by("packing", "wrote to its argument")
class PacksInPlace(Steps, MoEImplBase):
    def _get_quant_method(self):
        return _NegatesInPlace(self.setup)

    def tensors(self, slot, name):
        return {key: -tensor for key, tensor in super().tensors(slot, name).items()}


@caught_by("buffers", "weights were moved to other memory")
class KeepsWeightsInABuffer(Steps, MoEImplBase):
    def __init__(self, setup):
        super().__init__(setup)
        self.register_buffer("down", self.weights["w2.weight"], persistent=False)


@caught_by("buffers", "with another layer's buffers")
class BindsTheAddressOfABuffer(Steps, MoEImplBase):
    def __init__(self, setup):
        super().__init__(setup)
        self.register_buffer("workspace", torch.zeros(8), persistent=False)
        self.address = self.workspace.data_ptr()

    def run_moe(self, ctx):
        is_freed = self.workspace.data_ptr() != self.address
        return super().run_moe(ctx) + (torch.nan if is_freed else 0)


@caught_by("buffers", "it has parameters")
class HasAParameter(Steps, MoEImplBase):
    def __init__(self, setup):
        super().__init__(setup)
        self.scale = torch.nn.Parameter(torch.ones(1), requires_grad=False)


@caught_by("cache", WRONG)
class KeepsEachSlotsFirstMatrices(Steps, MoEImplBase):
    def matrix(self, slot, name):
        kept = self.__dict__.setdefault("kept", {})
        return kept.setdefault((slot, name), super().matrix(slot, name).clone())


@caught_by("sum_order", "other bits")
class SumsItsChoicesBackwards(Steps, MoEImplBase):
    capabilities = replace(Steps.capabilities, sums_in_order=True)

    def run_moe(self, ctx):
        return sum(reversed(self.weighted_rows(ctx).unbind(1))).to(ctx.output_dtype)
