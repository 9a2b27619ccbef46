"""A group's shared memory: making it, and deciding when a wait for another rank is hopeless.

Each rank owns an inbox. It is a file without a name, which the others open through /proc. So only
the same user can reach it, /dev/shm's size does not matter, and the system frees it when the last
rank has gone, however that happened.
"""

import ctypes
import json
import mmap
import os
import secrets
from collections.abc import Callable, Sequence
from typing import BinaryIO, NamedTuple, TypeVar, TypeVarTuple

from .errors import MoERankError
from .interrupts import let_interrupt_through

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

# Longer messages pass through a slice in pieces, so its size sets no limit.
_SLICE_BYTES, _LEAST_SLICE_BYTES, _INBOX_BYTES = 2**19, 2**15, 2**22
# A sleeping rank takes long to wake, so one that has a core of its own first spins for this long.
_SPIN_SECONDS, _CROWDED_SPIN_SECONDS = 2e-3, 1e-5


class Address(NamedTuple):
    """Where the other ranks find an inbox."""

    path: str
    name: str
    cores: Sequence[int]


class Inbox:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._memory = file, mmap.mmap(file.fileno(), 0)
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    @classmethod
    def create(cls, size: int) -> "tuple[Inbox, Address]":
        from . import _channel

        name = f"moe-core-{secrets.token_hex(16)}"
        file = open(os.memfd_create(name), "r+b", buffering=0)  # noqa: SIM115
        os.fchmod(file.fileno(), 0o600)
        # Now, so that a lack of room is an error here, and not a SIGBUS in some later call.
        os.posix_fallocate(file.fileno(), 0, _channel.inbox_bytes(size, _slice_bytes(size)))
        inbox = cls(file)
        os.lockf(file.fileno(), os.F_TLOCK, 0)  # the system releases it when this process ends
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        return inbox, Address(path, name, sorted(os.sched_getaffinity(0)))

    @classmethod
    def open(cls, address: Address) -> "Inbox":
        # On another host, that path may well be some other process's file.
        if os.readlink(address.path).removesuffix(" (deleted)") != f"/memfd:{address.name}":
            raise FileNotFoundError(f"{address.path} is another file here")
        return cls(open(address.path, "r+b", buffering=0))

    def has_owner(self) -> bool:
        try:
            os.lockf(self._file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
        return False

    def __del__(self) -> None:
        self._file.close()


class Channel:
    """The native exchange over the ranks' inboxes. `timeout()` is the group's, in seconds."""

    def __init__(
        self,
        inboxes: Sequence[Inbox],
        addresses: Sequence[Address],
        rank: int,
        timeout: Callable[[], float],
    ) -> None:
        from . import _channel

        cores = {core for address in addresses for core in address.cores}
        spin = _SPIN_SECONDS if len(cores) >= len(inboxes) else _CROWDED_SPIN_SECONDS
        starts = [inbox.start for inbox in inboxes]
        watch = _Watch(inboxes, timeout)  # which keeps the memory mapped
        self.native = _channel.Channel(starts, rank, _slice_bytes(len(inboxes)), spin, watch)
        self._extension = _channel

    def gather(self, data: bytes) -> list[bytes]:
        return self.run(self.native.gather, data)

    def run(self, exchange: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """One of `native`'s methods."""
        try:
            return exchange(*arguments)
        except self._extension.PeerMessage as error:
            rank, _, text = str(error).partition(" ")
            message = json.loads(text)
            cause = f"rank {rank} is {message['action']}, so the ranks are out of step"
            if "error" in message:
                cause = f"rank {rank} failed at {message['action']}: {message['error']}"
            raise MoERankError(cause) from None
        except self._extension.Abandoned as error:
            # A rank cannot tell the call that was given up from the next, so none may go on.
            raise MoERankError(
                f"{error}: it was interrupted, or a rank did not answer. The ranks may be out of "
                "step. To go on, call a layer's comm.close() on all of them"
            ) from None


class _Watch:
    """The native code calls it every few milliseconds of a long wait. It raises to end the wait."""

    def __init__(self, inboxes: Sequence[Inbox], timeout: Callable[[], float]) -> None:
        self._inboxes, self._timeout = inboxes, timeout
        self._gone: set[int] = set()

    def __call__(self, awaited: list[int], seconds: float) -> None:
        let_interrupt_through()
        # Only those that were gone last time too: a rank may send its last rows and then exit.
        if lost := self._gone.intersection(awaited):
            raise MoERankError(f"rank {min(lost)} has exited, or closed its shared memory")
        self._gone = {rank for rank in awaited if not self._inboxes[rank].has_owner()}
        if seconds > (timeout := self._timeout()):
            raise MoERankError(
                f"rank {awaited[0]} did not answer within the group's timeout, {timeout:g} s"
            )


def _slice_bytes(size: int) -> int:
    return max(min(_SLICE_BYTES, _INBOX_BYTES // size // 64 * 64), _LEAST_SLICE_BYTES)
