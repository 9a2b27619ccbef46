"""A call's routing: from its caller, the unit's kernel or the routing method.

Shapes: T tokens, E experts, K experts per token.
"""

from torch import Tensor

from moe_contracts import MoEImplBase
from moe_core.routing import BaseMoeRoutingMethod
from moe_core.routing.top_k import check_bias_size, route_in_torch

from .call import Call, checked_logits, checked_routing


def route(
    call: Call, method: BaseMoeRoutingMethod, unit: MoEImplBase, may_raise: bool
) -> tuple[Tensor, Tensor]:
    """Contiguous [T, K] int32 ids in [-1, E), and fp32 weights."""
    setup = unit.setup
    num_experts = setup.problem.num_experts
    if call.expert_ids is not None:
        return checked_routing(call.expert_ids, call.scores, call.x, num_experts, may_raise)
    logits = checked_logits(call.scores, call.x, num_experts)
    spec = method._spec(setup.device)
    if spec is None:
        ids, weights = method.apply(logits.float(), call.input_ids)
        return checked_routing(ids, weights, call.x, num_experts, may_raise)
    if spec.selection_bias is not None:
        check_bias_size(spec.selection_bias, num_experts)
    native = unit.route(spec, logits) if logits.shape[0] else None
    return native or route_in_torch(spec, logits.float())
