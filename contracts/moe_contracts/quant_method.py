"""The translation between one expert's canonical tensors and those that a unit stores."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor

from .context import MoEUnitSetup
from .formats.base import TensorSpec


class MoEQuantMethod(ABC):
    """Works on one expert at a time, so nothing stored can depend on the other experts."""

    def __init__(self, setup: MoEUnitSetup) -> None:
        self.setup = setup

    @abstractmethod
    def layout(self) -> dict[str, TensorSpec]:
        """Every tensor that is stored for an expert, derived ones included."""

    @abstractmethod
    def pack(self, canonical: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From `setup.canonical_specs`, checked, contiguous and on the device, to `layout()`.

        It must not write to its argument. A ValueError refuses the weights.
        """

    @abstractmethod
    def unpack(self, packed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The exact inverse of `pack`."""


class PlainQuantMethod(MoEQuantMethod):
    """Stores the canonical tensors as they are: `weights["w1.weight"]` is [L, I, H]."""

    def layout(self) -> dict[str, TensorSpec]:
        return self.setup.canonical_specs

    def pack(self, canonical: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(canonical)

    def unpack(self, packed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(packed)


def projection_tensors(tensors: Mapping[str, Tensor], projection: str) -> dict[str, Tensor]:
    """{"w1.weight": a, "w2.weight": b}, "w1" -> {"weight": a}"""
    prefix = f"{projection}."
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
