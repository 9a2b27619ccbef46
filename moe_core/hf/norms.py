"""RMS norms in one native call. In transformers each is seven small operations."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_core.dense.eager import is_plain_inference
from moe_core.dense_kernels import DenseKernels
from moe_core.layer.one_call import has_other_forward
from moe_core.resolution.discovery import dense_kernels

from .mixins import Mixin, mix_into

_EPSILON_NAMES = ("variance_epsilon", "eps")


class _Formula(NamedTuple):
    epsilon_name: str
    offset: float  # added to the weight
    rounds_twice: bool


class KernelNorm(Mixin):
    _formula: _Formula

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weight, y = self._parameters.get("weight"), None
        if (
            len(args) == 1
            and not kwargs
            and is_plain_inference(args[0], weight)
            and self.is_unpatched()
        ):
            (name, offset, rounds_twice), kernels = self._formula, dense_kernels()
            if kernels and weight is not None:
                y = kernels.rms_norm(args[0], weight, vars(self)[name], offset, rounds_twice)
        return super().forward(*args, **kwargs) if y is None else y


def use_kernel_for_norms(model: nn.Module, kernels: DenseKernels) -> None:
    formulas: dict[tuple[object, ...], _Formula | None] = {}
    for module in model.modules():
        kind, parameters = type(module), dict(module.named_parameters(recurse=False))
        if not kind.__name__.endswith("RMSNorm") or has_other_forward(module):
            continue
        is_new = not isinstance(module, Mixin)
        if is_new and [*parameters] == ["weight"] and parameters["weight"].is_cpu:
            # A setting such as `group_size` may give one class several formulas.
            settings = [(k, v) for k, v in vars(module).items() if isinstance(v, int | float | str)]
            key = kind, (size := parameters["weight"].numel()), *settings
            if key not in formulas:
                formulas[key] = _recognise(module, size, kernels)
            if (formula := formulas[key]) is not None:
                module._formula = formula  # type: ignore[assignment]
                mix_into(module, KernelNorm)


@torch.no_grad()
def _recognise(norm: nn.Module, size: int, kernels: DenseKernels) -> _Formula | None:
    """By what it computes: each model has a class of its own, and they round differently."""
    name = next((name for name in _EPSILON_NAMES if name in vars(norm)), None)
    if name is None:
        return None
    draws = torch.randn(
        2 + 4096 // size, size, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    weight, x = draws[0].bfloat16(), draws[1:].bfloat16()
    trial = copy.copy(norm)
    vars(trial).update({name: 0.5, "_parameters": {"weight": weight}})
    with torch.autocast("cpu", enabled=False):
        expected: Tensor = trial.forward(x)
    for offset, rounds_twice in ((0.0, True), (0.0, False), (1.0, False)):
        y = kernels.rms_norm(x, weight, 0.5, offset, rounds_twice)
        # The order of the sum can change the last bit of a few; another formula changes a quarter.
        if y is not None and y.dtype == expected.dtype and (y != expected).float().mean() < 0.01:
            return _Formula(name, offset, rounds_twice)
    return None
