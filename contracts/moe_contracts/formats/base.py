"""What every weight format shares. A projection is [N, K] = [outputs, inputs]."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class TensorSpec:
    """One expert's tensor. Units store it under a leading slot axis."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True, kw_only=True)
class CanonicalTensor:
    """One tensor of a projection, described by how it tiles the [N, K] matrix.

    Its axes are N, then K. Each index covers `n_block` rows or `k_block` columns; an axis whose
    block is None is absent, and one whose block is 0 has a single index that covers everything.

    >>> CanonicalTensor(dtype=torch.uint8, n_block=1, k_block=32).spec(6, 80).shape
    (6, 3)
    """

    dtype: torch.dtype
    n_block: int | None = None
    k_block: int | None = None
    default: float | None = None  # if set, a checkpoint may leave the tensor out

    def spec(self, n: int, k: int) -> TensorSpec:
        axes = ((n, self.n_block), (k, self.k_block))
        shape = tuple(
            -(-size // block) if block else 1 for size, block in axes if block is not None
        )
        return TensorSpec(shape=shape, dtype=self.dtype)

    def shard(self, tensor: Tensor, span: range, *, along_k: bool) -> Tensor:
        """The view of `tensor` that covers `span` of the rows or of the columns."""
        block = self.k_block if along_k else self.n_block
        if not block:
            return tensor
        first, last = span.start // block, -(-span.stop // block)
        return tensor.narrow(-1 if along_k else 0, first, last - first)


# The checkpoint's static activation scale (real = code * scale); 0 says that it has none.
INPUT_SCALE = CanonicalTensor(dtype=torch.float32, default=0.0)


class WeightFormat(ABC):
    """The canonical tensors of a projection, and what they mean. Subclasses are frozen values."""

    name: ClassVar[str]

    @property
    def features(self) -> frozenset[str]:
        """What a unit must list in `weight_formats` to be offered this format."""
        return frozenset({self.name})

    def of(self, projection: str) -> "WeightFormat":
        """The format of "w1", "w3" or "w2". It is this one, unless that is a `MixedFormat`."""
        return self

    @abstractmethod
    def tensors(self, projection: str, dtype: torch.dtype) -> dict[str, CanonicalTensor]:
        """The tensors of "w1", "w3" or "w2" by suffix, in a layer that computes in `dtype`."""

    @abstractmethod
    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The fp32 [N, K] matrix that these tensors stand for."""

    @abstractmethod
    def quantize(self, weight: Tensor, projection: str) -> dict[str, Tensor]:
        """Quantize an [N, K] matrix to this format. Tensors that have a default are left out."""

    def check_values(self, tensors: Mapping[str, Tensor]) -> None:  # noqa: B027
        """Raise ValueError if well-shaped tensors hold something that has no meaning."""

    @property
    def input_multiple(self) -> int:
        """What K must divide by."""
        return 1

    @property
    def shard_multiple(self) -> int:
        """The step in which the expert width can be cut without cutting a block."""
        up, down = self.tensors("w1", torch.float32), self.tensors("w2", torch.float32)
        blocks = [t.n_block for t in up.values()] + [t.k_block for t in down.values()]
        return math.lcm(*(block for block in blocks if block))


@dataclass(frozen=True, kw_only=True)
class UnquantizedFormat(WeightFormat):
    """`weight` [N, K] in the layer's dtype."""

    name = "unquantized"

    def tensors(self, projection: str, dtype: torch.dtype) -> dict[str, CanonicalTensor]:
        return {"weight": CanonicalTensor(dtype=dtype, n_block=1, k_block=1)}

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors["weight"].float()

    def quantize(self, weight: Tensor, projection: str) -> dict[str, Tensor]:
        return {"weight": weight}
