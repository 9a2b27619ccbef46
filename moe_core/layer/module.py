"""The layer. Shapes: T tokens, H hidden size, E experts, K experts per token."""

import copy
import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.hooks import RemovableHandle

from moe_contracts import Activation, MoEBlockSpec, MoEImplBase, MoEProblem, SwigluActivation
from moe_core.comm import Communication
from moe_core.comm.ranks import Ranks
from moe_core.config import ModelConfig, QuantConfig
from moe_core.config.dtypes import checked_dtype
from moe_core.config.limits import MAX_LAYERS, check_size
from moe_core.config.schema import check
from moe_core.dense.quantizing import quantize
from moe_core.resolution import MoEResolutionReport
from moe_core.resolution.plan import LayerSpec
from moe_core.routing.base import BaseMoeRoutingMethod, tensors_of
from moe_core.runtime.batch import Batch, PhaseHook
from moe_core.runtime.pipeline import Pipeline, Result
from moe_core.store import ExpertOrigin, ExpertSource, PackedStore, Store
from moe_core.store.adapters import Adapter, merged_expert, read_adapter, shard_adapter
from moe_core.store.cache import CachedStore, CacheStats
from moe_core.store.guard import WriteGuard
from moe_core.store.keys import ExpertReader, read_weights
from moe_core.store.sharding import width_span
from moe_core.store.slots import SlotTable
from moe_core.tensors import concrete_device, is_shared, plain

from .arguments import build_problem, check_layout, checked_config, shared_settings
from .build import build
from .caching import store_for
from .dtensor import call_with_dtensors, is_dtensor
from .ops import call_op, drop_handle, is_traced, new_handle

RoutingHook = Callable[["ConfigurableMoE", Tensor, Tensor], tuple[Tensor, Tensor] | None]
# From x to a block's output. None sends this call to the block's own steps.
BoundBlock = Callable[[Tensor], Tensor | None]

_ROUTING_PREFIX = "routing_method."
# An empty buffer that stands for the experts, so that the layer notices a tool that swaps buffers.
_MARKER = "packed_experts"


class Parts(NamedTuple):
    """What a move or a cast replaces."""

    pipeline: Pipeline
    slots: SlotTable
    store: PackedStore | None  # None, like the marker, if the experts are parameters
    report: MoEResolutionReport
    handle: Tensor
    marker: Tensor | None


