"""Finds the experts modules of a transformers model, and what each computes."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_contracts import MoEProblem
from moe_core.checkpoint.description import ModelDescription
from moe_core.checkpoint.stored_layer import LAYER_KEY
from moe_core.dialects.experts import FusedLayout
from moe_core.dialects.scheme import QuantScheme
from moe_core.dialects.settings import Settings
from moe_core.routing import BaseMoeRoutingMethod
from moe_core.routing.external import ExternalRouting

from .gates import activation_of, check_act_fn
from .packed import PackedExperts
from .plugin import uses_interface

_TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk", "top_k")


@dataclass(frozen=True, kw_only=True, eq=False)
class Site:
    """Where a model has experts. `problem` is unquantized, and has the module's dtype."""

    path: str
    tied_paths: tuple[str, ...]  # of modules that share its weights, as an encoder's may
    layer_idx: int
    problem: MoEProblem
    layout: FusedLayout
    # Only for a known family, whose router runs in fp32, and whose block may be one native call.
    description: ModelDescription | None

    @property
    def block_path(self) -> str:
        return self.path.rpartition(".")[0]

    def routing_method(self, model: nn.Module) -> BaseMoeRoutingMethod:
        if self.description is None:
            return ExternalRouting(self.problem.top_k)
        block = model.get_submodule(self.block_path)
        tensors = dict((*block.named_parameters(), *block.named_buffers()))

        def read(names: tuple[str, ...], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            for name in filter(tensors.__contains__, names):
                return tensors[name].detach().to("cpu", dtype, copy=True).reshape(shape)
            raise ValueError(f"{self.block_path}: {names[0]} is missing")

        return self.description.routing_method(self.layer_idx, read)


def find_sites(model: PreTrainedModel) -> list[Site]:
    """All that are not packed yet. It raises if the model has none, packed or not."""
    description = _describe(model)
    known = {} if description is None else dict(_family_paths(model, description))
    modules = {
        path: module
        for path, module in model.named_modules()
        if path in known or uses_interface(module) or isinstance(module, PackedExperts)
    }
    if not modules:
        raise ValueError(_why_no_sites(model))
    sites, tied = [], _tied(model, modules)
    for path, layer_idx in _number(list(tied)).items():
        module, own = modules[path], description if path in known else None
        if isinstance(module, PackedExperts):
            continue
        if own is not None and not uses_interface(module):  # such as Llama4's
            problem, layout = own.problem(layer_idx), own.family.fused_layout
            problem = replace(problem, dtype=_dtype(module, model))
            check_act_fn(module, problem.activation)
        else:
            top_k = own.problem(layer_idx).top_k if own else _top_k(model, path)
            problem = _problem(path, module, top_k, _dtype(module, model))
            layout = FusedLayout(
                transposed=module.is_transposed, interleaved=not module.is_concatenated
            )
        sites.append(
            Site(
                path=path,
                tied_paths=tuple(tied[path]),
                layer_idx=layer_idx,
                problem=problem,
                layout=layout,
                description=own,
            )
        )
    return sites


def config_of(model: PreTrainedModel) -> Settings:
    values = json.loads(model.config.to_json_string(use_diff=False))  # as a file would have them
    return Settings(values, f"the config of {type(model).__name__}")


def _describe(model: PreTrainedModel) -> ModelDescription | None:
    config = config_of(model)
    # A family is optional: without one the model's router is simply left as it is.
    with suppress(ValueError):
        description = ModelDescription(config, QuantScheme(origin=config.origin))
        description.routing_method()
        return description
    return None


def _family_paths(model: nn.Module, description: ModelDescription) -> Iterator[tuple[str, int]]:
    wanted = {f"{block}.experts" for block in description.family.block} or {"experts"}
    for path, _ in model.named_modules():
        match = LAYER_KEY.fullmatch(path)
        if match and match[2] in wanted and int(match[1]) in description.layer_indices:
            yield path, int(match[1])


def _tied(model: PreTrainedModel, modules: Mapping[str, nn.Module]) -> dict[str, list[str]]:
    """For each path whose weights a checkpoint has, the paths that share all of them."""
    copies = {key.rpartition(".")[0] for key in model.all_tied_weights_keys}
    sharing: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for path in sorted(modules, key=copies.__contains__):
        sharing[tuple(map(id, modules[path].parameters()))].append(path)
    return {first: others for first, *others in sharing.values()}


def _number(paths: list[str]) -> dict[str, int]:
    """The decoder layer's index. A layer's second block, and a tower's, follow the last one."""
    first: dict[int, str] = {}
    for match in filter(None, map(LAYER_KEY.fullmatch, paths)):
        first.setdefault(int(match[1]), match[0])
    numbers = {path: number for number, path in first.items()}
    others = [path for path in paths if path not in numbers]
    return numbers | {path: n for n, path in enumerate(others, max(first, default=-1) + 1)}


def _problem(path: str, experts: Any, top_k: int, dtype: torch.dtype) -> MoEProblem:
    if experts._is_expert_parallel:
        raise ValueError(
            f"transformers has sharded {path}: load it whole, and give model_config a mapping"
        )
    # By the outputs, since quantized weights may have fewer columns than inputs.
    outputs = 2 if experts.is_transposed else 1
    first = experts.gate_up_proj if experts.has_gate else experts.up_proj
    return MoEProblem(
        num_experts=first.shape[0],
        top_k=min(top_k, first.shape[0]),
        hidden_size=experts.down_proj.shape[outputs],
        intermediate_size=first.shape[outputs] // (2 if experts.has_gate else 1),
        dtype=dtype,
        activation=activation_of(experts),
        bias=experts.has_bias,
    )


def _dtype(experts: nn.Module, model: PreTrainedModel) -> torch.dtype:
    dtype = next(experts.parameters()).dtype
    return dtype if dtype.itemsize > 1 else model.dtype


def _top_k(model: nn.Module, path: str) -> int:
    """From the block's modules, or else from the config. A layer takes any other number too."""
    experts: Any = model.get_submodule(path)
    block = model.get_submodule(path.rpartition(".")[0])
    for owner in (*map(vars, block.modules()), experts.config.to_dict()):
        for key in _TOP_K:
            if type(owner.get(key)) is int:
                return int(owner[key])
    raise ValueError(f"{path}: neither its block nor its config has any of {', '.join(_TOP_K)}")


def _why_no_sites(model: PreTrainedModel) -> str:
    for path, module in model.named_modules():
        if re.search("Experts|Mo[Ee](MLP)?$", type(module).__name__):
            return (
                f"{type(model).__name__} has experts, but {path} ({type(module).__name__}) does "
                "not use transformers' experts interface, so moe_core cannot take its place"
            )
    return f"this {model.config.model_type} model has no experts"
