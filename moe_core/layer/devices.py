"""Naming a layer's device, and making it the current one."""

from contextlib import AbstractContextManager, nullcontext

import torch


def concrete_device(device: torch.device | str | None) -> torch.device:
    """As tensors report it: with the current index filled in, and torch's default for None."""
    return torch.empty(0, device=device).device


def as_current(device: torch.device) -> AbstractContextManager[object]:
    """Providers launch on the current GPU, whichever one their tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
