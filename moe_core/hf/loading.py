"""Loads a whole model: the experts straight into their packed form, the rest by transformers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from moe_contracts import UnquantizedFormat, WeightFormat
from moe_core.checkpoint.files import ModelFiles, ModelName, read_settings
from moe_core.checkpoint.stored_layer import Checkpoint, StoredLayer
from moe_core.comm.ranks import Ranks
from moe_core.config import ModelConfig, QuantConfig
from moe_core.config.dtypes import checked_dtype
from moe_core.config.quant import QUANTIZE_FORMATS
from moe_core.resolution.discovery import dense_kernels

from .conversion import blocks_at, check_model_config, find_experts, install, progress
from .dense_layers import quantize_linears, use_cpu_kernel
from .dense_weights import Pack, read_dense_weights
from .routers import router_of


def load_model(
    name: ModelName,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    model_config: ModelConfig | None = None,
    quantize: str | None = None,
    *,
    quantize_dense: str | None = None,
) -> PreTrainedModel:
    """A transformers model, from a hub name or a folder, whose experts run on moe-core.

    Quantized experts stay packed, and on a CPU so do other linear layers. `quantize` converts
    unquantized experts to "int8", "int4", "fp8", "mxfp4" or "nvfp4". On a CPU, `quantize_dense`
    does so for the other linear layers, but always with int8 for the output head and
    for queries, keys and values.
    """
    model_config = check_model_config(model_config)
    if quantize is not None:
        model_config = _with_quantization(model_config, quantize)
    device = torch.get_default_device() if device is None else torch.device(device)
    dense_format = None if quantize_dense is None else _format("quantize_dense", quantize_dense)
    kernels = dense_kernels() if device.type == "cpu" else None
    if dense_format and not kernels:
        cause = "the extension is not built" if device.type == "cpu" else f"the device is {device}"
        raise ValueError(f"quantize_dense needs the CPU kernel, and {cause}")
    _, activations = (model_config.quant_config or QuantConfig()).formats()
    pack = None if kernels is None else partial(kernels.pack, activation_format=activations)
    with Ranks(model_config.mapping, device).all_or_none("reading the checkpoint"):
        model, layers = _load_without_experts(name, dtype, pack)
        description = next(iter(layers.values())).description
        if dense_format and kernels:
            blocks = blocks_at(model, layers)
            quantize_linears(model, description, blocks, dense_format, activations, kernels)
    for path, layer in progress([*layers.items()]):
        install(model, path, layer, device, model_config)
    model.to(device)
    use_cpu_kernel(model, description, blocks_at(model, layers))
    return model


def _format(argument: str, name: str) -> WeightFormat:
    if name not in QUANTIZE_FORMATS:
        raise ValueError(f"{argument} must be one of {', '.join(QUANTIZE_FORMATS)}, got {name!r}")
    return QUANTIZE_FORMATS[name]


def _with_quantization(model_config: ModelConfig, quantize: str) -> ModelConfig:
    weight_format = _format("quantize", quantize)
    named, activations = (model_config.quant_config or QuantConfig()).formats()
    if named != UnquantizedFormat():
        raise ValueError(f"quantize={quantize!r} and quant_config's {named.name}: give only one")
    quant = QuantConfig(weight_format=weight_format, activation_format=activations)
    return replace(model_config, quant_config=quant)


def _load_without_experts(
    name: ModelName, dtype: torch.dtype | None, pack: Pack | None
) -> tuple[PreTrainedModel, dict[str, StoredLayer]]:
    """The model, and the path of each experts module with what is to go there."""
    files = ModelFiles(name)
    checkpoint = Checkpoint.open(files)
    description = checkpoint.description
    if adapter := files.find("adapter_config.json"):
        raise ValueError(f"{adapter}: load_model would drop this adapter, so merge it first")
    dtype = checked_dtype(dtype or checkpoint.default_dtype(description.layer_indices[0]))
    layers = {i: StoredLayer(checkpoint, i, dtype) for i in description.layer_indices}
    expert_keys = {key for i in layers for key in checkpoint.expert_keys(i).values()}

    model_class, config = _architecture(files)
    with torch.device("meta"):
        skeleton = model_class(config)
    paths = find_experts(skeleton, description)
    state = read_dense_weights(checkpoint, expert_keys, dtype, pack)
    # One number stands in for each tensor of experts, so that transformers never allocates them.
    for path in paths.values():
        for key, parameter in skeleton.get_submodule(path).named_parameters(prefix=path):
            state[key] = torch.zeros((), dtype=dtype, device="cpu").expand(parameter.shape)
    blocks = [path.removesuffix("experts") for path in paths.values() if description.family.block]
    model = _from_state(model_class, config, state, dtype, files, blocks)
    for layer_idx, path in paths.items():
        _restore_router(model.get_submodule(path.removesuffix(".experts")), layers[layer_idx])
    return model, {paths[layer_idx]: layer for layer_idx, layer in layers.items()}


def _architecture(files: ModelFiles) -> tuple[Any, PreTrainedConfig]:
    """Always a class of transformers itself: code that comes with a checkpoint is never run."""
    settings = read_settings(files.config_path)
    model_type = settings.text("model_type", "")
    model_type = "deepseek_v3" if model_type == "kimi_k2" else model_type
    if model_type not in transformers.CONFIG_MAPPING:
        raise settings.error(f"transformers has no model of model_type {model_type!r}")
    config_class = transformers.CONFIG_MAPPING[model_type]
    try:
        values = _for_transformers({**settings.values, "model_type": model_type})
        config = config_class.from_dict(values)
    except Exception as error:  # its validators raise a type of their own
        raise settings.error(f"transformers refuses it: {error}") from error
    for name in settings.items("architectures", str, ()):
        named: Any = getattr(transformers, name, None)
        is_model = isinstance(named, type) and issubclass(named, PreTrainedModel)
        if is_model and named.config_class is config_class:
            return named, config
    for mapping in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    ):
        if config_class in mapping:
            return mapping[config_class], config
    raise settings.error(f"transformers has no language model for {model_type!r}")


def _for_transformers(value: Any) -> Any:
    """Drops the keys that transformers must not act on, and decodes its JSON form of infinity."""
    if isinstance(value, list):
        return [_for_transformers(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    ours = ("quantization_config", "auto_map")
    return {key: _for_transformers(item) for key, item in value.items() if key not in ours}


def _from_state(
    model_class: Any,
    config: PreTrainedConfig,
    state: dict[str, Tensor],
    dtype: torch.dtype,
    files: ModelFiles,
    blocks: Sequence[str],
) -> PreTrainedModel:
    model: PreTrainedModel
    path = files.find("generation_config.json")
    generation = GenerationConfig.from_dict(dict(read_settings(path).values)) if path else None
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=dtype,
        generation_config=generation or GenerationConfig.from_model_config(config),
        use_kernels=False,
        ignore_mismatched_sizes=True,  # to be reported below, by name
        output_loading_info=True,
    )
    for key, found, expected in sorted(report["mismatched_keys"]):
        raise ValueError(
            f"{files.folder}: {key} has shape {list(found)}, "
            f"but {files.config_path.name} asks for {list(expected)}"
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{files.folder}: missing {', '.join(missing[:5])}")
    for key in sorted(report["unexpected_keys"]):
        # GPTQ writers store a bias of zeros for a module that has none.
        is_harmless = key.endswith(".bias") and key in state and not state[key].any()
        if not is_harmless and ("expert" in key or key.startswith(tuple(blocks))):
            raise ValueError(f"{files.folder}: nothing has a use for {key}")
    model.name_or_path = model.config.name_or_path = files.name
    # transformers keeps only the key renamings that it used, so saving would mix two namings.
    model._weight_conversions = None
    return cast(PreTrainedModel, model)


def _restore_router(block: nn.Module, layer: StoredLayer) -> None:
    """transformers has cast the router to the model's dtype. Restore the stored precision."""
    weight, logit_bias = layer.router()
    for name, parameter in router_of(block, layer.description).named_parameters():
        if name.endswith("weight") and parameter.shape == weight.shape:
            parameter.data = weight.clone()
        elif name == "bias" and logit_bias is not None:
            parameter.data = logit_bias.clone()
    bias = dict(layer.routing_method.named_buffers()).get("e_score_correction_bias")
    for name, tensor in (*block.named_parameters(), *block.named_buffers()):
        if bias is not None and name.endswith("e_score_correction_bias"):
            tensor.data = bias.to("cpu", copy=True).reshape(tensor.shape)
