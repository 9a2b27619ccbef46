"""Threads that read in parallel, and that an interrupt cannot leave in a bad state.

An executor's futures take locks in Python code, where Ctrl-C can leave one held. SimpleQueue's are
in C.
"""

import contextlib
import fcntl
import functools
import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue
from typing import Self

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Job = Callable[[], None]
PAGE, PIECE = 2**12, 2**22  # a read starts on a page, and is at most a piece long
_THREADS = 4


class _Landing(threading.local):
    """A direct read needs memory that starts on a page, which a slot's need not."""

    def __init__(self) -> None:
        self.data = np.frombuffer(mmap.mmap(-1, PIECE, mmap.MAP_PRIVATE), np.uint8)


_landing = _Landing()


def read_at(descriptor: int, offset: int, buffers: Sequence[Bytes]) -> bool:
    """False if the file ends early. It passes the page cache by, which would be a second cache
    of the same experts, and whose upkeep takes the cores from the kernel."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # some file systems cannot
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
    size = sum(map(len, buffers))
    data = _landing.data[: size + -size % PAGE]
    if os.preadv(descriptor, [data.data], offset) < size:
        return False
    for buffer in buffers:
        buffer[:], data = data[: len(buffer)], data[len(buffer) :]
    return True


@functools.cache
def _queue_of(process: int) -> SimpleQueue[Job]:
    """By process, since a forked child has none of its parent's threads."""
    jobs: SimpleQueue[Job] = SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    for _ in range(_THREADS):
        threading.Thread(target=serve, name="moe-core reader", daemon=True).start()
    return jobs


class Reads:
    def __init__(self, jobs: Iterable[Job]) -> None:
        self._jobs = [(job, threading.Lock()) for job in jobs]
        self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        self._process, self._is_cancelled = os.getpid(), False

    def start(self) -> Self:
        for job in self._jobs:
            _queue_of(self._process).put(functools.partial(self._run, *job))
        return self

    def wait(self) -> None:
        for error in [self._outcomes.get() for _ in self._jobs]:
            if error is not None:
                raise error

    def cancel(self) -> None:
        """Once this returns, no job is running and none will."""
        self._is_cancelled = True
        for _, running in self._jobs if self._process == os.getpid() else ():
            with running:
                pass

    def _run(self, job: Job, running: "threading.Lock") -> None:
        try:
            with running:
                if not self._is_cancelled:
                    job()
        except Exception as error:
            self._outcomes.put(error)
        else:
            self._outcomes.put(None)
