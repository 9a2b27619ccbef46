"""Wrong blocks."""

from dataclasses import replace

from moe_contracts import MoEImplBase, MoELinear
from tests.kit.sound import BlockSteps

from .register import WRONG, caught_by


@caught_by("block", "changed: wrong ids")
class KeepsACopyOfTheRouter(BlockSteps, MoEImplBase):
    def bind_block(self, block):
        router = MoELinear(block.router.weight.clone(), block.router.bias)
        return super().bind_block(replace(block, router=router))


@caught_by("block", WRONG)
class ForgetsTheSharedGate(BlockSteps, MoEImplBase):
    def bind_block(self, block):
        return super().bind_block(replace(block, shared_gate=None))


@caught_by("block", "wrong ids")
class ForgetsTheRoutersBias(BlockSteps, MoEImplBase):
    def bind_block(self, block):
        return super().bind_block(replace(block, router=MoELinear(block.router.weight)))


@caught_by("block", "as rank 1 of 2")
class ComputesOtherRanksChoices(BlockSteps, MoEImplBase):
    def slots_of(self, ids):
        return ids % self.setup.deployment.num_local_slots
