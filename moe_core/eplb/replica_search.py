"""Choosing replica counts by how well they pack.

Replicating the hottest experts is right when a rank has many slots. With two or three, it can pay
to split a cold expert into small replicas (fillers). Shapes are those of `packing`.
"""

import numpy as np

from moe_core.placement.arrays import Floats, Ints

from .packing import EPSILON, deal, replicate_hottest

_STARTS = 6
_CANDIDATES = 3  # experts of each kind that may gain or lose a replica in one step
_MAX_STEPS = 12
# Slots dealt in one step of one problem's search. Fewer starts are tried as problems grow.
_WORK = 16_384


def search_replica_counts(loads_BE: Floats, num_ranks: int, num_slots: int) -> Ints:
    """[B, E]: the best counts that descent finds from a few starts."""
    batch, num_experts = loads_BE.shape
    spare = num_slots - num_experts
    num_starts = int(np.clip(_WORK // (num_slots * 6 * _CANDIDATES**2), 1, _STARTS))
    fillers = sorted({spare * start // (_STARTS + 2) for start in range(num_starts)})
    starts = [_with_fillers(loads_BE, spare, n, num_ranks) for n in fillers]
    counts, costs = _descend(np.tile(loads_BE, (len(starts), 1)), np.concatenate(starts), num_ranks)
    best = costs.reshape(-1, batch).argmin(axis=0)
    chosen: Ints = counts.reshape(-1, batch, num_experts)[best, np.arange(batch)]
    return chosen


def _with_fillers(loads_BE: Floats, spare: int, fillers: int, num_ranks: int) -> Ints:
    """Counts that give `fillers` of the spare slots to the coldest experts."""
    counts = replicate_hottest(loads_BE, spare - fillers, num_ranks)
    for _ in range(fillers):
        coldest = np.where(counts < num_ranks, loads_BE * counts, np.inf).argmin(axis=1)
        counts[np.arange(len(counts)), coldest] += 1
    return counts


def _descend(loads_BE: Floats, counts: Ints, num_ranks: int) -> tuple[Ints, Floats]:
    costs = _cost(loads_BE, counts, num_ranks)
    active = np.arange(len(counts))
    for _ in range(_MAX_STEPS):
        options = _neighbours(loads_BE[active], counts[active], num_ranks)
        option_costs = _cost(
            np.repeat(loads_BE[active], options.shape[1], axis=0),
            options.reshape(-1, counts.shape[1]),
            num_ranks,
        ).reshape(len(active), -1)
        rows, best = np.arange(len(active)), option_costs.argmin(axis=1)
        better = option_costs[rows, best] < costs[active] - EPSILON
        if not len(active := active[better]):
            break
        counts[active] = options[rows, best][better]
        costs[active] = option_costs[rows, best][better]
    return counts, costs


def _cost(loads_BE: Floats, counts_BE: Ints, num_ranks: int) -> Floats:
    """A soft peak: unlike the peak itself, it falls when one of several busiest ranks is eased."""
    totals = deal(loads_BE, counts_BE, num_ranks)[1]
    peak = totals.max(axis=1)
    cost: Floats = peak + 0.25 * ((totals / peak[:, None]) ** 16).mean(axis=1) * (peak - 1)
    return cost


def _neighbours(loads_BE: Floats, counts_BE: Ints, num_ranks: int) -> Ints:
    """[B, options, E]: promising ways to pass one replica from an expert to another."""
    rows = np.arange(len(counts_BE))[:, None]
    can_gain, can_lose = counts_BE < num_ranks, counts_BE > 1
    grid, totals = deal(loads_BE, counts_BE, num_ranks)
    pressure = np.zeros(loads_BE.shape)  # the load of the busiest rank that holds an expert
    np.maximum.at(pressure, (rows[:, :, None], grid), totals[:, :, None])

    def least(keys: Floats, allowed: np.typing.NDArray[np.bool_]) -> Ints:
        return np.argsort(np.where(allowed, keys, np.inf), axis=1, kind="stable")[:, :_CANDIDATES]

    shares = loads_BE / counts_BE
    gainers = np.hstack([least(key, can_gain) for key in (-shares, shares, -pressure)])
    merged = loads_BE / np.maximum(counts_BE - 1, 1)
    losers = np.hstack([least(key, can_lose) for key in (merged, pressure + merged - shares)])
    gainer, loser = np.repeat(gainers, losers.shape[1], axis=1), np.tile(losers, gainers.shape[1])
    step = can_gain[rows, gainer] & can_lose[rows, loser]
    options = np.repeat(counts_BE[:, None], gainer.shape[1], axis=1)
    options[rows, np.arange(gainer.shape[1]), gainer] += step
    options[rows, np.arange(gainer.shape[1]), loser] -= step
    return options
