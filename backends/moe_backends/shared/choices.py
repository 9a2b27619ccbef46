"""Steps on each token's top-k that providers leave to their caller. None syncs the host."""

from dataclasses import replace

import torch
from torch import Tensor

from moe_contracts import MoERunContext


def distinct_choices(ctx: MoERunContext) -> MoERunContext:
    """The same call with no slot twice in a row of ids, and with weight 0 at each -1.

    Providers' sorts and buffers assume both. A repeated slot's weights are summed into its first.
    """
    ids = ctx.slot_ids
    same = ids[:, :, None] == ids[:, None, :]
    is_first = (ids >= 0) & ~same.tril(-1).any(dim=2)
    weights = torch.where(same & is_first[:, :, None], ctx.weights[:, None, :], 0).sum(dim=2)
    return replace(ctx, slot_ids=torch.where(is_first, ids, -1), weights=weights)


def add_bias(rows: Tensor, bias: Tensor | None, slot_ids: Tensor) -> Tensor:
    """[T, K, N] rows plus their slots' rows of an [L, N] bias, in fp32."""
    return rows if bias is None else rows.float() + bias[slot_ids]
