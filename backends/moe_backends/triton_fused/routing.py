"""The launch of the routing kernel."""

import torch
from torch import Tensor

from moe_contracts import RoutingSpec

from .device import Device, device_of
from .experts import check_buffer
from .kernels.route import SCORINGS, route
from .plan import Planner, run_planned
from .schedule import padded_experts

_MOST_CHOICES = 32
_MOST_EXPERTS = 1024


def route_tokens(
    spec: RoutingSpec, logits: Tensor, device: Device | None = None
) -> tuple[Tensor, Tensor] | None:
    if spec.top_k > _MOST_CHOICES or logits.shape[1] > _MOST_EXPERTS:
        return None
    settings = (
        spec.top_k, spec.scoring, spec.n_group, spec.topk_group, spec.group_score,
        spec.renormalize, spec.norm_epsilon, spec.norm_floor, spec.scaling_factor,
    )  # fmt: skip
    device = device or device_of(logits.device)
    ids, weights = run_planned(device, _plan_route, (logits, spec.selection_bias), settings)
    return ids, weights


def _plan_route(
    plan: Planner,
    logits: Tensor,
    selection_bias: Tensor | None,
    top_k: int,
    scoring: str,
    n_group: int,
    topk_group: int,
    group_score: str,
    renormalize: bool,
    *constants: float,
) -> None:
    (num_tokens, num_experts), has_bias = logits.shape, selection_bias is not None
    if selection_bias is not None:
        check_buffer("the selection bias", selection_bias, (num_experts,), torch.float32)
    ids = plan.output((num_tokens, top_k), torch.int32)
    weights = plan.output((num_tokens, top_k), torch.float32)
    # A warp for each token needs no barrier. The interpreter's cost is by the program.
    tokens = 64 if plan.device.interpreted else 1
    plan.launch(
        route, (-(-num_tokens // tokens),),
        logits, selection_bias if has_bias else weights,
        ids, weights,
        num_tokens, num_experts, top_k, SCORINGS.index(scoring), int(has_bias),
        n_group, topk_group, int(group_score == "top2_sum"), int(renormalize),
        *map(float, constants),
        TOKENS=tokens, EXPERTS=padded_experts(num_experts), CHOICES=_MOST_CHOICES, num_warps=1,
    )  # fmt: skip
