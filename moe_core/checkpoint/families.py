"""The table of model families, by `model_type`."""

from dataclasses import replace

import torch
from torch import Tensor

from moe_contracts import Activation, SimpleActivation, SwigluActivation, SwigluBiasActivation
from moe_core.dialects.experts import FusedLayout
from moe_core.dialects.settings import Settings
from moe_core.routing import (
    BaseMoeRoutingMethod,
    DeepSeekV4MoeRoutingMethod,
    DefaultMoeRoutingMethod,
    Llama4RenormalizeMoeRoutingMethod,
    MiniMaxM3MoeRoutingMethod,
    RenormalizeMoeRoutingMethod,
    SparseMixerMoeRoutingMethod,
    TopKMoeRoutingMethod,
)

from .family import LayerInfo, MoEFamily, every_layer

_BIAS_NAMES = tuple(
    f"{owner}e_score_correction_bias"
    for owner in ("gate.", "", "experts.", "moe_statics.", "gate.moe_statics.")
)


class UnknownFamilyError(ValueError):
    """No family describes this `model_type`. transformers may still know the model."""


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


def _softmax(layer: LayerInfo) -> BaseMoeRoutingMethod:
    return RenormalizeMoeRoutingMethod(layer.top_k)


def _mixtral(layer: LayerInfo) -> BaseMoeRoutingMethod:
    # Other models borrow this model_type, and only such a key tells that they route differently.
    layer.config.choice("scoring_func", {"softmax": None}, "softmax")
    return _softmax(layer)


def _softmax_as_configured(layer: LayerInfo) -> BaseMoeRoutingMethod:
    renormalize = layer.config.flag("norm_topk_prob", False)
    return _softmax(layer) if renormalize else DefaultMoeRoutingMethod(layer.top_k)


def _phi(layer: LayerInfo) -> BaseMoeRoutingMethod:
    if layer.top_k != 2:
        raise layer.config.error(f"Phi-MoE routes to 2 experts, not {layer.top_k}")
    return SparseMixerMoeRoutingMethod(2, layer.config.number("router_jitter_noise", 0.01))


def _minimax(layer: LayerInfo) -> BaseMoeRoutingMethod:
    return MiniMaxM3MoeRoutingMethod(layer.top_k, e_score_correction_bias=_selection_bias(layer))


def _laguna(layer: LayerInfo) -> BaseMoeRoutingMethod:
    if layer.config.flag("moe_apply_router_weight_on_input", False):
        raise layer.config.error("moe_apply_router_weight_on_input is not supported for Laguna")
    return MiniMaxM3MoeRoutingMethod(
        layer.top_k,
        routed_scaling_factor=layer.config.number("moe_routed_scaling_factor", 1.0),
        e_score_correction_bias=_selection_bias(layer),
    )


def _deepseek_v2(layer: LayerInfo) -> BaseMoeRoutingMethod:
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


def _deepseek_v3(layer: LayerInfo) -> BaseMoeRoutingMethod:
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


def _deepseek_v4(layer: LayerInfo) -> BaseMoeRoutingMethod:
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


def _ernie(layer: LayerInfo) -> BaseMoeRoutingMethod:
    return TopKMoeRoutingMethod(
        layer.top_k,
        scoring="softmax",
        renormalize=True,
        norm_floor=layer.config.number("moe_norm_min", 1e-12),
        e_score_correction_bias=_selection_bias(layer),
    )


def _gemma4(layer: LayerInfo) -> BaseMoeRoutingMethod:
    scale = layer.tensor(("router.per_expert_scale",), (layer.num_experts,), torch.float32)
    return _ExpertScaledRouting(layer.top_k, scale)


def _gpt_oss_activation(config: Settings) -> Activation:
    alpha, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)
    return SwigluBiasActivation(alpha, 1.0, limit)


def _deepseek_v4_activation(config: Settings) -> Activation:
    clamped = SwigluActivation(config.number("swiglu_limit", 10.0))
    return config.choice("hidden_act", {"silu": clamped, "swish": clamped}, "silu")


def _nemotron_activation(config: Settings) -> Activation:
    choices = {name: SimpleActivation(name) for name in ("relu2", "relu", "silu", "gelu")}
    return config.choice("mlp_hidden_act", choices, "relu2")


