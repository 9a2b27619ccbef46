"""A result that has no derivative says so, rather than dropping out of the graph."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

NO_BACKWARD = (
    "moe-core is an inference layer, and this call has no backward pass. Detach its inputs, "
    "or use VanillaMoE on one rank without torch.compile"
)


def differentiated(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    """Those that autograd follows, in either direction."""
    if forward_ad._current_level >= 0:
        return [t for t in tensors if t is not None]
    return (
        [t for t in tensors if t is not None and t.requires_grad] if torch.is_grad_enabled() else []
    )


def without_derivative(result: Tensor, inputs: list[Tensor]) -> Tensor:
    y: Tensor = _NoDerivative.apply([result], *inputs)  # type: ignore[no-untyped-call]
    return y


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: list[Tensor], *inputs: Tensor) -> Tensor:
        return result[0].detach()  # in a list, so that autograd does not take it for an input

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(NO_BACKWARD)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise RuntimeError("moe-core is an inference layer, and has no forward-mode derivative")
