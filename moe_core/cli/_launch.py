"""The device and the ranks that a command runs on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"--device takes cpu, cuda or cuda:N, not {name!r}")
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"there is no CUDA device {index}: torch finds {count}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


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
