"""Joining a result to autograd. One that has no derivative says so, and does not drop out."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

# (the inputs, whether each needs a gradient, the result's gradient) -> their gradients
Backward = Callable[[Sequence[Tensor], Sequence[bool], Tensor], Sequence[Tensor | None]]


def differentiated(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    """Those that autograd follows, in either direction."""
    if forward_ad._current_level >= 0:
        return [t for t in tensors if t is not None]
    return (
        [t for t in tensors if t is not None and t.requires_grad] if torch.is_grad_enabled() else []
    )


def is_recording() -> bool:
    return torch.is_grad_enabled() or forward_ad._current_level >= 0


@contextlib.contextmanager
def autograd_on() -> Iterator[None]:
    """Inside a backward pass or a custom op too."""
    key, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        torch.enable_grad(),
        exclude(key.AutogradFunctionality, False),
        exclude(key.ADInplaceOrView, False),
    ):
        yield


def with_backward(result: Tensor, inputs: Iterable[Tensor], backward: Backward) -> Tensor:
    saved = (t.clone() if t.is_inference() else t for t in inputs)
    y: Tensor = _Attached.apply([result], backward, *saved)  # type: ignore[no-untyped-call]
    return y


def without_derivative(result: Tensor, inputs: Iterable[Tensor], reason: str) -> Tensor:
    def refuse(*_: object) -> NoReturn:
        raise RuntimeError(reason)

    return with_backward(result, inputs, refuse)


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: list[Tensor], backward: Backward, *inputs: Tensor) -> Tensor:
        ctx.run = backward
        ctx.save_for_backward(*inputs)
        return result[0].detach()  # in a list, so that autograd does not take it for an input

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        with torch.inference_mode(False), torch.no_grad():
            gradients = ctx.run([t.detach() for t in inputs], ctx.needs_input_grad[2:], dy.detach())
        if sources := differentiated([dy, *inputs]):
            reason = "moe-core's backward pass has no derivative of its own"
            gradients = [
                g if g is None else without_derivative(g, sources, reason) for g in gradients
            ]
        return None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise RuntimeError("moe-core has no forward-mode derivative")
