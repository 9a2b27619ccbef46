"""Compares a strategy that calls a provider with ALLTOALL, before a layer relies on it."""

import torch
from torch import Tensor

from .all_to_all import AllToAll
from .base import Communication, TokenBatch
from .buffers import buffers_of
from .libraries import token_capacity
from .wire import partial_sum_dtype


def probe_strategy(comm: Communication) -> str | None:
    """A collective. What is wrong on this rank, if anything."""
    setup, reference = comm.setup, AllToAll(comm.setup)
    problem, deployment, size = setup.problem, setup.deployment, setup.mapping.tp_size
    most = token_capacity(setup, 0)
    # An idle rank, and then none. The second round also meets what the first left in a buffer.
    faults = []
    for counts in ([min(3 * rank, most) for rank in range(size)], [min(2, most)] * size):
        generator = torch.Generator().manual_seed(setup.mapping.tp_rank + sum(counts))
        shape = (counts[setup.mapping.tp_rank], problem.top_k)
        x = torch.randn(shape[0], problem.hidden_size, generator=generator, device="cpu")
        ids = torch.randint(-1, deployment.num_slots, shape, generator=generator, device="cpu")
        weights = torch.rand(shape, generator=generator, device="cpu")
        batch = TokenBatch(
            x=x.to(setup.device, problem.dtype),
            x_sf=None,
            slot_ids=ids.to(setup.device, torch.int32),
            weights=weights.to(setup.device),
        )
        found, expected = (_round_trip(one, batch, counts) for one in (comm, reference))
        # A provider may sum in the rows' own dtype, or return them in FP8. No term cancels another.
        step = 0.13 if setup.low_precision_combine else 0.0
        slack = (step + size * torch.finfo(torch.bfloat16).eps) * expected.abs().amax(
            dim=1, keepdim=True
        )
        if found.shape != expected.shape or not ((found - expected).abs() <= slack).all():
            faults.append(f"with {counts} tokens on the ranks, its sums differ from ALLTOALL's")
    return next(iter(faults), None)


def was_probed(comm: Communication) -> bool:
    return _key(comm) in buffers_of(comm.setup.group)


def note_probed(comm: Communication) -> None:
    buffers_of(comm.setup.group)[_key(comm)] = True


def _key(comm: Communication) -> object:
    setup = comm.setup
    return "probed", type(comm), setup.problem, setup.deployment, setup.low_precision_combine


def _round_trip(comm: Communication, batch: TokenBatch, counts: list[int]) -> Tensor:
    """In place of an expert, each slot scales its rows by a factor of its own."""
    setup, slots = comm.setup, comm.setup.deployment.num_local_slots
    dispatched = comm.dispatch(batch, counts, False)
    arrived = dispatched.wait()
    is_here = arrived.slot_ids.div(slots, rounding_mode="floor") == setup.mapping.moe_ep_rank
    factors = torch.where(is_here, arrived.weights * (1 + arrived.slot_ids % 7), 0).sum(1, True)
    rows = torch.where(is_here.any(1, True), arrived.x.float() * factors, 0)
    dtype = partial_sum_dtype(setup.problem.dtype)
    return comm.combine(dispatched, rows.to(dtype), torch.float32).wait().clone()
