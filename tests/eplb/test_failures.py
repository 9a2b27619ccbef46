"""Slow, failing and stalled transfers, and loading or saving while one is under way."""

import threading
import time
from unittest import mock

import pytest
import torch.distributed as dist

from moe_core import MoERankError
from moe_core.eplb import MoeLoadBalancer
from moe_core.eplb.channel import Channel
from tests.eplb import support as s

HOT = [1, 2]  # both start on rank 0 alone


def before_each_copy(action, on_rank=1):
    exchange = Channel.exchange

    def hindered(channel, messages):
        if channel.rank == on_rank:
            action()
        exchange(channel, messages)

    return mock.patch.object(Channel, "exchange", hindered)


def fail():
    raise OSError("the link is down")


def step_until(done, layers, balancer):
    """Rank 0 has no tokens. Gives the placement after each step."""
    history = []
    while not done():
        assert len(history) < 5000
        s.check(layers, HOT, tokens=12 * s.rank())
        balancer.step()
        history.append(layers[0].placement)
    return history


def _slow_copy():
    layers, release = s.model(updates=1), threading.Event()
    start = layers[0].placement
    with before_each_copy(release.wait), MoeLoadBalancer(layers, interval=2) as balancer:
        held = step_until(lambda: balancer.report().steps == 8, layers, balancer)
        assert held == [start] * 8
        threading.Timer(0.2, release.set).start()
        history = step_until(lambda: layers[0].placement != start, layers, balancer)
    s.check(layers)
    return history


def test_steps_go_on_during_a_slow_copy_and_all_ranks_switch_at_the_same_one(ranks):
    first, second = ranks(2).run(_slow_copy)
    assert first == second


def _failed_copy(on_rank):
    layers = s.model(updates=1)
    start = layers[0].placement
    with MoeLoadBalancer(layers, timeout=30) as balancer:
        with before_each_copy(fail, on_rank), mock.patch("logging.Logger.warning") as warning:
            history = step_until(lambda: balancer.report().failed_rounds, layers, balancer)
            assert history == [start] * len(history)
            assert f"rank {on_rank}: OSError: the link is down" in warning.call_args.args[1]
            with pytest.raises(MoERankError, match=r"layer 0 failed.*the link is down"):
                balancer.apply_placement({0: start[::-1]})
        assert layers[0].placement == start
        s.check(layers)
        step_until(lambda: layers[0].placement != start, layers, balancer)
    s.check(layers)


@pytest.mark.parametrize("on_rank", [0, 1])
def test_a_failed_copy_leaves_the_old_placement_and_is_tried_again(ranks, on_rank):
    ranks(2).run(_failed_copy, on_rank)


def _stalled_copy():
    layers, release = s.model(updates=1), threading.Event()
    start = layers[0].placement
    with before_each_copy(release.wait), MoeLoadBalancer(layers, timeout=1) as balancer:
        with pytest.raises(MoERankError, match=r"stalled.*no end after 1 s"):
            for _ in range(100):
                s.check(layers, HOT)
                balancer.step()
                time.sleep(0.1)
        release.set()
        assert layers[0].placement == start
        s.check(layers)
        return balancer.report().steps


def test_a_stall_raises_on_every_rank_at_the_same_step(ranks):
    first, second = ranks(2).run(_stalled_copy)
    assert first == second


def _bad_policy():
    layers = s.model(updates=1)
    start = layers[0].placement
    with MoeLoadBalancer(layers, policy=lambda *_, current: current * 0) as balancer:
        history = step_until(lambda: balancer.report().failed_rounds, layers, balancer)
        for _ in range(30):
            balancer.step()
            balancer.wait()
        assert balancer.report().failed_rounds <= 5  # after 2, 4, 8 and 16 more steps
    assert history == [start] * len(history)


def test_a_policy_that_drops_an_expert_is_not_obeyed(ranks):
    ranks(2).run(_bad_policy)


def _disagree():
    layers = s.model(slots=6)
    with MoeLoadBalancer(layers) as balancer:
        with pytest.raises(MoERankError, match=r"disagree.*layer 0"):
            balancer.apply_placement({0: [5, 4, 3, 2, s.rank(), 1 - s.rank()]})
        with pytest.raises(ValueError, match="no slot for expert 0"):
            balancer.apply_placement({0: [5, 4, 3, 2, 1, s.rank()]})
    with pytest.raises(MoERankError, match="decay"):
        MoeLoadBalancer(layers, decay=s.rank())
    s.check(layers)


def test_ranks_that_disagree_all_raise(ranks):
    ranks(2).run(_disagree)


def _save_and_reload_during_a_move():
    layers, copying, release = s.model(updates=1), threading.Event(), threading.Event()
    moe, start = layers[0], layers[0].placement

    def whole_state():
        shards = [None, None]
        dist.all_gather_object(shards, moe.state_dict())
        return shards[0] | shards[1]

    def assert_holds(seed):
        state = whole_state()
        assert all(state[key].equal(value) for key, value in s.weights_of(0, seed).items())

    def hold():
        copying.set()
        release.wait()

    with before_each_copy(hold), MoeLoadBalancer(layers) as balancer:
        s.check(layers, HOT)
        balancer.step()
        assert s.rank() == 0 or copying.wait(60)
        assert_holds(seed=0)
        moe.load_weights(s.weights_of(0, seed=1))
        release.set()
        balancer.wait()
        assert moe.placement == start
        s.check(layers, HOT, seed=1)

        balancer.step()
        balancer.wait()
        assert moe.placement != start
        assert_holds(seed=1)
        s.check(layers, seed=1)
        moe.load_weights(s.weights_of(0, seed=2))
        s.check(layers, seed=2)
        moe.load_state_dict(whole_state())
        s.check(layers, seed=2)


def test_saving_and_reloading_during_a_move(ranks):
    ranks(2).run(_save_and_reload_during_a_move)
