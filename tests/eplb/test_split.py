import math

import numpy as np
import pytest
from scipy.optimize import linprog

from moe_core.eplb import plan_placement, split_tokens


def least_peak(counts, placement, ranks):
    """A linear program over each slot's tokens and the peak."""
    slots = np.arange(len(placement))
    on_rank = slots // (len(slots) // ranks) == np.arange(ranks)[:, None]
    of_expert = placement == np.arange(len(counts))[:, None]
    return linprog(
        np.append(np.zeros(len(slots)), 1),
        A_ub=np.hstack([on_rank, -np.ones((ranks, 1))]),
        b_ub=np.zeros(ranks),
        A_eq=np.hstack([of_expert, np.zeros((len(counts), 1))]),
        b_eq=counts,
    ).fun


@pytest.mark.parametrize(
    ("experts", "ranks", "width"),
    [(1, 3, 1), (5, 1, 7), (8, 4, 2), (8, 8, 2), (32, 16, 3), (32, 8, 12), (256, 32, 9)],
)
@pytest.mark.parametrize("tokens", [0, 5, 20_000])
def test_the_split_is_the_linear_programs_optimum_rounded_up(experts, ranks, width, tokens):
    rng = np.random.default_rng(experts + tokens)
    for _ in range(4):
        odds = rng.dirichlet(np.full(experts, 0.7))
        counts = rng.multinomial(tokens, odds)
        spare = rng.choice(experts, ranks * width - experts, p=odds)
        placement = rng.permutation(np.append(np.arange(experts), spare))
        split = split_tokens(counts, placement, ranks).numpy()
        assert split.min() >= 0
        assert np.bincount(placement, split).tolist() == counts.tolist()
        best = math.ceil(least_peak(counts, placement, ranks) - 1e-6)
        assert split.reshape(ranks, -1).sum(axis=1).max() == best


def test_a_plans_replicas_absorb_the_next_batchs_noise():
    rng = np.random.default_rng(0)
    loads = rng.lognormal(0, 0.6, (24, 32)) * 64
    batches = rng.poisson(loads * rng.lognormal(0, 0.2, loads.shape))
    balances = []
    for counts, plan in zip(batches, plan_placement(loads, 40, 8), strict=True):
        totals = split_tokens(counts, plan, 8).view(8, 5).sum(dim=1).double()
        balances.append(totals.mean() / totals.max())
    assert np.mean(balances) > 0.97


@pytest.mark.parametrize(
    ("counts", "placement", "message"),
    [
        ([1.5, 1], [0, 1], "whole numbers"),
        ([-1, 1], [0, 1], "not negative"),
        ([1, 1], [0, 0], "no slot holds expert 1"),
        ([1, 1], [0, 1, 1], "3 slots do not divide among 2 ranks"),
        ([1, 1], [0.0, 1.0], "integer expert ids"),
    ],
)
def test_bad_arguments_are_named(counts, placement, message):
    with pytest.raises(ValueError, match=message):
        split_tokens(counts, placement, 2)
