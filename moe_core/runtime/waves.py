"""A rank's experts as separate products: for adapters, and for the backward pass.

A pair is one of a token's choices. Pairs are taken a wave of a few slots at a time, so no call
holds all [T, K, H] rows, or more than one expert's expanded weights.
Shapes: T tokens, K choices, H hidden size, I expert width, R pairs in a wave.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_contracts import (
    MoEAdapters,
    MoEBorrowedWeights,
    MoELoraFactors,
    MoEProblem,
    MoERunContext,
)
from moe_contracts.adapters import GroupedProduct
from moe_core.store import Store
from moe_core.store.adapters import Adapter, shard_adapter
from moe_core.store.base import product_dtype

from .batch import Batch
from .gradients import autograd_on


class Sums(NamedTuple):
    """Where the gradients of a batch's trained tensors are added up; None where none is wanted."""

    borrowed: MoEBorrowedWeights | None = None
    adapters: Sequence[Adapter] = ()


def forward_with_adapters(store: Store, problem: MoEProblem, batch: Batch) -> Tensor:
    adapters = _local_adapters(store, batch)
    if (
        result := store.run_with_adapters(_context(batch, batch.output_dtype), adapters)
    ) is not None:
        return result
    y = torch.zeros_like(batch.x, dtype=torch.float32)

    def run(wave: _Wave) -> None:
        hidden = problem.activation.apply(*wave.gate_and_up(wave.take(batch.x), problem))
        y.index_add_(0, wave.tokens, wave.project("w2", hidden).mul_(wave.weights))

    _in_waves(store, batch, adapters, Sums(), run)
    return y.to(batch.output_dtype)


def backward(store: Store, problem: MoEProblem, batch: Batch, sums: Sums) -> tuple[Tensor, Tensor]:
    """The fp32 gradients of x, [T, H], and of the routing weights, [T, K]. It recomputes."""
    if batch.dy.dtype is not batch.x.dtype:  # a product in dy's dtype would round the weights
        batch = batch.but(dy=batch.dy.float())
    fits = len(batch.x) > 0 and batch.weights.shape[1] <= problem.top_k
    fits = fits and batch.dy.dtype is batch.x.dtype and not batch.has_adapters()
    if fits and (
        found := store.run_backward(_context(batch, torch.float32), batch.dy.contiguous())
    ):
        return found
    dx = batch.x.new_zeros(batch.x.shape, dtype=torch.float32)
    dweights = batch.weights.new_zeros(batch.weights.shape)

    def run(wave: _Wave) -> None:
        x, dy = wave.take(batch.x), wave.take(batch.dy)
        inputs = wave.gate_and_up(x, problem)
        with autograd_on():
            inputs = [rows.detach().requires_grad_() for rows in inputs]
            hidden = problem.activation.apply(*inputs)
        dhidden = wave.project_back("w2", hidden, dy, wave.weights)
        # dy . (h W^T + b) = (dy W) . h + dy . b, so the experts' outputs are never needed.
        slopes = torch.linalg.vecdot(dhidden, hidden)
        if problem.bias:
            slopes += torch.linalg.vecdot(dy.float(), wave.biases("w2", hidden))
        dweights.view(-1)[wave.pairs] = slopes
        with autograd_on():
            gradients = torch.autograd.grad(hidden, inputs, dhidden.mul_(wave.weights))
        for name, gradient in zip(("w1", "w3"), gradients, strict=False):
            dx.index_add_(0, wave.tokens, wave.project_back(name, x, gradient.contiguous()))

    _in_waves(store, batch, _local_adapters(store, batch), sums, run)
    return dx, dweights


def _context(batch: Batch, dtype: torch.dtype) -> MoERunContext:
    x, ids, weights = (t.contiguous() for t in (batch.x, batch.slot_ids, batch.weights))
    return MoERunContext(x=x, x_sf=None, slot_ids=ids, weights=weights, output_dtype=dtype)


def _local_adapters(store: Store, batch: Batch) -> MoEAdapters:
    """A call's own have whole factors for each expert. Loaded ones have this rank's, by slot."""
    experts, ids = store.local_experts, batch.adapter_ids
    if ids is None:
        ids = batch.slot_ids.new_full((len(batch.x),), 0 if batch.adapters else -1)
    if not batch.adapters:
        return MoEAdapters(factors=store.adapters, ids=ids.view(-1), entries=range(len(experts)))
    return MoEAdapters(
        factors=[shard_adapter(adapter, store.span) for adapter in batch.adapters],
        ids=ids.view(-1),
        entries=[max(expert, 0) for expert in experts],
    )


class _Group(NamedTuple):
    """The pairs of one slot and one adapter."""

    slot: int
    adapter: int
    pairs: Tensor


