"""Routing methods: router logits in, expert ids and weights out."""

from .base import BaseMoeRoutingMethod
from .scored import (
    DeepSeekV3MoeRoutingMethod,
    DeepSeekV4MoeRoutingMethod,
    DefaultMoeRoutingMethod,
    Llama4RenormalizeMoeRoutingMethod,
    MiniMaxM2MoeRoutingMethod,
    MiniMaxM3MoeRoutingMethod,
    RenormalizeMoeRoutingMethod,
    RenormalizeNaiveMoeRoutingMethod,
    SigmoidRenormMoeRoutingMethod,
    SqrtSoftplusMoeRoutingMethod,
)
from .special import (
    LoadBalancedMoeRoutingMethod,
    SparseMixerMoeRoutingMethod,
    StaticMoeRoutingMethod,
)
from .top_k import TopKMoeRoutingMethod

__all__ = [
    "BaseMoeRoutingMethod",
    "DeepSeekV3MoeRoutingMethod",
    "DeepSeekV4MoeRoutingMethod",
    "DefaultMoeRoutingMethod",
    "Llama4RenormalizeMoeRoutingMethod",
    "LoadBalancedMoeRoutingMethod",
    "MiniMaxM2MoeRoutingMethod",
    "MiniMaxM3MoeRoutingMethod",
    "RenormalizeMoeRoutingMethod",
    "RenormalizeNaiveMoeRoutingMethod",
    "SigmoidRenormMoeRoutingMethod",
    "SparseMixerMoeRoutingMethod",
    "SqrtSoftplusMoeRoutingMethod",
    "StaticMoeRoutingMethod",
    "TopKMoeRoutingMethod",
]
