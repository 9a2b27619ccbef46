"""A quantized matrix that passes for an ordinary parameter.

Reading it gives the dequantized values. Writing to it, or taking a view that could be written to,
unpacks it for good. So torch's tools, PEFT and tied weights need to know nothing about it.
"""

import copy
import secrets
import weakref
from typing import Any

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

    @staticmethod
    def __new__(
        cls, handle: Tensor, shape: Any, dtype: torch.dtype, source: Values | None = None
    ) -> "PackedWeight":
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=handle.device)
        weight.handle, weight.source = handle, source
        return weight

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["handle"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: Any, shape: Any, _: Any) -> Tensor:
        handle = inner["handle"]
        source = _values.get(int(handle)) if type(handle) is Tensor else None
        return PackedWeight(handle, shape, dtype, source)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first: Any = args[0] if args else None
        if op in (aten.detach.default, aten.alias.default):
            return PackedWeight(first.handle, first.shape, first.dtype, first.source)
        if op is aten.embedding.default and isinstance(first, PackedWeight):
            return first._read(args[1])
        if op is aten.copy_.default and isinstance(first, PackedWeight) and first._holds(args[1]):
            return first  # as when a model loads its own state dict
        if op.is_view and (result := op.decompose(*args, **kwargs or {})) is not NotImplemented:
            return result  # `to` and the like only may be views

        def plain(parameter: Any, value: Any) -> Any:
            use = PackedWeight._read if parameter.alias_info is None else PackedWeight._unpack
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

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """As a cast or a move does it. The parameter stays the same object, so ties hold."""
        if not (isinstance(value, PackedWeight) and value.source is self.source):
            torch.utils.swap_tensors(self, nn.Parameter(value.detach(), self.requires_grad))

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._unpack().numpy()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _restore, (self.source, self.requires_grad, isinstance(self, nn.Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        restore, (source, *settings) = self.__reduce_ex__(4)
        twin: Tensor = restore(copy.deepcopy(source, memo), *settings)
        return twin

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.shape)}, dtype={self.dtype})"


def packed_weight(matrix: PackedMatrix, dtype: torch.dtype) -> PackedWeight:
    source = Values(matrix, dtype)
    with torch.inference_mode(False):
        return PackedWeight(source.handle, matrix.shape, dtype, source)


def _restore(source: Values, requires_grad: bool, is_parameter: bool) -> Tensor:
    weight = PackedWeight(source.handle, source.matrix.shape, source.dtype, source)
    return nn.Parameter(weight, requires_grad) if is_parameter else weight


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


def save_dequantized(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A state-dict hook. safetensors and `torch.load` take only plain tensors."""
    if isinstance(weight := state.get(f"{prefix}weight"), PackedWeight):
        # With `keep_vars`, the caller asked for the parameter itself.
        state[f"{prefix}weight"] = weight if isinstance(weight, nn.Parameter) else weight.clone()
