"""CUDA streams: graph capture, and taking turns at memory that all streams share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class SharedWorkspace:
    """Orders the launches that use a workspace: a lock orders the host, an event the device."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_use: dict[torch.device, torch.Event] = {}

    @contextmanager
    def use(self, device: torch.device) -> Iterator[None]:
        with self._lock:
            if is_capturing():  # an event cannot cross the edge of a graph
                yield
                return
            stream = torch.get_device_module(device).current_stream(device)
            if (event := self._last_use.get(device)) is not None:
                stream.wait_event(event)
            try:
                yield
            finally:
                self._last_use[device] = stream.record_event()
