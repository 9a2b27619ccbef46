"""Real processes in a gloo group on this machine, started once and used for many cases."""

import contextlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

_Result = TypeVar("_Result")


class RankFailure(RuntimeError):
    """A rank raised, died or did not answer. The message has each rank's traceback."""


class RankPool:
    """`size` ranks of one thread each. After a failure it starts afresh at the next `run`."""

    def __init__(self, size: int, *, timeout: float = 120) -> None:
        """`timeout`, in seconds, bounds each collective."""
        self.size, self._timeout = size, timeout
        self._workers: list[tuple[BaseProcess, Connection]] = []
        self._cleanup = contextlib.ExitStack()

    def run(self, fn: Callable[..., _Result], *args: Any, limit: float = 900) -> list[_Result]:
        """Call a module-level function on every rank, for at most `limit` seconds."""
        if not self._workers:
            self._start()
        # Plain pickle copies tensors; multiprocessing's would share them between the ranks.
        task = pickle.dumps((fn, args))
        for _, pipe in self._workers:
            pipe.send_bytes(task)
        answers: dict[Connection, tuple[bool, Any]] = {}
        deadline = time.monotonic() + limit
        while waiting := [pipe for _, pipe in self._workers if pipe not in answers]:
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            for pipe in waiting:
                if not ready:
                    answers[pipe] = (False, "no answer")
                elif pipe in ready:
                    answers[pipe] = _receive(pipe)
                    if not answers[pipe][0]:  # the others may be waiting for it in a collective
                        deadline = min(deadline, time.monotonic() + 5)
        in_order = [answers[pipe] for _, pipe in self._workers]
        if failures := [f"rank {r}: {text}" for r, (ok, text) in enumerate(in_order) if not ok]:
            self.close()
            raise RankFailure("\n".join(failures))
        return [result for _, result in in_order]

    def close(self) -> None:
        for _, pipe in self._workers:
            pipe.close()  # which asks a rank to finish
        deadline = time.monotonic() + 5
        for process, _ in self._workers:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
        self._workers = []
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        store = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory())) / "store"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])  # imported once, not once for each rank
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (theirs, str(store), rank, self.size, self._timeout, dict(os.environ))
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))


def _receive(pipe: Connection) -> tuple[bool, Any]:
    try:
        answer: tuple[bool, Any] = pickle.loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        return False, "the process died"
    return answer


def _serve(
    pipe: Connection, store: str, rank: int, size: int, timeout: float, environment: dict[str, str]
) -> None:
    os.environ.update(environment)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{store}",
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
    )
    with contextlib.suppress(EOFError):
        while task := pipe.recv_bytes():
            try:
                fn, args = pickle.loads(task)
                answer = pickle.dumps((True, fn(*args)))
            except BaseException:  # pytest's failures are no Exception
                answer = pickle.dumps((False, traceback.format_exc()))
            pipe.send_bytes(answer)
