"""What is particular to SHARED_MEMORY. The kit and test_exchange.py check its answers."""

import contextlib
import errno
import gc
import os
import random
import signal
import stat
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_core import Mapping, MoERankError, MoEResolutionError
from moe_core.comm import TokenBatch
from moe_core.eplb import MoeLoadBalancer
from moe_core.testing.ranks import RankFailure, RankPool
from tests.eplb import support as s
from tests.support.layers import E, H, assert_close, build, randn, random_weights, routed_loop
from tests.support.ranks import STRATEGIES, mapping, own_tokens


def check(moe):
    x, logits = own_tokens([2, 3, 0, 1])
    assert_close(moe(x, logits), routed_loop(random_weights(), x, logits))


def inboxes():
    """The files of this process that are shared memory."""
    gc.collect()
    paths = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return [path for path in paths if "memfd:moe-core" in str(path.readlink())]


OBSTACLES = {
    "No space left": lambda: mock.patch(
        "os.posix_fallocate", side_effect=OSError(errno.ENOSPC, "No space left on device")
    ),
    "is another file here": lambda: mock.patch("os.readlink", return_value="/memfd:a stranger's"),
}


def meet_an_obstacle(obstacle):
    with OBSTACLES[obstacle]() if dist.get_rank() else contextlib.nullcontext():
        moe = build(config={"mapping": mapping()})
        with pytest.raises(MoEResolutionError, match=obstacle):
            build(config={"mapping": mapping()}, communication_method="SHARED_MEMORY")
    check(moe)
    (refusal,) = moe.resolution.communication.rejected
    return moe.comm.name, refusal.name, obstacle in refusal.detail


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_if_one_rank_cannot_share_memory_all_use_the_group(ranks, obstacle):
    assert ranks(2).run(meet_an_obstacle, obstacle) == [("ALLTOALL", "SHARED_MEMORY", True)] * 2


def look_at_the_files():
    layers = [build(config={"mapping": mapping()}, layer_idx=index) for index in range(3)]
    files = {path.stat().st_ino: path.stat() for path in inboxes()}
    assert len(files) == 2, "one for each rank, whatever the number of layers"
    for file in files.values():  # without a name, a file cannot outlive its processes
        assert (stat.S_IMODE(file.st_mode), file.st_nlink) == (0o600, 0)
    layers[0].comm.close()
    assert not inboxes()
    check(layers[1])


def test_its_memory_is_private_nameless_and_freed_by_close():
    with RankPool(2) as pool:
        pool.run(look_at_the_files)


def stay_off_the_group(dp):
    layers = s.model(updates=1, dp=dp)
    counter = dist.group.WORLD._get_sequence_number_for_group
    before = counter()
    s.check(layers)
    during = counter()
    dist.barrier()
    return layers[0].comm.name, during - before, counter() - during


@pytest.mark.parametrize("dp", [False, True])
def test_a_call_uses_no_collective_of_the_group(ranks, dp):
    assert ranks(2).run(stay_off_the_group, dp) == [("SHARED_MEMORY", 0, 1)] * 2


def lose_a_rank(phase):
    moe = build(config={"mapping": mapping()})
    if dist.get_rank():
        moe.register_phase_hook(lambda now, _: now == phase and os.kill(os.getpid(), 9))
    check(moe)


@pytest.mark.parametrize("phase", ["route", "compute"])
def test_a_killed_rank_is_noticed_without_waiting_for_the_timeout(phase):
    with RankPool(2, timeout=3600) as pool, pytest.raises(RankFailure) as failure:
        pool.run(lose_a_rank, phase)
    assert "MoERankError: rank 1 has exited" in str(failure.value)


def wait_in_vain(interrupt):
    """Rank 1 is late. Rank 0 gives up. Neither can call again until both have closed the memory."""
    group = dist.new_group(timeout=timedelta(seconds=3600))
    layout = Mapping(2, dist.get_rank(), tp_size=2, enable_attention_dp=True, group=group)
    moe = build(config={"mapping": layout}, communication_method="SHARED_MEMORY")
    if not interrupt:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
    if dist.get_rank():
        dist.barrier()
    else:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        expected = pytest.raises(MoERankError, match=r"rank 1 did not answer .* timeout, 1 s")
        if interrupt:
            expected = pytest.raises(KeyboardInterrupt)
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with expected:
            check(moe)
        signal.signal(signal.SIGINT, previous)
        dist.barrier()
    for _ in range(1 + dist.get_rank()):
        with pytest.raises(MoERankError, match=r"rank 0 gave up waiting.*comm\.close\(\)"):
            check(moe)
    moe.comm.close()
    check(moe)
    dist.destroy_process_group(group)


