"""Calls that a unit cannot take as they are, recast as calls with more rows and a smaller K.

A unit takes up to `top_k` ids for each row, and sums over them. A token that has more ids, whose
weights scale its input, or whose experts' rows are wanted one by one, is repeated: once for each
group of its ids.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import MoEProblem

from .batch import Batch


def is_one_by_one(batch: Batch, problem: MoEProblem) -> bool:
    """Whether each of a token's choices needs a row of its own."""
    return batch.unfinalized or problem.apply_router_weight_on_input


def count_groups(batch: Batch, problem: MoEProblem) -> int:
    return -(-batch.slot_ids.shape[1] // (1 if is_one_by_one(batch, problem) else problem.top_k))


def split_groups(batch: Batch, groups: int, problem: MoEProblem, least_k: int) -> Batch:
    """T x `groups` rows, each with at least `least_k` ids."""
    if groups > 1:
        k = -(-batch.slot_ids.shape[1] // groups)
        padded = _padded(batch, groups * k)
        batch = batch.map_rows(
            lambda rows: rows.repeat_interleave(groups, dim=0),
            slot_ids=padded.slot_ids.view(-1, k),
            weights=padded.weights.view(-1, k),
            counts=[count * groups for count in batch.counts],
            output_dtype=batch.output_dtype if batch.unfinalized else torch.float32,
        )
    if problem.apply_router_weight_on_input:
        batch = batch.but(x=(batch.x * batch.weights).to(batch.x.dtype))
    if is_one_by_one(batch, problem):
        batch = batch.but(weights=torch.ones_like(batch.weights))
    return _padded(batch, least_k)


def merge_groups(rows: Tensor, groups: int, batch: Batch) -> Tensor:
    """A row for each token of `batch` again: [T, H], or [T, K x H] if it is unfinalized."""
    if groups == 1:
        return rows
    by_token = rows.view(-1, groups, rows.shape[1])
    return by_token.flatten(1) if batch.unfinalized else by_token.sum(dim=1).to(batch.output_dtype)


def unapplied_weights(batch: Batch, problem: MoEProblem) -> Tensor:
    """What the caller has yet to multiply unfinalized rows by, [T, K]."""
    is_applied = problem.apply_router_weight_on_input
    return torch.where(batch.slot_ids >= 0, 1.0 if is_applied else batch.weights, 0).float()


def _padded(batch: Batch, k: int) -> Batch:
    if (extra := k - batch.slot_ids.shape[1]) <= 0:
        return batch
    slot_ids = F.pad(batch.slot_ids, (0, extra), value=-1)
    return batch.but(slot_ids=slot_ids, weights=F.pad(batch.weights, (0, extra)))
