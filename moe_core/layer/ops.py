"""A whole call as one custom op. A tracer then sees only shapes, so any unit works under it."""

import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_core.routing.base import spec_of, tensors_of
from moe_core.runtime.batch import Batch
from moe_core.runtime.gradients import autograd_on
from moe_core.runtime.pipeline import Pipeline, Result, cast_for_autocast

_MODES = torch._C._TorchDispatchModeKey
_TRACING_MODES = (_MODES.FAKE, _MODES.PROXY, _MODES.FUNCTIONAL)
HOST_WAITS = (torch.Tag.cudagraph_unsafe,)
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
    named, scales = batch.flatten()
    tensors = [*named.values(), *learned]
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    waits = is_recorded or batch.has_adapters() or not pipeline.capturable
    y, weights, _ = (host_waiting_layer_op if waits else layer_op)(
        handle,
        tensors,
        " ".join(named),
        " ".join([f"{scale}" for scale in scales]),
        batch.counts,
        bool(batch.padded),
        batch.output_dtype or batch.x.dtype,
        pipeline.setup.problem.top_k if batch.unfinalized else 0,
        is_recorded,
    )
    return y, weights if batch.unfinalized else None


def check_all_or_none_meta(arguments: Sequence[object]) -> None:
    """One meta tensor sends a call to the op's fake, whose result would pass for a real one."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    if len({tensor.is_meta for tensor in tensors}) > 1:
        raise ValueError("some of the layer and its inputs are on meta, and some are not")


def replayed_gradients(
    run: Callable[[list[Tensor]], Sequence[Tensor | None]],
    inputs: Sequence[Tensor],
    needs: Sequence[bool],
    gradients: Sequence[Tensor],
    learned: Sequence[Tensor] = (),
) -> list[Tensor]:
    """A backward op's work. `run` records the call as an eager one does, but computes no expert."""
    with autograd_on():
        leaves = [t.detach().requires_grad_(need) for t, need in zip(inputs, needs, strict=False)]
        pairs = zip(run(leaves), gradients, strict=False)
        used = {y: dy for y, dy in pairs if y is not None and y.requires_grad}
        wanted = [*(leaf for leaf in leaves if leaf.requires_grad), *learned]
        if not used:
            return [t.new_zeros(t.shape) for t in wanted]
        found = torch.autograd.grad([*used], wanted, [*used.values()], materialize_grads=True)
    return [gradient.detach().contiguous() for gradient in found]


def blank_gradients(tensors: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, need in zip(tensors, needs, strict=True) if need]


