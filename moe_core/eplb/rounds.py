"""One round of rebalancing: choose placements, and stage them.

A background thread chooses, and stages layers that are on the CPU. It never touches a GPU: a copy,
an allocation or a wait there would break another thread's graph capture.
"""

import atexit
import contextlib
import enum
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence

from moe_core.comm.ranks import Ranks

from .channel import Channel
from .moves import Move, Snapshot

# Gives each layer's new placement, the same on every rank.
Chooser = Callable[[Channel], Sequence[list[int]]]
_rounds: "weakref.WeakSet[Round]" = weakref.WeakSet()


class Status(enum.IntEnum):
    """Of one rank. The highest among the ranks is the verdict of all."""

    READY = 0  # the background thread has done its part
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
        self._channel, self._timeout = channel, timeout
        self._on_host = all(snapshot.device.type == "cpu" for snapshot in snapshots)
        self._changes: list[tuple[Snapshot, list[int]]] = []
        self._started = time.monotonic()
        self._ended: float | None = None
        self._thread = threading.Thread(
            target=self._run, args=(choose,), name="moe-core-eplb", daemon=True
        )
        _rounds.add(self)
        try:
            self._thread.start()
        except RuntimeError as error:
            # Ctrl-C at one point of `start` comes out of CPython as "release unlocked lock".
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise

    @property
    def seconds(self) -> float:
        return (self._ended or time.monotonic()) - self._started

    @property
    def status(self) -> Status:
        has_ended = self._ended is not None
        if has_ended and self.error is None:
            return Status.STALE if any(s.is_stale for s in self.snapshots) else Status.READY
        if self.seconds >= self._timeout:
            return Status.STALLED
        return Status.FAILED if has_ended else Status.RUNNING

    def wait(self, most_seconds: float = math.inf) -> None:
        """Until the round has ended here, or has stalled."""
        if self._thread.is_alive():  # an interrupt may have kept it from starting
            self._thread.join(min(most_seconds, self._timeout - self.seconds))

    def finish_staging(self, ranks: Ranks) -> Status:
        """A collective, once all ranks are READY: stage what is on a GPU. Gives the new verdict."""
        if self._changes and not self._on_host:
            with self._noting_errors():
                self._allocate()
            if any(ranks.gather("staging experts", self.error is not None)):
                return Status.FAILED
            # A failure here raises: sends left unmatched in the layers' own group would be taken
            # for a later call's rows.
            with ranks.all_or_none("sending experts, which leaves the process group unusable"):
                self._transfer()
        return Status.READY

    def _run(self, choose: Chooser) -> None:
        with self._noting_errors():
            chosen = zip(self.snapshots, choose(self._channel), strict=True)
            self._changes = [(old, new) for old, new in chosen if new != old.placement]
            if self._changes and self._on_host:
                self._allocate()
                self._channel.barrier()  # nothing is sent until every rank has its memory
                self._transfer()
        self._ended = time.monotonic()

    def _allocate(self) -> None:
        self.moves = [Move(snapshot, new, self._channel) for snapshot, new in self._changes]

    def _transfer(self) -> None:
        for move in self.moves:
            move.stage()

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = f"{type(error).__name__}: {error}"


@atexit.register
def _let_rounds_end() -> None:
    """A thread cut off inside torch aborts the process, and a stalled one must not keep it."""
    for unfinished in list(_rounds):
        unfinished.wait()
