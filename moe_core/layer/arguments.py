"""From a model author's arguments to a checked problem."""

from collections import abc
from dataclasses import replace
from typing import Any

import torch
from torch.distributed import ProcessGroup

from moe_contracts import Activation, MoEProblem
from moe_core.config import Mapping, ModelConfig, QuantConfig
from moe_core.config.dtypes import checked_dtype
from moe_core.config.limits import MAX_EXPERTS, MAX_WIDTH, check_size
from moe_core.config.model import CONFIG_KEYS
from moe_core.config.schema import check
from moe_core.resolution.plan import LayerSpec
from moe_core.resolution.report import plain_fields
from moe_core.routing.base import BaseMoeRoutingMethod, check_num_experts, settings_of


def checked_config(model_config: ModelConfig | None) -> ModelConfig:
    if not isinstance(model_config, ModelConfig | None):
        raise TypeError(f"model_config must be a ModelConfig, got {type(model_config).__name__}")
    return model_config or ModelConfig()


def build_problem(
    routing_method: BaseMoeRoutingMethod,
    config: ModelConfig,
    quant_config: QuantConfig | None,
    **given: Any,
) -> MoEProblem:
    """`given` are fields of `MoEProblem`. A size or dtype of None is looked up in `config`."""
    check("routing_method", routing_method, BaseMoeRoutingMethod)
    check("override_quant_config", quant_config, QuantConfig | None)
    if not isinstance(activation := given["activation"], Activation):
        raise TypeError(f"activation must be a value like SwigluActivation(), got {activation!r}")
    given |= {name: _from_pretrained(config, name) for name in CONFIG_KEYS if given[name] is None}
    given["dtype"] = checked_dtype(given["dtype"] or torch.get_default_dtype())
    for name in (name for name in CONFIG_KEYS if given[name] is None):
        raise ValueError(f"{name} is neither given nor in model_config.pretrained_config")
    quant = quant_config or config.quant_config or QuantConfig()
    given["weight_format"], given["activation_format"] = quant.formats()
    problem = MoEProblem(top_k=routing_method.top_k, **given)
    check_problem(problem)
    check_num_experts(routing_method, problem.num_experts)
    return problem


def check_problem(problem: MoEProblem) -> None:
    check_size("num_experts", problem.num_experts, MAX_EXPERTS)
    check_size("hidden_size", problem.hidden_size, MAX_WIDTH)
    check_size("intermediate_size", problem.intermediate_size, MAX_WIDTH)
    for name, (_, inputs) in problem.projections(problem.intermediate_size).items():
        if inputs % (own := problem.weight_format.of(name)).input_multiple:
            raise ValueError(
                f"{own.name} needs sizes that divide by {own.input_multiple}, got hidden_size="
                f"{problem.hidden_size} and intermediate_size={problem.intermediate_size}"
            )


def check_layout(mapping: Mapping, group: ProcessGroup | None, reduce_results: bool | None) -> None:
    if group is None:
        return
    if group.rank() != mapping.tp_rank:
        raise ValueError(
            f"Mapping.rank={mapping.rank} is number {mapping.tp_rank} of its stage, "
            f"but this process is number {group.rank()} of the group"
        )
    if reduce_results is None and not mapping.enable_attention_dp:
        raise ValueError(
            f"each of the {mapping.tp_size} ranks computes a partial sum: pass reduce_results=True "
            "to have them added up, or reduce_results=False to all-reduce them yourself"
        )


def shared_settings(
    spec: LayerSpec, routing_method: BaseMoeRoutingMethod, placement: list[int]
) -> dict[str, object]:
    """What must be the same on every rank of a layer."""
    config, mapping = spec.config, spec.config.mapping
    balancer = config.moe_load_balancer
    routing = {f"routing_method {key}": value for key, value in settings_of(routing_method).items()}
    return {
        **plain_fields(spec.problem),
        **routing,
        "layer_idx": spec.layer_idx,
        "moe_ep_size": mapping.moe_ep_size,
        "enable_attention_dp": mapping.enable_attention_dp,
        "reduce_results": spec.reduce_results and not mapping.enable_attention_dp,
        "use_low_precision_moe_combine": config.use_low_precision_moe_combine,
        "probe_backends": config.probe_backends,
        "lora": repr(config.lora),
        "placement": placement,
        "moe_load_balancer": balancer and repr(replace(balancer, initial_global_assignments=None)),
    }


def _from_pretrained(config: ModelConfig, name: str) -> Any:
    source = config.pretrained_config
    for key in CONFIG_KEYS[name]:
        value = source.get(key) if isinstance(source, abc.Mapping) else getattr(source, key, None)
        if value is not None:
            return value
    return None
