"""TritonFusedMoE: the default on a GPU."""

from .unit import TritonFusedMoE

__all__ = ["TritonFusedMoE"]