class ConfigurableMoE(nn.Module):
    """Routing, chunking, communication and load balancing around one execution unit.

    It takes the arguments of `create_moe`. A subclass pins a unit by setting `pinned_backend`.
    """

    pinned_backend: ClassVar[type[MoEImplBase] | str | None] = None
    routing_method: BaseMoeRoutingMethod
    backend: MoEImplBase
    _spec: LayerSpec
    _parts: Parts

    def __init__(
        self,
        routing_method: BaseMoeRoutingMethod,
        num_experts: int | None = None,
        hidden_size: int | None = None,
        intermediate_size: int | None = None,
        dtype: torch.dtype | None = None,
        *,
        device: torch.device | str | None = None,
        model_config: ModelConfig | None = None,
        activation: Activation = SwigluActivation(),
        bias: bool = False,
        layer_idx: int | None = 0,
        apply_router_weight_on_input: bool = False,
        override_quant_config: QuantConfig | None = None,
        communication_method: str | None = None,
        reduce_results: bool | None = None,
    ) -> None:
        super().__init__()
        config, layer_idx = checked_config(model_config), layer_idx or 0
        mapping = config.mapping
        self._ranks, self._guard = Ranks(mapping), WriteGuard()
        with self._ranks.all_or_none("building the layer") as same:
            device = concrete_device(device)
            self._ranks.use_device(device)
            check_size("layer_idx", layer_idx, MAX_LAYERS, least=0)
            check_layout(mapping, self.group, reduce_results)
            problem = build_problem(
                routing_method,
                config,
                override_quant_config,
                num_experts=num_experts,
                hidden_size=hidden_size,
                intermediate_size=intermediate_size,
                dtype=dtype,
                activation=activation,
                bias=bool(bias),
                apply_router_weight_on_input=bool(apply_router_weight_on_input),
            )
            spec = LayerSpec(
                problem=problem,
                config=config,
                span=width_span(problem, mapping.moe_tp_size, mapping.moe_tp_rank),
                layer_idx=layer_idx,
                pinned=self.pinned_backend,
                communication_method=communication_method or config.communication_method,
                reduce_results=bool(reduce_results),
            )
            balancer = config.moe_load_balancer
            slots = SlotTable(balancer, layer_idx, problem.num_experts, mapping, device, self.group)
            same |= shared_settings(spec, routing_method, slots.placement)
            is_meta = device.type == "meta"
            self.routing_method = routing_method if is_meta else routing_method.to(device)
        self._ranks.agree_on_name("layer")
        self._routing_hooks: dict[int, RoutingHook] = OrderedDict()
        self._phase_hooks: dict[int, PhaseHook] = OrderedDict()
        self._install(spec, self._build(spec, slots, device))

    @property
    def problem(self) -> MoEProblem:
        return self._spec.problem

    @property
    def model_config(self) -> ModelConfig:
        return self._spec.config

    @property
    def layer_idx(self) -> int:
        return self._spec.layer_idx

    @property
    def dtype(self) -> torch.dtype:
        return self.problem.dtype

    @property
    def device(self) -> torch.device:
        return self._parts.pipeline.setup.device

    @property
    def resolution(self) -> MoEResolutionReport:
        return self._parts.report

    @property
    def comm(self) -> Communication | None:
        """The strategy; None if the unit does its own exchange."""
        return None if self._parts.pipeline.is_fused else self._parts.pipeline.comm

    @property
    def group(self) -> ProcessGroup | None:
        """The ranks that share this layer; None on one rank."""
        return self._ranks.group

    @property
    def placement(self) -> list[int]:
        """The expert of each slot, over all ranks; -1 where a slot is empty."""
        return list(self._parts.slots.placement)

    @property
    def cache_stats(self) -> CacheStats | None:
        """This rank's, so far. None unless `expert_memory` is too small for all of its experts."""
        store = self._parts.store
        return store.stats if isinstance(store, CachedStore) else None

    def forward(
        self,
        x: Tensor,
        router_logits: Tensor,
        *,
        input_ids: Tensor | None = None,
        all_rank_num_tokens: Sequence[int] | None = None,
        use_dp_padding: bool | None = None,
        output_dtype: torch.dtype | None = None,
        adapter_ids: Tensor | None = None,
    ) -> Tensor:
        """x [..., H] and logits [..., E] to the weighted sum of the chosen experts, [..., H]."""
        options = all_rank_num_tokens, use_dp_padding, output_dtype
        return self._call(Batch(x, *options, router_logits, input_ids, adapter_ids=adapter_ids))[0]

    def forward_routed(
        self,
        x: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        *,
        all_rank_num_tokens: Sequence[int] | None = None,
        use_dp_padding: bool | None = None,
        output_dtype: torch.dtype | None = None,
        adapter_ids: Tensor | None = None,
    ) -> Tensor:
        """As `forward`, for a caller that has routed. Ids may repeat; -1 is "no expert"."""
        options = all_rank_num_tokens, use_dp_padding, output_dtype
        batch = Batch(
            x, *options, expert_ids=expert_ids, weights=expert_weights, adapter_ids=adapter_ids
        )
        return self._call(batch)[0]

    def forward_unfinalized(
        self,
        x: Tensor,
        router_logits: Tensor,
        *,
        input_ids: Tensor | None = None,
        all_rank_num_tokens: Sequence[int] | None = None,
        use_dp_padding: bool | None = None,
        output_dtype: torch.dtype | None = None,
        adapter_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Rows [..., K, H] and fp32 weights [..., K], whose weighted sum is `forward`'s result."""
        options = all_rank_num_tokens, use_dp_padding, output_dtype
        batch = Batch(
            x, *options, router_logits, input_ids, unfinalized=True, adapter_ids=adapter_ids
        )
        return cast(tuple[Tensor, Tensor], self._call(batch))

    def load_weights(self, weights: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Load per-expert keys, the fused form, or a state dict: all of it, or nothing.

        With several ranks it is a collective, and only a rank's own experts need be present.
        """
        self._load(functools.partial(self._source_of, weights))

    def load_experts(self, read: ExpertReader) -> None:
        """As `load_weights`, asking `read` for the whole canonical tensors of each local expert."""
        self._load(lambda: ExpertSource(read))

    def load_adapter(self, index: int, weights: Mapping[str, Tensor], scale: float = 1.0) -> None:
        """Load LoRA factors such as "0.w1.lora_A" for `adapter_ids` to name; none unloads them.

        With several ranks it is a collective, and each is given the whole adapter.
        """

        def read() -> Adapter:
            if (limits := self.model_config.lora) is None:
                raise ValueError("load_adapter needs ModelConfig(lora=MoeLoraConfig(...))")
            check_size("the adapter's index", index, limits.max_adapters - 1, least=0)
            if not math.isfinite(check("scale", scale, float)):
                raise ValueError(f"scale must be finite, got {scale}")
            if not isinstance(weights, Mapping):
                raise TypeError(f"weights must be a dict of tensors, got {type(weights).__name__}")
            experts = self._parts.slots.local_experts
            whole = read_adapter(self.problem, weights, float(scale), experts, limits.max_rank)
            return shard_adapter(whole, self._spec.span)

        self._guard.exclusively(lambda: self._packed_store().load_adapter(index, read))

    def register_routing_hook(self, hook: RoutingHook) -> RemovableHandle:
        """`hook(layer, ids, weights)` sees each call's [T, K] routing, and may return another."""
        handle = RemovableHandle(self._routing_hooks)
        self._routing_hooks[handle.id] = hook
        return handle

    def register_phase_hook(self, hook: PhaseHook) -> RemovableHandle:
        """`hook(phase, bytes_sent)` runs after each "route", "dispatch", "compute", "combine"."""
        handle = RemovableHandle(self._phase_hooks)
        self._phase_hooks[handle.id] = hook
        return handle

    def _call(self, batch: Batch) -> Result:
        parts = self._parts
        if type(batch.x) is not Tensor and is_dtensor(batch.x):
            return call_with_dtensors(self._call, batch, parts.pipeline)
        if (counts := batch.counts) is not None and isinstance(counts, Iterable):
            batch = batch.but(counts=counts.tolist() if isinstance(counts, Tensor) else [*counts])
        if is_traced() or parts.pipeline.is_meta:
            learned = tensors_of(self.routing_method) if torch.is_grad_enabled() else []
            learned = [tensor for tensor in learned if tensor.requires_grad]
            y, weights = call_op(parts.handle, parts.pipeline, batch, learned)
        else:
            y, weights = self._guard.read(self._run, batch)
        if self._buffers.get(_MARKER) is not parts.marker:
            self._guard.read(self._check_marker)
        if batch.padded and batch.counts is not None and min(batch.counts) != max(batch.counts):
            real, leading = batch.counts[self._ranks.index], batch.x.ndim - 2
            y = y.flatten(0, leading)[:real]
            weights = None if weights is None else weights.flatten(0, leading)[:real]
        return y, weights

    def _run(self, batch: Batch) -> Result:
        # The hooks are copied, since another thread may add or remove one.
        if (self._routing_hooks or self._phase_hooks) and not batch.is_replay:
            bound = [functools.partial(hook, self) for hook in tuple(self._routing_hooks.values())]
            batch = batch.but(
                routing_hooks=[*bound, *batch.routing_hooks],
                phase_hooks=tuple(self._phase_hooks.values()),
            )
        method: Any = self._modules["routing_method"]  # far quicker than nn.Module's lookup
        return self._parts.pipeline.run(self._store_for(batch), batch, method)

    def _store_for(self, batch: Batch) -> Store:
        return self._parts.store  # type: ignore[return-value]

    def _packed_store(self) -> PackedStore:
        return self._parts.store  # type: ignore[return-value]

    def _check_marker(self) -> None:
        marker, own = self._buffers[_MARKER], cast(Tensor, self._parts.marker)
        if marker is None or marker.device != own.device or not marker.is_set_to(own):
            raise RuntimeError(
                f"the buffer {_MARKER} was replaced, as functional_call, DataParallel and "
                "offloading do, but the experts are not in it. Use load_weights or .to()"
            )

    def _load(self, open_source: Callable[[], ExpertSource]) -> None:
        self._guard.exclusively(lambda: self._packed_store().load(open_source))
        self._buffers[_MARKER] = self._parts.marker

    def _source_of(self, weights: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> ExpertSource:
        if isinstance(weights, list | tuple) and len(weights) == 1:
            weights = weights[0]
        if not isinstance(weights, Mapping):
            raise TypeError("weights must be a dict of tensors, or a list of one such dict")
        tensors, method, routing_state = dict(weights), self.routing_method, {}
        for name, own in method.state_dict().items():
            if (given := tensors.pop(_ROUTING_PREFIX + name, None)) is not None:
                if given.shape != own.shape or given.is_meta:
                    raise ValueError(
                        f"{_ROUTING_PREFIX}{name} is {list(given.shape)} on {given.device}, "
                        f"expected {list(own.shape)}"
                    )
                routing_state[name] = plain(given.detach()).clone()

        def load_routing() -> None:
            method.load_state_dict(routing_state, strict=False)
            method.to(self.device)

        return ExpertSource(*read_weights(self.problem, self._spec.span, tensors), load_routing)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._guard.read(functools.partial(super().state_dict, *args, **kwargs))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: t for key, t in self._packed_store().state().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        local_metadata, _, missing_keys, *_ = args
        # What a subclass has added is loaded in the usual way.
        added = {*self._parameters, *self._buffers, *self._modules} - {"backend", "routing_method"}
        local = {k.removeprefix(prefix): t for k, t in state_dict.items() if k.startswith(prefix)}
        own = {key: t for key, t in local.items() if key.partition(".")[0] not in added}
        rest = {prefix + key: t for key, t in local.items() if key not in own}
        super()._load_from_state_dict(rest, prefix, *args)
        experts = [t for key, t in own.items() if not key.startswith(_ROUTING_PREFIX)]
        if not any(self._ranks.gather("looking for weights", bool(experts))):
            missing_keys += [prefix + key for key in self._packed_store().state(blank=True)]
            return
        self._leave_meta_for(experts, local_metadata)
        try:
            self.load_weights(own)
        except ValueError as error:
            where = prefix.rstrip(".") or "the MoE layer"
            raise RuntimeError(f"loading {where}: {error}") from error

    def _leave_meta_for(self, tensors: Collection[Tensor], metadata: dict[str, Any]) -> None:
        """Under `load_state_dict(assign=True)`."""
        if self.device.type == "meta" and metadata.get("assign_to_params_buffers") and tensors:
            self.to_empty(device=max(tensors, key=Tensor.numel).device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        target = fn(torch.empty(1, dtype=self.dtype, device=self.device))
        shared = is_shared(target) and not self._packed_store().is_shared
        if shared or (target.device, target.dtype) != (self.device, self.dtype):
            dtype = checked_dtype(target.dtype)
            self._guard.exclusively(self._rebuild, target.device, dtype, shared)
        for child in self.children():
            if recurse and child is not self.backend:
                child._apply(fn)
        marker = self._buffers[_MARKER]
        super()._apply(lambda t: t if t is marker else fn(t), recurse=False)  # type: ignore[no-untyped-call]
        return self

    def _rebuild(self, device: torch.device, dtype: torch.dtype, shared: bool) -> None:
        """Choose a unit again and hand it the weights. On any error the layer stays as it was."""
        if shared and self.model_config.moe_load_balancer is not None:
            raise RuntimeError(
                "a layer with moe_load_balancer cannot share memory: one process would move "
                "experts under another"
            )
        if shared and self.cache_stats is not None:
            raise RuntimeError("a cache of experts cannot be shared: each process refills its own")
        spec, old = (
            replace(self._spec, problem=replace(self.problem, dtype=dtype)),
            self._packed_store(),
        )
        handle = self._parts.handle
        with self._ranks.uninterrupted():
            parts = self._build(spec, old.slots.on(device), device, shared)
            store = cast(PackedStore, parts.store)
            if old.unit.weights_loaded and device.type != "meta":
                store.load(lambda: ExpertSource(old.read_expert, is_sharded=True))
            if "meta" not in (device.type, self.device.type):
                _copy_adapters(old.adapters, store)
            self._guard.commit(lambda: self._install(spec, parts))
        drop_handle(handle)  # its graphs may hold the old addresses

    def _build(
        self, spec: LayerSpec, slots: SlotTable, device: torch.device, shared: bool = False
    ) -> Parts:
        pipeline, report, unit = build(spec, self._ranks, slots, device, shared)
        parts = pipeline.setup, slots, spec.span, self._ranks, self._guard
        with self._ranks.all_or_none("building the store"):
            store = store_for(spec.config, cast(MoEImplBase, unit), *parts)
        with torch.inference_mode(False):  # DistributedDataParallel writes to every buffer
            marker = torch.empty(0, dtype=torch.uint8, device=device)
        return Parts(pipeline, slots, store, report, new_handle(self, device), marker)

    def _install(self, spec: LayerSpec, parts: Parts) -> None:
        self._spec, self._parts, self.backend = spec, parts, cast(PackedStore, parts.store).unit
        self._buffers[_MARKER] = parts.marker
        self._non_persistent_buffers_set.add(_MARKER)

    def _check_copyable(self) -> None:
        if self._ranks.size > 1:
            raise TypeError(
                "a layer that spans ranks cannot be copied by one of them: build another on "
                "every rank, and load this one's state_dict into it"
            )

    def __getstate__(self) -> dict[str, Any]:
        # A unit may have bound addresses, so a copy gets a new one, from canonical tensors.
        self._check_copyable()

        def contents() -> tuple[Any, ...]:
            store = self._packed_store()
            saved = store.state() if store.unit.weights_loaded else None
            # torch.load may move the marker.
            return self._parts.marker, copy.copy(store.slots), saved, store.adapters

        return {
            **super().__getstate__(),  # type: ignore[no-untyped-call]
            "_modules": self._modules | {"backend": None},
            "_buffers": dict(self._buffers),
            "_guard": None,
            "_parts": self._guard.read(contents),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        marker, slots, saved, adapters = state["_parts"]
        super().__setstate__(state | {"_guard": WriteGuard()})  # type: ignore[no-untyped-call]
        self._install(self._spec, self._build(self._spec, slots.on(marker.device), marker.device))
        if saved is not None:
            self.load_weights(saved)
        _copy_adapters(adapters, self._packed_store())

    def extra_repr(self) -> str:
        problem = self.problem
        return (
            f"num_experts={problem.num_experts}, hidden_size={problem.hidden_size}, "
            f"intermediate_size={problem.intermediate_size}, dtype={problem.dtype}, "
            f"weights={problem.weight_format.name}"
        )


def _copy_adapters(adapters: Sequence[Adapter], store: PackedStore) -> None:
    for index, adapter in enumerate(adapters):
        store.load_adapter(index, functools.partial(dict, adapter))


def store_of(layer: ConfigurableMoE) -> PackedStore:
    """The layer's present store, with no write left half done. A move or a cast makes a new one."""
    return layer._guard.read(layer._packed_store)


def load_from(layer: ConfigurableMoE, read: ExpertReader, origin: ExpertOrigin) -> None:
    """As `load_experts`, for experts whose origin is known."""
    layer._load(lambda: ExpertSource(read, origin=origin))


def forward_with_own_adapters(
    layer: ConfigurableMoE,
    adapters: Sequence[Adapter],
    ids: Tensor | None,
    *routed: Tensor,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """As `forward_routed(*routed)`, with factors that stay the caller's, and get gradients."""
    x, expert_ids, weights = routed
    batch = Batch(x, expert_ids=expert_ids, weights=weights, adapters=adapters, adapter_ids=ids)
    return layer._call(batch.but(output_dtype=output_dtype))[0]


def merge_adapter(layer: ConfigurableMoE, adapter: Adapter) -> None:
    """Add whole factors, with an entry for each expert, to the stored weights."""
    own = shard_adapter(adapter, layer._spec.span)

    def read(expert: int) -> dict[str, Tensor]:
        stored = layer._packed_store().read_expert(expert)
        return merged_expert(layer.problem, stored, own, expert, quantize)

    layer._load(lambda: ExpertSource(read, is_sharded=True))


def bind_block(layer: ConfigurableMoE, spec: MoEBlockSpec) -> BoundBlock | None:
    """The unit's one call for a block round this layer, if the pipeline has nothing to add."""
    (pipeline, _, store, _, _, marker), guard = layer._parts, layer._guard
    if store is None:
        return None
    is_watched = layer._routing_hooks or layer._phase_hooks or layer._buffers[_MARKER] is not marker
    sums = pipeline.sums_blocks and not spec.shared  # which would count once for each rank
    if is_watched or not ((pipeline.is_local or sums) and store.slots.is_identity):
        return None
    if isinstance(store, CachedStore) or (call := store.unit.bind_block(spec)) is None:
        return None
    if sums:
        return lambda x: guard.read(pipeline.sum_blocks, store, call, x)

    def run(x: Tensor) -> Tensor:
        store.check_ready()
        y, ids = call(x, store.slots.counting)
        if ids is not None:
            store.slots.to_slots(ids)  # which counts them, while a balancer records
        return y

    return lambda x: guard.read(run, x)
