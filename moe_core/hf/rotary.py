"""Rotary embeddings in one native call for each tensor. In transformers each is nine operations.

An attention module keeps its own copy of each function that a kernel may replace. Ours goes there.
"""

import torch
from torch import Tensor, nn

from moe_core.dense.eager import is_plain_inference
from moe_core.resolution.discovery import dense_kernels


class KernelRotary(nn.Module):
    # Under a compiler it is called with another module as `self`, so it keeps no state.
    def forward(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
    ) -> tuple[Tensor, Tensor]:
        if unsqueeze_dim == 1 and is_plain_inference(q, k, cos, sin):
            kernels = dense_kernels()
            if kernels and (rotated := kernels.rotate(q, k, cos, sin)):
                return rotated
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        return _rotate_torch(q, cos, sin), _rotate_torch(k, cos, sin)


def _rotate_torch(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.tensor_split([x.shape[-1] // 2], dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def use_kernel_for_rotary(model: nn.Module) -> None:
    for module in model.modules():
        functions = vars(module).get("_kernel_funcs", {})
        for name, function in functions.items():
            is_on_cpu = all(parameter.is_cpu for parameter in module.parameters())
            if "rotary" in name and is_on_cpu and _rotates_by_halves(function):
                functions[name] = KernelRotary()


def _rotates_by_halves(function: nn.Module) -> bool:
    """Bit for bit, and only whole heads: other models have other functions under the same name."""
    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, 1, 2, 3, 8, generator=generator, device="cpu").bfloat16()
    cos, sin = torch.randn(2, 1, 3, 8, generator=generator, device="cpu").bfloat16()

    def result(rotary: nn.Module, size: int) -> list[object] | None:
        try:
            return [y.tolist() for y in rotary.forward(q, k, cos[..., :size], sin[..., :size])]
        except (RuntimeError, TypeError, ValueError):
            return None

    is_stock = "forward" not in vars(function)  # or else the user has chosen a kernel for it
    return is_stock and all(result(function, n) == result(KernelRotary(), n) for n in (8, 4))
