"""A unit, its slot table, and every write to its slots."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moe_contracts import MoEImplBase, MoERunContext, MoEUnitSetup, RoutingSpec
from moe_contracts.weight_owner import SlotReader, commit_weights, stage_weights, unpack_slot
from moe_core.comm.ranks import Ranks
from moe_core.row_ops import RowOps
from moe_core.tensors import without_autocast

from .base import Store
from .canonical import checked_expert
from .guard import WriteGuard
from .keys import ExpertReader, state_header
from .slots import SlotTable


class ExpertOrigin(NamedTuple):
    """The files that experts come from, so that a cache can keep a packed copy for the next run."""

    files: Sequence[Path]  # none if they come from memory
    name: str  # tells them from other layers' experts in those files
    bytes_to_come: int = 0  # what later layers' copies will take, so that none starts in vain


class ExpertSource(NamedTuple):
    read: ExpertReader
    is_sharded: bool = False  # it gives this rank's part of the width, not whole experts
    load_routing: Callable[[], object] = lambda: None  # part of the same atomic write
    origin: ExpertOrigin | None = None


class PackedStore(Store):
    """Call `load` and `place` inside `guard.exclusively`, and the rest inside `guard.read`."""

    def __init__(
        self,
        unit: MoEImplBase,
        setup: MoEUnitSetup,
        slots: SlotTable,
        span: range,
        ranks: Ranks,
        guard: WriteGuard,
    ) -> None:
        """`span` is this rank's part of the width. `setup` is the unit's, but for a cache."""
        self.unit, self.setup, self.slots, self.span, self.guard = unit, setup, slots, span, guard
        self._ranks = ranks
        self._tensors = tuple(unit.weights.values())
        self._addresses = tuple(map(Tensor.data_ptr, self._tensors))
        self.is_shared = all(map(Tensor.is_shared, self._tensors))

    def check_ready(self) -> None:
        if not self.unit.weights_loaded:
            raise RuntimeError("the layer has no weights yet: call load_weights first")
        if tuple(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            raise RuntimeError(
                "backend.weights were moved to other memory, and the unit may hold their old "
                "addresses. To share them between processes, call the layer's share_memory()"
            )

    def route(self, spec: RoutingSpec, logits: Tensor) -> tuple[Tensor, Tensor] | None:
        return self.unit.route(spec, logits)

    def to_slots(self, expert_ids: Tensor, ops: RowOps) -> Tensor:
        return self.slots.to_slots(expert_ids, ops)

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, scales = self.unit.quantize_input(x)
        return (
            rows if rows is x else rows.contiguous(),
            None if scales is None else scales.contiguous(),
        )

    def run(self, ctx: MoERunContext) -> Tensor:
        return self.unit.run_moe(ctx)

    def load(self, open_source: Callable[[], ExpertSource]) -> None:
        """Fill every slot. A collective: if any rank fails, all keep the weights that they had."""
        setup, ranks, experts = self.setup, self._ranks, self.slots.local_experts
        refusals: list[RuntimeError] = []

        def read_slot(slot: int) -> dict[str, Tensor] | None:
            if (expert := experts[slot]) < 0:
                return None
            span = None if source.is_sharded else self.span
            return checked_expert(setup, expert, source.read(expert), span)

        def write() -> None:
            try:
                source.load_routing()
            except RuntimeError as error:  # it would fail again, so the write is given up
                refusals.append(error)
            else:
                self.version = hash((token, *self.slots.placement))
                commit()

        with ranks.uninterrupted(), without_autocast(setup.device):
            with ranks.all_or_none("loading weights"):
                source = open_source()
                if setup.device.type == "meta":
                    raise RuntimeError(
                        "the layer is on the meta device: call to_empty(device=...) first"
                    )
                commit = self._stage(source, read_slot)
            token = ranks.gather("naming the new weights", secrets.randbits(60))[0]
            self.guard.commit(write)
        if refusals:
            raise refusals[0]

    def _stage(self, source: ExpertSource, read_slot: SlotReader) -> Callable[[], None]:
        """Pack everything, without disturbing what is loaded. The result commits it."""
        staged = stage_weights(self.unit, read_slot)
        return lambda: commit_weights(self.unit, staged)

    def check_movable(self) -> None:
        """Raise if `place` cannot be used."""

    def place(self, placement: Sequence[int], packed: Mapping[int, Mapping[str, Tensor]]) -> None:
        """Switch to `placement`. `packed` has the stored tensors of each expert that moves in."""
        first, version = self.slots.slot_start, hash((self.version, *placement))
        slots = enumerate(self.slots.local_experts, start=first)
        arrivals = {slot - first: placement[slot] for slot, old in slots if placement[slot] != old}

        @torch.no_grad()
        def write() -> None:
            self.version = version
            for slot, expert in arrivals.items():
                for name, tensor in self.unit.weights.items():
                    tensor[slot].copy_(packed[expert][name])
            self.slots.place(placement)

        self.guard.commit(write)

    def read_expert(self, expert: int) -> dict[str, Tensor]:
        """A local expert's canonical tensors. They may be views of the slot."""
        with without_autocast(self.setup.device):
            return self._unpack(self.slots.local_experts.index(expert))

    def _unpack(self, slot: int) -> dict[str, Tensor]:
        return unpack_slot(self.unit, slot)

    def state(self) -> dict[str, Tensor]:
        """Copies of this rank's canonical tensors. Before loading they are meta tensors."""
        setup = self.setup
        state, specs = state_header(setup.problem, self.span), setup.canonical_specs
        blank = {
            key: torch.empty(s.shape, dtype=s.dtype, device="meta") for key, s in specs.items()
        }
        for expert in dict.fromkeys(e for e in self.slots.local_experts if e >= 0):
            tensors = self.read_expert(expert) if self.unit.weights_loaded else blank
            for key in specs:
                state[f"{expert}.{key}"] = tensors[key].clone(memory_format=torch.contiguous_format)
        return state
