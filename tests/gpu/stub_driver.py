"""A Triton driver for an H100 that is not there. Kernels are compiled, and launches do nothing."""

from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget

from moe_backends.triton_fused.device import Device

STREAM = 7
H100 = Device(place=torch.device("cpu"), sm=90, multiprocessors=132)


class StubDriver:
    """`launch` gets what Triton's launcher would: the grid, stream and function, and the rest."""

    def __init__(self, launch):
        self.launcher_cls = lambda source, metadata: launch
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 227 * 1024},
            load_binary=lambda name, binary, shared, device: (1, (name, hash(binary)), 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return STREAM

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)
