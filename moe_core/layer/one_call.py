"""A whole block as one call of its unit, for as long as nobody has changed the block.

A binding notes the state of each module and tensor that it stands for, and every call compares
that with the present one. After a hook, an adapter or an edit, the block is described again. If it
cannot be, it takes its own `forward`, and the layer's pipeline.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from moe_contracts import MoEBlockSpec, MoELinear, is_moe_weight_owner
from moe_core.dense.eager import is_plain_inference
from moe_core.dense.linear import KernelLinear
from moe_core.dense.packed_weight import PackedWeight

from .module import BoundBlock, ConfigurableMoE, bind_block

# A block's layer, and the rest of it as data; None if its modules do more than that can say.
Describe = Callable[[Any], tuple[ConfigurableMoE, MoEBlockSpec] | None]

_class_of = attrgetter("__class__", "__class__.forward")
_shape_of = attrgetter("shape", "dtype")
# A module's dicts that change in place, and bear on its result.
_REGISTRIES = (
    *("_parameters", "_buffers", "_modules"),
    *("_forward_hooks", "_forward_pre_hooks", "_routing_hooks", "_phase_hooks"),
)
_LIBRARIES = ("torch.", "transformers.", "moe_core.")


class _Watch:
    """Notices any change to a block but its tensors' values. It does not keep the block alive."""

    def __init__(self, block: nn.Module) -> None:
        self._parts = [*parts_of(block)]
        modules = block, *self._parts
        owned = (t for m in modules for t in (*m._parameters.values(), *m._buffers.values()))
        kinds = Tensor, nn.Parameter, PackedWeight
        self.tensors = [t for t in owned if t is not None and type(t) in kinds and t.numel()]
        self._dicts = [vars(module) for module in modules]
        self._dicts += [own[name] for own in self._dicts for name in _REGISTRIES if name in own]
        # compressed-tensors' offloading puts mappings of its own there.
        self.sees_all = all(isinstance(registry, dict) for registry in self._dicts)
        self._dicts = [registry for registry in self._dicts if isinstance(registry, dict)]
        self._dicts += [vars(t.source) for t in self.tensors if isinstance(t, PackedWeight)]
        self._members, self._layout = self._list_members(), self._list_layout()
        # So that no other tensor can come to lie at a noted address.
        self._memory = [tensor.detach() for tensor in self.tensors]

    def is_unchanged(self) -> bool:
        members = self._list_members()
        is_same = len(members) == len(self._members) and all(map(is_, members, self._members))
        return is_same and self._list_layout() == self._layout

    def _list_members(self) -> list[object]:
        return [*chain.from_iterable(map(dict.values, self._dicts))]

    def _list_layout(self) -> list[object]:
        tensors = self.tensors
        return [
            *map(_class_of, self._parts),
            *map(_shape_of, tensors),
            *map(Tensor.data_ptr, tensors),
            *map(Tensor.is_contiguous, tensors),
        ]


class _Binding(NamedTuple):
    watch: _Watch
    call: BoundBlock | None = None
    # The rows that it takes:
    width: int = 0
    dtype: torch.dtype | None = None
    max_tokens: int = 0


_bindings: "weakref.WeakKeyDictionary[nn.Module, _Binding]" = weakref.WeakKeyDictionary()


def run_in_one_call(block: nn.Module, x: Tensor, describe: Describe) -> Tensor | None:
    """The block's output; None if this call has to take the block's own steps."""
    if not (is_plain_inference(x) and type(x) is Tensor and x.is_cpu):
        return None
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return None
    binding = _bindings.get(block)
    if binding is None or not binding.watch.is_unchanged():
        binding = _bindings[block] = _bind(block, describe)
    watch, call, width, dtype, max_tokens = binding
    if call is None or x.dtype is not dtype or x.is_nested or x.layout is not torch.strided:
        return None
    if not (0 < x.numel() <= max_tokens * width and x.ndim and x.shape[-1] == width):
        return None
    if x.is_neg() or not x.data_ptr():
        return None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in watch.tensors):
        return None
    return call(x.contiguous())


def _bind(block: nn.Module, describe: Describe) -> _Binding:
    described, watch = describe(block), _Watch(block)
    if described is None or not watch.sees_all:
        return _Binding(watch)
    layer, spec = described
    linears = spec.router, spec.shared_gate, *spec.shared.values()
    used = [t for linear in linears if linear for t in (linear.weight, linear.bias)]
    used.append(spec.routing.selection_bias)
    addresses = {*map(Tensor.data_ptr, watch.tensors)}
    # A converted copy would go stale, and a subclass may keep its values anywhere.
    if not all(
        type(t) in (Tensor, nn.Parameter) and t.data_ptr() in addresses
        for t in used
        if isinstance(t, Tensor)
    ):
        return _Binding(watch)
    if (call := bind_block(layer, spec)) is None:
        return _Binding(watch)
    problem, max_tokens = layer.problem, layer.backend.setup.deployment.max_num_tokens
    return _Binding(watch, call, problem.hidden_size, problem.dtype, max_tokens)


def forget_binding(block: nn.Module) -> None:
    """Before a move or a cast, so that the old weights are freed at once."""
    _bindings.pop(block, None)


def parts_of(block: nn.Module) -> Iterator[nn.Module]:
    """The modules inside a block, but for its unit."""
    for child in block.children():
        if not is_moe_weight_owner(child):
            yield child
            yield from parts_of(child)


def is_altered(module: nn.Module, allows: Callable[[Any], bool] = lambda hook: False) -> bool:
    """Whether it has a hook, or a `forward` that is not a library's own."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return has_other_forward(module) or not all(map(allows, hooks))


def has_other_forward(module: nn.Module) -> bool:
    forward = type(module).forward
    # Not `__module__`, which a patch may have copied from what it wraps.
    origin = forward.__globals__.get("__name__", "") if inspect.isfunction(forward) else ""
    return "forward" in vars(module) or not origin.startswith(_LIBRARIES)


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
