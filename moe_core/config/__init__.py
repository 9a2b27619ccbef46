"""Frozen settings, and the files that they are read from."""

from .balancer import MoeLoadBalancerConfig
from .mapping import Mapping
from .model import ModelConfig
from .quant import QuantConfig

__all__ = ["Mapping", "ModelConfig", "MoeLoadBalancerConfig", "QuantConfig"]
