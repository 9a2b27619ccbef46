"""The table of model families, by `model_type`."""

from dataclasses import replace

from moe_contracts import SwigluActivation
from moe_core.dialects.experts import FusedLayout
from moe_core.routing import Llama4RenormalizeMoeRoutingMethod

from . import ernie_vl
from . import family_routing as routings
from . import family_settings as settings
from .family import ExtendedFamily, MoEFamily, every_layer, extended


class UnknownFamilyError(ValueError):
    """No family describes this `model_type`. transformers may still know the model."""


_DENSE_WIDTH = ("intermediate_size",)
_MIXTRAL = MoEFamily(
    routing=routings.mixtral, intermediate_size=_DENSE_WIDTH, block=("block_sparse_moe", "mlp")
)
_QWEN3 = MoEFamily(routing=routings.softmax_as_configured, moe_layers=settings.qwen_layers)
_QWEN2 = replace(
    _QWEN3,
    shared_width=lambda config: config.integer("shared_expert_intermediate_size", least=0),
    shared_gate=("shared_expert_gate",),
)
_GLM = MoEFamily(
    routing=routings.deepseek_v3,
    moe_layers=settings.deepseek_layers,
    shared_width=settings.deepseek_shared_width,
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
_ERNIE = MoEFamily(
    routing=routings.ernie,
    moe_layers=settings.ernie_layers,
    num_experts=("moe_num_experts",),
    top_k=("moe_k",),
    shared_width=settings.ernie_shared_width,
    dense_bias=("use_bias",),
)
_ERNIE_VL = replace(
    extended(_ERNIE),
    moe_layers=settings.listed_or_ernie_layers,
    adapt_config=ernie_vl.text_settings,
    adapt_name=ernie_vl.text_name,
    adapt_tensor=ernie_vl.text_tensor,
    left_out="the experts for image tokens",
)
_MINIMAX_M3 = replace(
    _MIXTRAL,
    routing=routings.minimax_m3,
    activation=settings.gpt_oss_activation,
    moe_layers=settings.minimax_m3_layers,
    shared_width=lambda config: config.integer("shared_intermediate_size", 3072, least=0),
)
_STEP = ExtendedFamily(
    routing=routings.step,
    layer_activations=settings.step_activations,
    moe_layers=settings.step_layers,
    num_experts=("moe_num_experts", "n_routed_experts", "num_experts"),
    top_k=("moe_top_k", "num_experts_per_tok"),
    defaults={"first_k_dense_replace": 3},
    beside_block=("moe", "share_expert"),
    router=("gate", "moe.gate"),
    shared_width=lambda config: config.integer(("share_expert_dim", "share_expert_dims"), least=0),
    shared_expert=("shared_experts", "share_expert"),
    dense_bias=("mlp_bias",),
)
_GRANITE = replace(_MIXTRAL, block=("block_sparse_moe",), router=("router.layer", "router"))
_GRANITE_SHARED = replace(
    _GRANITE,
    beside_block=("shared_mlp",),
    shared_width=lambda config: config.integer("shared_intermediate_size", 0, least=0),
)

_FAMILIES: dict[str, MoEFamily] = {
    "aria_text": MoEFamily(
        routing=routings.softmax,
        activation=settings.silu_activation,
        num_experts=("moe_num_experts",),
        top_k=("moe_topk",),
        intermediate_size=_DENSE_WIDTH,
        router=("router",),
        fused_layout=FusedLayout(transposed=True),
        shared_width=settings.aria_shared_width,
        dense_bias=("mlp_bias",),
    ),
    "bailing_moe": ExtendedFamily(
        routing=routings.bailing,
        moe_layers=settings.deepseek_layers,
        shared_width=settings.deepseek_shared_width,
        adapt_config=settings.aliased(n_shared_experts="num_shared_experts"),
    ),
    "deepseek_v2": replace(
        _GLM,
        routing=routings.deepseek_v2,
        dense_bias=("mlp_bias",),
        defaults={"n_shared_experts": 2},
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": replace(_DEEPSEEK_V3, moe_layers=settings.listed_or_deepseek_layers),
    "deepseek_v4": MoEFamily(
        routing=routings.deepseek_v4,
        activation=settings.deepseek_v4_activation,
        block=("ffn", "mlp"),
        shared_width=lambda config: config.integer("moe_intermediate_size"),
        dense_bias=("mlp_bias",),
    ),
    "ernie4_5_moe": _ERNIE,
    "ernie4_5_moe_vl": _ERNIE_VL,
    "ernie4_5_vl_moe_text": _ERNIE_VL,
    "gemma4_text": MoEFamily(
        routing=routings.gemma4,
        moe_layers=settings.gemma4_layers,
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
        shared_width=settings.gemma4_shared_width,
        shared_expert=("mlp",),
        has_branch_norms=True,
    ),
    "glm4_moe": _GLM,
    "glm4v_moe_text": _GLM,
    "glm_moe_dsa": replace(
        _GLM,
        moe_layers=settings.listed_or_deepseek_layers,
        defaults={**_GLM.defaults, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5},
    ),
    "gpt_oss": MoEFamily(
        routing=routings.softmax,
        activation=settings.gpt_oss_activation,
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
        routing=routings.softmax,
        top_k=("moe_topk",),
        intermediate_size=_DENSE_WIDTH,
        router=("gate.wg",),
        shared_width=lambda config: config.integer("intermediate_size"),
    ),
    "kimi_k2": _DEEPSEEK_V3,
    "kimi_linear": replace(
        extended(_GLM),
        activation=settings.kimi_activation,
        moe_layers=settings.listed_or_deepseek_layers,
        latent_size=("routed_expert_hidden_size",),
        defaults={**_GLM.defaults, "routed_scaling_factor": 2.446, "rms_norm_eps": 1e-5},
        block=("block_sparse_moe", "mlp"),
        adapt_config=settings.aliased(
            num_experts_per_tok="num_experts_per_token",
            n_shared_experts="num_shared_experts",
            n_group="num_expert_group",
            norm_topk_prob="moe_renormalize",
            scoring_func="moe_router_activation_func",
        ),
    ),
    "laguna": replace(
        _QWEN2,
        routing=routings.laguna,
        moe_layers=settings.laguna_layers,
        router_softcap=("moe_router_logit_softcapping",),
        shared_gate=(),
    ),
    "lfm2_moe": MoEFamily(
        routing=routings.lfm2,
        activation=lambda config: SwigluActivation(),
        moe_layers=settings.lfm2_layers,
        defaults={"use_expert_bias": True, "norm_topk_prob": True},
        block=("feed_forward",),
    ),
    "llama4_text": MoEFamily(
        routing=lambda layer: Llama4RenormalizeMoeRoutingMethod(layer.top_k),
        moe_layers=settings.llama4_layers,
        intermediate_size=_DENSE_WIDTH,
        block=("feed_forward",),
        router=("router",),
        fused_layout=FusedLayout(transposed=True),
        apply_router_weight_on_input=True,
        shared_width=lambda config: config.integer("intermediate_size"),
    ),
    "minimax": _MIXTRAL,
    "minimax_m2": replace(_MIXTRAL, routing=routings.minimax_m2),
    "minimax_m3": _MINIMAX_M3,
    "minimax_m3_vl_text": _MINIMAX_M3,
    "mistral4": replace(
        _GLM, routing=routings.mistral4, defaults={**_GLM.defaults, "first_k_dense_replace": 0}
    ),
    "mixtral": _MIXTRAL,
    "nemotron_h": MoEFamily(
        routing=routings.deepseek_v3,
        activation=settings.nemotron_activation,
        moe_layers=settings.nemotron_layers,
        latent_size=("moe_latent_size",),
        defaults={"norm_topk_prob": True},
        block=("mixer",),
        shared_width=lambda config: config.integer("moe_shared_expert_intermediate_size"),
        dense_bias=("mlp_bias",),
    ),
    "olmoe": MoEFamily(routing=routings.softmax_as_configured, intermediate_size=_DENSE_WIDTH),
    "phimoe": replace(_MIXTRAL, routing=routings.phi, router=("gate", "router")),
    "qwen2_moe": _QWEN2,
    "qwen3_5_moe_text": replace(_QWEN2, routing=routings.softmax, moe_layers=every_layer),
    "qwen3_moe": _QWEN3,
    "qwen3_next": replace(_QWEN2, defaults={"norm_topk_prob": True}),
    "qwen3_vl_moe_text": replace(
        _QWEN3, routing=routings.softmax, fused_layout=FusedLayout(transposed=None)
    ),
    "solar_open": replace(_GLM, moe_layers=every_layer),
    "step3p5": _STEP,
    "step3p7": _STEP,
}
# Their blocks do something that a family cannot describe.
_CAPACITY = "each expert has a capacity and drops the tokens beyond it, and no layer here drops any"
_UNSUPPORTED = dict.fromkeys(("nllb-moe", "switch_transformers"), _CAPACITY)


def register_family(model_type: str, family: MoEFamily) -> None:
    """Teach the loaders a `model_type`, or change what they know of one."""
    if not isinstance(family, MoEFamily):
        raise TypeError(f"family must be a MoEFamily, got {family!r}")
    _FAMILIES[model_type] = family


def get_family(model_type: str) -> MoEFamily:
    """A multimodal model's type stands for that of its text model."""
    family = _FAMILIES.get(model_type) or _FAMILIES.get(f"{model_type}_text")
    if family is None and model_type in _UNSUPPORTED:
        raise UnknownFamilyError(f"{model_type} is not supported: {_UNSUPPORTED[model_type]}")
    if family is None:
        raise UnknownFamilyError(
            f"model_type {model_type!r} is no known MoE family. moe_core.hf.load_model needs none: "
            "it takes any architecture of transformers that uses its experts interface. "
            f"moe_core.checkpoint.register_family adds one to these: {', '.join(sorted(_FAMILIES))}"
        )
    return family