def in_places(gradients: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    found = iter(gradients)
    return [next(found) if need else None for need in needs]


def _layer_of(handle: Tensor) -> Any:
    if (layer := _layers.get(handle.shape[1])) is None:
        raise RuntimeError(
            "this graph was traced from a MoE layer that no longer exists, or is in another "
            "process. A graph does not hold the experts' weights"
        )
    return layer


def _batch_of(tensors: list[Tensor], names: str, scales: str, *settings: Any) -> Batch:
    counts, padded, output_dtype, unfinalized_k = settings
    named = dict(zip(names.split(), tensors, strict=False))
    return Batch.unflatten(named, [*map(float, scales.split())]).but(
        counts=counts, padded=padded, output_dtype=output_dtype, unfinalized=unfinalized_k > 0
    )


def _run_stamped(layer: Any, batch: Batch) -> tuple[Result, Tensor]:
    """The stamp is a checksum of the routing and the weights' version, for backward to compare."""
    stamps = []

    def stamp(ids: Tensor, weights: Tensor) -> None:
        bits = torch.where(ids >= 0, weights.detach(), 0).view(torch.int32).long()
        places = torch.arange(1, ids.numel() + 1, device=ids.device).view_as(ids)
        stamps.append(
            ((2 * bits + 1) * (ids + 2) * places).sum() + layer._store_for(batch).contents
        )

    result = layer._guard.read(layer._run, batch.but(routing_hooks=[stamp], routes_in_torch=True))
    return result, stamps[0].view(1)


def _run(
    handle: Tensor,
    tensors: list[Tensor],
    names: str,
    scales: str,
    counts: list[int] | None,
    padded: bool,
    output_dtype: torch.dtype,
    unfinalized_k: int,
    is_recorded: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    layer = _layer_of(handle)
    batch = _batch_of(tensors, names, scales, counts, padded, output_dtype, unfinalized_k)
    if is_recorded:
        (y, weights), stamp = _run_stamped(layer, batch)
    else:
        (y, weights), stamp = layer._guard.read(layer._run, batch), handle.new_empty(0).long()
    return y, y.new_empty(0, dtype=torch.float32) if weights is None else weights, stamp


def _fake(handle: Tensor, tensors: list[Tensor], *settings: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, (*_, output_dtype, unfinalized_k, is_recorded) = tensors[0], settings
    if torch.compiler.is_exporting():
        raise RuntimeError(
            "torch.export cannot save a ConfigurableMoE, whose experts are packed for one kernel. "
            'Use torch.compile, or export with experts_implementation="moe_core" in transformers'
        )
    check_all_or_none_meta([handle, *tensors])
    stamp = x.new_empty(int(is_recorded), dtype=torch.int64)
    if unfinalized_k == 0:
        return x.new_empty(x.shape, dtype=output_dtype), x.new_empty(0, dtype=torch.float32), stamp
    shape = (*x.shape[:-1], unfinalized_k)
    rows = x.new_empty((*shape, x.shape[-1]), dtype=output_dtype)
    return rows, x.new_empty(shape, dtype=torch.float32), stamp


@torch.library.custom_op("moe_core::layer_backward", mutates_args=(), tags=HOST_WAITS)
def _backward_op(
    handle: Tensor,
    tensors: list[Tensor],
    needs: list[bool],
    gradients: list[Tensor],
    stamp: Tensor,
    names: str,
    scales: str,
    counts: list[int] | None,
    padded: bool,
    output_dtype: torch.dtype,
    unfinalized_k: int,
) -> list[Tensor]:
    layer, count = _layer_of(handle), len(names.split())
    method = layer.routing_method
    with autograd_on():
        learned = [tensor for tensor in tensors_of(method) if tensor.requires_grad]
    # A source that computes its tensor gives another each time, which the replay would not use.
    is_known = all(t.is_leaf for t in learned) or spec_of(method, layer.device) is not None
    if len(learned) != len(tensors) - count or not is_known or not stamp.numel():
        raise RuntimeError("this graph was not traced with the gradients that are asked of it")

    def replay(leaves: list[Tensor]) -> Result:
        batch = _batch_of(leaves, names, scales, counts, padded, output_dtype, unfinalized_k)
        result, found = _run_stamped(layer, batch.but(is_replay=True))
        if not torch.equal(found, stamp):
            raise RuntimeError(
                "a compiled backward pass routes again, and found other weights or another "
                "routing: the layer was loaded since, a hook replaced the routing, or it is random"
            )
        return result

    return replayed_gradients(replay, tensors[:count], needs, gradients, learned)


@_backward_op.register_fake
def _(handle: Tensor, tensors: list[Tensor], needs: list[bool], *_: Any) -> list[Tensor]:
    return blank_gradients(tensors, needs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    handle, tensors, *ctx.settings, _ = inputs
    ctx.save_for_backward(handle, output[2], *tensors)


def _backward(ctx: Any, dy: Tensor, dweights: Tensor, _: Tensor) -> tuple[Any, ...]:
    (handle, stamp, *tensors), needs = ctx.saved_tensors, [*ctx.needs_input_grad[1]]
    found = _backward_op(handle, tensors, needs, [dy, dweights], stamp, *ctx.settings)
    blanks = ([None] * len(n) if isinstance(n, list) else None for n in ctx.needs_input_grad[2:])
    return None, in_places(found, needs), *blanks


def _define(name: str, tags: Sequence[torch.Tag]) -> Callable[..., Any]:
    op = torch.library.custom_op(f"moe_core::{name}", _run, mutates_args=(), tags=tags)
    op.register_fake(_fake)
    op.register_autograd(_backward, setup_context=_save)
    return op


layer_op, host_waiting_layer_op = _define("layer", ()), _define("host_waiting_layer", HOST_WAITS)
# A call whose result is empty or unused must still happen: other ranks are waiting for it.
torch.fx.node.has_side_effect(torch.ops.moe_core.layer.default)
torch.fx.node.has_side_effect(torch.ops.moe_core.host_waiting_layer.default)
torch.fx.node.has_side_effect(torch.ops.moe_core.layer_backward.default)
