"""Routing methods that are not a top-k of scores."""

import math

import torch
from torch import Tensor

from .base import BaseMoeRoutingMethod
from .top_k import rankable


class SparseMixerMoeRoutingMethod(BaseMoeRoutingMethod):
    """K rounds, each taking the best remaining expert.

    Its weight is its softmax share among the experts whose logit is within a relative 2 * `eps`.
    """

    def __init__(self, top_k: int, eps: float) -> None:
        super().__init__(top_k)
        if not eps >= 0:
            raise ValueError(f"eps must not be negative, got {eps}")
        self.eps = eps

    def select(self, logits: Tensor, input_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        keys = rankable(logits.detach())
        ids, weights = [], []
        for _ in range(self.top_k):
            winner = keys.argmax(dim=1, keepdim=True)  # the first among equals
            best = keys.gather(1, winner)
            gap = (best - logits) / torch.maximum(logits.abs(), best)
            excluded = (gap > 2 * self.eps) | keys.isneginf()
            shares = logits.masked_fill(excluded, -math.inf).softmax(dim=1)
            ids.append(winner)
            weights.append(shares.gather(1, winner))
            keys = keys.scatter(1, winner, -math.inf)
        return torch.cat(ids, dim=1), torch.cat(weights, dim=1)


class StaticMoeRoutingMethod(BaseMoeRoutingMethod):
    """The given ids [T, K], whatever the logits. Without `routing_scales` every weight is 1."""

    routing_tensor: Tensor
    routing_scales: Tensor

    def __init__(self, routing_tensor: Tensor, routing_scales: Tensor | None = None) -> None:
        if routing_tensor.ndim != 2 or routing_tensor.is_floating_point():
            raise ValueError("routing_tensor must be integers [T, K]")
        if routing_scales is None:
            routing_scales = torch.ones_like(routing_tensor, dtype=torch.float32)
        if routing_scales.shape != routing_tensor.shape:
            raise ValueError(
                f"routing_scales is {list(routing_scales.shape)}, "
                f"but routing_tensor is {list(routing_tensor.shape)}"
            )
        super().__init__(routing_tensor.shape[1])
        self.register_buffer("routing_tensor", routing_tensor, persistent=False)
        self.register_buffer("routing_scales", routing_scales.float(), persistent=False)

    def _check_num_experts(self, num_experts: int) -> None:
        """Given ids may repeat, so K may exceed E."""

    def select(self, logits: Tensor, input_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        if len(logits) != len(self.routing_tensor):
            raise ValueError(
                f"the static routing is for {len(self.routing_tensor)} tokens, got {len(logits)}"
            )
        return (
            self.routing_tensor.to(logits.device, copy=True),
            self.routing_scales.to(logits.device, copy=True),
        )


class LoadBalancedMoeRoutingMethod(BaseMoeRoutingMethod):
    """Assigns experts round-robin, each with weight 1. For benchmarks."""

    def __init__(self, top_k: int) -> None:
        super().__init__(top_k)

    def select(self, logits: Tensor, input_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        num_tokens, num_experts = logits.shape
        turns = torch.arange(num_tokens * self.top_k, device=logits.device)
        ids = (turns % num_experts).view(num_tokens, self.top_k)
        return ids, logits.new_ones(ids.shape)
