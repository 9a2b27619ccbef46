"""What a unit stores, and the checked ways in and out of that storage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Self, final

import torch
from torch import Tensor, nn
from typing_extensions import TypeIs

from .context import MoEUnitSetup
from .formats import TensorSpec
from .quant_method import MoEQuantMethod, projection_tensors

# A local slot's canonical tensors, or None if the slot holds no expert.
SlotReader = Callable[[int], Mapping[str, Tensor] | None]


class MoEWeightOwnerMixin(nn.Module, ABC):
    """Owns `weights`: one [L, ...] tensor for each entry of its quant method's layout.

    They are allocated once and only ever written in place, so a kernel may bind their addresses
    in `__init__`, and a captured graph stays valid.
    """

    def __init__(self, setup: MoEUnitSetup) -> None:
        super().__init__()
        self.setup = setup
        self.quant_method = self._get_quant_method()
        self._layout = self.quant_method.layout()
        self._loaded = False
        weights = self.create_weights()
        for name, tensor in weights.items():
            self.register_buffer("stored_" + name.replace(".", "_"), tensor, persistent=False)
        self.weights: Mapping[str, Tensor] = MappingProxyType(weights)

    @abstractmethod
    def _get_quant_method(self) -> MoEQuantMethod:
        """Called once; `self.setup` is there already."""

    @property
    @final
    def weights_loaded(self) -> bool:
        return self._loaded

    @final
    def create_weights(self) -> dict[str, Tensor]:
        """Fresh, unwritten storage for all slots."""
        slots, device = self.setup.deployment.num_local_slots, self.setup.device
        # An inference tensor could not be reloaded outside inference mode.
        with torch.inference_mode(False):
            return {
                name: torch.empty((slots, *spec.shape), dtype=spec.dtype, device=device)
                for name, spec in self._layout.items()
            }

    @final
    @torch.no_grad()
    def pack_expert(self, canonical: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Check one expert's canonical tensors, pack them, and check the result."""
        _check(canonical, self.setup.canonical_specs, "the canonical tensors")
        on_device = {key: t.to(self.setup.device).contiguous() for key, t in canonical.items()}
        for projection in ("w1", "w3", "w2"):
            if tensors := projection_tensors(on_device, projection):
                self.setup.problem.weight_format.check_values(tensors)
        packed = self.quant_method.pack(on_device)
        _check(packed, self._layout, f"{type(self.quant_method).__name__}.pack")
        return packed

    @final
    @torch.no_grad()
    def stage_weights(self, read: SlotReader) -> Mapping[str, Tensor]:
        """Pack every slot without disturbing loaded weights. `commit_weights` completes a load."""
        staged = self.create_weights() if self._loaded else self.weights
        for slot in range(self.setup.deployment.num_local_slots):
            canonical = read(slot)
            packed = None if canonical is None else self.pack_expert(canonical)
            for name, tensor in staged.items():
                if packed is None:
                    tensor[slot].zero_()
                else:
                    tensor[slot].copy_(packed[name])
        return staged

    @final
    @torch.no_grad()
    def commit_weights(self, staged: Mapping[str, Tensor]) -> None:
        if staged is not self.weights:
            for name, tensor in self.weights.items():
                tensor.copy_(staged[name])
        self._loaded = True

    @final
    @torch.no_grad()
    def unpack_slot(self, slot: int) -> dict[str, Tensor]:
        """A local slot's canonical tensors. They may be views of the storage."""
        canonical = self.quant_method.unpack({n: t[slot] for n, t in self.weights.items()})
        _check(canonical, self.setup.canonical_specs, f"{type(self.quant_method).__name__}.unpack")
        return canonical

    def __setattr__(self, name: str, value: Any) -> None:
        is_fixed = name in ("setup", "quant_method", "weights") or name.startswith("stored_")
        if is_fixed and (name in self.__dict__ or name in self._buffers):
            raise AttributeError(f"{type(self).__name__}.{name} is fixed when the unit is built")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        raise TypeError(f"move or cast the layer, not its unit {type(self).__name__}")


def _check(tensors: Mapping[str, Tensor], specs: Mapping[str, TensorSpec], source: str) -> None:
    if missing := sorted(specs.keys() - tensors.keys()):
        raise ValueError(f"{source}: missing {', '.join(missing)}")
    if surplus := sorted(tensors.keys() - specs.keys()):
        raise ValueError(f"{source}: unexpected {', '.join(surplus)}")
    for name, spec in specs.items():
        tensor = tensors[name]
        if tensor.shape != spec.shape or tensor.dtype != spec.dtype:
            raise ValueError(
                f"{source}: {name} is {tensor.dtype} {list(tensor.shape)}, "
                f"expected {spec.dtype} {list(spec.shape)}"
            )


def is_moe_weight_owner(module: object) -> TypeIs[MoEWeightOwnerMixin]:
    return isinstance(module, MoEWeightOwnerMixin)
