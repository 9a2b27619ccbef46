"""Packing replicas into ranks, for a batch of independent problems at once.

Shapes: B problems, E experts, R ranks, L slots on a rank, S = R * L slots.
A grid is [B, R, L]: the expert of each slot. No function here puts an expert on a rank twice.
"""

import numpy as np

from moe_core.placement.arrays import Floats, Ints

# Loads are scaled so that the mean rank has 1. A smaller gain than this is rounding error.
EPSILON = 1e-9


def count_replicas(slots: Ints, num_experts: int) -> Ints:
    """[B, E], from a grid or from [B, S]."""
    offsets = np.arange(len(slots))[:, None] * num_experts
    flat = (slots.reshape(len(slots), -1) + offsets).ravel()
    return np.bincount(flat, minlength=len(slots) * num_experts).reshape(-1, num_experts)


def slot_loads(loads_BE: Floats, grid: Ints) -> Floats:
    """[B, R, L], with each expert's load split evenly over its replicas."""
    shares_BE: Floats = loads_BE / count_replicas(grid, loads_BE.shape[1]).clip(1)
    return shares_BE[np.arange(len(grid))[:, None, None], grid]


def peaks(loads_BE: Floats, grid: Ints) -> Floats:
    """The load of each problem's busiest rank."""
    peak_B: Floats = slot_loads(loads_BE, grid).sum(axis=2).max(axis=1)
    return peak_B


def held_experts(grid: Ints, num_experts: int) -> np.typing.NDArray[np.bool_]:
    """[B, R, E]: whether a rank holds an expert."""
    held = np.zeros((*grid.shape[:2], num_experts), dtype=bool)
    np.put_along_axis(held, grid, True, axis=2)
    return held


def replicate_hottest(loads_BE: Floats, spare: int, most: int) -> Ints:
    """Replica counts, [B, E]: each spare slot goes to the expert whose replicas are busiest."""
    counts = np.ones(loads_BE.shape, dtype=np.int64)
    problems = np.arange(len(counts))
    # The tiny load spreads replicas evenly among experts that have none.
    loads_BE = loads_BE + EPSILON
    for _ in range(spare):
        counts[problems, np.where(counts < most, loads_BE / counts, -1).argmax(axis=1)] += 1
    return counts


def heaviest_first(loads_BE: Floats, counts_BE: Ints) -> tuple[Ints, Floats]:
    """The expert and load of every replica, [B, S] each. An expert's replicas are adjacent."""
    shares = loads_BE / counts_BE
    order = np.argsort(-shares, axis=1, kind="stable")
    repeats = np.take_along_axis(counts_BE, order, axis=1).ravel()
    experts = np.repeat(order.ravel(), repeats).reshape(len(shares), -1)
    return experts, np.take_along_axis(shares, experts, axis=1)


def deal(loads_BE: Floats, counts_BE: Ints, num_ranks: int) -> tuple[Ints, Floats]:
    """A grid and its rank loads. Each round deals one replica to each rank, heavy to light."""
    experts, shares = heaviest_first(loads_BE, counts_BE)
    batch, rounds = len(experts), experts.shape[1] // num_ranks
    experts, shares = experts.reshape(batch, rounds, -1), shares.reshape(batch, rounds, -1)
    grid = np.empty((batch, num_ranks, rounds), dtype=np.int64)
    grid[:, :, 0], totals = experts[:, 0], shares[:, 0].copy()
    rows = np.arange(batch)[:, None]
    for turn in range(1, rounds):
        takers = np.argsort(totals, axis=1, kind="stable")
        # Only a round's first expert can have been dealt already. Ranks without it go first.
        first = experts[:, turn, :1]
        lacks = grid[rows, takers, turn - 1] != first
        needed = (experts[:, turn] == first).sum(axis=1, keepdims=True)
        takes_first = lacks & (lacks.cumsum(axis=1) <= needed)
        takers = takers[rows, np.argsort(~takes_first, axis=1, kind="stable")]
        grid[rows, takers, turn] = experts[:, turn]
        totals[rows, takers] += shares[:, turn]
    return grid, totals


