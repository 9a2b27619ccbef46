"""Running a batch on a unit that holds only some of the experts. Shapes: T tokens, K choices."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moe_contracts import MoEAdapters, MoERunContext
from moe_core.tensors import bytes_per_slot

from ..base import WaveRunner
from ..packed import PackedStore
from .residency import HALF_LIFE, Residency, Slots

_MOST_SPLIT_PAIRS = 128  # beyond that, a row for each pair costs more than waiting for the reads


@dataclass(frozen=True)
class CacheStats:
    """Each expert that a call needs is one hit or one miss. Stats of layers can be added."""

    hits: int = 0
    misses: int = 0
    bytes_read: int = 0  # from disk, or on a GPU from host memory

    @property
    def hit_rate(self) -> float:
        return 1 - self.misses / max(self.hits + self.misses, 1)

    def __add__(self, other: "CacheStats") -> "CacheStats":
        return CacheStats(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class CachedStore(PackedStore):
    """Here an expert is one of the rank's slots as the pipeline numbers them, and a slot is one of
    the unit's fewer slots. Calls run one at a time.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.expert_bytes = bytes_per_slot(self.unit.weights)
        self._hits = self._misses = self._fetches = 0
        self._empty()

    @property
    def stats(self) -> CacheStats:
        return CacheStats(self._hits, self._misses, self._fetches * self.expert_bytes)

    @abstractmethod
    def _start_fetch(self, arrivals: Slots) -> Callable[[], None]:
        """Begin to fill these slots. The result waits until they are full, or raises."""

    @abstractmethod
    def _run_counted(self, ctx: MoERunContext, rows: Mapping[int, int]) -> Tensor:
        """`rows` is the number of rows of each expert that has any."""

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return x, None  # each wave does it for its own rows

    def run(self, ctx: MoERunContext) -> Tensor:
        ids = ctx.slot_ids.cpu().numpy().ravel()
        rows = np.bincount(ids + 1, minlength=self.slots.num_local_slots + 1)[1:]
        needed = {expert: count for expert, count in enumerate(rows.tolist()) if count}
        with self.guard.cache_lock:
            self._count(needed, len(ctx.x))
            return self._run_counted(ctx, needed)

    def run_backward(self, ctx: MoERunContext, dy: Tensor) -> tuple[Tensor, Tensor] | None:
        return None  # as for adapters: the unit's own would need all experts at once

    def run_with_adapters(self, ctx: MoERunContext, adapters: MoEAdapters) -> Tensor | None:
        return None

    def in_waves(self, rows: Mapping[int, int], run: WaveRunner) -> None:
        if not rows or (product := self.unit.bind_products()) is None:
            return self._one_by_one(rows, run)

        def run_resident(wave: Slots) -> None:
            def multiply(name: str, x: Tensor, counts: Mapping[int, int], back: bool) -> Tensor:
                return product(name, x, {wave[e]: count for e, count in counts.items()}, back)

            for experts in self._cut_into_waves({expert: rows[expert] for expert in wave}):
                run(experts, multiply)

        with self.guard.cache_lock:
            self._count(rows, -(-sum(rows.values()) // self.setup.problem.top_k))
            hits, misses = self._residency.split([*rows])
            if len(rows) > self._residency.num_slots:
                return self._each_wave(self._residency.waves(hits, misses), run_resident)
            arrivals = dict(zip(misses, self._residency.spare_slots(hits), strict=False))
            self._fetch(arrivals)()
            run_resident({expert: (hits | arrivals)[expert] for expert in rows})

    def _count(self, rows: Mapping[int, int], tokens: int) -> None:
        self._residency.count(rows, tokens)
        misses = len(rows.keys() - self._residency.slots.keys())
        self._hits, self._misses = self._hits + len(rows) - misses, self._misses + misses

    def warm(self, loads: NDArray[np.float64]) -> None:
        """Fetch the most used experts. `loads` has a number for each expert of the whole layer."""
        self.check_ready()
        own = np.append(loads, 0)[self.slots.local_experts]
        with self.guard.cache_lock:
            residency = self._residency
            residency.uses = own * (HALF_LIFE * self.setup.problem.top_k / (loads.sum() or 1))
            wanted = residency.coldest_first(np.flatnonzero(own).tolist())[-residency.num_slots :]
            absent = [expert for expert in wanted if expert not in residency.slots]
            self._fetch(dict(zip(absent, residency.spare_slots(wanted), strict=False)))()

    def check_movable(self) -> None:
        raise RuntimeError(
            f"layer {self.setup.binding.layer_idx} caches its experts under expert_memory, so they "
            "cannot be moved. Give the placement in moe_load_balancer when the model is loaded"
        )

    def _empty(self) -> None:
        num_slots = self.unit.setup.deployment.num_local_slots
        self._residency = Residency(self.slots.num_local_slots, num_slots)

    def _fetch(self, arrivals: Slots) -> Callable[[], None]:
        if not arrivals:
            return lambda: None
        self._residency.vacate({*arrivals.values()})
        wait = self._start_fetch(arrivals)

        def finish() -> None:
            wait()
            self._residency.slots.update(arrivals)
            self._fetches += len(arrivals)

        return finish

    def _run_experts(self, ctx: MoERunContext, experts: Sequence[int]) -> Tensor:
        """These experts' terms, on the unit. In one wave, they have a resident layer's bits."""
        residency = self._residency
        if not residency.slots and len(experts) > residency.num_slots:
            # A kernel may run slot 0 at weight zero for an id of -1, and blank scales give NaN.
            self._fetch({residency.coldest_first(experts)[-1]: 0})()
        hits, misses = residency.split(experts)
        if len(experts) > residency.num_slots:
            return self._run_waves(ctx, residency.waves(hits, misses))
        if not misses:
            return self._run_unit(ctx, hits)
        arrivals = dict(zip(misses, residency.spare_slots(hits), strict=False))
        finish = self._fetch(arrivals)
        most_pairs = min(_MOST_SPLIT_PAIRS, self.setup.deployment.max_num_tokens)
        if not (
            hits and self.unit.capabilities.sums_in_order and ctx.slot_ids.numel() <= most_pairs
        ):
            finish()
            return self._run_unit(ctx, hits | arrivals)
        # A row for each pair, so that the hits need not wait, and the sum keeps the unit's order.
        tokens, k = ctx.slot_ids.shape
        pairs = replace(
            ctx,
            x=torch.cat([ctx.x] * k, dim=1).view(tokens * k, -1),  # repeat_interleave is threaded
            x_sf=None,
            slot_ids=ctx.slot_ids.view(-1, 1),
            weights=ctx.weights.view(-1, 1),
            output_dtype=torch.float32,
        )
        terms = self._run_unit(pairs, hits)
        finish()
        terms += self._run_unit(pairs, arrivals)
        y: Tensor = functools.reduce(torch.add, terms.view(tokens, k, -1).unbind(1))
        return y.to(ctx.output_dtype)

    def _run_waves(self, ctx: MoERunContext, waves: Sequence[Slots]) -> Tensor:
        y = ctx.x.new_zeros(ctx.x.shape, dtype=torch.float32)

        def run(wave: Slots) -> None:
            tokens, part = self._select(ctx, wave)
            y.index_add_(0, tokens, self._run_unit(part, wave))

        self._each_wave(waves, run)
        return y.to(ctx.output_dtype)

    def _each_wave(self, waves: Sequence[Slots], run: Callable[[Slots], None]) -> None:
        """One is fetched while the one before it runs, if they have different slots."""

        def fetch(wave: Slots) -> Callable[[], None]:
            return self._fetch({e: s for e, s in wave.items() if e not in self._residency.slots})

        finish = None
        for wave, following in zip(waves, [*waves[1:], {}], strict=True):
            (finish or fetch(wave))()
            is_apart = {*wave.values()}.isdisjoint(following.values())
            finish = fetch(following) if is_apart else None
            run(wave)

    def _select(self, ctx: MoERunContext, slots: Slots) -> tuple[Tensor, MoERunContext]:
        """The tokens that have any of these experts, and a call with only those."""
        tokens = (self._renumber(ctx.slot_ids, slots) >= 0).any(dim=1).nonzero()[:, 0]
        return tokens, replace(
            ctx,
            x=ctx.x[tokens],
            x_sf=None,
            slot_ids=ctx.slot_ids[tokens],
            weights=ctx.weights[tokens],
            output_dtype=torch.float32,
        )

    def _run_unit(self, ctx: MoERunContext, slots: Slots) -> Tensor:
        x, x_sf = super().quantize(ctx.x)
        ids = self._renumber(ctx.slot_ids, slots)
        return self.unit.run_moe(replace(ctx, x=x, x_sf=x_sf, slot_ids=ids))

    def _renumber(self, ids: Tensor, slots: Slots) -> Tensor:
        table = np.full(self.slots.num_local_slots + 1, -1, np.int32)  # the last is for id -1
        table[[*slots]] = [*slots.values()]
        return torch.from_numpy(table[ids.cpu().numpy()]).to(ids.device)
