"""The settings that the layers of one model share."""

import sys
from dataclasses import dataclass, field
from os import PathLike

from .balancer import MoeLoadBalancerConfig, read_balancer
from .files import FilePath
from .limits import check_size
from .mapping import Mapping
from .quant import QuantConfig


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    moe_backend: str = "AUTO"
    mapping: Mapping = field(default_factory=Mapping)
    quant_config: QuantConfig | None = None
    pretrained_config: object = None  # a transformers config, or its dict
    moe_max_num_tokens: int | None = None  # rows in one kernel call; 8192 x dp_size if None
    moe_load_balancer: MoeLoadBalancerConfig | None = None  # its dict or YAML path is taken too
    use_low_precision_moe_combine: bool = False
    allow_backend_degradation: bool = False
    probe_backends: bool = True
    tuning_file: FilePath | None = None  # written by `moe-core tune`

    def __post_init__(self) -> None:
        balancer: object = self.moe_load_balancer
        if isinstance(balancer, str | PathLike):
            balancer = MoeLoadBalancerConfig.from_yaml(balancer)
        elif isinstance(balancer, dict):
            balancer = read_balancer(balancer, "moe_load_balancer")
        object.__setattr__(self, "moe_load_balancer", balancer)
        expected = {
            "moe_backend": str,
            "mapping": Mapping,
            "quant_config": QuantConfig | None,
            "moe_load_balancer": MoeLoadBalancerConfig | None,
            "use_low_precision_moe_combine": bool,
            "allow_backend_degradation": bool,
            "probe_backends": bool,
            "tuning_file": str | PathLike | None,
        }
        for name, kind in expected.items():
            if not isinstance(value := getattr(self, name), kind):
                raise TypeError(f"{name} must be {kind}, got {value!r}")
        if self.moe_max_num_tokens is not None:
            check_size("moe_max_num_tokens", self.moe_max_num_tokens, sys.maxsize)

    @classmethod
    def from_yaml(cls, path: FilePath) -> "ModelConfig":
        """Read these fields by name, TensorRT-LLM's `moe_config` section, or a placement file."""
        from .model_file import read_model_settings  # it imports pydantic

        return cls(**read_model_settings(path))
