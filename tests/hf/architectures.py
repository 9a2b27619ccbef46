"""Finds every architecture of the installed transformers that has experts, and builds it tiny."""

import dataclasses
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

VOCABULARY, HIDDEN, EXPERTS = 64, 64, 4
_SOURCES = {
    path.parent.name: source
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    if re.search(r"class \w*(Experts|MoE|Moe)\w*\(", source := path.read_text(encoding="utf-8"))
}
WITH_INTERFACE = [
    name
    for name, source in _SOURCES.items()
    if "@use_experts_implementation" in source or name == "llama4"
]
WITHOUT_INTERFACE = [name for name in _SOURCES if name not in WITH_INTERFACE]

# The first pattern that matches a field of a config decides. 2I = H, so that the shape of
# gate_up_proj cannot tell its orientation.
_SIZES = {
    r"(pad)_token_id": 0,
    r"(bos|eos)_token_id": 1,
    r".*vocab_size(_per_layer_input)?": VOCABULARY,
    r"(moe_)?(n|num)_(local_|routed_)?experts": EXPERTS,
    r"num_experts_per_tok|moe_k|moe_top_?k|top_k_experts": 2,
    r"n_groups?|topk_group|first_k_dense_replace|n_shared_experts|indexer_kv_heads": 1,
    r"(num|n)_(hidden_|decoder_|encoder_)?layers|depth|(en|de)coder_layers": 2,
    r"(\w+_)?(num|n)_(\w+_)?heads|(en|de)coder_attention_heads": 2,
    r"(qk_\w+|v)_head_dim": 16,
    r"(\w+_)?head_dim|\w+_lora_rank|d_kv": 32,
    r"\w*(intermediate|ffn)\w*_(size|dim)\w*|d_ff": HIDDEN // 2,
    r"(\w+_)?hidden_size|d_model|embed_dim": HIDDEN,
    r"(adapter|projector|projection|vision|mlp)_\w*dim|output_channels": HIDDEN,
}
# What a config needs beside those, by its model_type.
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_SETTINGS = {
    "beam": _SPARSE,
    "deepseek_ocr2_text": _SPARSE,
    "diffusion_gemma": {"canvas_length": 8},
    "dots3_note_audio_encoder": {"adapter_input_size": HIDDEN},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1, EXPERTS]},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [64, 32], "rope_parameters": _MROPE},
    "flint": {"mlp_only_layers": []},
    "gemma4_text": {"enable_moe_block": True},
    "glm4v_moe_text": {"rope_parameters": _MROPE | {"mrope_section": [4, 2, 2]}},
    "glm5_next_text": {"qk_rope_head_dim": 0, **_SPARSE},
    "hy_v4_vl_text": {"rope_parameters": _MROPE | {"mrope_section": [4, 2, 2]}},
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": []},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 16, "zero_expert_num": 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [32] * 4},
    "qwen4_exp_text": {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "step3p5": {"sliding_window": 8, "swiglu_limits": [0.7, 0.7], **_SPARSE},
    "unlimited_ocr_sam_vision_model": {"downsample_channels": [32, 64]},
    "vitpose_backbone": {"num_experts": 2, "part_features": 16},
    "zaya": {"num_experts_per_tok": 1},
    "doge": {"is_moe": True, "num_experts": 16},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "nllb-moe": {"encoder_sparse_step": 1},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
}
_UNLISTED = {"vitpose_backbone": "VitPoseBackbone"}


def _settings(config_class):
    settings = {}
    for field in dataclasses.fields(config_class):
        size = next((v for key, v in _SIZES.items() if re.fullmatch(key, field.name)), None)
        if size is not None:
            settings[field.name] = size
    for name, part_class in config_class.sub_configs.items():
        if part_class in (transformers.AutoConfig, transformers.PreTrainedConfig):
            part_class = type(getattr(config_class(), name))
        if issubclass(part_class, transformers.PreTrainedConfig):
            settings[name] = part_class(**_settings(part_class)).to_dict()
    return settings | _SETTINGS.get(config_class.model_type, {})


def _model_class(architecture):
    """The whole model, with its head and its towers, as it is published."""
    for names in (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_MAPPING_NAMES,
    ):
        for model_type, name in names.items():
            if configuration_auto.model_type_to_module_name(model_type) == architecture:
                return getattr(transformers, name)
    return getattr(transformers, _UNLISTED[architecture])


def build(architecture):
    """In fp32 with eager experts. No parameter is left at zero or one."""
    model_class = _model_class(architecture)
    config = model_class.config_class(**_settings(model_class.config_class))
    with torch.device("meta"):
        count = model_class._from_config(config).num_parameters()
    assert count < 5_000_000, f"{architecture} has {count} parameters: shrink it in _SETTINGS"
    torch.manual_seed(0)
    model = model_class._from_config(config, experts_implementation="eager", dtype=torch.float32)
    for name, tensor in model.eval().requires_grad_(False).named_parameters():
        if tensor.is_floating_point():
            is_factor = tensor.ndim == 1 and ("norm" in name or "scal" in name)
            tensor.normal_(float(is_factor), 0.1)
    return model


def output(model):
    ids = torch.randint(3, VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(1))
    torch.manual_seed(0)
    with torch.no_grad():
        return model(input_ids=ids, use_cache=False)[0]
