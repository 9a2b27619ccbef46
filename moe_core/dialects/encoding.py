"""How a checkpoint stores one [N, K] projection. N counts outputs and K inputs."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_contracts import UnquantizedFormat, WeightFormat
from moe_core.config.dtypes import FLOAT_DTYPES
from moe_core.config.schema import errors_about

from .stored import StoredTensor

FLOATS = (*FLOAT_DTYPES, torch.float64)
# Suffixes of the tensor that holds a projection's values. A fused parameter has none.
CODE_SUFFIXES = ("weight", "", "weight_packed", "qweight", "blocks", "weight.blocks")


@dataclass(frozen=True)
class Field:
    """One tensor that an encoding expects. Axes of length 1 may be added or left out."""

    suffixes: tuple[str, ...]
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    required: bool = True


@dataclass(frozen=True, kw_only=True)
class Encoding(ABC):
    """A dialect's way of storing `weight_format`."""

    weight_format: WeightFormat

    @abstractmethod
    def fields(self, n: int, k: int) -> dict[str, Field]:
        """The tensors of an [n, k] projection, by role. The values have the role "codes"."""

    @abstractmethod
    def decode(self, tensors: Mapping[str, Tensor], n: int, k: int) -> dict[str, Tensor]:
        """From tensors by role to canonical ones by suffix."""

    def matrix_shape(self, stored: Mapping[str, StoredTensor]) -> tuple[int, int]:
        """(N, K), for a module whose size the config does not give."""
        return code_shape(stored)

    def format_of(self, tensors: Mapping[str, StoredTensor]) -> WeightFormat:
        """`weight_format`, with the details that only the tensors show."""
        return self.weight_format

    def bind(self, stored: Mapping[str, StoredTensor], n: int, k: int) -> "StoredMatrix":
        """Check a module's tensors, given by suffix, without reading them."""
        name, origin = self.weight_format.name, next(iter(stored.values())).origin
        if k % (step := self.weight_format.input_multiple):
            raise ValueError(f"{origin}: {name} needs a multiple of {step} inputs, not {k}")
        left, tensors = dict(stored), {}
        for role, field in (self.fields(n, k) | {"bias": optional(("bias",), n)}).items():
            suffix = next((suffix for suffix in field.suffixes if suffix in left), None)
            if suffix is not None:
                tensors[role] = _fit(left.pop(suffix), field, f"a {n} x {k} {name} matrix")
            elif field.required:
                raise ValueError(
                    f"{origin}: its module is missing {field.suffixes[0]}, which {name} needs"
                )
        if left:
            surplus = next(iter(left.values())).origin
            raise ValueError(f"{surplus} is unexpected: {name} weights have no use for it")
        return StoredMatrix(encoding=self, tensors=tensors, n=n, k=k)


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredMatrix:
    """A projection whose tensors have the right names, shapes and dtypes."""

    encoding: Encoding
    tensors: Mapping[str, StoredTensor]
    n: int
    k: int

    @property
    def origin(self) -> str:
        return self.tensors["codes"].origin

    @property
    def weight_format(self) -> WeightFormat:
        return self.encoding.format_of(self.tensors)

    def read(self) -> dict[str, Tensor]:
        """Canonical tensors by suffix, with the bias if there is one."""
        tensors = {role: tensor.read() for role, tensor in self.tensors.items()}
        with errors_about(self.origin):
            canonical = self.encoding.decode(tensors, self.n, self.k)
        return canonical | ({"bias": tensors["bias"]} if "bias" in tensors else {})


class Plain(Encoding):
    def fields(self, n: int, k: int) -> dict[str, Field]:
        return {"codes": Field(("weight", ""), (n, k), FLOATS)}

    def decode(self, tensors: Mapping[str, Tensor], n: int, k: int) -> dict[str, Tensor]:
        return {"weight": tensors["codes"]}


PLAIN = Plain(weight_format=UnquantizedFormat())


def optional(suffixes: tuple[str, ...], *shape: int) -> Field:
    return Field(suffixes, shape, FLOATS, required=False)


def is_quantized(stored: Mapping[str, StoredTensor]) -> bool:
    """Whether a module's tensors, given by suffix, are more than a plain matrix."""
    if any(suffix in stored for suffix in (*CODE_SUFFIXES[2:], "weight_scale", "weight_scale_inv")):
        return True
    return any(stored[suffix].dtype.itemsize == 1 for suffix in ("weight", "") if suffix in stored)


def code_shape(stored: Mapping[str, StoredTensor]) -> tuple[int, int]:
    """The shape of a module's values as they are stored."""
    codes = next((stored[suffix] for suffix in CODE_SUFFIXES if suffix in stored), None)
    if codes is None:
        raise ValueError(f"{next(iter(stored.values())).origin}: its module is missing weight")
    if len(codes.shape) != 2:
        raise ValueError(f"{codes.origin} has shape {list(codes.shape)}, which is no matrix")
    return codes.shape[0], codes.shape[1]


def squeezed(shape: Collection[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _fit(tensor: StoredTensor, field: Field, matrix: str) -> StoredTensor:
    if tensor.dtype not in field.dtypes or squeezed(tensor.shape) != squeezed(field.shape):
        raise ValueError(
            f"{tensor.origin} is {tensor.dtype} {list(tensor.shape)}, but {matrix} has "
            f"{field.dtypes[0]} {list(field.shape)} there"
        )
    if tensor.shape == field.shape:
        return tensor
    return tensor.view(field.shape, lambda values: values.reshape(field.shape))
