"""On a GPU, all experts are also in a CPU unit, which computes those that have few rows."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moe_contracts import MoEImplBase, MoERunContext
from moe_contracts.weight_owner import (
    SlotReader,
    commit_weights,
    pack_expert,
    stage_weights,
    unpack_slot,
)

from ..packed import ExpertSource
from .base import CachedStore
from .residency import Slots

_UPLOAD_FROM_ROWS = 32
_PROMOTION = 2  # times the uses of the expert that it would evict


class HostCachedStore(CachedStore):
    def __init__(self, host: MoEImplBase, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._host = host

    def _stage(self, source: ExpertSource, read_slot: SlotReader) -> Callable[[], None]:
        def read_checked(index: int) -> Mapping[str, Tensor] | None:
            if (canonical := read_slot(index)) is not None:
                pack_expert(self.unit, canonical)  # or it could refuse them in the middle of a call
            return canonical

        staged = stage_weights(self._host, read_checked)
        if not self.unit.weights_loaded:
            stage_weights(self.unit, lambda slot: None)

        def write() -> None:
            self._empty()
            commit_weights(self._host, staged)
            commit_weights(self.unit, self.unit.weights)

        return write

    def _unpack(self, index: int) -> dict[str, Tensor]:
        return unpack_slot(self._host, index)

    def _start_fetch(self, arrivals: Slots) -> Callable[[], None]:
        # Kernels that read these slots, or will, may be on another thread's stream.
        torch.cuda.synchronize(self.setup.device)
        for expert, slot in arrivals.items():
            for name, tensor in pack_expert(self.unit, self._unpack(expert)).items():
                self.unit.weights[name][slot].copy_(tensor)
        return torch.cuda.current_stream(self.setup.device).synchronize

    def _run_counted(self, ctx: MoERunContext, rows: Mapping[int, int]) -> Tensor:
        resident = self._residency.slots
        few = {e: e for e, count in rows.items() if count < _UPLOAD_FROM_ROWS and e not in resident}
        if promoted := self._promotions(few, rows):
            self._fetch(promoted)()
        if not (few := {expert: expert for expert in few if expert not in promoted}):
            return self._run_experts(ctx, [*rows])

        tokens, part = self._select(ctx, few)
        x, x_sf = self._host.quantize_input(part.x.cpu())
        on_host = replace(
            part,
            x=x.contiguous(),
            x_sf=None if x_sf is None else x_sf.contiguous(),
            slot_ids=self._renumber(part.slot_ids.cpu(), few),
            weights=part.weights.cpu(),
            output_dtype=torch.float32,
        )
        # The device starts first, and works while the host does.
        wide = replace(ctx, output_dtype=torch.float32)
        y = self._run_experts(wide, [expert for expert in rows if expert not in few])
        y.index_add_(0, tokens, self._host.run_moe(on_host).to(y.device))
        return y.to(ctx.output_dtype)

    def _promotions(self, misses: Slots, needed: Mapping[int, int]) -> Slots:
        """The misses that are worth an upload for the calls to come."""
        residency = self._residency
        uses_of_slot = {slot: residency.uses[e] for e, slot in residency.slots.items()}
        pairs = zip(
            residency.coldest_first(misses)[::-1], residency.spare_slots(needed), strict=False
        )
        return {
            expert: slot
            for expert, slot in pairs
            if slot not in uses_of_slot
            or residency.uses[expert] > _PROMOTION * (uses_of_slot[slot] + 1)
        }
