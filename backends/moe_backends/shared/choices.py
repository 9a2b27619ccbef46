"""Steps on each token's top-k that providers leave to their caller. None syncs the host."""

from dataclasses import replace

import torch
from torch import Tensor

from moe_contracts import MoERunContext, MoEUnitSetup


def distinct_choices(ctx: MoERunContext) -> MoERunContext:
    """The same call with no slot twice in a row of ids, and with weight 0 at each -1.

    Providers' sorts and buffers assume both. A repeated slot's weights are summed into its first.
    """
    ids = ctx.slot_ids
    same = ids[:, :, None] == ids[:, None, :]
    is_first = (ids >= 0) & ~same.tril(-1).any(dim=2)
    weights = torch.where(same & is_first[:, :, None], ctx.weights[:, None, :], 0).sum(dim=2)
    return replace(ctx, slot_ids=torch.where(is_first, ids, -1), weights=weights)


def choice_spread(setup: MoEUnitSetup) -> int:
    """Over how many ranks a call's choices lie: all but one in so many are expected to be -1.

    Providers choose tiles by the rows that a slot gets. Ranks with tokens of their own may send a
    row only where it has an expert, and then at least one of its choices is here.
    """
    deployment = setup.deployment
    return min(deployment.ep_size, setup.problem.top_k) if deployment.use_dp else deployment.ep_size


def expected_rows_per_slot(setup: MoEUnitSetup, slot_ids: Tensor) -> float:
    return slot_ids.numel() / (choice_spread(setup) * setup.deployment.num_local_slots)


def add_bias(rows: Tensor, bias: Tensor | None, slot_ids: Tensor) -> Tensor:
    """[T, K, N] rows plus their slots' rows of an [L, N] bias, in fp32."""
    return rows if bias is None else rows.float() + bias[slot_ids]
