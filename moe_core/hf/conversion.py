"""Puts packed experts into a transformers model. Its routers and shared experts stay its own."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from moe_core.checkpoint.budget import ModelBudget, amount_of
from moe_core.checkpoint.description import quantization_settings
from moe_core.checkpoint.routed_experts import RoutedExperts, StoredModel
from moe_core.config import ModelConfig
from moe_core.dialects.methods import read_scheme
from moe_core.dialects.scheme import QuantScheme
from moe_core.dialects.stored import in_memory
from moe_core.layer.arguments import checked_config

from . import plugin
from .dense_layers import use_cpu_kernel
from .methods import replace_methods
from .packed import InputWeightedBlock, PackedExperts
from .routers import router_of, run_in_fp32
from .sites import Site, config_of, find_sites

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, model_config: ModelConfig | None = None, *, pack: bool = True) -> Model:
    """Pack the experts of a loaded model in place, a layer at a time, and return the model.

    With `pack=False` they stay transformers' own tensors, and the plug-in runs them.
    """
    outermost = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
    if outermost is None:
        raise TypeError(f"convert takes a transformers model, not {type(model).__name__}")
    config = check_model_config(model_config)
    wanted = replace(config, expert_memory=amount_of(config))
    used = (replace(p.layer.model_config, expert_memory=p.model_budget) for p in _packed(model))
    if model_config is not None and any(one != wanted for one in used):
        raise ValueError("the experts are packed already, under another model_config: load again")
    (_pack if pack else plugin.enable)(outermost, config)
    return model


def _packed(model: nn.Module) -> list[PackedExperts]:
    return [module for module in model.modules() if isinstance(module, PackedExperts)]


def _pack(model: PreTrainedModel, model_config: ModelConfig) -> None:
    _refuse_adapters(model)
    sites, scheme = find_sites(model), _scheme(model)
    # Every layer is checked before the first is changed.
    quant = model_config.quant_config
    layers = [(s.layer_idx, *_as_stored(model, s, scheme).planned(quant)) for s in sites]
    devices = [next(model.get_submodule(site.path).parameters()).device for site in sites]
    done = [experts.layer for experts in _packed(model)]
    budget = ModelBudget(model_config, layers, devices[0] if sites else model.device, packed=done)
    for site, device in progress([*zip(sites, devices, strict=True)]):
        install(model, site, _as_stored(model, site, scheme), device, budget)
    use_cpu_kernel(model, sites)


def progress(layers: Sequence[object]) -> Any:
    return tqdm(layers, desc="Packing experts", unit="layer")


def check_model_config(model_config: ModelConfig | None) -> ModelConfig:
    model_config = checked_config(model_config)
    if model_config.mapping.pp_size > 1:
        raise ValueError("every rank runs all of a transformers model, so pp_size must be 1")
    return model_config


def install(
    model: PreTrainedModel,
    site: Site,
    stored: RoutedExperts,
    device: Any,
    budget: ModelBudget,
) -> None:
    """Replace the experts at `site` with the stored ones."""
    block = model.get_submodule(site.block_path)
    layer = budget.spend(
        partial(stored.create_layer, site.routing_method(model), site.layer_idx, device)
    )
    experts = PackedExperts(layer, model.get_submodule(site.path), site.layout)
    experts.model_budget, experts.is_tied = budget.amount, bool(site.tied_paths)
    path = site.path
    replacement: nn.Module = experts
    if site.description is not None:
        run_in_fp32(router := router_of(block, site.description))
        if site.problem.apply_router_weight_on_input:
            shared = block.get_submodule("shared_expert")
            path, replacement = site.block_path, InputWeightedBlock(router, experts, shared)
    for place in (path, *site.tied_paths):
        model.set_submodule(place, replacement.train(block.training))
    replace_methods(model)


def _refuse_adapters(model: nn.Module) -> None:
    for path, _ in model.named_modules():
        if match := re.fullmatch(r"(.*\.experts)\.base_layer", path):
            raise ValueError(
                f"{match[1]} has a LoRA adapter, which packing would drop: merge it first, or "
                "add it after convert"
            )


def _scheme(model: PreTrainedModel) -> QuantScheme:
    config = config_of(model)
    quantization = quantization_settings(config)
    if "nvfp4-pack-quantized" in str(quantization.values):
        raise ValueError("transformers misreads NVFP4 experts: use moe_core.hf.load_model instead")
    # transformers expands most formats on loading, and leaves their config in place.
    if any(p.dtype.itemsize == 1 for name, p in model.named_parameters() if ".experts." in name):
        return read_scheme(quantization)
    return QuantScheme(origin=config.origin)


def _as_stored(model: PreTrainedModel, site: Site, scheme: QuantScheme) -> RoutedExperts:
    experts = model.get_submodule(site.path)
    # A norm after the experts stays a module of the model.
    has_norm = plugin.uses_interface(experts) and experts.has_post_expert_norm
    state = dict(experts.named_parameters(recurse=False)) if has_norm else experts.state_dict()
    if any(tensor.is_meta for tensor in state.values()):
        raise ValueError(
            f"{site.path} is offloaded or on the meta device, so it has no weights to pack"
        )
    tensors = {f"experts.{k}": in_memory(f"{site.path}.{k}", t) for k, t in state.items()}
    return RoutedExperts(
        StoredModel(tensors, scheme, type(model).__name__),
        tensors,
        site.problem,
        site.layout,
        lambda module: [f"{site.block_path}.{module}"],
        f"{type(model).__name__}, layer {site.layer_idx}",
    )
