"""When a kernel may take the place of torch's own operations, because nothing is watching them."""

from torch import _C, Tensor, is_grad_enabled, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_PLAIN = (Tensor, nn.Parameter, type(None))


def is_plain_eager(*tensors: Tensor | None) -> bool:
    """No compiler, tracer, autocast, mode, transform or tensor subclass is at work."""
    if is_compiling() or _C._is_tracing() or _C._is_any_autocast_enabled():
        return False
    if _C._len_torch_dispatch_stack() or _C._len_torch_function_stack():
        return False
    if forward_ad._current_level >= 0 or _C._are_functorch_transforms_active():
        return False
    for tensor in tensors:  # noqa: SIM110, since a generator takes twice as long
        if type(tensor) not in _PLAIN:
            return False
    return True


def is_plain_inference(*tensors: Tensor | None) -> bool:
    """The same, and autograd follows none of these."""
    if not is_plain_eager(*tensors):
        return False
    return not (is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors))
