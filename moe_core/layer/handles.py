"""How a traced graph names its layer. Nothing here keeps a layer alive."""

import secrets
import weakref
from typing import Any

import torch
from torch import Tensor, nn

_layers: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()


def new_handle(layer: nn.Module, device: torch.device) -> Tensor:
    """An empty tensor whose width stands for `layer`.

    A compiler bakes an int into its graph, and a value on a GPU cannot be read without waiting.
    A dynamic size is neither: one graph serves every layer. The width is random, so that a graph
    from another process finds no layer rather than the wrong one.
    """
    number = (1 << 48) + secrets.randbits(48)
    _layers[number] = layer
    handle = torch.empty((0, number), dtype=torch.uint8, device=device)
    # What torch._dynamo.maybe_mark_dynamic does, without the seconds that importing it takes.
    handle._dynamo_weak_dynamic_indices = {1}  # type: ignore[attr-defined]
    return handle


def drop_handle(handle: Tensor) -> None:
    _layers.pop(handle.shape[1], None)


def layer_of(handle: Tensor) -> Any:
    if (layer := _layers.get(handle.shape[1])) is None:
        raise RuntimeError(
            "this graph was traced from a MoE layer that no longer exists, or is in another "
            "process. A graph does not hold the experts' weights"
        )
    return layer


def live_layers() -> list[nn.Module]:
    """Every layer in this process, in the order in which they got their units."""
    # `valuerefs` copies at once, where `values` would trip over another thread's new layer.
    layers = (reference() for reference in _layers.valuerefs())
    return [layer for layer in dict.fromkeys(layers) if layer is not None]
