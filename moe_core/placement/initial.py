"""The placement that a layer starts with: the expert of each slot, over all ranks."""

import torch

from moe_core.config import MoeLoadBalancerConfig
from moe_core.config.balancer import checked_assignment

from .arrays import check_slots


def unbalanced_placement(num_experts: int, num_ranks: int) -> list[int]:
    """Experts in order, without replicas. An empty slot holds -1.

    >>> unbalanced_placement(7, 3)
    [0, 1, 2, 3, 4, -1, 5, 6, -1]
    """
    width = -(-num_experts // num_ranks)
    shares = torch.arange(num_experts, device="cpu").tensor_split(num_ranks)
    return [e for share in shares for e in share.tolist() + [-1] * (width - len(share))]


def initial_placement(
    config: MoeLoadBalancerConfig | None, layer_idx: int, num_experts: int, num_ranks: int
) -> list[int]:
    if config is None:
        return unbalanced_placement(num_experts, num_ranks)
    check_slots(config.num_slots, num_experts, num_ranks)
    assignments = config.initial_global_assignments
    if assignments is None:
        # Each rank's spare slots repeat the first experts of the next.
        width = config.num_slots // num_ranks
        firsts = (rank * num_experts // num_ranks for rank in range(num_ranks))
        return [(first + slot) % num_experts for first in firsts for slot in range(width)]
    if layer_idx not in assignments:
        raise ValueError(f"initial_global_assignments has no entry for layer {layer_idx}")
    return checked_assignment(layer_idx, assignments[layer_idx], config.num_slots, num_experts)
