"""A Mixture-of-Experts layer that needs no serving engine."""

from moe_contracts import (
    ActivationType,
    SimpleActivation,
    SiTuActivation,
    SwigluActivation,
    SwigluBiasActivation,
)

from .checkpoint import load_moe_block
from .comm.errors import MoERankError
from .config import Mapping, ModelConfig, MoeLoraConfig, QuantConfig
from .factory import create_moe
from .layer import ConfigurableMoE
from .resolution import MoEResolutionError

__all__ = [
    "ActivationType",
    "ConfigurableMoE",
    "Mapping",
    "MoERankError",
    "MoEResolutionError",
    "ModelConfig",
    "MoeLoraConfig",
    "QuantConfig",
    "SiTuActivation",
    "SimpleActivation",
    "SwigluActivation",
    "SwigluBiasActivation",
    "create_moe",
    "load_moe_block",
]
