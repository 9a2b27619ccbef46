"""Rows as bytes, so that one collective carries tensors of several dtypes."""

from collections.abc import Callable
from dataclasses import fields, replace

import torch
import torch.distributed as dist
from torch import Tensor

from moe_contracts.formats.fp8 import FP8_MAX, round_to_fp8

from .base import CommunicationSetup, TokenBatch, Transfer


def encode_batch(batch: TokenBatch) -> Tensor:
    return _join(list(_parts(batch).values()))


def decode_batch(wire: Tensor, like: TokenBatch) -> TokenBatch:
    parts = _parts(like)
    return replace(like, **dict(zip(parts, _separate(wire, list(parts.values())), strict=True)))


def exchange(
    setup: CommunicationSetup, rows: Tensor, send_counts: list[int], receive_counts: list[int]
) -> Transfer[Tensor]:
    """Start an all-to-all of uint8 rows, which are grouped by destination."""
    received = rows.new_empty(sum(receive_counts), rows.shape[1])
    work = dist.all_to_all_single(
        received, rows, receive_counts, send_counts, group=setup.group, async_op=True
    )

    def wait() -> Tensor:
        work.wait()
        return received

    remote_rows = sum(send_counts) - send_counts[setup.mapping.tp_rank]
    return Transfer(wait=wait, bytes_sent=remote_rows * rows.shape[1])


def return_rows(
    setup: CommunicationSetup,
    rows: Tensor,
    send_counts: list[int],
    receive_counts: list[int],
    sum_ranks: Callable[[tuple[Tensor, ...]], Tensor],
) -> Transfer[Tensor]:
    """Send partial sums home. `sum_ranks` gets the fp32 rows from each rank, in rank order."""
    parts = [rows]
    if setup.low_precision_combine:
        scale = (rows.abs().amax(dim=1, keepdim=True).float() / FP8_MAX).clamp(min=1e-30)
        parts = [round_to_fp8(rows / scale), scale]
    transfer = exchange(setup, _join(parts), send_counts, receive_counts)

    def wait() -> Tensor:
        values, *scales = _separate(transfer.wait(), parts)
        return sum_ranks(
            (values.float() * scales[0] if scales else values.float()).split(receive_counts)
        )

    return Transfer(wait=wait, bytes_sent=transfer.bytes_sent)


def _parts(batch: TokenBatch) -> dict[str, Tensor]:
    return {f.name: t for f in fields(batch) if (t := getattr(batch, f.name)) is not None}


def _width(part: Tensor) -> int:
    return part.shape[1] * part.element_size()


def _as_bytes(part: Tensor) -> Tensor:
    # Flat first: a [T, 1] or empty tensor may have strides that a dtype view refuses.
    flat = part.as_strided((part.numel(),), (1,))
    return flat.view(torch.uint8).view(len(part), _width(part))


def _join(parts: list[Tensor]) -> Tensor:
    columns = [_as_bytes(part.contiguous()) for part in parts]
    return columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)


def _separate(wire: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = [part.new_empty(len(wire), part.shape[1]) for part in like]
    for part, columns in zip(parts, wire.split([_width(p) for p in like], dim=1), strict=True):
        _as_bytes(part).copy_(columns)
    return parts
