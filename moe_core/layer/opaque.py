"""The whole layer as one custom op, for compilers and for autograd.

A compiler sees only shapes, so any unit works under it. Autograd gets a backward that raises.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_contracts import MoEExecutionContractMixin

from .call import Call
from .registry import layer_of


@torch.library.custom_op("moe_core::no_backward", mutates_args=())
def _no_backward(gradient: Tensor, like: Tensor) -> Tensor:
    raise RuntimeError(
        "moe-core is an inference layer, and this call has no backward pass. Detach its inputs, "
        "or use VanillaMoE on one rank without torch.compile"
    )


@_no_backward.register_fake
def _(gradient: Tensor, like: Tensor) -> Tensor:
    return torch.empty_like(like)


def define_op(
    name: str, run: Callable[..., Any], fake: Callable[..., Any], *, capturable: bool
) -> Callable[..., Any]:
    # The raising happens in a second op, since a compiler traces backward while it traces forward.
    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.wanted = [(t.shape, t.dtype) if isinstance(t, Tensor) else None for t in inputs]

    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            _no_backward(gradient, gradient.new_empty((), dtype=wanted[1])).expand(wanted[0])
            if wanted and is_needed
            else None
            for wanted, is_needed in zip(ctx.wanted, ctx.needs_input_grad, strict=True)
        )

    tags = () if capturable else (torch.Tag.cudagraph_unsafe,)
    op = torch.library.custom_op(f"moe_core::{name}", run, mutates_args=(), tags=tags)
    op.register_fake(fake)
    op.register_autograd(backward, setup_context=save)
    return op


def _run(
    handle: Tensor,
    x: Tensor,
    scores: Tensor,
    expert_ids: Tensor | None,
    input_ids: Tensor | None,
    counts: list[int] | None,
    padded: bool,
    output_dtype: torch.dtype,
    unfinalized_columns: int,
) -> tuple[Tensor, Tensor]:
    call = Call(x, scores, expert_ids, input_ids, counts, padded, output_dtype, unfinalized_columns)
    y, weights = layer_of(handle)._execute(call)
    return y, x.new_empty(0, dtype=torch.float32) if weights is None else weights


def _fake(
    handle: Tensor,
    x: Tensor,
    scores: Tensor,
    expert_ids: Tensor | None,
    input_ids: Tensor | None,
    counts: list[int] | None,
    padded: bool,
    output_dtype: torch.dtype,
    unfinalized_columns: int,
) -> tuple[Tensor, Tensor]:
    if unfinalized_columns == 0:
        y = MoEExecutionContractMixin.traced_output(x, output_dtype)
        return y, x.new_empty(0, dtype=torch.float32)
    shape = (*x.shape[:-1], unfinalized_columns)
    rows = x.new_empty((*shape, x.shape[-1]), dtype=output_dtype)
    return rows, x.new_empty(shape, dtype=torch.float32)


layer_op = define_op("layer", _run, _fake, capturable=True)
host_waiting_layer_op = define_op("host_waiting_layer", _run, _fake, capturable=False)
# A call whose result is empty or unused must still happen: other ranks are waiting for it.
torch.fx.node.has_side_effect(torch.ops.moe_core.layer.default)
torch.fx.node.has_side_effect(torch.ops.moe_core.host_waiting_layer.default)
