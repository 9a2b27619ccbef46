"""The YAML form of `ModelConfig`."""

import difflib
import logging
from typing import Any

import torch.distributed as dist

from .balancer import MoeLoadBalancerConfig, read_balancer
from .files import FilePath, named_in, read_yaml
from .mapping import Mapping
from .quant import QuantConfig
from .schema import errors_about, hints_of, parse

_log = logging.getLogger(__name__)
# The fields of ModelConfig that a file writes in another form.
_FILE_FORMS = {
    "mapping": hints_of(Mapping, skip=["world_size", "rank", "group"]),
    "quant_config": hints_of(QuantConfig, skip=["weight_format"]),
    "moe_load_balancer": object,  # a path, or the settings themselves
    "tuning_file": str,
    "expert_cache_dir": str,
}
_TENSORRT_LLM_KEYS = {
    "backend": "moe_backend",
    "max_num_tokens": "moe_max_num_tokens",
    "load_balancer": "moe_load_balancer",
    "use_low_precision_moe_combine": "use_low_precision_moe_combine",
}


def read_model_settings(path: FilePath, field_hints: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments for `ModelConfig`. Paths in the file are relative to the file."""
    data = read_yaml(path)
    with errors_about(path):
        settings = _parse_settings(data, field_hints | _FILE_FORMS, path)
        if "mapping" in settings:
            settings["mapping"] = _mapping_of_this_rank(settings["mapping"])
        if "quant_config" in settings:
            settings["quant_config"] = QuantConfig(**settings["quant_config"])
    for key in settings.keys() & {"tuning_file", "expert_cache_dir"}:
        settings[key] = named_in(path, settings[key])
    balancer = settings.get("moe_load_balancer")
    if isinstance(balancer, str):
        settings["moe_load_balancer"] = named_in(path, balancer)
    elif balancer is not None:
        settings["moe_load_balancer"] = read_balancer(balancer, path)
    return settings


def _parse_settings(data: object, hints: dict[str, Any], path: FilePath) -> dict[str, Any]:
    hints = hints | {"moe_config": object}
    if isinstance(data, dict) and (loose := sorted(hints_of(MoeLoadBalancerConfig) & data.keys())):
        if hints.keys() & data.keys():
            raise ValueError(f"{loose[0]} belongs under the load balancer's key; indent it")
        data = {"moe_load_balancer": data}
    elif isinstance(data, dict) and "moe_config" in data:
        data = _without_engine_settings(data, list(hints), path)
    settings = _parse_section("", data, hints)
    section_hints = {theirs: hints[ours] for theirs, ours in _TENSORRT_LLM_KEYS.items()}
    section_hints["disable_finalize_fusion"] = bool  # it asks for a fixed order of sums, as we have
    section = _parse_section("moe_config", settings.pop("moe_config", None), section_hints)
    for theirs, ours in _TENSORRT_LLM_KEYS.items():
        if theirs in section and settings.setdefault(ours, section[theirs]) != section[theirs]:
            raise ValueError(f"{ours} and moe_config.{theirs} disagree")
    return settings


def _parse_section(name: str, data: object, hints: dict[str, Any]) -> dict[str, Any]:
    """A key with no value counts as left out."""
    if isinstance(data, dict):
        data = {key: value for key, value in data.items() if value is not None or key not in hints}
    return dict(parse(name, {} if data is None else data, hints))


def _without_engine_settings(data: dict[Any, Any], ours: list[str], path: FilePath) -> object:
    """Drops a serving engine's other settings. A likely typo of one of our keys stays an error."""
    if data.get("dwdp_config"):
        raise ValueError("dwdp_config: DWDP is not supported")
    if data.get("moe_cluster_parallel_size") not in (None, "-1", "1"):
        raise ValueError("moe_cluster_parallel_size: only 1 is supported")
    foreign = [key for key in data if not difflib.get_close_matches(str(key), ours, cutoff=0.9)]
    if foreign:
        _log.warning("%s: not read, being engine settings: %s", path, ", ".join(map(str, foreign)))
    return {key: value for key, value in data.items() if key not in foreign}


def _mapping_of_this_rank(section: dict[str, Any]) -> Mapping:
    world_size = section.get("tp_size", 1) * section.get("pp_size", 1)
    if world_size > 1 and not dist.is_initialized():
        raise ValueError(
            f"the mapping has {world_size} ranks: start them with torchrun, and call "
            "torch.distributed.init_process_group before reading the file"
        )
    return Mapping(world_size, dist.get_rank() if world_size > 1 else 0, **section)
