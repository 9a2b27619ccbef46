"""One round of rebalancing, run by a background thread: choose placements, and stage them."""

import atexit
import enum
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from .channel import Channel
from .moves import Move, Snapshot

# Gives each layer's new placement, the same on every rank.
Chooser = Callable[[Channel], Sequence[list[int]]]
_rounds: "weakref.WeakSet[Round]" = weakref.WeakSet()


class Status(enum.IntEnum):
    """Of one rank. The highest among the ranks is the verdict of all."""

    STAGED = 0
    STALE = 1  # the layer was reloaded or rebuilt meanwhile
    RUNNING = 2
    FAILED = 3
    STALLED = 4


class Round:
    def __init__(
        self, snapshots: list[Snapshot], choose: Chooser, channel: Channel, timeout: float
    ) -> None:
        self.snapshots = snapshots
        self.moves: list[Move] = []
        self.error: str | None = None
        self._timeout = timeout
        self._started = time.monotonic()
        self._ended: float | None = None
        if channel.stream is not None:
            channel.stream.wait_stream(torch.cuda.current_stream(channel.stream.device))
        self._thread = threading.Thread(
            target=self._run, args=(choose, channel), name="moe-core-eplb", daemon=True
        )
        _rounds.add(self)
        self._thread.start()

    @property
    def seconds(self) -> float:
        return (self._ended or time.monotonic()) - self._started

    @property
    def status(self) -> Status:
        has_ended = self._ended is not None
        if has_ended and self.error is None:
            return Status.STALE if any(s.is_stale for s in self.snapshots) else Status.STAGED
        if self.seconds >= self._timeout:
            return Status.STALLED
        return Status.FAILED if has_ended else Status.RUNNING

    def wait(self, most_seconds: float = math.inf) -> None:
        """Until the round has ended here, or has stalled."""
        if self._thread.is_alive():  # an interrupt may have kept it from starting
            self._thread.join(min(most_seconds, self._timeout - self.seconds))

    def _run(self, choose: Chooser, channel: Channel) -> None:
        try:
            with ExitStack() as stack:
                if (stream := channel.stream) is not None:
                    stack.enter_context(torch.cuda.stream(stream))
                    stack.callback(stream.synchronize)
                self.moves = [
                    Move(snapshot, placement, channel.device)
                    for snapshot, placement in zip(self.snapshots, choose(channel), strict=True)
                    if placement != snapshot.placement
                ]
                if self.moves:
                    channel.barrier()  # nothing is sent until every rank has its memory
                for move in self.moves:
                    move.stage(channel)
        except Exception as error:
            self.error = f"{type(error).__name__}: {error}"
        self._ended = time.monotonic()


@atexit.register
def _let_rounds_end() -> None:
    """A thread cut off inside torch aborts the process, and a stalled one must not keep it."""
    for unfinished in list(_rounds):
        unfinished.wait()
