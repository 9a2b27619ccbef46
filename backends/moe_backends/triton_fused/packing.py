"""How the Triton unit stores an expert.

Gate and up become one matrix, "w13", whose rows alternate between them, unless each has its own
input order or input scales. A matrix of N outputs and K inputs has some of these tensors:

    codes         [N, K]; or, if packed, the bytes of 16-bit words, with K padded to 64
    output_scale  fp32 [N], applied after the product; NaN for a row that holds a NaN code
    group_scale   [groups, row blocks]
    zero          uint8 [groups, N]
    bias          [N]
    input_order, input_factor  [K]

Canonical tensors that these do not determine are small, and are kept under their own names.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import IntFormat, MoEQuantMethod, MoEUnitSetup, TensorSpec, projection_tensors
from moe_contracts.formats.blocks import pack_nibbles, unpack_nibbles

from .encoding import KernelFormat

_BY_GROUP = ("group_scale", "zero")


def pack_words(codes: Tensor, per_word: int) -> Tensor:
    """Reorder uint8 [N, bytes] so that word j of eight holds inputs j, j + 8, and so on.

    A tensor core wants inputs j, j + 1, j + 8 and j + 9 in one thread, so two neighbouring words
    are all that the thread has to read.
    """
    codes = unpack_nibbles(codes) if per_word == 4 else codes
    padded = F.pad(codes, (0, -codes.shape[1] % 64))
    reordered = padded.unflatten(1, (-1, per_word, 8)).mT.flatten(1)
    return pack_nibbles(reordered) if per_word == 4 else reordered


def unpack_words(words: Tensor, per_word: int, num_inputs: int) -> Tensor:
    codes = unpack_nibbles(words) if per_word == 4 else words
    codes = codes.unflatten(1, (-1, 8, per_word)).mT.flatten(1)[:, :num_inputs]
    return pack_nibbles(codes) if per_word == 4 else codes.contiguous()


class TritonQuantMethod(MoEQuantMethod):
    def __init__(self, setup: MoEUnitSetup, encoding: KernelFormat) -> None:
        super().__init__(setup)
        self._encoding = encoding
        self._specs = setup.canonical_specs
        self._shapes = setup.problem.projections(setup.deployment.local_intermediate_size)
        weight_format = setup.problem.weight_format
        has_own_inputs = isinstance(weight_format, IntFormat) and (
            weight_format.has_input_order or weight_format.has_pre_quant_scale
        )
        # Each stored matrix, and the projections whose rows it holds.
        self._matrices: dict[str, tuple[str, ...]] = {name: (name,) for name in self._shapes}
        if "w3" in self._shapes and not has_own_inputs:
            self._matrices = {"w13": ("w1", "w3"), "w2": ("w2",)}
        self._roles = {
            "weight": "codes",
            "weight_codes": "codes",
            "weight_zero": "zero",
            "bias": "bias",
            "input_order": "input_order",
            "pre_quant_scale": "input_factor",
        }
        if encoding.is_grouped:
            self._roles |= {"weight_scale": "group_scale", "weight_scale_inv": "group_scale"}
        self._kept = [key for key in self._specs if key.partition(".")[2] not in self._roles]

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
        packed = {key: canonical[key] for key in self._kept}
        for matrix, parts in self._matrices.items():
            for suffix, role in self._roles.items():
                if f"{parts[0]}.{suffix}" in canonical:
                    rows = _alternate([canonical[f"{part}.{suffix}"] for part in parts])
                    packed[f"{matrix}.{role}"] = self._to_stored(role, rows)
            if self._encoding.codes != "plain":
                scales = [self._output_scale(canonical, part) for part in parts]
                packed[f"{matrix}.output_scale"] = _alternate(scales)
        return packed

    def unpack(self, packed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        canonical = {key: packed[key] for key in self._kept}
        for matrix, parts in self._matrices.items():
            for suffix, role in self._roles.items():
                if (spec := self._specs.get(f"{parts[0]}.{suffix}")) is None:
                    continue
                rows = packed[f"{matrix}.{role}"]
                if role in _BY_GROUP:
                    rows = rows.T
                elif role == "codes" and (per_word := self._encoding.per_element) > 1:
                    rows = unpack_words(rows, per_word, self._shapes[parts[0]][1])
                for index, part in enumerate(parts):
                    own_rows = rows[index :: len(parts)].contiguous()
                    canonical[f"{part}.{suffix}"] = own_rows.view(spec.dtype)
        return canonical

    def _to_stored(self, role: str, rows: Tensor) -> Tensor:
        if role == "codes" and self._encoding.per_element == 1:
            return rows
        if rows.dtype == torch.float8_e4m3fn:  # a kernel that names this type fails on SM80
            rows = rows.view(torch.uint8)
        if role == "codes":
            return pack_words(rows, self._encoding.per_element)
        return rows.T if role in _BY_GROUP else rows

    def _output_scale(self, canonical: Mapping[str, Tensor], part: str) -> Tensor:
        tensors = projection_tensors(canonical, part)
        codes = tensors["weight" if "weight" in tensors else "weight_codes"]
        scale = torch.ones(len(codes), dtype=torch.float32, device=codes.device)
        if not self._encoding.is_grouped:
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
