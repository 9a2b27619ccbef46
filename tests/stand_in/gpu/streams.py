"""Devices, streams and events: what is known to come before what, and a log of it all.

Work is done as soon as it is queued. Order is only bookkeeping: each stream numbers its operations,
and a clock maps streams to the last of their operations that something is known to follow.
"""

import contextlib
import threading
import time
import traceback
from typing import NamedTuple

import torch

DEVICE_COUNT = 2
lock = threading.RLock()
finished = {}  # the host's clock
captures = []  # the graphs that are being captured
late_errors = []  # found where nothing can raise; as on a GPU, the next operation does
_arrivals = []  # (stream, number, deliver) of each copy to the host that nobody has waited for
_logs = []


class CudaError(RuntimeError):
    """On a GPU this would be an error, a hang or a wrong value."""


class Entry(NamedTuple):
    kind: str  # "operation", "wait", "message" (over gloo) or "allocation"
    name: str
    device: int | None
    thread: str


class Log:
    def __init__(self):
        self.entries = []

    @property
    def operations(self):
        return [entry.name for entry in self.entries if entry.kind == "operation"]

    @property
    def waits(self):
        return [entry.name for entry in self.entries if entry.kind == "wait"]


@contextlib.contextmanager
def recording():
    """What every thread does meanwhile."""
    _logs.append(log := Log())
    try:
        yield log
    finally:
        _logs.remove(log)


def note(kind, name, device=None):
    for log in _logs:
        log.entries.append(Entry(kind, name, device, threading.current_thread().name))


class _Current(threading.local):
    """Every thread starts on device 0 and its default stream."""

    waits_raise = False  # torch.cuda.set_sync_debug_mode sets it on the class, for all threads

    def __init__(self):
        self.device, self.streams = 0, {}


current = _Current()


def index_of(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index >= DEVICE_COUNT:
        raise CudaError(f"invalid device ordinal {index}")
    return current.device if index is None or index < 0 else index


def set_device(device):
    current.device = index_of(device)


class DeviceGuard:
    def __init__(self, device):
        self.index = index_of(device)

    def __enter__(self):
        self._before, current.device = current.device, self.index

    def __exit__(self, *_):
        current.device = self._before


def _advance(clock, other):
    for stream, number in list(other.items()):
        clock[stream] = max(number, clock.get(stream, 0))


class Stream:
    every = []  # noqa: RUF012

    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", index_of(device))
        self.clock = {self: 0}
        self.graph = None  # that captures it
        self.cuda_stream = len(self.every)
        self.every.append(self)

    def follows(self, other, number):
        """Whether whatever is queued here next comes after that operation of `other`."""
        return number <= max(self.clock.get(other, 0), finished.get(other, 0))

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        _advance(self.clock, event.clock)
        if event.graph in captures:
            self.graph = event.graph

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        wait("Stream.synchronize", self.clock)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.clock, self.graph, self._time = {}, None, None

    def record(self, stream=None):
        stream = stream or current_stream()
        self.clock, self.graph, self._time = dict(stream.clock), stream.graph, time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        forbid_in_capture("Event.query")
        finish(self.clock)
        return True

    def synchronize(self):
        wait("Event.synchronize", self.clock)

    def elapsed_time(self, end):
        return (end._time - self._time) * 1e3


_defaults = [Stream(index) for index in range(DEVICE_COUNT)]


def default_stream(device=None):
    return _defaults[index_of(device)]


def current_stream(device=None):
    return current.streams.get(index_of(device)) or default_stream(device)


@contextlib.contextmanager
def on_stream(stream):
    stream = stream or current_stream()
    index, before = stream.device.index, current_stream(stream.device)
    with DeviceGuard(index):
        current.streams[index] = stream
        try:
            yield
        finally:
            current.streams[index] = before


def synchronize(device=None):
    here = [stream for stream in Stream.every if stream.device.index == index_of(device)]
    wait("synchronize", *(stream.clock for stream in here))


def forbid_in_capture(what, *, in_own_thread=True):
    """In CUDA's default mode, such a call from any thread spoils a capture."""
    for graph in captures:
        is_own = graph.thread is threading.current_thread()
        if in_own_thread if is_own else graph.mode == "global":
            graph.error = f"{what} during a graph capture" + (
                "" if is_own else " of another thread"
            )
            raise CudaError(graph.error)


def wait(what, *clocks):
    """The host waits for the device."""
    frames = (f for f, _ in traceback.walk_stack(None) if "/moe_" in f.f_code.co_filename)
    if frame := next(frames, None):
        what += f" at moe_{frame.f_code.co_filename.rpartition('/moe_')[2]}:{frame.f_lineno}"
    forbid_in_capture(f"a host wait ({what})")
    if current.waits_raise and "synchronize" not in what:
        raise CudaError(f"called a synchronizing CUDA operation: {what}")
    note("wait", what)
    for clock in clocks:
        finish(clock)


def finish(clock):
    with lock:
        _advance(finished, clock)
        for arrival in [a for a in _arrivals if a[1] <= finished.get(a[0], 0)]:
            _arrivals.remove(arrival)
            arrival[2]()


def when_finished(stream, deliver):
    """Call `deliver` once the host has waited for all that is now queued on `stream`."""
    _arrivals.append((stream, stream.clock[stream], deliver))
