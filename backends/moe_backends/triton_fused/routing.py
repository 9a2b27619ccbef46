"""The launch of the routing kernel."""

import torch
from torch import Tensor

from moe_contracts import RoutingSpec

from .device import Device
from .experts import check_buffer
from .kernels.route import SCORINGS, route
from .schedule import padded_experts

_MOST_CHOICES = 32
_MOST_EXPERTS = 1024


def route_tokens(device: Device, spec: RoutingSpec, logits: Tensor) -> tuple[Tensor, Tensor] | None:
    num_tokens, num_experts = logits.shape
    if spec.top_k > _MOST_CHOICES or num_experts > _MOST_EXPERTS:
        return None
    check_buffer("the logits", logits, logits.shape, logits.dtype, logits.device)
    bias = spec.selection_bias
    if bias is not None:
        check_buffer("the selection bias", bias, (num_experts,), torch.float32, logits.device)
    ids = logits.new_empty((num_tokens, spec.top_k), dtype=torch.int32)
    weights = logits.new_empty((num_tokens, spec.top_k), dtype=torch.float32)
    # A warp for each token needs no barrier. The interpreter's cost is by the program.
    tokens = 64 if device.interpreted else 1
    device.launch(
        route, (-(-num_tokens // tokens),),
        logits, weights if bias is None else bias,
        ids, weights,
        num_tokens, num_experts, spec.top_k, SCORINGS.index(spec.scoring), int(bias is not None),
        spec.n_group, spec.topk_group, int(spec.group_score == "top2_sum"), int(spec.renormalize),
        float(spec.norm_epsilon), float(spec.norm_floor), float(spec.scaling_factor),
        TOKENS=tokens, EXPERTS=padded_experts(num_experts), CHOICES=_MOST_CHOICES, num_warps=1,
    )  # fmt: skip
    return ids, weights
