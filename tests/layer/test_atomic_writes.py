"""Under interrupts and races, every answer comes from the old weights or from the new."""

import contextlib
import itertools
import linecache
import random
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_core.eplb import MoeLoadBalancer
from moe_core.eplb.rounds import Round
from moe_core.routing import MiniMaxM2MoeRoutingMethod
from tests.support.layers import UNITS, K, build, loop, randn, random_weights, unit_class

E, SLOTS = 8, 10


class Versions:
    """A balanced layer and two sets of weights. Each has a bias that picks other experts."""

    def __init__(self, hidden, width, unit="AUTO"):
        self.x, self.logits = randn(6, hidden), randn(6, E, seed=1)
        self.states, self.answers = [], []
        for seed in (0, 1):
            weights, bias = random_weights(E, hidden, width, seed=seed), 0.2 * randn(E, seed=seed)
            ids = (self.logits.sigmoid() + bias).topk(K).indices
            scores = self.logits.sigmoid().gather(1, ids)
            self.answers.append(loop(weights, self.x, ids, scores / scores.sum(1, keepdim=True)))
            self.states.append(weights | {"routing_method.e_score_correction_bias": bias})
        routing = MiniMaxM2MoeRoutingMethod(K, e_score_correction_bias=bias.clone())
        config = {"moe_load_balancer": {"num_slots": SLOTS}}
        self.moe = build(weights, routing, unit=unit, config=config)
        self.balancer, self.rng = MoeLoadBalancer(self.moe), random.Random(0)
        self.turns = itertools.cycle(self.states)

    def reload(self):
        self.moe.load_weights(next(self.turns))

    def move(self):
        placement = self.rng.sample([*range(E), *self.rng.sample(range(E), SLOTS - E)], SLOTS)
        self.balancer.apply_placement({0: placement})
        return placement

    def rebuild(self):
        self.moe._guard.exclusively(self.moe._rebuild, self.x.device, self.x.dtype, False)

    def is_right(self):
        y = self.moe(self.x, self.logits).double()
        return any(torch.allclose(y, answer, rtol=1e-4, atol=1e-4) for answer in self.answers)


@contextlib.contextmanager
def interrupt_at_line(count, modules=()):
    """Raises KeyboardInterrupt before the count-th line that the layer or its store runs."""
    left = itertools.count(count, -1)

    def trace(frame, event, argument):
        name = frame.f_globals["__name__"]
        if not name.startswith(
            ("moe_core.store.packed", "moe_core.store.slots", *WRITERS, *modules)
        ):
            return None
        # A tracer could come between a block and its lock's release, which a signal cannot.
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip()
        if (
            event == "line"
            and not re.match(r"with \S*(lock|running):|pass", line)
            and next(left) == 0
        ):
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


WRITERS = ("moe_core.layer.module", "moe_core.routing.base", "moe_core.eplb.moves")


@pytest.mark.parametrize("write", [Versions.reload, Versions.move, Versions.rebuild])
def test_an_interrupt_before_each_line_of_a_write(write):
    versions = Versions(16, 8)
    for count in itertools.count():
        try:
            with interrupt_at_line(count):
                write(versions)
        except KeyboardInterrupt:
            assert versions.is_right(), f"interrupted before line {count}"
        else:
            break
    assert count > 20
    assert versions.is_right()


@pytest.mark.parametrize(
    ("interrupts", "hidden", "width"),
    [(100, 64, 64), pytest.param(1000, 512, 256, marks=pytest.mark.slow)],
)
def test_interrupts_at_random_moments(interrupts, hidden, width):
    versions, rng, is_armed = Versions(hidden, width), random.Random(1), False

    def interrupt(*_):
        if is_armed:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(interrupts):
            write = rng.choice([versions.reload, versions.move, versions.is_right])
            with contextlib.suppress(KeyboardInterrupt), torch.enable_grad():
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 0.02))
                for _ in range(1000):  # an interrupt is lost if it lands in a finalizer
                    write()
            is_armed = False
            assert versions.is_right()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    with ThreadPoolExecutor(1) as pool:  # no lock is left with this thread
        pool.submit(versions.reload).result(60)


