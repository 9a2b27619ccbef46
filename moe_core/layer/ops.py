"""A whole call as one custom op. A tracer then sees only shapes, so any unit works under it."""

import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_core.runtime.batch import Batch
from moe_core.runtime.gradients import NO_BACKWARD
from moe_core.runtime.pipeline import Pipeline, Result, cast_for_autocast

_MODES = torch._C._TorchDispatchModeKey
_TRACING_MODES = (_MODES.FAKE, _MODES.PROXY, _MODES.FUNCTIONAL)
# By handle. It keeps no layer alive.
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


def live_layers() -> list[nn.Module]:
    """Every layer in this process, in the order in which they got their units."""
    # `valuerefs` copies at once, where `values` would trip over another thread's new layer.
    layers = (reference() for reference in _layers.valuerefs())
    return [layer for layer in dict.fromkeys(layers) if layer is not None]


def is_traced() -> bool:
    """Whether a tracer is recording. It would miss a kernel, and keep only the empty output."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    if not (torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()):
        return False
    before_dispatch = torch._ops._len_torch_dispatch_stack_pre_dispatch()
    return bool(before_dispatch) or any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def call_op(handle: Tensor, pipeline: Pipeline, batch: Batch, learned: list[Tensor]) -> Result:
    """`learned` are the routing method's tensors that want a gradient. They only tell autograd."""
    if torch.is_autocast_enabled(pipeline.autocast_type):  # it is off when the graph runs
        batch = cast_for_autocast(batch, pipeline.setup.problem.dtype)
    tensors = batch.tensors()
    y, weights = (layer_op if pipeline.capturable else host_waiting_layer_op)(
        handle,
        [*tensors.values(), *learned],
        " ".join(tensors),
        batch.counts,
        bool(batch.padded),
        batch.output_dtype or batch.x.dtype,
        pipeline.setup.problem.top_k if batch.unfinalized else 0,
    )
    return y, weights if batch.unfinalized else None


@torch.library.custom_op("moe_core::no_backward", mutates_args=())
def _no_backward(gradient: Tensor, like: Tensor) -> Tensor:
    raise RuntimeError(NO_BACKWARD)


@_no_backward.register_fake
def _(gradient: Tensor, like: Tensor) -> Tensor:
    return torch.empty_like(like)


def define_op(
    name: str, run: Callable[..., Any], fake: Callable[..., Any], *, capturable: bool
) -> Callable[..., Any]:
    def shapes_of(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(shapes_of, value)]
        return (value.shape, value.dtype) if isinstance(value, Tensor) else None

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.shapes = shapes_of([*inputs])

    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Any, ...]:
        # A second op does the raising, since a compiler traces backward along with forward.
        def refuse(like: Any, is_needed: Any) -> Any:
            if isinstance(is_needed, list | tuple):
                return [*map(refuse, like, is_needed)]
            if not is_needed:
                return None
            return _no_backward(gradient, gradient.new_empty((), dtype=like[1])).expand(like[0])

        return tuple(refuse(ctx.shapes, ctx.needs_input_grad))

    tags = () if capturable else (torch.Tag.cudagraph_unsafe,)
    op = torch.library.custom_op(f"moe_core::{name}", run, mutates_args=(), tags=tags)
    op.register_fake(fake)
    op.register_autograd(backward, setup_context=save)
    return op


def check_all_or_none_meta(arguments: Sequence[object]) -> None:
    """One meta tensor sends a call to the op's fake, whose result would pass for a real one."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    if len({tensor.is_meta for tensor in tensors}) > 1:
        raise ValueError("some of the layer and its inputs are on meta, and some are not")


def _run(
    handle: Tensor,
    tensors: list[Tensor],
    names: str,
    counts: list[int] | None,
    padded: bool,
    output_dtype: torch.dtype,
    unfinalized_k: int,
) -> tuple[Tensor, Tensor]:
    fields: dict[str, Any] = dict(zip(names.split(), tensors, strict=False)) | {"counts": counts}
    batch = Batch(**fields, padded=padded, output_dtype=output_dtype, unfinalized=unfinalized_k > 0)
    layer: Any = _layers.get(handle.shape[1])
    if layer is None:
        raise RuntimeError(
            "this graph was traced from a MoE layer that no longer exists, or is in another "
            "process. A graph does not hold the experts' weights"
        )
    y, weights = layer._guard.read(layer._run, batch)
    return y, y.new_empty(0, dtype=torch.float32) if weights is None else weights


def _fake(handle: Tensor, tensors: list[Tensor], *settings: Any) -> tuple[Tensor, Tensor]:
    x, (*_, output_dtype, unfinalized_k) = tensors[0], settings
    if torch.compiler.is_exporting():
        raise RuntimeError(
            "torch.export cannot save a ConfigurableMoE, whose experts are packed for one kernel. "
            'Use torch.compile, or export with experts_implementation="moe_core" in transformers'
        )
    check_all_or_none_meta([handle, *tensors])
    if unfinalized_k == 0:
        return x.new_empty(x.shape, dtype=output_dtype), x.new_empty(0, dtype=torch.float32)
    shape = (*x.shape[:-1], unfinalized_k)
    rows = x.new_empty((*shape, x.shape[-1]), dtype=output_dtype)
    return rows, x.new_empty(shape, dtype=torch.float32)


layer_op = define_op("layer", _run, _fake, capturable=True)
host_waiting_layer_op = define_op("host_waiting_layer", _run, _fake, capturable=False)
# A call whose result is empty or unused must still happen: other ranks are waiting for it.
torch.fx.node.has_side_effect(torch.ops.moe_core.layer.default)
torch.fx.node.has_side_effect(torch.ops.moe_core.host_waiting_layer.default)
