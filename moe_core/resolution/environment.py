"""Describing this machine, so that resolution itself need not look at it."""

import contextlib
import functools
import importlib.util
import itertools
import os
from importlib import metadata

import torch

from moe_contracts import MoEEnvironment, MoEProvider

from .discovery import all_strategies, all_units


def detect_environment(device: torch.device | str = "cpu") -> MoEEnvironment:
    device = torch.device(device)
    sm = None
    if device.type == "cuda" and torch.version.hip is None:
        major, minor = torch.cuda.get_device_capability(device)
        sm = 10 * major + minor
    versions: dict[str, str | None] = {}
    declared = [unit.providers for unit in all_units()] + [s.providers for s in all_strategies()]
    for provider in itertools.chain(*declared):
        # A unit that does not care for a module's version must not hide it from one that does.
        versions[provider.module] = versions.get(provider.module) or _installed_version(provider)
    return MoEEnvironment(
        device_type=device.type,
        sm=sm,
        providers=tuple((name, v) for name, v in sorted(versions.items()) if v is not None),
        triton_interpreter=os.environ.get("TRITON_INTERPRET") == "1",  # Triton's own switch
    )


@functools.cache
def _installed_version(provider: MoEProvider) -> str | None:
    """None if it is missing, and "" if it is there without a known version."""
    try:
        if importlib.util.find_spec(provider.module) is None:
            return None
    except Exception:  # looking for "a.b" imports "a", which may be missing or fail in any way
        return None
    for distribution in provider.distributions or (provider.module,):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return ""
