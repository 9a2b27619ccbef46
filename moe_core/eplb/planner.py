"""Planning which expert goes in which slot. Shapes are those of `packing`."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from moe_core.placement.arrays import Floats, Ints, as_loads, as_placement, check_slots

from .packing import count_replicas, deal, deal_linked, peaks, replicate_hottest, swap_until
from .replanning import MIN_GAIN, VACANT, good_enough_peak, keep_slots, replan
from .replica_search import search_replica_counts

# Peak loads at which swapping stops, where the mean rank has 1. The first pass leaves replicated
# experts in place (see `deal_linked`), and the second may swap any expert.
_GOAL_KEEPING_LINKS = 1.0003
_GOAL_BREAKING_LINKS = 1.001
# Replicas of hot experts absorb the next batch's noise, so other replica counts are used only if
# they lower the peak by this share.
_MIN_RECOUNT_GAIN = 0.05
# A group changes node, taking all its experts along, only if the peak falls by this share.
_MIN_GROUP_GAIN = 0.03


def plan_placement(
    loads: Tensor | ArrayLike,
    num_slots: int,
    num_ranks: int,
    *,
    current: Tensor | ArrayLike | None = None,
    num_groups: int = 1,
    num_nodes: int = 1,
) -> Tensor:
    """The expert of each slot, int64 [layers, num_slots], for `loads` of shape [layers, experts].

    Slot j is on rank j // (num_slots / num_ranks). Given `current`, few experts move, and none
    in a layer that has no load or little to gain. With several groups (runs of consecutive
    experts) and nodes (runs of consecutive ranks), each group stays within a node.

    >>> plan_placement([[90, 10, 10, 10]], num_slots=6, num_ranks=2).tolist()
    [[0, 1, 2, 0, 1, 3]]
    """
    given = as_loads(loads, "loads", ndim=2)
    num_layers, num_experts = given.shape
    check_slots(num_slots, num_experts, num_ranks)
    _check_nodes(num_experts, num_ranks, num_groups, num_nodes)
    old = None
    if current is not None:
        old = as_placement(current, "current", num_experts, num_ranks, ndim=2)
        if old.shape != (num_layers, num_slots):
            raise ValueError(
                f"current has shape {list(old.shape)}, expected {[num_layers, num_slots]}"
            )
    if not num_layers:
        return torch.empty((0, num_slots), dtype=torch.int64, device="cpu")

    scaled = given / np.maximum(given.max(axis=1, keepdims=True), np.finfo(np.float64).tiny)
    if num_groups == 1 or num_nodes == 1:
        num_groups = num_nodes = 1
    topology = (num_ranks, num_slots // num_ranks, num_groups, num_nodes)
    if old is None:
        plan = _HierarchicalPlanner(scaled, *topology).plan()
    else:
        plan, busy = old.reshape(num_layers, num_ranks, -1), given.any(axis=1)
        if busy.any():
            plan[busy] = _HierarchicalPlanner(scaled[busy], *topology).replan(plan[busy])
    return torch.from_numpy(plan.reshape(num_layers, num_slots))


def rebalance_experts(
    weight: Tensor, num_replicas: int, num_groups: int, num_nodes: int, num_gpus: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`plan_placement` with the arguments and results of DeepSeek's function of this name.

    Returns the expert of each slot [layers, S], the slots of each expert [layers, E, most
    replicas] padded with -1, and replica counts [layers, E]. As in DeepSeek's, groups are ignored
    unless they divide among the nodes.
    """
    if num_nodes > 0 and num_groups % num_nodes:
        num_groups = num_nodes = 1
    plan = plan_placement(
        weight, num_replicas, num_gpus, num_groups=num_groups, num_nodes=num_nodes
    )
    counts = count_replicas(plan.numpy(), weight.shape[1])
    slots_of_expert = np.full((*counts.shape, counts.max()), -1, dtype=np.int64)
    # Both sides run by layer, then by expert, then by replica.
    is_replica = np.arange(counts.max()) < counts[:, :, None]
    slots_of_expert[is_replica] = np.argsort(plan.numpy(), axis=1, kind="stable").ravel()
    return plan, torch.from_numpy(slots_of_expert), torch.from_numpy(counts)


def _check_nodes(num_experts: int, num_ranks: int, num_groups: int, num_nodes: int) -> None:
    if num_groups < 1 or num_experts % num_groups:
        raise ValueError(f"{num_experts} experts do not divide into {num_groups} groups")
    if num_nodes < 1 or num_ranks % num_nodes:
        raise ValueError(f"{num_ranks} ranks do not divide among {num_nodes} nodes")
    if num_groups > 1 and num_groups % num_nodes:
        raise ValueError(
            f"{num_groups} groups do not divide among {num_nodes} nodes; "
            "leave out num_groups to balance without regard to nodes"
        )


