"""Whatever goes wrong on one rank is an error on all, after which the ranks are still in step."""

import copy
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from moe_core import Mapping, QuantConfig, SwigluActivation
from moe_core.routing import DefaultMoeRoutingMethod, MiniMaxM2MoeRoutingMethod
from moe_core.testing.ranks import RankFailure, RankPool
from tests.support.layers import E, H, K, assert_close, build, randn, random_weights, routed_loop
from tests.support.ranks import STRATEGIES, mapping, own_tokens

BUILT_DIFFERENTLY = {
    "unit: rank 0 has CpuFusedMoE, rank 1 has VanillaMoE": lambda: {"unit": "VANILLA"},
    "strategy: rank 0 has SHARED_MEMORY": lambda: {"communication_method": "ALLGATHER"},
    "hidden_size: rank 0 has 24, rank 1 has 8": lambda: {"weights": random_weights(hidden=8)},
    "weight_format": lambda: {"override_quant_config": QuantConfig("FP8")},
    "dtype": lambda: {"dtype": torch.float16},
    "activation": lambda: {"activation": SwigluActivation(7)},
    "routing_method": lambda: {"routing": DefaultMoeRoutingMethod(K)},
    "routing_method tensors": lambda: {"routing": MiniMaxM2MoeRoutingMethod(K, E, randn(E))},
    "layer_idx": lambda: {"layer_idx": 3},
    "moe_ep_size": lambda: {"config": {"mapping": mapping(1)}},
    "moe_max_num_tokens": lambda: {"config": {"mapping": mapping(), "moe_max_num_tokens": 4}},
    "unknown moe_backend": lambda: {"unit": "MISSING"},
    "MarlinFusedMoE refused": lambda: {"unit": "MARLIN"},
    "unknown communication_method": lambda: {"communication_method": "PIGEON"},
    "pass reduce_results=True": lambda: {"config": {"mapping": mapping(dp=False)}},
    "this process is number 1": lambda: {"config": {"mapping": Mapping(2, 0, tp_size=2)}},
}


def build_differently(message):
    options = {"config": {"mapping": mapping()}}
    with pytest.raises(ValueError, match=message):
        build(**options | (BUILT_DIFFERENTLY[message]() if dist.get_rank() == 1 else {}))


@pytest.mark.parametrize("message", BUILT_DIFFERENTLY)
def test_all_raise_when_one_builds_differently(ranks, message):
    ranks(2).run(build_differently, message)


def load_badly():
    weights = random_weights()
    moe = build(weights, config={"mapping": mapping()})
    other = random_weights(seed=1)
    del other["5.w2.weight"]  # only the last rank's
    with pytest.raises(ValueError, match=r"missing tensor 5\.w2\.weight"):
        moe.load_weights(other)
    with pytest.raises(TypeError, match="spans ranks"):
        copy.deepcopy(moe)
    x, logits = own_tokens([4, 4, 4])
    assert_close(moe(x, logits), routed_loop(weights, x, logits))


def test_a_load_that_fails_on_one_rank_fails_on_all(ranks):
    ranks(3).run(load_badly)


COUNTS = [1, 9, 0]
CALLED_DIFFERENTLY = {
    "x has 9 tokens on rank 1": lambda m, x, z: m(x, z, all_rank_num_tokens=[1, 8, 0]),
    "differ in all_rank_num_tokens": lambda m, x, z: m(x, z, all_rank_num_tokens=[2, 9, 0]),
    "for 3 ranks": lambda m, x, z: m(x, z, all_rank_num_tokens=[9]),
    "hidden size is 24": lambda m, x, z: m(x[:, 1:], z),
    "differ in use_dp_padding": lambda m, x, z: m(x, z, use_dp_padding=True),
    "differ in forward_unfinalized": lambda m, x, z: m.forward_unfinalized(x, z),
    "differ in experts per token": lambda m, x, z: m.forward_routed(x, z.long().abs(), z),
}


