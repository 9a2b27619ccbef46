"""Units that are put together wrongly, whatever they compute."""

import os

import torch

from moe_backends.vanilla import VanillaMoE
from moe_contracts import (
    MoEEligibility,
    MoEImplBase,
    MoEInputRequirement,
    MoEStaticCapability,
)
from moe_core import create_moe
from moe_core.routing import RenormalizeMoeRoutingMethod
from tests.kit.sound import Steps

from .register import caught_by


@caught_by("declarations", "abstract methods: quantize_input")
class MissingMethod(MoEImplBase):
    can_implement = Steps.can_implement
    _get_quant_method = Steps._get_quant_method
    run_moe = Steps.run_moe


@caught_by("declarations", "inherits from the unit VanillaMoE")
class InheritsFromAUnit(VanillaMoE):
    pass


@caught_by("declarations", "run_borrowed is called on the class")
class BorrowsAsAnInstance(Steps, MoEImplBase):
    def run_borrowed(self, problem, weights, ctx):
        return self.run_moe(ctx)


@caught_by("declarations", "scheduler_kind must be a MoESchedulerKind")
class SchedulerKindSetLaterAsAWord(Steps, MoEImplBase):
    pass


SchedulerKindSetLaterAsAWord.scheduler_kind = "fused_comm"


@caught_by("declarations", "its capabilites: is that capabilities?")
class MisspeltCapabilities(MoEImplBase):
    capabilites = Steps.capabilities
    can_implement = Steps.can_implement
    _get_quant_method = Steps._get_quant_method
    quantize_input = Steps.quantize_input
    run_moe = Steps.run_moe


@caught_by("declarations", "its familly: is that family?")
class MisspeltFamily(Steps, MoEImplBase):
    familly = "MINE"


@caught_by("declarations", "its needs: is that input_requirement?")
class RequirementUnderAnotherName(Steps, MoEImplBase):
    needs = MoEInputRequirement(fixed_top_k=True)


@caught_by("declarations", "no WeightFormat is named fp8;")
class UnknownFormatName(Steps, MoEImplBase):
    capabilities = MoEStaticCapability(weight_formats={"unquantized", "fp8"})


@caught_by("eligibility", "torch.cuda.is_available")
class AsksThisMachineForAGpu(Steps, MoEImplBase):
    @classmethod
    def can_implement(cls, problem, deployment):
        return MoEEligibility.accept(by_name_only=not torch.cuda.is_available())


@caught_by("eligibility", "os.environ")
class ReadsASwitch(Steps, MoEImplBase):
    @classmethod
    def can_implement(cls, problem, deployment):
        return MoEEligibility.accept(os.environ.get("FAST_PATH", ""))


@caught_by("eligibility", "TypeError")
class AssumesAnSm(Steps, MoEImplBase):
    @classmethod
    def can_implement(cls, problem, deployment):
        env = deployment.env
        return MoEEligibility.accept(by_name_only=env.device_type == "cuda" and env.sm < 90)


@caught_by("construction", "registered a layer of its own")
class WrapsAWholeLayer(Steps, MoEImplBase):
    def __init__(self, setup):
        super().__init__(setup)
        self.inner = create_moe(RenormalizeMoeRoutingMethod(1), 1, 8, 8)


@caught_by("returns", "returned a Tensor, not (rows, scales)")
class RowsWithoutScales(Steps, MoEImplBase):
    def quantize_input(self, x):
        return x


@caught_by("returns", "run_moe returned a NoneType")
class ForgottenReturn(Steps, MoEImplBase):
    def run_moe(self, ctx):
        super().run_moe(ctx)
