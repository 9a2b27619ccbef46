"""A sound strategy, and copies of it with one defect each. None is listed until `listed`."""

import contextlib
from dataclasses import replace

import torch
import torch.distributed as dist
import torch.nn.functional as F

from moe_core.comm import Communication, TokenBatch, Transfer
from moe_core.comm.base import STRATEGY_REGISTRY

DEFECTS = []


def defect(check, complaint):
    def note(strategy):
        DEFECTS.append((strategy, check, complaint))
        return strategy

    return note


class Broadcast(Communication):
    """It uses nothing that the first release lacked."""

    def dispatch(self, batch, counts, fixed_shape):
        parts = [batch.x, batch.x_sf, batch.slot_ids, batch.weights]
        x, x_sf, ids, weights = (t if t is None else self.gather(t, counts) for t in parts)
        arrived = TokenBatch(x=x, x_sf=x_sf, slot_ids=ids, weights=weights)
        return Transfer(wait=lambda: arrived, state=counts)

    def gather(self, rows, counts):
        size = rows.shape[1] * rows.itemsize
        own = torch.zeros(max(counts), size, dtype=torch.uint8)
        own[: len(rows)] = rows.flatten().view(torch.uint8).view(len(rows), size)
        everyones = [torch.empty_like(own) for _ in counts]
        dist.all_gather(everyones, own, group=self.setup.group)
        return torch.cat([t[:n] for t, n in zip(everyones, counts, strict=True)]).view(rows.dtype)

    def combine(self, dispatched, rows, output_dtype):
        sums = rows.float().clone()
        dist.all_reduce(sums, group=self.setup.group)
        own = sums.split(dispatched.state)[self.setup.mapping.tp_rank]
        return Transfer(wait=lambda: own.to(output_dtype))


class Spoiling(Broadcast):
    def dispatch(self, batch, counts, fixed_shape):
        sent = super().dispatch(batch, counts, fixed_shape)
        return replace(sent, wait=lambda: self.spoil(sent.wait()))

    def spoil(self, batch):
        return batch


@defect("values", "choices are missing")
class DropsBeyondCapacity(Spoiling):
    def spoil(self, batch):
        is_within = torch.arange(len(batch.x))[:, None] < 512
        return replace(batch, slot_ids=batch.slot_ids.where(is_within, -1))


@defect("values", "choices are missing or changed")
class RoundsWeights(Spoiling):
    def spoil(self, batch):
        return replace(batch, weights=batch.weights.bfloat16().float())


@defect("values", "are extra")
class SendsHolesToSlotZero(Spoiling):
    def spoil(self, batch):
        return replace(batch, slot_ids=batch.slot_ids.clamp(min=0))


@defect("values", "x_sf or adapter_ids was lost")
class ForgetsScales(Spoiling):
    def spoil(self, batch):
        return replace(batch, x_sf=None)


@defect("values", "changed the caller's slot_ids")
class WritesIntoItsInput(Broadcast):
    def dispatch(self, batch, counts, fixed_shape):
        sent = super().dispatch(batch, counts, fixed_shape)
        batch.slot_ids.fill_(-1)
        return sent


@defect("values", "sums are wrong")
class AssumesEvenCounts(Broadcast):
    def combine(self, dispatched, rows, output_dtype):
        sums, counts, rank = rows.float().clone(), dispatched.state, self.setup.mapping.tp_rank
        dist.all_reduce(sums, group=self.setup.group)
        own = F.pad(sums, (0, 0, 0, max(counts) * len(counts)))[rank * max(counts) :]
        return Transfer(wait=lambda: own[: counts[rank]].to(output_dtype))


@defect("values", "the sums are torch.bfloat16")
class IgnoresOutputDtype(Broadcast):
    def combine(self, dispatched, rows, output_dtype):
        return super().combine(dispatched, rows, rows.dtype)


@defect("overlap", "sums are")
class RemembersOnlyTheLastDispatch(Broadcast):
    def dispatch(self, batch, counts, fixed_shape):
        self.last = len(batch.x)
        return super().dispatch(batch, counts, fixed_shape)

    def combine(self, dispatched, rows, output_dtype):
        sums = super().combine(dispatched, rows, output_dtype).wait()[: self.last]
        return Transfer(wait=lambda: sums)


@defect("sharing", "sums are wrong")
class ReturnsItsBuffer(Broadcast):
    buffer = torch.empty(2**20, dtype=torch.uint8)

    def combine(self, dispatched, rows, output_dtype):
        sums = super().combine(dispatched, rows, output_dtype).wait()
        kept = self.buffer[: sums.nbytes].view(sums.dtype).view(sums.shape).copy_(sums)
        return Transfer(wait=lambda: kept)


@defect("messages", "did not arrive as they were sent")
class CutsLongMessages(Broadcast):
    def all_gather_bytes(self, data):
        return super().all_gather_bytes(data[: 2**16])


@defect("all_reduce", "the ranks' sums differ")
class AddsItsOwnRowsInFullPrecision(Broadcast):
    def all_reduce(self, rows):
        rounded = rows.bfloat16().to(rows.dtype)
        rows -= rounded
        super().all_reduce(rounded)
        rows += rounded


@defect("ranks", "with token counts")
class ClaimsFp8ButClips(Broadcast):
    supports_low_precision_combine = True

    def combine(self, dispatched, rows, output_dtype):
        if self.setup.low_precision_combine:
            rows = rows.clamp(-0.01, 0.01)
        return super().combine(dispatched, rows, output_dtype)


@defect("values", "adapter_ids was lost")
class ClaimsToCarryAdapters(Broadcast):
    supports_adapter_ids = True


OURS = [Broadcast, Spoiling, *(strategy for strategy, *_ in DEFECTS)]
for strategy in OURS:
    STRATEGY_REGISTRY.remove(strategy)


def set_listed(is_listed):
    for strategy in OURS:
        (STRATEGY_REGISTRY.add if is_listed else STRATEGY_REGISTRY.remove)(strategy)


@contextlib.contextmanager
def listed(pool):
    set_listed(True)
    pool.run(set_listed, True)
    try:
        yield pool
    finally:
        set_listed(False)
        pool.run(set_listed, False)