def _indices(config: Settings) -> range:
    return range(config.integer("num_hidden_layers"))


def _qwen_layers(config: Settings) -> list[bool]:
    step, dense = config.integer("decoder_sparse_step", 1), config.items("mlp_only_layers", int, ())
    return [(i + 1) % step == 0 and i not in dense for i in _indices(config)]


def _deepseek_layers(config: Settings) -> list[bool]:
    return [i >= config.integer("first_k_dense_replace", 0, least=0) for i in _indices(config)]


def _llama4_layers(config: Settings) -> list[bool]:
    step = config.integer("interleave_moe_layer_step", 1)
    chosen = config.items("moe_layers", int, list(_indices(config)[step - 1 :: step]))
    return [i in chosen for i in _indices(config)]


def _nemotron_layers(config: Settings) -> list[bool]:
    if config.has("layers_block_type"):
        return [kind == "moe" for kind in config.items("layers_block_type", str)]
    return [kind == "E" for kind in config.text("hybrid_override_pattern")]


def _ernie_layers(config: Settings) -> list[bool]:
    first = config.integer("moe_layer_start_index", 1, least=0)
    last = config.integer("moe_layer_end_index", -1, least=-1)
    step = config.integer("moe_layer_interval", 1)
    return [
        i >= first and (last == -1 or i <= last) and (i + 1) % step == 0 for i in _indices(config)
    ]


def _laguna_layers(config: Settings) -> list[bool]:
    default = ["sparse" if i else "dense" for i in _indices(config)]
    return [kind == "sparse" for kind in config.items("mlp_layer_types", str, default)]


def _gemma4_layers(config: Settings) -> list[bool]:
    return every_layer(config) if config.flag("enable_moe_block", False) else []


def _deepseek_shared_width(config: Settings) -> int:
    return config.integer("moe_intermediate_size") * config.integer("n_shared_experts", 0, least=0)


def _ernie_shared_width(config: Settings) -> int:
    count = config.integer("moe_num_shared_experts", 2, least=0)
    return config.integer("moe_intermediate_size") * count


def _gemma4_shared_width(config: Settings) -> int:
    if config.flag("use_double_wide_mlp", False) and config.values.get("num_kv_shared_layers"):
        raise config.error("use_double_wide_mlp beside experts is not supported")
    return config.integer("intermediate_size")


_DENSE_WIDTH = ("intermediate_size",)
_MIXTRAL = MoEFamily(
    routing=_mixtral, intermediate_size=_DENSE_WIDTH, block=("block_sparse_moe", "mlp")
)
_QWEN3 = MoEFamily(routing=_softmax_as_configured, moe_layers=_qwen_layers)
_QWEN2 = replace(
    _QWEN3,
    shared_width=lambda config: config.integer("shared_expert_intermediate_size", least=0),
    shared_gate=("shared_expert_gate",),
)
_GLM = MoEFamily(
    routing=_deepseek_v3,
    moe_layers=_deepseek_layers,
    shared_width=_deepseek_shared_width,
    defaults={"first_k_dense_replace": 1, "n_shared_experts": 1, "norm_topk_prob": True},
)
_DEEPSEEK_V3 = replace(
    _GLM,
    defaults={
        **_GLM.defaults,
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    },
)
_GRANITE = replace(_MIXTRAL, block=("block_sparse_moe",), router=("router.layer", "router"))
_GRANITE_SHARED = replace(
    _GRANITE,
    beside_block=("shared_mlp",),
    shared_width=lambda config: config.integer("shared_intermediate_size", 0, least=0),
)

