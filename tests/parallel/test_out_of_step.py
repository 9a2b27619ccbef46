"""A rank that strays or fails within a call gives an error on all, which then carry on."""

import contextlib
import signal
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from moe_core import MoERankError
from moe_core.eplb import MoeLoadBalancer
from moe_core.layer import store_of
from tests.eplb import support as s
from tests.support.layers import (
    E,
    H,
    Plain,
    assert_close,
    build,
    constant_weights,
    randn,
    random_weights,
    routed_loop,
    unit_class,
)
from tests.support.ranks import mapping, own_tokens

STRAYS = {
    "step": lambda layers, balancer: balancer.step(),
    "report": lambda layers, balancer: balancer.report(),
    "place": lambda layers, balancer: balancer.apply_placement({0: layers[0].placement[::-1]}),
    "load": lambda layers, balancer: layers[0].load_weights(s.weights_of(0, seed=1)),
    "cast": lambda layers, balancer: layers.half(),
}


def skip_a_forward(stray):
    layers = s.model(updates=1)
    with MoeLoadBalancer(layers) as balancer:
        with pytest.raises(MoERankError, match="out of step: rank 0 is calling a layer"):
            STRAYS[stray](layers, balancer) if s.rank() else s.check(layers)
        s.check(layers)


@pytest.mark.parametrize("stray", STRAYS)
def test_a_rank_that_skips_a_forward(ranks, stray):
    ranks(2).run(skip_a_forward, stray)


def mix_up_two_models(stray):
    models = s.model(updates=1), s.model(updates=1)
    with MoeLoadBalancer(models[0]) as first, MoeLoadBalancer(models[1]) as second:
        with pytest.raises(
            MoERankError, match=r"differ in the (layer|load balancer) that they call"
        ):
            STRAYS[stray](models[s.rank()], (first, second)[s.rank()])
        for layers in models:
            s.check(layers)


@pytest.mark.parametrize("stray", STRAYS)
def test_ranks_that_mix_up_two_models(ranks, stray):
    ranks(2).run(mix_up_two_models, stray)


LAYOUTS = {
    "ALLTOALL": lambda: (mapping(), "ALLTOALL"),
    "ALLGATHER": lambda: (mapping(), "ALLGATHER"),
    "SHARED_MEMORY": lambda: (mapping(), "SHARED_MEMORY"),
    "all-reduce": lambda: (mapping(dp=False), None),
    "scatter": lambda: (mapping(dp=False), "ALLTOALL"),
}


def fail_on_one_rank(layout, where):
    countdown = []

    def maybe_fail(place):
        if place == where and countdown and not countdown.pop():
            raise torch.OutOfMemoryError("no room")

    unit = unit_class(
        "Fragile",
        quantize_input=lambda self, x: maybe_fail("quantize_input") or (x, None),
        run_moe=lambda self, ctx: maybe_fail("run_moe") or Plain.run_moe(self, ctx),
    )
    layout, method = LAYOUTS[layout]()
    config = {"mapping": layout, "moe_max_num_tokens": 4}
    moe = build(unit=unit.__name__, config=config, communication_method=method, reduce_results=True)
    x, logits = own_tokens([5, 9]) if layout.enable_attention_dp else (randn(9, H), randn(9, E))
    if dist.get_rank() == 1 and where not in ("quantize_input", "run_moe", "wait"):
        moe.register_phase_hook(lambda phase, _: maybe_fail(phase))
    carrier = moe._parts.pipeline._row_carrier
    combine = carrier.combine

    def fragile_combine(*arguments):
        transfer = combine(*arguments)
        return replace(transfer, wait=lambda: [transfer.wait(), maybe_fail("wait")][0])

    carrier.combine = fragile_combine
    for chunk in range(100):  # until it has failed at the last chunk too
        countdown[:] = [False] + [True] * chunk if dist.get_rank() == 1 else []
        try:
            y = moe(x, logits)
        except MoERankError as error:
            assert "rank 1 failed at calling a layer: OutOfMemoryError: no room" in str(error)
        except torch.OutOfMemoryError:  # the other rank has its answer, and is not told
            assert (where, dist.get_rank(), countdown) == ("wait", 1, [])
            return chunk
        else:
            assert_close(y, routed_loop(random_weights(), x, logits))
            return chunk


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "where", ["quantize_input", "run_moe", "route", "dispatch", "compute", "combine", "wait"]
)
def test_a_failure_in_each_chunk_of_each_phase(ranks, layout, where):
    first, second = ranks(2).run(fail_on_one_rank, layout, where)
    assert first == second > 0
    ranks(2).run(pass_no_tensor)  # they are still in step


