"""How good a placement is. Loads are [layers, E], and placements [layers, S]."""

import numpy as np

from moe_core.placement.arrays import Floats, Ints

from .packing import held_experts, slot_loads


def rank_loads(loads: Floats, placement: Ints, num_ranks: int) -> Floats:
    """[layers, ranks], with each expert's load split evenly over its replicas."""
    placement = np.where(placement < 0, loads.shape[1], placement)  # an empty slot has no load
    loads = np.hstack([loads, np.zeros((len(loads), 1))])
    totals: Floats = slot_loads(loads, placement.reshape(len(placement), num_ranks, -1)).sum(axis=2)
    return totals


def balance(loads_by_rank: Floats) -> Floats:
    """Mean rank load over highest rank load, for each layer; 1 where there is no load."""
    mean, peak = loads_by_rank.mean(axis=-1), loads_by_rank.max(axis=-1)
    ratio: Floats = np.divide(mean, peak, out=np.ones_like(mean, dtype=np.float64), where=peak > 0)
    return ratio


def moved_share(old: Ints, new: Ints, num_ranks: int) -> Floats:
    """For each layer, the share of slots that need an expert which their rank did not hold."""
    held = held_experts(old.reshape(len(old), num_ranks, -1), int(old.max()) + 1)
    stays = np.take_along_axis(held, new.reshape(len(new), num_ranks, -1), axis=2)
    share: Floats = 1 - stays.mean(axis=(1, 2))
    return share
