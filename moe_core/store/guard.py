"""Makes each write to a layer atomic, for other threads and under Ctrl-C.

A write is a function that can safely run twice. It is first noted as pending, and then run while no
call is. If it is interrupted, whoever comes next runs it again, so it happens whole or not at all.

Locks are only ever taken by a `with` statement of their own. An interrupt can separate an `acquire`
from its `try`, or a Python context manager from its exit, and would leave the lock held.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

_guards: "weakref.WeakSet[WriteGuard]" = weakref.WeakSet()


class WriteGuard:
    def __init__(self) -> None:
        self._pending: Callable[[], None] | None = None
        self._make_locks()
        _guards.add(self)

    def read(self, run: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """`run(*arguments)`, with no write under way. Readers never wait for each other."""
        thread = threading.get_ident()
        lock = self._readers.get(thread) or self._readers.setdefault(thread, threading.RLock())
        while True:
            with lock:
                if self._pending is None:
                    return run(*arguments)
            if lock._is_owned() or self._committing._is_owned():  # inside our own read or write
                return run(*arguments)
            self._finish_pending()

    def exclusively(
        self, run: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """`run(*arguments)`, while no other thread can write. It may `commit` a write."""
        if (lock := self._readers.get(threading.get_ident())) and lock._is_owned():
            raise RuntimeError("a layer cannot be loaded or moved from inside its own forward pass")
        with self._writer:
            self._finish_pending()
            return run(*arguments)

    def commit(self, write: Callable[[], None]) -> None:
        with self._committing:  # so that no reader takes the write over, on a stream of its own
            try:
                self._pending = write
                self._finish_pending()
            finally:
                self._finish_pending()  # at once: a captured graph does not come through `read`

    def _finish_pending(self) -> None:
        with self._committing:
            if self._pending is not None:
                for lock in list(self._readers.values()):
                    with lock:  # its call has ended, and its next will see the pending write
                        pass
                self._pending()
                self._pending = None

    def _make_locks(self) -> None:
        self.cache_lock = threading.RLock()  # for calls that refill slots, and so take turns
        self._writer = threading.RLock()
        self._committing: Any = threading.RLock()
        self._readers: dict[int, Any] = {}  # by thread


def _forget_other_threads() -> None:
    """They do not exist in a forked child, and would never release their locks."""
    for guard in _guards:
        guard._make_locks()


os.register_at_fork(after_in_child=_forget_other_threads)
