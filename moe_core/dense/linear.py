"""`nn.Linear` on the CPU kernel."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad

from moe_core.resolution.discovery import dense_kernels
from moe_core.runtime.gradients import differentiated

from .eager import is_plain_inference
from .packed_weight import PackedWeight, Values, values_of

# Above this many rows, torch is as fast as the kernel on weights that are not packed.
_KERNEL_ROWS = {torch.float32: 64, torch.bfloat16: 256, torch.float16: 256}
# Below this many rows, upcasting the weights costs more than it saves.
_UPCAST_FROM_ROWS = 8
# The upcast weights of one step: small enough to stay in cache.
_UPCAST_ELEMENTS = 1 << 20


def cpu_emulates(dtype: torch.dtype) -> bool:
    """Whether torch has no fast matrix product for `dtype` on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return True
    if dtype == torch.bfloat16:
        return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported()


_EMULATED = frozenset(filter(cpu_emulates, (torch.bfloat16, torch.float16)))


class KernelLinear(nn.Linear):
    """It reads its parameters anew on each call, so they may be edited, tied or replaced."""

    def forward(self, input: Tensor) -> Tensor:
        # `self.weight` would cost as much as the rest of the checks.
        weight, bias = self._parameters.get("weight"), self._parameters.get("bias", self)
        if weight is None or not (bias is None or isinstance(bias, Tensor)):  # as pruning leaves it
            return _multiply_in_torch(input, self.weight, self.bias)
        if isinstance(weight, PackedWeight):
            is_frozen = not (weight.requires_grad and torch.is_grad_enabled())
            if is_frozen and is_plain_inference(input, bias) and input.dtype is weight.dtype:
                return _multiply(input, weight.source or values_of(weight.handle), bias)
            return _multiply_watched(input, weight, bias)
        if is_plain_inference(input, weight, bias) and (kernels := dense_kernels()):
            is_small = input.numel() <= _KERNEL_ROWS.get(input.dtype, 0) * self.in_features
            if is_small and (y := kernels.linear(input, weight, bias)) is not None:
                return y
        return _multiply_in_torch(input, weight, bias)

    def __prepare_scriptable__(self) -> nn.Linear:
        if isinstance(self.weight, PackedWeight):
            self.weight.data = self.weight.detach().clone()
        plain = copy.copy(self)
        plain.__class__ = nn.Linear  # type: ignore[assignment]
        return plain


def use_kernel_for_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            # Only `forward` differs, so hooks, tied weights and references all stay valid.
            module.__class__ = KernelLinear


def _multiply(x: Tensor, values: Values, bias: Tensor | None) -> Tensor:
    if isinstance(matrix := values.matrix, Tensor):
        return _multiply_in_torch(x, matrix.to(x.dtype), bias)
    y = matrix.multiply(x if x.is_contiguous() else x.contiguous(), bias)
    return F.linear(x, values.read().to(x.dtype), bias) if y is None else y


def _multiply_watched(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    """Under autograd, autocast, a compiler or a mode."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise RuntimeError("torch.jit.trace cannot hold a packed weight: use torch.compile")
    is_cast = torch.is_autocast_enabled("cpu")
    if is_cast:
        dtype = torch.get_autocast_dtype("cpu")
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    is_transformed = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    needs_graph = bool(differentiated([x, weight, bias]))
    fits = x.is_cpu and x.shape[-1:] == weight.shape[1:] and (is_cast or x.dtype == weight.dtype)
    is_general = needs_graph and (
        torch.compiler.is_compiling() or isinstance(values_of(weight.handle).matrix, Tensor)
    )
    if is_transformed or is_general or not fits:
        return F.linear(x, weight.clone(), bias)  # a copy, since a view would unpack it
    y: Tensor
    if needs_graph:
        y = _PackedProduct.apply(x, weight, bias)  # type: ignore[no-untyped-call]
    else:
        y = _packed_linear_op(x, weight.handle, bias, weight.shape[0])
    return y


class _PackedProduct(torch.autograd.Function):
    """It dequantizes only in the backward pass, so the graph holds no expanded weights."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.matrix = values_of(weight.handle).matrix
        y: Tensor = _packed_linear_op(x, weight.handle, bias, weight.shape[0])
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = dy.reshape(-1, dy.shape[-1])
        return (
            _multiply_in_torch(dy, ctx.matrix.dequantize().to(dy.dtype).T, None) if for_x else None,
            rows.T @ x.reshape(-1, x.shape[-1]) if for_weight else None,
            rows.sum(dim=0) if for_bias else None,
        )


@torch.library.custom_op("moe_core::packed_linear", mutates_args=())
def _packed_linear_op(x: Tensor, handle: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    return _multiply(x, values_of(handle), bias)


@_packed_linear_op.register_fake
def _(x: Tensor, handle: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


def _multiply_in_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Where the CPU has no 16-bit products, in fp32: torch's own way is several times slower."""
    is_emulated = x.dtype in _EMULATED and x.is_cpu and not torch.compiler.is_compiling()
    if not is_emulated or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    outputs, inputs = weight.shape
    if x.numel() < _UPCAST_FROM_ROWS * inputs or x.dtype != weight.dtype:
        return F.linear(x, weight, bias)
    rows, step = x.float(), max(_UPCAST_ELEMENTS // inputs, 256)
    parts = []
    for start in range(0, outputs, step):
        offsets = None if bias is None else bias[start : start + step].float()
        parts.append(F.linear(rows, weight[start : start + step].float(), offsets).to(x.dtype))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
