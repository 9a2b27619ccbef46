"""LoRA adapters, and the products of a backward pass. A unit may leave both to the framework.

Shapes: T tokens, R rows, r an adapter's rank.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

# (projection, rows, the number of rows of each slot in turn, transposed) -> new fp32 rows.
# The rows are contiguous, in fp32 or in the layer's dtype. Each is multiplied by its slot's matrix
# W: `rows @ W.T + bias`, or if transposed `rows @ W`.
GroupedProduct = Callable[[str, Tensor, Mapping[int, int], bool], Tensor]


@dataclass(frozen=True)
class MoELoraFactors:
    """Entry i adds `scale * x @ a[i].T @ b[i]` to a projection. Both have any strides."""

    a: Tensor  # [..., r, inputs]
    b: Tensor  # [..., r, outputs], in the dtype of `a`: fp32, bf16 or fp16
    scale: float


@dataclass(frozen=True, kw_only=True)
class MoEAdapters:
    """One call's adapters, at this rank's width."""

    factors: Sequence[Mapping[str, MoELoraFactors]]  # by adapter, for any of "w1", "w3" and "w2"
    ids: Tensor  # int32 [T], contiguous: each token's adapter, or -1
    entries: Sequence[int]  # each slot's entry in the factors
