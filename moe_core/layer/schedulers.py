"""How a routed batch reaches the unit and comes back: chunking and communication.

Shapes: T tokens, H hidden size, K experts per token.
"""

from collections.abc import Iterator
from typing import Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import MoEImplBase
from moe_core.comm import Communication, TokenBatch, Transfer
from moe_core.comm.ranks import Ranks

from .unit_calls import quantized, run_unit
from .work import Work, joined


class Scheduler(Protocol):
    def run(self, work: Work) -> Tensor:
        """[T, H] in the output dtype."""


class ExternalCommScheduler:
    """quantize_input -> dispatch -> run_moe -> combine, for each chunk."""

    def __init__(self, unit: MoEImplBase, comm: Communication, senders: int) -> None:
        self._unit, self._comm, self._senders = unit, comm, senders
        self._max_rows = unit.setup.deployment.max_num_tokens
        self._chunk_size = max(self._max_rows // senders, 1)

    def run(self, work: Work) -> Tensor:
        chunks = work.chunks(self._chunk_size)
        if not chunks:
            return self._unit.traced_output(work.x, work.output_dtype)
        return joined(self._results(work, chunks), work.x.shape[0])

    def _results(self, work: Work, chunks: list[Work]) -> Iterator[Tensor]:
        row_dtype = work.output_dtype if self._senders == 1 else work.x.dtype
        returning: Transfer[Tensor] | None = None
        arriving = self._dispatch(chunks[0])
        for following in (*chunks[1:], None):
            dispatched, batch = arriving, arriving.wait()
            if following is not None:  # it travels while this chunk is computed
                arriving = self._dispatch(following)
            work.finished("dispatch", dispatched.bytes_sent)
            rows = self._compute(batch.x, batch.x_sf, batch.slot_ids, batch.weights, row_dtype)
            work.finished("compute")
            if returning is not None:
                yield _finish_combine(work, returning)
            returning = self._comm.combine(dispatched, rows, work.output_dtype)
            if following is None:
                yield _finish_combine(work, returning)

    def _dispatch(self, chunk: Work) -> Transfer[TokenBatch]:
        x, x_sf = quantized(self._unit, chunk.x)
        batch = TokenBatch(x=x, x_sf=x_sf, slot_ids=chunk.slot_ids, weights=chunk.weights)
        return self._comm.dispatch(batch, chunk.counts, chunk.fixed_shape)

    def _compute(
        self, x: Tensor, x_sf: Tensor | None, ids: Tensor, weights: Tensor, dtype: torch.dtype
    ) -> Tensor:
        setup = self._unit.setup
        num_rows = x.shape[0]
        if num_rows == 0:
            return x.new_empty((0, setup.problem.hidden_size), dtype=dtype)
        if setup.deployment.ep_size > 1:
            start, end = setup.binding.slot_start, setup.binding.slot_end
            ids = torch.where((ids >= start) & (ids < end), ids - start, -1)
        if num_rows <= self._max_rows:
            return run_unit(self._unit, x, x_sf, ids, weights, dtype)
        # More ranks than rows allowed: even one row from each is too many.
        parts = [slice(i, i + self._max_rows) for i in range(0, num_rows, self._max_rows)]
        results = (
            run_unit(self._unit, x[p], None if x_sf is None else x_sf[p], ids[p], weights[p], dtype)
            for p in parts
        )
        return joined(results, num_rows)


class FusedCommScheduler:
    """For a unit that does its own exchange: every rank launches every chunk, even an empty one."""

    def __init__(self, unit: MoEImplBase, senders: int) -> None:
        self._unit = unit
        self._chunk_size = max(unit.setup.deployment.max_num_tokens // senders, 1)

    def run(self, work: Work) -> Tensor:
        chunks = work.chunks(self._chunk_size)
        if not chunks:
            return self._unit.traced_output(work.x, work.output_dtype)
        return joined(map(self._launch, chunks), work.x.shape[0])

    def _launch(self, chunk: Work) -> Tensor:
        x, x_sf = quantized(self._unit, chunk.x)
        y = run_unit(self._unit, x, x_sf, chunk.slot_ids, chunk.weights, chunk.output_dtype)
        chunk.finished("compute")
        return y


class ShareOutTokens:
    """Lets a scheduler that exchanges tokens serve ranks that all hold the same ones.

    Each rank answers for its share of the rows and has zeros elsewhere: a partial sum.
    """

    def __init__(self, inner: Scheduler, ranks: Ranks) -> None:
        self._inner, self._ranks = inner, ranks

    def run(self, work: Work) -> Tensor:
        total, ranks = work.x.shape[0], self._ranks
        counts = [total // ranks.size + (rank < total % ranks.size) for rank in range(ranks.size)]
        start, size = sum(counts[: ranks.index]), counts[ranks.index]
        share = work.rows(start, size)
        share.counts = counts
        return F.pad(self._inner.run(share), (0, 0, start, total - start - size))


class AddUpRanks:
    """`reduce_results`: turns each rank's partial sum into the whole."""

    def __init__(self, inner: Scheduler, ranks: Ranks) -> None:
        self._inner, self._ranks = inner, ranks

    def run(self, work: Work) -> Tensor:
        y, size = self._inner.run(work), self._ranks.size
        if y.numel():
            dist.all_reduce(y, group=self._ranks.group)
        work.finished("combine", 2 * y.nbytes * (size - 1) // size)
        return y


def _finish_combine(work: Work, returning: Transfer[Tensor]) -> Tensor:
    y = returning.wait()
    work.finished("combine", returning.bytes_sent)
    return y
