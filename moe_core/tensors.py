"""What kernels need of torch: plain memory, the right current device, and no autocast."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

_NO_DISPATCH = Tensor.__torch_dispatch__


def plain(tensor: Tensor) -> Tensor:
    """`tensor` if its memory holds its values, and otherwise a copy whose memory does.

    A kernel reads from an address. A pending collective, a wrapper subclass, a lazily negated view
    and torch's zero tensor have their values elsewhere, or nowhere.
    """
    is_subclass = type(tensor).__torch_dispatch__ is not _NO_DISPATCH
    if not (is_subclass or tensor.is_neg() or tensor._is_zerotensor()):
        return tensor
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    refusal = f"a {type(tensor).__name__} has no plain values for a kernel to read"
    try:
        copy.copy_(tensor)  # what it returns may be wrapped again
        # A subclass may do anything with `copy_`. Comparing makes the host wait for a GPU.
        is_trusted = not is_subclass or type(tensor) is AsyncCollectiveTensor
        is_faithful = is_trusted or torch.equal(copy.nan_to_num(), tensor.nan_to_num())
    except (AssertionError, NotImplementedError, RuntimeError) as error:
        raise TypeError(f"{refusal}: {error}") from error
    if not is_faithful:
        raise TypeError(refusal)
    return copy


def moved_like(tensor: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """`tensor`, on the device and in the memory that `Module._apply(fn)` gives, but never cast."""
    target = fn(tensor.new_empty(1))
    if tensor.is_meta:
        return torch.empty_like(tensor, device=target.device)
    return tensor.share_memory_() if is_shared(target) else tensor.to(target.device)


def bytes_per_slot(weights: Mapping[str, Tensor]) -> int:
    return sum(tensor[0].nbytes for tensor in weights.values())


def is_shared(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_shared()  # torch says so of every GPU tensor


def concrete_device(device: torch.device | str | None) -> torch.device:
    """As tensors report it: with the current index filled in, and torch's default for None."""
    sample = torch.empty(0, device=device)
    if type(sample) is not Tensor:
        raise RuntimeError(
            f"a MoE layer cannot keep its weights in a {type(sample).__name__}: build it outside "
            'that mode, or with device="meta"'
        )
    return sample.device


def as_current(device: torch.device) -> AbstractContextManager[object]:
    """Providers launch on the current GPU, whichever one their tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def autocast_type(device: torch.device) -> str:
    return "cpu" if device.type == "meta" else device.type


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(autocast_type(device), enabled=False)
