"""A layer with some of its experts in memory, against one that has them all."""

import contextlib
import copy
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_contracts import MoEStaticCapability
from moe_core import ModelConfig
from moe_core.eplb import MoeLoadBalancer, warm_caches
from moe_core.eplb.loads_file import RecordedLoads
from moe_core.resolution import MoEResolutionError
from moe_core.routing import RenormalizeMoeRoutingMethod
from tests.layer.test_atomic_writes import interrupt_at_line
from tests.support import layers
from tests.support.layers import UNITS, assert_close, loop, randn, random_weights, routed_loop
from tests.support.ranks import STRATEGIES, mapping

E, K, H, I = 16, 3, 32, 16  # noqa: E741
WEIGHTS, EXPERT = random_weights(E, H, I), 3 * H * I * 4


def build(slots=None, unit="AUTO", k=K, dtype=torch.float32, config=None, **options):
    config = {"expert_memory": slots and slots * EXPERT * dtype.itemsize // 4} | (config or {})
    routing = RenormalizeMoeRoutingMethod(k)
    return layers.build(WEIGHTS, routing, unit=unit, dtype=dtype, config=config, **options)


def tokens(count, seed=0):
    return randn(count, H, seed=seed), randn(count, E, seed=seed + 1000)


def call(moe, *experts):
    """One token for each tuple of experts, checked."""
    ids = torch.tensor(experts)
    inputs = randn(len(ids), H), ids, randn(*ids.shape)
    assert_close(moe.forward_routed(*inputs), loop(WEIGHTS, *inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize(("slots", "batch"), [(3, 1), (8, 1), (8, 2)])
def test_decoding_gives_the_resident_layers_bits(unit, dtype, slots, batch):
    cached, resident = build(slots, unit, dtype=dtype), build(None, unit, dtype=dtype)
    assert (
        sum(t.nbytes for t in cached.backend.weights.values()) == cached.model_config.expert_memory
    )
    for seed in range(40):
        x, logits = tokens(batch, seed)
        assert torch.equal(cached(x.to(dtype), logits), resident(x.to(dtype), logits))
    stats = cached.cache_stats
    assert stats.hits and stats.bytes_read == stats.misses * EXPERT * dtype.itemsize // 4


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize(("slots", "k"), [(1, 1), (2, 2), (3, 3), (9, 3), (15, 3)])
def test_waves_read_each_missing_expert_once(unit, slots, k):
    moe = build(slots, unit, k)
    for turn in range(3):
        x, logits = tokens(200, turn)
        assert_close(moe(x, logits), routed_loop(WEIGHTS, x, logits, k))
        assert moe.cache_stats.bytes_read == (E + turn * (E - slots)) * EXPERT


def test_padding_repeats_and_no_expert_at_all():
    moe = build(4)
    for experts in ([(-1, -1)], [(5, -1, 5)], [(5, 6, 6), (-1, 7, -1)], [(e, e) for e in range(E)]):
        call(moe, *experts)


def test_a_prompt_does_not_flush_what_decoding_uses():
    moe = build(8)
    for experts in [(0, 1, 2), (3, 4, 5)] * 10:
        call(moe, experts)
    call(moe, *[(e,) for e in range(6, E)] * 50)
    before = moe.cache_stats.misses
    call(moe, (0, 1, 2), (3, 4, 5))
    assert moe.cache_stats.misses == before


def test_old_favourites_make_way():
    moe = build(4)
    for expert in [0, 1, 2] * 30 + [5, 6, 7] * 30:
        call(moe, (expert,))
    before = moe.cache_stats.misses
    call(moe, (5, 6, 7))
    assert moe.cache_stats.misses == before


def test_hits_are_computed_while_misses_are_read(monkeypatch):
    moe, computed, together = build(8), threading.Event(), threading.Barrier(2)
    call(moe, (0,))
    read, run = os.preadv, moe.backend.run_moe

    def late_read(*arguments):
        together.wait(timeout=30)
        assert computed.wait(timeout=30)
        return read(*arguments)

    monkeypatch.setattr(os, "preadv", late_read)
    monkeypatch.setattr(moe.backend, "run_moe", lambda ctx: (run(ctx), computed.set())[0])
    call(moe, (1, 0, 2))


def test_with_room_for_all_nothing_is_cached(tmp_path):
    for config in (
        {"expert_memory": E * EXPERT},
        {"expert_memory": "auto"},
        {"expert_memory": 1e9},
    ):
        assert build(config=config).cache_stats is None
    assert not (tmp_path / "assets").exists()
    assert build(config={"expert_memory": "48 KiB"}).backend.weights["w2.weight"].shape[0] == 8


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"expert_memory": 2 * EXPERT}, r'12,288 bytes: .* 3 experts of layer 0 .* "18.0KiB"'),
        ({"expert_memory": 0}, "too small"),
        *(({"expert_memory": text}, 'such as "12GiB"') for text in (-1, 0.5, "12 G", "1e9", "")),
        (
            {
                "expert_memory": 1,
                "moe_load_balancer": {"num_slots": E, "layer_updates_per_iter": 1},
            },
            "cannot move",
        ),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_built(config, message):
    with pytest.raises(ValueError, match=message):
        build(config=config)


def test_a_unit_must_allow_its_slots_to_change():
    layers.unit_class("Fixed")
    with pytest.raises(MoEResolutionError, match="nor expert_memory"):
        build(4, "Fixed")
    layers.unit_class("Movable", capabilities=MoEStaticCapability(supports_eplb=True))
    call(build(4, "Movable"), *[(e,) for e in range(E)])


def test_it_reloads_saves_casts_and_copies():
    moe, (x, logits), other = build(4), tokens(1), random_weights(E, H, I, seed=1)
    moe(x, logits)
    with pytest.raises(ValueError, match=r"15\.w2"):
        moe.load_weights({key: t for key, t in other.items() if key != "15.w2.weight"})
    assert_close(moe(x, logits), routed_loop(WEIGHTS, x, logits, K))
    moe.load_weights(other)
    for layer in (moe, copy.deepcopy(moe)):
        assert_close(layer(x, logits), routed_loop(other, x, logits, K))
    state = moe.to(torch.bfloat16).state_dict()
    assert all(torch.equal(state[key], tensor.bfloat16()) for key, tensor in other.items())
    assert moe.backend.setup.deployment.num_local_slots == 8
    with pytest.raises(RuntimeError, match="cannot be shared"):
        moe.share_memory()


def test_a_placement_holds_and_cannot_change():
    placement = [*range(E), 3, 3][::-1]
    balancer = {"num_slots": E + 2, "initial_global_assignments": {0: placement}}
    moe = build(4, config={"moe_load_balancer": balancer})
    with MoeLoadBalancer(moe) as running, pytest.raises(RuntimeError, match="cannot be moved"):
        running.apply_placement({0: placement[::-1]})
    call(moe, *[(e, 3) for e in range(E)])


def test_recorded_loads_warm_the_cache(tmp_path):
    counts, path = torch.zeros(1, 1, E, dtype=torch.int64), tmp_path / "loads"
    counts[..., [2, 7, 11, 13, 14]] = torch.tensor([5, 9, 9, 1, 7])
    path.write_bytes(RecordedLoads([0], counts.numpy()).to_bytes())
    warm_caches(moe := build(4), path)
    call(moe, (2, 7), (11, 14))
    assert moe.cache_stats.hit_rate == 1
    with pytest.raises(ValueError, match="no loads for the 16 experts of layer 1"):
        warm_caches(build(4, layer_idx=1), path)


def test_two_threads():
    cached, resident = build(4), build()
    batches = [tokens(1 if seed % 5 else 30, seed) for seed in range(200)]
    with ThreadPoolExecutor(2) as pool:
        for batch, y in zip(batches, pool.map(lambda b: cached(*b), batches), strict=True):
            assert_close(y, resident(*batch))


@pytest.mark.parametrize("count", [1, pytest.param(30, marks=pytest.mark.slow)])
def test_an_interrupt_before_each_line_of_a_call(count):
    cached, resident = build(4), build()
    for line in itertools.count():
        call(cached, (0, 1, 2))
        x, logits = tokens(count, line)
        logits[0, [1, 8 + line % 4, 12 + line % 4]] = 9
        with contextlib.suppress(KeyboardInterrupt), interrupt_at_line(line, ["moe_core.store"]):
            cached(x, logits)
            break
        assert_close(cached(x, logits), resident(x, logits))
    assert line > 50


def test_an_abandoned_read_does_not_land_in_a_slot_that_has_moved_on(monkeypatch):
    moe, read, started = build(3), os.preadv, threading.Event()
    may_finish, finished = threading.Event(), threading.Event()
    call(moe, (0, 1))

    def slow_read(*arguments):
        started.set()
        may_finish.wait(timeout=0.3)  # in vain, if the next call waits for this read
        return read(*arguments), finished.set()

    def interrupt(ctx):
        started.wait(timeout=30)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "preadv", lambda *arguments: slow_read(*arguments)[0])
        patch.setattr(moe.backend, "run_moe", interrupt)
        call(moe, (0, 1, 2))
    call(moe, (0, 1, 3))
    may_finish.set()
    assert finished.wait(timeout=30)
    call(moe, (0, 1, 3))


