"""A unit, its slot table, and every write to its slots."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from moe_contracts import (
    MoEAdapters,
    MoEImplBase,
    MoERunContext,
    MoEUnitSetup,
    RoutingSpec,
    projection_tensors,
)
from moe_contracts.weight_owner import SlotReader, commit_weights, stage_weights, unpack_slot
from moe_core.comm.ranks import Ranks
from moe_core.row_ops import RowOps
from moe_core.tensors import without_autocast

from .adapters import Adapter, map_factors
from .base import Reopener, Store, WaveRunner, product_of_one_expert
from .canonical import checked_expert
from .guard import WriteGuard
from .keys import ExpertReader, state_header
from .slots import SlotTable

_Result = TypeVar("_Result")
# The values in a wave's widest rows. On a CPU, these then stay in its cache.
_WAVE_VALUES = {"cpu": 2**20}
_GPU_WAVE_VALUES = 2**25


class ExpertOrigin(NamedTuple):
    """The files that experts come from, so that a cache can keep a packed copy for the next run."""

    files: Sequence[Path]  # none if they come from memory
    name: str  # tells them from other layers' experts in those files
    to_come: Sequence[tuple["ExpertOrigin", int]] = ()  # later layers, and their copies' bytes


class ExpertSource(NamedTuple):
    read: ExpertReader
    is_sharded: bool = False  # it gives this rank's part of the width, not whole experts
    load_routing: Callable[[], object] = lambda: None  # part of the same atomic write
    origin: ExpertOrigin | None = None

    def commit(self, guard: WriteGuard, write_experts: Callable[[], None]) -> None:
        """The routing's state and the experts as one write, or neither."""
        refusals: list[RuntimeError] = []

        def write() -> None:
            try:
                self.load_routing()
            except RuntimeError as error:  # it would fail again, so the write is given up
                refusals.append(error)
            else:
                write_experts()

        guard.commit(write)
        if refusals:
            raise refusals[0]


