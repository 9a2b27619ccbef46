"""The dense layers beside the experts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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


def is_emulated(x: Tensor) -> bool:
    return x.dtype in _EMULATED and x.is_cpu and not torch.compiler.is_compiling()


class UpcastingLinear(nn.Linear):
    """`nn.Linear`, which multiplies in fp32 on a CPU that has no 16-bit products.

    torch's own fallback also sums in fp32 and rounds once, but is several times slower.
    """

    def forward(self, input: Tensor) -> Tensor:
        is_small = input.numel() < _UPCAST_FROM_ROWS * self.in_features
        if is_small or not is_emulated(input) or torch.is_autocast_enabled("cpu"):
            return F.linear(input, self.weight, self.bias)
        rows, step = input.float(), max(_UPCAST_ELEMENTS // self.in_features, 256)
        parts = []
        for start in range(0, self.out_features, step):
            weight = self.weight[start : start + step].float()
            bias = None if self.bias is None else self.bias[start : start + step].float()
            parts.append(F.linear(rows, weight, bias).to(input.dtype))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def upcast_dense_products(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and is_emulated(module.weight):
            # Only `forward` differs, so hooks, tied weights and references all stay valid.
            module.__class__ = UpcastingLinear
