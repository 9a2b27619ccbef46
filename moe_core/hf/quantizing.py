"""Quantizes a checkpoint into another without holding the model: `moe-core quantize`."""

import json
import re
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers.utils.hub import convert_file_size_to_int

from moe_contracts import WeightFormat
from moe_core.checkpoint.files import ModelFiles
from moe_core.checkpoint.stored_layer import LAYER_KEY
from moe_core.checkpoint.writing import replacing_model
from moe_core.config import QuantConfig
from moe_core.config.schema import errors_about
from moe_core.dense.quantizing import quantize
from moe_core.dialects.stored import StoredTensor

from .dense_layers import formats_of_linears
from .dense_weights import draft_key_predicate
from .export import Export
from .names import Target
from .saving import SHARD_SIZE, write_with_progress
from .stored import StoredArchitecture

# The tokenizer's and the processor's files, and the licence. Code is never copied.
_COMPANIONS = re.compile(
    r"(?!config\.json$|.*\.(index\.json|py)$)"
    r"(.*\.(json|jinja|model(\.v\w+)?|tiktoken|txt)|.*(LICEN[CS]E|NOTICE|POLICY).*)"
)
_TEMPLATES = "additional_chat_templates"


@dataclass(frozen=True)
class QuantizeReport:
    """The sizes of the weights."""

    bytes_before: int
    bytes_after: int


