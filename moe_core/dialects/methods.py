"""Reads each quantization method's config into a `QuantScheme`."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated

import torch

from moe_contracts import (
    ActivationFormat,
    BlockIntFormat,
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
from moe_core.config.schema import between, errors_about

from . import block_int
from .floats import FloatCodes, Nvfp4PairedGroups
from .integers import AwqGemm, Gptq, PackedWords, SignedBytes, SignedColumnPairs, SignedRowPairs
from .module_names import EVERY_MODULE, ROUTED_EXPERTS, ModuleNames, read_names
from .scheme import QuantScheme, Rule
from .settings import Settings

_MODELOPT_EXCLUSION_KEYS = ("exclude_modules", "ignore")
_EXCLUSION_KEYS = ("modules_to_not_convert", "ignored_layers", *_MODELOPT_EXCLUSION_KEYS)
_PLAIN_NAME = re.compile(r"[\w.]+")
_Size = Annotated[int, between(1)]


def read_scheme(settings: Settings) -> QuantScheme:
    """`settings` is a `quantization_config`, empty for an unquantized checkpoint."""
    if not settings.values:
        return QuantScheme(origin=settings.origin)
    default = "modelopt" if settings.has("quant_algo") else None
    read = settings.choice("quant_method", _METHODS, default)
    if read in (_fp8, _mxfp8) and settings.has(("moe_quant_algo", "quantized_layers")):
        return _requantized(settings, read)
    return read(settings)


def _scheme(settings: Settings, *rules: Rule, also_excluded: Sequence[str] = ()) -> QuantScheme:
    excluded = read_names([*_entries(settings, _EXCLUSION_KEYS), *also_excluded], settings)
    return QuantScheme(origin=settings.origin, rules=rules, excluded=excluded)


def _entries(settings: Settings, keys: Sequence[str]) -> list[str]:
    return [entry for key in keys for entry in settings.items(key, str, ())]


def _by_settings(modules: Settings) -> list[tuple[Settings, list[str]]]:
    """Group the entries of {module: its settings}, of which there may be thousands."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name, values in modules.values.items():
        groups[repr(values)].append(name)
    return [(modules.section(names[0]), names) for names in groups.values()]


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
        experts = replace(_floats(Mxfp4Format(), "fp8"), targets=ROUTED_EXPERTS)
        return _scheme(settings, experts, rule)
    return _scheme(settings, rule)


def _mxfp8(settings: Settings) -> QuantScheme:
    return _scheme(settings, _floats(Mxfp8Format(), "mxfp8"))


def _requantized(settings: Settings, read_base: Callable[[Settings], QuantScheme]) -> QuantScheme:
    """ModelOpt converted the experts of an FP8 model. What it ignored is still FP8."""
    if settings.has("moe_quant_format"):
        raise settings.error("experts in a moe_quant_format of their own are not supported")
    rules = _modelopt_layers(settings)
    if not rules:
        values = {**settings.values, "quant_algo": settings.text("moe_quant_algo")}
        rule = _modelopt_rule(replace(settings, values=values))
        skipped = read_names(_entries(settings, _MODELOPT_EXCLUSION_KEYS), settings)
        rules = [replace(rule, targets=ROUTED_EXPERTS, skipped=skipped)]
    values = {**settings.values, **dict.fromkeys(_MODELOPT_EXCLUSION_KEYS)}
    base = read_base(replace(settings, values=values))
    return replace(base, rules=(*rules, *base.rules))


def _w4afp8(settings: Settings) -> QuantScheme:
    weight_format = _int_format(settings, 4, settings.integer("group_size", 128))
    experts = Rule(
        encoding=SignedColumnPairs(weight_format=weight_format),
        activation_format="fp8",
        targets=ROUTED_EXPERTS,
    )
    others = _floats(Fp8BlockFormat(block=_block(settings, "weight_block_size")), "fp8")
    return _scheme(settings, experts, others)


