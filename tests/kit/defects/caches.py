"""Caches that start late: after many uses, or only at some size. A few small calls see none."""

from collections import Counter
from dataclasses import replace
from typing import ClassVar

from moe_contracts import MoEImplBase
from tests.kit.sound import RoutingSteps, Steps

from .register import caught_by

INPUTS, MOVED = "inputs changed in place", "moved to the next slot"
RELOADED, BORROWED = "after loading other weights", "after the weights changed in place"


class _Cache:
    """Keeps a copy of a key's value from its `start`th use."""

    def __init__(self, start):
        self._start, self._uses, self._kept = start, Counter(), {}

    def __call__(self, key, value):
        self._uses[key] += 1
        return value if self._uses[key] < self._start else self._kept.setdefault(key, value.clone())


class _Caching:
    start = 250

    def cached(self, key, value):
        return self.__dict__.setdefault("cache", _Cache(self.start))(key, value)


class _CachesMatrices(_Caching, Steps):
    capabilities = replace(Steps.capabilities, supports_eplb=False)

    def is_worth_caching(self, rows, matrix):
        return True

    def linear(self, rows, slot, name):
        matrix = self.matrix(slot, name)
        if self.is_worth_caching(rows, matrix):
            matrix = self.cached(self.cache_key(slot, name), matrix)
        return rows @ matrix.T + self.tensors(slot, name).get("bias", 0)

    def cache_key(self, slot, name):
        return slot, name


@caught_by("caches", RELOADED)
class KeepsHotSlots(_CachesMatrices, MoEImplBase):
    pass


@caught_by("caches", MOVED)
class HotSlotsOutliveAMove(_CachesMatrices, MoEImplBase):
    capabilities = Steps.capabilities
    start = 16

    def cache_key(self, slot, name):
        return slot, name, self.weights[f"{name}.weight"]._version


@caught_by("caches", RELOADED, "unquantized int8-g32-bf16")
class KeepsWeightsDequantizedForPrefill(_CachesMatrices, MoEImplBase):
    start = 16

    def is_worth_caching(self, rows, matrix):
        return len(rows) >= 256 and self.setup.problem.weight_format.name != "unquantized"


@caught_by("caches", RELOADED)
class KeepsLargeMatrices(_CachesMatrices, MoEImplBase):
    start = 1

    def is_worth_caching(self, rows, matrix):
        return matrix.numel() >= 2**20


@caught_by("caches", INPUTS)
class KeepsAStaticInput(_Caching, Steps, MoEImplBase):
    def widen(self, ctx):
        return self.cached((ctx.x.data_ptr(), ctx.x._version), super().widen(ctx))


@caught_by("caches", INPUTS)
class KeepsItsSort(_Caching, Steps, MoEImplBase):
    def run_moe(self, ctx):
        return super().run_moe(replace(ctx, slot_ids=self.cached(len(ctx.x), ctx.slot_ids)))


@caught_by("borrowed", BORROWED)
class KeepsHotBorrowedWeights(Steps, MoEImplBase):
    cache: ClassVar = _Cache(250)

    @classmethod
    def borrowed_matrix(cls, stack, expert):
        matrix = super().borrowed_matrix(stack, expert)
        return cls.cache((stack, expert), matrix)


@caught_by("route", "expected")
class KeepsTheSelectionBias(_Caching, RoutingSteps, MoEImplBase):
    def route(self, spec, logits):
        if (bias := spec.selection_bias) is not None:
            spec = replace(spec, selection_bias=self.cached(bias._version, bias))
        return super().route(spec, logits)


@caught_by("route", "expected")
class KeepsStaticLogits(_Caching, RoutingSteps, MoEImplBase):
    def logits(self, logits):
        return self.cached(logits.data_ptr(), super().logits(logits))
