"""Every rank gets every token."""

import torch
import torch.distributed as dist
from torch import Tensor

from .base import Communication, CommunicationSetup, TokenBatch, Transfer
from .wire import decode_batch, encode_batch, return_rows, row_ops_of


class AllGatherReduceScatter(Communication):
    """Its shapes follow from the token counts alone, so the host never waits for the routing."""

    name = "ALLGATHER"
    auto_priority = 0
    supports_low_precision_combine = supports_adapter_ids = True

    def dispatch(
        self, batch: TokenBatch, counts: list[int], fixed_shape: bool
    ) -> Transfer[TokenBatch]:
        most = max(counts)
        wire = encode_batch(self.setup, batch, most)
        gathered = wire.new_empty(len(counts) * most, wire.shape[1])
        # Renamed in torch 2.13. Given a list to fill instead, NCCL would copy once for each rank.
        all_gather = vars(dist).get("all_gather_single", dist.all_gather_into_tensor)
        work = all_gather(gathered, wire, group=self.setup.group, async_op=True)

        def wait() -> TokenBatch:
            work.wait()
            if min(counts) == most:
                return decode_batch(self.setup, gathered, batch)
            real = [gathered[rank * most :][:count] for rank, count in enumerate(counts)]
            return decode_batch(self.setup, torch.cat(real), batch)

        return Transfer(wait=wait, bytes_sent=wire.nbytes * (len(counts) - 1), state=counts)

    def combine(
        self, dispatched: Transfer[TokenBatch], rows: Tensor, output_dtype: torch.dtype
    ) -> Transfer[Tensor]:
        return reduce_scatter(self.setup, rows, dispatched.state, output_dtype)


def reduce_scatter(
    setup: CommunicationSetup, rows: Tensor, counts: list[int], output_dtype: torch.dtype
) -> Transfer[Tensor]:
    """The same traffic as the collective of that name, but summed in fp32 and in a fixed order."""

    def sum_ranks(received: Tensor) -> Tensor:
        return row_ops_of(setup).sum_ranks(received, len(counts), output_dtype)

    own = counts[setup.mapping.tp_rank]
    return return_rows(setup, rows, counts, [own] * len(counts), sum_ranks)
