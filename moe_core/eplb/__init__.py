"""Expert-parallel load balancing: planning placements, and moving to them while a model runs."""

from moe_core.config import MoeLoadBalancerConfig
from moe_core.placement.split import split_tokens

from .balancer import MoeLoadBalancer
from .planner import plan_placement, rebalance_experts
from .report import BalancerReport, LayerBalance
from .resize import transfer_experts
from .warming import warm_caches

__all__ = [
    "BalancerReport",
    "LayerBalance",
    "MoeLoadBalancer",
    "MoeLoadBalancerConfig",
    "plan_placement",
    "rebalance_experts",
    "split_tokens",
    "transfer_experts",
    "warm_caches",
]
