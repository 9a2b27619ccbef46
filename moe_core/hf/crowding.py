"""Decodes on fewer threads while another program has some of the cores.

A step has hundreds of short parallel regions, torch's and ours, and each waits for every thread.
One that has lost its core holds up the rest for a whole time slice, so fewer threads are faster.
"""

import threading
import time
from typing import Any

import torch
from torch import Tensor, nn

from moe_core.resolution.discovery import dense_kernels

# In seconds: how much decoding is judged at once; how long fewer threads are kept before all are
# tried again; and how long they are not tried after they did not help.
_WINDOW, _KEPT, _RESTED = 0.1, 3.0, 20.0
_MISSING_CORES = 0.4  # an idle machine gives the threads more than their number less this


class Throttle:
    """Chooses a number of threads from the steps' times."""

    def __init__(self) -> None:
        self.limit: int | None = None
        self._steps, self._seconds, self._cpu_seconds = 0, 0.0, 0.0
        self._crowded_pace = self._until = 0.0
        self._was_crowded = False

    def record(self, seconds: float, cpu_seconds: float, threads: int, now: float) -> None:
        self._steps += 1
        self._seconds += seconds
        self._cpu_seconds += cpu_seconds
        if self._seconds < _WINDOW:
            return
        pace, cores = self._seconds / self._steps, self._cpu_seconds / self._seconds
        self._steps, self._seconds, self._cpu_seconds = 0, 0.0, 0.0
        if self.limit is None:
            is_crowded = now >= self._until and threads > 1 and cores < threads - _MISSING_CORES
            if is_crowded and self._was_crowded:  # twice, since the first step is slow anyway
                self.limit, self._crowded_pace, self._until = max(int(cores), 1), pace, now + _KEPT
            self._was_crowded = is_crowded
        elif pace > self._crowded_pace:  # the threads were asleep, not crowded out
            self.limit, self._until, self._was_crowded = None, now + _RESTED, False
        elif now >= self._until:
            self.limit = None


class _Caller(threading.local):
    """Each calling thread has a team of its own."""

    def __init__(self) -> None:
        self.throttle = Throttle()
        self.started: tuple[float, float] | None = None
        self.lowered: tuple[int, int] | None = None  # from, to


_caller = _Caller()


def yield_to_other_programs(model: nn.Module) -> None:
    if _before_step not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_step, with_kwargs=True)
        model.register_forward_hook(_after_step, always_call=True)


def _before_step(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        return
    _restore_threads()  # Ctrl-C skips the hook after a step
    ids, _caller.started = kwargs.get("input_ids"), None
    if isinstance(ids, Tensor) and ids.is_cpu and ids.shape[-1:] == (1,):
        limit, threads = _caller.throttle.limit, torch.get_num_threads()
        is_lower = limit is not None and limit < threads and not _is_compiled(model)
        if limit and is_lower and (kernels := dense_kernels()):
            _caller.lowered = threads, limit
            kernels.set_own_threads(limit)
        _caller.started = time.perf_counter(), time.process_time()


def _after_step(model: nn.Module, args: Any, output: Any) -> None:
    if torch.compiler.is_compiling():
        return
    _restore_threads()
    if _caller.started is not None:
        (start, cpu_start), now = _caller.started, time.perf_counter()
        _caller.started, cpu_seconds = None, time.process_time() - cpu_start
        _caller.throttle.record(now - start, cpu_seconds, torch.get_num_threads(), now)


def _is_compiled(model: nn.Module) -> bool:
    """In any part. Each number of threads would compile it again."""
    return any(m._compiled_call_impl or "forward" in vars(m) for m in model.modules())


def _restore_threads() -> None:
    if _caller.lowered is not None and (kernels := dense_kernels()):
        threads, limit = _caller.lowered
        if torch.get_num_threads() == limit:  # or else the user has chosen anew
            kernels.set_own_threads(threads)
        _caller.lowered = None
