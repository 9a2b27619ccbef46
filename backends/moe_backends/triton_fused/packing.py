"""How the Triton unit stores an expert.

Gate and up become one matrix, "w13", whose rows alternate between them, unless each has its own
format, input order or input scales. A matrix of N outputs and K inputs has some of these:

    codes         [N, K]; or, if packed, the bytes of 16-bit words, with K padded to 64
    output_scale  fp32 [N], applied after the product; NaN for a row that holds a NaN code
    group_scale   [groups, row blocks]
    group_offset  [groups, N]
    subscale, suboffset  int8 [subgroups, N], factors of those two
    zero          uint8 [groups, N]
    bias          [N]
    input_order, input_factor  [K]

Canonical tensors that these do not determine are small, and are kept under their own names.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import (
    BlockIntFormat,
    IntFormat,
    MoEQuantMethod,
    MoEUnitSetup,
    TensorSpec,
    projection_tensors,
)
from moe_contracts.formats.blocks import pack_bits, unpack_bits

from .encoding import KernelFormat

_BY_GROUP = ("group_scale", "group_offset", "subscale", "suboffset", "zero")
_ROLES = {
    "weight": "codes",
    "weight_codes": "codes",
    "weight_zero": "zero",
    "bias": "bias",
    "input_order": "input_order",
    "pre_quant_scale": "input_factor",
}
_GROUPED_ROLES = _ROLES | {
    "weight_scale": "group_scale",
    "weight_scale_inv": "group_scale",
    "weight_offset": "group_offset",
    "weight_subscale": "subscale",
    "weight_suboffset": "suboffset",
}


def pack_words(codes: Tensor, per_word: int) -> Tensor:
    """Reorder uint8 [N, bytes] so that word j of eight holds inputs j, j + 8, and so on.

    A tensor core wants inputs j, j + 1, j + 8 and j + 9 in one thread, so two neighbouring words
    are all that the thread has to read.
    """
    codes = unpack_bits(codes, 16 // per_word) if per_word > 2 else codes
    padded = F.pad(codes, (0, -codes.shape[1] % 64))
    reordered = padded.unflatten(1, (-1, per_word, 8)).mT.flatten(1)
    return pack_bits(reordered, 16 // per_word) if per_word > 2 else reordered


def unpack_words(words: Tensor, per_word: int, num_inputs: int) -> Tensor:
    codes = unpack_bits(words, 16 // per_word) if per_word > 2 else words
    codes = codes.unflatten(1, (-1, 8, per_word)).mT.flatten(1)[:, :num_inputs]
    return pack_bits(codes, 16 // per_word) if per_word > 2 else codes.contiguous()


class TritonQuantMethod(MoEQuantMethod):
    def __init__(self, setup: MoEUnitSetup, encodings: Mapping[str, KernelFormat]) -> None:
        super().__init__(setup)
        self._encodings = encodings
        self._specs = setup.canonical_specs
        self._shapes = setup.problem.projections(setup.deployment.local_intermediate_size)
        formats = {part: setup.problem.weight_format.of(part) for part in self._shapes}
        gate = formats["w1"]
        has_own_inputs = isinstance(gate, IntFormat) and (
            gate.has_input_order or gate.has_pre_quant_scale
        )
        # Each stored matrix, and the projections whose rows it holds.
        self._matrices: dict[str, tuple[str, ...]] = {name: (name,) for name in self._shapes}
        if formats.get("w3") == gate and not has_own_inputs:
            self._matrices = {"w13": ("w1", "w3"), "w2": ("w2",)}
        self._blocks = {part: f for part, f in formats.items() if isinstance(f, BlockIntFormat)}
        self._roles = {p: _GROUPED_ROLES if encodings[p].is_grouped else _ROLES for p in formats}
        stored = {f"{p}.{suffix}" for p in formats for suffix in (*self._roles[p], "weight_high")}
        self._kept = [key for key in self._specs if key not in stored]

    def layout(self) -> dict[str, TensorSpec]:
        shapes_only = {
            key: torch.empty(spec.shape, dtype=spec.dtype, device="meta")
            for key, spec in self._specs.items()
        }
        return {
            name: TensorSpec(shape=tuple(tensor.shape), dtype=tensor.dtype)
            for name, tensor in self.pack(shapes_only).items()
        }

    def pack(self, canonical: Mapping[str, Tensor]) -> dict[str, Tensor]:
        packed, canonical = {key: canonical[key] for key in self._kept}, dict(canonical)
        for part, block in self._blocks.items():  # a code's low and high bits go into one field
            codes = block.join_codes(projection_tensors(canonical, part))
            canonical[f"{part}.weight_codes"] = pack_bits(codes, self._field_bits(part))
        for matrix, parts in self._matrices.items():
            encoding = self._encodings[parts[0]]
            for suffix, role in self._roles[parts[0]].items():
                if f"{parts[0]}.{suffix}" in canonical:
                    rows = _alternate([canonical[f"{part}.{suffix}"] for part in parts])
                    packed[f"{matrix}.{role}"] = self._to_stored(role, rows, encoding.per_element)
            if encoding.codes != "plain" and parts[0] not in self._blocks:
                scales = [self._output_scale(canonical, part) for part in parts]
                packed[f"{matrix}.output_scale"] = _alternate(scales)
        return packed

    def unpack(self, packed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        canonical = {key: packed[key] for key in self._kept}
        for matrix, parts in self._matrices.items():
            for suffix, role in self._roles[parts[0]].items():
                if (spec := self._specs.get(f"{parts[0]}.{suffix}")) is None:
                    continue
                rows = packed[f"{matrix}.{role}"]
                if role in _BY_GROUP:
                    rows = rows.T
                elif role == "codes" and (per_word := self._encodings[parts[0]].per_element) > 1:
                    rows = unpack_words(rows, per_word, self._shapes[parts[0]][1])
                for index, part in enumerate(parts):
                    own_rows = rows[index :: len(parts)].contiguous()
                    canonical[f"{part}.{suffix}"] = own_rows.view(spec.dtype)
        for part, block in self._blocks.items():
            codes = unpack_bits(canonical[f"{part}.weight_codes"], self._field_bits(part))
            canonical |= {f"{part}.{name}": t for name, t in block.split_codes(codes).items()}
        return canonical

    def _field_bits(self, part: str) -> int:
        return 16 // self._encodings[part].per_element

    def _to_stored(self, role: str, rows: Tensor, per_element: int) -> Tensor:
        if role == "codes" and per_element == 1:
            return rows
        if rows.dtype == torch.float8_e4m3fn:  # a kernel that names this type fails on SM80
            rows = rows.view(torch.uint8)
        if role == "codes":
            return pack_words(rows, per_element)
        return rows.T if role in _BY_GROUP else rows

    def _output_scale(self, canonical: Mapping[str, Tensor], part: str) -> Tensor:
        tensors = projection_tensors(canonical, part)
        codes = tensors["weight" if "weight" in tensors else "weight_codes"]
        scale = torch.ones(len(codes), dtype=torch.float32, device=codes.device)
        if not self._encodings[part].is_grouped:
            scale = scale * tensors["weight_scale"].flatten()
        elif "weight_scale_2" in tensors:
            scale = scale * tensors["weight_scale_2"]
        # The kernels upcast by moving bits, which reads e4m3's NaN as 480.
        for tensor in (codes, tensors.get("weight_scale")):
            if tensor is not None and tensor.dtype == torch.float8_e4m3fn:
                has_nan = ((tensor.view(torch.uint8) & 0x7F) == 0x7F).any(dim=1)
                scale = scale.masked_fill(has_nan, torch.nan)
        return scale


def _alternate(parts: list[Tensor]) -> Tensor:
    """Row i of part p becomes row i * len(parts) + p."""
    return torch.stack(parts, dim=1).flatten(0, 1)
