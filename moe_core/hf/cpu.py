"""The dense part of a 16-bit model, on a CPU that has no 16-bit matrix products."""

from torch import nn

from moe_core.layer.dense import UpcastingLinear, is_emulated


def widen_dense_products(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and is_emulated(module.weight):
            # Only `forward` differs, so hooks, tied weights and references all stay valid.
            module.__class__ = UpcastingLinear
