"""`create_moe(trainable=True)`: the experts are parameters, which each call borrows.

Shapes: L slots on this rank, H hidden size, I this rank's part of the expert width.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_contracts import MoEBorrowedWeights, UnquantizedFormat
from moe_core.config.dtypes import checked_dtype
from moe_core.resolution.plan import LayerSpec
from moe_core.runtime.batch import Batch
from moe_core.runtime.pipeline import Result
from moe_core.store import BorrowedStore, ExpertSource, PackedStore, Store
from moe_core.store.canonical import checked_expert
from moe_core.store.guard import WriteGuard
from moe_core.store.keys import state_header
from moe_core.store.packed import check_has_memory
from moe_core.store.slots import SlotTable

from .build import build
from .module import ConfigurableMoE, Parts
from .ops import drop_handle, new_handle


class TrainableMoE(ConfigurableMoE):
    """Its parameters have `load_weights`' fused form, so its state dict loads into any layer."""

    gate_up_proj: nn.Parameter  # [L, H, 2I], gate half first; [L, H, I] without a gate
    down_proj: nn.Parameter  # [L, I, H]
    gate_up_proj_bias: nn.Parameter | None
    down_proj_bias: nn.Parameter | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        problem, width = self.problem, len(self._spec.span)
        hidden, first = problem.hidden_size, width * (1 + problem.activation.is_gated)

        def blank(*shape: int) -> nn.Parameter:
            slots = self._parts.slots.num_local_slots
            return nn.Parameter(torch.zeros(slots, *shape, dtype=self.dtype, device=self.device))

        self.gate_up_proj, self.down_proj = blank(hidden, first), blank(width, hidden)
        self.register_parameter("gate_up_proj_bias", blank(first) if problem.bias else None)
        self.register_parameter("down_proj_bias", blank(hidden) if problem.bias else None)
        if self.device.type != "meta":
            self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `nn.Linear` does. One seed gives the same experts on any number of ranks."""
        problem = self.problem
        seed = self._ranks.gather(
            "seeding the experts", int(torch.randint(2**60, (), device="cpu"))
        )
        shapes = problem.projections(problem.intermediate_size)

        def draw(expert: int) -> dict[str, Tensor]:
            generator, tensors = torch.Generator().manual_seed(seed[0] + expert), {}
            for key, spec in problem.canonical_specs(problem.intermediate_size).items():
                bound = 1 / math.sqrt(shapes[key[:2]][1])
                values = torch.empty(spec.shape, dtype=torch.float32, device="cpu")
                tensors[key] = values.uniform_(-bound, bound, generator=generator)
            return tensors

        self.load_experts(draw)

    def _halves(self, both: Tensor | None) -> tuple[Any, ...]:
        if both is None or not self.problem.activation.is_gated:
            return both, None
        return both.chunk(2, dim=-1)

    def _borrowed(self) -> MoEBorrowedWeights:
        (w1, w3), (b1, b3) = self._halves(self.gate_up_proj), self._halves(self.gate_up_proj_bias)
        w3 = None if w3 is None else w3.mT
        return MoEBorrowedWeights(
            w1=w1.mT, w3=w3, w2=self.down_proj.mT, b1=b1, b3=b3, b2=self.down_proj_bias
        )

    def _stacks(self) -> dict[str, Tensor]:
        """Views of the parameters, by canonical key."""
        kinds, tensors = {"w": "weight", "b": "bias"}, vars(self._borrowed()).items()
        return {f"w{name[1]}.{kinds[name[0]]}": t for name, t in tensors if t is not None}

    def _call(self, batch: Batch) -> Result:
        weights = self._borrowed()
        if weights.b2 is not None and self._spec.span.start > 0:  # the first shard adds the bias
            weights = replace(weights, b2=weights.b2 * 0)
        if self._ranks.size > 1 and not torch.compiler.is_compiling():
            self._refuse_averaging()
        return super()._call(batch.but(borrowed=weights))

    def _refuse_averaging(self) -> None:
        ddp = nn.parallel.DistributedDataParallel._get_active_ddp_module()
        if ddp is not None and any(p is self.down_proj for p in ddp._module_parameters):
            ranks_of = torch.distributed.get_process_group_ranks
            if len({*ranks_of(ddp.process_group)} & {*ranks_of(self.group)}) > 1:
                raise RuntimeError(
                    "DistributedDataParallel has overwritten this rank's experts with another's. "
                    "Name them in its _set_params_and_buffers_to_ignore_for_model first"
                )

    def _store_for(self, batch: Batch) -> Store:
        (pipeline, slots, *_), weights = self._parts, batch.borrowed or self._borrowed()
        count, width, _ = weights.w1.shape
        expected = slots.num_local_slots, len(self._spec.span), self.problem.hidden_size
        found = weights.w1.shape, weights.w1.dtype, weights.w1.device
        if found != (expected, self.dtype, self.device):
            raise RuntimeError(
                f"the experts are {found}, which is not what the layer was built for"
            )
        local = replace(self.problem, num_experts=count, intermediate_size=width)
        return BorrowedStore(pipeline.unit_class, local, weights, slots)

    def _packed_store(self) -> PackedStore:
        raise TypeError("a trainable layer's experts are parameters, so they cannot do this")

    @torch.no_grad()
    def _load(self, open_source: Callable[[], ExpertSource]) -> None:
        setup, experts = self._parts.pipeline.setup, self._parts.slots.local_experts
        with self._ranks.all_or_none("loading weights"):
            source = open_source()
            check_has_memory(self.device)
            span = None if source.is_sharded else self._spec.span
            own = {s: e for s, e in enumerate(experts) if e >= 0}
            staged = {s: checked_expert(setup, e, source.read(e), span) for s, e in own.items()}

        def write() -> None:
            stacks = self._stacks()
            for slot, tensors in staged.items():
                for key, tensor in tensors.items():
                    stacks[key][slot].copy_(tensor)

        self._guard.exclusively(source.commit, self._guard, write)

    def _build(
        self, spec: LayerSpec, slots: SlotTable, device: torch.device, shared: bool = False
    ) -> Parts:
        config = spec.config
        refused = {
            "a quantized format": spec.problem.weight_format != UnquantizedFormat(),
            "moe_load_balancer": config.moe_load_balancer is not None,
            "expert_memory": config.expert_memory is not None,
            "lora": config.lora is not None,
        }
        for name in filter(refused.__getitem__, refused):
            raise ValueError(f"{name} needs packed experts, and trainable=True makes parameters")
        spec = replace(spec, problem=replace(spec.problem, borrowed_weights=True))
        pipeline, report, _ = build(spec, self._ranks, slots, device)
        return Parts(pipeline, slots, None, report, new_handle(self, device), None)

    def _install(self, spec: LayerSpec, parts: Parts) -> None:
        self._spec, self._parts = spec, parts

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._follow(fn(torch.empty(1, dtype=self.dtype, device=self.device)))
        return nn.Module._apply(self, fn, recurse)  # type: ignore[no-any-return]

    def _follow(self, like: Tensor) -> None:
        """Choose a unit again, for parameters on another device or in another dtype."""
        if (like.device, like.dtype) != (self.device, self.dtype):
            problem, old = replace(self.problem, dtype=checked_dtype(like.dtype)), self._parts
            spec = replace(self._spec, problem=problem)
            self._install(spec, self._build(spec, old.slots.on(like.device), like.device))
            drop_handle(old.handle)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """On several ranks it has a packed layer's keys, which say whose part they are."""
        if self._ranks.size == 1:
            nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)
            return
        state, stacks = state_header(self.problem, self._spec.span), self._stacks()
        for slot, expert in enumerate(self._parts.slots.local_experts):
            for key, stack in stacks.items() if expert >= 0 else ():
                state[f"{expert}.{key}"] = stack[slot].clone(memory_format=torch.contiguous_format)
        destination.update({prefix + key: tensor.detach() for key, tensor in state.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        own = {k.removeprefix(prefix): t for k, t in state_dict.items() if k.startswith(prefix)}
        is_whole = self._ranks.size > 1 and "down_proj" in own
        if "format_version" in own or is_whole:
            self._leave_meta_for(own.values(), args[0])
            self.load_weights(own)
        else:
            nn.Module._load_from_state_dict(self, state_dict, prefix, *args)
            self._follow(self.down_proj)  # after assign=True

    def __getstate__(self) -> dict[str, Any]:
        self._check_copyable()
        state: dict[str, Any] = nn.Module.__getstate__(self)
        return state | {"_guard": None, "_parts": copy.copy(self._parts.slots)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state | {"_guard": WriteGuard()})
        device = self.down_proj.device
        self._install(self._spec, self._build(self._spec, state["_parts"].on(device), device))
