"""The layer. Shapes: T tokens, H hidden size, E experts, K experts per token."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from moe_contracts import Activation, MoEEnvironment, MoEImplBase, SwigluActivation
from moe_core.comm.ranks import Ranks
from moe_core.config import ModelConfig, QuantConfig
from moe_core.config.limits import MAX_LAYERS, check_size
from moe_core.placement.table import SlotTable
from moe_core.routing import BaseMoeRoutingMethod

from . import registry
from .assembly import Assembly, assemble
from .blueprint import (
    Blueprint,
    check_layout,
    checked_config,
    layout_facts,
    state_problem,
)
from .call import Call, checked_routing, checked_rows
from .counts import TokenCounts
from .devices import as_current, concrete_device
from .opaque import host_waiting_layer_op, layer_op
from .routes import route
from .sharding import width_span
from .state import LayerState
from .unit_calls import quantized, run_unit
from .work import PhaseHook, Work

RoutingHook = Callable[["ConfigurableMoE", Tensor, Tensor], tuple[Tensor, Tensor] | None]


class ConfigurableMoE(LayerState):
    """Routing, chunking, communication and load balancing around one execution unit.

    It takes the arguments of `create_moe`. A subclass pins a unit by setting `pinned_backend`.
    """

    pinned_backend: ClassVar[type[MoEImplBase] | str | None] = None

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
        _environment: MoEEnvironment | None = None,
    ) -> None:
        """`_environment` stands in for the detected one, when the kit runs on a test double."""
        super().__init__()
        config, layer_idx = checked_config(model_config), layer_idx or 0
        mapping = config.mapping
        self._ranks = Ranks(mapping)
        with self._ranks.together("building the layer") as facts:
            device = concrete_device(device)
            self._ranks.use_device(device)
            check_size("layer_idx", layer_idx, MAX_LAYERS, least=0)
            check_layout(mapping, self.group, reduce_results)
            problem = state_problem(
                routing_method,
                num_experts,
                hidden_size,
                intermediate_size,
                dtype,
                config,
                override_quant_config,
                activation,
                bias,
                apply_router_weight_on_input,
            )
            blueprint = Blueprint(
                problem=problem,
                config=config,
                layer_idx=layer_idx,
                requested=self.pinned_backend or config.moe_backend,
                communication_method=communication_method,
                reduce_results=bool(reduce_results),
                span=width_span(problem, mapping.moe_tp_size, mapping.moe_tp_rank),
                environment=_environment,
            )
            self._slot_table = SlotTable(
                config.moe_load_balancer,
                layer_idx,
                problem.num_experts,
                mapping,
                device,
                self.group,
            )
            facts |= layout_facts(blueprint, routing_method, self.placement)
            self.routing_method = (
                routing_method if device.type == "meta" else routing_method.to(device)
            )
        self._load_count = 0
        self._routing_hooks: dict[int, RoutingHook] = OrderedDict()
        self._phase_hooks: dict[int, PhaseHook] = OrderedDict()
        self._install(blueprint, assemble(blueprint, self._ranks, self._slot_table, device))

    def forward(
        self,
        x: Tensor,
        router_logits: Tensor,
        *,
        input_ids: Tensor | None = None,
        all_rank_num_tokens: Sequence[int] | None = None,
        use_dp_padding: bool | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """x [..., H] and logits [..., E] to the weighted sum of the chosen experts, [..., H]."""
        return self._enter(
            x, router_logits, None, input_ids, all_rank_num_tokens, use_dp_padding, output_dtype, 0
        )[0]

    def forward_routed(
        self,
        x: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        *,
        all_rank_num_tokens: Sequence[int] | None = None,
        use_dp_padding: bool | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """As `forward`, for a caller that has routed. Ids may repeat; -1 is "no expert"."""
        return self._enter(
            x,
            expert_weights,
            expert_ids,
            None,
            all_rank_num_tokens,
            use_dp_padding,
            output_dtype,
            0,
        )[0]

    def forward_unfinalized(
        self,
        x: Tensor,
        router_logits: Tensor,
        *,
        input_ids: Tensor | None = None,
        all_rank_num_tokens: Sequence[int] | None = None,
        use_dp_padding: bool | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Rows [..., K, H] and fp32 weights [..., K], whose weighted sum is `forward`'s result."""
        counts, top_k = all_rank_num_tokens, self.problem.top_k
        rows, weights = self._enter(
            x, router_logits, None, input_ids, counts, use_dp_padding, output_dtype, top_k
        )
        return rows, cast(Tensor, weights)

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

    def _enter(
        self,
        x: Tensor,
        scores: Tensor,
        expert_ids: Tensor | None,
        input_ids: Tensor | None,
        all_rank_num_tokens: Sequence[int] | None,
        use_dp_padding: bool | None,
        output_dtype: torch.dtype | None,
        unfinalized_columns: int,
    ) -> tuple[Tensor, Tensor | None]:
        """Run directly if possible: the op costs time, and only compilers and autograd need it."""
        counts = None if all_rank_num_tokens is None else _listed(all_rank_num_tokens)
        padded, dtype = bool(use_dp_padding), output_dtype or x.dtype
        if torch.is_autocast_enabled(self._autocast_type):
            x = x.to(self.dtype)
        needs_op = torch.compiler.is_compiling()
        if torch.is_grad_enabled() and (needs_op or not self._assembly.differentiable):
            method = self.routing_method
            for parameter in method.parameters() if method._parameters or method._modules else ():
                scores = scores + parameter.flatten()[:0].sum()  # adds 0, for autograd to see
            needs_op = needs_op or x.requires_grad or scores.requires_grad
        arguments = (x, scores, expert_ids, input_ids, counts, padded, dtype, unfinalized_columns)
        if needs_op:
            op = layer_op if self._assembly.capturable else host_waiting_layer_op
            y, weights = op(self._handle, *arguments)
        else:
            y, weights = self._execute(Call(*arguments))
        if padded and counts is not None and min(counts) != max(counts):
            real, leading = counts[self._counts.own], x.ndim - 2
            y = y.flatten(0, leading)[:real]
            weights = weights.flatten(0, leading)[:real] if unfinalized_columns else None
        return y, weights

    def _execute(self, call: Call) -> tuple[Tensor, Tensor | None]:
        """route -> count load, experts to slots -> the scheduler's chunks."""
        assembly = self._assembly
        unit, problem = assembly.unit, assembly.report.problem
        if torch.is_autocast_enabled(self._autocast_type):  # it would lower a unit's precision
            with torch.autocast(self._autocast_type, enabled=False):
                return self._execute(call)
        if self._gpu_index is not None and self._gpu_index != torch.cuda.current_device():
            with as_current(self.device):
                return self._execute(call)
        try:
            if not unit.weights_loaded:
                raise RuntimeError("the layer has no weights yet: call load_weights first")
            x = checked_rows(call.x, problem, unit.setup.device, call.output_dtype)
            if call.counts is not None:
                self._counts.check(call.counts, call.padded, x.shape[0])
            method: Any = self._modules["routing_method"]  # far quicker than nn.Module's lookup
            ids, weights = route(call, method, unit, self._raises_on_bad_ids)
            if self._routing_hooks:
                ids, weights = self._run_routing_hooks(call, ids, weights)
        except Exception as error:
            self._counts.fail(call, error)
        rows, columns = ids.shape
        is_plain = columns == problem.top_k and not (call.unfinalized_columns or self._phase_hooks)
        if is_plain and 0 < rows <= assembly.direct_rows:  # decoding, where each frame shows
            slot_ids = self._slot_table.to_slots(ids)
            y = run_unit(unit, *quantized(unit, x), slot_ids, weights, call.output_dtype)
            return y if x is call.x else y.view(call.x.shape), None
        return self._schedule(call, x, ids, weights)

    def _schedule(
        self, call: Call, x: Tensor, ids: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        counts, columns = self._counts.settle(call, x, ids), self._assembly.columns
        slot_ids = self._slot_table.to_slots(self._counts.mask_padding(call, ids))
        work = Work(x, slot_ids, weights, counts, call.padded, call.output_dtype, self._phase_hooks)
        work.finished("route")
        if call.unfinalized_columns:
            rows, weights = columns.separate_rows(work)
            shape = (*call.x.shape[:-1], call.unfinalized_columns)
            return rows.view(*shape, x.shape[1]), weights.view(shape)
        return columns.weighted_sum(work).view(call.x.shape), None

    def _run_routing_hooks(self, call: Call, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        experts, may_raise = self.problem.num_experts, self._raises_on_bad_ids
        for hook in self._routing_hooks.values():
            if (replaced := hook(self, ids, weights)) is not None:
                ids, weights = checked_routing(*replaced, call.x, experts, may_raise)
        return ids, weights

    def _install(self, blueprint: Blueprint, assembly: Assembly) -> None:
        super()._install(blueprint, assembly)
        mapping, device = blueprint.config.mapping, self.device
        on_host, use_dp = device.type == "cpu", mapping.dp_size > 1
        number = registry.register(self)
        self._handle = registry.handle_tensor(number, device)
        first_ranks_number = self._ranks.gather_json("registering a layer", number)[0]
        self._counts = TokenCounts(
            self._ranks, first_ranks_number, use_dp, assembly.has_collectives, on_host
        )
        self._gpu_index = device.index if device.type == "cuda" else None
        self._raises_on_bad_ids = on_host and self._ranks.size == 1
        self._autocast_type = device.type if torch.amp.is_autocast_available(device.type) else "cpu"


def _listed(counts: Sequence[int] | Tensor) -> list[int]:
    return counts.tolist() if isinstance(counts, Tensor) else list(counts)
