"""Offsets that lose their 32nd bit. Their cases take gigabytes, so only slow tests run them."""

from dataclasses import replace

import torch

from moe_contracts import MoEImplBase
from tests.kit.sound import Steps, unlisted


@unlisted
class ScratchOffsetsWrap(Steps, MoEImplBase):
    """As if it kept [T, K, H] in scratch: past 2^31 elements it reads early rows."""

    def run_moe(self, ctx):
        per_token = ctx.slot_ids.shape[1] * ctx.x.shape[1]
        tokens = torch.arange(len(ctx.x)) * per_token % 2**31 // per_token
        y = torch.zeros(ctx.x.shape, dtype=ctx.output_dtype)
        # Only the two ends of a long batch are compared, so the rest is not worth computing.
        ends = slice(None) if len(y) < 1000 else [*range(8), *range(-8, 0)]
        read = tokens[ends]
        y[ends] = super().run_moe(
            replace(ctx, x=ctx.x[read], slot_ids=ctx.slot_ids[read], weights=ctx.weights[read])
        )
        return y


@unlisted
class WeightOffsetsWrap(Steps, MoEImplBase):
    def tensors(self, slot, name):
        slot_bytes = self.weights[f"{name}.weight"][0].nbytes
        return super().tensors(slot * slot_bytes % 2**31 // slot_bytes, name)
