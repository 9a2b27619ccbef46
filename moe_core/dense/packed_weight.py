"""A quantized matrix that passes for an ordinary parameter.

Reading it gives the dequantized values. Writing to it, or taking a view that could be written to,
unpacks it for good. So torch's tools, PEFT and tied weights need to know nothing about it.
"""

import copy
import secrets
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from moe_contracts.block import PackedMatrix

aten = torch.ops.aten
# By handle, for compiled graphs. It keeps no matrix alive.
_values: "weakref.WeakValueDictionary[int, Values]" = weakref.WeakValueDictionary()


class Values:
    """What a weight shares with its aliases, such as `weight.data`."""

    def __init__(self, matrix: PackedMatrix | Tensor, dtype: torch.dtype) -> None:
        self.matrix, self.dtype = matrix, dtype
        _values[number := secrets.randbits(62)] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor(number, device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return Values, (self.matrix, self.dtype)

    def read(self, rows: Tensor | None = None) -> Tensor:
        """A copy of the matrix, or of its rows at these indices."""
        if isinstance(matrix := self.matrix, Tensor):
            return matrix.clone() if rows is None else torch.embedding(matrix, rows)
        if rows is None:
            return matrix.dequantize().to(self.dtype)
        if not rows.numel() or rows.min() < 0 or rows.max() >= matrix.shape[0]:
            return torch.embedding(self.read(), rows)  # for torch's own answer, or error
        return matrix.dequantize(rows.flatten().long()).to(self.dtype).view(*rows.shape, -1)

    def unpack(self) -> Tensor:
        if not isinstance(self.matrix, Tensor):
            with torch.inference_mode(False):
                self.matrix = self.read()
        return self.matrix


class PackedWeight(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    handle: Tensor
    source: Values | None  # None in a compiler's stand-in, which has only the handle
    # Only in a state dict: a dequantized copy, made if a writer of files asks for an address.
    memory: Callable[[], Tensor] | None = None

    @staticmethod
    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        return nn.Parameter(data, requires_grad)  # accelerate builds a parameter's like this way

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["handle"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: Any, shape: Any, _: Any) -> Tensor:
        handle = inner["handle"]
        source = _values.get(int(handle)) if type(handle) is Tensor else None
        return _wrap(handle, shape, dtype, source)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first: Any = args[0] if args else None
        if op in (aten.detach.default, aten.alias.default):
            alias = _wrap(first.handle, first.shape, first.dtype, first.source)
            alias.memory = first.memory
            return alias
        if op is aten.embedding.default and isinstance(first, PackedWeight):
            return first._read(args[1])
        if op is aten.copy_.default and isinstance(first, PackedWeight) and first._holds(args[1]):
            return first  # as when a model loads its own state dict
        if op.is_view and (result := op.decompose(*args, **kwargs or {})) is not NotImplemented:
            return result  # `to` and the like only may be views

        def plain(parameter: Any, value: Any) -> Any:
            # The collectives write to tensors without saying so.
            only_reads = op.namespace in ("aten", "prims") and parameter.alias_info is None
            use = PackedWeight._read if only_reads else PackedWeight._unpack
            return tree_map_only(PackedWeight, use, value)

        parameters = {parameter.name: parameter for parameter in op._schema.arguments}
        named = {name: plain(parameters[name], value) for name, value in (kwargs or {}).items()}
        return op(*map(plain, parameters.values(), args), **named)

    def _read(self, rows: Tensor | None = None) -> Tensor:
        if self.source is not None:
            return self.source.read(rows)
        values: Tensor = _read_op(self.handle, rows, self.shape, self.dtype)
        return values

    def _unpack(self) -> Tensor:
        if self.source is None:
            raise RuntimeError("a compiled graph cannot change or view a packed weight")
        return self.source.unpack()

    def _holds(self, other: Tensor) -> bool:
        is_alike = other.is_cpu and other.shape == self.shape and self.source is not None
        return is_alike and torch.equal(self._read(), other.to(self.dtype))

    def _saved(self) -> Tensor | None:
        if self.memory is None or self.source is None:
            return None
        return matrix if isinstance(matrix := self.source.matrix, Tensor) else self.memory()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """As a cast or a move does it. The parameter stays the same object, so ties hold."""
        if isinstance(value, PackedWeight) and value.source is self.source:
            return
        plain = nn.Parameter(value.detach(), self.requires_grad)
        if self.grad is not None and self.shape == value.shape:
            plain.grad = self.grad.to(value.device, value.dtype)
        ours = ("handle", "source", "memory", "_is_param")
        vars(plain).update({name: v for name, v in vars(self).items() if name not in ours})
        torch.utils.swap_tensors(self, plain)

    # torch does the following on the memory itself, of which there is none.

    def share_memory_(self) -> Self:
        self.data = self._unpack().share_memory_()
        return self

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._unpack().numpy()

    def data_ptr(self) -> int:
        return (self._unpack() if (saved := self._saved()) is None else saved).data_ptr()

    def untyped_storage(self) -> Any:
        # A compiler asks a parameter for its storage too, and must not unpack it.
        return Tensor.untyped_storage(self if (saved := self._saved()) is None else saved)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self, nn.Parameter):
            return _as_parameter, (self.source, self.requires_grad)
        return self._read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self.source is None or not isinstance(self, nn.Parameter):
            return self._read()
        return _as_parameter(copy.deepcopy(self.source, memo), self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.shape)}, dtype={self.dtype})"


def _wrap(handle: Tensor, shape: Any, dtype: torch.dtype, source: Values | None) -> PackedWeight:
    weight = Tensor._make_wrapper_subclass(PackedWeight, shape, dtype=dtype, device=handle.device)
    weight.handle, weight.source = handle, source
    return weight


def _as_parameter(source: Values, requires_grad: bool) -> nn.Parameter:
    weight = _wrap(source.handle, source.matrix.shape, source.dtype, source)
    return nn.Parameter(weight, requires_grad)


def packed_weight(matrix: PackedMatrix, dtype: torch.dtype) -> PackedWeight:
    source = Values(matrix, dtype)
    with torch.inference_mode(False):
        return _wrap(source.handle, matrix.shape, dtype, source)


def values_of(handle: Tensor) -> Values:
    if (values := _values.get(int(handle))) is None:
        raise RuntimeError("this graph was traced from a packed weight that no longer exists")
    return values


@torch.library.custom_op("moe_core::read_packed", mutates_args=())
def _read_op(handle: Tensor, rows: Tensor | None, shape: list[int], dtype: torch.dtype) -> Tensor:
    return values_of(handle).read(rows)


@_read_op.register_fake
def _(handle: Tensor, rows: Tensor | None, shape: list[int], dtype: torch.dtype) -> Tensor:
    return handle.new_empty(shape if rows is None else (*rows.shape, shape[1]), dtype=dtype)


def save_without_unpacking(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A state-dict hook, so that safetensors reads a copy."""
    weight = state.get(f"{prefix}weight")
    if isinstance(weight, PackedWeight) and weight.source and not isinstance(weight, nn.Parameter):
        weight.memory = cache(weight.source.read)