def call_differently(message, method):
    config = {"mapping": mapping(), "moe_max_num_tokens": 2}
    moe = build(config=config, communication_method=method)
    x, logits = own_tokens(COUNTS)
    with pytest.raises(ValueError, match=message):
        if dist.get_rank() == 1:
            CALLED_DIFFERENTLY[message](moe, x, logits)
        else:
            moe(x, logits, all_rank_num_tokens=COUNTS)
    assert_close(moe(x, logits), routed_loop(random_weights(), x, logits))


@pytest.mark.parametrize("method", STRATEGIES)
@pytest.mark.parametrize("message", CALLED_DIFFERENTLY)
def test_all_raise_when_one_calls_differently(ranks, message, method):
    ranks(3).run(call_differently, message, method)


def same_wrong_counts():
    moe, rank = build(config={"mapping": mapping()}), dist.get_rank()
    x, logits = own_tokens([2, 3])
    with pytest.raises(ValueError, match="all_rank_num_tokens"):
        moe(x, logits, all_rank_num_tokens=[2, 4] if rank == 0 else None)
    other = build(config={"mapping": mapping()})
    with pytest.raises(ValueError, match="differ in the layer that they call"):
        (moe, other)[rank](x, logits)
    replicated = build(config={"mapping": mapping(dp=False)}, reduce_results=True)
    with pytest.raises(ValueError, match="differ in number of tokens"):
        replicated(x, logits)


def test_counts_are_held_to_what_the_ranks_really_have(ranks):
    ranks(2).run(same_wrong_counts)


def forget_attention_dp():
    moe = build(config={"mapping": mapping(dp=False)}, reduce_results=True)
    x, logits, own = randn(9, H), randn(9, E), randn(9, H, seed=1 + dist.get_rank())
    for prompt in (own[:1], own, torch.cat((x[:1], own[1:]))):
        with pytest.raises(ValueError, match=r"different tokens.*enable_attention_dp"):
            moe(prompt, logits[: len(prompt)])
    expected = routed_loop(random_weights(), x, logits)
    assert_close(moe(x * (1 + 2**-23 * dist.get_rank()), logits), expected)
    assert_close(moe(torch.cat((own[:1], x[1:])), logits)[1:], expected[1:])
    assert not moe.forward_routed(own, torch.full((9, K), -1), torch.ones(9, K)).any()


def test_ranks_that_should_share_tokens_notice_other_ones(ranks):
    ranks(2).run(forget_attention_dp)


def load_on_one_rank_only():
    moe = build(config={"mapping": mapping()})
    with pytest.raises(ValueError, match="rank 0 is loading weights, rank 1 is building the layer"):
        if dist.get_rank() == 0:
            moe.load_weights(random_weights())
        else:
            build(config={"mapping": mapping()})


def test_ranks_at_different_collectives_say_where_each_is(ranks):
    ranks(2).run(load_on_one_rank_only)


def outlive_a_peer(method):
    moe = build(config={"mapping": mapping()}, communication_method=method)
    if dist.get_rank() == 0:
        os._exit(0)
    moe(randn(2, H), randn(2, E))


@pytest.mark.parametrize(
    ("method", "error"), [("ALLTOALL", "RuntimeError"), ("SHARED_MEMORY", "rank 0 has exited")]
)
def test_a_dead_rank_gives_the_others_an_error(method, error):
    with (
        RankPool(2) as pool,
        pytest.raises(RankFailure, match=f"(?s)rank 0: the process died.*rank 1.*{error}"),
    ):
        pool.run(outlive_a_peer, method)


def stage_timeout():
    group = dist.new_group(timeout=timedelta(seconds=77))
    layout = Mapping(
        4, dist.get_rank(), tp_size=2, pp_size=2, enable_attention_dp=True, group=group
    )
    stage = build(config={"mapping": layout}).group
    return stage._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def test_a_stage_inherits_its_groups_timeout(ranks):
    assert ranks(4).run(stage_timeout) == [77] * 4


def test_ranks_need_torch_distributed():
    with pytest.raises(RuntimeError, match="torchrun"):
        build(config={"mapping": Mapping(2, 0, tp_size=2)}, reduce_results=True)
