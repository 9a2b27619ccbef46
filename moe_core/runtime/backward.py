"""The backward pass of a routed call: gradients go where the tokens went, and their sums return.

Shapes: T tokens, H hidden size, K experts per token.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from moe_contracts import MoEBorrowedWeights, MoEUnitSetup
from moe_core.comm import Communication, TokenBatch
from moe_core.comm.all_to_all import AllToAll
from moe_core.comm.shared_memory import SharedMemory
from moe_core.comm.sync import CallSync
from moe_core.row_ops import TORCH_ROW_OPS
from moe_core.store import Store
from moe_core.store.adapters import map_factors

from . import top_k, waves
from .batch import Batch, in_chunks


class BackwardPass:
    def __init__(self, setup: MoEUnitSetup, comm: Communication, reduces: bool) -> None:
        self._setup, self._comm, self._reduces = setup, comm, reduces

    def run(
        self, store: Store, sync: CallSync, batch: Batch, wanted: Mapping[str, bool]
    ) -> dict[str, Tensor]:
        """Gradients, under the names of `batch.flatten()`."""
        problem, deployment = self._setup.problem, self._setup.deployment
        is_split = deployment.ep_size * deployment.tp_size > 1
        if is_split and not (deployment.use_dp or self._reduces):
            raise RuntimeError(
                "a rank's partial sum has no gradient of its own: to train, build the layer with "
                "reduce_results=True"
            )
        sums, (tokens, k) = _zeros_for(batch, wanted), batch.weights.shape
        one_by_one = top_k.is_one_by_one(batch, problem)
        rows = _one_pair_a_row(batch, problem.apply_router_weight_on_input) if one_by_one else batch
        same = {"the pass": "backward", "the version of its weights and placement": store.version}
        same |= {"experts per token": k, "the adapters that it trains": len(sums.adapters)}
        counts = sync.begin(rows.dy, rows.expert_ids, None, False, False, same)
        slot_ids = store.to_slots(rows.expert_ids, TORCH_ROW_OPS, is_counted=False)
        dx, dweights = self._gradients(
            store, sync, rows.but(slot_ids=slot_ids, counts=counts), sums
        )
        if one_by_one:
            dx, dweights = dx.view(tokens, k, problem.hidden_size), torch.zeros_like(batch.weights)
            if problem.apply_router_weight_on_input:
                is_chosen = batch.expert_ids >= 0
                dweights = torch.where(is_chosen, (dx * batch.x[:, None]).sum(dim=2), 0)
                dx = dx * torch.where(is_chosen, batch.weights, 0)[..., None]
            dx = dx.sum(dim=1)
        if self._reduces:  # each rank has the same x and factors, and a part of their gradients
            factors = (t for one in sums.adapters for f in one.values() for t in (f.a, f.b))
            for gradient in filter(Tensor.numel, (dx, dweights, *factors)):
                sync.exchange(self._comm.all_reduce, gradient)
        return Batch(dx, weights=dweights, **sums._asdict()).flatten()[0]

    def _gradients(
        self, store: Store, sync: CallSync, batch: Batch, sums: waves.Sums
    ) -> tuple[Tensor, Tensor]:
        setup, hidden = self._setup, self._setup.problem.hidden_size
        first, end = setup.binding.slot_start, setup.binding.slot_end

        def compute(here: Batch) -> tuple[Tensor, Tensor]:
            ids = TORCH_ROW_OPS.keep_ids(here.slot_ids, first, end)
            size = setup.deployment.max_num_tokens
            if len(ids) <= size:
                return waves.backward(store, setup.problem, here.but(slot_ids=ids), sums)
            here = here.but(counts=[len(ids)])
            return halves(
                in_chunks(here, size, lambda chunks: (torch.cat(compute(c), 1) for c in chunks))
            )

        def halves(both: Tensor) -> tuple[Tensor, Tensor]:
            # Copies even of one row, since a compiled graph's gradients may not share memory.
            return both[:, :hidden].clone(), both[:, hidden:].clone()

        if not setup.deployment.use_dp:
            return compute(batch)
        comm = self._row_carrier()

        def exchange(chunk: Batch) -> Tensor:
            sent = TokenBatch(
                x=torch.cat((chunk.x, chunk.dy), dim=1),
                x_sf=None,
                slot_ids=chunk.slot_ids,
                weights=chunk.weights,
                adapter_ids=chunk.adapter_ids,
            )
            dispatched = sync.exchange(comm.dispatch, sent, chunk.counts, False)
            got = dispatched.wait()
            x, dy = got.x.split(hidden, dim=1)
            here = chunk.but(x=x.to(chunk.x.dtype), dy=dy, slot_ids=got.slot_ids)
            rows = torch.cat(compute(here.but(weights=got.weights, adapter_ids=got.adapter_ids)), 1)
            return sync.exchange(comm.combine, dispatched, rows, torch.float32).wait()

        size = max(setup.deployment.max_num_tokens // len(batch.counts), 1)
        return halves(in_chunks(batch, size, lambda chunks: map(exchange, chunks)))

    def _row_carrier(self) -> Communication:
        """These rows are wider than a provider's buffers, and must not be rounded or merged."""
        own = self._comm
        if type(own) is SharedMemory and not own.setup.low_precision_combine:
            return own
        return AllToAll(replace(own.setup, low_precision_combine=False))


def _zeros_for(batch: Batch, wanted: Mapping[str, bool]) -> waves.Sums:
    borrowed, adapters = None, []
    names = [name.partition(".") for name, is_wanted in wanted.items() if is_wanted]
    if batch.borrowed and (own := {name for kind, _, name in names if kind == "borrowed"}):
        tensors = vars(batch.borrowed).items()
        zeros = {name: torch.zeros_like(t) if name in own else None for name, t in tensors}
        borrowed = MoEBorrowedWeights(**zeros)  # type: ignore[arg-type]
    if any(kind == "adapter" for kind, _, _ in names):
        adapters = [map_factors(one, _fp32_zeros) for one in batch.adapters]
    return waves.Sums(borrowed, adapters)


def _fp32_zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.float32)


def _one_pair_a_row(batch: Batch, weighs_input: bool) -> Batch:
    """As `top_k.split_groups` has the forward pass."""
    k, weights = batch.weights.shape[1], batch.weights.view(-1, 1)
    rows = batch.map_rows(
        lambda rows: rows.repeat_interleave(k, dim=0),
        expert_ids=batch.expert_ids.view(-1, 1),
        weights=torch.ones_like(weights),
        **({"dy": batch.dy.view(-1, batch.x.shape[1])} if batch.unfinalized else {}),
    )
    return rows.but(x=(rows.x * weights).to(rows.x.dtype)) if weighs_input else rows
