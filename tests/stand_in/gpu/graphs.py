"""CUDA graphs: a list of operations on fixed addresses, with none of the Python around them."""

import contextlib
import threading

import torch

from . import memory, streams
from .streams import CudaError


class CUDAGraph:
    """Operations do run during a capture, to give shapes. Its end takes their effects back."""

    def __init__(self):
        self._steps, self._reads, self._writes, self._saved = [], set(), set(), {}
        self.error = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._stream = streams.current_stream()
        if self._stream is streams.default_stream():
            raise CudaError("a graph must be captured on a stream other than the default")
        self.thread, self.mode = threading.current_thread(), capture_error_mode
        self._stream.graph = self
        streams.captures.append(self)

    def add(self, run, reads, writes):
        self._steps.append(run)
        self._reads.update(reads)
        self.will_write(writes)

    def will_write(self, allocations, before=None):
        """`before` has their bytes, if they have been written already."""
        for allocation in set(allocations) - self._writes:
            self._writes.add(allocation)
            if allocation.graph is not self:
                old = before[allocation] if before else memory.bytes_of(allocation.host)
                self._saved[allocation] = old.clone()

    def capture_end(self):
        streams.captures.remove(self)
        captured = [stream for stream in streams.Stream.every if stream.graph is self]
        if not all(self._stream.follows(stream, stream.clock[stream]) for stream in captured):
            self.error = self.error or "a stream has not joined the capturing stream again"
        for stream in captured:
            stream.graph = None
            streams.finish({stream: stream.clock[stream]})
        with memory.unobserved():
            for allocation in self._writes:
                memory.bytes_of(allocation.host)[:] = self._saved.pop(allocation, memory.UNWRITTEN)
        if self.error:
            raise CudaError(f"the capture failed: {self.error}")

    def replay(self):
        if self.error:
            raise CudaError(f"the capture failed: {self.error}")
        if any(a.is_freed and a.graph is None for a in self._reads | self._writes):
            raise CudaError("the graph uses memory that has been freed")
        stream = streams.current_stream(self._stream.device)
        memory.launch("replay", stream, self._run, self._reads, self._writes)
        self._run()

    def pool(self):
        return None

    def _run(self):
        with torch.inference_mode(), memory.unobserved():
            for step in self._steps:
                step()


@contextlib.contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    streams.synchronize()
    with streams.on_stream(stream or streams.Stream()):
        graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            graph.capture_end()
