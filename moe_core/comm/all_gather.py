"""Every rank gets every token."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .base import Communication, CommunicationSetup, TokenBatch, Transfer
from .wire import decode_batch, encode_batch, return_rows


class AllGatherReduceScatter(Communication):
    """Its shapes follow from the token counts alone, so the host never waits for the routing."""

    name = "ALLGATHER"
    auto_priority = 0
    supports_low_precision_combine = True

    def dispatch(
        self, batch: TokenBatch, counts: list[int], fixed_shape: bool
    ) -> Transfer[TokenBatch]:
        wire = F.pad(encode_batch(batch), (0, 0, 0, max(counts) - len(batch.x)))
        gathered = wire.new_empty(len(counts), *wire.shape)
        work = dist.all_gather(list(gathered), wire, group=self.setup.group, async_op=True)

        def wait() -> TokenBatch:
            work.wait()
            real = [rows[:count] for rows, count in zip(gathered, counts, strict=True)]
            is_even = min(counts) == max(counts)
            return decode_batch(gathered.flatten(0, 1) if is_even else torch.cat(real), batch)

        return Transfer(wait=wait, bytes_sent=wire.nbytes * (len(counts) - 1), state=counts)

    def combine(
        self, dispatched: Transfer[TokenBatch], rows: Tensor, output_dtype: torch.dtype
    ) -> Transfer[Tensor]:
        return reduce_scatter(self.setup, rows, dispatched.state, output_dtype)


def reduce_scatter(
    setup: CommunicationSetup, rows: Tensor, counts: list[int], output_dtype: torch.dtype
) -> Transfer[Tensor]:
    """The same traffic as the collective of that name, but summed in fp32 and in a fixed order."""

    def sum_ranks(by_rank: tuple[Tensor, ...]) -> Tensor:
        return sum(by_rank[1:], by_rank[0]).to(output_dtype)

    own = counts[setup.mapping.tp_rank]
    return return_rows(setup, rows, counts, [own] * len(counts), sum_ranks)
