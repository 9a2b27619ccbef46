"""Runs jobs in worker processes, so that a kernel that faults or hangs loses only its own job."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal

import torch

Status = Literal["passed", "failed", "skipped", "unfinished"]

# Each costs a new start. After this many, more would only repeat a known fault.
MOST_LOST_WORKERS = 64
_MOST_KEPT_BYTES = 2**28


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str = ""
    value: Any = None
    seconds: float = 0.0


@dataclass(frozen=True, eq=False)
class Job:
    group: str  # what its outcome is counted under
    name: str
    run: Callable[[], Outcome]  # it must be picklable
    limit: float = 180  # seconds, after which it is taken to hang
    is_large: bool = False  # it needs so much GPU memory that only one such may run


def run_jobs(
    jobs: Sequence[Job], workers: int, deadline: float, logs: Path, label: str
) -> Iterator[dict[Job, Outcome]]:
    """Starts jobs in order, and yields those that have ended, at least once a second.

    A job that has not ended by the deadline is never yielded. `logs` gets a file for each worker.
    """
    waiting, idle, busy, started, lost = list(jobs), list[_Worker](), list[_Worker](), 0, 0
    threads = max(1, count_cores() // workers)
    try:
        while (waiting or busy) and time.monotonic() < deadline:
            while len(busy) < workers:
                has_room = not any(worker.job.is_large for worker in busy)
                if not (job := next((j for j in waiting if has_room or not j.is_large), None)):
                    break
                if not idle:
                    started += 1
                    idle.append(_Worker(logs / f"{label}-{started}.log", threads))
                busy.append(idle.pop())
                busy[-1].start(job)
                waiting.remove(job)
            wait([worker.connection for worker in busy], timeout=1)
            ended = {}
            for worker in list(busy):
                if answer := worker.answer():
                    ended[worker.job], is_usable = answer
                    busy.remove(worker)
                    if is_usable:
                        idle.append(worker)
                    else:
                        _stop([worker])
                        lost += 1
            if lost >= MOST_LOST_WORKERS and waiting:
                print(f"{lost} workers were lost, so no more jobs are started", flush=True)
                waiting.clear()
            yield ended
    finally:
        _stop(busy + idle, traced=busy)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class _Worker:
    def __init__(self, log: Path, threads: int) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.log = log
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, log, threads))
        self.process.start()
        theirs.close()

    def start(self, job: Job) -> None:
        self.job, self.since = job, time.monotonic()
        self.note(f"start {job.name}")
        with contextlib.suppress(ConnectionError):  # `answer` reports that it has died
            self.connection.send(job.run)

    def answer(self) -> tuple[Outcome, bool] | None:
        """Once the job has ended: its outcome, and whether this worker can take another."""
        seconds, is_usable = time.monotonic() - self.since, False
        if self.connection.poll():
            try:
                outcome, is_usable = self.connection.recv()
            except (EOFError, ConnectionError):
                self.process.join(2)
                outcome = Outcome("failed", f"its process ended with {self.process.exitcode}")
        elif seconds > self.job.limit:
            _stop([self], traced=[self])
            outcome = Outcome("failed", f"it did not end within {self.job.limit:.0f} s")
        else:
            return None
        self.note(f"{outcome.status} in {seconds:.1f} s. {outcome.detail}")
        if outcome.status == "failed":
            is_usable &= not self.job.is_large  # a kept traceback would hold its memory
            outcome = replace(outcome, detail=f"{outcome.detail} (see {self.log.name})")
        return replace(outcome, seconds=seconds), is_usable

    def note(self, line: str) -> None:
        with self.log.open("a") as file:
            print(time.strftime("%H:%M:%S"), line, file=file)


def _stop(workers: Sequence[_Worker], traced: Iterable[_Worker] = ()) -> None:
    """Kills workers and what they started. The traced ones first write their stacks to the log."""
    traced = list(traced)
    for worker in traced:
        worker.process.terminate()
    until = time.monotonic() + 1
    for worker in traced:
        worker.process.join(max(0, until - time.monotonic()))
    for worker in workers:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.process.pid, signal.SIGKILL)
        worker.process.kill()  # it may not have made its group yet
    for worker in workers:
        worker.process.join(5)


def _serve(connection: Connection, log: Path, threads: int) -> None:
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    torch.set_num_threads(threads)
    while True:
        run = connection.recv()
        try:
            outcome = run()
        except Exception as error:
            traceback.print_exc()
            outcome = Outcome("failed", f"{type(error).__name__}: {error}")
        fault = _clean_up()
        if fault and outcome.status != "failed":
            outcome = Outcome("failed", fault)
        connection.send((outcome, not fault))


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _clean_up() -> str:
    """Frees the job's memory, and says what is wrong with the CUDA context, if anything."""
    if not torch.cuda.is_available():
        return ""
    try:
        torch.cuda.synchronize()
        torch.randn(1, device="cuda")  # a failed graph capture can leave the generator broken
        if torch.cuda.memory_reserved() > _MOST_KEPT_BYTES:
            gc.collect()
            torch.cuda.empty_cache()
    except RuntimeError as error:
        return f"it left CUDA unusable: {error}"
    if torch.cuda.current_stream() != torch.cuda.default_stream():
        return "it left another stream current"
    return ""
