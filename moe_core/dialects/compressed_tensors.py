"""Writes canonical tensors in the compressed-tensors dialect. `methods` reads its config back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import (
    ActivationFormat,
    BlockIntFormat,
    Fp8BlockFormat,
    Fp8ChannelFormat,
    Fp8TensorFormat,
    IntFormat,
    MixedFormat,
    Mxfp4Format,
    Mxfp8Format,
    Nvfp4Format,
    UnquantizedFormat,
    WeightFormat,
)
from moe_contracts.formats.blocks import pack_nibbles

from . import block_int

Json = dict[str, Any]

_FP8: Json = {"type": "float", "num_bits": 8}
_FP4: Json = {"type": "float", "num_bits": 4}
_MX: Json = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_NV: Json = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
# format -> the name of its packing, and its quantization arguments
_FLOATS: dict[WeightFormat, tuple[str, Json]] = {
    Fp8TensorFormat(): ("float-quantized", _FP8 | {"strategy": "tensor"}),
    Fp8ChannelFormat(): ("float-quantized", _FP8 | {"strategy": "channel"}),
    Mxfp8Format(): ("mxfp8-quantized", _FP8 | _MX),
    Mxfp4Format(): ("mxfp4-pack-quantized", _FP4 | _MX),
    Nvfp4Format(): ("nvfp4-pack-quantized", _FP4 | _NV),
}
_ACTIVATIONS: dict[str, Json] = {
    "int8": {"type": "int", "num_bits": 8, "strategy": "token"},
    "fp8": _FP8 | {"strategy": "token"},
    "mxfp8": _FP8 | _MX,
    "mxfp4": _FP4 | _MX,
    "nvfp4": _FP4 | _NV,
}


def why_not_writable(weight_format: WeightFormat) -> str | None:
    if isinstance(weight_format, MixedFormat):
        parts = {weight_format.w1, weight_format.w3, weight_format.w2} - {UnquantizedFormat()}
        return min(filter(None, map(why_not_writable, parts)), default=None)
    if isinstance(weight_format, IntFormat):
        if weight_format.has_input_order:
            return "compressed-tensors has no place for GPTQ's order of the inputs"
        if weight_format.has_pre_quant_scale:
            return "compressed-tensors has no place for AWQ's scales of the inputs"
    elif weight_format not in _FLOATS and not isinstance(
        weight_format, Fp8BlockFormat | BlockIntFormat
    ):
        return f"compressed-tensors has no {weight_format.name} format"
    return None


@dataclass(frozen=True)
class ConfigGroup:
    """How some modules are stored."""

    weight_format: WeightFormat
    activation_format: ActivationFormat | None = None
    has_input_scale: bool = False  # a calibrated one

    def encode(self, tensors: Mapping[str, Tensor], n: int, k: int) -> dict[str, Tensor]:
        """An [n, k] projection's tensors by suffix. Meta tensors give the shapes."""
        weight_format = self.weight_format
        if isinstance(weight_format, BlockIntFormat):
            stored = dict(tensors)
            stored["weight_packed"] = stored.pop("weight_codes")
        elif isinstance(weight_format, IntFormat):
            stored = {
                "weight_packed": _as_words(tensors["weight_codes"]),
                "weight_scale": tensors["weight_scale"],
                "weight_shape": torch.tensor([n, k], device="cpu"),
            }
            if weight_format.has_zero_point:
                stored["weight_zero_point"] = _zero_words(tensors["weight_zero"], weight_format)
        else:
            scale = tensors["weight_scale" if "weight_scale" in tensors else "weight_scale_inv"]
            is_fp4 = tensors["weight"].dtype == torch.uint8
            stored = {
                "weight_packed" if is_fp4 else "weight": tensors["weight"],
                "weight_scale": scale if scale.ndim == 2 else scale.unsqueeze(-1),
            }
        if weight_format == Nvfp4Format():  # its global scales are stored as divisors
            stored["weight_global_scale"] = 1 / tensors["weight_scale_2"].reshape(1)
            if self.has_input_scale:
                stored["input_global_scale"] = 1 / tensors["input_scale"].reshape(1)
        elif self.has_input_scale:
            stored["input_scale"] = tensors["input_scale"].reshape(1)
        return stored | ({"bias": tensors["bias"]} if "bias" in tensors else {})

    def settings(self, targets: Sequence[str]) -> Json:
        packing, weights = _weights(self.weight_format)
        return {
            "targets": list(targets),
            "format": packing,
            "weights": {"symmetric": True, "dynamic": False} | weights,
            "input_activations": self._inputs(),
        }

    def _inputs(self) -> Json | None:
        if self.activation_format is None:
            return None
        inputs = _ACTIVATIONS[self.activation_format] | {"symmetric": True, "dynamic": True}
        if self.activation_format == "nvfp4":
            return inputs | {"dynamic": "local" if self.has_input_scale else True}
        if self.has_input_scale and inputs["strategy"] == "token":
            return inputs | {"strategy": "tensor", "dynamic": False}
        if isinstance(self.weight_format, Fp8BlockFormat) and self.activation_format == "fp8":
            return inputs | {"strategy": "group", "group_size": self.weight_format.block[1]}
        return inputs


def quantization_config(
    targets: Sequence[tuple[ConfigGroup, Sequence[str]]], ignore: Collection[str] = ()
) -> Json:
    """A target is a module's exact name, or "re:" and an expression."""
    groups = [group.settings(names) for group, names in targets]
    packings = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": packings.pop() if len(packings) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": sorted(ignore),
    }


def _weights(weight_format: WeightFormat) -> tuple[str, Json]:
    if isinstance(weight_format, BlockIntFormat):  # other readers refuse this type
        return block_int.PACKING, {"type": weight_format.name} | asdict(weight_format)
    if isinstance(weight_format, Fp8BlockFormat):
        block = list(weight_format.block)
        return "float-quantized", _FP8 | {"strategy": "block", "block_structure": block}
    if not isinstance(weight_format, IntFormat):
        return _FLOATS[weight_format]
    size = weight_format.group_size
    grouping = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
    kind = {"type": "int", "num_bits": weight_format.bits}
    return "pack-quantized", kind | grouping | {"symmetric": not weight_format.has_zero_point}


def _as_words(packed: Tensor) -> Tensor:
    """uint8 [rows, columns] -> int32 [rows, ceil(columns / 4)], low byte first."""
    padded = F.pad(packed, (0, -packed.shape[1] % 4))
    return padded.flatten().view(torch.int32).view(len(packed), -1)


def _zero_words(zeros: Tensor, weight_format: IntFormat) -> Tensor:
    """[N, groups] zero points are packed along N."""
    by_group = F.pad(zeros.T, (0, len(zeros) % 2))
    return _as_words(pack_nibbles(by_group) if weight_format.bits == 4 else zeros.T).T
