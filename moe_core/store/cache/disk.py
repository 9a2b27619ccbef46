"""On a CPU, the experts that are not in a slot lie on disk, packed as the unit stores them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from moe_contracts import MoERunContext
from moe_contracts.weight_owner import SlotReader, commit_weights, pack_expert, stage_weights
from moe_core.config.files import FilePath

from ..packed import ExpertSource
from .base import CachedStore
from .packed_copy import PackedCopy, bytes_of
from .readers import Bytes, Reads
from .residency import Slots


class DiskCachedStore(CachedStore):
    _copy: PackedCopy

    def __init__(self, folder: FilePath | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._folder, self._reads = folder, Reads(())
        slots = zip(*self.unit.weights.values(), strict=True)
        self._slot_bytes = [[*map(bytes_of, tensors)] for tensors in slots]

    def _stage(self, source: ExpertSource, read_slot: SlotReader) -> Callable[[], None]:
        unit, setup, experts = self.unit, self.setup, self.slots.local_experts

        def pack(index: int) -> list[Bytes]:
            packed = pack_expert(unit, read_slot(index) or {})
            return [bytes_of(packed[name].contiguous()) for name in unit.weights]

        kind = type(unit).__module__, type(unit).__qualname__, setup.activation_format
        copy = PackedCopy.make(
            self._folder,
            source.origin,
            repr((kind, setup.problem, self.span, experts)),
            [index for index, expert in enumerate(experts) if expert >= 0],
            self.expert_bytes,
            pack,
        )
        if not unit.weights_loaded:
            stage_weights(unit, lambda slot: None)

        def write() -> None:
            self._empty()
            self._copy = copy
            commit_weights(unit, unit.weights)

        return write

    def _unpack(self, index: int) -> dict[str, Tensor]:
        packed = {name: torch.empty_like(tensor[0]) for name, tensor in self.unit.weights.items()}
        Reads(self._copy.jobs(index, [*map(bytes_of, packed.values())])).start().wait()
        return self.unit.quant_method.unpack(packed)

    def _start_fetch(self, arrivals: Slots) -> Callable[[], None]:
        self._reads.cancel()  # an interrupted call may have left some, for these very slots
        self._reads = Reads(
            job
            for expert, slot in arrivals.items()
            for job in self._copy.jobs(expert, self._slot_bytes[slot])
        )
        return self._reads.start().wait

    def _run_counted(self, ctx: MoERunContext, rows: Mapping[int, int]) -> Tensor:
        return self._run_experts(ctx, [*rows])
