"""Deciding from live loads whether a layer is worth planning again, and planning it."""

import logging
import math
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from moe_core.config.balancer import checked_assignment
from moe_core.placement.arrays import Floats

from .channel import Channel
from .metrics import balance, rank_loads
from .moves import Snapshot
from .replanning import MIN_GAIN

_log = logging.getLogger(__name__)


class PlacementPolicy(Protocol):
    """Called as `plan_placement` is, with one layer at a time, on rank 0's background thread."""

    def __call__(
        self, loads: Tensor, num_slots: int, num_ranks: int, /, *, current: Tensor
    ) -> Tensor | ArrayLike: ...


class OnlinePlanner:
    def __init__(self, policy: PlacementPolicy) -> None:
        self._policy = policy
        # By layer: the latest plan, and each rank's share of the load that it was made for.
        self._latest: dict[int, tuple[list[int], Floats]] = {}

    def choose(
        self, snapshots: list[Snapshot], own_loads: Tensor, channel: Channel
    ) -> list[list[int]]:
        """A collective. Rank 0 alone plans, so ranks agree even if the policy is not repeatable."""
        experts = [snapshot.num_experts for snapshot in snapshots]
        all_loads = channel.all_reduce(own_loads).double().split(experts)
        sizes = [len(snapshot.placement) for snapshot in snapshots]
        plans = torch.zeros(sum(sizes), dtype=torch.int64, device="cpu")
        if channel.rank == 0:
            pairs = zip(snapshots, all_loads, strict=True)
            plans += plans.new_tensor([e for pair in pairs for e in self._plan(*pair)])
        return [plan.tolist() for plan in channel.all_reduce(plans).split(sizes)]

    def _plan(self, snapshot: Snapshot, loads_E: Tensor) -> list[int]:
        old, num_ranks = snapshot.placement, snapshot.mapping.moe_ep_size

        def by_rank(placement: list[int]) -> Floats:
            totals: Floats = rank_loads(loads_E.numpy()[None], np.array([placement]), num_ranks)[0]
            return totals

        now, total = by_rank(old), float(loads_E.sum())
        planned, shares = self._latest.get(id(snapshot.layer), (None, now))
        expected = total * shares if planned == old else total / num_ranks
        # A count of n varies by about the root of n, and the highest of many counts by more.
        mean = total / num_ranks
        noise = max(math.sqrt(2 * mean) * (0.5 + math.sqrt(math.log(num_ranks))), MIN_GAIN * mean)
        if min(now.max() - mean, np.abs(now - expected).max()) <= noise:
            return old
        current = torch.tensor([old], device="cpu")
        plan = torch.as_tensor(self._policy(loads_E[None], len(old), num_ranks, current=current))
        new = checked_assignment(
            snapshot.layer.layer_idx, plan.flatten().tolist(), len(old), snapshot.num_experts
        )
        after = by_rank(new)
        self._latest[id(snapshot.layer)] = (new, after / total)
        _log.info(
            "layer %d: balance %.3f, planned %.3f",
            snapshot.layer.layer_idx,
            *balance(np.stack([now, after])),
        )
        return new
