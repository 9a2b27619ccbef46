"""Threads that read in parallel, and that an interrupt cannot leave in a bad state.

An executor's futures take locks in Python code, where Ctrl-C can leave one held. SimpleQueue's are
in C.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Self

Job = Callable[[], None]
_THREADS = 8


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
