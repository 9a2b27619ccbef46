"""Builds a block from a checkpoint."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from moe_core.comm.ranks import Ranks
from moe_core.config import ModelConfig
from moe_core.dense.linear import KernelLinear
from moe_core.layer.arguments import checked_config
from moe_core.layer.block import MoEBlock, Router, SharedExpert

from .files import ModelName
from .stored_layer import StoredLayer, open_layer

_TO_LATENT = ("fc1_latent_proj", "routed_expert_down_proj")
_FROM_LATENT = ("fc2_latent_proj", "routed_expert_up_proj")


def load_moe_block(
    model: ModelName,
    layer_idx: int,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    model_config: ModelConfig | None = None,
    *,
    gguf_file: str | None = None,
) -> MoEBlock:
    """Read one MoE block of a hub model, a folder or a GGUF file, and nothing else of it.

    `dtype` defaults to the checkpoint's. Quantized experts stay packed. If `model_config` names a
    weight format, unquantized experts are quantized to it.
    """
    model_config = checked_config(model_config)
    target = torch.get_default_device() if device is None else torch.device(device)
    with Ranks(model_config.mapping, target).all_or_none("reading the checkpoint"):
        layer = open_layer(model, layer_idx, dtype, gguf_file)
        router, shared_expert = _router(layer), _shared_expert(layer)
        before_experts, after_experts = _around_experts(layer)
        layer.check_all_read()
    experts = layer.experts.create_layer(
        layer.routing_method, layer.layer_idx, device, model_config
    )
    for module in (router, shared_expert, before_experts, after_experts):
        if module is not None:
            module.to(experts.device).requires_grad_(False)
    return MoEBlock(router, experts, shared_expert, before_experts, after_experts).eval()


def _router(layer: StoredLayer) -> Router:
    config, family, input_scale = layer.config, layer.family, None
    if family.has_branch_norms:
        size = config.integer("hidden_size")
        input_scale = layer.tensor(("router.scale",), (size,), torch.float32) * size**-0.5
    return Router(
        *layer.router(),
        softcap=config.number(family.router_softcap, 0.0) if family.router_softcap else 0.0,
        input_scale=input_scale,
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
    )


def _shared_expert(layer: StoredLayer) -> nn.Module | None:
    config, family = layer.config, layer.family
    hidden_size, width = config.integer("hidden_size"), family.shared_width(config)
    gate = _linear(layer, family.shared_gate, 1, hidden_size) if family.shared_gate else None
    if not width:
        return None

    def names(*projections: str) -> list[str]:
        return [f"{owner}.{name}" for owner in family.shared_expert for name in projections]

    (_, activation), w3 = layer.description.activations(layer.layer_idx), None
    if any(map(layer.has_module, fused := names("input_linear", "gate_up_proj"))):
        both, _ = layer.matrix(fused, 2 * width, hidden_size, bias=False)
        w1, w3 = (_module(half, None, layer.problem.dtype) for half in both.chunk(2))
    elif activation.is_gated:
        w1 = _linear(layer, names("gate_proj", "w1"), width, hidden_size)
        w3 = _linear(layer, names("up_proj", "w3"), width, hidden_size)
    else:
        w1 = _linear(layer, names("up_proj", "w1"), width, hidden_size)
    w2 = _linear(layer, names("down_proj", "w2", "output_linear"), hidden_size, width)
    expert = SharedExpert(w1, w3, w2, activation, gate)
    if not family.has_branch_norms:
        return expert
    return nn.Sequential(
        _norm(layer, "pre_feedforward_layernorm"),
        expert,
        _norm(layer, "post_feedforward_layernorm_1"),
    )


def _around_experts(layer: StoredLayer) -> tuple[nn.Module | None, nn.Module | None]:
    config, family = layer.config, layer.family
    if family.has_branch_norms:
        before = _norm(layer, "pre_feedforward_layernorm_2")
        return before, _norm(layer, "post_feedforward_layernorm_2")
    if config.has(family.latent_size):
        hidden_size, latent_size = config.integer("hidden_size"), layer.problem.hidden_size
        before = _linear(layer, _TO_LATENT, latent_size, hidden_size)
        after = _linear(layer, _FROM_LATENT, hidden_size, latent_size)
        if config.flag("latent_moe_use_norm", False):
            return before, nn.Sequential(_norm(layer, "routed_expert_norm", latent_size), after)
        return before, after
    return None, None


def _linear(layer: StoredLayer, names: Sequence[str], n: int, k: int) -> nn.Linear:
    has_bias = any(layer.config.flag(key, False) for key in layer.family.dense_bias)
    return _module(*layer.matrix(names, n, k, bias=has_bias), layer.problem.dtype)


def _module(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> nn.Linear:
    linear = KernelLinear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight.to(dtype, copy=True))
    if bias is not None:
        linear.bias = nn.Parameter(bias.to(dtype, copy=True))
    return linear


def _norm(layer: StoredLayer, name: str, size: int | None = None) -> nn.Module:
    shape = (size or layer.config.integer("hidden_size"),)
    norm = nn.RMSNorm(shape[0], layer.config.number("rms_norm_eps", 1e-6), device="meta")
    norm.weight = nn.Parameter(layer.tensor((f"{name}.weight",), shape, layer.problem.dtype))
    return norm
