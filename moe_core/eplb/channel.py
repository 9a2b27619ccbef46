"""How a layer's ranks send each other loads, plans and weights."""

import math
import uuid
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_core.comm.ranks import Ranks
from moe_core.tensors import as_current

HOST = torch.device("cpu")


class Message(NamedTuple):
    peer: int
    tensor: Tensor  # contiguous, on the channel's `carrier`
    outgoing: bool


def check_timeout(timeout: float) -> None:
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, got {timeout}")


class Channel:
    """Opening one is a collective.

    Host tensors use gloo connections that no forward pass shares, so a background thread can send
    them at any time. GPU tensors use the layers' own NCCL group, and only the thread that calls
    the layers may send them: NCCL can deadlock if ranks launch its kernels in different orders,
    even on two communicators.
    """

    def __init__(self, ranks: Ranks, timeout: float) -> None:
        self.rank, self._group = ranks.index, ranks.group
        self._gloo: Any = None
        if ranks.group is None:
            return
        # `dist.new_group` would need either every rank of the world, or that all members have
        # made the same number of groups before.
        name = ranks.gather("opening a channel", uuid.uuid4().hex)[0]
        store = dist.PrefixStore(name, ranks.group.get_group_store())  # type: ignore[attr-defined]
        self._gloo = dist.ProcessGroupGloo(store, self.rank, ranks.size, timedelta(seconds=timeout))

    def carrier(self, device: torch.device) -> torch.device:
        """Where weights from `device` must be, to be sent or received."""
        if self._group is None or f"{device.type}:nccl" in dist.get_backend_config(self._group):
            return device
        return HOST

    def connect(self, carrier: torch.device) -> None:
        """A collective, before an `exchange`: NCCL's first call in a group needs every rank."""
        if self._group is not None and carrier != HOST:
            with as_current(carrier):
                dist.all_reduce(torch.zeros(1, device=carrier), group=self._group)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum of a host tensor over all ranks."""
        total = tensor.clone()
        if self._gloo is not None:
            self._gloo.allreduce([total]).wait()
        return total

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1, device=HOST))

    def exchange(self, messages: Iterable[Message]) -> None:
        """Send and receive. Two ranks must list the messages between them in the same order.

        Over NCCL they are one batch, for which the current stream waits and the host does not.
        """
        pending, batch = [], []
        for peer, tensor, outgoing in (message for message in messages if message.tensor.numel()):
            data = tensor.view(-1).view(torch.uint8)
            if data.is_cpu:
                pending.append((self._gloo.send if outgoing else self._gloo.recv)([data], peer, 0))
            else:
                post = dist.isend if outgoing else dist.irecv
                batch.append(dist.P2POp(post, data, group=self._group, group_peer=peer))
        with as_current(batch[0].tensor.device if batch else HOST):
            for work in pending + (dist.batch_isend_irecv(batch) if batch else []):
                work.wait()
