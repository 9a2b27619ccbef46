"""Weights that are packed badly, or kept twice."""

from moe_contracts import (
    MoEImplBase,
    PlainQuantMethod,
)
from tests.kit.sound import Steps

from .register import caught_by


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
