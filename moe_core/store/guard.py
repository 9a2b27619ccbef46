"""Makes each write to a layer atomic, for other threads and under Ctrl-C.

A write is a function that can safely run twice. It is first noted as pending, and then run while no
call is. If it is interrupted, whoever comes next runs it again, so it happens whole or not at all.

Locks are only ever taken by a `with` statement of their own. An interrupt can separate an `acquire`
from its `try`, or a Python context manager from its exit, and would leave the lock held.
"""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, TypeVarTuple

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

# A reader takes one of these locks and a writer all, so readers seldom wait for each other.
_READER_LOCKS = 31
_guards: "weakref.WeakSet[WriteGuard]" = weakref.WeakSet()


class WriteGuard:
    def __init__(self) -> None:
        self._pending: Callable[[], None] | None = None
        self._make_locks()
        _guards.add(self)

    def read(self, run: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """`run(*arguments)`, with no write under way."""
        lock = self._readers[threading.get_ident() % _READER_LOCKS]
        while True:
            with lock:
                if self._pending is None:
                    return run(*arguments)
            if lock._is_owned():  # this read is inside another, which holds the write back
                return run(*arguments)
            self._finish_pending()

    def exclusively(self, run: Callable[[], _Result]) -> _Result:
        """`run()`, while no other thread can write. It may prepare a write, and `commit` it."""
        if self._readers[threading.get_ident() % _READER_LOCKS]._is_owned():
            raise RuntimeError("a layer cannot be loaded or moved from inside its own forward pass")
        with self._writer:
            self._finish_pending()
            return run()

    def commit(self, write: Callable[[], None]) -> None:
        """Only inside `exclusively`."""
        try:
            self._pending = write
            self._finish_pending()
        finally:
            self._finish_pending()  # at once, since a captured graph does not come through `read`

    def _finish_pending(self) -> None:
        if self._pending is not None:
            self._write_holding(self._readers)

    def _write_holding(self, locks: Sequence[Any]) -> None:
        if locks:
            with locks[0]:
                self._write_holding(locks[1:])
        elif self._pending is not None:
            self._pending()
            self._pending = None

    def _make_locks(self) -> None:
        self._writer = threading.RLock()
        self._readers: list[Any] = [threading.RLock() for _ in range(_READER_LOCKS)]


def _forget_other_threads() -> None:
    """They do not exist in a forked child, and would never release their locks."""
    for guard in _guards:
        guard._make_locks()


os.register_at_fork(after_in_child=_forget_other_threads)
