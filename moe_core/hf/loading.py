"""Loads a whole model: the experts straight into their packed form, the rest by transformers."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_contracts import UnquantizedFormat
from moe_core.checkpoint.budget import ModelBudget
from moe_core.checkpoint.files import ModelName
from moe_core.comm.ranks import Ranks
from moe_core.config import ModelConfig, QuantConfig
from moe_core.config.dtypes import checked_dtype
from moe_core.config.quant import quantize_format
from moe_core.resolution.discovery import dense_kernels

from .adapters import files_of_base, load_adapter
from .conversion import check_model_config, install, progress
from .dense_layers import formats_of_linears, quantize_linears, use_cpu_kernel
from .dense_weights import Pack, read_dense_weights
from .routers import router_of
from .stored import StoredArchitecture

_Device = torch.device | str | int
_BALANCED_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def load_model(
    name: ModelName,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    model_config: ModelConfig | None = None,
    quantize: str | None = None,
    *,
    quantize_dense: str | None = None,
    expert_memory: float | str | None = None,
    gguf_file: str | None = None,
    revision: str | None = None,
    subfolder: str = "",
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    attn_implementation: str | Mapping[str, str] | None = None,
    device_map: _Device | Mapping[str, _Device] | None = None,
) -> PreTrainedModel:
    """A transformers model, from a hub name, a folder or a GGUF file, with its experts packed.

    Quantized experts stay packed, and on a CPU so do other linear layers. `quantize` converts
    unquantized experts to "int8", "int4", "fp8", "mxfp4" or "nvfp4". On a CPU, `quantize_dense`
    does so for the other linear layers, but always with int8 for the output head and
    for queries, keys and values. `expert_memory` is the most that all experts may take on the
    device, as bytes, "12GiB" or "auto". The arguments after it are `from_pretrained`'s.

    For a LoRA adapter's folder or name, it loads the adapter's base, and returns a `PeftModel`.
    """
    hub: dict[str, Any] = {"revision": revision, "subfolder": subfolder, "token": token}
    hub |= {"cache_dir": cache_dir, "local_files_only": local_files_only}
    model_config = check_model_config(model_config)
    if quantize is not None:
        model_config = _with_quantization(model_config, quantize)
    if expert_memory is not None:
        model_config = replace(model_config, expert_memory=expert_memory)
    device = _one_device(device, device_map)
    dense_format = (
        None if quantize_dense is None else quantize_format(quantize_dense, "quantize_dense")
    )
    kernels = dense_kernels() if device.type == "cpu" else None
    if dense_format and not kernels:
        cause = "the extension is not built" if device.type == "cpu" else f"the device is {device}"
        raise ValueError(f"quantize_dense needs the CPU kernel, and {cause}")
    _, activations = (model_config.quant_config or QuantConfig()).formats()
    pack = None if kernels is None else partial(kernels.pack, activation_format=activations)
    with Ranks(model_config.mapping, device).all_or_none("reading the checkpoint"):
        files, is_adapter = files_of_base(name, gguf_file, hub)
        source = StoredArchitecture(files)
        dtype = source.default_dtype() if dtype in (None, "auto") else checked_dtype(dtype)
        pending = [(site, source.experts(site, dtype)) for site in source.sites]
        model = _load_without_experts(source, dtype, pack, attn_implementation)
        if dense_format and kernels:
            formats = formats_of_linears(model, source.sites, dense_format)
            quantize_linears(model, formats, activations, kernels)
        layers = [(s.layer_idx, *one.planned(model_config.quant_config)) for s, one in pending]
    budget = ModelBudget(model_config, layers, device, _bytes_to_move(model, device))
    for site, experts in progress(pending):
        install(model, site, experts, device, budget)
    model.to(device)
    use_cpu_kernel(model, source.sites)
    return load_adapter(model, name, **hub) if is_adapter else model


def _bytes_to_move(model: nn.Module, device: torch.device) -> int:
    """Of the dense weights, which reach the device after the experts."""
    absent = (tensor for tensor in model.parameters() if tensor.device.type != device.type)
    return sum(tensor.untyped_storage().nbytes() for tensor in absent)


def _one_device(
    device: torch.device | str | None, device_map: _Device | Mapping[str, _Device] | None
) -> torch.device:
    if device_map is None:
        return torch.get_default_device() if device is None else torch.device(device)
    if isinstance(device_map, Mapping):
        places = [*device_map.values()]
    elif device_map in _BALANCED_MAPS:
        places = [*range(torch.cuda.device_count())] or ["cpu"]
    else:
        places = [device_map]
    named = {"disk" if p == "disk" else f"cuda:{p}" if type(p) is int else str(p) for p in places}
    if len(named) != 1 or named & {"disk", "meta"}:
        raise ValueError(
            f"device_map={device_map!r} would spread or offload the model, and packed experts stay "
            "on one device. Give one, as device=; to fit, add quantize= or expert_memory=, or "
            "share the experts between ranks with torchrun and ModelConfig(mapping=...). To "
            'offload other layers, use from_pretrained(..., experts_implementation="moe_core")'
        )
    chosen = torch.device(named.pop())
    if device is not None and torch.device(device) != chosen:
        raise ValueError(f"device={device!r} and device_map={device_map!r} differ: give only one")
    return chosen


def _with_quantization(model_config: ModelConfig, quantize: str) -> ModelConfig:
    weight_format = quantize_format(quantize)
    named, activations = (model_config.quant_config or QuantConfig()).formats()
    if named != UnquantizedFormat():
        raise ValueError(f"quantize={quantize!r} and quant_config's {named.name}: give only one")
    quant = QuantConfig(weight_format=weight_format, activation_format=activations)
    return replace(model_config, quant_config=quant)


def _load_without_experts(
    source: StoredArchitecture, dtype: torch.dtype, pack: Pack | None, attention: Any
) -> PreTrainedModel:
    routing = _routing_tensors(source)
    state = read_dense_weights(source, dtype, pack, routing)
    # transformers casts the routers to the model's dtype. They get the stored precision back.
    exact = source.names.in_memory(state, routing)
    # One number stands in for each tensor of experts, so that transformers never allocates them.
    for site in source.sites:
        experts = source.skeleton.get_submodule(site.path)
        for key, parameter in experts.named_parameters(site.path, recurse=False):
            state[key] = torch.zeros((), dtype=dtype, device="cpu").expand(parameter.shape)
    model = _from_state(source, state, dtype, attention)
    loaded = dict((*model.named_parameters(), *model.named_buffers()))
    for name, values in exact.items():
        loaded[name].data = values.to(torch.float32, copy=True)
    return model


def _routing_tensors(source: StoredArchitecture) -> set[str]:
    """The names of those that are kept in fp32."""
    names = set()
    for site in source.sites:
        if site.description is None:
            continue
        block: nn.Module = source.skeleton.get_submodule(site.block_path)
        router = {id(tensor) for tensor in router_of(block, site.description).parameters()}
        for members in (block.named_parameters, block.named_buffers):
            for name, tensor in members(site.block_path):
                if id(tensor) in router or name.endswith("e_score_correction_bias"):
                    names.add(name)
    return names


def _from_state(
    source: StoredArchitecture, state: dict[str, Tensor], dtype: torch.dtype, attention: Any
) -> PreTrainedModel:
    model: PreTrainedModel
    files, config = source.files, source.config
    model, report = source.model_class.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=dtype,
        generation_config=source.generation_config,
        use_kernels=False,
        ignore_mismatched_sizes=True,  # to be reported below, by name
        output_loading_info=True,
        **({} if attention is None else {"attn_implementation": attention}),
    )
    for key, found, expected in sorted(report["mismatched_keys"]):
        raise ValueError(
            f"{files.origin}: {key} has shape {list(found)}, "
            f"but {files.config_path.name} asks for {list(expected)}"
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{files.origin}: missing {', '.join(missing[:5])}")
    # Gemma 4's block is its whole decoder layer.
    blocks = [f"{s.block_path}." for s in source.sites if not s.block_path[-1:].isdigit()]
    for key in sorted(report["unexpected_keys"]):
        # GPTQ writers store a bias of zeros for a module that has none.
        is_harmless = key.endswith(".bias") and key in state and not state[key].any()
        # Published checkpoints have leftovers. A GGUF file has only what llama.cpp computes with.
        must_be_used = files.gguf or "expert" in key or key.startswith(tuple(blocks))
        if must_be_used and not is_harmless:
            raise ValueError(f"{files.origin}: {key} is unexpected: the config has no use for it")
    model.name_or_path = model.config.name_or_path = files.name
    # transformers keeps only the key renamings that it used, so saving would mix two namings.
    model._weight_conversions = None
    return cast(PreTrainedModel, model)
