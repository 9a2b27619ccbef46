"""Recorded loads, as a first guess for the caches of experts."""

from pathlib import Path

from torch import nn

from moe_core.config.files import FilePath
from moe_core.layer import store_of
from moe_core.store.cache import CachedStore

from .layers import layers_of
from .loads_file import read_loads


def warm_caches(model: nn.Module, loads: FilePath) -> None:
    """Fill each layer's cache with the experts that `moe-core eplb record` saw most."""
    recorded, layers = read_loads(Path(loads)), layers_of(model)
    totals = dict(zip(recorded.layer_indices, recorded.totals, strict=True))
    for index, layer in layers.items():
        if len(totals.get(index, ())) != (count := layer.problem.num_experts):
            raise ValueError(f"{loads} has no loads for the {count} experts of layer {index}")
    for index, layer in layers.items():
        if isinstance(store := store_of(layer), CachedStore):
            store.guard.read(store.warm, totals[index])
