"""What the strategies that call DeepEP and FlashInfer share.

Both libraries send id i to rank i // L and to no other. Under moe_tp several ranks hold a part of
each slot, so each part gets an id of its own: id + part x slots. A token then has K x moe_tp ids.
Shapes: T tokens, K experts per token, L slots on a rank.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import MoEDeployment, MoEEligibility, MoEProblem, MoERejectReason

from .base import Communication, CommunicationSetup, TokenBatch
from .buffers import buffers_of
from .ranks import Ranks


def judge(
    library: str,
    problem: MoEProblem,
    deployment: MoEDeployment,
    least_sm: int,
    limits: Iterable[tuple[str, int, int]],
) -> MoEEligibility:
    """`limits` has a name, its value, and the most that the library takes."""
    why, sm = MoERejectReason, deployment.env.sm
    if sm is None or sm < least_sm:
        detail = f"{library} needs an NVIDIA GPU of SM {least_sm} or later, not SM {sm}"
        return MoEEligibility.refuse(why.SM_UNSUPPORTED, detail)
    if problem.dtype != torch.bfloat16:
        detail = f"a {problem.dtype} layer returns partial sums in fp32, which {library} cannot add"
        return MoEEligibility.refuse(why.DTYPE_UNSUPPORTED, detail)
    for name, value, most in limits:
        if value > most:
            detail = f"for {library}, {name} can be at most {most}, got {value}"
            return MoEEligibility.refuse(why.SHAPE_UNSUPPORTED, detail)
    return MoEEligibility.accept("it rounds each token's sum to bfloat16")


def token_capacity(setup: CommunicationSetup, tokens: int) -> int:
    """A rank's share of a chunk. A call has more only if one token became more rows than that."""
    share = max(setup.deployment.max_num_tokens // setup.mapping.tp_size, 1)
    return share if tokens <= share else next_power_of_2(tokens)


def next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def row_bytes(batch: TokenBatch) -> int:
    return sum(t.shape[1] * t.itemsize for t in (batch.x, batch.x_sf) if t is not None)


def aligned(rows: Tensor) -> Tensor:
    """The kernels load 16 bytes at a time, and a chunk may start anywhere in its batch."""
    return rows.clone() if rows.data_ptr() % 16 else rows


def to_library_ids(
    setup: CommunicationSetup, ids: Tensor, weights: Tensor, ids_per_token: int
) -> tuple[Tensor, Tensor]:
    """The ids of every part side by side, and then -1 up to `ids_per_token`."""
    parts, slots = setup.deployment.tp_size, setup.deployment.num_slots
    if parts > 1:
        ids = torch.cat([torch.where(ids < 0, -1, ids + p * slots) for p in range(parts)], dim=1)
        weights = weights.repeat(1, parts)
    if extra := ids_per_token - ids.shape[1]:
        ids, weights = F.pad(ids, (0, extra), value=-1), F.pad(weights, (0, extra))
    return ids, weights


def from_library_ids(
    setup: CommunicationSetup, ids: Tensor, weights: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """The `k` ids of this rank's part, as slot ids."""
    part = setup.mapping.tp_rank // setup.deployment.ep_size
    ids, weights = (t[:, part * k : (part + 1) * k] for t in (ids, weights))
    if part:
        ids = torch.where(ids < 0, -1, ids - part * setup.deployment.num_slots)
    return ids.int().contiguous(), weights.contiguous()


def workspaces_of(comm: Communication) -> dict[Any, Any]:
    """The group's, by their sizes. A smaller one stays beside a larger: a graph may refer to it."""
    found: dict[Any, Any] = buffers_of(comm.setup.group).setdefault(comm.name, {})
    return found


def destroy_workspaces(comm: Communication) -> None:
    """A collective. It waits for every rank's kernels, which use the other ranks' memory."""
    setup, workspaces = comm.setup, workspaces_of(comm)
    torch.get_device_module(setup.device).synchronize(setup.device)
    Ranks(setup.mapping, setup.device).gather(f"closing {comm.name}")
    for sizes in list(workspaces):
        workspaces.pop(sizes).destroy()