def quantize_files(
    files: ModelFiles, folder: Path, weight_format: WeightFormat, dense_format: WeightFormat | None
) -> QuantizeReport:
    if files.gguf is not None:
        raise ValueError(f"{files.origin} is a GGUF file: quantize it with llama-quantize")
    if (folder / "config.json").exists() or any(folder.glob("model*.safetensors*")):
        raise FileExistsError(f"{folder} holds a model already: remove it, or name another folder")
    companions = [*filter(_COMPANIONS.fullmatch, [*files.names(), *files.names(_TEMPLATES)])]
    for name in companions:
        if (taken := folder / Path(name).parts[0]).exists():
            raise FileExistsError(f"{taken} would be replaced: remove it, or name another folder")
    source = StoredArchitecture(files)
    if source.scheme.rules:
        raise ValueError(f"{files.name} is quantized already, and would lose more the second time")
    dtype, export = source.default_dtype(), Export(source.names, source.sites)
    _check_complete(source)
    tensors = source.stored.tensors
    packed = _add_linears(export, source, dense_format, dtype) if dense_format else set()
    for key in source.dense_keys:
        if key not in packed:
            blank = torch.empty(tensors[key].shape, dtype=tensors[key].dtype, device="meta")
            export.add_tensor(key, blank, tensors[key].read)
    for site in source.sites:
        experts = source.experts(site, dtype)
        problem = experts.problem_under(QuantConfig(weight_format=weight_format))
        export.add_experts(site, problem, partial(experts.read, problem=problem))

    # Such as the experts of a layer for multi-token prediction, which are copied as they are.
    unused = (re.match(r".*\.experts(?=\.\d)", key) for key in source.dense_keys)
    ignore = {rf"re:{re.escape(match[0])}\." for match in unused if match}
    config = {**source.settings.values, "quantization_config": export.quantization_config(ignore)}
    config.pop("transformers_weights", None)
    if export.is_untied:
        config["tie_word_embeddings"] = False
        if source.settings.has("text_config"):
            config["text_config"] = {**config["text_config"], "tie_word_embeddings": False}
    with replacing_model(folder) as staging:
        for name in companions:
            if path := files.find(name):
                (staging / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, staging / name)
        shard_bytes = convert_file_size_to_int(SHARD_SIZE)
        write_with_progress(staging, export.groups, shard_bytes, "Quantizing")
        (staging / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    before = sum(torch.Size(t.shape).numel() * t.dtype.itemsize for t in tensors.values())
    return QuantizeReport(before, sum(group.nbytes for group in export.groups))


def _check_complete(source: StoredArchitecture) -> None:
    """What `load_model` would refuse afterwards is refused before hours of work."""
    skeleton, present = source.skeleton, set()
    shapes = {name: tensor.shape for name, tensor in skeleton.named_parameters()}
    is_draft = draft_key_predicate(source)
    for key in source.dense_keys:
        if (target := source.names.target(key)) is None:
            if ".experts." in key and LAYER_KEY.fullmatch(key) and not is_draft(key):
                raise ValueError(
                    f"{source.files.folder}: {key} is unexpected: the config has no use for it"
                )
            continue
        stored = source.stored.tensors[key]
        if target.converter is not None:
            present |= {name for name in shapes if _may_give(target, name)}
        elif stored.shape != shapes.get(target.name, stored.shape):
            raise ValueError(
                f"{stored.origin} has shape {list(stored.shape)}, "
                f"but the config asks for {list(shapes[target.name])}"
            )
        present.add(target.name)
    for key, other in skeleton.all_tied_weights_keys.items():
        present |= {key, other} if present & {key, other} else set()
    sites = {path for site in source.sites for path in (site.path, *site.tied_paths)}
    missing = [n for n in shapes if n not in present and n.rpartition(".")[0] not in sites]
    if missing:
        raise ValueError(f"{source.files.folder}: missing {', '.join(missing[:5])}")


def _may_give(target: Target, name: str) -> bool:
    """A converter may have several results, and `target` names only the first."""
    first, *others = target.converter.target_patterns
    return name in (target.name.replace(first, other) for other in others)


def _add_linears(
    export: Export, source: StoredArchitecture, weight_format: WeightFormat, dtype: torch.dtype
) -> set[str]:
    """As `load_model` would quantize them. Returns the keys that they replace."""
    targets = {key: source.names.target(key) for key in source.dense_keys}
    keys = {t.name: key for key, t in targets.items() if t and t.converter is None}
    linears = formats_of_linears(source.skeleton, source.sites, weight_format)
    formats = {f"{path}.weight": chosen for path, chosen in linears.items()}
    ties = {c: first for c, first in source.skeleton.all_tied_weights_keys.items() if first in keys}
    export.is_untied = bool(ties) and ties.keys() <= formats.keys()
    # transformers keeps a tie if the files have the same values twice.
    stored_as = {name: source.stored.tensors[key] for name, key in keys.items()}
    ties = {
        copy: first
        for copy, first in ties.items()
        if copy not in keys or torch.equal(stored_as[copy].read(), stored_as[first].read())
    }
    formats |= {ties[copy]: formats[copy] for copy in ties.keys() & formats.keys()}
    replaced = set()
    for name, chosen in formats.items():
        path, own = name.removesuffix(".weight"), keys.get(name)
        module = own.removesuffix(".weight") if own else None
        if export.is_untied and name in ties:
            own, module = keys[ties[name]], source.names.linear_on_disk(path) or path
        if own and module and own.endswith(".weight"):
            stored = source.stored.tensors[own]
            read, (n, k) = partial(_quantized, stored, dtype, chosen), stored.shape
            if export.is_untied and path not in linears:
                blank = torch.empty(n, k, dtype=dtype, device="meta")
                export.add_tensor(own, blank, partial(_as_quantized, stored, dtype, chosen))
            else:
                export.add_linear(module, path, (n, k), chosen, read)
            replaced |= {own, keys.get(name, own)}
    return replaced


def _as_quantized(stored: StoredTensor, dtype: torch.dtype, weight_format: WeightFormat) -> Tensor:
    """The values that its codes would stand for. A few rows at a time: an embedding is large."""
    values = stored.read().to(dtype, copy=True)
    for rows in values.split(1024):
        rows.copy_(weight_format.dequantize(quantize(rows, weight_format, "w1")))
    return values


def _quantized(
    stored: StoredTensor, dtype: torch.dtype, weight_format: WeightFormat
) -> dict[str, Tensor]:
    with errors_about(stored.origin):
        return quantize(stored.read().to(dtype), weight_format, "w1")
