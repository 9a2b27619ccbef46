"""When a kernel may take the place of torch's own operations, because nothing is watching them."""

from torch import _C, Tensor, is_grad_enabled, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

_PLAIN = frozenset({Tensor, nn.Parameter})


def is_plain_inference(*tensors: Tensor | None) -> bool:
    """No compiler, autocast, mode or tensor subclass is at work, and autograd follows nothing.

    It runs seven times for each layer and token, so it calls no Python that it can do without.
    """
    if is_dynamo_compiling() or _C._is_tracing() or _C._is_any_autocast_enabled():
        return False
    if _C._len_torch_dispatch_stack() or (_C._len_torch_function_stack() and _has_function_mode()):
        return False
    if forward_ad._current_level >= 0 or _C._are_functorch_transforms_active():
        return False
    records = is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN or (records and tensor.requires_grad)
        ):
            return False
    return True


def _has_function_mode() -> bool:
    """Other than the one that `torch.set_default_device` leaves behind."""
    return not all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())
