import itertools

import numpy as np
import pytest
import torch

from moe_core.eplb import plan_placement, rebalance_experts
from moe_core.eplb.metrics import balance, moved_share, rank_loads


def skewed(layers, experts, seed=0, sigma=0.7):
    return (np.random.default_rng(seed).lognormal(0, sigma, (layers, experts)) * 1000).round()


def drifted(loads, sigma, seed=1):
    return loads * np.random.default_rng(seed).lognormal(0, sigma, loads.shape)


def by_rank(plan, ranks):
    return torch.as_tensor(plan).view(ranks, -1).tolist()


def peak(loads, plan, ranks):
    plan = torch.as_tensor(plan).tolist()
    return max(sum(loads[e] / plan.count(e) for e in rank) for rank in by_rank(plan, ranks))


def mean_balance(loads, plans, ranks):
    pairs = zip(loads, plans, strict=True)
    return np.mean([sum(row) / ranks / peak(row, plan, ranks) for row, plan in pairs])


def greedy_plan(loads, slots, ranks):
    """The usual two steps: replicate the hottest, then put the heaviest on the lightest rank."""
    counts = [1] * len(loads)
    for _ in range(slots - len(loads)):
        counts[max(range(len(loads)), key=lambda e: loads[e] / counts[e])] += 1
    packs = [[] for _ in range(ranks)]
    for e in sorted(range(len(loads)), key=lambda e: -loads[e] / counts[e]):
        for _ in range(counts[e]):
            open_packs = (pack for pack in packs if len(pack) < slots // ranks)
            min(open_packs, key=lambda p: sum(loads[x] / counts[x] for x in p)).append(e)
    return sum(packs, [])  # noqa: RUF017


def assert_sound(plans, experts, ranks):
    for plan in plans:
        assert set(plan.tolist()) == set(range(experts))
        for rank in by_rank(plan, ranks):
            assert len(set(rank)) == min(len(rank), experts)


def assert_kept_in_place(old, new, ranks):
    for before, after in zip(old, new, strict=True):
        for was, now in zip(by_rank(before, ranks), by_rank(after, ranks), strict=True):
            for expert in set(was) & set(now):
                assert any(a == b == expert for a, b in zip(was, now, strict=True))


def test_two_replicas_never_share_a_rank():
    plan = plan_placement([[90, 10, 10, 10]], 6, 2)
    assert_sound(plan, 4, 2)
    assert peak([90, 10, 10, 10], plan[0], 2) == 60


def test_zero_load_is_placed_soundly_and_moves_nothing():
    assert_sound(plan_placement([[0, 0, 0, 0]], 6, 2), 4, 2)
    current = [[3, 0, 1, 2, 0, 3], [0, 1, 2, 1, 2, 3]]
    plan = plan_placement([[0, 0, 0, 0], [90, 1, 1, 1]], 6, 2, current=current).tolist()
    assert plan[0] == current[0]
    assert plan[1].count(0) == 2


@pytest.mark.parametrize("seed", range(3))
def test_replica_counts_are_chosen_with_the_places(seed):
    """The greedy rule gives 232 here. The best of all 6,435 counts gives 560 / 3 + 10."""
    loads = np.random.default_rng(seed).permutation([600, 560, 120, 120, 20, 10, 10, 10])
    plan = plan_placement([loads], 16, 8)
    assert_sound(plan, 8, 8)
    assert peak(loads, plan[0], 8) == pytest.approx(560 / 3 + 10)


def test_small_plans_are_near_the_best_possible():
    ranks = list(itertools.combinations(range(5), 2))
    every = [sum(c, ()) for c in itertools.combinations_with_replacement(ranks, 4)]
    every = [plan for plan in every if len(set(plan)) == 5]
    loads = skewed(8, 5, sigma=1.0)
    for row, plan in zip(loads, plan_placement(loads, 8, 4), strict=True):
        assert peak(row, plan, 4) <= 1.06 * min(peak(row, other, 4) for other in every)


@pytest.mark.parametrize(("ranks", "width", "least"), [(4, 9, 0.998), (8, 5, 0.99), (16, 3, 0.96)])
def test_plans_and_replans_beat_the_greedy_rule(ranks, width, least):
    slots, loads = ranks * width, skewed(24, 32)
    plans = plan_placement(loads, slots, ranks)
    assert mean_balance(loads, plans, ranks) >= least

    later = drifted(loads, 0.15)
    replans = plan_placement(later, slots, ranks, current=plans)
    greedy = [greedy_plan(row, slots, ranks) for row in later]
    assert mean_balance(later, replans, ranks) >= mean_balance(later, greedy, ranks)
    assert moved_share(plans.numpy(), replans.numpy(), ranks).mean() <= 0.2
    assert_kept_in_place(plans, replans, ranks)
    assert plan_placement(later, slots, ranks, current=replans).equal(replans)


def test_a_small_gain_moves_nothing():
    loads = skewed(12, 32)
    plans = plan_placement(loads, 40, 8)
    assert plan_placement(drifted(loads, 0.003), 40, 8, current=plans).equal(plans)


@pytest.mark.parametrize("seed", range(60))
def test_any_shape_from_any_current_placement(seed):
    rng = np.random.default_rng(seed)
    nodes, groups_per_node, group_size, node_ranks = map(int, rng.integers(1, 4, 4))
    groups, ranks = nodes * groups_per_node, nodes * node_ranks
    experts = groups * group_size
    slots = ranks * (-(-experts // ranks) + int(rng.integers(0, 4)))
    loads = skewed(3, experts, seed, 1.5) * (rng.random((3, experts)) < 0.7) * 10.0 ** (seed - 30)
    loads[:, 0] += loads.max() / 100 or 1
    spare = rng.integers(0, experts, (3, slots - experts))
    current = rng.permuted(np.hstack([np.tile(np.arange(experts), (3, 1)), spare]), axis=1)
    options = {"num_groups": groups, "num_nodes": nodes} if seed % 2 else {}
    untouched = loads.copy(), current.copy()

    fresh = plan_placement(loads, slots, ranks, **options)
    again = plan_placement(loads, slots, ranks, current=current, **options)
    assert np.array_equal(loads, untouched[0]) and np.array_equal(current, untouched[1])
    assert fresh.equal(plan_placement(torch.tensor(loads), slots, ranks, **options))
    assert_kept_in_place(current, again, ranks)
    changed = [new for new, old in zip(again, current, strict=True) if new.tolist() != list(old)]
    for plan in [*fresh, *changed]:
        assert set(plan.tolist()) == set(range(experts))
        reach = experts // nodes if options else experts
        assert all(len(set(rank)) == min(len(rank), reach) for rank in by_rank(plan, ranks))
    for row, old, new, best in zip(loads, current, again, fresh, strict=True):
        if options:
            for plan in (new, best):
                on_nodes = [set(node) for node in by_rank(plan // group_size, nodes)]
                assert sum(map(len, on_nodes)) == groups
        else:
            assert peak(row, new, ranks) <= min(peak(row, old, ranks), 1.2 * peak(row, best, ranks))


def test_groups_change_node_only_for_a_real_gain():
    options = {"num_groups": 4, "num_nodes": 2}
    current = [[0, 1, 2, 3, 4, 5, 6, 7]]
    within = plan_placement([[9, 9, 1, 1, 5, 5, 5, 5]], 8, 4, current=current, **options)[0]
    assert sorted(within[:4].tolist()) == [0, 1, 2, 3]
    assert within[4:].tolist() == [4, 5, 6, 7]
    assert peak([9, 9, 1, 1, 5, 5, 5, 5], within, 4) == 10
    across = plan_placement([[9, 9, 9, 9, 1, 1, 1, 1]], 8, 4, current=current, **options)[0]
    assert peak([9, 9, 9, 9, 1, 1, 1, 1], across, 4) == 10


@pytest.mark.parametrize("groups", [4, 3])
def test_rebalance_experts_gives_three_consistent_maps(groups):
    weight = torch.tensor(skewed(3, 12)).int()
    with torch.device("meta"):  # engines set a default device
        experts, slots, counts = rebalance_experts(weight, 16, groups, 2, 8)
    assert experts.dtype == slots.dtype == counts.dtype == torch.int64
    assert slots.shape == (3, 12, counts.max())
    for layer, expert in itertools.product(range(3), range(12)):
        own = [s for s in range(16) if experts[layer, s] == expert]
        assert counts[layer, expert] == len(own) > 0
        assert slots[layer, expert].tolist() == own + [-1] * (slots.shape[2] - len(own))


def test_balance_is_over_ranks_not_layers():
    totals = rank_loads(np.array([[10.0, 30.0]] * 3), np.array([[0, 1]] * 3), 2)
    assert balance(totals).tolist() == pytest.approx([2 / 3] * 3)
    assert balance(np.zeros((1, 2))).tolist() == [1]
    assert rank_loads(np.array([[1.0, 2, 4]]), np.array([[0, 1, 2, -1]]), 2).tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loads": [1, 2, 3, 4]}, r"shape \[layers, experts\]"),
        ({"loads": [[1, 2, -3, 4]]}, "not negative"),
        ({"loads": [[1, 2, float("nan"), 4]]}, "finite"),
        ({"num_slots": 2}, "2 slots cannot hold 4 experts"),
        ({"num_slots": 5}, "next number that does is 6"),
        ({"num_slots": 10**9}, "num_slots must be from"),
        ({"num_ranks": 0}, "num_ranks must be from"),
        ({"current": [[0, 1, 2, 2, 2, 2]]}, "layer 0: no slot holds expert 3"),
        ({"current": [[0, 1, 2, 3, 4, 0]]}, "expert 4 is not in"),
        ({"current": [[0, 1, 2, 3]]}, r"expected \[1, 6\]"),
        ({"num_groups": 3}, "4 experts do not divide into 3 groups"),
        ({"num_nodes": 4}, "2 ranks do not divide among 4 nodes"),
        ({"num_ranks": 3, "num_groups": 2, "num_nodes": 3}, "2 groups do not divide among 3"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        plan_placement(**{"loads": [[1, 2, 3, 4]], "num_slots": 6, "num_ranks": 2} | changes)
