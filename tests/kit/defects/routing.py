"""Wrong routing."""

from dataclasses import replace

from moe_contracts import (
    MoEImplBase,
)
from tests.kit.sound import RoutingSteps

from .register import WRONG, caught_by


@caught_by("route", "expected")
class TiesToTheHigherId(RoutingSteps, MoEImplBase):
    def best(self, keys, count):
        return keys.sort(stable=True).indices.flip(1)[:, :count]


@caught_by("route", "expected")
class RoutesInBf16(RoutingSteps, MoEImplBase):
    def logits(self, logits):
        return logits.bfloat16().float()


@caught_by("route", "not K distinct")
class NanRowsRepeatOneExpert(RoutingSteps, MoEImplBase):
    def route(self, spec, logits):
        ids, weights = super().route(spec, logits)
        return ids * ~logits.isnan().all(1, keepdim=True), weights


@caught_by("route", "expected")
class MaximumStartsAtZero(RoutingSteps, MoEImplBase):
    def rankable(self, keys):
        return super().rankable(keys).clamp(min=0)


@caught_by("route", "expected")
class GroupsMaskedWithZero(RoutingSteps, MoEImplBase):
    rejected_group_key = 0.0


@caught_by("forward", WRONG)
class RoutedScaleAppliedTwice(RoutingSteps, MoEImplBase):
    def route(self, spec, logits):
        self.scale = spec.scaling_factor
        return super().route(spec, logits)

    def weighted_rows(self, ctx):
        return super().weighted_rows(ctx) * self.__dict__.get("scale", 1)


@caught_by("route", "has weights")
class FixedEpsilon(RoutingSteps, MoEImplBase):
    def route(self, spec, logits):
        return super().route(replace(spec, norm_epsilon=1e-20), logits)