@pytest.mark.parametrize("interrupt", [False, True], ids=["timeout", "ctrl-c"])
def test_a_wait_for_a_stalled_rank_ends(ranks, interrupt):
    ranks(2).run(wait_in_vain, interrupt, limit=120)


def watch_the_other_wait():
    """The state that the system gives rank 0 while it waits: S is asleep, R is running."""
    moe, pids = build(config={"mapping": mapping()}), [None] * 2
    dist.all_gather_object(pids, os.getpid())
    states = []
    for _ in range(20 * dist.get_rank()):
        time.sleep(0.02)
        states.append(Path(f"/proc/{pids[0]}/stat").read_text().rpartition(")")[2].split()[0])
    check(moe)
    return states


def test_a_waiting_rank_sleeps(ranks):
    assert "S" in ranks(2).run(watch_the_other_wait)[1]


def send_more_than_a_slice_holds(dp):
    weights = random_weights(hidden=1024, width=2)
    moe = build(weights, config={"mapping": mapping(dp=dp)}, reduce_results=True)
    seed = dist.get_rank() if dp else 0
    x, logits = randn(700, 1024, seed=seed), randn(700, E, seed=seed)
    assert_close(moe(x, logits), routed_loop(weights, x, logits))


@pytest.mark.parametrize("dp", [False, True])
def test_a_batch_may_be_larger_than_the_memory(ranks, dp):
    ranks(3).run(send_more_than_a_slice_holds, dp)


def rebalance_while_running(method):
    size = dist.get_world_size()
    layers = s.model(layers=2, slots=8 if size == 2 else 12, updates=1, method=method)
    seen = set()
    with MoeLoadBalancer(layers) as balancer:
        for step in range(12):
            hot = [step // 4 * 2, step // 4 * 2 + 1]
            s.check(layers, hot, tokens=0 if dist.get_rank() == step % size else 16)
            balancer.step()
            seen.add(str(s.placements(layers)))
    return len(seen)


@pytest.mark.parametrize("method", STRATEGIES)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_live_rebalancing_under_full_skew_with_an_idle_rank(ranks, size, method):
    assert min(ranks(size).run(rebalance_while_running, method)) > 1


def soak(exchanges):
    """A row holds its round, rank and index. Each rank that gets it returns it times rank + 1."""
    comm, rank = build(config={"mapping": mapping()}).comm, dist.get_rank()
    size, slots = dist.get_world_size(), comm.setup.deployment.num_local_slots
    shared, own = random.Random(0), random.Random(rank + 1)
    generator = torch.Generator().manual_seed(rank)

    def dawdle():
        if own.random() < 0.02:  # on both sides of the time after which a waiter sleeps
            time.sleep(own.choice([0, 1e-5, 1e-4, 3e-3]))

    for turn in range(exchanges // 2):
        most = 9000 if turn % 500 == 0 else 5
        counts = [shared.randint(0, most) for _ in range(size)]
        x = torch.arange(counts[rank])[:, None] + torch.zeros(H)
        x[:, 0], x[:, 1] = turn, rank
        ids = torch.randint(-1, size * slots, (len(x), 2), generator=generator, dtype=torch.int32)
        batch = TokenBatch(x=x, x_sf=None, slot_ids=ids, weights=x[:, 1:3].contiguous())
        dawdle()
        sent = comm.dispatch(batch, counts, False)
        arrived = sent.wait()
        assert (arrived.x[:, 0] == turn).all() and torch.equal(arrived.weights, arrived.x[:, 1:3])
        dawdle()
        sums = comm.combine(sent, arrived.x * (rank + 1), torch.float32).wait()
        first, second = (ids // slots + 1).split(1, dim=1)
        assert torch.equal(sums, x * (first + second * (first != second))), f"in round {turn}"


def test_a_short_soak(ranks):
    ranks(3).run(soak, 2000)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_100_000_exchanges_with_random_delays(ranks, size):
    ranks(size).run(soak, 100_000)
