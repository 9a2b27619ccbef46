"""The routing that a benchmark runs on: recorded, synthetic, or forced to a stated balance.

Shapes: T tokens of all ranks together, E experts, K experts per token.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from ..placement.initial import unbalanced_placement
from ..routing.base import BaseMoeRoutingMethod, spec_of
from .trace import LayerTrace, RoutingTrace

BalanceMethod = Literal["NotModified", "Balanced", "ImbalancedRanks", "ImbalancedExperts"]
MethodOfLayer = Callable[[int], BaseMoeRoutingMethod]

# The standard deviation of an expert's log popularity in synthetic routing.
_SKEW = 0.75


@dataclass(frozen=True, kw_only=True)
class RoutingSource:
    num_experts: int
    top_k: int
    routing_method: MethodOfLayer
    trace: RoutingTrace | None = None
    method: BalanceMethod = "NotModified"

    def draw(
        self,
        layer: int,
        *,
        sequences: int,
        seq_len: int,
        seed: int,
        ratio: float | None = None,
        token_ranks: int = 1,
        ep_size: int = 1,
    ) -> tuple[Tensor, Tensor]:
        """int32 ids and fp32 weights that sum to 1, [T, K], for `sequences` on each token rank."""
        generator = torch.Generator().manual_seed(seed)
        tokens = sequences * seq_len
        if self.trace is None:
            ids, weights = self._synthetic(layer, token_ranks * tokens, generator)
        elif layer not in self.trace.layers:
            raise ValueError(f"no routing was recorded for layer {layer}")
        else:
            ids, weights = self.trace.layers[layer].ids, self.trace.layers[layer].weights
            starts = torch.randperm(len(ids), generator=generator)
            starts = starts[torch.arange(token_ranks * sequences) % len(ids)]
            rows = (starts[:, None] + torch.arange(seq_len)).flatten() % len(ids)
            ids, weights = ids[rows], weights[rows]
        if self.method != "NotModified":
            ids = balance(
                self.method,
                tokens=tokens,
                token_ranks=token_ranks,
                top_k=self.top_k,
                experts_of_rank=deal_experts(self.num_experts, ep_size),
                ratio=1.0 if ratio is None else ratio,
                start=seed * token_ranks * tokens * self.top_k,
            )
        # The timed layer gets the logarithms of these as its logits, so none may be 0.
        weights = weights.abs().clamp(min=1e-6)
        return ids.int(), weights / weights.sum(dim=1, keepdim=True)

    def _synthetic(
        self, layer: int, tokens: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        popularity = torch.randn(self.num_experts, generator=torch.Generator().manual_seed(layer))
        gumbel = -torch.empty(tokens, self.num_experts).exponential_(generator=generator).log()
        logits, method = _SKEW * popularity + gumbel, self.routing_method(layer)
        spec = spec_of(method, logits.device)
        is_grouped = spec is not None and spec.n_group > 1
        ids = method.apply(logits)[0].long() if is_grouped else logits.topk(self.top_k).indices
        return ids, logits.gather(1, ids).softmax(dim=1)


def routed_tokens(layer: LayerTrace) -> LayerTrace:
    """Without padding and rows with NaN or infinity, on which no output could be checked."""
    kept = ((layer.ids >= 0) & layer.weights.isfinite()).all(dim=1)
    if not kept.any():
        raise ValueError("a layer of the recorded routing has no token with all of its experts")
    ids, weights = layer.ids[kept], layer.weights[kept]
    return replace(layer, ids=ids, weights=weights, call_sizes=(len(ids),))


def deal_experts(num_experts: int, ep_size: int) -> list[list[int]]:
    """The experts of each rank, when no balancer has moved them."""
    slots = torch.tensor(unbalanced_placement(num_experts, ep_size)).view(ep_size, -1)
    return [held[held >= 0].tolist() for held in slots]


def balance(
    method: BalanceMethod,
    *,
    tokens: int,
    token_ranks: int,
    top_k: int,
    experts_of_rank: list[list[int]],
    ratio: float,
    start: int = 0,
) -> Tensor:
    """ids [token_ranks * tokens, K]. Of each rank's tokens, a share by `ratio` is balanced."""
    most = len(experts_of_rank[0])
    # One expert of each rank in turn, so that any run of them is balanced over the ranks too.
    in_turn = [held[i] for i in range(most) for held in experts_of_rank if i < len(held)]
    if method == "Balanced":
        balanced, favoured = tokens, in_turn
    else:
        # The fewest tokens that reach every expert.
        least = min(tokens, -(-len(in_turn) // (token_ranks * top_k)))
        balanced = least + round((tokens - least) * ratio) if ratio else 0
        ep_size = len(experts_of_rank)
        first_of_each = in_turn[: -(-top_k // ep_size) * ep_size]
        favoured = experts_of_rank[0] if method == "ImbalancedRanks" else first_of_each
    if len(favoured) < top_k:
        raise ValueError(
            f"ImbalancedRanks sends a token to {top_k} experts of rank 0, which holds only {most}"
        )

    def cycle(experts: list[int], count: int) -> Tensor:
        picks = (start + torch.arange(token_ranks * count * top_k)) % len(experts)
        return torch.tensor(experts)[picks].view(token_ranks, count, top_k)

    parts = cycle(in_turn, balanced), cycle(favoured, tokens - balanced)
    return torch.cat(parts, dim=1).flatten(0, 1)
