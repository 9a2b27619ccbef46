"""Reads each quantization method's config into a `QuantScheme`."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

import torch

from moe_contracts import (
    ActivationFormat,
    Fp8BlockFormat,
    Fp8ChannelFormat,
    Fp8TensorFormat,
    Int4Format,
    Int8Format,
    IntFormat,
    Mxfp4Format,
    Mxfp8Format,
    Nvfp4Format,
    WeightFormat,
)
from moe_core.config.quant import ALGORITHMS
from moe_core.config.schema import between

from .floats import FloatCodes, Nvfp4PairedGroups
from .integers import AwqGemm, Gptq, PackedWords, SignedBytes, SignedColumnPairs, SignedRowPairs
from .scheme import EVERY_MODULE, ROUTED_EXPERTS, QuantScheme, Rule, name_pattern, regex_pattern
from .settings import Settings

_EXCLUSION_KEYS = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")
_Size = Annotated[int, between(1)]


def read_scheme(settings: Settings) -> QuantScheme:
    """`settings` is a `quantization_config`, empty for an unquantized checkpoint."""
    if not settings.values:
        return QuantScheme(origin=settings.origin)
    default = "modelopt" if settings.has("quant_algo") else None
    return settings.choice("quant_method", _METHODS, default)(settings)


def _scheme(settings: Settings, *rules: Rule) -> QuantScheme:
    names = [name for key in _EXCLUSION_KEYS for name in settings.items(key, str, ())]
    excluded = tuple(_pattern(name, settings) for name in names)
    return QuantScheme(origin=settings.origin, rules=rules, excluded=excluded)


def _pattern(entry: str, settings: Settings) -> re.Pattern[str]:
    return regex_pattern(entry[3:], settings) if entry.startswith("re:") else name_pattern(entry)


def _floats(weight_format: WeightFormat, activations: ActivationFormat | None = None) -> Rule:
    return Rule(encoding=FloatCodes(weight_format=weight_format), activation_format=activations)


def _block(settings: Settings, key: str) -> tuple[int, int]:
    return settings.get(key, tuple[_Size, _Size], (128, 128))


def _int_format(
    settings: Settings,
    bits: int,
    group_size: int,
    *,
    scale_dtype: torch.dtype = torch.float32,
    has_zero_point: bool = False,
    has_input_order: bool = False,
) -> IntFormat:
    if bits not in (4, 8):
        raise settings.error(f"{bits}-bit integers are not supported, only 4 and 8 bits")
    if bits == 4 and group_size > 0 and group_size % 2:
        raise settings.error(f"4-bit weights cannot have groups of {group_size}")
    return (Int4Format if bits == 4 else Int8Format)(
        group_size=max(group_size, 0),
        scale_dtype=scale_dtype,
        has_zero_point=has_zero_point,
        has_input_order=has_input_order and group_size > 0,
    )


def _fp8(settings: Settings) -> QuantScheme:
    if not settings.has("weight_block_size"):
        rule = _floats(Fp8TensorFormat(), "fp8")
    elif (block := _block(settings, "weight_block_size")) == (1, 32) and settings.has("scale_fmt"):
        rule = _floats(Mxfp8Format(), "mxfp8")
    else:
        rule = _floats(Fp8BlockFormat(block=block), "fp8")
    if settings.choice("expert_dtype", {"fp8": False, "fp4": True}, "fp8"):
        experts = replace(_floats(Mxfp4Format(), "fp8"), targets=(ROUTED_EXPERTS,))
        return _scheme(settings, experts, rule)
    return _scheme(settings, rule)


def _w4afp8(settings: Settings) -> QuantScheme:
    weight_format = _int_format(settings, 4, settings.integer("group_size", 128))
    experts = Rule(
        encoding=SignedColumnPairs(weight_format=weight_format),
        activation_format="fp8",
        targets=(ROUTED_EXPERTS,),
    )
    others = _floats(Fp8BlockFormat(block=_block(settings, "weight_block_size")), "fp8")
    return _scheme(settings, experts, others)


def _gptq(settings: Settings) -> QuantScheme:
    def rule(own: Settings, target: re.Pattern[str]) -> Rule:
        weight_format = _int_format(
            own,
            own.integer("bits"),
            own.integer("group_size", least=-1),
            scale_dtype=torch.float16,
            has_zero_point=not own.flag("sym", True),
            has_input_order=own.flag("desc_act", False),
        )
        offset = own.choice(("checkpoint_format", "format"), {"gptq": 1, "gptq_v2": 0}, "gptq")
        return Rule(
            encoding=Gptq(weight_format=weight_format, zero_offset=offset),
            targets=(target,),
            is_binding=not own.has("modules_in_block_to_quantize"),
        )

    # "dynamic" maps "-:regex" to nothing, and "+:regex" or "regex" to settings that differ.
    dynamic, rules, excluded = settings.section("dynamic"), [], []
    for entry in dynamic.values:
        pattern = regex_pattern(re.sub(r"^[+-]:", "", entry), dynamic)
        if entry.startswith("-:"):
            excluded.append(pattern)
        else:
            values = {**settings.values, **dynamic.section(entry).values}
            rules.append(rule(replace(settings, values=values), pattern))
    scheme = _scheme(settings, *rules, rule(settings, EVERY_MODULE))
    return replace(scheme, excluded=(*scheme.excluded, *excluded))


def _awq(settings: Settings) -> QuantScheme:
    settings.choice(("version", "format"), {"gemm": None}, "gemm")
    if (bits := settings.integer(("bits", "w_bit"), 4)) != 4:
        raise settings.error(f"AWQ has 4 bits, not {bits}")
    weight_format = _int_format(
        settings,
        bits,
        settings.integer(("group_size", "q_group_size"), least=-1),
        scale_dtype=torch.float16,
        has_zero_point=settings.flag("zero_point", True),
    )
    return _scheme(settings, Rule(encoding=AwqGemm(weight_format=weight_format)))


def _modelopt(settings: Settings) -> QuantScheme:
    if settings.text("quant_algo", "") != "MIXED_PRECISION":
        # A config that quantizes the KV cache alone names no algorithm for the weights.
        is_plain = not settings.has("quant_algo") and not settings.has("config_groups")
        return _scheme(settings) if is_plain else _scheme(settings, _modelopt_rule(settings))
    layers = settings.section("quantized_layers")
    targets: dict[Rule, list[re.Pattern[str]]] = {}
    for name in layers.values:
        targets.setdefault(_modelopt_rule(layers.section(name)), []).append(name_pattern(name))
    return _scheme(settings, *(replace(rule, targets=tuple(t)) for rule, t in targets.items()))


def _modelopt_rule(settings: Settings) -> Rule:
    group_size = settings.integer("group_size", 128, least=-1)
    int4 = SignedRowPairs(weight_format=_int_format(settings, 4, group_size))
    fp4 = FloatCodes if group_size == 16 else Nvfp4PairedGroups
    # Float algorithms are stored as their format says. The entries below are the exceptions.
    rules = {name: _floats(*formats) for name, formats in ALGORITHMS.items() if "FP" in name}
    rules |= {
        "FP8_PB_WO": _floats(Fp8BlockFormat(block=(max(group_size, 1),) * 2)),
        "W4A8_NVFP4_FP8": Rule(encoding=fp4(weight_format=Nvfp4Format()), activation_format="fp8"),
        "MXFP4": _floats(Mxfp4Format(), "mxfp4"),
        "W8A16": Rule(encoding=SignedBytes(weight_format=Int8Format())),
        "W4A16_AWQ": Rule(encoding=int4),
        "W4A8_AWQ": Rule(encoding=int4, activation_format="fp8"),
    }
    return settings.choice("quant_algo", rules)


def _compressed_tensors(settings: Settings) -> QuantScheme:
    if settings.section("transform_config").values:
        raise settings.error("transform_config, which rotates weights, is not supported")
    settings.section("sparsity_config").choice("format", {"dense": None}, "dense")
    groups = settings.section("config_groups")
    # An exact name wins over an expression, and that over a class, whatever their groups.
    exact, expressions, classes = [], [], []
    for group in map(groups.section, groups.values):
        if not group.has("weights"):
            continue
        rule = _compressed_tensors_rule(group, group.text("format", settings.text("format", "")))
        targets = group.items("targets", str)
        class_names = [target for target in targets if re.fullmatch(r"[A-Z]\w*", target)]
        names = [t for t in targets if t not in class_names and not t.startswith("re:")]
        exact.append(replace(rule, targets=tuple(map(name_pattern, names))))
        patterns = tuple(_pattern(t, group) for t in targets if t.startswith("re:"))
        expressions.append(replace(rule, targets=patterns))
        for name in class_names:
            if name != "Embedding":
                target = ROUTED_EXPERTS if "Experts" in name else EVERY_MODULE
                classes.append(replace(rule, targets=(target,), is_binding=False))
    classes.sort(key=lambda rule: rule.targets == (EVERY_MODULE,))
    return _scheme(settings, *exact, *expressions, *classes)


def _compressed_tensors_rule(group: Settings, packing: str) -> Rule:
    weights = group.section("weights")
    activations = _compressed_tensors_activations(group.section("input_activations"))
    if weights.choice("type", {"int": False, "float": True}, "int"):
        weight_format = _compressed_tensors_floats(weights)
        divides = weight_format == Nvfp4Format()
        encoding = FloatCodes(weight_format=weight_format, divides_by_global_scale=divides)
        return Rule(encoding=encoding, activation_format=activations)
    strategies = {name: name for name in ("tensor", "channel", "group")}
    strategy = weights.choice(
        "strategy", strategies, "group" if weights.has("group_size") else None
    )
    int_format = _int_format(
        weights,
        weights.integer("num_bits"),
        weights.integer("group_size") if strategy == "group" else 0,
        scale_dtype=torch.bfloat16,
        has_zero_point=not weights.flag("symmetric", True),
        has_input_order=weights.values.get("actorder") in ("group", "dynamic", True),
    )
    packings: dict[str, type[PackedWords | SignedBytes]] = {
        "pack-quantized": PackedWords,
        "int-quantized": SignedBytes,
        "naive-quantized": SignedBytes,
    }
    packed = replace(group, values={"format": packing}).choice("format", packings)
    return Rule(
        encoding=packed(weight_format=int_format, has_one_scale=strategy == "tensor"),
        activation_format=activations,
    )


def _compressed_tensors_floats(weights: Settings) -> WeightFormat:
    bits, group_size = weights.integer("num_bits"), weights.integer("group_size", 0, least=-1)
    if not weights.flag("symmetric", True):
        raise weights.error("floating-point weights with zero points are not supported")
    if bits == 4 and group_size in (16, 32):
        return Nvfp4Format() if group_size == 16 else Mxfp4Format()
    if bits != 8:
        raise weights.error(f"{bits}-bit floats in groups of {group_size} are not supported")
    is_mx = group_size == 32 and "uint8" in weights.text("scale_dtype", "")
    formats: dict[str, WeightFormat] = {
        "tensor": Fp8TensorFormat(),
        "channel": Fp8ChannelFormat(),
        "block": Fp8BlockFormat(block=_block(weights, "block_structure")),
        "group": Mxfp8Format() if is_mx else Fp8BlockFormat(block=(1, max(group_size, 1))),
    }
    return weights.choice("strategy", formats)


def _compressed_tensors_activations(inputs: Settings) -> ActivationFormat | None:
    if not inputs.values:
        return None
    bits, group_size = inputs.integer("num_bits"), inputs.integer("group_size", 0, least=-1)
    if inputs.text("type", "int") == "int":
        return "int8" if bits == 8 else None
    if bits == 4:
        return "nvfp4" if group_size == 16 else "mxfp4"
    return "mxfp8" if group_size == 32 else "fp8"


_METHODS: dict[str, Callable[[Settings], QuantScheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda settings: _scheme(settings, _floats(Mxfp4Format())),
    "mxfp8": lambda settings: _scheme(settings, _floats(Mxfp8Format(), "mxfp8")),
    "w4afp8": _w4afp8,
}
