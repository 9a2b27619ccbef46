"""Gives a GGUF file's tensors transformers' names, and undoes what llama.cpp's converter did."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from moe_core.dialects.ggml import block_of, expand
from moe_core.dialects.settings import Settings
from moe_core.dialects.stored import StoredTensor

_Tensors = dict[str, StoredTensor]
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_PROJECTIONS = ("gate", "up", "down", "gate_up")
_MODULES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "q_a", "q_b")},
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("kv_b", "k_b", "v_b")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in ("q", "k")},
    **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_exps": f"mlp.experts.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _PROJECTIONS},
}
_PARAMETERS = {
    "attn_sinks.weight": "self_attn.sinks",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")
_ONE_EXPERT = re.compile(r"ffn_(gate|up|down)\.(\d+)\.weight")  # as in the first Mixtral files


def shape_of(tensor: StoredTensor) -> tuple[int, ...]:
    """In weights, where a quantized tensor's own is in bytes."""
    weights, size = block_of(tensor.ggml_type) if tensor.ggml_type else (1, 1)
    return (*tensor.shape[:-1], tensor.shape[-1] // size * weights)


def tensors_of(stored: Mapping[str, StoredTensor], config: Settings, blocks: int) -> _Tensors:
    """`blocks` also counts the layers that only draft tokens, which are left out."""
    found: _Tensors = {}
    layers: dict[int, _Tensors] = {}
    for name, tensor in stored.items():
        if not (match := _LAYER.fullmatch(name)):
            found[_renamed(name, _OUTER, tensor)] = tensor
        elif int(match[1]) >= blocks:
            raise ValueError(f"{tensor.origin} is unexpected: block_count is {blocks}")
        elif int(match[1]) < config.integer("num_hidden_layers"):
            layers.setdefault(int(match[1]), {})[_renamed(match[2], _MODULES, tensor)] = tensor
    restore = _RESTORERS.get(model_type := config.text("model_type"))
    for index, layer in layers.items():
        _split_qkv(layer, config)
        if restore is not None:
            restore(layer, config)
        for name, tensor in layer.items():
            for old, new in _RESPELLINGS.get(model_type, {}).items():
                name = name.replace(old, new)
            found[f"model.layers.{index}.{name}"] = tensor
    if model_type == "qwen3_5_moe_text":
        _changed(found, "model.norm.weight", _less_one)
    return found


def _renamed(name: str, modules: Mapping[str, str], tensor: StoredTensor) -> str:
    module, _, suffix = name.rpartition(".")
    if match := _ONE_EXPERT.fullmatch(name):
        return f"mlp.experts.{match[2]}.{match[1]}_proj.weight"
    if module in modules and suffix in ("weight", "bias"):
        return f"{modules[module]}.{suffix}"
    if name not in _PARAMETERS:
        raise ValueError(f"{tensor.origin} is unexpected: the model has no use for it")
    return _PARAMETERS[name]


def _expanded(tensor: StoredTensor) -> StoredTensor:
    if not tensor.ggml_type:
        return tensor
    values = tensor.view(shape_of(tensor), lambda data: expand(data, tensor.ggml_type))
    return replace(values, dtype=torch.float32, ggml_type="")


def _changed(layer: _Tensors, name: str, change: Callable[[Tensor], Tensor]) -> None:
    """It keeps the number of values, and may add an axis."""
    if name in layer:
        tensor = _expanded(layer[name])
        layer[name] = tensor.view(change(torch.empty(tensor.shape, device="meta")).shape, change)


def _swap_axes(
    layer: _Tensors, name: str, axis: int, sizes: tuple[int, ...], skip: int = 0
) -> None:
    """Reads `axis`, after `skip` entries, as [a, b, c, d], and turns it into [a, c, b, d]."""
    if (tensor := layer.get(name)) is None:
        return
    *outer, run = sizes
    if axis == -1 and tensor.ggml_type:  # codes can move only in whole blocks
        weights, size = block_of(tensor.ggml_type)
        tensor, run = (_expanded(tensor), run) if run % weights else (tensor, run // weights * size)
    count = tensor.shape[axis] - skip
    if count <= 0 or count != torch.Size((*outer, run)).numel():
        raise ValueError(f"{tensor.origin} has shape {list(shape_of(tensor))}, unlike the metadata")

    def swap(values: Tensor) -> Tensor:
        places = torch.arange(skip + count, device="cpu")
        moved = places[skip:].view(*outer, run).transpose(1, 2).flatten()
        return values.index_select(axis, torch.cat((places[:skip], moved)))

    layer[name] = tensor.view(tensor.shape, swap)


def _join(layer: _Tensors, name: str, first: str, second: str, axis: int) -> None:
    """Into one matrix. It stays packed if the two have one type."""
    if first in layer and second in layer:
        a, b = layer.pop(first), layer.pop(second)
        a, b = (a, b) if a.ggml_type == b.ggml_type else (_expanded(a), _expanded(b))
        if a.shape[:axis] + a.shape[axis + 1 :] != b.shape[:axis] + b.shape[axis + 1 :]:
            raise ValueError(f"{a.origin} and {b.origin} do not fit together")
        shape = sum(torch.Size(t.shape[:-1]).numel() for t in (a, b)), a.shape[-1]
        layer[name] = a.view(
            shape, lambda t: torch.cat((t, b.read().to(t.dtype)), axis).view(shape)
        )


def _head_dim(config: Settings) -> int:
    usual = config.integer("hidden_size") // config.integer("num_attention_heads")
    return config.integer("head_dim", usual)


def _rows(tensor: StoredTensor, start: int, count: int) -> StoredTensor:
    return tensor.view((count, *tensor.shape[1:]), lambda rows: rows[start : start + count])


def _split_qkv(layer: _Tensors, config: Settings) -> None:
    """In a layer with ordinary attention, attn_qkv is the rows of q, k and v in turn."""
    if "self_attn.o_proj.weight" not in layer:
        return
    for suffix in ("weight", "bias"):
        if (fused := layer.pop(f"linear_attn.in_proj_qkv.{suffix}", None)) is None:
            continue
        kv = config.integer("num_key_value_heads") * _head_dim(config)
        if (q := fused.shape[0] - 2 * kv) <= 0:
            raise ValueError(
                f"{fused.origin} has shape {list(shape_of(fused))}, unlike the metadata"
            )
        for part, start, count in (("q", 0, q), ("k", q, kv), ("v", q + kv, kv)):
            if (name := f"self_attn.{part}_proj.{suffix}") in layer:
                raise ValueError(f"{layer[name].origin} is unexpected: the layer has attn_qkv")
            layer[name] = _rows(fused, start, count)


def _llama(layer: _Tensors, config: Settings) -> None:
    """llama.cpp rotates neighbouring values of a head, and transformers its two halves."""
    heads, half = config.integer("num_attention_heads"), _head_dim(config) // 2
    for name, count in (("q", heads), ("k", config.integer("num_key_value_heads"))):
        for suffix in ("weight", "bias"):
            _swap_axes(layer, f"self_attn.{name}_proj.{suffix}", 0, (count, half, 2, 1))


def _granite(layer: _Tensors, config: Settings) -> None:
    _llama(layer, config)
    gate, up = (f"mlp.shared_expert.{name}_proj.weight" for name in ("gate", "up"))
    _join(layer, "shared_mlp.input_linear.weight", gate, up, 0)


def _qwen2(layer: _Tensors, config: Settings) -> None:
    _changed(layer, "mlp.shared_expert_gate.weight", lambda values: values.view(1, -1))


def _less_one(weight: Tensor) -> Tensor:
    """Qwen3.5's norms multiply by 1 + weight, and the file has that sum."""
    return weight - 1


def _qwen3_5(layer: _Tensors, config: Settings) -> None:
    _qwen2(layer, config)
    for name in [name for name in layer if name.endswith("norm.weight")]:
        if name != "linear_attn.norm.weight":
            _changed(layer, name, _less_one)
    _changed(layer, "linear_attn.A_log", lambda values: values.neg().log())
    _changed(layer, "linear_attn.conv1d.weight", lambda values: values.unsqueeze(1))
    # The file takes one value head of each key head in turn.
    keys, size = config.integer("linear_num_key_heads"), config.integer("linear_value_head_dim")
    heads = 1, config.integer("linear_num_value_heads") // keys, keys
    for name in ("A_log", "dt_bias", "in_proj_a.weight", "in_proj_b.weight"):
        _swap_axes(layer, f"linear_attn.{name}", 0, (*heads, 1))
    before_values = 2 * keys * config.integer("linear_key_head_dim")
    for name in ("in_proj_qkv", "conv1d"):
        _swap_axes(layer, f"linear_attn.{name}.weight", 0, (*heads, size), before_values)
    _swap_axes(layer, "linear_attn.in_proj_z.weight", 0, (*heads, size))
    _swap_axes(layer, "linear_attn.out_proj.weight", -1, (*heads, size))


def _deepseek(layer: _Tensors, config: Settings) -> None:
    """Newer files split kv_b by head, and transpose the keys' part."""
    keys, values, both = (f"self_attn.{name}_proj.weight" for name in ("k_b", "v_b", "kv_b"))
    if both in layer:
        layer.pop(keys, None)
        layer.pop(values, None)
    _changed(layer, keys, lambda heads: heads.mT)
    _join(layer, both, keys, values, 1)


_RESTORERS: dict[str, Callable[[_Tensors, Settings], None]] = {
    "mixtral": _llama,
    "granitemoe": _granite,
    "granitemoeshared": _granite,
    "qwen2_moe": _qwen2,
    "qwen3_5_moe_text": _qwen3_5,
    "deepseek_v2": _deepseek,
    "deepseek_v3": _deepseek,
}
_GRANITE = {
    "mlp.shared_expert.down_proj": "shared_mlp.output_linear",
    "mlp.gate.": "block_sparse_moe.router.",
    "mlp.experts.": "block_sparse_moe.experts.",
}
_DEEPSEEK = {"shared_expert.": "shared_experts."}
_RESPELLINGS = {
    **dict.fromkeys(("granitemoe", "granitemoeshared"), _GRANITE),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe"), _DEEPSEEK),
    "gpt_oss": {"mlp.gate.": "mlp.router."},
}