def test_under_torch_compile():
    cached, resident = build(4), build()
    compiled = torch.compile(cached, fullgraph=True, dynamic=True, backend="aot_eager")
    for seed in range(10):
        assert torch.equal(compiled(*tokens(1, seed)), resident(*tokens(1, seed)))
    assert_close(compiled(*tokens(30)), resident(*tokens(30)))


def test_a_forked_child_has_readers_of_its_own():
    moe = build(4)
    call(moe, (0, 1, 2))
    if not (child := os.fork()):
        try:
            call(moe, (5, 6, 7))
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    call(moe, (0, 1, 2))


def run_with_half_a_tokens_experts(folder):
    config = {"mapping": mapping(2, False), "expert_cache_dir": folder}
    moe = build(
        -(-K // 2), config=config | {"communication_method": "ALLTOALL"}, reduce_results=True
    )
    for seed in range(20):
        x, logits = tokens(1, seed)
        assert_close(moe(x, logits), routed_loop(WEIGHTS, x, logits, K))
    return moe.backend.setup.deployment.num_local_slots, moe.comm.name


def test_a_rank_needs_slots_only_for_its_share_of_a_token(ranks, tmp_path):
    assert ranks(2).run(run_with_half_a_tokens_experts, tmp_path) == [(-(-K // 2), "ALLTOALL")] * 2


def run_on_a_rank(folder, ep, dp, strategy):
    rank = torch.distributed.get_rank()
    config = {"mapping": mapping(ep, dp), "expert_cache_dir": folder}
    moe = build(4 + rank, config=config, reduce_results=True, communication_method=strategy)
    for seed, count in enumerate([1, 40, 1, 2]):
        x, logits = tokens(count, seed + 10 * rank * dp)
        assert_close(moe(x, logits), routed_loop(WEIGHTS, x, logits, K))
    return moe.cache_stats.misses


@pytest.mark.parametrize(
    ("ep", "dp", "strategy"),
    [(1, False, None), (2, False, None), *((2, True, s) for s in STRATEGIES)],
)
def test_each_rank_caches_its_own_share(ranks, tmp_path, ep, dp, strategy):
    assert all(ranks(2).run(run_on_a_rank, tmp_path, ep, dp, strategy))


def test_the_settings_in_yaml(tmp_path):
    (tmp_path / "moe.yaml").write_text("expert_memory: 1.5 GiB\nexpert_cache_dir: packed")
    config = ModelConfig.from_yaml(tmp_path / "moe.yaml")
    assert (config.expert_memory, config.expert_cache_dir) == (3 * 2**29, tmp_path / "packed")
