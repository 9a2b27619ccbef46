"""Tensors that are known by shape and dtype, and read only when they are needed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredTensor(ABC):
    origin: str  # names the tensor, and its file if it has one, in errors
    shape: tuple[int, ...]
    dtype: torch.dtype
    ggml_type: str = ""  # if its rows are the bytes of such blocks
    files: tuple[Path, ...] = ()  # all that its values come from; none if any come from memory

    @abstractmethod
    def read(self) -> Tensor:
        """The values, possibly as a view of their source. Nobody may write to it."""

    def select(self, index: int) -> "StoredTensor":
        """One entry of the leading axis."""
        return self.view(self.shape[1:], lambda tensor: tensor[index])

    def view(self, shape: Sequence[int], change: Callable[[Tensor], Tensor]) -> "StoredTensor":
        """What `change` makes of this tensor, which has to come out in `shape`."""
        return _Derived(
            origin=self.origin,
            shape=tuple(shape),
            dtype=self.dtype,
            ggml_type=self.ggml_type,
            files=self.files,
            compute=lambda: change(self.read()),
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class _Derived(StoredTensor):
    compute: Callable[[], Tensor]

    def read(self) -> Tensor:
        return self.compute()


@dataclass(frozen=True, kw_only=True, eq=False)
class _Listed(StoredTensor):
    parts: Sequence[Tensor]

    def read(self) -> Tensor:
        return torch.stack(list(self.parts)).detach()

    def select(self, index: int) -> StoredTensor:
        return in_memory(self.origin, self.parts[index])


def files_of(tensors: Iterable[StoredTensor]) -> tuple[Path, ...]:
    """The `files` of something that is made of all these tensors."""
    each = {tensor.files for tensor in tensors}
    return tuple(sorted({path for files in each for path in files})) if all(each) else ()


def listed(origin: str, parts: Sequence[Tensor]) -> StoredTensor:
    """Like tensors as one stack, which is not copied together to read one of them."""
    shape = (len(parts), *parts[0].shape)
    return _Listed(origin=origin, shape=shape, dtype=parts[0].dtype, parts=parts)


def in_memory(origin: str, tensor: Tensor) -> StoredTensor:
    return _Derived(
        origin=origin, shape=tuple(tensor.shape), dtype=tensor.dtype, compute=tensor.detach
    )
