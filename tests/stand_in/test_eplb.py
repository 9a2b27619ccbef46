"""Load balancing on GPUs. Every rank's layers are on cuda:1, while cuda:0 stays current."""

import contextlib
import threading
from unittest import mock

import pytest
import torch

import moe_core.hf
from moe_core import ModelConfig, MoERankError
from moe_core.checkpoint import load_moe_block
from moe_core.eplb import MoeLoadBalancer, MoeLoadBalancerConfig, moves, transfer_experts
from tests.checkpoint import tiny
from tests.eplb import support as s
from tests.stand_in import gpu
from tests.stand_in.support import captured, waits_of
from tests.support.layers import assert_close, build, loop

pytestmark = pytest.mark.stand_in
GPU = "cuda:1"
BOTH = "cpu:gloo,cuda:nccl"
HOT = [1, 2]  # both start on rank 0 alone


@pytest.fixture
def on_two_ranks(ranks):
    ranks(2).run(gpu.install)  # before they import this module
    return lambda run, backend=BOTH, *args: ranks(2).run(_in_world, backend, run, *args)


def _in_world(backend, run, *args):
    with gpu.nccl_world(backend, GPU):
        return run(*args)


def layer(slots=8, updates=1, *, unit="DENSEGEMM", device=GPU, split=False, seed=0, **layout):
    config = {
        "mapping": s.mapping(**layout),
        "moe_load_balancer": MoeLoadBalancerConfig(slots, None, updates, split_tokens=split),
        "probe_backends": False,
    }
    return build(
        s.weights_of(0, seed), unit=unit, device=device, config=config, reduce_results=True
    )


def call(moe, experts=range(s.EXPERTS)):
    """A forward pass, and what it must give."""
    inputs = s.routed(list(experts), tokens=12)
    given, counts = [t.to(GPU) for t in inputs], [12] * moe.model_config.mapping.dp_size
    expected = loop(s.weights_of(0), *inputs)
    return lambda: moe.forward_routed(*given, all_rank_num_tokens=counts), expected


def check(moe, experts=range(s.EXPERTS)):
    run, expected = call(moe, experts)
    assert_close(run().cpu(), expected)


def step_until(done, moe, balancer):
    for steps in range(5000):
        if done():
            return steps
        check(moe, HOT)
        balancer.step()
    raise AssertionError("it never happened")


def _follow_the_load(options):
    moe = layer(**options)
    start = moe.placement
    with gpu.recording() as log, MoeLoadBalancer(moe) as balancer:
        steps = step_until(lambda: moe.placement != start, moe, balancer)
        report = balancer.report()
    check(moe)
    assert report.layers[0].balance > 0.9 and report.bytes_moved and not report.failed_rounds
    assert {entry.thread for entry in log.entries} == {"MainThread"}
    assert {entry.device for entry in log.entries} == {1, None}
    return steps, moe.placement, log.operations.count("nccl.batch_isend_irecv")


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        (BOTH, {"unit": "TRITON"}),
        (BOTH, {"split": True}),
        ("nccl", {}),
        ("nccl", {"dp": False}),
        ("cpu:gloo,cuda:gloo", {"dp": False}),
    ],
)
def test_only_step_touches_the_gpu_and_only_the_layers_gpu(on_two_ranks, backend, options):
    first, second = on_two_ranks(_follow_the_load, backend, options)
    assert first == second
    assert first[2] == ("nccl" in backend)


def _capture_while_planning():
    moe, planning, release = layer(dp=False), threading.Event(), threading.Event()
    start, (run, expected) = moe.placement, call(moe)

    def reverse(loads, num_slots, num_ranks, *, current):
        planning.set()
        release.wait(60)
        return current.flip(1)

    def run_and_let_the_round_end():
        release.set()
        balancer._round.wait()
        return run()

    with MoeLoadBalancer(moe, policy=reverse) as balancer:
        for _ in range(2):
            check(moe, HOT)
            balancer.step()
        assert s.rank() or planning.wait(60)
        graph, y = captured(run_and_let_the_round_end)
        balancer.wait()
    assert moe.placement == start[::-1]
    graph.replay()
    assert_close(y.cpu(), expected)


def test_a_graph_captured_during_a_round_replays_after_its_move(on_two_ranks):
    on_two_ranks(_capture_while_planning)


def _waits_of_steps():
    moe = layer()
    start, (run, _), waits = moe.placement, call(moe, HOT), []
    with MoeLoadBalancer(moe) as balancer:
        while moe.placement == start:
            assert len(waits) < 5000
            run()
            waits.append([wait.rpartition(":")[0] for wait in waits_of(balancer.step)])
    return waits


