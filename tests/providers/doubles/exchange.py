"""The dispatch and combine inside a fused kernel, done with gloo collectives."""

import torch
import torch.distributed as dist

from .boundary import require
from .numerics import route


def route_over_ranks(group, x_TH, ids_TK, weights_TK, local_experts, run_expert, hidden=None):
    """Sends each token to the ranks that hold its experts, which lie in equal runs by rank.

    `run_expert(local expert, rows, weights)` runs where the expert is. An id below 0 is skipped.
    Its result has `hidden` columns, by default as many as `x_TH`.
    """
    require(
        bool((ids_TK < local_experts * group.size()).all()),
        "an expert id past the last expert makes the dispatch write out of bounds",
    )
    batches = [(x_TH.clone(), ids_TK.clone(), weights_TK.clone())] * group.size()
    if group.size() > 1:
        dist.all_gather_object(batches, batches[0], group=group)
    rows, ids, weights = (torch.cat(column) for column in zip(*batches, strict=True))
    total = route(
        ids - group.rank() * local_experts,
        weights,
        local_experts,
        hidden or rows.shape[1],
        lambda expert, tokens, weights_M1: run_expert(expert, rows[tokens], weights_M1),
    )
    if group.size() > 1:
        dist.all_reduce(total, group=group)
    return total.split([len(batch[0]) for batch in batches])[group.rank()]
