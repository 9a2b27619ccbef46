"""Holding back Ctrl-C, so that no rank leaves a collective step half-way."""

import threading
from typing import Any

# `signal`'s wrappers raise and catch an error for each handler, at a cost that shows in decoding.
import _signal as signal  # type: ignore[import-not-found]  # isort: skip


class HeldInterrupt:
    """Holds one Ctrl-C until the block ends. A second one is raised at once.

    With `ends_waits`, a transport that can leave a wait safely lets the first through there.
    """

    def __init__(self, *, ends_waits: bool = False) -> None:
        self._ends_waits, self._is_heard = ends_waits, False
        self._handler: Any = None

    def __enter__(self) -> None:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and callable(handler := signal.getsignal(signal.SIGINT)):
            self._handler = handler
            _open.append(self)
            signal.signal(signal.SIGINT, self._hear)

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            _open.remove(self)
            self._deliver()

    def _hear(self, *_: object) -> None:
        self._is_heard = True
        signal.signal(signal.SIGINT, self._handler)

    def _deliver(self) -> None:
        if self._is_heard:
            self._is_heard = False
            self._handler(signal.SIGINT, None)


_open: list[HeldInterrupt] = []  # the main thread's; signals are the process's own state


def let_interrupt_through() -> None:
    """For a rank that is waiting for another."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and _open and all(block._ends_waits for block in _open):
        _open[-1]._deliver()
