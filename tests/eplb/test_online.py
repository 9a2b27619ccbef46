"""When live loads are worth a new plan."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from moe_core import Mapping
from moe_core.comm.ranks import Ranks
from moe_core.eplb import MoeLoadBalancerConfig, plan_placement
from moe_core.eplb.channel import Channel
from moe_core.eplb.online import OnlinePlanner
from moe_core.placement.initial import initial_placement


@pytest.mark.parametrize(("experts", "ranks", "pairs"), [(256, 32, 256), (32, 8, 64), (32, 2, 8)])
def test_sampling_noise_moves_nothing_and_a_hot_expert_does(experts, ranks, pairs):
    config = MoeLoadBalancerConfig(experts + ranks)
    layer = SimpleNamespace(
        placement=initial_placement(config, 0, experts, ranks),
        mapping=Mapping(ranks, tp_size=ranks, moe_ep_size=ranks),
        num_experts=experts,
        layer=SimpleNamespace(layer_idx=0),
    )
    planner, rng = OnlinePlanner(plan_placement), np.random.default_rng(0)
    channel = Channel(Ranks(Mapping()), timeout=1)

    def stays(odds):
        window = 0.95 ** np.arange(60) @ rng.multinomial(pairs, odds / odds.sum(), size=60)
        return planner.choose([layer], torch.tensor(window), channel) == [layer.placement]

    odds = np.ones(experts)
    assert all(stays(odds) for _ in range(30))
    odds[2] = experts
    assert not stays(odds)
