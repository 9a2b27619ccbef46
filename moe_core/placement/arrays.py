"""Checked conversion of callers' loads and placements to numpy."""

import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from moe_core.config.limits import MAX_RANKS, MAX_SLOTS, check_size

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


def as_loads(values: Tensor | ArrayLike, name: str, *, ndim: int) -> Floats:
    """Loads as float64 [E] or [layers, E]."""
    if isinstance(values, Tensor):
        values = values.detach().cpu().double()
    loads = _as_array(values, name, ndim, "experts").astype(np.float64)
    if not (np.isfinite(loads) & (loads >= 0)).all():
        raise ValueError(f"{name} must be finite and not negative")
    return loads


def as_placement(
    values: Tensor | ArrayLike, name: str, num_experts: int, num_ranks: int, *, ndim: int
) -> Ints:
    """The expert of each slot as int64 [S] or [layers, S]. Every expert must have a slot."""
    array = _as_array(values.cpu() if isinstance(values, Tensor) else values, name, ndim, "slots")
    if array.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integer expert ids, got {array.dtype}")
    check_slots(array.shape[-1], num_experts, num_ranks)
    placement = array.astype(np.int64)
    for layer, row in enumerate(np.atleast_2d(placement)):
        where = name if ndim == 1 else f"{name}, layer {layer}"
        if len(invalid := row[(row < 0) | (row >= num_experts)]):
            raise ValueError(f"{where}: expert {invalid[0]} is not in [0, {num_experts})")
        if len(absent := np.flatnonzero(np.bincount(row, minlength=num_experts) == 0)):
            raise ValueError(f"{where}: no slot holds expert {', '.join(map(str, absent[:8]))}")
    return placement


def check_slots(num_slots: int, num_experts: int, num_ranks: int) -> None:
    check_size("num_ranks", operator.index(num_ranks), MAX_RANKS)
    check_size("num_slots", operator.index(num_slots), MAX_SLOTS)
    if num_slots < num_experts:
        raise ValueError(f"{num_slots} slots cannot hold {num_experts} experts")
    if num_slots % num_ranks:
        raise ValueError(
            f"{num_slots} slots do not divide among {num_ranks} ranks; "
            f"the next number that does is {num_slots + -num_slots % num_ranks}"
        )


def _as_array(values: Tensor | ArrayLike, name: str, ndim: int, last_axis: str) -> NDArray[Any]:
    array = values.numpy() if isinstance(values, Tensor) else np.asarray(values)
    if array.ndim != ndim or not array.shape[-1]:
        shape = f"[{last_axis}]" if ndim == 1 else f"[layers, {last_axis}]"
        raise ValueError(f"{name} must have shape {shape}, got {list(array.shape)}")
    return array
