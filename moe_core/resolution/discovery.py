"""Finding units. This is the only module of `moe_core` that imports `moe_backends`."""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from types import ModuleType

import torch

import moe_backends
from moe_contracts import MoEImplBase
from moe_contracts.unit import UNIT_REGISTRY
from moe_core.dense_kernels import DenseKernels
from moe_core.row_ops import RowOps

ENTRY_POINT_GROUP = "moe_core.backends"


@functools.cache
def broken_plugins() -> dict[str, str]:
    """Import our units and the installed ones, once. Returns the error of each that failed."""
    ours = [f"moe_backends.{found.name}" for found in pkgutil.iter_modules(moe_backends.__path__)]
    loaders: list[tuple[str, Callable[[], object]]]
    loaders = [(name, functools.partial(importlib.import_module, name)) for name in ours]
    loaders += [(point.name, point.load) for point in entry_points(group=ENTRY_POINT_GROUP)]
    errors = {}
    for name, load in loaders:
        before = UNIT_REGISTRY.ranked(include_abstract=True)
        try:
            load()
        except (Exception, SystemExit) as error:
            errors[name] = f"importing it raised {type(error).__name__}: {error}"
            # A module that failed half-way may have defined a unit, but not all that it calls.
            for unit in UNIT_REGISTRY.ranked(include_abstract=True):
                if unit not in before and unit.__module__ not in sys.modules:
                    UNIT_REGISTRY.remove(unit)
    return errors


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
