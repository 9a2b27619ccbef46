"""What a unit stores, and the checked ways in and out of that storage.

Those are functions, for the framework to call: a unit has no method to override that would skip
a check.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Self, final

import torch
from torch import Tensor, nn
from typing_extensions import TypeIs

from .context import MoEUnitSetup
from .formats.base import TensorSpec
from .quant_method import MoEQuantMethod, projection_tensors

# A local slot's canonical tensors, or None if the slot holds no expert.
SlotReader = Callable[[int], Mapping[str, Tensor] | None]


class MoEWeightOwnerMixin(nn.Module, ABC):
    """Owns `weights`: one [L, ...] tensor for each entry of its quant method's layout.

    They are allocated once and only ever written in place, so a kernel may bind their addresses
    in `__init__`, and a captured graph stays valid. They are not buffers, because torch's tools
    take buffers to be the same on every rank, and free to be moved or replaced.
    """

    setup: MoEUnitSetup
    quant_method: MoEQuantMethod
    weights: Mapping[str, Tensor]
    _in_shared_memory = False

    def __init__(self, setup: MoEUnitSetup) -> None:
        super().__init__()
        self.setup = setup
        self.quant_method = self._get_quant_method()
        self._stored_specs = _checked_layout(self.quant_method)
        self._weights_loaded = False
        weights = _allocate(self)
        for tensor in weights.values() if self._in_shared_memory else ():
            tensor.share_memory_()
        self.weights = MappingProxyType(weights)

    @abstractmethod
    def _get_quant_method(self) -> MoEQuantMethod:
        """Called once; `self.setup` is there already."""

    @property
    @final
    def weights_loaded(self) -> bool:
        return self._weights_loaded

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("setup", "quant_method", "weights") and name in self.__dict__:
            raise AttributeError(f"{type(self).__name__}.{name} is fixed when the unit is built")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        raise TypeError(f"move or cast the layer, not its unit {type(self).__name__}")


def is_moe_weight_owner(module: object) -> TypeIs[MoEWeightOwnerMixin]:
    return isinstance(module, MoEWeightOwnerMixin)


@torch.no_grad()
def pack_expert(owner: MoEWeightOwnerMixin, canonical: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Check one expert's canonical tensors, pack them, and check the result."""
    setup = owner.setup
    _check(canonical, setup.canonical_specs, "the canonical tensors")
    on_device = {key: t.to(setup.device).contiguous() for key, t in canonical.items()}
    for projection in ("w1", "w3", "w2"):
        if tensors := projection_tensors(on_device, projection):
            setup.problem.weight_format.of(projection).check_values(tensors)
    packed = owner.quant_method.pack(on_device)
    _check(packed, owner._stored_specs, f"{type(owner.quant_method).__name__}.pack")
    return packed


@torch.no_grad()
def stage_weights(owner: MoEWeightOwnerMixin, read: SlotReader) -> Mapping[str, Tensor]:
    """Pack every slot without disturbing loaded weights. `commit_weights` completes a load."""
    staged = _allocate(owner) if owner.weights_loaded else owner.weights
    for slot in range(owner.setup.deployment.num_local_slots):
        canonical = read(slot)
        packed = None if canonical is None else pack_expert(owner, canonical)
        for name, tensor in staged.items():
            if packed is None:
                tensor[slot].zero_()
            else:
                tensor[slot].copy_(packed[name])
    return staged


@torch.no_grad()
def commit_weights(owner: MoEWeightOwnerMixin, staged: Mapping[str, Tensor]) -> None:
    if staged is not owner.weights:
        for name, tensor in owner.weights.items():
            tensor.copy_(staged[name])
    owner._weights_loaded = True


def load_slots(owner: MoEWeightOwnerMixin, read: SlotReader) -> None:
    """Stage and commit at once, where no other rank has a say."""
    commit_weights(owner, stage_weights(owner, read))


@torch.no_grad()
def unpack_slot(owner: MoEWeightOwnerMixin, slot: int) -> dict[str, Tensor]:
    """A local slot's canonical tensors. They may be views of the storage."""
    method = owner.quant_method
    canonical = method.unpack({name: tensor[slot] for name, tensor in owner.weights.items()})
    _check(canonical, owner.setup.canonical_specs, f"{type(method).__name__}.unpack")
    return canonical


def _checked_layout(method: MoEQuantMethod) -> dict[str, TensorSpec]:
    if not isinstance(method, MoEQuantMethod):
        raise TypeError(f"_get_quant_method returned {method!r}, not an instance of MoEQuantMethod")
    layout = method.layout()
    for name, spec in layout.items():
        if not isinstance(spec, TensorSpec):
            raise TypeError(f"{type(method).__name__}.layout: {name} is {spec!r}, not a TensorSpec")
    return layout


def _allocate(owner: MoEWeightOwnerMixin) -> dict[str, Tensor]:
    """Fresh, unwritten storage for all slots."""
    slots, device = owner.setup.deployment.num_local_slots, owner.setup.device
    # An inference tensor could not be reloaded outside inference mode.
    with torch.inference_mode(False):
        return {
            name: torch.empty((slots, *spec.shape), dtype=spec.dtype, device=device)
            for name, spec in owner._stored_specs.items()
        }


def _check(tensors: Mapping[str, Tensor], specs: Mapping[str, TensorSpec], source: str) -> None:
    if missing := sorted(specs.keys() - tensors.keys()):
        raise ValueError(f"{source}: missing {', '.join(missing)}")
    if surplus := sorted(tensors.keys() - specs.keys()):
        raise ValueError(f"{source}: unexpected {', '.join(surplus)}")
    for name, spec in specs.items():
        tensor = tensors[name]
        if tensor.shape != tuple(spec.shape) or tensor.dtype != spec.dtype:
            raise ValueError(
                f"{source}: {name} is {tensor.dtype} {list(tensor.shape)}, "
                f"expected {spec.dtype} {list(spec.shape)}"
            )
