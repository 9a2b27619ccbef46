"""CPU ranks on one host. Each writes its rows straight into the inboxes of those that need them."""

import weakref
from typing import Any

import torch
from torch import Tensor

from moe_contracts import MoEDeployment, MoEEligibility, MoEProblem, MoEProvider

from .base import Communication, CommunicationSetup, TokenBatch, Transfer
from .buffers import buffers_of
from .channel import Address, Channel, Inbox
from .messages import timeout_of
from .ranks import Ranks
from .wire import fp8_parts, parts_of, row_ops_of

# The native code's `Element`.
_ELEMENTS, _SCALED_FP8 = {torch.float32: 0, torch.bfloat16: 1}, 2


class SharedMemory(Communication):
    """Counts travel with the rows, and an exchange is over when it returns."""

    name = "SHARED_MEMORY"
    auto_priority = 10  # as ALLTOALL's, which is defined later. A plug-in may outrank both
    device_types = frozenset({"cpu"})
    providers = (
        MoEProvider(
            module="moe_core.comm._channel",
            install="on Linux, reinstall moe-core with a C++ compiler: pip install .",
        ),
    )
    supports_low_precision_combine = supports_adapter_ids = True
    supports_overlap = supports_capture = False
    supports_shared_tokens = _hears_errors = True

    def __init__(self, setup: CommunicationSetup) -> None:
        super().__init__(setup)
        self._buffers = buffers_of(setup.group)
        self._channel()

    @classmethod
    def can_implement(cls, problem: MoEProblem, deployment: MoEDeployment) -> MoEEligibility:
        return MoEEligibility.accept("if the ranks prove to share a host's memory")

    def dispatch(
        self, batch: TokenBatch, counts: list[int], fixed_shape: bool
    ) -> Transfer[TokenBatch]:
        channel, deployment, parts = self._channel(), self.setup.deployment, parts_of(batch)
        ids = parts["slot_ids"]
        if ids.dtype != torch.int32 or any(len(part) != len(ids) for part in parts.values()):
            raise ValueError("slot_ids must be int32, and every part needs a row for each token")
        sources = [(part.data_ptr(), part.shape[1] * part.itemsize) for part in parts.values()]
        layout = len(ids), ids.shape[1], deployment.num_local_slots, deployment.ep_size
        route = channel.run(channel.native.dispatch, sources, ids.data_ptr(), *layout)

        def wait() -> TokenBatch:
            rows = route.rows_received
            arrived = {name: part.new_empty(rows, part.shape[1]) for name, part in parts.items()}
            route.unpack([part.data_ptr() for part in arrived.values()])
            return TokenBatch(**{"x_sf": None, **arrived})  # type: ignore[arg-type]

        return Transfer(wait=wait, bytes_sent=route.bytes_sent, state=route)

    def combine(
        self, dispatched: Transfer[TokenBatch], rows: Tensor, output_dtype: torch.dtype
    ) -> Transfer[Tensor]:
        channel, hidden = self._channel(), rows.shape[1]
        route = dispatched.state
        if len(rows) != route.rows_received:
            raise ValueError(f"{route.rows_received} rows arrived, but {len(rows)} are to return")
        rows = rows.contiguous() if rows.dtype in _ELEMENTS else rows.float().contiguous()
        element = _ELEMENTS[rows.dtype]
        if self.setup.low_precision_combine:
            rows, element = row_ops_of(self.setup).pack(fp8_parts(rows), len(rows)), _SCALED_FP8
        dtype = output_dtype if output_dtype in _ELEMENTS else torch.float32
        y = rows.new_empty(route.tokens, hidden, dtype=dtype)
        sides = rows.data_ptr(), element, y.data_ptr(), _ELEMENTS[dtype]
        sent = channel.run(channel.native.combine, route, hidden, *sides)
        return Transfer(
            wait=lambda: y if dtype is output_dtype else y.to(output_dtype), bytes_sent=sent
        )

    def all_reduce(self, rows: Tensor) -> None:
        channel = self._channel()
        own = rows.contiguous() if rows.dtype in _ELEMENTS else rows.float().contiguous()
        channel.run(channel.native.all_reduce, own.data_ptr(), own.numel(), _ELEMENTS[own.dtype])
        if own is not rows:
            rows.copy_(own)

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        return self._channel().gather(data)

    def close(self) -> None:
        self._buffers.pop(Channel, None)  # first, so that the ranks meet in the process group
        Ranks(self.setup.mapping).gather("closing the shared memory")

    def _channel(self) -> Channel:
        channel: Channel | None = self._buffers.get(Channel)
        return channel or self._open()

    def _open(self) -> Channel:
        """A collective. It raises on all ranks unless each can map the inbox of every other."""
        ranks = Ranks(self.setup.mapping)
        with ranks.all_or_none("allocating shared memory"):
            own, address = Inbox.create(ranks.size)
        addresses = [Address(*found) for found in ranks.gather("naming its inbox", address)]
        with ranks.all_or_none("opening the other ranks' memory, as only one host's ranks can"):
            inboxes = [own if a.name == address.name else Inbox.open(a) for a in addresses]
        group: Any = weakref.ref(ranks.group)  # which owns the channel
        channel = self._buffers[Channel] = Channel(
            inboxes, addresses, ranks.index, lambda: timeout_of(group()).total_seconds()
        )
        return channel