def _gptq(settings: Settings) -> QuantScheme:
    def rule(own: Settings, targets: ModuleNames) -> Rule:
        weight_format = _int_format(
            own,
            own.integer("bits"),
            own.integer("group_size", least=-1),
            scale_dtype=torch.float16,
            has_zero_point=not own.flag("sym", True),
            has_input_order=own.flag("desc_act", False),
        )
        offset = own.choice(("checkpoint_format", "format"), {"gptq": 1, "gptq_v2": 0}, "gptq")
        return Rule(encoding=Gptq(weight_format=weight_format, zero_offset=offset), targets=targets)

    # "dynamic" maps "-:regex" to nothing, and "+:regex" or "regex" to settings that differ.
    dynamic, rules, excluded = settings.section("dynamic"), [], []
    for entry in dynamic.values:
        expression = "re:" + re.sub(r"^[+-]:", "", entry)
        if entry.startswith("-:"):
            excluded.append(expression)
        else:
            values = {**settings.values, **dynamic.section(entry).values}
            rules.append(rule(replace(settings, values=values), read_names([expression], dynamic)))
    return _scheme(settings, *rules, rule(settings, EVERY_MODULE), also_excluded=excluded)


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


def _auto_round(settings: Settings) -> QuantScheme:
    for key in ("rotation_config", "spinquant_config"):
        if settings.values.get(key):
            raise settings.error(f"{key}, which rotates activations, is not supported")
    # "extra_config" maps a module's name, or an expression, to the settings that differ.
    exact, expressions, excluded = [], [], []
    for own, entries in _by_settings(settings.section("extra_config")):
        patterns = [f"re:.*(?:{entry})" for entry in entries if not _PLAIN_NAME.fullmatch(entry)]
        names = list(filter(_PLAIN_NAME.fullmatch, entries))
        if own.integer("bits", settings.integer("bits")) >= 16:
            excluded += names + patterns
            continue
        rule = _auto_round_rule(replace(own, values={**settings.values, **own.values}))
        exact.append(replace(rule, targets=read_names(names, own)))
        expressions.append(replace(rule, targets=read_names(patterns, own)))
    rules = [*exact, *expressions]
    if settings.integer("bits") < 16:
        rules.append(_auto_round_rule(settings))
    return _scheme(settings, *rules, also_excluded=excluded)


def _auto_round_rule(settings: Settings) -> Rule:
    settings.choice("data_type", dict.fromkeys(("int", "int_sym", "int_asym")), "int")
    if (act_bits := settings.integer("act_bits", 16)) < 16:
        raise settings.error(f"AutoRound with {act_bits}-bit activations is not supported")
    is_symmetric = settings.flag("sym", True)
    weight_format = _int_format(
        settings,
        settings.integer("bits"),
        settings.integer("group_size", least=-1),
        scale_dtype=torch.float16,
        has_zero_point=not is_symmetric,
    )
    one_less, as_is = (Gptq(weight_format=weight_format, zero_offset=offset) for offset in (1, 0))
    packings = {
        **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), one_less),
        **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), as_is),
    }
    awq = AwqGemm(weight_format=weight_format)
    if weight_format.bits == 4:
        packings |= dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), awq)
    # Early releases have no packing_format. Then nothing says how zero points are stored.
    default = "auto_round:awq" if "awq" in settings.text("backend", "") else None
    default = default or ("auto" if is_symmetric else None)
    return Rule(encoding=settings.choice("packing_format", packings, default))


def _modelopt(settings: Settings) -> QuantScheme:
    if settings.text("quant_algo", "") != "MIXED_PRECISION":
        # A config that quantizes the KV cache alone names no algorithm for the weights.
        is_plain = not settings.has("quant_algo") and not settings.has("config_groups")
        return _scheme(settings) if is_plain else _scheme(settings, _modelopt_rule(settings))
    return _scheme(settings, *_modelopt_layers(settings))


