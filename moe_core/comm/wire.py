"""Rows as bytes, so that one collective carries tensors of several dtypes."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from moe_contracts.formats.fp8 import FP8_MAX, round_to_fp8

from .base import CommunicationSetup, TokenBatch, Transfer


def encode_batch(batch: TokenBatch) -> Tensor:
    return _join(_parts(batch))


def decode_batch(wire: Tensor, like: TokenBatch) -> TokenBatch:
    x, slot_ids, weights, *scales = _separate(wire, _parts(like))
    return TokenBatch(x=x, x_sf=scales[0] if scales else None, slot_ids=slot_ids, weights=weights)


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
    add_up: Callable[[tuple[Tensor, ...]], Tensor],
) -> Transfer[Tensor]:
    """Send partial sums home. `add_up` gets the fp32 rows from each rank, in rank order."""
    parts = [rows]
    if setup.low_precision_combine:
        scale = (rows.abs().amax(dim=1, keepdim=True).float() / FP8_MAX).clamp(min=1e-30)
        parts = [round_to_fp8(rows / scale), scale]
    transfer = exchange(setup, _join(parts), send_counts, receive_counts)

    def wait() -> Tensor:
        values, *scales = _separate(transfer.wait(), parts)
        return add_up(
            (values.float() * scales[0] if scales else values.float()).split(receive_counts)
        )

    return Transfer(wait=wait, bytes_sent=transfer.bytes_sent)


def _parts(batch: TokenBatch) -> list[Tensor]:
    return [batch.x, batch.slot_ids, batch.weights, *(() if batch.x_sf is None else (batch.x_sf,))]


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
