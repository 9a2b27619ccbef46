"""One round of rebalancing, run by a background thread: choose placements, and stage them."""

import enum
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from .channel import Channel
from .moves import Move, Snapshot

# Gives each layer's new placement, the same on every rank.
Chooser = Callable[[Channel], Sequence[list[int]]]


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
        stream = None
        if (device := snapshots[0].layer.device).type == "cuda":
            stream = torch.cuda.Stream(device)
            stream.wait_stream(torch.cuda.current_stream(device))
        self._thread = threading.Thread(
            target=self._run, args=(choose, channel, stream), name="moe-core-eplb"
        )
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
        self._thread.join(min(most_seconds, self._timeout - self.seconds))

    def _run(self, choose: Chooser, channel: Channel, stream: "torch.cuda.Stream | None") -> None:
        try:
            with ExitStack() as stack:
                if stream is not None:
                    stack.enter_context(torch.cuda.stream(stream))
                    stack.callback(stream.synchronize)
                self.moves = [
                    Move(snapshot, placement, channel.device)
                    for snapshot, placement in zip(self.snapshots, choose(channel), strict=True)
                    if placement != snapshot.placement
                ]
                for move in self.moves:
                    move.stage(channel)
        except Exception as error:
            self.error = f"{type(error).__name__}: {error}"
        self._ended = time.monotonic()