def check_has_memory(device: torch.device) -> None:
    if device.type == "meta":
        raise RuntimeError("the layer is on the meta device: call to_empty(device=...) first")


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

    @property
    def local_experts(self) -> Sequence[int]:
        return self.slots.local_experts

    @property
    def slot_tensors(self) -> dict[str, Tensor]:
        """All that moves with an expert: the unit's tensors, and the adapters'."""
        tensors = dict(self.unit.weights)
        for index, adapter in enumerate(self.adapters):
            for name, f in adapter.items():
                tensors |= {f"lora {index} {name} a": f.a, f"lora {index} {name} b": f.b}
        return tensors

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

    def to_slots(self, expert_ids: Tensor, ops: RowOps, is_counted: bool = True) -> Tensor:
        return self.slots.to_slots(expert_ids, ops, is_counted)

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, scales = self.unit.quantize_input(x)
        return (
            rows if rows is x else rows.contiguous(),
            None if scales is None else scales.contiguous(),
        )

    def run(self, ctx: MoERunContext) -> Tensor:
        return self.unit.run_moe(ctx)

    def run_backward(self, ctx: MoERunContext, dy: Tensor) -> tuple[Tensor, Tensor] | None:
        return self.unit.run_backward(ctx, dy)

    def run_with_adapters(self, ctx: MoERunContext, adapters: MoEAdapters) -> Tensor | None:
        return self.unit.run_with_adapters(ctx, adapters)

    def in_waves(self, rows: Mapping[int, int], run: WaveRunner) -> None:
        if (product := self.unit.bind_products()) is None:
            return self._one_by_one(rows, run)
        for slots in self._cut_into_waves(rows):
            run(slots, product)

    def _one_by_one(self, rows: Mapping[int, int], run: WaveRunner) -> None:
        problem = self.setup.problem
        for slot in rows:
            canonical, linears = self._unpack(slot), {}
            for name in problem.projections(len(self.span)):
                own = projection_tensors(canonical, name)
                own = {suffix: tensor.to(self.setup.device) for suffix, tensor in own.items()}
                linears[name] = problem.weight_format.of(name).dequantize(own), own.get("bias")
            run([slot], product_of_one_expert(linears, problem.dtype))

    def _cut_into_waves(self, rows: Mapping[int, int]) -> list[list[int]]:
        values = _WAVE_VALUES.get(self.setup.device.type, _GPU_WAVE_VALUES)
        most = values // max(self.setup.problem.hidden_size, len(self.span))
        waves: list[list[int]] = []
        filled = most
        for slot, count in rows.items():
            if (filled := filled + count) > most:
                waves.append([])
                filled = count
            waves[-1].append(slot)
        return waves

    def reopener(self) -> Reopener:
        return lambda _: self

    def read(self, run: Callable[[], _Result]) -> _Result:
        return self.guard.read(run)

    def load_adapter(self, index: int, read: Callable[[], Adapter]) -> None:
        """As `load`. `read` gives factors at this rank's width, with an entry for each slot."""
        setup, ranks = self.setup, self._ranks

        def own(factor: Tensor) -> Tensor:
            with torch.inference_mode(False):  # the balancer will write to it
                return factor.to(setup.device, setup.problem.dtype, copy=True).contiguous()

        with ranks.uninterrupted():
            with ranks.all_or_none("loading an adapter") as same:
                adapter = map_factors(read(), own)
                same["adapter"] = (
                    index,
                    {name: (f.a.shape[1], f.scale) for name, f in adapter.items()},
                )
            token = ranks.gather("naming the new adapter", secrets.randbits(60))[0]
            adapters = [*self.adapters, *[{}] * (index + 1 - len(self.adapters))]
            adapters[index] = adapter

            def write() -> None:
                self.adapters, self.contents = adapters, token
                self.version = hash((token, *self.slots.placement))

            self.guard.commit(write)

    def load(self, open_source: Callable[[], ExpertSource]) -> None:
        """Fill every slot. A collective: if any rank fails, all keep the weights that they had."""
        setup, ranks, experts = self.setup, self._ranks, self.slots.local_experts

        def read_slot(slot: int) -> dict[str, Tensor] | None:
            if (expert := experts[slot]) < 0:
                return None
            span = None if source.is_sharded else self.span
            return checked_expert(setup, expert, source.read(expert), span)

        def write() -> None:
            self.version, self.contents = hash((token, *self.slots.placement)), token
            commit()

        with ranks.uninterrupted(), without_autocast(setup.device):
            with ranks.all_or_none("loading weights"):
                source = open_source()
                check_has_memory(setup.device)
                commit = self._stage(source, read_slot)
            token = ranks.gather("naming the new weights", secrets.randbits(60))[0]
            source.commit(self.guard, write)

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
                for name, tensor in self.slot_tensors.items():
                    tensor[slot].copy_(packed[expert][name])
            self.slots.place(placement)

        self.guard.commit(write)

    def read_expert(self, expert: int) -> dict[str, Tensor]:
        """A local expert's canonical tensors. They may be views of the slot."""
        with without_autocast(self.setup.device):
            return self._unpack(self.slots.local_experts.index(expert))

    def _unpack(self, slot: int) -> dict[str, Tensor]:
        return unpack_slot(self.unit, slot)

    def state(self, blank: bool = False) -> dict[str, Tensor]:
        """Copies of this rank's canonical tensors; meta tensors if `blank`, or before loading."""
        setup = self.setup
        state, specs = state_header(setup.problem, self.span), setup.canonical_specs
        metas = {
            key: torch.empty(s.shape, dtype=s.dtype, device="meta") for key, s in specs.items()
        }
        for expert in dict.fromkeys(e for e in self.slots.local_experts if e >= 0):
            tensors = self.read_expert(expert) if self.unit.weights_loaded and not blank else metas
            for key in specs:
                state[f"{expert}.{key}"] = tensors[key].clone(memory_format=torch.contiguous_format)
        return state