def pass_no_tensor():
    moe, (x, logits) = build(config={"mapping": mapping()}), own_tokens([2, 3])
    for wrong in (
        lambda: moe(None, logits),
        lambda: moe(x, None),
        lambda: moe.forward_routed(x, None, None),
        lambda: moe(x, logits, all_rank_num_tokens=5),
        lambda: moe(x, logits, all_rank_num_tokens=5, use_dp_padding=True),
    ):
        with pytest.raises(MoERankError, match="rank 1 failed at calling a layer: TypeError"):
            wrong() if dist.get_rank() else moe(x, logits)
    assert_close(moe(x, logits), routed_loop(random_weights(), x, logits))


def test_arguments_of_the_wrong_type(ranks):
    ranks(2).run(pass_no_tensor)


def cancel_across_ranks(layout):
    layout, method = LAYOUTS[layout]()
    moe = build(
        constant_weights([40_000, 40_000]),
        dtype=torch.float16,
        config={"mapping": layout},
        communication_method=method,
        reduce_results=True,
    )
    x, ids = torch.zeros(2, H).half(), torch.tensor([[0, 1]] * 2)
    large = moe.forward_routed(x, ids, torch.full((2, 2), 2.0), output_dtype=torch.float32)
    assert large.unique().tolist() == [160_000]
    assert moe.forward_routed(x, ids, torch.tensor([[3.0, -2]] * 2)).unique().tolist() == [40_000]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_fp16_layer_overflows_only_where_one_rank_would(ranks, layout):
    ranks(2).run(cancel_across_ranks, layout)


def press_ctrl_c_on_one_rank():
    layers = s.model()
    moe, weights = layers[0], s.weights_of(0, seed=1)

    def press(*_):
        if s.rank():
            signal.raise_signal(signal.SIGINT)

    def read(expert):
        if expert == store_of(moe).slots.local_experts[-1]:
            press()
        return {k.partition(".")[2]: t for k, t in weights.items() if k.startswith(f"{expert}.")}

    def heard():
        return pytest.raises(KeyboardInterrupt) if s.rank() else contextlib.nullcontext()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with heard():
            moe.load_experts(read)
        with heard(), moe.register_routing_hook(press):
            s.check(layers, seed=1)
    finally:
        signal.signal(signal.SIGINT, previous)
    s.check(layers, seed=1)


def test_ctrl_c_waits_until_the_ranks_are_in_step(ranks):
    ranks(2).run(press_ctrl_c_on_one_rank)


def move_on_one_rank_only():
    layers = s.model()
    store, placement = store_of(layers[0]), layers[0].placement
    if s.rank():  # as if an exception had kept only the other from switching
        store.guard.exclusively(lambda: store.place(placement[3::-1] + placement[4:], {}))
    with pytest.raises(MoERankError, match="weights and placement"):
        s.check(layers)


def test_ranks_with_different_placements_notice(ranks):
    ranks(2).run(move_on_one_rank_only)


def give_counts_in_other_forms():
    moe, (x, logits) = build(config={"mapping": mapping()}), own_tokens([3, 3])
    real = 2 + dist.get_rank()
    for counts in ({0: 2, 1: 3}.values(), iter([2, 3]), torch.tensor([2, 3])):
        y = moe(x, logits, all_rank_num_tokens=counts, use_dp_padding=True)
        assert_close(y, routed_loop(random_weights(), x[:real], logits[:real]))


def test_counts_may_be_any_iterable(ranks):
    ranks(2).run(give_counts_in_other_forms)
