"""What each family's config says of its activation, its MoE layers and its shared expert."""

import re
from collections.abc import Callable
from dataclasses import replace

from moe_contracts import (
    Activation,
    SimpleActivation,
    SiTuActivation,
    SwigluActivation,
    SwigluBiasActivation,
)
from moe_core.dialects.settings import Settings

from .family import every_layer, gated_activation


def aliased(**aliases: str) -> Callable[[Settings], Settings]:
    """Lets a family's own keys, the values here, stand for the usual ones."""

    def adapt(config: Settings) -> Settings:
        values = dict(config.values)
        for usual, own in aliases.items():
            if own in values and values.setdefault(usual, values[own]) != values[own]:
                raise config.error(
                    f"{own} = {values[own]!r} contradicts {usual} = {values[usual]!r}"
                )
        return replace(config, values=values)

    return adapt


def gpt_oss_activation(config: Settings) -> Activation:
    alpha, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)
    return SwigluBiasActivation(alpha, 1.0, limit)


def deepseek_v4_activation(config: Settings) -> Activation:
    clamped = SwigluActivation(config.number("swiglu_limit", 10.0))
    return config.choice("hidden_act", {"silu": clamped, "swish": clamped}, "silu")


def nemotron_activation(config: Settings) -> Activation:
    choices = {name: SimpleActivation(name) for name in ("relu2", "relu", "silu", "gelu")}
    return config.choice("mlp_hidden_act", choices, "relu2")


def silu_activation(config: Settings) -> Activation:
    """For families whose experts ignore `hidden_act`, which the shared expert may not."""
    return config.choice("hidden_act", dict.fromkeys(("silu", "swish"), SwigluActivation()), "silu")


def kimi_activation(config: Settings) -> Activation:
    if config.text("hidden_act", "silu") != "situ":
        return gated_activation(config)
    caps = config.number("activation_situ_beta"), config.number("activation_situ_linear_beta")
    return SiTuActivation(*caps)


def step_activations(config: Settings, layer_idx: int) -> tuple[Activation, Activation]:
    def clamped(key: str) -> Activation:
        limits: list[float | None] = config.get(key, list[float | None], [])
        if limits and layer_idx >= len(limits):
            raise config.error(f"{key} has no entry for layer {layer_idx}")
        limit = limits[layer_idx] if limits else None
        return SwigluActivation(limit, clamp_after_silu=True) if limit else SwigluActivation()

    return clamped("swiglu_limits"), clamped("swiglu_limits_shared")


def _indices(config: Settings) -> range:
    return range(config.integer("num_hidden_layers"))


def qwen_layers(config: Settings) -> list[bool]:
    step, dense = config.integer("decoder_sparse_step", 1), config.items("mlp_only_layers", int, ())
    return [(i + 1) % step == 0 and i not in dense for i in _indices(config)]


def deepseek_layers(config: Settings) -> list[bool]:
    return [i >= config.integer("first_k_dense_replace", 0, least=0) for i in _indices(config)]


def llama4_layers(config: Settings) -> list[bool]:
    step = config.integer("interleave_moe_layer_step", 1)
    chosen = config.items("moe_layers", int, list(_indices(config)[step - 1 :: step]))
    return [i in chosen for i in _indices(config)]


def nemotron_layers(config: Settings) -> list[bool]:
    if config.has("layers_block_type"):
        return [kind == "moe" for kind in config.items("layers_block_type", str)]
    return [kind == "E" for kind in config.text("hybrid_override_pattern")]


def ernie_layers(config: Settings) -> list[bool]:
    first = config.integer("moe_layer_start_index", 1, least=0)
    last = config.integer("moe_layer_end_index", -1, least=-1)
    step = config.integer("moe_layer_interval", 1)
    return [
        i >= first and (last == -1 or i <= last) and (i + 1) % step == 0 for i in _indices(config)
    ]


def laguna_layers(config: Settings) -> list[bool]:
    return _listed_layers(config) or [i > 0 for i in _indices(config)]


def listed_or_deepseek_layers(config: Settings) -> list[bool]:
    return _listed_layers(config) or deepseek_layers(config)


def listed_or_ernie_layers(config: Settings) -> list[bool]:
    return _listed_layers(config) or ernie_layers(config)


def minimax_m3_layers(config: Settings) -> list[bool]:
    return _listed_layers(config) or _flagged_layers(config) or deepseek_layers(config)


def step_layers(config: Settings) -> list[bool]:
    if config.has("mlp_layer_types") or not config.has("moe_layers_enum"):
        return minimax_m3_layers(config)
    chosen = config.values["moe_layers_enum"]
    if isinstance(chosen, str):
        if not re.fullmatch(r"[0-9, ]*", chosen):
            raise config.error(f"moe_layers_enum must list layers, got {chosen!r}")
        chosen = list(map(int, re.findall(r"[0-9]+", chosen)))
    else:
        chosen = config.items("moe_layers_enum", int)
    return [i in chosen for i in _indices(config)]


def lfm2_layers(config: Settings) -> list[bool]:
    return [i >= config.integer("num_dense_layers", 2, least=0) for i in _indices(config)]


def _listed_layers(config: Settings) -> list[bool]:
    """Empty if there is no such list. It may go on with the layers of a draft head."""
    kinds = config.items("mlp_layer_types", str, ())
    return [kind == "sparse" for kind in kinds[: config.integer("num_hidden_layers")]]


def _flagged_layers(config: Settings) -> list[bool]:
    flags = config.items("moe_layer_freq", int, ())
    return [bool(flag) for flag in flags[: config.integer("num_hidden_layers")]]


def gemma4_layers(config: Settings) -> list[bool]:
    return every_layer(config) if config.flag("enable_moe_block", False) else []


def deepseek_shared_width(config: Settings) -> int:
    return config.integer("moe_intermediate_size") * config.integer("n_shared_experts", 0, least=0)


def ernie_shared_width(config: Settings) -> int:
    count = config.integer("moe_num_shared_experts", 2, least=0)
    return config.integer("moe_intermediate_size") * count


def gemma4_shared_width(config: Settings) -> int:
    if config.flag("use_double_wide_mlp", False) and config.values.get("num_kv_shared_layers"):
        raise config.error("use_double_wide_mlp beside experts is not supported")
    return config.integer("intermediate_size")


def aria_shared_width(config: Settings) -> int:
    count = config.integer("moe_num_shared_experts", 2, least=0)
    return config.integer("intermediate_size") * count
