"""Frozen settings, and the files that they are read from."""

from .balancer import MoeLoadBalancerConfig
from .lora import MoeLoraConfig
from .mapping import Mapping
from .model import ModelConfig
from .quant import QuantConfig

__all__ = ["Mapping", "ModelConfig", "MoeLoadBalancerConfig", "MoeLoraConfig", "QuantConfig"]
