"""A token goes once to each rank that holds any of its experts."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from moe_contracts import MoEDeployment, MoEEligibility, MoEProblem

from .all_gather import reduce_scatter
from .base import Communication, TokenBatch, Transfer
from .wire import decode_batch, encode_batch, exchange, return_rows


@dataclass(frozen=True, kw_only=True)
class _Route:
    counts: list[int]
    send_counts: list[int]
    receive_counts: list[int]
    tokens: Tensor | None  # of the rows sent, grouped by destination; None if all went to all


class AllToAll(Communication):
    """It reads the send counts on the host, except at fixed shapes, where all rows go to all."""

    name = "ALLTOALL"
    auto_priority = 10
    supports_low_precision_combine = supports_adapter_ids = True

    @classmethod
    def can_implement(cls, problem: MoEProblem, deployment: MoEDeployment) -> MoEEligibility:
        if deployment.ep_size == 1:
            return MoEEligibility.accept("every rank needs every token", by_name_only=True)
        if deployment.env.device_type == "cuda" and deployment.ep_size <= problem.top_k:
            note = "most ranks need most tokens, which does not repay making the host wait"
            return MoEEligibility.accept(note, by_name_only=True)
        return MoEEligibility.accept("the host waits for the send counts, unless use_dp_padding")

    def dispatch(
        self, batch: TokenBatch, counts: list[int], fixed_shape: bool
    ) -> Transfer[TokenBatch]:
        if fixed_shape:
            # Any skew must fit, so each destination has room for every row.
            everything = [len(batch.x)] * len(counts)
            route = _Route(
                counts=counts, send_counts=everything, receive_counts=counts, tokens=None
            )
            wire = encode_batch(self.setup, batch, sum(everything))
        else:
            route = self._route(batch.slot_ids, counts)
            wire = encode_batch(self.setup, batch, len(batch.x))[route.tokens]
        transfer = exchange(self.setup, wire, route.send_counts, route.receive_counts)
        return Transfer(
            wait=lambda: decode_batch(self.setup, transfer.wait(), batch),
            bytes_sent=transfer.bytes_sent,
            state=route,
        )

    def combine(
        self, dispatched: Transfer[TokenBatch], rows: Tensor, output_dtype: torch.dtype
    ) -> Transfer[Tensor]:
        route: _Route = dispatched.state
        if route.tokens is None:
            return reduce_scatter(self.setup, rows, route.counts, output_dtype)
        tokens_by_rank = route.tokens.split(route.send_counts)
        own = route.counts[self.setup.mapping.tp_rank]

        def sum_ranks(received: Tensor) -> Tensor:
            by_rank = received.float().split(route.send_counts)
            y = rows.new_zeros(own, rows.shape[1], dtype=torch.float32)
            # A rank at a time: no token repeats within one, so the order of the sum is fixed.
            for tokens, partial in zip(tokens_by_rank, by_rank, strict=True):
                y.index_add_(0, tokens, partial)
            return y.to(output_dtype)

        return return_rows(self.setup, rows, route.receive_counts, route.send_counts, sum_ranks)

    def _route(self, slot_ids: Tensor, counts: list[int]) -> _Route:
        deployment = self.setup.deployment
        # Row 0 collects the ids of -1.
        needed = slot_ids.new_zeros(deployment.ep_size + 1, len(slot_ids), dtype=torch.bool)
        needed.scatter_(0, slot_ids.T.long() // deployment.num_local_slots + 1, True)
        needed = needed[1:].repeat(deployment.tp_size, 1)
        send_counts = needed.sum(dim=1)
        receive_counts = torch.empty_like(send_counts)
        dist.all_to_all_single(receive_counts, send_counts, group=self.setup.group)
        return _Route(
            counts=counts,
            send_counts=send_counts.tolist(),
            receive_counts=receive_counts.tolist(),
            tokens=needed.nonzero()[:, 1],
        )
