"""`save_pretrained` for a model whose weights are quantized, cached, or shared between ranks."""

import copy
import inspect
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.hub import convert_file_size_to_int
from transformers.utils.logging import tqdm

from moe_contracts import UnquantizedFormat
from moe_contracts.block import PackedMatrix
from moe_core.checkpoint.writing import TensorGroup, replacing_model, write_weights
from moe_core.comm.ranks import Ranks
from moe_core.dense.packed_weight import PackedWeight
from moe_core.dialects.compressed_tensors import why_not_writable
from moe_core.dialects.encoding import is_quantized
from moe_core.dialects.stored import in_memory
from moe_core.layer.module import store_of
from moe_core.resolution.discovery import dense_kernels
from moe_core.store.gathering import ExpertGatherer

from .export import Export, Tensors, blank_expert
from .names import CheckpointNames, keep_orientation_on_saving
from .packed import PackedExperts, fused_tensors
from .sites import Site, find_sites

SHARD_SIZE = "5GB"
# Arguments that make no difference here.
_IGNORED_ARGUMENTS = ("self", "save_peft_format", "token")


def save_pretrained(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    stock = type(model).save_pretrained
    modules = model.named_modules(remove_duplicate=False)
    experts = {path: m for path, m in modules if isinstance(m, PackedExperts)}
    if any(path.endswith(".base_layer") for path in experts) and not model._hf_peft_config_loaded:
        raise ValueError("the experts have an adapter: save the PeftModel, or merge_and_unload it")
    has_ties = len(set(experts.values())) < len(experts)
    has_packed_linears = any(_matrix_of(parameter) for parameter in model.parameters())
    # transformers would read all of a cache's experts into memory at once.
    needs_ours = any(one.why_not_savable or one.layer.cache_stats for one in experts.values())
    is_plain = not (has_packed_linears or has_ties or needs_ours)
    if is_plain or not experts or model._hf_peft_config_loaded:  # then only the adapter is saved
        keep_orientation_on_saving(model)
        stock(model, *args, **kwargs)
        return
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    given = {
        name: value for name, value in call.arguments.items() if name not in _IGNORED_ARGUMENTS
    }
    folder, is_main_process = given.pop("save_directory"), given.pop("is_main_process", True)
    shard_bytes = convert_file_size_to_int(given.pop("max_shard_size", SHARD_SIZE))
    given.pop("kwargs", None)  # the hub's, and those of older releases
    for name, value in given.items():
        if value is not call.signature.parameters[name].default:
            raise ValueError(
                f"save_pretrained cannot take {name} for packed weights: it writes the model as "
                "it is, to a folder"
            )
    _save(model, experts, folder, is_main_process, shard_bytes)


def _save(
    model: PreTrainedModel,
    experts: Mapping[str, PackedExperts],
    folder: str | os.PathLike[str],
    is_main_process: bool,
    shard_bytes: int,
) -> None:
    layer = next(iter(experts.values())).layer
    ranks = Ranks(layer.model_config.mapping, layer.device)
    if not any(ranks.gather("saving the model", bool(is_main_process))):
        return
    with ranks.all_or_none("writing the checkpoint"), torch.no_grad():
        with torch.device("meta"):
            skeleton = type(model)(copy.deepcopy(model.config))
        sites, names = find_sites(skeleton), CheckpointNames(skeleton)
        if {p for site in sites for p in (site.path, *site.tied_paths)} != experts.keys():
            raise ValueError("the model's MoE layers are no longer those that its config describes")
        export = Export(names, sites)
        _add_dense(export, names, model, experts)
        _add_experts(export, names, sites, experts, ranks)
        if ranks.index > 0:
            for group in export.groups:
                group.read()
            return
        with replacing_model(Path(folder)) as staging:
            config = copy.deepcopy(model.config)
            config.dtype, config.architectures = layer.dtype, [type(model).__name__]
            for part in (config, config.get_text_config()):
                vars(part).pop("quantization_config", None)
                if export.is_untied:
                    part.tie_word_embeddings = False
            if quantization := export.quantization_config():
                config.quantization_config = quantization
            config.save_pretrained(staging)
            if model.can_generate():
                model.generation_config.save_pretrained(staging)
            # Last, since transformers may refuse either config.
            write_with_progress(staging, export.groups, shard_bytes, "Saving")


def write_with_progress(
    folder: Path, groups: list[TensorGroup], shard_bytes: int, label: str
) -> None:
    total = sum(group.nbytes for group in groups)
    with tqdm(total=total, desc=label, unit="B", unit_scale=True) as bar:
        write_weights(folder, groups, shard_bytes, bar.update)


def _matrix_of(tensor: Tensor) -> PackedMatrix | None:
    matrix = tensor.source.matrix if isinstance(tensor, PackedWeight) and tensor.source else None
    return matrix if isinstance(matrix, PackedMatrix) else None


def _add_dense(
    export: Export,
    names: CheckpointNames,
    model: PreTrainedModel,
    experts: Mapping[str, PackedExperts],
) -> None:
    # Not `state_dict`, which would copy all experts.
    state: dict[str, Tensor] = {}
    layers = tuple(f"{path}.layer." for path in experts)
    for path, module in model.named_modules(remove_duplicate=False):
        if path not in experts and not f"{path}.".startswith(layers):
            own: dict[str, Tensor] = {}
            module._save_to_state_dict(own, "", keep_vars=True)
            if is_quantized({name: in_memory(name, tensor) for name, tensor in own.items()}):
                raise ValueError(
                    f"transformers has quantized {path} in its own way, which cannot be saved "
                    "beside packed experts: open the checkpoint with moe_core.hf.load_model"
                )
            state |= {f"{path}.{name}".lstrip("."): tensor for name, tensor in own.items()}
    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    ties = model.all_tied_weights_keys.items()
    copies = [key for key, source in ties if key in state and state[key] is state.get(source)]
    export.is_untied = bool(copies) and all(_matrix_of(state[key]) for key in copies)
    for key in () if export.is_untied else copies:
        del state[key]

    kernels, inexact = dense_kernels(), []
    for key, tensor in [*state.items()]:
        if not isinstance(tensor, PackedWeight):
            continue
        path, matrix = key.removesuffix(".weight"), _matrix_of(tensor)
        # Its rows are only looked up, so their values are all that there is to keep.
        is_table = isinstance(model.get_submodule(path), nn.Embedding)
        if kernels and matrix and not (is_table and (export.is_untied or not copies)):
            weight_format = kernels.format_of(matrix)
            if not why_not_writable(weight_format) and (module := names.linear_on_disk(path)):
                read = partial(kernels.unpack, matrix)
                export.add_linear(module, path, matrix.shape, weight_format, read)
                del state[key]
                continue
            inexact.append(path)
        state[key] = tensor.clone()
    if inexact:
        warnings.warn(
            f"{inexact[0]} and {len(inexact) - 1} more linear layers are saved dequantized, since "
            "compressed-tensors or the model's own checkpoints have no place for their codes",
            stacklevel=5,
        )
    for key, tensor in names.on_disk(state).items():
        export.add_tensor(key, tensor, tensor.detach)


def _add_experts(
    export: Export,
    names: CheckpointNames,
    sites: list[Site],
    experts: Mapping[str, PackedExperts],
    ranks: Ranks,
) -> None:
    # By decoder layer, since one of transformers' conversions joins the two blocks of a layer.
    plain: dict[str, dict[Site, ExpertGatherer]] = defaultdict(dict)
    for site in sites:
        gatherer = ExpertGatherer(store_of(experts[site.path].layer), ranks)
        problem = gatherer.problem
        if problem.weight_format == UnquantizedFormat():
            plain[re.sub(r"\D*$", "", site.path)][site] = gatherer
        elif reason := why_not_writable(problem.weight_format):
            raise ValueError(f"{site.path} cannot be saved: {reason}. Keep its original files")
        else:
            export.add_experts(site, problem, gatherer.read, gatherer.has_input_scale)
    # Under a quantization config, transformers takes experts that it must stack for quantized.
    rename = dict if export.quantization_config() else names.on_disk
    for blocks in plain.values():
        blanks = _unquantized(rename, blocks, lambda one, _: blank_expert(one.problem))
        read = partial(_unquantized, rename, blocks, ExpertGatherer.read)
        export.groups.append(TensorGroup(blanks, read))


def _unquantized(
    rename: Callable[[Tensors], Tensors],
    blocks: Mapping[Site, ExpertGatherer],
    read: Callable[[ExpertGatherer, int], Tensors],
) -> Tensors:
    state: dict[str, Tensor] = {}
    for site, gatherer in blocks.items():
        tensors = fused_tensors(gatherer.problem, site.layout, partial(read, gatherer))
        state |= {f"{site.path}.{name}": tensor for name, tensor in tensors.items()}
    return rename(state)
