"""The device and the ranks that a command runs on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from ._options import present_device


def choose_device(name: str | None) -> torch.device:
    """As `present_device`. Under torchrun, "cuda" is the GPU of this rank."""
    device = present_device(name)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"--device takes cpu, cuda or cuda:N, got {name!r}")
    if device.type == "cuda":
        if device.index is None:
            device = present_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    return device


@contextmanager
def torchrun_ranks(device: torch.device) -> Iterator[tuple[int, int]]:
    """This rank and the number of ranks, as torchrun has set them."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield 0, 1
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield dist.get_rank(), dist.get_world_size()
    finally:
        dist.destroy_process_group()
