"""Canonical tensors to panels of 16 outputs, and back. csrc/codecs.h reads what this writes.

All SIMD paths share the layout. It holds the canonical bits, only moved and padded with zeros.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import (
    CanonicalTensor,
    MoEQuantMethod,
    MoEUnitSetup,
    TensorSpec,
    projection_tensors,
)

from .encoding import BANDS, CODE_SUFFIXES, PANEL, SCALE_SUFFIXES, PanelLayout, encodings_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# Checkpoints that store a zero point less one can hold 16. More would overflow the int8 sums.
_MAX_INT4_ZERO = 16
_PER_GROUP = (
    *SCALE_SUFFIXES,
    "weight_zero",
    "weight_offset",
    "weight_subscale",
    "weight_suboffset",
)


def _padded(matrix: Tensor, columns: int) -> Tensor:
    padding = (0, columns - matrix.shape[1], 0, -len(matrix) % PANEL)
    return F.pad(matrix, padding) if any(padding) else matrix


def _to_panels(matrix: Tensor) -> Tensor:
    """[N, C] -> [N / 16, C, 16]"""
    return matrix.reshape(-1, PANEL, matrix.shape[1]).mT.contiguous()


def _from_panels(panels: Tensor) -> Tensor:
    return panels.mT.flatten(0, 1)


def _as_integers(tensor: Tensor) -> Tensor:
    """torch pads and gathers integers of every size, but not every kind of float."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def _retyped(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes of each row, as `dtype`."""
    flat = matrix.contiguous().flatten()
    if flat.data_ptr() % dtype.itemsize or flat.storage_offset() * flat.itemsize % dtype.itemsize:
        flat = flat.clone()
    return flat.view(dtype).view(len(matrix), -1)


def _swap_bits(words: Tensor, mask: int, distance: int) -> Tensor:
    """Exchange the bits under `mask` with those `distance` places higher."""
    differing = (words >> distance).bitwise_xor_(words).bitwise_and_(mask)
    return differing.mul_(1 + (1 << distance)).bitwise_xor_(words)


@cache
def _field_swaps(bits: int) -> list[tuple[int, int]]:
    """The swaps that deal a word's fields out to its four bytes, like cards.

    For nibbles, they take the order 0 1 2 3 4 5 6 7 to 0 4 1 5 2 6 3 7. Each exchanges two binary
    digits of the bits' positions.
    """
    digits, swaps = list(range(bits.bit_length() - 1, 5)), []
    held, wanted = list(digits), digits[2:] + digits[:2]
    for place, digit in enumerate(wanted):
        if (other := held.index(digit)) != place:
            held[place], held[other] = digit, held[place]
            low, high = 1 << digits[place], 1 << digits[other]
            swaps.append((sum(1 << i for i in range(32) if i & low and not i & high), high - low))
    return swaps


