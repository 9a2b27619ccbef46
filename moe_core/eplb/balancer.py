"""Rebalancing a running model."""

import contextlib
import functools
import logging
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from moe_core.comm.errors import MoERankError
from moe_core.comm.ranks import Ranks
from moe_core.config.balancer import checked_assignment
from moe_core.config.limits import check_size
from moe_core.layer import ConfigurableMoE, store_of

from .channel import Channel, check_timeout
from .layers import layers_of
from .metrics import balance, rank_loads
from .moves import Snapshot
from .online import OnlinePlanner, PlacementPolicy
from .planner import plan_placement
from .report import BalancerReport, LayerBalance
from .rounds import Chooser, Round, Status
from .window import HostCopy, LoadWindow

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_MAX_STEPS = 2**62
_MAX_PAUSE = 4096
_MAX_LAYERS_PER_ROUND = 128  # their locks are taken in nested calls
# Each layer's open balancer, under the layer's id. A balancer keeps its layers alive.
_balancers: "weakref.WeakValueDictionary[int, MoeLoadBalancer]" = weakref.WeakValueDictionary()


class MoeLoadBalancer:
    """Counts the load of the models' MoE layers, and moves experts between ranks to even it out.

    Building it, `step`, `wait`, `apply_placement` and `report` are collectives of the layers'
    ranks, to be called between forward passes. It closes any earlier balancer of these layers.

    Each step multiplies past load by `decay`. The first `warmup_steps` are not counted. A round
    of moves starts at most every `interval` steps, and has stalled after `timeout` seconds.
    """

    def __init__(
        self,
        *models: nn.Module,
        policy: PlacementPolicy = plan_placement,
        decay: float = 0.95,
        warmup_steps: int = 0,
        interval: int = 1,
        timeout: float = 60.0,
    ) -> None:
        if not models:
            raise ValueError("MoeLoadBalancer needs at least one model")
        # A layer that two models share is balanced once, as the first one's.
        self._model_of: dict[ConfigurableMoE, int] = {}
        for number, model in enumerate(models):
            for layer in layers_of(model).values():
                self._model_of.setdefault(layer, number)
        self._layers = list(self._model_of)
        self._ranks = Ranks(self._layers[0].model_config.mapping, self._layers[0].device)
        with self._ranks.all_or_none("building the load balancer") as same:
            if not 0 <= decay <= 1:
                raise ValueError(f"decay must be from 0 to 1, got {decay}")
            check_timeout(timeout)
            check_size("warmup_steps", warmup_steps, _MAX_STEPS, least=0)
            check_size("interval", interval, _MAX_STEPS)
            for layer in self._layers:
                if layer.group is not self._ranks.group:
                    raise ValueError(f"layer {layer.layer_idx} spans other ranks than the first")
                if layer.device.type == "meta":
                    raise ValueError(f"layer {layer.layer_idx} is on the meta device")
            same["layers"] = [[number, x.layer_idx] for x, number in self._model_of.items()]
            same |= {"decay": decay, "warmup_steps": warmup_steps, "interval": interval}

        self._ranks.agree_on_name("load balancer")
        for layer in self._layers:
            if (other := _balancers.get(id(layer))) is not None:
                other.close()
            _balancers[id(layer)] = self
        self._window = LoadWindow(self._layers, decay)
        self._planner = OnlinePlanner(policy)
        self._warmup_steps, self._interval, self._timeout = warmup_steps, interval, timeout
        configs = [layer.model_config.moe_load_balancer for layer in self._layers]
        updates = {i: c.layer_updates_per_iter for i, c in enumerate(configs) if c is not None}
        self._turns = [index for index, count in updates.items() if count]
        fewest = min(filter(None, updates.values()), default=1)
        self._layers_per_round = min(fewest, _MAX_LAYERS_PER_ROUND)
        self._channel: Channel | None = None
        self._due: tuple[list[int], HostCopy] | None = None  # the next round's layers and loads
        self._round: Round | None = None
        self._steps, self._next_round = 0, warmup_steps + interval
        self._pause = interval  # after a failure; it doubles with each in a row
        self._suspended = False
        self._totals: Any = Counter()  # this rank's, by the fields of `BalancerReport`

    def step(self, is_dummy: bool = False) -> None:
        """End one iteration of the models. With `is_dummy`, this rank's tokens are not counted.

        It switches to the placements that all ranks have staged, and starts staging the next. A
        round that fails is logged and dropped; one that stalls raises MoERankError on every rank.
        """
        with self._call():
            self._steps += 1
            self._window.advance(keep_counts=not is_dummy and self._steps > self._warmup_steps)
            if not self._turns:
                return
            self._start_due_round()
            suspended = self._advance_round(is_step=True, must_succeed=False)
            if not suspended and self._round is None and self._steps >= self._next_round:
                self._read_loads()

    def wait(self) -> None:
        """Finish the round in progress, if any, instead of leaving it to a later step."""
        with self._call():
            self._finish(must_succeed=False)

    def apply_placement(
        self, placements: Mapping[int, Sequence[int] | Tensor], *, model: int | None = None
    ) -> None:
        """Move to {layer_idx: the expert of each slot}, and return when it is done.

        It applies to each model that has the layer, or only to the one at position `model`. If a
        transfer fails, every rank raises, and the layers not yet switched stay as they were.
        """
        with self._call():
            with self._ranks.all_or_none("applying a placement") as same:
                if not isinstance(placements, Mapping):
                    raise TypeError("placements must be a dict: {layer_idx: expert of each slot}")
                targets = [t for item in placements.items() for t in self._targets(*item, model)]
                targets.sort(key=lambda target: self._layers.index(target[0]))
                same |= {f"layer {x.layer_idx} of model {self._model_of[x]}": p for x, p in targets}
                same["number of layers"] = len(targets)
            self._finish(must_succeed=False)
            for first in range(0, len(targets), self._layers_per_round):
                layers, chosen = zip(*targets[first : first + self._layers_per_round], strict=True)
                _exclusively(layers, functools.partial(self._move_now, layers, chosen))

    def suspend(self) -> None:
        """Keep counting, but let no `step` change a placement. One rank's word binds all."""
        self._suspended = True

    def resume(self) -> None:
        self._suspended = False

    def report(self) -> BalancerReport:
        """The loads up to the last step, and totals since the balancer was built."""
        self._begin_call()
        shares = [self._window.own_share(i).tolist() for i in range(len(self._layers))]
        by_rank = self._ranks.gather("reporting the balance", (shares, self._totals))
        all_shares, totals = [own[0] for own in by_rank], [Counter(own[1]) for own in by_rank]
        layers = []
        for layer, parts in zip(self._layers, zip(*all_shares, strict=True), strict=True):
            loads = np.array(parts, dtype=np.float64).sum(axis=0)
            num_ranks = layer.model_config.mapping.moe_ep_size
            of_ranks = rank_loads(loads[None], np.array([layer.placement]), num_ranks)
            layers.append(
                LayerBalance(
                    model=self._model_of[layer],
                    layer_idx=layer.layer_idx,
                    expert_loads=loads.tolist(),
                    rank_loads=of_ranks[0].tolist(),
                    balance=float(balance(of_ranks)[0]),
                )
            )
        return BalancerReport(
            layers=layers,
            steps=self._steps,
            layer_updates=self._totals["layer_updates"],
            experts_moved=self._totals["experts_moved"],
            bytes_moved=sum(own["bytes_moved"] for own in totals),
            failed_rounds=self._totals["failed_rounds"],
            background_seconds=float(max(own["background_seconds"] for own in totals)),
            blocking_seconds=float(max(own["blocking_seconds"] for own in totals)),
        )

    def close(self) -> None:
        """Drop the round in progress and let go of the layers, which keep their placements."""
        if self._round is not None:
            self._round.wait()
        self._window.close()
        for layer in self._layers:
            _balancers.pop(id(layer), None)
        self._due = self._round = self._channel = None
        self._layers.clear()
        self._model_of.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin_call(self) -> None:
        if not self._layers:
            raise RuntimeError("this load balancer is closed, or a newer one has taken its layers")
        self._ranks.use_device(self._layers[0].device)  # the layers may have been moved

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        self._begin_call()
        start = time.monotonic()
        try:
            with self._ranks.uninterrupted():
                yield
        finally:
            self._totals["blocking_seconds"] += time.monotonic() - start

    def _targets(
        self, layer_idx: int, experts: Sequence[int] | Tensor, model: int | None
    ) -> Iterator[tuple[ConfigurableMoE, list[int]]]:
        found = [
            layer
            for layer, number in self._model_of.items()
            if layer.layer_idx == layer_idx and model in (None, number)
        ]
        if not found:
            owner = "the balancer" if model is None else f"model {model}"
            raise ValueError(f"{owner} has no layer {layer_idx!r}")
        listed = experts.tolist() if isinstance(experts, Tensor) else experts
        for layer in found:
            if layer.model_config.moe_load_balancer is None:
                raise ValueError(f"layer {layer_idx} was built without moe_load_balancer")
            sizes = len(layer.placement), layer.problem.num_experts
            yield layer, checked_assignment(layer_idx, listed, *sizes)

    def _move_now(self, layers: Sequence[ConfigurableMoE], chosen: Sequence[list[int]]) -> None:
        try:
            self._start(list(map(Snapshot, layers)), lambda _: chosen)
            self._finish(must_succeed=True)
        except BaseException:  # or a later step would complete what the caller saw fail
            self._round = self._channel = None
            raise

    def _read_loads(self) -> None:
        indices = self._turns[: self._layers_per_round]
        self._turns = self._turns[len(indices) :] + indices
        self._next_round = self._steps + self._interval
        loads = HostCopy(torch.cat([self._window.own_share(index) for index in indices]))
        self._due = indices, loads
        # A GPU's are awaited in the next step, when it has that iteration's work to go on with.
        if not loads.is_queued:
            self._start_due_round()

    def _start_due_round(self) -> None:
        if self._due is not None:
            (indices, loads), self._due = self._due, None
            snapshots = [Snapshot(self._layers[index]) for index in indices]
            self._start(snapshots, functools.partial(self._planner.choose, snapshots, loads.wait()))

    def _start(self, snapshots: list[Snapshot], choose: Chooser) -> None:
        if self._channel is None:
            self._channel = Channel(self._ranks, self._timeout)
        self._round = Round(snapshots, choose, self._channel, self._timeout)

    def _finish(self, *, must_succeed: bool) -> None:
        self._start_due_round()
        while self._round is not None:
            # In short waits, so that a rank whose peer has failed learns it before the timeout.
            self._round.wait(0.1)
            self._advance_round(is_step=False, must_succeed=must_succeed)

    def _advance_round(self, *, is_step: bool, must_succeed: bool) -> bool:
        """Agree on how the round stands, and act on it. True if any rank has suspended steps."""
        action = "stepping the balancer" if is_step else "waiting for a move"
        snapshots = [] if self._round is None else self._round.snapshots

        def advance() -> bool:
            own = Status.RUNNING if self._round is None else self._round.status, self._suspended
            same = {"the weights being moved": [snapshot.version for snapshot in snapshots]}
            statuses, flags = zip(*self._ranks.gather(action, own, same), strict=True)
            verdict = Status(max(statuses))
            if not (is_step and any(flags)) or verdict > Status.RUNNING:
                self._conclude(verdict, must_succeed=must_succeed)
            return any(flags)

        return _exclusively([snapshot.layer for snapshot in snapshots], advance)

    def _conclude(self, verdict: Status, *, must_succeed: bool) -> None:
        """Act on a verdict that all ranks share, so that all switch or none does."""
        if self._round is None or verdict is Status.RUNNING:
            return
        done, self._round = self._round, None
        self._totals["background_seconds"] += done.seconds
        names = ", ".join(str(snapshot.layer.layer_idx) for snapshot in done.snapshots)
        if verdict is Status.READY:
            verdict = done.finish_staging(self._ranks)
        if verdict is Status.READY:
            self._pause = self._interval
            self._commit(done)
        elif verdict is Status.STALE:
            _log.info("layer %s: reloaded during a move, which is dropped", names)
        else:
            self._totals["failed_rounds"] += 1
            self._pause = min(2 * self._pause, _MAX_PAUSE)
            self._next_round = max(self._next_round, self._steps + self._pause)
            self._channel = None  # it may hold half of a message
            late = f"no end after {self._timeout:g} s" if done.status is Status.STALLED else None
            causes = enumerate(self._ranks.gather("failing to rebalance", late or done.error))
            message = (
                f"rebalancing layer {names} {verdict.name.lower()}, and the old placement stays. "
                + "; ".join(f"rank {rank}: {cause}" for rank, cause in causes if cause)
            )
            if must_succeed or verdict is Status.STALLED:
                raise MoERankError(message)
            _log.warning("%s", message)

    def _commit(self, done: Round) -> None:
        for move in done.moves:
            move.commit()
            self._totals["layer_updates"] += 1
            self._totals["experts_moved"] += move.experts_moved
            self._totals["bytes_moved"] += move.bytes_received
            _log.info(
                "step %d, layer %d: %d experts changed rank, %d bytes came here, in %.1f ms",
                self._steps,
                move.snapshot.layer.layer_idx,
                move.experts_moved,
                move.bytes_received,
                done.seconds * 1e3,
            )


def _exclusively(layers: Sequence[ConfigurableMoE], run: Callable[[], _Result]) -> _Result:
    """`run()`, while no other thread can load or move any of the layers."""
    for layer in layers:
        run = functools.partial(store_of(layer).guard.exclusively, run)
    return run()
