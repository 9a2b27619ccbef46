"""The settings that the layers of one model share."""

import sys
from dataclasses import dataclass, field
from os import PathLike
from typing import Annotated

from .balancer import MoeLoadBalancerConfig, read_balancer
from .files import FilePath
from .lora import MoeLoraConfig
from .mapping import Mapping
from .memory import checked_amount
from .model_file import read_model_settings
from .quant import QuantConfig
from .schema import between, check_fields, hints_of

# The keys under which a transformers config gives each value, the preferred one first.
CONFIG_KEYS = {
    "num_experts": ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"),
    "hidden_size": ("hidden_size",),
    "intermediate_size": ("moe_intermediate_size", "intermediate_size"),
    "dtype": ("dtype", "torch_dtype"),
}
_Rows = Annotated[int, between(1, sys.maxsize)]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    moe_backend: str = "AUTO"
    mapping: Mapping = field(default_factory=Mapping)
    quant_config: QuantConfig | None = None
    pretrained_config: object = None  # a transformers config, or its dict
    moe_max_num_tokens: _Rows | None = None  # rows in one kernel call; 8192 x dp_size if None
    moe_load_balancer: MoeLoadBalancerConfig | None = None  # its dict or YAML path is taken too
    communication_method: str | None = None  # for layers that do not name a strategy themselves
    use_low_precision_moe_combine: bool = False
    allow_backend_degradation: bool = False
    probe_backends: bool = True
    tuning_file: FilePath | None = None  # written by `moe-core tune`
    # The most that the experts may take on the layer's device: bytes, "12GiB" or "auto".
    expert_memory: Annotated[int | float | str, checked_amount] | None = None
    expert_cache_dir: FilePath | None = None  # where a CPU's other experts lie, packed
    lora: MoeLoraConfig | None = None  # lets the layer `load_adapter`

    def __post_init__(self) -> None:
        balancer: object = self.moe_load_balancer
        if isinstance(balancer, str | PathLike):
            balancer = MoeLoadBalancerConfig.from_yaml(balancer)
        elif isinstance(balancer, dict):
            balancer = read_balancer(balancer, "moe_load_balancer")
        object.__setattr__(self, "moe_load_balancer", balancer)
        check_fields(self)
        moves = self.moe_load_balancer and self.moe_load_balancer.layer_updates_per_iter
        if moves and self.expert_memory is not None:
            raise ValueError(
                "cached experts cannot move between ranks: with expert_memory, give "
                "moe_load_balancer a fixed placement and layer_updates_per_iter=0"
            )

    @classmethod
    def from_yaml(cls, path: FilePath) -> "ModelConfig":
        """Read these fields by name, TensorRT-LLM's `moe_config` section, or a placement file."""
        return cls(**read_model_settings(path, hints_of(ModelConfig, skip=["pretrained_config"])))
