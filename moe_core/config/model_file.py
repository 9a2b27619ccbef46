"""The YAML form of `ModelConfig`."""

import difflib
import logging
from dataclasses import fields
from typing import Any

import torch.distributed as dist
from pydantic import BaseModel, PositiveInt

from moe_contracts import ActivationFormat

from .balancer import MoeLoadBalancerConfig, read_balancer
from .files import FilePath, named_in, read_yaml
from .mapping import Mapping
from .quant import QuantConfig
from .schema import validate

_log = logging.getLogger(__name__)
_BALANCER_KEYS = {field.name for field in fields(MoeLoadBalancerConfig)}


class _MappingSection(BaseModel, extra="forbid"):
    tp_size: int = 1
    pp_size: int = 1
    moe_tp_size: int = -1
    moe_ep_size: int = -1
    moe_cluster_size: int = 1
    cp_size: int = 1
    dwdp_size: int = 0
    enable_attention_dp: bool = False
    gpus_per_node: int = 8


class _QuantSection(BaseModel, extra="forbid"):
    quant_algo: str | None = None
    group_size: int | None = None
    has_zero_point: bool = False
    pre_quant_scale: bool = False
    activation_format: ActivationFormat | None = None


class _TensorRtLlmSection(BaseModel, extra="forbid"):
    backend: str | None = None
    max_num_tokens: PositiveInt | None = None
    load_balancer: str | dict[str, Any] | None = None
    use_low_precision_moe_combine: bool | None = None
    disable_finalize_fusion: bool = False  # it asks for a sum in a fixed order, which is the rule


class _File(BaseModel, extra="forbid"):
    moe_backend: str | None = None
    mapping: _MappingSection | None = None
    quant_config: _QuantSection | None = None
    moe_max_num_tokens: PositiveInt | None = None
    moe_load_balancer: str | dict[str, Any] | None = None
    use_low_precision_moe_combine: bool | None = None
    allow_backend_degradation: bool | None = None
    probe_backends: bool | None = None
    tuning_file: str | None = None
    moe_config: _TensorRtLlmSection | None = None


_TENSORRT_LLM_KEYS = {
    "backend": "moe_backend",
    "max_num_tokens": "moe_max_num_tokens",
    "load_balancer": "moe_load_balancer",
    "use_low_precision_moe_combine": "use_low_precision_moe_combine",
}


def read_model_settings(path: FilePath) -> dict[str, Any]:
    """Keyword arguments for `ModelConfig`. Paths in the file are relative to the file."""
    data = read_yaml(path)
    if isinstance(data, dict) and (loose := sorted(_BALANCER_KEYS & data.keys())):
        if _File.model_fields.keys() & data.keys():
            raise ValueError(f"{path}: {loose[0]} belongs under the load balancer's key; indent it")
        data = {"moe_load_balancer": data}
    elif isinstance(data, dict) and "moe_config" in data:
        data = _without_engine_settings(data, path)
    settings = validate(_File, {} if data is None else data, path).model_dump(exclude_none=True)

    section = settings.pop("moe_config", {})
    for theirs, ours in _TENSORRT_LLM_KEYS.items():
        if theirs in section and settings.setdefault(ours, section[theirs]) != section[theirs]:
            raise ValueError(f"{path}: {ours} and moe_config.{theirs} disagree")

    if "tuning_file" in settings:
        settings["tuning_file"] = named_in(path, settings["tuning_file"])
    balancer = settings.get("moe_load_balancer")
    if isinstance(balancer, str):
        settings["moe_load_balancer"] = named_in(path, balancer)
    elif balancer is not None:
        settings["moe_load_balancer"] = read_balancer(balancer, path)
    try:
        if "mapping" in settings:
            settings["mapping"] = _mapping_of_this_rank(settings["mapping"])
        if "quant_config" in settings:
            settings["quant_config"] = QuantConfig(**settings["quant_config"])
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return settings


def _without_engine_settings(data: dict[Any, Any], path: FilePath) -> dict[Any, Any]:
    """A serving engine's file has much else in it. A near miss of our own keys stays an error."""
    if data.get("dwdp_config"):
        raise ValueError(f"{path}: dwdp_config: DWDP is not supported")
    if data.get("moe_cluster_parallel_size") not in (None, "-1", "1"):
        raise ValueError(f"{path}: moe_cluster_parallel_size: only 1 is supported")
    ours = [*_File.model_fields]
    foreign = [key for key in data if not difflib.get_close_matches(str(key), ours, cutoff=0.9)]
    if foreign:
        _log.warning("%s: not read, being engine settings: %s", path, ", ".join(map(str, foreign)))
    return {key: value for key, value in data.items() if key not in foreign}


def _mapping_of_this_rank(section: dict[str, Any]) -> Mapping:
    world_size = section["tp_size"] * section["pp_size"]
    if world_size > 1 and not dist.is_initialized():
        raise ValueError(
            f"the mapping has {world_size} ranks: start them with torchrun, and call "
            "torch.distributed.init_process_group before reading the file"
        )
    return Mapping(world_size, dist.get_rank() if world_size > 1 else 0, **section)
