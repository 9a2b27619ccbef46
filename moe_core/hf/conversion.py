"""Puts packed experts into a transformers model. Its routers and shared experts stay its own."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, TypeVar

from torch import nn
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from moe_core.checkpoint.description import ModelDescription, quantization_settings
from moe_core.checkpoint.stored_layer import LAYER_KEY, Checkpoint, StoredLayer
from moe_core.config import ModelConfig
from moe_core.dialects.methods import read_scheme
from moe_core.dialects.scheme import QuantScheme
from moe_core.dialects.settings import Settings
from moe_core.dialects.stored import in_memory
from moe_core.layer.arguments import checked_config

from . import plugin
from .dense_layers import use_cpu_kernel
from .packed import InputWeightedBlock, PackedExperts
from .routers import router_of, run_in_fp32

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, model_config: ModelConfig | None = None, *, pack: bool = True) -> Model:
    """Pack the experts of a loaded model in place, a layer at a time, and return the model.

    With `pack=False` they stay transformers' own tensors, and the plug-in runs them.
    """
    outermost = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
    if outermost is None:
        raise TypeError(f"convert takes a transformers model, not {type(model).__name__}")
    config = check_model_config(model_config)
    packed = (module for module in model.modules() if isinstance(module, PackedExperts))
    if model_config is not None and any(one.layer.model_config != config for one in packed):
        raise ValueError("the experts are packed already, under another model_config: load again")
    (_pack if pack else plugin.enable)(outermost, config)
    return model


def _pack(model: PreTrainedModel, model_config: ModelConfig) -> None:
    description = _describe(model)
    paths = find_experts(model, description)
    pending = [
        i for i, path in paths.items() if not isinstance(model.get_submodule(path), PackedExperts)
    ]
    # Every layer is checked before the first is changed.
    for layer_idx in pending:
        _as_stored(model, description, layer_idx, paths[layer_idx])
    for layer_idx in progress(pending):
        layer = _as_stored(model, description, layer_idx, paths[layer_idx])
        device = next(model.get_submodule(paths[layer_idx]).parameters()).device
        install(model, paths[layer_idx], layer, device, model_config)
    use_cpu_kernel(model, description, blocks_at(model, paths.values()))


def progress(layers: Sequence[object]) -> Any:
    return tqdm(layers, desc="Packing experts", unit="layer")


def check_model_config(model_config: ModelConfig | None) -> ModelConfig:
    model_config = checked_config(model_config)
    if model_config.mapping.pp_size > 1:
        raise ValueError("every rank runs all of a transformers model, so pp_size must be 1")
    return model_config


def find_experts(model: nn.Module, description: ModelDescription) -> dict[int, str]:
    """The path of each MoE layer's experts module."""
    wanted = {f"{block}.experts" for block in description.family.block} or {"experts"}
    matches = (LAYER_KEY.fullmatch(path) for path, _ in model.named_modules())
    paths = {int(match[1]): match[0] for match in matches if match and match[2] in wanted}
    if tuple(paths) != description.layer_indices:
        raise ValueError(
            f"{type(model).__name__} has experts in layers {list(paths)}, but as a "
            f"{description.model_type} model it should in {list(description.layer_indices)}"
        )
    return paths


def blocks_at(model: nn.Module, expert_paths: Iterable[str]) -> list[nn.Module]:
    return [model.get_submodule(path.removesuffix(".experts")) for path in expert_paths]


def install(
    model: nn.Module, path: str, layer: StoredLayer, device: Any, model_config: ModelConfig
) -> None:
    """Replace the experts at `path` with those of `layer`."""
    family, block_path = layer.description.family, path.removesuffix(".experts")
    block = model.get_submodule(block_path)
    names = [name for name, _ in block.get_submodule("experts").named_parameters(recurse=False)]
    moe = layer.experts.create_layer(layer.routing_method, layer.layer_idx, device, model_config)
    experts = PackedExperts(moe, names, family.fused_layout)
    router = router_of(block, layer.description)
    run_in_fp32(router)
    if family.apply_router_weight_on_input:
        replacement = InputWeightedBlock(router, experts, block.get_submodule("shared_expert"))
        model.set_submodule(block_path, replacement.train(block.training))
    else:
        model.set_submodule(path, experts.train(block.training))
    if family.fused_layout.transposed is None:
        # Saving would look up the packed parameters, only to find that they need no transposing.
        model._weight_conversions = []  # type: ignore[assignment]
    if reason := experts.why_not_savable:
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                # transformers would write a checkpoint that loads with random experts.
                module.save_pretrained = functools.partial(_refuse_saving, reason)  # type: ignore[method-assign]


def _refuse_saving(reason: str, *args: object, **kwargs: object) -> NoReturn:
    raise ValueError(f"transformers could not load this model again, since {reason}")


def _describe(model: PreTrainedModel) -> ModelDescription:
    config = Settings(model.config.to_dict(), f"the config of {type(model).__name__}")
    quantization = quantization_settings(config)
    if "nvfp4-pack-quantized" in str(quantization.values):
        raise ValueError("transformers misreads NVFP4 experts: use moe_core.hf.load_model instead")
    # transformers expands most formats on loading, and leaves their config in place.
    if any(p.dtype.itemsize == 1 for name, p in model.named_parameters() if ".experts." in name):
        return ModelDescription(config, read_scheme(quantization))
    return ModelDescription(config, QuantScheme(origin=config.origin))


def _as_stored(
    model: PreTrainedModel, description: ModelDescription, layer_idx: int, path: str
) -> StoredLayer:
    block_path = path.removesuffix(".experts")
    state = model.get_submodule(block_path).state_dict(prefix=f"{block_path}.")
    if any(key.startswith(f"{path}.base_layer.") for key in state):
        raise ValueError(f"{path} has a LoRA adapter, which packing would drop: merge it first")
    if any(tensor.is_meta for tensor in state.values()):
        raise ValueError(f"{path} is offloaded or on the meta device, so it has no weights to pack")
    tensors = {key: in_memory(key, tensor) for key, tensor in state.items()}
    experts = next(model.get_submodule(path).parameters())
    dtype = experts.dtype if experts.dtype.itemsize > 1 else model.dtype
    return StoredLayer(Checkpoint(description, tensors, type(model).__name__), layer_idx, dtype)
