"""Units that each have one realistic defect, beside the check that has to catch it."""

import itertools
import math
import os
import time
from dataclasses import replace
from typing import ClassVar

import torch
import torch.nn.functional as F

from moe_backends.vanilla import VanillaMoE
from moe_contracts import ActivationType, MoEEligibility, MoEImplBase, PlainQuantMethod
from moe_core import create_moe
from moe_core.routing import RenormalizeMoeRoutingMethod
from tests.kit.sound import QuantizingSteps, RoutingSteps, Steps, unlisted

DEFECTS = []


def caught_by(check, complaint, weight_format="unquantized", dtype="bf16"):
    def enter(unit):
        DEFECTS.append((unlisted(unit), check, complaint, weight_format, dtype))
        return unit

    return enter


WRONG = "rows are wrong"

# Arithmetic


@caught_by("values", WRONG)
class SwappedHalves(Steps, MoEImplBase):
    def activate(self, gate, up):
        return super().activate(gate, up) if up is None else super().activate(up, gate)


@caught_by("values", WRONG, dtype="")
class DownBiasOutsideTheWeight(Steps, MoEImplBase):
    def weighted_rows(self, ctx):
        rows = super().weighted_rows(ctx)
        if self.setup.problem.bias:
            rows += (1 - ctx.weights[..., None]) * self.weights["w2.bias"][ctx.slot_ids]
        return rows


@caught_by("values", WRONG, dtype="fp32")
class Tf32Products(Steps, MoEImplBase):
    def matrix(self, slot, name):
        return super().matrix(slot, name).half().float()


@caught_by("exact", "must be exactly")
class SumsInTheOutputDtype(Steps, MoEImplBase):
    def run_moe(self, ctx):
        return sum(self.weighted_rows(ctx).to(ctx.output_dtype).unbind(1))


@caught_by("activations", WRONG)
class IgnoredClamp(Steps, MoEImplBase):
    def activate(self, gate, up):
        if self.setup.problem.activation.kind is ActivationType.Swiglu:
            return F.silu(gate) * up
        return super().activate(gate, up)


@caught_by("activations", WRONG)
class GateClampedFromBelowToo(Steps, MoEImplBase):
    def activate(self, gate, up):
        return super().activate(gate.clamp(min=-self.setup.problem.activation.constants.limit), up)


@caught_by("activations", WRONG, dtype="fp32")
class TanhFormForGelu(Steps, MoEImplBase):
    def activate(self, gate, up):
        if self.setup.problem.activation.kind is ActivationType.Geglu:
            return F.gelu(gate, approximate="tanh") * up
        return super().activate(gate, up)


@caught_by("activations", "is nan")
class OverflowingSigmoid(Steps, MoEImplBase):
    def activate(self, gate, up):
        if self.setup.problem.activation.kind is ActivationType.Silu:
            return gate * gate.exp() / (1 + gate.exp())
        return super().activate(gate, up)