@dataclass(frozen=True, kw_only=True)
class _Packer:
    """Stores one tensor of an [n, k] projection unchanged. Subclasses rearrange it."""

    tensor: CanonicalTensor
    n: int
    k: int

    @property
    def canonical(self) -> TensorSpec:
        return self.tensor.spec(self.n, self.k)

    @property
    def panels(self) -> int:
        return -(-self.n // PANEL)

    @property
    def stored(self) -> TensorSpec:
        return self.canonical

    def pack(self, canonical: Tensor) -> Tensor:
        return canonical

    def unpack(self, stored: Tensor) -> Tensor:
        return stored

    def take_rows(self, stored: Tensor, rows: Tensor) -> Tensor:
        return stored if self.tensor.n_block is None else stored[rows]


@dataclass(frozen=True, kw_only=True)
class _Codes(_Packer):
    """[panels, lines, one line]. A lane holds one output's codes for consecutive inputs."""

    encoding: PanelLayout

    @property
    def lane(self) -> torch.dtype:
        # These two are converted from 16-bit lanes.
        return torch.int16 if self.encoding.codec in ("f16", "e4m3") else torch.int32

    @property
    def swaps(self) -> list[tuple[int, int]]:
        per_byte = self.tensor.k_block or 1
        return _field_swaps(8 // per_byte) if per_byte > 1 else []

    @property
    def stored(self) -> TensorSpec:
        line = PANEL * 4 // self.tensor.dtype.itemsize
        lines = PANEL * self.encoding.depth(self.k) // (self.tensor.k_block or 1) // line
        return TensorSpec(shape=(self.panels, lines, line), dtype=self.tensor.dtype)

    @cached_property
    def _order(self) -> Tensor:
        """Panels 0, 4, 8, ..., then 1, 5, 9, ... and so on, then those left over."""
        with torch.inference_mode(False):
            panels = torch.arange(self.panels, device="cpu")
            banded, rest = panels.tensor_split([self.panels - self.panels % BANDS])
            return torch.cat((banded.view(-1, BANDS).T.flatten(), rest))

    @cached_property
    def _places(self) -> Tensor:
        """Where each panel is stored."""
        with torch.inference_mode(False):
            return self._order.argsort()

    def pack(self, canonical: Tensor) -> Tensor:
        columns = self.encoding.depth(self.k) // (self.tensor.k_block or 1)
        lanes = _retyped(_padded(_as_integers(canonical), columns), self.lane)
        for swap in self.swaps:
            lanes = _swap_bits(lanes, *swap)
        panels = _to_panels(lanes).index_select(0, self._order)
        return panels.flatten().view(canonical.dtype).view(self.stored.shape)

    def unpack(self, stored: Tensor) -> Tensor:
        panels = stored.view(self.lane).view(self.panels, -1, PANEL)
        lanes = _from_panels(panels.index_select(0, self._places))
        return self._from_lanes(lanes[: self.n])

    def take_rows(self, stored: Tensor, rows: Tensor) -> Tensor:
        panels = stored.view(self.lane).view(self.panels, -1, PANEL)
        return self._from_lanes(panels[self._places[rows // PANEL], :, rows % PANEL])

    def _from_lanes(self, lanes: Tensor) -> Tensor:
        for swap in reversed(self.swaps):
            lanes = _swap_bits(lanes, *swap)
        return _retyped(lanes, self.tensor.dtype)[:, : self.canonical.shape[1]].contiguous()


class _PerGroup(_Packer):
    """Scales or zero points: [panels, groups, 16], or [panels, groups, 1] if panels share them."""

    @property
    def rows_per_value(self) -> int:
        return self.tensor.n_block or self.panels * PANEL

    @property
    def is_shared(self) -> bool:
        return self.rows_per_value % PANEL == 0

    @property
    def stored(self) -> TensorSpec:
        groups = self.canonical.shape[-1] if self.tensor.k_block else 1
        shape = (self.panels, groups, 1 if self.is_shared else PANEL)
        return TensorSpec(shape=shape, dtype=self.tensor.dtype)

    def pack(self, canonical: Tensor) -> Tensor:
        values = _as_integers(canonical.reshape(-1, self.stored.shape[1]))
        if self.rows_per_value > 1:
            rows = torch.arange(0, self.n, PANEL if self.is_shared else 1, device=values.device)
            values = values[rows // self.rows_per_value]
        packed = (
            values[..., None] if self.is_shared else _to_panels(_padded(values, values.shape[1]))
        )
        return packed.view(canonical.dtype)

    def unpack(self, stored: Tensor) -> Tensor:
        rows = _from_panels(_as_integers(stored).expand(-1, -1, PANEL))
        values = rows[: self.n : self.rows_per_value].contiguous()
        return values.view(stored.dtype).reshape(self.canonical.shape)

    def take_rows(self, stored: Tensor, rows: Tensor) -> Tensor:
        if self.tensor.n_block is None:
            return self.unpack(stored)
        values = _as_integers(stored)[rows // PANEL, :, rows % PANEL].view(stored.dtype)
        return values.reshape(len(rows), *self.canonical.shape[1:])


class ProjectionPacker:
    """Stores each canonical tensor of an [n, k] projection under its own suffix.

    The kernel reads FP8's two NaN codes as numbers. So that they cannot pass unnoticed, an FP8
    projection also gets a `factor`, which is NaN if it holds such a code and otherwise 1.
    """

    def __init__(
        self, tensors: Mapping[str, CanonicalTensor], n: int, k: int, encoding: PanelLayout
    ) -> None:
        self.n, self.k, self.encoding = n, k, encoding
        self._packers = {suffix: self._packer(suffix, tensor) for suffix, tensor in tensors.items()}
        self.can_take_rows = all(tensor.n_block in (None, 1) for tensor in tensors.values())

    def _packer(self, suffix: str, tensor: CanonicalTensor) -> _Packer:
        if suffix in (*CODE_SUFFIXES, "weight_high"):
            return _Codes(tensor=tensor, n=self.n, k=self.k, encoding=self.encoding)
        kind = _PerGroup if suffix in _PER_GROUP else _Packer
        return kind(tensor=tensor, n=self.n, k=self.k)

    def layout(self) -> dict[str, TensorSpec]:
        specs = {suffix: packer.stored for suffix, packer in self._packers.items()}
        factor = TensorSpec(shape=(), dtype=torch.float32)
        return specs | {"factor": factor} if self.encoding.codec == "e4m3" else specs

    def pack(self, canonical: Mapping[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
        zeros = canonical["weight_zero"] if self.encoding.codec == "int4_zero" else None
        if zeros is not None and (top := int(zeros.max())) > _MAX_INT4_ZERO:
            raise ValueError(
                f"{prefix}weight_zero holds {top}, which is no zero point for 4-bit codes"
            )
        packed = {
            suffix: packer.pack(canonical[suffix]) for suffix, packer in self._packers.items()
        }
        if self.encoding.codec == "e4m3":
            top_code = (_as_integers(canonical["weight"]) & 0x7F).max()
            packed["factor"] = torch.where(top_code == 0x7F, torch.nan, 1.0).float()
        return packed

    def unpack(self, packed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {suffix: packer.unpack(packed[suffix]) for suffix, packer in self._packers.items()}

    def take_rows(self, packed: Mapping[str, Tensor], rows: Tensor) -> dict[str, Tensor]:
        """The canonical tensors of some outputs, if `can_take_rows`."""
        return {s: packer.take_rows(packed[s], rows) for s, packer in self._packers.items()}


class PanelQuantMethod(MoEQuantMethod):
    def __init__(self, setup: MoEUnitSetup) -> None:
        super().__init__(setup)
        problem = setup.problem
        encodings = encodings_of(problem, setup.activation_format)
        self._packers = {
            name: ProjectionPacker(problem.canonical_tensors(name), n, k, encodings[name])
            for name, (n, k) in problem.projections(
                setup.deployment.local_intermediate_size
            ).items()
        }

    def layout(self) -> dict[str, TensorSpec]:
        return {
            f"{name}.{suffix}": spec
            for name, packer in self._packers.items()
            for suffix, spec in packer.layout().items()
        }

    def pack(self, canonical: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            f"{name}.{suffix}": tensor
            for name, packer in self._packers.items()
            for suffix, tensor in packer.pack(
                projection_tensors(canonical, name), f"{name}."
            ).items()
        }

    def unpack(self, packed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            f"{name}.{suffix}": tensor
            for name, packer in self._packers.items()
            for suffix, tensor in packer.unpack(projection_tensors(packed, name)).items()
        }
