"""A format for each projection."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import lcm

import torch
from torch import Tensor

from .base import CanonicalTensor, WeightFormat


@dataclass(frozen=True, kw_only=True)
class MixedFormat(WeightFormat):
    """`w1` is the gate's format, `w3` up's and `w2` down's. Without a gate, `w3` equals `w1`."""

    name = "mixed"
    w1: WeightFormat
    w3: WeightFormat
    w2: WeightFormat

    def __post_init__(self) -> None:
        for part in self._parts.values():
            if not isinstance(part, WeightFormat) or isinstance(part, MixedFormat):
                raise TypeError(f"each projection needs one WeightFormat, got {part!r}")

    @property
    def _parts(self) -> dict[str, WeightFormat]:
        return {"w1": self.w1, "w3": self.w3, "w2": self.w2}

    def of(self, projection: str) -> WeightFormat:
        return self._parts[projection]

    @property
    def features(self) -> frozenset[str]:
        return frozenset({self.name}).union(*(part.features for part in self._parts.values()))

    @property
    def input_multiple(self) -> int:
        return lcm(*(part.input_multiple for part in self._parts.values()))

    @property
    def shard_multiple(self) -> int:
        first = (t for name in ("w1", "w3") for t in self.tensors(name, torch.float32).values())
        return lcm(self.w2.shard_multiple, *(tensor.n_block or 1 for tensor in first))

    def tensors(self, projection: str, dtype: torch.dtype) -> dict[str, CanonicalTensor]:
        return self.of(projection).tensors(projection, dtype)

    def quantize(self, weight: Tensor, projection: str) -> dict[str, Tensor]:
        return self.of(projection).quantize(weight, projection)

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        raise TypeError("the format differs by projection: call of(projection).dequantize")
