"""Connections between a layer's ranks that no forward pass shares."""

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


class Channel:
    """A background thread can use it in any order with the layers' collectives, and a timeout
    here breaks nothing of theirs. Opening one is a collective."""

    def __init__(self, ranks: Ranks, device: torch.device, timeout: float) -> None:
        self.rank, self.size, self.device = ranks.index, ranks.size, device
        self._group: Any = None
        if ranks.group is None:
            return
        # `dist.new_group` would need either every rank of the world, or that all members have
        # made the same number of groups before.
        name = ranks.gather_json(uuid.uuid4().hex)[0]
        store = dist.PrefixStore(name, ranks.group.get_group_store())  # type: ignore[attr-defined]
        is_nccl = f"{device.type}:nccl" in dist.get_backend_config(ranks.group)
        backend: Any = dist.ProcessGroupNCCL if is_nccl else dist.ProcessGroupGloo
        self._group = backend(store, self.rank, self.size, timeout=timedelta(seconds=timeout))
        self.device = device if is_nccl else torch.device("cpu")

    def add_up(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks, on the host."""
        total = tensor.to(self.device, copy=True)
        if self._group is not None:
            self._group.allreduce([total]).wait()
        return total.cpu()

    def exchange(self, messages: Iterable[Message]) -> None:
        """Send and receive. Two ranks must list the messages between them in the same order."""
        pending = []
        for peer, tensor, outgoing in messages:
            if tensor.numel():
                post = self._group.send if outgoing else self._group.recv
                pending.append(post([tensor.view(-1).view(torch.uint8)], peer, 0))
        for work in pending:
            work.wait()