def test_steps_wait_only_for_the_loads_of_the_step_before(on_two_ranks):
    for steps in on_two_ranks(_waits_of_steps):
        own = [(n, wait) for n, waits in enumerate(steps) for wait in waits if "/eplb/" in wait]
        assert own == [(1, "Event.synchronize at moe_core/eplb/window.py")]


def test_the_step_that_moves_does_not_wait_for_its_transfer(on_two_ranks):
    for waits in on_two_ranks(_waits_of_steps):
        assert [wait for wait in waits[-1] if not wait.startswith("Event")] == []


def _out_of_memory_on_one_rank():
    moe = layer()
    start, failing = moe.placement, contextlib.nullcontext()
    if s.rank():
        failing = mock.patch.object(moves.Move, "__init__", side_effect=torch.OutOfMemoryError)
    with MoeLoadBalancer(moe) as balancer:
        with failing, gpu.recording() as log:
            step_until(lambda: balancer.report().failed_rounds, moe, balancer)
            with pytest.raises(MoERankError, match="rank 1: OutOfMemoryError"):
                balancer.apply_placement({0: start[::-1]})
        assert moe.placement == start and "nccl.batch_isend_irecv" not in log.operations
        step_until(lambda: moe.placement != start, moe, balancer)
    check(moe)


def test_nothing_is_sent_unless_every_rank_has_its_memory(on_two_ranks):
    on_two_ranks(_out_of_memory_on_one_rank)


def _transfer_fails_after_its_messages():
    moe, stage = layer(), moves.Move.stage
    start = moe.placement

    def failing(move):
        stage(move)
        if s.rank():
            raise RuntimeError("NCCL failed")

    with MoeLoadBalancer(moe) as balancer, mock.patch.object(moves.Move, "stage", failing):
        with pytest.raises((MoERankError, RuntimeError), match="NCCL failed"):
            step_until(lambda: balancer.report().failed_rounds, moe, balancer)
        assert moe.placement == start


def test_a_failed_transfer_raises_on_every_rank(on_two_ranks):
    on_two_ranks(_transfer_fails_after_its_messages)


def _reload_during_a_round():
    moe, release = layer(seed=1), threading.Event()
    start, (run, _) = moe.placement, call(moe, HOT)

    def reverse(*_, current):
        release.wait(60)
        return current.flip(1)

    with MoeLoadBalancer(moe, policy=reverse) as balancer:
        for _ in range(2):
            run()
            balancer.step()
        moe.load_weights(s.weights_of(0))
        release.set()
        balancer.wait()
    assert moe.placement == start
    check(moe)


def test_a_reload_drops_the_round(on_two_ranks):
    on_two_ranks(_reload_during_a_round)


def test_a_balancer_follows_its_layers_to_a_gpu():
    moe = layer(device="cpu")
    with MoeLoadBalancer(moe, interval=9) as balancer:
        check(moe.to(GPU), HOT)
        balancer.step()
        assert not waits_of(balancer.step)
        balancer.apply_placement({0: moe.placement[::-1]})
        check(moe)
        assert balancer.report().layers[0].expert_loads == pytest.approx([0, 11.4, 11.4, 0, 0, 0])


def _transfer():
    old, new = layer(6), layer(8, seed=1, tp=2)
    with gpu.recording() as log:
        transfer_experts(old, new)
    check(new)
    return [name for name in log.operations if name.startswith("nccl")]


@pytest.mark.parametrize("backend", ["nccl", BOTH])
def test_experts_are_transferred_over_nccl(on_two_ranks, backend):
    for calls in on_two_ranks(_transfer, backend):
        # Only some ranks may be in a batch, so it must not be the group's first call.
        assert calls.index("nccl.batch_isend_irecv") > 0


def _load(folder):
    config, ids = ModelConfig(mapping=s.mapping(dp=False), probe_backends=False), tiny.token_ids(3)
    model = moe_core.hf.load_model(folder, device=GPU, model_config=config)
    block = load_moe_block(folder, 1, device=GPU, model_config=config)
    return model(ids.to(GPU)).logits.cpu(), block(tiny.tokens(1, 3, 32).to(GPU)).cpu()


def test_loaders_send_their_messages_from_the_layers_gpu(on_two_ranks, tmp_path):
    model = tiny.build("mixtral")
    model.save_pretrained(tmp_path)
    expected = model(tiny.token_ids(3)).logits, tiny.block_output(model, 1, tiny.tokens(1, 3, 32))
    for result in on_two_ranks(_load, "nccl", tmp_path):
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=2e-5)
