"""What the CPU unit offers the layers beside the experts. None says that it cannot do this one."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from moe_contracts import ActivationFormat, WeightFormat
from moe_contracts.block import PackedMatrix


class DenseKernels(Protocol):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None: ...

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, offset: float, rounds_twice: bool
    ) -> Tensor | None: ...

    def rotate(
        self, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor] | None: ...

    def quantize(self, weight: Tensor, weight_format: WeightFormat) -> dict[str, Tensor] | None: ...

    def pack(
        self,
        tensors: Mapping[str, Tensor],
        shape: tuple[int, int],
        weight_format: WeightFormat,
        activation_format: ActivationFormat | None,
    ) -> PackedMatrix | None: ...

    def format_of(self, matrix: PackedMatrix) -> WeightFormat: ...

    def unpack(self, matrix: PackedMatrix) -> dict[str, Tensor]: ...

    def set_own_threads(self, threads: int, /) -> None: ...
