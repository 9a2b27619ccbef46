"""Lossless changes to a matrix's layout, each with its inverse."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod

import torch
from torch import Tensor

from moe_contracts.formats.blocks import pack_nibbles, unpack_nibbles


class Step(ABC):
    @abstractmethod
    def apply(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def undo(self, tensor: Tensor, like: Tensor) -> Tensor:
        """Recover the argument of `apply`, which had the shape and dtype of `like`."""


@dataclass(frozen=True, kw_only=True)
class Permute(Step):
    """Split the rows and the columns into axes, reorder those, and merge them again.

    `merge` says how many axes go into each axis of the result; by default the shape is kept.
    A vector counts as one column.

    >>> Permute(rows=(2, -1), order=(1, 0, 2)).apply(torch.arange(6)).tolist()
    [0, 3, 1, 4, 2, 5]
    """

    order: tuple[int, ...]
    rows: tuple[int, ...] = (-1,)
    columns: tuple[int, ...] = (-1,)
    merge: tuple[int, ...] | None = None

    def apply(self, tensor: Tensor) -> Tensor:
        moved = self._split(tensor).permute(self.order)
        if self.merge is None:
            return moved.reshape(tensor.shape)
        bounds = pairwise(accumulate(self.merge, initial=0))
        return moved.reshape([prod(moved.shape[first:last]) for first, last in bounds])

    def undo(self, tensor: Tensor, like: Tensor) -> Tensor:
        moved = tensor.reshape(self._split(like).permute(self.order).shape)
        return moved.movedim(tuple(range(len(self.order))), self.order).reshape(like.shape)

    def _split(self, tensor: Tensor) -> Tensor:
        matrix = tensor.reshape(len(tensor), -1)
        return torch.unflatten(torch.unflatten(matrix, 1, self.columns), 0, self.rows)


@dataclass(frozen=True)
class View(Step):
    """Read each row's bytes as another type."""

    dtype: torch.dtype

    def apply(self, tensor: Tensor) -> Tensor:
        return _view_rows(tensor, self.dtype)

    def undo(self, tensor: Tensor, like: Tensor) -> Tensor:
        return _view_rows(tensor, like.dtype)


@dataclass(frozen=True)
class Upcast(Step):
    """Convert to a type that holds every value exactly."""

    dtype: torch.dtype

    def apply(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype)

    def undo(self, tensor: Tensor, like: Tensor) -> Tensor:
        return tensor.to(like.dtype)


class PackNibbles(Step):
    def apply(self, tensor: Tensor) -> Tensor:
        return pack_nibbles(tensor)

    def undo(self, tensor: Tensor, like: Tensor) -> Tensor:
        return unpack_nibbles(tensor)


class UnpackNibbles(Step):
    def apply(self, tensor: Tensor) -> Tensor:
        return unpack_nibbles(tensor)

    def undo(self, tensor: Tensor, like: Tensor) -> Tensor:
        return pack_nibbles(tensor)


TRANSPOSE = Permute(order=(1, 0), merge=(1, 1))
# Blackwell's block scales: tiles of 128 rows by 4 columns, in which rows 32 apart are neighbours.
SWIZZLE_128X4 = Permute(rows=(-1, 4, 32), columns=(-1, 4), order=(0, 3, 2, 1, 4))


def interleave_halves(run: int) -> Permute:
    """Take `run` rows from the top half, then `run` from the bottom half, and so on."""
    return Permute(rows=(2, -1, run), order=(1, 0, 2, 3))


def apply_steps(steps: Sequence[Step], tensor: Tensor) -> Tensor:
    for step in steps:
        tensor = step.apply(tensor)
    return tensor


def undo_steps(steps: Sequence[Step], tensor: Tensor, like: Tensor) -> Tensor:
    """The inverse of `apply_steps`. The steps run on `like`, so pass a meta tensor."""
    if not steps:
        return tensor
    return steps[0].undo(undo_steps(steps[1:], tensor, steps[0].apply(like)), like)


def _view_rows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # Flat, because `contiguous` leaves the stride of a single column as it was.
    return tensor.contiguous().view(-1).view(dtype).view(len(tensor), -1)
