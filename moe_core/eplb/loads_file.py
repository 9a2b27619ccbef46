"""Recorded loads on disk: our own file, and TensorRT-LLM's folder of statistics."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from moe_core.checkpoint.files import read_settings
from moe_core.config.files import check_format
from moe_core.config.limits import MAX_EXPERTS, MAX_LAYERS, MAX_LOADS_BYTES
from moe_core.placement.arrays import Floats, Ints

_FORMAT = "moe-core loads"
_VERSION = "1"
_META = "meta_info.json"


@dataclass(frozen=True)
class RecordedLoads:
    layer_indices: list[int]
    counts: Ints  # [batches, layers, experts]: the tokens that chose each expert

    @property
    def totals(self) -> Floats:
        """[layers, experts]"""
        totals: Floats = self.counts.sum(axis=0, dtype=np.float64)
        return totals

    def to_bytes(self) -> bytes:
        """A safetensors file with int64 [batches, experts] under each layer's index."""
        by_layer = zip(self.layer_indices, self.counts.swapaxes(0, 1), strict=True)
        tensors = {str(index): np.ascontiguousarray(counts) for index, counts in by_layer}
        return save(tensors, metadata={"format": _FORMAT, "version": _VERSION})


def read_loads(path: Path) -> RecordedLoads:
    """A file that `moe-core eplb record` wrote, or a folder that TensorRT-LLM did."""
    if path.is_dir():
        by_layer = _read_statistics(path)
    else:
        metadata, tensors = _read_counts(path, r"\d+", ndim=2)
        check_format(path, metadata, _FORMAT, _VERSION)
        by_layer = {int(key): counts for key, counts in tensors.items()}
    if not any(counts.any() for counts in by_layer.values()):
        raise ValueError(f"{path} records no tokens")
    indices = sorted(by_layer)
    batches, experts = shape = by_layer[indices[0]].shape
    if indices[-1] > MAX_LAYERS or experts > MAX_EXPERTS:
        raise ValueError(
            f"{path} is over the limit of {MAX_LAYERS} layers or {MAX_EXPERTS} experts"
        )
    for index in indices:
        if by_layer[index].shape != shape:
            raise ValueError(
                f"{path}: layer {indices[0]} has {batches} batches of {experts} experts, "
                f"but layer {index} has {list(by_layer[index].shape)}"
            )
    return RecordedLoads(indices, np.stack([by_layer[index] for index in indices], axis=1))


def loads_paths(path: Path) -> list[Path]:
    """The files that `read_loads` reads."""
    return [path / _META, *sorted(path.glob("rank*.safetensors"))] if path.is_dir() else [path]


def _read_statistics(folder: Path) -> dict[int, Ints]:
    """Each rank's file has one vector under each key "{iteration}_{layer}"."""
    meta, *files = loads_paths(folder)
    if not files:
        raise ValueError(f"{folder} has no rank*.safetensors, as TensorRT-LLM's statistics do")
    num_experts = read_settings(meta).integer("num_experts")
    by_layer: dict[int, dict[int, Ints]] = defaultdict(dict)
    for file in files:
        for key, counts in _read_counts(file, r"\d+_\d+", ndim=1)[1].items():
            if len(counts) != num_experts:
                raise ValueError(
                    f"{file}: {key} has {len(counts)} counts for {num_experts} experts. With its "
                    "load balancer on, TensorRT-LLM counts slots: record with it off"
                )
            iteration, layer = map(int, key.split("_"))
            by_layer[layer][iteration] = by_layer[layer].get(iteration, 0) + counts
    return {layer: np.stack([rows[i] for i in sorted(rows)]) for layer, rows in by_layer.items()}


def _read_counts(path: Path, key_form: str, ndim: int) -> tuple[Mapping[str, str], dict[str, Ints]]:
    if path.stat().st_size > MAX_LOADS_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_LOADS_BYTES >> 20} MiB")
    tensors = {}
    try:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                if not re.fullmatch(key_form, key):
                    raise ValueError(f"{_foreign(path)}: it has a tensor named {key!r:.60}")
                counts = file.get_tensor(key)
                is_integer = counts.dtype in (torch.int32, torch.int64)
                if not is_integer or counts.ndim != ndim or (counts < 0).any():
                    raise ValueError(f"{path}: {key} is not a {ndim}-D tensor of token counts")
                tensors[key] = counts.numpy().astype(np.int64)
            return file.metadata() or {}, tensors
    except SafetensorError as error:
        raise ValueError(f"{_foreign(path)}: {error}") from None


def _foreign(path: Path) -> str:
    return f"{path} is not from `moe-core eplb record`, nor a folder of TensorRT-LLM's statistics"
