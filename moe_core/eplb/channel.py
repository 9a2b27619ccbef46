"""Connections between a layer's ranks that no forward pass shares."""

import math
import uuid
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_core.comm.ranks import Ranks


class Message(NamedTuple):
    peer: int
    tensor: Tensor  # contiguous, on the channel's device
    outgoing: bool


def check_timeout(timeout: float) -> None:
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, got {timeout}")


class Channel:
    """A background thread can use it in any order with the layers' collectives.

    Opening one is a collective. Only weights use NCCL, where the layers do: a kernel that waited
    for a rank to finish planning would hold up its GPU, and NCCL's timeout ends the process.
    """

    def __init__(self, ranks: Ranks, device: torch.device, timeout: float) -> None:
        self.rank, self.size, self.device = ranks.index, ranks.size, device
        # One for all rounds, because freed memory is reused only within a stream.
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._control: Any = None
        self._data: Any = None
        if ranks.group is None:
            return
        # `dist.new_group` would need either every rank of the world, or that all members have
        # made the same number of groups before.
        name = ranks.gather("opening a channel", uuid.uuid4().hex)[0]
        parent = ranks.group.get_group_store()

        def connect(backend: Any) -> Any:
            store = dist.PrefixStore(name + backend.__name__, parent)  # type: ignore[attr-defined]
            return backend(store, self.rank, self.size, timeout=timedelta(seconds=timeout))

        self._control = self._data = connect(dist.ProcessGroupGloo)
        if f"{device.type}:nccl" in dist.get_backend_config(ranks.group):
            self._data = connect(dist.ProcessGroupNCCL)
        else:
            self.device = torch.device("cpu")

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks, on the host."""
        total = tensor.to("cpu", copy=True)
        if self._control is not None:
            self._control.allreduce([total]).wait()
        return total

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1, device="cpu"))

    def exchange(self, messages: Iterable[Message]) -> None:
        """Send and receive. Two ranks must list the messages between them in the same order."""
        pending = []
        for peer, tensor, outgoing in messages:
            if tensor.numel():
                post = self._data.send if outgoing else self._data.recv
                pending.append(post([tensor.view(-1).view(torch.uint8)], peer, 0))
        for work in pending:
            work.wait()