def _modelopt_layers(settings: Settings) -> list[Rule]:
    return [
        replace(_modelopt_rule(own), targets=read_names(names, own))
        for own, names in _by_settings(settings.section("quantized_layers"))
    ]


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
    _check_transforms(settings.section("transform_config").section("config_groups"))
    settings.section("sparsity_config").choice("format", {"dense": None}, "dense")
    groups = settings.section("config_groups")
    ignored = _scheme(settings).excluded
    # An exact name wins over an expression, and that over a class, whatever their groups.
    exact, expressions, classes = [], [], []
    for group in map(groups.section, groups.values):
        if not group.has("weights"):
            continue
        rule = _compressed_tensors_rule(group, group.text("format", settings.text("format", "")))
        targets = group.items("targets", str)
        class_names = [target for target in targets if re.fullmatch(r"[A-Z]\w*", target)]
        names = [t for t in targets if t not in class_names and not t.startswith("re:")]
        exact.append(replace(rule, targets=read_names(names, group)))
        patterns = read_names((t for t in targets if t.startswith("re:")), group)
        expressions.append(replace(rule, targets=patterns))
        for name in class_names:
            if "Experts" in name:  # here the container is the module, so ignoring it counts
                classes.append(replace(rule, targets=ROUTED_EXPERTS, skipped=ignored))
            elif name != "Embedding":
                classes.append(rule)
    classes.sort(key=lambda rule: rule.targets == EVERY_MODULE)
    return QuantScheme(
        origin=settings.origin,
        rules=(*exact, *expressions, *classes),
        # In this format a plain entry of "ignore" is one module, without its children.
        excluded=replace(ignored, with_children=False),
    )


def _check_transforms(groups: Settings) -> None:
    """Rotations of weights were applied before quantizing. Those of activations cannot be."""
    for group in map(groups.section, groups.values):
        for values in group.items("apply", dict, ()):
            location = replace(group, values=values).text("location")
            if location not in ("weight_input", "weight_output"):
                raise group.error(
                    f"a rotation at location {location!r} has to run with the model. "
                    "Only those that are already in the weights are supported"
                )


def _compressed_tensors_rule(group: Settings, packing: str) -> Rule:
    weights = group.section("weights")
    activations = _compressed_tensors_activations(group.section("input_activations"))
    if weights.text("type", "") == BlockIntFormat.name:
        replace(group, values={"format": packing}).choice("format", {block_int.PACKING: None})
        return Rule(encoding=_block_int(weights), activation_format=activations)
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


def _block_int(weights: Settings) -> block_int.BlockIntTensors:
    sizes = [weights.integer(key, least=0) for key in ("bits", "group_size", "super_group")]
    has_offset: bool = weights.get("has_offset", bool)
    is_nonlinear: bool = weights.get("is_nonlinear", bool)
    with errors_about(weights.origin):
        weight_format = BlockIntFormat(
            bits=sizes[0],
            group_size=sizes[1],
            super_group=sizes[2],
            has_offset=has_offset,
            is_nonlinear=is_nonlinear,
        )
    return block_int.BlockIntTensors(weight_format=weight_format)


def _compressed_tensors_floats(weights: Settings) -> WeightFormat:
    bits, group_size = weights.integer("num_bits"), weights.integer("group_size", 0, least=-1)
    if not weights.flag("symmetric", True):
        raise weights.error("floating-point weights with zero points are not supported")
    if bits == 4 and group_size in (16, 32):
        return Nvfp4Format() if group_size == 16 else Mxfp4Format()
    if bits != 8:
        raise weights.error(f"{bits}-bit floats in groups of {group_size} are not supported")
    is_mx = _has_mx_scales(weights)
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
    return "mxfp8" if _has_mx_scales(inputs) else "fp8"


def _has_mx_scales(settings: Settings) -> bool:
    is_exponent = "uint8" in settings.text("scale_dtype", "")
    return is_exponent and settings.integer("group_size", 0, least=-1) == 32


_METHODS: dict[str, Callable[[Settings], QuantScheme]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "intel/auto-round": _auto_round,
    "modelopt": _modelopt,
    "mxfp4": lambda settings: _scheme(settings, _floats(Mxfp4Format())),
    "mxfp8": _mxfp8,
    "w4afp8": _w4afp8,
}
