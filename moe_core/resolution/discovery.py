"""Finding units and strategies. Only this module of `moe_core` imports `moe_backends`."""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any

import torch

import moe_backends
from moe_contracts import MoEImplBase
from moe_contracts.registry import Registry
from moe_contracts.unit import UNIT_REGISTRY
from moe_core.comm.base import STRATEGY_REGISTRY, Communication, LocalCommunication
from moe_core.dense_kernels import DenseKernels
from moe_core.row_ops import RowOps

ENTRY_POINT_GROUP = "moe_core.backends"
STRATEGY_ENTRY_POINT_GROUP = "moe_core.strategies"


@functools.cache
def broken_plugins() -> dict[str, str]:
    """Import our units and the installed ones, once. Returns the error of each that failed."""
    ours = [f"moe_backends.{found.name}" for found in pkgutil.iter_modules(moe_backends.__path__)]
    loaders = [(name, functools.partial(importlib.import_module, name)) for name in ours]
    return _load(UNIT_REGISTRY, ENTRY_POINT_GROUP, *loaders)


@functools.cache
def broken_strategies() -> dict[str, str]:
    """As `broken_plugins`, for the installed strategies."""
    return _load(STRATEGY_REGISTRY, STRATEGY_ENTRY_POINT_GROUP)


def _load(
    registry: Registry[Any], group: str, *loaders: tuple[str, Callable[[], object]]
) -> dict[str, str]:
    errors = {}
    for name, load in (*loaders, *((p.name, p.load) for p in entry_points(group=group))):
        before = registry.ranked(include_abstract=True)
        try:
            load()
        except (Exception, SystemExit) as error:
            errors[name] = f"importing it raised {type(error).__name__}: {error}"
            # A module that failed half-way may have defined a class, but not all that it calls.
            for defined in registry.ranked(include_abstract=True):
                if defined not in before and defined.__module__ not in sys.modules:
                    registry.remove(defined)
    return errors


def all_strategies(*, include_abstract: bool = False) -> tuple[type[Communication], ...]:
    """Every strategy that can be named, AUTO's favourite first."""
    broken_strategies()
    ranked = STRATEGY_REGISTRY.ranked(include_abstract=include_abstract)
    return tuple(strategy for strategy in ranked if strategy is not LocalCommunication)


def all_units(*, include_abstract: bool = False) -> tuple[type[MoEImplBase], ...]:
    """Every unit, AUTO's favourite first."""
    broken_plugins()
    return UNIT_REGISTRY.ranked(include_abstract=include_abstract)


def reference_unit() -> type[MoEImplBase]:
    from moe_backends.vanilla import VanillaMoE

    return VanillaMoE


def triton_unit() -> type[MoEImplBase]:
    from moe_backends.triton_fused import TritonFusedMoE

    return TritonFusedMoE


def triton_row_ops(device: torch.device) -> RowOps:
    """This imports triton."""
    from moe_backends.triton_fused.device import device_of
    from moe_backends.triton_fused.row_ops import TritonRowOps

    return TritonRowOps(device_of(device))


@functools.cache
def dense_kernels() -> DenseKernels | None:
    """None if the extension is not built."""
    try:
        from moe_backends.cpu import dense
    except ImportError:
        return None
    return dense


def cpu_limits() -> ModuleType:
    """The loops that measure this CPU's limits. An ImportError if the extension is not built."""
    from moe_backends.cpu import limits

    return limits