def _unit_mean(loads_BE: Floats, num_ranks: int) -> tuple[Floats, Floats]:
    """Loads scaled so that the mean rank has 1, and the scale. No load counts as even load."""
    loads_BE = np.where(loads_BE.any(axis=1, keepdims=True), loads_BE, 1e-12)
    mean_B = loads_BE.sum(axis=1) / num_ranks
    return loads_BE / mean_B[:, None], mean_B


def _best_grid(loads_BE: Floats, num_ranks: int, width: int) -> Ints:
    """A plan from scratch, for loads with a mean of 1 on each rank."""
    batch, num_experts = loads_BE.shape
    spare = num_ranks * width - num_experts

    counts = replicate_hottest(loads_BE, spare, num_ranks)
    if width == 1:  # there is nothing to pack, and these counts are the best
        return deal(loads_BE, counts, num_ranks)[0]
    goal = np.full(batch, _GOAL_KEEPING_LINKS)
    grid = deal_linked(loads_BE, counts, num_ranks)
    grid = swap_until(loads_BE, grid, goal, keep_links=True)
    grid = swap_until(loads_BE, grid, np.full(batch, _GOAL_BREAKING_LINKS))
    peak = peaks(loads_BE, grid)
    uneven = np.flatnonzero(peak > 1 + _MIN_RECOUNT_GAIN)
    if spare and len(uneven):
        loads = loads_BE[uneven]
        counts = search_replica_counts(loads, num_ranks, num_ranks * width)
        other = swap_until(loads, deal(loads, counts, num_ranks)[0], goal[uneven])
        better = peaks(loads, other) * (1 + _MIN_RECOUNT_GAIN) < peak[uneven]
        grid[uneven[better]] = other[better]
    return grid


class _HierarchicalPlanner:
    """Plans in two levels: groups to nodes, then each node's experts to its ranks."""

    def __init__(
        self, loads_BE: Floats, num_ranks: int, width: int, num_groups: int, num_nodes: int
    ) -> None:
        self.loads = loads_BE
        self.batch, self.num_experts = loads_BE.shape
        self.width, self.num_groups, self.num_nodes = width, num_groups, num_nodes
        self.node_ranks = num_ranks // num_nodes
        self.group_size = self.num_experts // num_groups
        group_loads = loads_BE.reshape(self.batch, num_groups, -1).sum(axis=2)
        self.group_loads = _unit_mean(group_loads, num_nodes)[0]
        self.best_groups = _best_grid(self.group_loads, num_nodes, num_groups // num_nodes)

    def plan(self) -> Ints:
        return self._fill(self.best_groups, None)

    def replan(self, current: Ints) -> Ints:
        groups = (current // self.group_size).reshape(self.batch, self.num_nodes, -1)
        slots_of_group = (groups[..., None] == np.arange(self.num_groups)).sum(axis=2)
        per_node = self.num_groups // self.num_nodes
        old_groups = np.argsort(-slots_of_group, axis=2, kind="stable")[:, :, :per_node]
        respects_nodes = ((slots_of_group > 0).sum(axis=2) == per_node).all(axis=1)

        goal = peaks(self.group_loads, self.best_groups) * (1 + _MIN_GROUP_GAIN)
        new = self._fill(replan(self.group_loads, old_groups, self.best_groups, goal), current)
        gains = peaks(self.loads, new) < peaks(self.loads, current) * (1 - MIN_GAIN)
        return np.where((gains | ~respects_nodes)[:, None, None], new, current)

    def _fill(self, groups_BNG: Ints, current: Ints | None) -> Ints:
        """The whole grid, given each node's groups."""
        experts = np.sort(groups_BNG)[..., None] * self.group_size + np.arange(self.group_size)
        experts = experts.reshape(self.batch * self.num_nodes, -1)  # a problem for each node
        problems = np.arange(len(experts))[:, None]
        loads, mean = _unit_mean(self.loads[problems // self.num_nodes, experts], self.node_ranks)
        if self.width >= experts.shape[1]:
            # Every rank has room for every expert, so identical ranks are a perfect balance.
            row = np.arange(self.width) % experts.shape[1]
            grid = np.tile(row, (len(experts), self.node_ranks, 1))
        else:
            grid = _best_grid(loads, self.node_ranks, self.width)
            if current is not None:
                local_ids = np.full((len(experts), self.num_experts), VACANT)
                local_ids[problems, experts] = np.arange(experts.shape[1])
                old = local_ids[problems[:, :, None], current.reshape(grid.shape)]
                # No node need do better than the busiest one can.
                goals = (good_enough_peak(loads, grid) * mean).reshape(self.batch, -1)
                grid = replan(loads, old, grid, goals.max(axis=1).repeat(self.num_nodes) / mean)
        new = experts[problems[:, :, None], grid].reshape(self.batch, -1, self.width)
        return new if current is None else keep_slots(current, new)
