"""Each family's routing method, from its config and the router's small tensors."""

import torch
from torch import Tensor

from moe_core.routing import (
    BaseMoeRoutingMethod,
    DeepSeekV4MoeRoutingMethod,
    DefaultMoeRoutingMethod,
    MiniMaxM3MoeRoutingMethod,
    RenormalizeMoeRoutingMethod,
    SparseMixerMoeRoutingMethod,
    TopKMoeRoutingMethod,
)

from .family import LayerInfo

_BIAS_NAMES = tuple(
    f"{owner}e_score_correction_bias"
    for owner in ("gate.", "", "experts.", "moe_statics.", "gate.moe_statics.")
)


class _ExpertScaledRouting(RenormalizeMoeRoutingMethod):
    """Gemma 4: softmax over the winners, times a learned factor for each expert."""

    def __init__(self, top_k: int, per_expert_scale: Tensor) -> None:
        super().__init__(top_k)
        self.per_expert_scale: Tensor
        self.hold("per_expert_scale", per_expert_scale)

    def select(self, logits: Tensor, input_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        ids, weights = super().select(logits, input_ids)
        return ids, weights * self.per_expert_scale.to(logits.device)[ids]


def _selection_bias(layer: LayerInfo, *other_names: str) -> Tensor:
    return layer.tensor((*_BIAS_NAMES, *other_names), (layer.num_experts,), torch.float32)


def softmax(layer: LayerInfo) -> BaseMoeRoutingMethod:
    return RenormalizeMoeRoutingMethod(layer.top_k)


def mixtral(layer: LayerInfo) -> BaseMoeRoutingMethod:
    # Other models borrow this model_type, and only such a key tells that they route differently.
    layer.config.choice("scoring_func", {"softmax": None}, "softmax")
    return softmax(layer)


def softmax_as_configured(layer: LayerInfo) -> BaseMoeRoutingMethod:
    renormalize = layer.config.flag("norm_topk_prob", False)
    return softmax(layer) if renormalize else DefaultMoeRoutingMethod(layer.top_k)


def phi(layer: LayerInfo) -> BaseMoeRoutingMethod:
    if layer.top_k != 2:
        raise layer.config.error(f"Phi-MoE routes to 2 experts, not {layer.top_k}")
    return SparseMixerMoeRoutingMethod(2, layer.config.number("router_jitter_noise", 0.01))


def minimax_m2(layer: LayerInfo) -> BaseMoeRoutingMethod:
    return MiniMaxM3MoeRoutingMethod(layer.top_k, e_score_correction_bias=_selection_bias(layer))


def laguna(layer: LayerInfo) -> BaseMoeRoutingMethod:
    if layer.config.flag("moe_apply_router_weight_on_input", False):
        raise layer.config.error("moe_apply_router_weight_on_input is not supported for Laguna")
    return MiniMaxM3MoeRoutingMethod(
        layer.top_k,
        routed_scaling_factor=layer.config.number("moe_routed_scaling_factor", 1.0),
        e_score_correction_bias=_selection_bias(layer),
    )


def deepseek_v2(layer: LayerInfo) -> BaseMoeRoutingMethod:
    config = layer.config
    grouped = config.choice(
        "topk_method", {"greedy": False, "group_limited_greedy": True}, "greedy"
    )
    return TopKMoeRoutingMethod(
        layer.top_k,
        scoring="softmax",
        renormalize=False,  # as transformers, whatever norm_topk_prob says
        routed_scaling_factor=config.number("routed_scaling_factor", 1.0),
        n_group=config.integer("n_group") if grouped else 1,
        topk_group=config.integer("topk_group") if grouped else 1,
        group_score="max",
    )


def deepseek_v3(layer: LayerInfo) -> BaseMoeRoutingMethod:
    config = layer.config
    config.choice("scoring_func", {"sigmoid": None}, "sigmoid")
    return TopKMoeRoutingMethod(
        layer.top_k,
        scoring="sigmoid",
        renormalize=config.flag("norm_topk_prob", False),
        routed_scaling_factor=config.number("routed_scaling_factor", 1.0),
        e_score_correction_bias=_selection_bias(layer),
        n_group=config.integer("n_group", 1),
        topk_group=config.integer("topk_group", 1),
    )


def deepseek_v4(layer: LayerInfo) -> BaseMoeRoutingMethod:
    config = layer.config
    config.choice("scoring_func", {"sqrtsoftplus": None}, "sqrtsoftplus")
    hashed = ["hash_moe"] * config.integer("num_hash_layers", 3, least=0)
    kinds = config.items("mlp_layer_types", str, hashed)
    factor = config.number("routed_scaling_factor", 1.5)
    if kinds[layer.layer_idx : layer.layer_idx + 1] == ["hash_moe"]:
        shape = (config.integer("vocab_size"), layer.top_k)
        table = layer.tensor(("gate.tid2eid", "tid2eid"), shape, torch.int64)
        return DeepSeekV4MoeRoutingMethod(layer.top_k, 1, 1, factor, callable_tid2eid=table)
    bias = _selection_bias(layer, "gate.bias")
    return DeepSeekV4MoeRoutingMethod(layer.top_k, 1, 1, factor, bias, is_hashed=False)


def ernie(layer: LayerInfo) -> BaseMoeRoutingMethod:
    return TopKMoeRoutingMethod(
        layer.top_k,
        scoring="softmax",
        renormalize=True,
        norm_floor=layer.config.number("moe_norm_min", 1e-12),
        e_score_correction_bias=_selection_bias(layer),
    )


def gemma4(layer: LayerInfo) -> BaseMoeRoutingMethod:
    scale = layer.tensor(("router.per_expert_scale",), (layer.num_experts,), torch.float32)
    return _ExpertScaledRouting(layer.top_k, scale)


def minimax_m3(layer: LayerInfo) -> BaseMoeRoutingMethod:
    layer.config.choice("scoring_func", {"sigmoid": None}, "sigmoid")
    return MiniMaxM3MoeRoutingMethod(
        layer.top_k,
        routed_scaling_factor=layer.config.number("routed_scaling_factor", 2.0),
        e_score_correction_bias=_selection_bias(layer),
    )


def step(layer: LayerInfo) -> BaseMoeRoutingMethod:
    config = layer.config
    config.choice(("moe_router_activation", "scoring_func"), {"sigmoid": None}, "sigmoid")
    if not config.flag("norm_expert_weight", True):
        raise config.error("norm_expert_weight = false is not supported")
    return MiniMaxM3MoeRoutingMethod(
        layer.top_k,
        routed_scaling_factor=config.number("moe_router_scaling_factor", 1.0),
        e_score_correction_bias=_selection_bias(layer, "moe.router_bias"),
    )


def lfm2(layer: LayerInfo) -> BaseMoeRoutingMethod:
    config = layer.config
    has_bias = config.flag("use_expert_bias", False)
    return TopKMoeRoutingMethod(
        layer.top_k,
        scoring="sigmoid",
        renormalize=config.flag("norm_topk_prob", False),
        norm_epsilon=1e-6,
        routed_scaling_factor=config.number("routed_scaling_factor", 1.0),
        e_score_correction_bias=_selection_bias(layer, "expert_bias") if has_bias else None,
    )


def mistral4(layer: LayerInfo) -> BaseMoeRoutingMethod:
    config = layer.config
    return TopKMoeRoutingMethod(
        layer.top_k,
        scoring="softmax",
        renormalize=config.flag("norm_topk_prob", False),
        routed_scaling_factor=config.number("routed_scaling_factor", 1.0),
        n_group=config.integer("n_group", 1),
        topk_group=config.integer("topk_group", 1),
    )


def bailing(layer: LayerInfo) -> BaseMoeRoutingMethod:
    """Ling 1 and Ling 2 share a model_type. Neither renormalizes a single weight."""
    config = layer.config
    is_second = config.values.get("architectures") == ["BailingMoeV2ForCausalLM"]
    scorings = {"sigmoid": True} if is_second else {"softmax": False, "sigmoid": True}
    if not config.choice("score_function", scorings, "sigmoid" if is_second else "softmax"):
        return softmax_as_configured(layer) if layer.top_k > 1 else DefaultMoeRoutingMethod(1)
    for key in ("norm_topk_prob", "moe_router_enable_expert_bias"):
        if not config.flag(key, True):
            raise config.error(f"{key} = false is not supported: Ling 2's own code ignores it")
    return TopKMoeRoutingMethod(
        layer.top_k,
        scoring="sigmoid",
        renormalize=layer.top_k > 1,
        routed_scaling_factor=config.number("routed_scaling_factor"),
        e_score_correction_bias=_selection_bias(layer, "gate.expert_bias"),
        n_group=config.integer("n_group"),
        topk_group=config.integer("topk_group"),
    )
