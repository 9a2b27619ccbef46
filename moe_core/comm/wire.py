"""Rows as bytes, so that one collective carries tensors of several dtypes."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import torch
import torch.distributed as dist
from torch import Tensor

from moe_contracts.formats.fp8 import FP8_MAX, round_to_fp8
from moe_core.row_ops import TORCH_ROW_OPS, RowOps, as_bytes

from .base import CommunicationSetup, TokenBatch, Transfer

_FIELDS = [field.name for field in fields(TokenBatch)]


@dataclass(frozen=True, kw_only=True)
class LayerCommunicationSetup(CommunicationSetup):
    """What a layer gives its strategy. The further field is for our own strategies alone."""

    row_ops: RowOps


def row_ops_of(setup: CommunicationSetup) -> RowOps:
    return setup.row_ops if isinstance(setup, LayerCommunicationSetup) else TORCH_ROW_OPS


def encode_batch(setup: CommunicationSetup, batch: TokenBatch, num_rows: int) -> Tensor:
    """The batch's rows are repeated until there are `num_rows`."""
    return row_ops_of(setup).pack([*parts_of(batch).values()], num_rows)


def decode_batch(setup: CommunicationSetup, wire: Tensor, like: TokenBatch) -> TokenBatch:
    parts = parts_of(like)
    arrived = row_ops_of(setup).unpack(wire, [*parts.values()])
    return replace(like, **dict(zip(parts, arrived, strict=True)))


def exchange(
    setup: CommunicationSetup, rows: Tensor, send_counts: list[int], receive_counts: list[int]
) -> Transfer[Tensor]:
    """Start an all-to-all of rows that are grouped by destination."""
    received, sent = rows.new_empty(sum(receive_counts), rows.shape[1]), as_bytes(rows)
    work = dist.all_to_all_single(
        as_bytes(received), sent, receive_counts, send_counts, group=setup.group, async_op=True
    )

    def wait() -> Tensor:
        work.wait()
        return received

    remote_rows = sum(send_counts) - send_counts[setup.mapping.tp_rank]
    return Transfer(wait=wait, bytes_sent=remote_rows * sent.shape[1])


def return_rows(
    setup: CommunicationSetup,
    rows: Tensor,
    send_counts: list[int],
    receive_counts: list[int],
    sum_ranks: Callable[[Tensor], Tensor],
) -> Transfer[Tensor]:
    """Send partial sums home. `sum_ranks` gets the rows from every rank, in rank order."""
    ops, rows, parts = row_ops_of(setup), rows.contiguous(), None
    if setup.low_precision_combine:
        parts = fp8_parts(rows)
        rows = ops.pack(parts, len(rows))
    transfer = exchange(setup, rows, send_counts, receive_counts)

    def wait() -> Tensor:
        if parts is None:
            return sum_ranks(transfer.wait())
        codes, scales = ops.unpack(transfer.wait(), parts)
        return sum_ranks(codes.float() * scales)

    return Transfer(wait=wait, bytes_sent=transfer.bytes_sent)


def fp8_parts(rows: Tensor) -> list[Tensor]:
    """The codes, and an fp32 scale for each row."""
    scale = (rows.abs().amax(dim=1, keepdim=True).float() / FP8_MAX).clamp(min=1e-30)
    return [round_to_fp8(rows / scale), scale]


def parts_of(batch: TokenBatch) -> dict[str, Tensor]:
    return {name: t.contiguous() for name in _FIELDS if (t := getattr(batch, name)) is not None}


def partial_sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """In fp16, one rank's part may overflow where the whole sum would not."""
    return torch.float32 if dtype == torch.float16 else dtype
