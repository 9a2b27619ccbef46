"""Growing and shrinking the ranks."""

import pytest
import torch
import torch.distributed as dist

from moe_core import ModelConfig, create_moe
from moe_core.eplb import MoeLoadBalancer, MoeLoadBalancerConfig, transfer_experts
from moe_core.routing import RenormalizeMoeRoutingMethod
from moe_core.testing.ranks import RankPool
from tests.eplb import support as s
from tests.support.layers import H, I, K


def unloaded(layers=2, slots=None, width=I, **layout):
    balancer = slots and MoeLoadBalancerConfig(slots)
    config = ModelConfig(mapping=s.mapping(**layout), moe_load_balancer=balancer)
    sizes = (s.EXPERTS, H, width, torch.float32)
    options = {"model_config": config, "bias": True, "reduce_results": True}
    return torch.nn.ModuleList(
        create_moe(RenormalizeMoeRoutingMethod(K), *sizes, layer_idx=i, **options)
        for i in range(layers)
    )


def _grow_and_shrink():
    first, last = dist.new_group([0, 1]), dist.new_group([1, 3])
    old = None
    if s.rank() < 2:
        old = s.model(2, group=first)
        with MoeLoadBalancer(old) as balancer:
            balancer.apply_placement({1: [5, 4, 3, 3, 2, 1, 0, 5]})
    for layout in ({"slots": 12}, {}, {"tp": 4}, {"tp": 2, "slots": 8}):
        new = unloaded(**layout)
        transfer_experts(old, new)
        s.check(new)
        old = new
    new = unloaded(group=last) if s.rank() in (1, 3) else None
    transfer_experts(old, new)
    s.check(old)
    s.check(new or [])
    for group in (first, last):
        dist.destroy_process_group(group)


def test_ranks_join_change_layout_and_leave(ranks):
    ranks(4).run(_grow_and_shrink)


def _refusals():
    old = s.model(1)
    with pytest.raises(ValueError, match="layer 0 differs in intermediate_size"):
        transfer_experts(old, unloaded(1, width=2 * I))
    with pytest.raises(ValueError, match="layer 1: the group does not hold all of expert 0"):
        transfer_experts(old, unloaded(2))
    with pytest.raises(ValueError, match="does not hold all of expert 4"):
        transfer_experts(old if s.rank() == 0 else None, unloaded(1))
    with pytest.raises(ValueError, match="has no weights"):
        transfer_experts(unloaded(1), unloaded(1))
    s.check(old)


def test_what_cannot_be_transferred_is_refused_on_every_rank(ranks):
    ranks(2).run(_refusals)


def _join_a_new_world(folder):
    own = s.rank()

    def enter_world(size):
        if dist.is_initialized():
            dist.destroy_process_group()
        if own < size:
            store = dist.FileStore(f"{folder}/{size}", size)
            dist.init_process_group("gloo", store=store, rank=own, world_size=size)

    enter_world(2)
    old = s.model(2) if own < 2 else None
    enter_world(3)
    new = unloaded(slots=9)
    transfer_experts(old, new)
    s.check(new)


@pytest.mark.slow
def test_a_process_from_outside_the_old_world_joins(tmp_path):
    with RankPool(3) as pool:
        pool.run(_join_a_new_world, tmp_path)
