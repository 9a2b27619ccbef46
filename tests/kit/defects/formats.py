"""Misread quantized weights, and badly quantized activations."""

from dataclasses import replace

import torch.nn.functional as F

from moe_contracts import (
    ActivationType,
    MoEImplBase,
)
from tests.kit.sound import QuantizingSteps, Steps

from .register import WRONG, caught_by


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


@caught_by("activations", WRONG, "unquantized mxfp4")
class IgnoredClampInOneKernel(Steps, MoEImplBase):
    def activate(self, gate, up):
        problem = self.setup.problem
        if (problem.weight_format.name, problem.activation.kind) == (
            "mxfp4",
            ActivationType.Swiglu,
        ):
            return F.silu(gate) * up
        return super().activate(gate, up)


@caught_by("values", WRONG, "int4-g32-bf16")
class UnsignedScales(Steps, MoEImplBase):
    def tensors(self, slot, name):
        tensors = super().tensors(slot, name)
        return tensors | {"weight_scale": tensors["weight_scale"].abs()}


@caught_by("values", WRONG, "int4-g32-fp16-zero")
class ZeroPointStoredLessOne(Steps, MoEImplBase):
    def tensors(self, slot, name):
        tensors = super().tensors(slot, name)
        return tensors | {"weight_zero": (tensors["weight_zero"] - 1) % 16 + 1}


@caught_by("zeros", "is nan")
class DividesByTheLargestValue(Steps, MoEImplBase):
    def widen(self, ctx):
        scale = ctx.x.float().abs().amax(1, keepdim=True)
        return ctx.x / scale * scale


@caught_by("zeros", "is nan", "fp8_tensor+fp8")
class AssumesAnInputScale(QuantizingSteps, MoEImplBase):
    def linear(self, rows, slot, name):
        scale = self.tensors(slot, name)["input_scale"]
        return super().linear(rows / scale * scale, slot, name)