def _in_waves(
    store: Store, batch: Batch, adapters: MoEAdapters, sums: Sums, run: Callable[["_Wave"], None]
) -> None:
    kinds = len(adapters.factors) + 1
    keys, order = (
        (batch.slot_ids.long() * kinds + adapters.ids[:, None] + 1).view(-1).sort(stable=True)
    )
    found, counts = keys.unique_consecutive(return_counts=True)
    groups: dict[int, list[_Group]] = {}
    for key, pairs in zip(found.tolist(), order.split(counts.tolist()), strict=False):
        if (slot := key // kinds) >= 0:
            groups.setdefault(slot, []).append(_Group(slot, key % kinds - 1, pairs))
    sums = sums._replace(adapters=[shard_adapter(one, store.span) for one in sums.adapters])

    def run_slots(slots: Sequence[int], product: GroupedProduct) -> None:
        run(_Wave([g for slot in slots for g in groups[slot]], product, batch, adapters, sums))

    rows = {slot: sum(len(group.pairs) for group in own) for slot, own in groups.items()}
    store.in_waves(rows, run_slots)


class _Wave:
    def __init__(
        self,
        groups: Sequence[_Group],
        product: GroupedProduct,
        batch: Batch,
        adapters: MoEAdapters,
        sums: Sums,
    ) -> None:
        self._groups, self._product, self._adapters, self._sums = groups, product, adapters, sums
        self._sizes = [len(group.pairs) for group in groups]
        self._counts = dict.fromkeys((group.slot for group in groups), 0)
        for group, size in zip(groups, self._sizes, strict=True):
            self._counts[group.slot] += size
        self.pairs = torch.cat([group.pairs for group in groups])
        self.tokens = self.pairs // batch.weights.shape[1]
        self.weights = batch.weights.view(-1, 1)[self.pairs]

    def take(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.tokens)

    def gate_and_up(self, x: Tensor, problem: MoEProblem) -> list[Tensor]:
        return [self.project(name, x) for name in ("w1", "w3")[: 1 + problem.activation.is_gated]]

    def project(self, name: str, x: Tensor) -> Tensor:
        y = self._product(name, x, self._counts, False)
        for f, _, entry, (rows, out) in self._adapted(name, x, y):
            out.addmm_(rows.float() @ f.a[entry].float().T, f.b[entry].float(), alpha=f.scale)
        return y

    def biases(self, name: str, like: Tensor) -> Tensor:
        """Each row's, as the product of zeros."""
        counts, zeros = self._counts, like.new_zeros(len(self._counts), like.shape[1])
        each = self._product(name, zeros, dict.fromkeys(counts, 1), False)
        return torch.cat([b.expand(n, -1) for b, n in zip(each, counts.values(), strict=True)])

    def project_back(
        self, name: str, x: Tensor, dy: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        """The gradient of x. Those of trained tensors, scaled by `weights`, go to their sums."""
        dx = self._product(name, dy, self._counts, True)
        if self._sums.borrowed is None and not self._adapters.factors:
            return dx
        x = x if weights is None else x * weights
        if (borrowed := self._sums.borrowed) is not None:
            self._add_to_borrowed(
                vars(borrowed)[name], vars(borrowed)[f"b{name[1]}"], x, dy, weights
            )
        for f, sums, entry, (rows, dout, drows) in self._adapted(name, x, dy, dx):
            a, b, dout = f.a[entry].float(), f.b[entry].float(), dout.float()
            dlow = (dout @ b.T).mul_(f.scale)
            drows.addmm_(dlow, a)
            if sums is not None:
                rows = rows.float()
                sums.a[entry].addmm_(dlow.T, rows)
                sums.b[entry].addmm_(a @ rows.T, dout, alpha=f.scale)
        return dx

    def _add_to_borrowed(
        self, matrix: Tensor | None, bias: Tensor | None, x: Tensor, dy: Tensor, w: Tensor | None
    ) -> None:
        (slot,) = self._counts  # a store of borrowed weights runs them one by one
        if matrix is not None:
            dtype = product_dtype(x, matrix.dtype)
            x, own = x.to(dtype), matrix[slot]
            # In the order of its memory, which may have either axis first.
            own += dy.to(dtype).T @ x if own.is_contiguous() else (x.T @ dy.to(dtype)).T
        if bias is not None:
            bias[slot] += (dy.float() if w is None else dy * w).sum(dim=0)

    def _adapted(
        self, name: str, *rows: Tensor
    ) -> Iterator[tuple[MoELoraFactors, MoELoraFactors | None, int, list[Tensor]]]:
        """For each group with factors: those, their sums, its entry, and its part of `rows`."""
        adapters, sums = self._adapters, self._sums.adapters
        if not adapters.factors:
            return
        for group, *parts in zip(self._groups, *(t.split(self._sizes) for t in rows), strict=True):
            if group.adapter >= 0 and (f := adapters.factors[group.adapter].get(name)):
                own = sums[group.adapter][name] if sums else None
                yield f, own, adapters.entries[group.slot], parts
