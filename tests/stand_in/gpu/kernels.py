"""Triton's launches, run by its interpreter."""

import contextlib
import dataclasses
import os
import sys

import numpy as np
import torch

from . import memory, streams
from .streams import CudaError

_skipping = []


@contextlib.contextmanager
def kernels_skipped():
    """Launches are checked and counted, but write nothing."""
    _skipping.append(True)
    try:
        yield
    finally:
        _skipping.pop()


def register():
    if "triton" in sys.modules:
        raise RuntimeError("the stand-in must be installed before triton is imported")
    # Triton's own functions are decorated as it is imported. Afterwards the variable must be gone,
    # or the layer would know of the interpreter, and not choose the unit as it does on a GPU.
    os.environ["TRITON_INTERPRET"] = "1"
    import triton
    from triton.runtime.interpreter import InterpretedFunction
    from triton.tools.tensor_descriptor import TensorDescriptor

    triton.knobs.runtime.interpret = True
    del os.environ["TRITON_INTERPRET"]
    interpret = InterpretedFunction.run

    @memory.unobserved()
    def run(kernel, *args, **kwargs):
        name, stream, used = f"triton.{kernel.__name__}", streams.current_stream(), set()

        def on_host(value):
            if isinstance(value, TensorDescriptor):
                return dataclasses.replace(value, base=on_host(value.base))
            if type(value) is tuple:
                return tuple(map(on_host, value))
            if isinstance(value, torch.Tensor):
                if value.device != stream.device:
                    raise CudaError(
                        f"{name} runs on {stream.device}, but got a {value.device} tensor"
                    )
                used.add(memory.allocation_of(value))
            return memory.on_host(value)

        args, kwargs = on_host(args), {key: on_host(value) for key, value in kwargs.items()}
        if _skipping:
            return memory.launch(name, stream, lambda: None, used)

        def compute():
            with streams.lock, np.errstate(all="ignore"):  # the interpreter has global state
                interpret(kernel, *args, **kwargs)

        # Nothing declares what a kernel writes, so it is taken to be what has changed.
        before = {allocation: memory.bytes_of(allocation.host).clone() for allocation in used}
        compute()
        writes = [a for a in used if not torch.equal(before[a], memory.bytes_of(a.host))]
        if stream.graph is not None:
            stream.graph.will_write(writes, before)
        memory.launch(name, stream, compute, used, writes)

    InterpretedFunction.run = run
