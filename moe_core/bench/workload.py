"""The batches that a case is timed on.

Shapes: T tokens, E experts, K experts per token.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moe_contracts import MoEProblem

from ..routing import BaseMoeRoutingMethod
from .candidate import Batch
from .plan import Case, Group, Plan
from .weights import expert_bytes

_MOST_CALLS = 64
# Past this many tokens arithmetic sets the time, and no more calls are needed to empty the caches.
_MOST_TOKENS_IN_PASS = 1024
# Unchosen logits are this much lower, so two of their scores sum to less than a chosen one's.
_MARGIN = 2.0


def make_batches(plan: Plan, group: Group, case: Case) -> list[Batch]:
    """One pass: calls on each layer in turn. Every rank draws all tokens, and keeps its own."""
    mapping, device, problem, layers = plan.mapping, plan.device, group.problem, group.layers
    own = mapping.rank if mapping.enable_attention_dp else 0
    rows = slice(own * case.tokens, (own + 1) * case.tokens)
    x = random_rows(case.tokens, problem, device, seed=own)
    batches: list[Batch] = []
    for call in range(_MOST_CALLS):
        layer = layers[call % len(layers)]
        ids, weights = plan.draw(case, layer, call, mapping.dp_size, mapping.moe_ep_size)
        batch = Batch(
            layer=layer,
            x=x,
            ids=ids[rows].to(device, copy=True),
            weights=weights[rows].to(device, copy=True),
            pairs=ids.numel() / mapping.world_size,
            experts=len(ids.unique()) / mapping.world_size,
        )
        method = plan.model.routing_method(layer)
        if plan.settings.backward:  # which needs twice the arithmetic, at the least
            x.requires_grad_()
            batch.weights.requires_grad_()
            batches.append(replace(batch, pairs=2 * batch.pairs))
        else:
            batches.append(_with_logits(batch, method, problem.num_experts, seed=call))
        read = sum(batch.experts for batch in batches) * expert_bytes(problem)
        is_enough = read >= plan.cache_flush and len(batches) >= len(layers)
        if is_enough or len(batches) * case.tokens >= _MOST_TOKENS_IN_PASS:
            break
    return batches


def random_rows(tokens: int, problem: MoEProblem, device: torch.device, seed: int = 0) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed + 1)
    shape = (tokens, problem.hidden_size)
    return torch.randn(shape, generator=generator, device=device, dtype=problem.dtype)


def _with_logits(batch: Batch, method: BaseMoeRoutingMethod, num_experts: int, seed: int) -> Batch:
    """The batch with logits on which `method` chooses its ids, and the weights that it gives.

    Some ids are out of a method's reach, such as those of more groups than it keeps. The batch is
    then marked as forced, and keeps its weights.
    """
    ids, chosen = batch.ids.cpu(), batch.weights.cpu().log()
    # Unchosen logits get noise, because a top-k over equal values is unrealistically fast.
    noise = torch.rand(len(ids), num_experts, generator=torch.Generator().manual_seed(seed))
    logits = chosen.amin(dim=1, keepdim=True) - _MARGIN - noise
    logits.scatter_(1, ids.long(), chosen)
    own_ids, own_weights = method.apply(logits, torch.zeros(len(ids), dtype=torch.int64))
    device = batch.x.device
    if not torch.equal(own_ids.sort().values, ids.sort().values):
        return replace(batch, logits=logits.to(device), is_forced=True)
    return replace(
        batch, logits=logits.to(device), ids=own_ids.to(device), weights=own_weights.to(device)
    )