_FAMILIES: dict[str, MoEFamily] = {
    "deepseek_v2": replace(
        _GLM, routing=_deepseek_v2, dense_bias=("mlp_bias",), defaults={"n_shared_experts": 2}
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v4": MoEFamily(
        routing=_deepseek_v4,
        activation=_deepseek_v4_activation,
        block=("ffn", "mlp"),
        shared_width=lambda config: config.integer("moe_intermediate_size"),
        dense_bias=("mlp_bias",),
    ),
    "ernie4_5_moe": MoEFamily(
        routing=_ernie,
        moe_layers=_ernie_layers,
        num_experts=("moe_num_experts",),
        top_k=("moe_k",),
        shared_width=_ernie_shared_width,
        dense_bias=("use_bias",),
    ),
    "gemma4_text": MoEFamily(
        routing=_gemma4,
        moe_layers=_gemma4_layers,
        top_k=("top_k_experts",),
        defaults={"hidden_activation": "gelu_pytorch_tanh"},
        block=(),
        beside_block=(
            "router",
            "experts",
            "moe",  # ModelOpt's owner of the experts
            "mlp",
            "pre_feedforward_layernorm",
            "pre_feedforward_layernorm_2",
            "post_feedforward_layernorm_1",
            "post_feedforward_layernorm_2",
        ),
        router=("router.proj",),
        shared_width=_gemma4_shared_width,
        shared_expert=("mlp",),
        has_branch_norms=True,
    ),
    "glm4_moe": _GLM,
    "gpt_oss": MoEFamily(
        routing=_softmax,
        activation=_gpt_oss_activation,
        top_k=("num_experts_per_tok", "experts_per_token"),
        intermediate_size=_DENSE_WIDTH,
        router=("router", "gate"),
        router_has_bias=True,
        fused_layout=FusedLayout(transposed=True, interleaved=True),
        experts_have_bias=True,
    ),
    "granitemoe": _GRANITE,
    "granitemoehybrid": replace(_GRANITE_SHARED, defaults={"shared_intermediate_size": 1024}),
    "granitemoeshared": _GRANITE_SHARED,
    "hunyuan_v1_moe": MoEFamily(
        routing=_softmax,
        top_k=("moe_topk",),
        intermediate_size=_DENSE_WIDTH,
        router=("gate.wg",),
        shared_width=lambda config: config.integer("intermediate_size"),
    ),
    "kimi_k2": _DEEPSEEK_V3,
    "laguna": replace(
        _QWEN2,
        routing=_laguna,
        moe_layers=_laguna_layers,
        router_softcap=("moe_router_logit_softcapping",),
        shared_gate=(),
    ),
    "llama4_text": MoEFamily(
        routing=lambda layer: Llama4RenormalizeMoeRoutingMethod(layer.top_k),
        moe_layers=_llama4_layers,
        intermediate_size=_DENSE_WIDTH,
        block=("feed_forward",),
        router=("router",),
        fused_layout=FusedLayout(transposed=True),
        apply_router_weight_on_input=True,
        shared_width=lambda config: config.integer("intermediate_size"),
    ),
    "minimax_m2": replace(_MIXTRAL, routing=_minimax),
    "mixtral": _MIXTRAL,
    "nemotron_h": MoEFamily(
        routing=_deepseek_v3,
        activation=_nemotron_activation,
        moe_layers=_nemotron_layers,
        latent_size=("moe_latent_size",),
        defaults={"norm_topk_prob": True},
        block=("mixer",),
        shared_width=lambda config: config.integer("moe_shared_expert_intermediate_size"),
        dense_bias=("mlp_bias",),
    ),
    "olmoe": MoEFamily(routing=_softmax_as_configured, intermediate_size=_DENSE_WIDTH),
    "phimoe": replace(_MIXTRAL, routing=_phi, router=("gate", "router")),
    "qwen2_moe": _QWEN2,
    "qwen3_5_moe_text": replace(_QWEN2, routing=_softmax, moe_layers=every_layer),
    "qwen3_moe": _QWEN3,
    "qwen3_next": replace(_QWEN2, defaults={"norm_topk_prob": True}),
    "qwen3_vl_moe_text": replace(
        _QWEN3, routing=_softmax, fused_layout=FusedLayout(transposed=None)
    ),
}


def register_family(model_type: str, family: MoEFamily) -> None:
    """Teach the loaders a `model_type`, or change what they know of one."""
    if not isinstance(family, MoEFamily):
        raise TypeError(f"family must be a MoEFamily, got {family!r}")
    _FAMILIES[model_type] = family


def get_family(model_type: str) -> MoEFamily:
    """A multimodal model's type stands for that of its text model."""
    family = _FAMILIES.get(model_type) or _FAMILIES.get(f"{model_type}_text")
    if family is None:
        raise UnknownFamilyError(
            f"model_type {model_type!r} is no known MoE family. moe_core.hf.load_model needs none, "
            "and takes any architecture of transformers. moe_core.checkpoint.register_family "
            f"adds one to these: {', '.join(sorted(_FAMILIES))}"
        )
    return family
