"""Rotary embeddings in one native call for each tensor. In transformers each is nine operations.

An attention module keeps its own copy of each function that a kernel may replace. Ours goes there.
"""

import sys

import torch
from torch import Tensor, nn

from moe_core.dense.eager import is_plain_inference
from moe_core.resolution.discovery import dense_kernels


class KernelRotary(nn.Module):
    def __init__(self, original: nn.Module, home: str) -> None:
        """`home` names the Python module whose `rotate_half` the original calls."""
        super().__init__()
        self._original = (original,)  # in a tuple, so that it is no child
        self._home, self._rotate_half = home, _rotate_half_in(home)

    def forward(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
    ) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():  # `self` is then another module
            cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
            return _rotate_torch(q, cos, sin), _rotate_torch(k, cos, sin)
        is_unpatched = _rotate_half_in(self._home) is self._rotate_half
        if is_unpatched and unsqueeze_dim == 1 and is_plain_inference(q, k, cos, sin):
            kernels = dense_kernels()
            if kernels and (rotated := kernels.rotate(q, k, cos, sin)):
                return rotated
        both: tuple[Tensor, Tensor] = self._original[0](q, k, cos, sin, unsqueeze_dim)
        return both


def _rotate_half_in(home: str) -> object:
    return vars(sys.modules[home]).get("rotate_half")


def _rotate_torch(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.tensor_split([x.shape[-1] // 2], dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def use_kernel_for_rotary(model: nn.Module) -> None:
    for module in model.modules():
        functions = vars(module).get("_kernel_funcs", {})
        for name, function in functions.items():
            is_on_cpu = all(parameter.is_cpu for parameter in module.parameters())
            is_stock = not isinstance(function, KernelRotary) and "forward" not in vars(function)
            if "rotary" in name and is_on_cpu and is_stock and _rotates_by_halves(function):
                functions[name] = KernelRotary(function, type(module).__module__)


def _rotates_by_halves(function: nn.Module) -> bool:
    """Bit for bit: other models have other functions under the same name."""
    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, 1, 2, 3, 8, generator=generator, device="cpu").bfloat16()
    cos, sin = torch.randn(2, 1, 3, 8, generator=generator, device="cpu").bfloat16()

    def result(size: int) -> list[object] | None:
        try:
            return [y.tolist() for y in function.forward(q, k, cos[..., :size], sin[..., :size])]
        except (RuntimeError, TypeError, ValueError):
            return None

    # One that also takes angles for half a head does more than ours.
    expected = [_rotate_torch(x, cos[:, None], sin[:, None]).tolist() for x in (q, k)]
    return result(8) == expected and result(4) is None
