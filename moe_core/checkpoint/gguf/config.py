"""From a GGUF file's metadata to transformers' config.

Some settings are in no file, because llama.cpp fixes them in its code for each architecture.
"""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from moe_core.dialects.settings import Settings
from moe_core.dialects.stored import StoredTensor

from .names import shape_of
from .vocabulary import stop_ids, token_id

_Config = dict[str, Any]
_SOFTMAX, _SIGMOID, _SOFTMAX_OF_CHOSEN = 1, 2, 3  # as expert_gating_func has them
_GATING = {
    **dict.fromkeys(("deepseek_v3", "glm4_moe"), (_SIGMOID,)),
    "gpt_oss": (_SOFTMAX, _SOFTMAX_OF_CHOSEN),
}
# Keys that repeat what others say, or what the tensors' shapes do.
_REDUNDANT_KEYS = {
    *("vocab_size", "attention.value_length", "attention.key_length"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length", "expert_shared_count"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),
}
_YARN = {
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
}


class _File:
    """An architecture's keys, without its name. It notes those that nobody has asked for."""

    def __init__(self, metadata: Settings, name: str, tensors: Mapping[str, StoredTensor]) -> None:
        self._metadata, self._prefix, self._tensors = metadata, f"{name}.", tensors
        own = (key for key in metadata.values if key.startswith(self._prefix))
        self.unread = {key.removeprefix(self._prefix) for key in own} - _REDUNDANT_KEYS
        self.error = metadata.error

    def has(self, key: str) -> bool:
        return self._metadata.has(self._prefix + key)

    def get(self, key: str, kind: Any, *default: Any) -> Any:
        self.unread.discard(key)
        return self._metadata.get(self._prefix + key, kind, *default)

    def size(self, key: str, *default: int) -> int:
        self.unread.discard(key)
        return self._metadata.integer(self._prefix + key, *default, least=min((1, *default)))

    def find(self, name: str) -> tuple[int, ...] | None:
        """The shape of the first tensor of that name, in any layer."""
        pattern = re.compile(rf"(blk\.\d+\.)?{name}")
        return next(
            (shape_of(t) for key, t in self._tensors.items() if pattern.fullmatch(key)), None
        )

    def width(self, *, shared: bool = False) -> int:
        """Of the routed experts, or of the shared one. Older files have no key for it."""
        suffix = "_shexp" if shared else r"(_exps|\.0)"
        shape = self.find(rf"ffn_down{suffix}\.weight")
        return shape[-1] if shape else 0


def config_of(metadata: Settings, tensors: Mapping[str, StoredTensor]) -> Settings:
    name = metadata.text("general.architecture")
    file = _File(metadata, name, tensors)
    if not file.size("expert_count", 0):
        raise metadata.error(f"this {name} model has no experts")
    if name not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise metadata.error(f"the architecture {name!r} is not supported; these are: {known}")
    values = _common(file) | _ARCHITECTURES[name](file)
    _check_fixed_settings(file, values["model_type"])
    values |= {
        "eos_token_id": stop_ids(metadata) or None,
        "bos_token_id": token_id(metadata, "bos"),
        "pad_token_id": token_id(metadata, "padding"),
        "dtype": "bfloat16" if any(tensor.ggml_type for tensor in tensors.values()) else None,
    }
    if file.unread:
        keys = ", ".join(f"{name}.{key}" for key in sorted(file.unread))
        warnings.warn(f"{metadata.origin}: these settings are ignored: {keys}", stacklevel=2)
    return Settings(values, metadata.origin)


def _check_fixed_settings(file: _File, model_type: str) -> None:
    """A file may ask for what transformers' model has no setting for."""
    fixed: dict[str, tuple[float, ...]] = {"rope.scaling.attn_factor": (1,)}
    if file.size("expert_gating_func", 0):
        fixed["expert_gating_func"] = _GATING.get(model_type, (_SOFTMAX,))
    if "rope.dimension_count" in file.unread:
        fixed["rope.dimension_count"] = (_head_dim(file),)
    for key, allowed in fixed.items():
        if (value := file.get(key, float, allowed[0])) not in allowed:
            raise file.error(f"{key} is {value:g}, and this {model_type} model needs {allowed[0]}")


def _common(file: _File) -> _Config:
    if (embedding := file.find(r"token_embd\.weight")) is None:
        raise file.error("token_embd.weight is missing")
    heads = file.size("attention.head_count")
    return {
        "vocab_size": embedding[0],
        "tie_word_embeddings": not file.find(r"output\.weight"),
        "hidden_size": file.size("embedding_length"),
        "intermediate_size": file.size("feed_forward_length", 0) or file.width(),
        "num_hidden_layers": file.size("block_count") - file.size("nextn_predict_layers", 0),
        "max_position_embeddings": file.size("context_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": file.size("attention.head_count_kv", heads),
        "num_experts_per_tok": file.size("expert_used_count"),
        "rms_norm_eps": file.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(file),
    }


def _rope(file: _File) -> _Config:
    rope = {"rope_type": "default", "rope_theta": file.get("rope.freq_base", float, 1e4)}
    kind = file.get("rope.scaling.type", str, "linear")
    factor = file.get("rope.scaling.factor", float, file.get("rope.scale_linear", float, 0))
    if kind == "none" or not factor:
        return rope
    if kind not in ("linear", "yarn"):
        raise file.error(f"rope scaling of type {kind!r} is not supported")
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        original = file.size("rope.scaling.original_context_length", file.size("context_length"))
        rope["original_max_position_embeddings"] = original
        keys = {name: f"rope.scaling.{key}" for name, key in _YARN.items()}
        rope |= {name: file.get(key, float) for name, key in keys.items() if file.has(key)}
        if file.has("rope.scaling.yarn_truncate"):
            rope["truncate"] = file.get("rope.scaling.yarn_truncate", bool)
    return rope


def _named(model_type: str, prefix: str) -> _Config:
    return {"model_type": model_type, "architectures": [f"{prefix}ForCausalLM"]}


def _head_dim(file: _File) -> int:
    usual = file.size("embedding_length") // file.size("attention.head_count")
    return file.size("attention.key_length", usual)


def _attention(file: _File) -> _Config:
    return {"head_dim": _head_dim(file), "attention_bias": bool(file.find(r"attn_q(kv)?\.bias"))}


def _mixtral(file: _File) -> _Config:
    own = {"num_local_experts": file.size("expert_count"), "head_dim": _head_dim(file)}
    return _named("mixtral", "Mixtral") | own


def _granite(file: _File) -> _Config:
    shared = file.width(shared=True)
    return {
        **_named(
            *("granitemoeshared", "GraniteMoeShared") if shared else ("granitemoe", "GraniteMoe")
        ),
        "num_local_experts": file.size("expert_count"),
        "shared_intermediate_size": shared,
        "attention_bias": bool(file.find(r"attn_q(kv)?\.bias")),
        "attention_multiplier": file.get("attention.scale", float, _head_dim(file) ** -0.5),
        "embedding_multiplier": file.get("embedding_scale", float, 1.0),
        "residual_multiplier": file.get("residual_scale", float, 1.0),
        "logits_scaling": file.get("logit_scale", float, 1.0),
    }


def _qwen_experts(file: _File) -> _Config:
    return {
        "num_experts": file.size("expert_count"),
        "moe_intermediate_size": file.width(),
        "shared_expert_intermediate_size": file.width(shared=True),
    }


def _qwen2(file: _File) -> _Config:
    own = {"norm_topk_prob": False, "qkv_bias": bool(file.find(r"attn_q(kv)?\.bias"))}
    return _named("qwen2_moe", "Qwen2Moe") | _qwen_experts(file) | own


def _qwen3(file: _File) -> _Config:
    own = _qwen_experts(file) | _attention(file) | {"norm_topk_prob": True}
    return _named("qwen3_moe", "Qwen3Moe") | own


def _qwen3_5(file: _File) -> _Config:
    value_heads = file.size("ssm.time_step_rank")
    rope = {
        "mrope_section": [*filter(None, file.get("rope.dimension_sections", list[int]))],
        "mrope_interleaved": True,
        "partial_rotary_factor": file.size("rope.dimension_count") / _head_dim(file),
    }
    recurrent = file.get("attention.recurrent_layers", list[bool], [])
    kinds = ["linear_attention" if is_recurrent else "full_attention" for is_recurrent in recurrent]
    return {
        **_named("qwen3_5_moe_text", "Qwen3_5Moe") | _qwen_experts(file) | _attention(file),
        "rope_parameters": _rope(file) | rope,
        "layer_types": kinds[: _common(file)["num_hidden_layers"]] or None,
        "full_attention_interval": file.size("full_attention_interval", 4),
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_num_key_heads": file.size("ssm.group_count"),
        "linear_value_head_dim": file.size("ssm.inner_size") // value_heads,
        "linear_num_value_heads": value_heads,
    }


def _olmoe(file: _File) -> _Config:
    own = {"num_experts": file.size("expert_count"), "norm_topk_prob": False}
    return _named("olmoe", "Olmoe") | own


def _gpt_oss(file: _File) -> _Config:
    rope = _rope(file)
    return {
        **_named("gpt_oss", "GptOss") | _attention(file),
        "num_local_experts": file.size("expert_count"),
        "sliding_window": file.size("attention.sliding_window"),
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


def _deepseek_experts(file: _File) -> _Config:
    return {
        "n_routed_experts": file.size("expert_count"),
        "moe_intermediate_size": file.width(),
        "n_shared_experts": file.width(shared=True) // (file.width() or 1),
        "first_k_dense_replace": file.size("leading_dense_block_count", 0),
        "n_group": file.size("expert_group_count", 0) or 1,
        "topk_group": file.size("expert_group_used_count", 0) or 1,
        "norm_topk_prob": file.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": file.get("expert_weights_scale", float, 0) or 1.0,
    }


def _glm(file: _File) -> _Config:
    rotated = file.size("rope.dimension_count") / _head_dim(file)
    return {
        **_named("glm4_moe", "Glm4Moe") | _deepseek_experts(file) | _attention(file),
        "use_qk_norm": bool(file.find(r"attn_q_norm\.weight")),
        "partial_rotary_factor": rotated,
    }


def _deepseek(file: _File) -> _Config:
    experts, rope, rotated = _deepseek_experts(file), _rope(file), file.size("rope.dimension_count")
    if mscale := 10 * file.get("rope.scaling.yarn_log_multiplier", float, 0):
        rope |= {"mscale": mscale, "mscale_all_dim": mscale}
    has_bias = bool(file.find(r"exp_probs_b\.bias"))
    if has_bias or file.size("expert_gating_func", 0) == _SIGMOID:
        experts |= _named("deepseek_v3", "DeepseekV3")
    elif experts["norm_topk_prob"]:
        raise file.error("expert_weights_norm is set, which DeepSeek-V2 does not take")
    else:
        method = "group_limited_greedy" if experts["n_group"] > 1 else "greedy"
        experts |= _named("deepseek_v2", "DeepseekV2") | {"topk_method": method}
    # Newer files describe attention with the latent projections folded in.
    mla = "_mla" if file.has("attention.key_length_mla") else ""
    return experts | {
        "rope_parameters": rope,
        "num_key_value_heads": file.size("attention.head_count"),
        "q_lora_rank": file.size("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": file.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": file.size(f"attention.key_length{mla}") - rotated,
        "v_head_dim": file.size(f"attention.value_length{mla}"),
    }


_ARCHITECTURES: dict[str, Callable[[_File], _Config]] = {
    "deepseek2": _deepseek,
    "glm4moe": _glm,
    "gpt-oss": _gpt_oss,
    "granitemoe": _granite,
    "llama": _mixtral,
    "olmoe": _olmoe,
    "qwen2moe": _qwen2,
    "qwen35moe": _qwen3_5,
    "qwen3moe": _qwen3,
}
