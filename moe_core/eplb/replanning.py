"""Reaching a good placement from the current one with few moves. Shapes are those of `packing`."""

import numpy as np

from moe_core.placement.arrays import Floats, Ints

from .packing import (
    count_replicas,
    heaviest_first,
    held_experts,
    peaks,
    replicate_hottest,
    swap_until,
)

VACANT = -1
# A placement stays as it is unless its peak can fall by this share.
MIN_GAIN = 0.01
# Moving stops this share of the way from plain greedy packing to the best plan found, but no
# further from the best than _MAX_SLACK. The last percent of balance costs the most moves, and
# is lost in the noise of the next batch.
_EFFORT = 0.05
_MAX_SLACK = 0.08


def good_enough_peak(loads_BE: Floats, best: Ints) -> Floats:
    """The peak at which replanning stops, given the best grid found from scratch."""
    best_peak = peaks(loads_BE, best)
    slack = (_greedy_peak(loads_BE, *best.shape[1:]) / best_peak - 1) * (1 - _EFFORT)
    return best_peak * (1 + np.clip(slack, 0, _MAX_SLACK))


def replan(loads_BE: Floats, current: Ints, best: Ints, goal_B: Floats) -> Ints:
    """A grid near `current`, which may have vacant slots, repeats and absent experts."""
    num_experts = loads_BE.shape[1]
    wanted = count_replicas(best, num_experts)
    recounted = np.stack([_recount(*args) for args in zip(loads_BE, current, wanted, strict=True)])
    # Swaps alone often get there with fewer moves than new replica counts do.
    held = held_experts(current, num_experts + 1)[:, :, :-1]  # the last column takes VACANT
    is_valid = (held.sum(axis=(1, 2)) == current[0].size) & (held.sum(axis=1) > 0).all(axis=1)
    kept = np.where(is_valid[:, None, None], current, recounted)

    options = np.stack(
        [swap_until(loads_BE, start, goal_B) for start in (kept, recounted)] + [best]
    )
    shortfall = np.stack([peaks(loads_BE, option) / goal_B - 1 for option in options]).clip(0)
    moved = np.stack([(~np.take_along_axis(held, o, axis=2)).mean(axis=(1, 2)) for o in options])
    # Moving a tenth of the slots is worth MIN_GAIN.
    choice = (shortfall + 10 * MIN_GAIN * moved).argmin(axis=0)
    grid: Ints = options[choice, np.arange(len(current))]
    return grid


def keep_slots(current: Ints, new: Ints) -> Ints:
    """Reorder each rank of `new` so that an expert which stays there stays in its slot."""
    matches = current[..., :, None] == new[..., None, :]  # [B, R, current slot, new slot]
    # Where an expert is repeated, its nth slot in one is paired with its nth slot in the other.
    matches &= matches.cumsum(axis=-2) == matches.cumsum(axis=-1)
    slots = np.argsort(~matches.any(axis=-1), axis=-1, kind="stable")
    stays_in = np.where(matches.any(axis=-2), matches.argmax(axis=-2), new.shape[-1])
    experts = np.take_along_axis(new, np.argsort(stays_in, axis=-1, kind="stable"), axis=-1)
    result = np.empty_like(new)
    np.put_along_axis(result, slots, experts, axis=-1)
    return result


def _greedy_peak(loads_BE: Floats, num_ranks: int, width: int) -> Floats:
    """The peak if each replica, heaviest first, went to the lightest rank with a free slot."""
    counts = replicate_hottest(loads_BE, num_ranks * width - loads_BE.shape[1], num_ranks)
    rows = np.arange(len(counts))
    totals, filled = np.zeros((2, len(counts), num_ranks))
    for shares in heaviest_first(loads_BE, counts)[1].T:
        rank = np.where(filled < width, totals, np.inf).argmin(axis=1)
        totals[rows, rank] += shares
        filled[rows, rank] += 1
    peak: Floats = totals.max(axis=1)
    return peak


def _recount(loads_E: Floats, current_RL: Ints, counts_E: Ints) -> Ints:
    """One problem's grid with these replica counts, changing as few slots as it can."""
    grid = current_RL.copy()
    is_repeat = np.tril(grid[:, :, None] == grid[:, None, :], k=-1).any(axis=2)
    grid[is_repeat] = VACANT
    shares = np.append(loads_E / counts_E, 0.0)  # VACANT indexes the zero
    surplus = np.bincount(grid[grid != VACANT], minlength=len(counts_E)) - counts_E

    for expert in np.repeat(np.arange(len(surplus)), surplus.clip(0)):
        ranks, slots = np.nonzero(grid == expert)
        busiest = shares[grid[ranks]].sum(axis=1).argmax()
        grid[ranks[busiest], slots[busiest]] = VACANT
    lacking = np.repeat(np.arange(len(surplus)), (-surplus).clip(0))
    for expert in lacking[np.argsort(-shares[lacking], kind="stable")]:
        totals, has_room = shares[grid].sum(axis=1), (grid == VACANT).any(axis=1)
        eligible = np.flatnonzero(~(grid == expert).any(axis=1))
        rank = eligible[np.lexsort((totals[eligible], ~has_room[eligible]))[0]]
        if not has_room[rank]:
            # Every rank with room has this expert already: one of them takes over another.
            roomy = has_room.argmax()
            slot = np.isin(grid[rank], grid[roomy]).argmin()
            grid[roomy, grid[roomy].argmin()], grid[rank, slot] = grid[rank, slot], VACANT
        grid[rank, grid[rank].argmin()] = expert
    return grid
