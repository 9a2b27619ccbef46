"""Tiny random models of every family, built by transformers, with every option in play."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from moe_core.checkpoint.description import describe_files
from moe_core.checkpoint.files import ModelFiles

VOCABULARY = 64
_BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# 2I = H, so that the shape of gate_up_proj cannot tell its orientation.
_LOCAL = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 16}
_QWEN = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
_QWEN_DENSE = {**_QWEN, "intermediate_size": 24}
_LINEAR_ATTENTION = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "shared_expert_intermediate_size": 24,
}
_DEEPSEEK = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "intermediate_size": 24,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
_MLA = {
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
_NEMOTRON = {
    "layers_block_type": ["full_attention", "moe"],
    "head_dim": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 24,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.7,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_VISION |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4}

# A case is a model_type, then anything after a "+". Its last layer is always an MoE layer.
CASES = {
    "mixtral": _LOCAL,
    "phimoe": {**_LOCAL, "router_jitter_noise": 0.3},
    "minimax_m2": {**_LOCAL, "head_dim": 16},
    "qwen2_moe": {**_QWEN_DENSE, "shared_expert_intermediate_size": 24, "decoder_sparse_step": 2},
    "qwen3_moe": {**_QWEN_DENSE, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen3_next": {**_QWEN_DENSE, **_LINEAR_ATTENTION},
    "qwen3_5_moe": {
        "text_config": {**_QWEN, **_LINEAR_ATTENTION},
        "vision_config": _QWEN_VISION,
    },
    "qwen3_vl_moe": {
        "text_config": {**_QWEN_DENSE, "head_dim": 16, "rope_parameters": _MROPE},
        "vision_config": {**_QWEN_VISION, "deepstack_visual_indexes": []},
    },
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 16},
    "deepseek_v2": {**_DEEPSEEK, **_MLA, "topk_method": "group_limited_greedy", "mlp_bias": True},
    "deepseek_v3": {**_DEEPSEEK, **_MLA},
    "glm4_moe": {**_DEEPSEEK, "norm_topk_prob": False, "head_dim": 16},
    "deepseek_v4": {
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 16,
        "mlp_layer_types": ["hash_moe", "moe"],
        "swiglu_limit": 0.7,
        "routed_scaling_factor": 1.7,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "q_lora_rank": 8,
        "o_groups": 2,
        "o_lora_rank": 8,
    },
    "gpt_oss": {
        **_LOCAL,
        "intermediate_size": 32,
        "head_dim": 16,
        "swiglu_limit": 0.9,
        "swiglu_alpha": 1.3,
    },
    "llama4_text": {
        **_LOCAL,
        "head_dim": 16,
        "intermediate_size_mlp": 24,
        "interleave_moe_layer_step": 2,
    },
    "granitemoe": _LOCAL,
    "granitemoeshared": {**_LOCAL, "shared_intermediate_size": 24, "hidden_act": "gelu"},
    "granitemoehybrid": {
        **_LOCAL,
        "shared_intermediate_size": 24,
        "layer_types": ["attention", "attention"],
        "mamba_n_heads": 4,
    },
    "nemotron_h": _NEMOTRON,
    "nemotron_h+latent": {**_NEMOTRON, "moe_latent_size": 16, "mlp_bias": True},
    "hunyuan_v1_moe": {
        "num_experts": 8,
        "moe_topk": [2, 3],
        "intermediate_size": 16,
        "head_dim": 16,
    },
    "ernie4_5_moe": {
        "moe_num_experts": 8,
        "moe_k": 3,
        "moe_intermediate_size": 16,
        "intermediate_size": 24,
        "moe_norm_min": 0.7,
        "use_bias": True,
    },
    "laguna": {
        **_QWEN_DENSE,
        "head_dim": 16,
        "shared_expert_intermediate_size": 24,
        "moe_routed_scaling_factor": 1.7,
        "moe_router_logit_softcapping": 0.8,
    },
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 16,
        "intermediate_size": 24,
        "head_dim": 16,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 0,
    },
}
_SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_SMALL_TOWER |= {"num_attention_heads": 2}
CASES["llama4"] = {
    "text_config": CASES["llama4_text"],
    "vision_config": _SMALL_TOWER
    | {
        "image_size": 28,
        "vision_output_dim": 16,
        "projector_input_dim": 16,
        "projector_output_dim": 16,
    },
}
CASES["gemma4"] = {"text_config": CASES["gemma4_text"]}
CASES["kimi_k25"] = {
    "text_config": CASES["deepseek_v3"],
    "vision_config": _SMALL_TOWER,
    "projection_hidden_size": 16,
}

_LISTED = {"mlp_layer_types": ["sparse", "dense", "sparse"], "num_hidden_layers": 3}
_INDEXER = {"index_head_dim": 8, "index_n_heads": 2}
# These are held to transformers' blocks only. Their whole models are tested as any architecture is.
BLOCK_CASES = {
    "aria_text": {"moe_num_experts": 8, "moe_topk": 3, "intermediate_size": 16, "mlp_bias": True},
    "deepseek_v32": {**_DEEPSEEK, **_MLA, **_INDEXER},
    "glm_moe_dsa": {**_DEEPSEEK, **_MLA, **_INDEXER, **_LISTED},
    "glm4v_moe": {
        "text_config": {**_DEEPSEEK, "head_dim": 16},
        "vision_config": _QWEN_VISION,
    },
    "ernie4_5_vl_moe": {
        "text_config": {
            "moe_num_experts": 8,
            "moe_k": 3,
            "moe_intermediate_size": [16, 8],
            "intermediate_size": 24,
            "rope_parameters": _MROPE | {"mrope_section": [3, 3, 2]},
        },
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
    },
    "kimi_linear": {
        **_MLA,
        **_LISTED,
        "num_experts": 8,
        "num_experts_per_token": 3,
        "num_shared_experts": 2,
        "num_expert_group": 4,
        "topk_group": 2,
        "moe_renormalize": False,
        "moe_intermediate_size": 16,
        "intermediate_size": 24,
        "layer_types": ["full_attention"] * 3,
    },
    "lfm2_moe": {
        **_QWEN_DENSE,
        "layer_types": ["conv", "full_attention"],
        "num_dense_layers": 1,
        "routed_scaling_factor": 1.7,
    },
    "minimax": {**_LOCAL, "head_dim": 16},
    "minimax_m3_vl": {
        "text_config": {
            **_LOCAL,
            "head_dim": 16,
            "moe_layer_freq": [0, 1],
            "dense_intermediate_size": 24,
            "shared_intermediate_size": 24,
            "routed_scaling_factor": 1.7,
            "swiglu_limit": 0.9,
            "swiglu_alpha": 1.3,
        },
        "vision_config": _SMALL_TOWER,
        "projector_hidden_size": 16,
    },
    "mistral3": {
        "text_config": {"model_type": "mistral4", **_DEEPSEEK, **_MLA},
        "vision_config": {"model_type": "pixtral", **_SMALL_TOWER, "image_size": 32},
    },
    "solar_open": {**_DEEPSEEK, "head_dim": 16},
    "step3p7": {
        "text_config": {
            "n_routed_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 16,
            "intermediate_size": 24,
            "share_expert_dim": 24,
            "head_dim": 16,
            "sliding_window": 8,
            "num_hidden_layers": 3,
            "moe_layers_enum": "1,2",
            "moe_router_scaling_factor": 1.7,
            "swiglu_limits": [0, 0, 0.7],
            "swiglu_limits_shared": [0, 0.5, 0.9],
        },
        "vision_config": _SMALL_TOWER | {"image_size": 28},
    },
}
BLOCK_CASES["lfm2_moe+unbiased"] = BLOCK_CASES["lfm2_moe"] | {
    "use_expert_bias": False,
    "norm_topk_prob": False,
}


def build(case, **changes):
    """A model in fp32 with eager experts. No tensor is left at zero or one."""
    model_type, settings = case.partition("+")[0], (CASES | BLOCK_CASES)[case] | changes
    if "text_config" in settings:
        settings = settings | {"text_config": _BASE | settings["text_config"]}
        auto = transformers.AutoModelForImageTextToText
    else:
        settings, auto = _BASE | settings, transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(model_type, **settings)
    config._experts_implementation = "eager"
    model = auto.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCABULARY, 8, generator=generator).argsort()[:, :3])
        elif tensor.is_floating_point():
            is_factor = tensor.ndim == 1 and ("norm" in name or "scal" in name)
            tensor.normal_(float(is_factor), 0.2, generator=generator)
    return model


def describe_model(model):
    return describe_files(ModelFiles(model))


def token_ids(count=12):
    return torch.randint(3, VOCABULARY, (2, count), generator=torch.Generator().manual_seed(1))


def tokens(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(2))


def decoder_layers(model):
    modules = model.named_modules()
    return next(m for name, m in modules if name.endswith("model.layers") and "vision" not in name)


def block_output(model, layer_idx, x, input_ids=None):
    """What transformers' own modules make of `x` [batch, tokens, H] in that layer's MoE block."""
    layer = decoder_layers(model)[layer_idx]
    modules = dict(layer.named_children())
    if "experts" in modules:  # Gemma 4
        rows = x.flatten(0, 1)
        _, weights, ids = layer.router(rows)
        routed = layer.experts(layer.pre_feedforward_layernorm_2(rows), ids, weights)
        dense = layer.post_feedforward_layernorm_1(layer.mlp(layer.pre_feedforward_layernorm(x)))
        return dense + layer.post_feedforward_layernorm_2(routed).view_as(x)
    names = ("block_sparse_moe", "feed_forward", "mixer", "mlp")
    block = next(modules[name] for name in names if name in modules)
    y = block(x, input_ids) if model.config.model_type == "deepseek_v4" else block(x)
    y = (y[0] if isinstance(y, tuple) else y).view_as(x)
    return y + layer.shared_mlp(x) if "shared_mlp" in modules else y


def edit_config(folder, **changes):
    """A value of None removes the key."""
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in config.items() if changes.get(k, 0) is not None}))


def edit_tensors(folder, change):
    """`change` alters the dict of a single-file checkpoint's tensors."""
    path = folder / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors)
    save_file({key: t.contiguous().clone() for key, t in tensors.items()}, path, {"format": "pt"})