def deal_linked(loads_BE: Floats, counts_BE: Ints, num_ranks: int) -> Ints:
    """A grid in which replicated experts link as many ranks together as they can.

    `split_tokens` can pass a batch's excess from one rank to another only along such links.
    """
    experts, shares = heaviest_first(loads_BE, counts_BE)
    rows, width = np.arange(len(experts)), experts.shape[1] // num_ranks
    is_single = counts_BE[rows[:, None], experts] == 1
    order = (rows[:, None], np.argsort(is_single, axis=1, kind="stable"))
    grid = np.empty((len(rows), num_ranks, width), dtype=np.int64)
    totals = np.zeros((len(rows), num_ranks))
    filled, latest = np.zeros(totals.shape, dtype=np.int64), np.full(totals.shape, -1)
    component = np.tile(np.arange(num_ranks), (len(rows), 1))  # equal on ranks that are linked
    for expert, share, single in zip(
        experts[order].T, shares[order].T, is_single[order].T, strict=True
    ):
        holds = latest == expert[:, None]
        cost = totals
        if not single.all():
            home = np.where(holds, component, -1).max(axis=1, keepdims=True)
            # Prefer the emptiest rank, then one not linked yet, then the lightest. Loads are below
            # 2R, so that factor keeps the three keys apart.
            cost = totals + ~single[:, None] * (2 * filled + (component == home)) * 2 * num_ranks
        rank = np.where(holds | (filled == width), np.inf, cost).argmin(axis=1)
        if not single.all():
            joins = (component == component[rows, rank, None]) & (home >= 0)
            component = np.where(joins, home, component)
        grid[rows, rank, filled[rows, rank]] = latest[rows, rank] = expert
        totals[rows, rank] += share
        filled[rows, rank] += 1
    return grid


def swap_until(loads_BE: Floats, start: Ints, goal_B: Floats, *, keep_links: bool = False) -> Ints:
    """Swap replicas with the busiest rank until it is down to the goal or no swap helps.

    With `keep_links`, replicated experts stay where they are.
    """
    grid, shares = start.copy(), slot_loads(loads_BE, start)
    held = held_experts(grid, loads_BE.shape[1])
    if keep_links:
        held |= count_replicas(grid, loads_BE.shape[1])[:, None] > 1
    totals = shares.sum(axis=2)
    _, num_ranks, width = grid.shape
    active = np.arange(len(grid))
    while len(active := active[totals[active].max(axis=1) > goal_B[active]]):
        b, top = active, totals[active].argmax(axis=1)
        gap_BR = totals[b, top][:, None] - totals[b]
        # Axes: problem, slot on the busiest rank, other rank, slot there. Infinities mark
        # swaps that would repeat an expert on a rank.
        ours = np.where(held[b[:, None], :, grid[b, top]], -np.inf, shares[b, top][:, :, None])
        theirs = np.where(held[b[:, None, None], top[:, None, None], grid[b]], np.inf, shares[b])
        shed = ours[:, :, :, None] - theirs[:, None]
        gain = np.minimum(shed, gap_BR[:, None, :, None] - shed).reshape(len(b), -1)
        best = gain.argmax(axis=1)
        helps = gain[np.arange(len(b)), best] > EPSILON
        b, top = b[helps], top[helps]
        active = b
        slot, other, other_slot = np.unravel_index(best[helps], (width, num_ranks, width))

        here, there = (b, top, slot), (b, other, other_slot)
        held[b, top, grid[here]] = held[b, other, grid[there]] = False
        grid[here], grid[there] = grid[there], grid[here]
        shares[here], shares[there] = shares[there], shares[here]
        held[b, top, grid[here]] = held[b, other, grid[there]] = True
        totals[b, top], totals[b, other] = shares[b, top].sum(1), shares[b, other].sum(1)
    return grid
