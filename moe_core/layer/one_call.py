"""A whole block as one call of its unit, for as long as nobody has changed the block.

A binding notes the state of each module and tensor that it stands for, and every call compares
that with the present one. After a hook, an adapter or an edit, the block is described again. If it
cannot be, it takes its own `forward`, and the layer's pipeline.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from moe_contracts import MoEBlockSpec, MoELinear, is_moe_weight_owner
from moe_contracts.block import BlockCall
from moe_core.dense.eager import is_plain_inference
from moe_core.dense.linear import KernelLinear
from moe_core.dense.packed_weight import PackedWeight

from .module import ConfigurableMoE, bind_block

# A block's layer, and the rest of it as data; None if its modules do more than that can say.
Describe = Callable[[Any], tuple[ConfigurableMoE, MoEBlockSpec] | None]

_state_of = attrgetter("__dict__", "__class__")
_shape_of = attrgetter("shape", "dtype")
# A module's dicts that change in place, and bear on its result.
_REGISTRIES = (
    *("_parameters", "_buffers", "_modules"),
    *("_forward_hooks", "_forward_pre_hooks", "_routing_hooks", "_phase_hooks"),
)


class _Binding(NamedTuple):
    call: BlockCall | None
    layout: tuple[int, torch.dtype, int]  # the rows that it takes: width, dtype, most elements
    objects: list[object]  # but for the block itself, which this must not keep alive
    tensors: list[Tensor]
    state: list[Any]
    memory: list[Tensor]  # so that no other tensor can come to lie at a noted address


_bindings: "weakref.WeakKeyDictionary[nn.Module, _Binding]" = weakref.WeakKeyDictionary()


def run_in_one_call(block: nn.Module, x: Tensor, describe: Describe) -> Tensor | None:
    """The block's output; None if this call has to take the block's own steps."""
    if not (is_plain_inference(x) and type(x) is Tensor and x.is_cpu):
        return None
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return None
    binding = _bindings.get(block)
    if binding is None or not _is_current(block, binding):
        binding = _bindings[block] = _bind(block, describe)
    call, (width, dtype, most), _, tensors, _, _ = binding
    if call is None or x.dtype is not dtype or x.is_nested or x.layout is not torch.strided:
        return None
    if not (0 < x.numel() <= most and x.shape[-1:] == (width,) and x.is_contiguous()):
        return None
    if x.is_neg() or not x.data_ptr():
        return None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return None
    return call(x, False)[0]


def forget_binding(block: nn.Module) -> None:
    """Before a move or a cast, so that the old weights are freed at once."""
    _bindings.pop(block, None)


def parts_of(block: nn.Module) -> Iterator[nn.Module]:
    """The modules inside a block, but for its unit."""
    for child in block.children():
        if not is_moe_weight_owner(child):
            yield child
            yield from parts_of(child)


def is_hooked(module: nn.Module, allowed: Iterable[Callable[..., Any]] = ()) -> bool:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return "forward" in vars(module) or any(hook not in allowed for hook in hooks)


def describe_linears(modules: dict[str, nn.Module | None]) -> dict[str, MoELinear] | None:
    """Those that are there, if all of them are plain linear layers."""
    linears = {}
    for name, module in modules.items():
        if module is None:
            continue
        if type(module) is not KernelLinear:
            return None
        weight: Any = module.weight
        if isinstance(weight, PackedWeight) and weight.source is not None:
            weight = weight.source.matrix
        linears[name] = MoELinear(weight, module.bias)
    return linears


def _bind(block: nn.Module, describe: Describe) -> _Binding:
    described, modules = describe(block), [*parts_of(block)]
    tensors = [
        tensor
        for module in (block, *modules)
        for tensor in (*module._parameters.values(), *module._buffers.values())
        if tensor is not None and tensor.numel()
    ]
    objects: list[object] = [*modules, *(t.source for t in tensors if isinstance(t, PackedWeight))]
    call, layout = None, (0, torch.float32, 0)
    if described is not None and all(
        type(t) in (Tensor, nn.Parameter, PackedWeight) for t in tensors
    ):
        layer, spec = described
        bias = spec.routing.selection_bias
        if bias is None or bias.data_ptr() in map(Tensor.data_ptr, tensors):  # not a stale copy
            call, width = bind_block(layer, spec), layer.problem.hidden_size
            layout = width, layer.dtype, width * layer.backend.setup.deployment.max_num_tokens
    tensors = tensors if call else [t for t in tensors if type(t) in (Tensor, nn.Parameter)]
    owners, *rest = _state(block, objects, tensors)
    owners = [
        ({key: dict(v) if key in _REGISTRIES else v for key, v in members.items()}, kind)
        for members, kind in owners
    ]
    return _Binding(call, layout, objects, tensors, [owners, *rest], [t.detach() for t in tensors])


def _state(block: nn.Module, objects: list[object], tensors: list[Tensor]) -> list[Any]:
    return [
        [_state_of(block), *map(_state_of, objects)],
        [*map(Tensor.data_ptr, tensors), *map(Tensor.is_contiguous, tensors)],
        [*map(_shape_of, tensors)],
    ]


def _is_current(block: nn.Module, binding: _Binding) -> bool:
    try:
        return _state(block, binding.objects, binding.tensors) == binding.state
    except RuntimeError:  # a tensor was replaced, and `==` has compared it with the old one
        return False