@caught_by("shapes", WRONG)
class DroppedLastColumns(Steps, MoEImplBase):
    def matrix(self, slot, name):
        matrix = super().matrix(slot, name).clone()
        matrix[:, matrix.shape[1] // 16 * 16 :] = 0
        return matrix


@caught_by("shapes", WRONG)
class ExpertIdsInOneByte(Steps, MoEImplBase):
    def expert(self, rows, slot):
        return super().expert(rows, slot % 256)


@caught_by("tiles", WRONG)
class FixedCapacity(Steps, MoEImplBase):
    def choices(self, ctx, slot):
        return tuple(indices[:128] for indices in super().choices(ctx, slot))


@caught_by("ids", WRONG)
class DroppedRepeatedId(Steps, MoEImplBase):
    def choices(self, ctx, slot):
        tokens = (ctx.slot_ids == slot).any(1).nonzero()[:, 0]
        return tokens, (ctx.slot_ids[tokens] == slot).int().argmax(1)


@caught_by("ids", "is nan")
class MaskingByMultiplication(Steps, MoEImplBase):
    def run_moe(self, ctx):
        weights = ctx.weights * (ctx.slot_ids >= 0)
        return super().run_moe(replace(ctx, slot_ids=ctx.slot_ids.clamp(min=0), weights=weights))


@caught_by("options", "expected torch.float")
class IgnoredOutputDtype(Steps, MoEImplBase):
    def run_moe(self, ctx):
        return super().run_moe(replace(ctx, output_dtype=ctx.x.dtype))


@caught_by("unfinalized", "Error")
class AssumedTopK(Steps, MoEImplBase):
    def run_moe(self, ctx):
        return super().run_moe(replace(ctx, weights=ctx.weights.view(-1, self.setup.problem.top_k)))


# Formats


@caught_by("values", WRONG, "fp8_tensor")
class MergedGateAndUpScales(Steps, MoEImplBase):
    def tensors(self, slot, name):
        tensors = super().tensors(slot, name)
        if name == "w3":
            tensors["weight_scale"] = self.weights["w1.weight_scale"][slot]
        return tensors


@caught_by("values", WRONG, "fp8_channel")
class FlushedSubnormalCodes(Steps, MoEImplBase):
    def tensors(self, slot, name):
        tensors = super().tensors(slot, name)
        codes = tensors["weight"].float()
        return tensors | {"weight": codes * (codes.abs() >= 2**-6)}


@caught_by("values", WRONG, "fp8_block")
class TransposedBlockScales(Steps, MoEImplBase):
    def tensors(self, slot, name):
        tensors = super().tensors(slot, name)
        scales = tensors["weight_scale_inv"]
        return tensors | {"weight_scale_inv": scales.T.reshape(scales.shape)}


@caught_by("values", WRONG, "mxfp4")
class SwappedNibbles(Steps, MoEImplBase):
    def tensors(self, slot, name):
        tensors = super().tensors(slot, name)
        return tensors | {"weight": tensors["weight"] << 4 | tensors["weight"] >> 4}


@caught_by("values", WRONG, "int4-g32-fp16-order")
class InvertedInputOrder(Steps, MoEImplBase):
    def tensors(self, slot, name):
        tensors = super().tensors(slot, name)
        return (
            tensors if name == "w2" else tensors | {"input_order": tensors["input_order"].argsort()}
        )


@caught_by("values", WRONG, "fp8_channel+fp8")
class Fp8ScaleOffByAQuarter(QuantizingSteps, MoEImplBase):
    def widen(self, ctx):
        return ctx.x.float() * 1.25


@caught_by("values", "quantization explains", "nvfp4+nvfp4")
class Fp4OutputTooSmall(QuantizingSteps, MoEImplBase):
    def expert(self, rows, slot):
        return super().expert(rows, slot) * 4 / 6


@caught_by("values", WRONG, "fp8_tensor")
class QuantizesUnannounced(QuantizingSteps, MoEImplBase):
    def __init__(self, setup):
        super().__init__(replace(setup, activation_format="fp8"))


@caught_by("contract", "depend on the other tokens")
class OneScaleForTheBatch(Steps, MoEImplBase):
    def quantize_input(self, x):
        scale = x.float().abs().max()
        return x / scale.expand(len(x), 1), scale.expand(len(x), 1)

    def widen(self, ctx):
        return ctx.x * ctx.x_sf


# Memory and isolation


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


@caught_by("contract", "a compiler is told")
class PaddedOutputRows(Steps, MoEImplBase):
    def run_moe(self, ctx):
        return F.pad(super().run_moe(ctx), (0, 8))[:, :-8]


@caught_by("inputs", WRONG)
class IgnoredStorageOffset(Steps, MoEImplBase):
    def widen(self, ctx):
        return ctx.x.as_strided(ctx.x.shape, ctx.x.stride(), 0).float()


# State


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


# Routing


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


# Structure


@caught_by("declarations", "abstract methods: quantize_input")
class MissingMethod(MoEImplBase):
    can_implement = Steps.can_implement
    _get_quant_method = Steps._get_quant_method
    run_moe = Steps.run_moe


@caught_by("declarations", "inherits from the unit VanillaMoE")
class InheritsFromAUnit(VanillaMoE):
    pass


@caught_by("declarations", "scheduler_kind must be a MoESchedulerKind")
class SchedulerKindSetLaterAsAWord(Steps, MoEImplBase):
    pass


SchedulerKindSetLaterAsAWord.scheduler_kind = "fused_comm"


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


@unlisted
class ReadsTheUnshardedWidth(Steps, MoEImplBase):
    """Right on one rank."""

    def activate(self, gate, up):
        share = gate.shape[1] / self.setup.problem.intermediate_size
        return super().activate(gate, up) * math.sqrt(share)
