"""route > slots > chunks > dispatch > compute > combine."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import MoEImplBase, MoERunContext, MoESchedulerKind, MoEUnitSetup
from moe_contracts.block import BlockCall
from moe_core.comm import Communication, TokenBatch, Transfer
from moe_core.comm.base import LocalCommunication
from moe_core.comm.interrupts import HeldInterrupt
from moe_core.comm.ranks import Ranks
from moe_core.comm.sync import CallSync
from moe_core.comm.wire import partial_sum_dtype
from moe_core.config.dtypes import FLOAT_DTYPES
from moe_core.routing.base import BaseMoeRoutingMethod, spec_of
from moe_core.routing.top_k import check_bias_size, route_in_torch
from moe_core.row_ops import RowOps
from moe_core.store import Store
from moe_core.store.slots import SlotTable
from moe_core.tensors import as_current, autocast_type, plain, without_autocast

from . import top_k, waves
from .backward import BackwardPass
from .batch import Batch, BoundHook, in_chunks
from .gradients import differentiated, is_recording, with_backward, without_derivative
from .inputs import checked_adapter_ids, checked_logits, checked_routing, checked_rows

Result = tuple[Tensor, Tensor | None]  # the rows and, if they are unfinalized, their weights
_Pending = Callable[[], Result]  # joins a result to autograd
_Value = TypeVar("_Value")

# Strategies and units see the batch through these records, whose fields it has by the same names.
_SENT = [field.name for field in fields(TokenBatch)]
_COMPUTED = [field.name for field in fields(MoERunContext)]
_HOOKED = (
    "a routing hook replaced the weights, and it is given them without their gradient. Return the "
    "weights that it is given, or change them before forward_routed"
)


class Pipeline:
    """How one layer's calls run. It keeps nothing between calls, so threads may share it."""

    def __init__(
        self,
        unit_class: type[MoEImplBase],
        setup: MoEUnitSetup,
        slots: SlotTable,
        comm: Communication,
        ranks: Ranks,
        ops: RowOps,
        reduce_results: bool,
        is_cached: bool,
    ) -> None:
        problem, deployment, can = setup.problem, setup.deployment, unit_class.capabilities
        self.unit_class, self.setup, self.comm, self.ranks = unit_class, setup, comm, ranks
        self.is_fused = unit_class.scheduler_kind is MoESchedulerKind.FUSED_COMM
        only_sums = comm.supports_shared_tokens and not deployment.use_dp
        only_sums = only_sums and not comm.setup.low_precision_combine
        self._sends_rows = not (only_sums or isinstance(comm, LocalCommunication))
        self._row_carrier = comm if self._sends_rows else LocalCommunication(comm.setup)
        self._senders = ranks.size if self._sends_rows or self.is_fused else 1
        self.reduces = reduce_results and ranks.size > 1 and not deployment.use_dp
        self._communicates, self._use_dp = self._senders > 1 or self.reduces, deployment.use_dp
        self._slots_are_collective = slots.lookup_is_collective
        self._least_k = problem.top_k if unit_class.input_requirement.fixed_top_k else 1
        self.is_meta = setup.device.type == "meta"
        self._on_host = setup.device.type == "cpu"
        # A bad id raises only where that stalls neither a GPU nor another rank.
        may_raise = self._on_host and ranks.size == 1
        self._row_ops, self._id_rules = ops, (setup.device, problem.num_experts, may_raise, ops)
        self._gpu_index = setup.device.index if setup.device.type == "cuda" else None
        self._refuses_capture = self._gpu_index is not None and not comm.supports_capture
        self.autocast_type = autocast_type(setup.device)
        self._no_sync = CallSync(ranks, comm, deployment.use_dp, is_active=False)
        # Whether a batch that fits one chunk needs nothing between its routing and the unit.
        self.is_local = ranks.size == 1 and not problem.apply_router_weight_on_input
        self._fast_rows = deployment.max_num_tokens if self.is_local else 0
        # Whether the ranks need only add up what their units give for a whole block.
        is_plain = problem.dtype != torch.float16 and not problem.apply_router_weight_on_input
        self.sums_blocks = self.reduces and self._senders == 1 and is_plain
        # Whether a compiler may put any call into a CUDA graph.
        syncs_host = can.syncs_host or slots.syncs_host or is_cached
        self.capturable = self._senders == 1 and not syncs_host
        keeps_weights = not (problem.borrowed_weights or is_cached)
        self._differentiable = ranks.size == 1 and can.supports_backward and keeps_weights
        self._backward = BackwardPass(setup, comm, self.reduces)
        self._carries_adapter_ids = not self.is_fused and self._row_carrier.supports_adapter_ids

    def run(self, store: Store, batch: Batch, method: BaseMoeRoutingMethod | None = None) -> Result:
        """Without `method`, the batch must be routed already."""
        if torch.is_autocast_enabled(self.autocast_type):  # it would lower a unit's precision
            with without_autocast(self.setup.device):
                batch = cast_for_autocast(batch, self.setup.problem.dtype)
                return self.run(store, batch, method)
        if self._gpu_index is not None and self._gpu_index != torch.cuda.current_device():
            with as_current(self.setup.device):
                return self.run(store, batch, method)
        if self._refuses_capture and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"a CUDA graph cannot capture the strategy {self.comm.name}")
        # On a GPU a message would make the host wait, so counts that are known are trusted.
        is_unknown = self._use_dp and not batch.padded and batch.counts is None
        if self._communicates and (self._on_host or is_unknown) and not batch.is_replay:
            result = self._in_step(lambda sync: self._run(store, sync, batch, method))
        else:
            result = self._run(store, self._no_sync, batch, method)
        # Outside the step, since activation checkpointing ends a call by raising from it.
        return result if isinstance(result, tuple) else result()

    def sum_blocks(self, store: Store, call: BlockCall, x: Tensor) -> Tensor | None:
        """A unit's one call, if `sums_blocks`. None if another rank is taking the usual steps."""

        def run(sync: CallSync) -> Tensor | None:
            store.check_ready()
            y, ids = call(x, True)
            batch = Batch(x.view(-1, x.shape[-1]), output_dtype=x.dtype)
            self._begin(store, sync, batch, cast(Tensor, ids))
            if not sync.all_took_one_call():
                return None
            store.to_slots(cast(Tensor, ids), self._row_ops)  # which counts them for a balancer
            return self._all_reduce(sync, y, batch)

        return self._in_step(run)

    def _in_step(self, run: Callable[[CallSync], _Value]) -> _Value:
        sync = CallSync(self.ranks, self.comm, self._use_dp, is_active=True)
        with HeldInterrupt(ends_waits=True):
            try:
                result = run(sync)
                sync.check()
            except Exception as error:
                sync.fail(error)
        return result

    def _run(
        self, store: Store, sync: CallSync, batch: Batch, method: BaseMoeRoutingMethod | None
    ) -> Result | _Pending:
        setup, dtype = self.setup, batch.output_dtype or self.setup.problem.dtype
        store.check_ready()
        x, shape = checked_rows(batch.x, setup.problem, setup.device)
        if dtype not in FLOAT_DTYPES:
            raise ValueError(f"output_dtype must be float32, bfloat16 or float16, got {dtype}")
        is_followed = self._differentiable and not batch.is_replay
        if batch.adapter_ids is not None or batch.adapters or store.adapters:
            batch = self._checked_adapters(store, batch, shape)
            is_followed = is_followed and not batch.has_adapters()
        if not is_followed and torch._C._are_functorch_transforms_active():
            raise RuntimeError(f"torch.func's transforms cannot follow {self.unit_class.__name__}")
        ids, weights = self._route(store, batch, shape, method)
        for hook in batch.routing_hooks:
            ids, weights = self._run_hook(hook, ids, weights, shape, is_followed)
        if not is_recording():
            return self._run_routed(store, sync, batch, x, ids, weights, dtype)
        if is_followed:
            y, unapplied = self._run_routed(store, sync, batch, x, ids, weights, dtype)
            if not y.requires_grad and differentiated([x, weights]) and not (ids >= 0).any():
                y = y + x[:0].sum() + weights[:0].sum()  # no expert ran, and the gradients are 0
            return y, unapplied

        routed = Batch(x, expert_ids=ids, weights=weights, adapter_ids=batch.adapter_ids)
        routed = routed.but(adapters=batch.adapters, borrowed=batch.borrowed)
        if not differentiated(routed.flatten()[0].values()):
            return self._run_routed(store, sync, batch, x, ids, weights, dtype)
        with torch.no_grad():
            if batch.is_replay:
                k = ids.shape[1:] if batch.unfinalized else ()
                y = x.new_empty((*shape[:-1], *k, shape[-1]), dtype=dtype)
            else:
                y, _ = self._run_routed(
                    store, sync, batch, x.detach(), ids, weights.detach(), dtype
                )
        routed = routed.but(expert_ids=self._without_padding(batch, ids).clone())
        return functools.partial(self._attach, store, routed, y, batch.unfinalized)

    def _run_hook(
        self, hook: BoundHook, ids: Tensor, weights: Tensor, shape: torch.Size, is_followed: bool
    ) -> tuple[Tensor, Tensor]:
        """It gets the weights without their graph, since it may keep them or call `numpy`."""
        is_cut = not is_followed and bool(differentiated([weights]))
        given = weights.detach().clone() if is_cut else weights
        if (new := hook(ids, given)) is not None:
            ids, given = checked_routing(new[0], new[1], shape, *self._id_rules)
        if not is_cut:
            return ids, given
        if not given.requires_grad and torch.equal(given.nan_to_num(), weights.nan_to_num()):
            return ids, weights
        return ids, given + without_derivative(torch.zeros_like(given), [weights], _HOOKED)

    def _checked_adapters(self, store: Store, batch: Batch, shape: torch.Size) -> Batch:
        ids, device = batch.adapter_ids, self.setup.device
        if ids is not None:
            loaded = [adapter or None for adapter in store.adapters]
            ids = checked_adapter_ids(ids, shape, device, batch.adapters or loaded)
            batch = batch.but(adapter_ids=ids)
        elif self._use_dp and any(store.adapters) and not batch.adapters:
            # Other ranks may send adapter ids, so every rank's rows need the field.
            none = torch.full((shape[:-1].numel(), 1), -1, dtype=torch.int32, device=device)
            batch = batch.but(adapter_ids=none)
        is_refused = self.is_fused or (ids is not None and not self._carries_adapter_ids)
        if batch.has_adapters() and self._senders > 1 and is_refused:
            name = self.unit_class.__name__ if self.is_fused else self.comm.name
            raise RuntimeError(
                f"{name} does not carry adapters: give communication_method=ALLTOALL"
            )
        return batch

    def _attach(self, store: Store, routed: Batch, y: Tensor, unfinalized: bool) -> Result:
        """Only x, the routing and the trained tensors are kept. Backward recomputes the rest."""
        tensors, scales = routed.flatten()
        rows_per_token = routed.weights.shape[1] if unfinalized else 1
        names, reopen, contents = [*tensors], store.reopener(), store.contents

        def backward(saved: Sequence[Tensor], needs: Sequence[bool], dy: Tensor) -> list[Any]:
            batch = Batch.unflatten(dict(zip(names, saved, strict=True)), scales)
            rows = plain(dy).contiguous().view(len(batch.x), dy.shape[-1] * rows_per_token)
            batch, own = batch.but(dy=rows, unfinalized=unfinalized), reopen(batch.borrowed)
            wanted = dict(zip(names, needs, strict=True))

            def run(sync: CallSync) -> dict[str, Tensor]:
                if own.contents != contents:
                    raise RuntimeError("the layer was loaded between its forward and backward pass")
                return self._backward.run(own, sync, batch, wanted)

            with as_current(self.setup.device), without_autocast(self.setup.device):
                is_alone = self.ranks.size == 1
                found = own.read(lambda: run(self._no_sync) if is_alone else self._in_step(run))
            return [found[name] if wanted[name] else None for name in names]

        y = with_backward(y, tensors.values(), backward)
        if not unfinalized:
            return y, None
        weights = top_k.unapplied_weights(
            routed.but(slot_ids=routed.expert_ids), self.setup.problem
        )
        return y, weights.view(y.shape[:-1])

    def _route(
        self, store: Store, batch: Batch, shape: torch.Size, method: BaseMoeRoutingMethod | None
    ) -> tuple[Tensor, Tensor]:
        """Contiguous [T, K] int32 ids in [-1, E), and fp32 weights."""
        if method is None or batch.expert_ids is not None:
            return checked_routing(batch.expert_ids, batch.weights, shape, *self._id_rules)
        device, num_experts, _, _ = self._id_rules
        logits = checked_logits(batch.router_logits, shape, device, num_experts)
        if (spec := spec_of(method, device)) is None:
            input_ids = plain(t) if isinstance(t := batch.input_ids, Tensor) else t
            ids, weights = method.apply(logits.float(), input_ids)
            return checked_routing(ids, weights, shape, *self._id_rules)
        if spec.selection_bias is not None:
            check_bias_size(spec.selection_bias, num_experts)
        needs_torch = 0 in shape or batch.routes_in_torch or differentiated([logits])
        in_kernel = None if needs_torch else store.route(spec, logits)
        return in_kernel or route_in_torch(spec, logits.float())

    def _run_routed(
        self,
        store: Store,
        sync: CallSync,
        batch: Batch,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        dtype: torch.dtype,
    ) -> Result:
        (tokens, k), problem = ids.shape, self.setup.problem
        is_plain_call = k == problem.top_k and not (batch.unfinalized or batch.phase_hooks)
        is_plain_call = is_plain_call and batch.adapter_ids is None and not batch.adapters
        if is_plain_call and 0 < tokens <= self._fast_rows:
            # The fast path: nothing is cut or sent, and Python's overhead matters at batch 1.
            if batch.counts is not None:
                sync.begin(x, ids, batch.counts, False, False, {})
            (rows, x_sf), ids = store.quantize(x), store.to_slots(ids, self._row_ops)
            ctx = MoERunContext(
                x=rows, x_sf=x_sf, slot_ids=ids, weights=weights, output_dtype=dtype
            )
            y = self._run_unit(store, ctx, tokens)
            return y if x is batch.x else y.view(batch.x.shape), None

        routed = batch.but(x=x, weights=weights, output_dtype=dtype)
        routed = self._find_slots(store, sync, routed, ids)
        share, rows_around = self._scatter(routed)
        y = self._run_chunks(store, sync, share)
        y = F.pad(y, (0, 0, *rows_around)) if any(rows_around) else y
        y = self._all_reduce(sync, y, routed)
        if not batch.unfinalized:
            return y.view(batch.x.shape), None
        shape = (*batch.x.shape[:-1], k)
        return y.view(*shape, x.shape[1]), top_k.unapplied_weights(routed, problem).view(shape)

    def _begin(self, store: Store, sync: CallSync, batch: Batch, ids: Tensor) -> list[int]:
        same = {
            "the pass": "forward",
            "the version of its weights and placement": store.version,
            "experts per token": ids.shape[1],
            "forward_unfinalized": batch.unfinalized,
            "its adapters": [len(batch.adapters), batch.adapter_ids is not None],
            "output_dtype": None if self._use_dp else str(batch.output_dtype),
        }
        padded, has_hooks = bool(batch.padded), bool(batch.phase_hooks)
        return sync.begin(batch.x, ids, batch.counts, padded, has_hooks, same)

    def _find_slots(self, store: Store, sync: CallSync, batch: Batch, ids: Tensor) -> Batch:
        """The batch with its slots and every rank's count, and without what only routing needed."""
        counts = self._begin(store, sync, batch, ids)
        ids = self._without_padding(batch, ids)
        find = sync.collective if self._slots_are_collective else operator.call
        slot_ids = find(store.to_slots, ids, self._row_ops)
        batch.run_phase_hooks("route")
        return batch.but(
            router_logits=None, input_ids=None, expert_ids=None, slot_ids=slot_ids, counts=counts
        )

    def _without_padding(self, batch: Batch, ids: Tensor) -> Tensor:
        if batch.padded and batch.counts is not None:
            real = int(batch.counts[self.ranks.index if self._use_dp else 0])
            if real < len(ids):
                return self._row_ops.keep_ids(ids, 0, self.setup.problem.num_experts, real)
        return ids

    def _scatter(self, batch: Batch) -> tuple[Batch, tuple[int, int]]:
        """The rows that this rank answers for, and how many lie before and after them.

        Those are all of its rows, unless the ranks hold the same tokens and exchange them anyway.
        """
        if self.reduces:
            batch = batch.but(output_dtype=partial_sum_dtype(batch.output_dtype))
        if self._senders == 1 or self._use_dp:
            return batch, (0, 0)
        tokens, size, index = len(batch.x), self.ranks.size, self.ranks.index
        counts = [len(range(rank, tokens, size)) for rank in range(size)]
        start, stop = sum(counts[:index]), sum(counts[: index + 1])
        return batch.map_rows(lambda rows: rows[start:stop], counts=counts), (start, tokens - stop)

    def _run_chunks(self, store: Store, sync: CallSync, batch: Batch) -> Tensor:
        if not any(batch.counts):
            return batch.x.new_empty(batch.x.shape, dtype=batch.output_dtype)
        problem = self.setup.problem
        groups = top_k.count_groups(batch, problem)
        size = max(self.setup.deployment.max_num_tokens // (self._senders * groups), 1)
        count = -(-max(batch.counts) // size)

        def run(chunks: Iterator[Batch]) -> Iterator[Tensor]:
            split = (top_k.split_groups(chunk, groups, problem, self._least_k) for chunk in chunks)
            for rows in self._exchange(store, sync, split, count):
                yield top_k.merge_groups(rows, groups, batch)

        return in_chunks(batch, size, run)

    def _exchange(
        self, store: Store, sync: CallSync, chunks: Iterator[Batch], count: int
    ) -> Iterator[Tensor]:
        """dispatch > compute > combine. If it may, one chunk travels while another is computed."""
        comm = self._row_carrier
        start = sync.exchange if self._sends_rows else operator.call

        def dispatch() -> tuple[Batch, Transfer[TokenBatch]]:
            if not (chunk := next(chunks)).has_adapters():
                x, x_sf = store.quantize(chunk.x)
                chunk = chunk.but(x=x, x_sf=x_sf)
            sent = TokenBatch(**{name: getattr(chunk, name) for name in _SENT})
            return chunk, start(comm.dispatch, sent, chunk.counts, bool(chunk.padded))

        def receive(combining: Transfer[Tensor]) -> Tensor:
            rows = combining.wait()
            chunk.run_phase_hooks("combine", combining.bytes_sent)
            return rows

        following = combining = None
        for left in reversed(range(count)):
            chunk, dispatched = following or dispatch()
            arrived = dispatched.wait()
            if chunk.adapter_ids is not None and arrived.adapter_ids is None:
                raise RuntimeError(f"{comm.name} declares supports_adapter_ids, and lost them")
            following = dispatch() if left and comm.supports_overlap else None
            chunk.run_phase_hooks("dispatch", dispatched.bytes_sent)
            here = chunk.but(**{name: getattr(arrived, name) for name in _SENT})
            rows = self._compute(store, sync, here)
            chunk.run_phase_hooks("compute")
            if combining is not None:
                yield receive(combining)
            combining = start(comm.combine, dispatched, rows, chunk.output_dtype)
            if not (left or self.reduces):
                sync.after_last_collective()
            if following is None:
                yield receive(combining)
                combining = None

    def _compute(self, store: Store, sync: CallSync, batch: Batch) -> Tensor:
        setup, size = self.setup, self.setup.deployment.max_num_tokens
        if self._sends_rows:
            dtype = partial_sum_dtype(setup.problem.dtype)
            batch = batch.but(counts=[len(batch.x)], output_dtype=dtype)
        if self.is_fused:  # its ids stay global, and every rank launches it, even with no rows
            size = max(size // self._senders, 1)
        elif not len(batch.x):
            return batch.x.new_empty((0, setup.problem.hidden_size), dtype=batch.output_dtype)
        elif setup.deployment.ep_size > 1:
            first, end = setup.binding.slot_start, setup.binding.slot_end
            batch = batch.but(
                slot_ids=self._row_ops.keep_ids(batch.slot_ids.contiguous(), first, end)
            )
        launch = sync.collective if self.is_fused else operator.call

        def run(chunk: Batch) -> Tensor:
            if chunk.has_adapters():
                return waves.forward_with_adapters(store, setup.problem, chunk)
            ctx = MoERunContext(**{name: getattr(chunk, name) for name in _COMPUTED})
            return launch(self._run_unit, store, ctx, len(chunk.x))

        # This cuts only if one token from each rank is already more rows than the unit takes.
        return in_chunks(batch, size, lambda chunks: map(run, chunks))

    def _all_reduce(self, sync: CallSync, y: Tensor, batch: Batch) -> Tensor:
        if self.reduces and y.numel():
            sync.exchange(self.comm.all_reduce, y)
            sync.after_last_collective()
            size = self.ranks.size
            batch.run_phase_hooks("combine", 2 * y.nbytes * (size - 1) // size)
        return y if y.dtype is batch.output_dtype else y.to(batch.output_dtype)

    def _run_unit(self, store: Store, ctx: MoERunContext, rows: int) -> Tensor:
        y, shape = store.run(ctx), (rows, self.setup.problem.hidden_size)
        if y.shape != shape or y.dtype != ctx.output_dtype:
            raise RuntimeError(
                f"{self.unit_class.__name__} returned {y.dtype} {list(y.shape)}, "
                f"expected {ctx.output_dtype} {list(shape)}"
            )
        return y.contiguous()


def cast_for_autocast(batch: Batch, dtype: torch.dtype) -> Batch:
    """x goes to the layer's dtype, and the result comes back in x's own."""
    if not isinstance(x := batch.x, Tensor):
        return batch
    return batch.but(x=x.to(dtype), output_dtype=batch.output_dtype or x.dtype)
