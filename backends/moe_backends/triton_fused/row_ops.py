"""The steps round any unit's kernel, in one launch each. `moe_core/row_ops.py` defines them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .device import Device
from .kernels import ids as id_kernels
from .kernels import wire as wire_kernels
from .plan import Planner, run_planned

_BLOCK = 1024
_PARTS = 4  # that one launch copies


class TritonRowOps:
    def __init__(self, device: Device) -> None:
        self._device = device

    def clean_routing(self, ids: Tensor, weights: Tensor, end: int) -> tuple[Tensor, Tensor]:
        if weights.itemsize != 2:
            return self.keep_ids(ids, 0, end), weights.float()
        settings = 0, end, ids.shape[0]
        ids, weights = run_planned(self._device, _plan_keep, (ids, weights), settings)
        return ids, weights

    def keep_ids(self, ids: Tensor, first: int, end: int, num_rows: int | None = None) -> Tensor:
        settings = first, end, ids.shape[0] if num_rows is None else num_rows
        return run_planned(self._device, _plan_keep, (ids, None), settings)[0]

    def deal_slots(
        self, ids: Tensor, table: Sequence[Tensor], counts: Tensor | None, first_turn: int
    ) -> Tensor:
        tensors = ids, *table, counts
        return run_planned(self._device, _plan_deal, tensors, (first_turn,))[0]

    def pack(self, parts: Sequence[Tensor], num_rows: int) -> Tensor:
        # Triton has no name for some one-byte types, and none for FP8 before SM89.
        parts = [part.view(torch.uint8) if part.itemsize == 1 else part for part in parts]
        return run_planned(self._device, _plan_pack, parts, (num_rows,))[0]

    def unpack(self, wire: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
        kinds = tuple((t.shape[1], torch.uint8 if t.itemsize == 1 else t.dtype) for t in like)
        parts = zip(run_planned(self._device, _plan_unpack, (wire,), kinds), like, strict=True)
        return [part if part.dtype is t.dtype else part.view(t.dtype) for part, t in parts]

    def sum_ranks(self, rows: Tensor, num_ranks: int, dtype: torch.dtype) -> Tensor:
        return run_planned(self._device, _plan_sum, (rows,), (num_ranks, dtype))[0]


def _plan_keep(
    plan: Planner, ids: Tensor, weights: Tensor | None, first: int, end: int, num_rows: int
) -> None:
    ids_out = plan.output(ids.shape, torch.int32)
    weights_out = None if weights is None else plan.output(ids.shape, torch.float32)
    plan.launch(
        id_kernels.keep_ids, (-(-ids.numel() // _BLOCK),),
        ids, weights, ids_out, weights_out, ids.numel(), num_rows * ids.shape[1], first, end,
        BLOCK=_BLOCK, num_warps=4,
    )  # fmt: skip


def _plan_deal(
    plan: Planner,
    ids: Tensor,
    slots: Tensor,
    first_slots: Tensor,
    replicas: Tensor,
    counts: Tensor | None,
    first_turn: int,
) -> None:
    out = plan.output(ids.shape, torch.int32)
    block, warps = (512, 4) if ids.numel() <= 512 else (4096, 16)
    plan.launch(
        id_kernels.deal_slots, (len(replicas) if ids.numel() else 0,),
        ids, slots, first_slots, replicas, counts, out, ids.numel(), first_turn,
        BLOCK=block, num_warps=warps,
    )  # fmt: skip


def _plan_pack(plan: Planner, *arguments: Any) -> None:
    *parts, num_rows = arguments
    wire = plan.output((num_rows, sum(map(_width, parts))), torch.uint8)
    _copy_parts(plan, wire, parts, to_wire=True)


def _plan_unpack(plan: Planner, wire: Tensor, *kinds: tuple[int, torch.dtype]) -> None:
    parts = [plan.output((len(wire), columns), dtype) for columns, dtype in kinds]
    _copy_parts(plan, wire, parts, to_wire=False)


def _copy_parts(plan: Planner, wire: Tensor, parts: list[Tensor], *, to_wire: bool) -> None:
    widths = [*map(_width, parts)]
    if wire.shape[1] != sum(widths) or len({len(part) for part in parts}) > 1:
        raise ValueError(f"{[list(t.shape) for t in parts]} do not make a wire {list(wire.shape)}")
    for first in range(0, len(parts) if len(parts[0]) else 0, _PARTS):
        plan.launch(
            wire_kernels.copy_parts, (len(wire),),
            wire, *[*parts[first:], None, None, None][:_PARTS], len(parts[0]),
            *[*widths[first:], 0, 0, 0][:_PARTS], sum(widths[:first]), wire.shape[1],
            TO_WIRE=to_wire, BLOCK=4096, num_warps=8,
        )  # fmt: skip


def _width(part: Tensor) -> int:
    return part.shape[1] * part.itemsize


def _plan_sum(plan: Planner, rows: Tensor, num_ranks: int, dtype: torch.dtype) -> None:
    out = plan.output((len(rows) // num_ranks, rows.shape[1]), dtype)
    plan.launch(
        wire_kernels.sum_ranks, (-(-out.numel() // _BLOCK),),
        rows, out, out.numel(),
        RANKS=num_ranks, BLOCK=_BLOCK, num_warps=4,
    )  # fmt: skip
