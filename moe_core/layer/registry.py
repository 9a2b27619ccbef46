"""The layers that are alive, each under a handle of its own. It keeps none of them alive."""

import itertools
import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .module import ConfigurableMoE

_layers: "weakref.WeakValueDictionary[int, ConfigurableMoE]" = weakref.WeakValueDictionary()
# Far above any real size, so that a compiler never takes a handle and a size for one symbol.
_numbers = itertools.count(1 << 28)


def register(layer: "ConfigurableMoE") -> int:
    """A fresh handle. Any earlier one is dropped: its graphs hold stale addresses."""
    for stale in [number for number, other in _layers.items() if other is layer]:
        del _layers[stale]
    number = next(_numbers)
    _layers[number] = layer
    return number


def handle_tensor(number: int, device: torch.device) -> Tensor:
    """An empty tensor whose length is the handle.

    A compiler bakes an int into its graph, and a value on a GPU cannot be read without waiting.
    A dynamic size is neither: one graph serves every layer.
    """
    handle = torch.empty((number, 0), dtype=torch.uint8, device=device)
    # What torch._dynamo.maybe_mark_dynamic does, without the seconds that importing it takes.
    handle._dynamo_weak_dynamic_indices = {0}  # type: ignore[attr-defined]
    return handle


def layer_of(handle: Tensor) -> "ConfigurableMoE":
    layer = _layers.get(handle.shape[0])
    if layer is None:
        raise RuntimeError("this graph was traced from a MoE layer that no longer exists")
    return layer


def live_layers() -> "list[ConfigurableMoE]":
    """Every layer in this process, in the order in which they got their units."""
    return list(_layers.values())
