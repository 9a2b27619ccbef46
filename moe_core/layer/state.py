"""The layer as an ordinary module: its parts, its weights, and moving or copying them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_contracts import MoEImplBase, MoEProblem
from moe_contracts.weight_owner import commit_weights, unpack_slot
from moe_core.comm import Communication
from moe_core.comm.ranks import Ranks
from moe_core.config import ModelConfig
from moe_core.config.dtypes import checked_dtype
from moe_core.placement.table import SlotTable
from moe_core.resolution import MoEResolutionReport
from moe_core.routing import BaseMoeRoutingMethod

from . import weights as weight_io
from .assembly import Assembly, assemble
from .blueprint import Blueprint
from .weight_keys import ExpertReader, expert_reader

_ROUTING_PREFIX = "routing_method."


class LayerState(nn.Module):
    """All of `ConfigurableMoE` but the forward pass."""

    routing_method: BaseMoeRoutingMethod
    backend: MoEImplBase
    _slot_table: SlotTable
    _load_count: int  # how often weights have been loaded
    _blueprint: Blueprint
    _ranks: Ranks
    _assembly: Assembly

    @property
    def problem(self) -> MoEProblem:
        return self._blueprint.problem

    @property
    def model_config(self) -> ModelConfig:
        return self._blueprint.config

    @property
    def layer_idx(self) -> int:
        return self._blueprint.layer_idx

    @property
    def dtype(self) -> torch.dtype:
        return self.problem.dtype

    @property
    def device(self) -> torch.device:
        return self._assembly.unit.setup.device

    @property
    def resolution(self) -> MoEResolutionReport:
        return self._assembly.report

    @property
    def comm(self) -> Communication | None:
        """The strategy; None if the unit does its own exchange."""
        return self._assembly.comm

    @property
    def group(self) -> ProcessGroup | None:
        """The ranks that share this layer; None on one rank."""
        return self._ranks.group

    @property
    def placement(self) -> list[int]:
        """The expert of each slot, over all ranks; -1 where a slot is empty."""
        return list(self._slot_table.placement)

    def load_weights(self, weights: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Load per-expert keys, the fused form, or a state dict: all of it, or nothing.

        With several ranks it is a collective, and only a rank's own experts need be present.
        """
        with self._ranks.together("loading weights"):
            tensors = weight_io.one_dict(weights)
            routing_state = self._take_routing_state(tensors)
            span, problem = self._blueprint.span, self.problem
            is_sharded = weight_io.take_header(tensors, span)
            if is_sharded:
                problem = replace(problem, intermediate_size=len(span))
            read = expert_reader(problem, tensors)
            staged = weight_io.stage(
                self.backend, self._slot_table.local_experts, read, span, is_sharded
            )
        self._commit(staged)
        self.routing_method.load_state_dict(routing_state, strict=False)
        self.routing_method.to(self.device)

    def load_experts(self, read: ExpertReader) -> None:
        """As `load_weights`, asking `read` for the whole canonical tensors of each local expert."""
        with self._ranks.together("loading weights"):
            experts, span = self._slot_table.local_experts, self._blueprint.span
            staged = weight_io.stage(self.backend, experts, read, span, is_sharded=False)
        self._commit(staged)

    def _commit(self, staged: Mapping[str, Tensor]) -> None:
        commit_weights(self.backend, staged)
        self._load_count += 1

    def _take_routing_state(self, tensors: dict[str, Any]) -> dict[str, Tensor]:
        taken = {}
        for name, own in self.routing_method.state_dict().items():
            if (given := tensors.pop(_ROUTING_PREFIX + name, None)) is not None:
                if given.shape != own.shape or given.is_meta:
                    raise ValueError(
                        f"{_ROUTING_PREFIX}{name} is {list(given.shape)} on {given.device}, "
                        f"expected {list(own.shape)}"
                    )
                taken[name] = given
        return taken

    def _saved_state(self) -> dict[str, Tensor]:
        return weight_io.saved_state(
            self.backend, self._slot_table.local_experts, self._blueprint.span
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: t for key, t in self._saved_state().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # What a subclass has added is loaded in the usual way.
        added = {*self._parameters, *self._buffers, *self._modules} - {"backend", "routing_method"}
        local = {k.removeprefix(prefix): t for k, t in state_dict.items() if k.startswith(prefix)}
        own = {key: t for key, t in local.items() if key.partition(".")[0] not in added}
        rest = {prefix + key: t for key, t in local.items() if key not in own}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        experts = [t for key, t in own.items() if not key.startswith(_ROUTING_PREFIX)]
        if not experts and self._ranks.size == 1:
            missing_keys += [prefix + key for key in self._saved_state()]
            return
        if (
            self.device.type == "meta"
            and local_metadata.get("assign_to_params_buffers")
            and experts
        ):
            self.to_empty(device=max(experts, key=Tensor.numel).device)
        try:
            self.load_weights(own)
        except ValueError as error:
            raise RuntimeError(
                f"loading {prefix.rstrip('.') or 'the MoE layer'}: {error}"
            ) from error

    def _install(self, blueprint: Blueprint, assembly: Assembly) -> None:
        self._blueprint, self._assembly, self.backend = blueprint, assembly, assembly.unit

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        target = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if (target.device, target.dtype) != (self.device, self.dtype):
            self._rebuild(target.device, checked_dtype(target.dtype))
        for child in self.children():
            if recurse and child is not self.backend:
                child._apply(fn)
        super()._apply(fn, recurse=False)  # type: ignore[no-untyped-call]
        return self

    def _rebuild(self, device: torch.device, dtype: torch.dtype) -> None:
        """Choose a unit again and hand it the weights. On any error the layer stays as it was."""
        blueprint = replace(self._blueprint, problem=replace(self.problem, dtype=dtype))
        assembly = assemble(blueprint, self._ranks, self._slot_table, device)
        old, experts = self.backend, list(self._slot_table.local_experts)
        if old.weights_loaded and device.type != "meta":
            with self._ranks.together("moving weights"):
                staged = weight_io.stage(
                    assembly.unit,
                    experts,
                    lambda expert: unpack_slot(old, experts.index(expert)),
                    blueprint.span,
                    is_sharded=True,
                )
            commit_weights(assembly.unit, staged)
        self._slot_table.to(device)
        self._install(blueprint, assembly)
        self._load_count += 1

    def __getstate__(self) -> dict[str, Any]:
        # A unit may have bound addresses, so a copy gets a new one, from canonical tensors.
        if self._ranks.size > 1:
            raise TypeError(
                "a layer that spans ranks cannot be copied by one of them: build another on "
                "every rank, and load this one's state_dict into it"
            )
        state = copy.copy(super().__getstate__())  # type: ignore[no-untyped-call]
        state["_modules"] = self._modules | {"backend": None}
        state["_assembly"] = (
            torch.empty(0, device=self.device),  # follows torch.load's map_location
            self._saved_state() if self.backend.weights_loaded else None,
        )
        return state  # type: ignore[no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        marker, saved = state["_assembly"]
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._slot_table.to(marker.device)
        blueprint = self._blueprint
        self._install(blueprint, assemble(blueprint, self._ranks, self._slot_table, marker.device))
        if saved is not None:
            self.load_weights(saved)

    def extra_repr(self) -> str:
        problem = self.problem
        return (
            f"num_experts={problem.num_experts}, hidden_size={problem.hidden_size}, "
            f"intermediate_size={problem.intermediate_size}, dtype={problem.dtype}, "
            f"weights={problem.weight_format.name}"
        )
