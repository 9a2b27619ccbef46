"""Poisoned allocations: what a unit allocates starts as NaN, between guard bytes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_GUARD_BYTES = 1024  # a multiple of every alignment that a kernel may count on
_POISON = 0xFF  # NaN in every float type, and -1 in every signed integer
_UNWRITTEN = (torch.empty, torch.empty_like, Tensor.new_empty)
_ZEROED = (torch.zeros, torch.zeros_like, Tensor.new_zeros)


class GuardedAllocations(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[tuple[Tensor, torch.Size]] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _UNWRITTEN + _ZEROED or result.is_meta or not result.is_contiguous():
            return result
        guarded = self._allocate(result)
        return guarded.zero_() if func in _ZEROED else guarded

    def copy(self, tensor: Tensor) -> Tensor:
        return self._allocate(tensor).copy_(tensor)

    def _allocate(self, like: Tensor) -> Tensor:
        size = like.nbytes + 2 * _GUARD_BYTES
        block = torch.full((size,), _POISON, dtype=torch.uint8, device=like.device)
        self._blocks.append((block, like.shape))
        return block[_GUARD_BYTES:-_GUARD_BYTES].view(like.dtype).view(like.shape)

    def overrun(self) -> list[int] | None:
        """The shape of a tensor whose guards were written to."""
        for block, shape in self._blocks:
            if (torch.cat((block[:_GUARD_BYTES], block[-_GUARD_BYTES:])) != _POISON).any():
                return list(shape)
        return None


@contextlib.contextmanager
def unwritten_memory_is_nan() -> Iterator[None]:
    """Reaches allocations inside torch's operators too: its deterministic mode fills them."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