def test_an_interrupt_that_threading_masks_is_still_an_interrupt(monkeypatch):
    def start(thread):
        try:
            raise KeyboardInterrupt
        finally:
            threading.Lock().release()

    versions = Versions(16, 8)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", start)
        versions.move()
    assert versions.move() == versions.moe.placement and versions.is_right()


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize(
    ("calls", "hidden", "width"),
    [(300, 128, 64), pytest.param(10_000, 256, 128, marks=pytest.mark.slow)],
)
def test_calls_that_race_with_reloads_and_moves(unit, calls, hidden, width):
    versions, done = Versions(hidden, width, unit), threading.Event()

    def keep(write):
        while not done.is_set():
            write()

    def move():
        assert versions.move() == versions.moe.placement

    with ThreadPoolExecutor(5) as pool:
        writers = [pool.submit(keep, write) for write in (versions.reload, move)]
        try:
            readers = [
                pool.submit(lambda: sum(not versions.is_right() for _ in range(calls // 2)))
                for _ in range(2)
            ]
            assert [reader.result() for reader in readers] == [0, 0]
        finally:
            done.set()
        for writer in writers:
            writer.result()
    assert versions.balancer.report().layer_updates > 0


def test_a_load_is_not_lost_to_a_cast_in_another_thread():
    versions, reading, cast = Versions(16, 8), threading.Event(), threading.Event()

    def slowly(expert):
        reading.set()
        cast.wait(0.05)
        state = versions.states[0]
        return {f"{w}.weight": state[f"{expert}.{w}.weight"] for w in ("w1", "w2", "w3")}

    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(versions.moe.load_experts, slowly)
        reading.wait()
        versions.moe.half()
        cast.set()
        loading.result()
    saved = versions.moe.state_dict()["7.w2.weight"]
    assert torch.equal(saved, versions.states[0]["7.w2.weight"].half())


def test_a_hook_may_read_the_layer_but_not_write_to_it():
    versions, seen = Versions(16, 8), []
    with versions.moe.register_phase_hook(lambda *_: seen.append(versions.moe.placement)):
        assert versions.is_right()
    assert seen == [versions.moe.placement] * 4
    for write in (versions.reload, versions.move):
        with (
            versions.moe.register_phase_hook(lambda *_, write=write: write()),
            pytest.raises(RuntimeError, match="inside its own forward"),
        ):
            versions.is_right()
    assert versions.is_right()


def test_hooks_may_come_and_go_during_a_call():
    versions, handles = Versions(16, 8), []
    for register in (versions.moe.register_routing_hook, versions.moe.register_phase_hook):
        register(lambda *_, register=register: register(lambda *_: None).remove())
        handles.append(register(lambda *_: handles[-1].remove()))
        register(lambda *_: None)
        assert versions.is_right()


def test_layers_and_units_may_be_made_on_several_threads():
    def make(number):
        unit_class(f"Unit{number}")
        return MoeLoadBalancer(build()).close()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(make, range(60))) == [None] * 60
    finally:
        sys.setswitchinterval(interval)


def test_calls_do_not_wait_for_each_other():
    versions, everyone = Versions(16, 8), threading.Barrier(40, timeout=60)
    versions.moe.register_phase_hook(lambda *_: everyone.wait())
    with ThreadPoolExecutor(40) as pool:
        assert all(pool.map(lambda _: versions.is_right(), range(40)))


def test_a_state_dict_is_of_one_version():
    versions, done = Versions(16, 8), threading.Event()

    def keep_reloading():
        while not done.is_set():
            versions.reload()

    with ThreadPoolExecutor(1) as pool:
        reloading = pool.submit(keep_reloading)
        saved = [versions.moe.state_dict() for _ in range(100)]
        done.set()
        reloading.result()
    for state in saved:
        assert any(all(state[k].equal(t) for k, t in one.items()) for one in versions.states)


def test_a_routing_method_that_refuses_its_state_leaves_the_layer_usable():
    versions = Versions(16, 8)
    with torch.inference_mode():
        versions.moe.routing_method.register_buffer("frozen", torch.zeros(1))
    state = versions.states[0] | {"routing_method.frozen": torch.ones(1)}
    del state["routing_method.e_score_correction_bias"]
    with pytest.raises(RuntimeError, match="frozen"):
        versions.moe.load_weights(state)
    assert versions.is_right()
    versions.reload()
    assert versions.is_right()


def test_an_interrupted_move_is_not_completed_later(monkeypatch):
    versions = Versions(16, 8)
    before = versions.moe.placement
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Round, "wait", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        versions.move()
    versions.balancer.wait()
    assert versions.moe.placement == before
