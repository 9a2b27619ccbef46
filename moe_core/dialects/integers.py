"""Integer checkpoints: one class for each way of packing. Canonical codes are unsigned."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moe_contracts import IntFormat
from moe_contracts.formats.blocks import pack_nibbles, unpack_nibbles
from moe_core.config.dtypes import FLOAT_DTYPES

from .encoding import Encoding, Field, code_shape, optional
from .stored import StoredTensor

_WORDS = (torch.int32,)
_BYTES = (torch.int8, torch.uint8)
_INDICES = (torch.int32, torch.int64)
# The nibble of an AWQ word that holds each of its eight columns.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True, kw_only=True)
class IntCodes(Encoding):
    """Scales are [N, groups] unless a subclass says otherwise."""

    weight_format: IntFormat
    has_one_scale: bool = False  # for the whole matrix

    @abstractmethod
    def _packed_fields(self, n: int, k: int) -> dict[str, Field]: ...

    @abstractmethod
    def _codes(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Tensor:
        """Canonical `weight_codes`."""

    def _scales(self, scale: Tensor) -> Tensor:
        return scale

    def _zeros(self, zero: Tensor, n: int) -> Tensor:
        """Unsigned zero points, [N, groups]."""
        return (zero.int() + self._middle).to(torch.uint8)

    def fields(self, n: int, k: int) -> dict[str, Field]:
        shape = self._group_shape(n, k)
        return {
            "scale": Field(("weight_scale", "weight_scale_inv"), shape, FLOAT_DTYPES),
            "zero": self._zero_field("weight_zero_point", shape, (torch.int8,)),
            "group_of_input": Field(("g_idx", "weight_g_idx"), (k,), _INDICES, required=False),
            "pre_quant_scale": optional(("pre_quant_scale",), k),
            "input_scale": optional(("input_scale",)),
            "input_zero": Field(("input_zero_point",), (), (torch.int8,), required=False),
            # It only rescales the group scales for a kernel that multiplies in FP8.
            "unused_fp8_scale": optional(("weight_scale_2",)),
        } | self._packed_fields(n, k)

    def format_of(self, tensors: Mapping[str, StoredTensor]) -> IntFormat:
        return replace(
            self.weight_format,
            scale_dtype=tensors["scale"].dtype,
            has_pre_quant_scale="pre_quant_scale" in tensors,
        )

    def decode(self, tensors: Mapping[str, Tensor], n: int, k: int) -> dict[str, Tensor]:
        canonical = {
            "weight_codes": self._codes(tensors, n, k),
            "weight_scale": self._scales(tensors["scale"]).expand(n, -1),
        }
        if "zero" in tensors:
            zero = self._zeros(tensors["zero"], n).expand(n, -1)
            if self.weight_format.has_zero_point:
                canonical["weight_zero"] = zero
            elif (zero != self._middle).any():
                raise ValueError("the config says symmetric, but the zero points are not")
        if "pre_quant_scale" in tensors:
            canonical["pre_quant_scale"] = tensors["pre_quant_scale"].float()
        # The canonical input scale has no offset, so an asymmetric one would mislead a unit.
        if "input_scale" in tensors and not tensors.get("input_zero"):
            canonical["input_scale"] = tensors["input_scale"].float()
        return canonical | self._sort_inputs(canonical["weight_codes"], tensors, k)

    def _sort_inputs(
        self, codes: Tensor, tensors: Mapping[str, Tensor], k: int
    ) -> dict[str, Tensor]:
        """Bring the columns of each group together, where act-order has scattered them."""
        groups = torch.arange(k, device=codes.device) // (self.weight_format.group_size or k)
        group_of_input = tensors.get("group_of_input", groups).long()
        if not self.weight_format.has_input_order:
            if not torch.equal(group_of_input, groups):
                raise ValueError("g_idx reorders the inputs, but the config has no act-order")
            return {}
        if "group_of_input" not in tensors:
            raise ValueError("the config says act-order, but g_idx is missing")
        in_order, order = group_of_input.sort(stable=True)
        if not torch.equal(in_order, groups):
            raise ValueError(f"g_idx does not form groups of {self.weight_format.group_size}")
        codes = self._pack(self._unpack(codes)[:, order])
        return {"weight_codes": codes, "input_order": order.int()}

    @property
    def _middle(self) -> int:
        return 1 << (self.weight_format.bits - 1)

    @property
    def _per_word(self) -> int:
        return 32 // self.weight_format.bits

    def _words(self, count: int) -> int:
        return -(-count // self._per_word)

    def _group_shape(self, n: int, k: int) -> tuple[int, int]:
        return (1, 1) if self.has_one_scale else (n, -(-k // (self.weight_format.group_size or k)))

    def _zero_field(
        self, suffix: str, shape: tuple[int, int], dtypes: tuple[torch.dtype, ...]
    ) -> Field:
        return Field((suffix,), shape, dtypes, required=self.weight_format.has_zero_point)

    def _pack(self, codes: Tensor) -> Tensor:
        return pack_nibbles(codes) if self.weight_format.bits == 4 else codes

    def _unpack(self, packed: Tensor) -> Tensor:
        return unpack_nibbles(packed) if self.weight_format.bits == 4 else packed


def _as_bytes(words: Tensor) -> Tensor:
    """int32 [rows, columns] -> uint8 [rows, 4 * columns], low byte first."""
    return words.flatten().contiguous().view(torch.uint8).view(len(words), -1)


class PackedWords(IntCodes):
    """compressed-tensors `pack-quantized`: offset codes along K, zero points along N."""

    def _packed_fields(self, n: int, k: int) -> dict[str, Field]:
        fields = {
            "codes": Field(("weight_packed",), (n, self._words(k)), _WORDS),
            "shape": Field(("weight_shape",), (2,), _INDICES, required=False),
        }
        if not self.has_one_scale:
            shape = (self._words(n), self._group_shape(n, k)[1])
            fields["zero"] = self._zero_field("weight_zero_point", shape, _WORDS)
        return fields

    def _codes(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Tensor:
        if "shape" in tensors and tensors["shape"].tolist() != [n, k]:
            raise ValueError(f"weight_shape is {tensors['shape'].tolist()}, expected {[n, k]}")
        return _as_bytes(tensors["codes"])[:, : k * self.weight_format.bits // 8]

    def _zeros(self, zero: Tensor, n: int) -> Tensor:
        if self.has_one_scale:
            return super()._zeros(zero, n)
        return self._unpack(_as_bytes(zero.T))[:, :n].T

    def matrix_shape(self, stored: Mapping[str, StoredTensor]) -> tuple[int, int]:
        n, words = code_shape(stored)
        if "weight_shape" in stored and stored["weight_shape"].shape == (2,):
            return n, int(stored["weight_shape"].read()[1])
        return n, words * self._per_word


@dataclass(frozen=True, kw_only=True)
class Gptq(IntCodes):
    """Everything is transposed: codes are packed along K, and zero points along N."""

    zero_offset: int = 1  # added to a stored zero point to get the real one

    def _packed_fields(self, n: int, k: int) -> dict[str, Field]:
        groups = self._group_shape(n, k)[1]
        return {
            "codes": Field(("qweight",), (self._words(k), n), _WORDS),
            "scale": Field(("scales",), (groups, n), FLOAT_DTYPES),
            "zero": self._zero_field("qzeros", (groups, self._words(n)), _WORDS),
        }

    def _codes(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Tensor:
        return _as_bytes(tensors["codes"].T)[:, : k * self.weight_format.bits // 8]

    def _scales(self, scale: Tensor) -> Tensor:
        return scale.T

    def _zeros(self, zero: Tensor, n: int) -> Tensor:
        zeros = self._add_offset(zero, n, self.zero_offset)
        if self.weight_format.has_zero_point or (zeros == self._middle).all():
            return zeros
        # Some writers label one convention and store the other. If symmetric, both mean the same.
        return self._add_offset(zero, n, 1 - self.zero_offset)

    def _add_offset(self, zero: Tensor, n: int, offset: int) -> Tensor:
        # Writers subtract the offset from whole words, so a zero point of 0 borrows from the next.
        ones = 0x11111111 if self.weight_format.bits == 4 else 0x01010101
        words = (zero.long() + offset * ones).int()
        return self._unpack(_as_bytes(words))[:, :n].T

    def matrix_shape(self, stored: Mapping[str, StoredTensor]) -> tuple[int, int]:
        words, n = code_shape(stored)
        return n, words * self._per_word


class AwqGemm(Gptq):
    """As GPTQ, but codes too are packed along N, and the nibbles of a word are shuffled."""

    def _packed_fields(self, n: int, k: int) -> dict[str, Field]:
        codes = Field(("qweight",), (k, self._words(n)), _WORDS)
        return super()._packed_fields(n, k) | {"codes": codes}

    def _codes(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Tensor:
        return pack_nibbles(self._zeros(tensors["codes"], n))

    def _zeros(self, zero: Tensor, n: int) -> Tensor:
        nibbles: Tensor = unpack_nibbles(_as_bytes(zero)).unflatten(1, (-1, 8))
        return nibbles[..., _AWQ_NIBBLES].flatten(1)[:, :n].T

    def matrix_shape(self, stored: Mapping[str, StoredTensor]) -> tuple[int, int]:
        k, words = code_shape(stored)
        return words * 8, k


class SignedBytes(IntCodes):
    """One int8 for each weight, even where its values have four bits."""

    def _packed_fields(self, n: int, k: int) -> dict[str, Field]:
        return {"codes": Field(("weight", ""), (n, k), (torch.int8,))}

    def _codes(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Tensor:
        codes = tensors["codes"].view(torch.uint8) + self._middle
        if self.weight_format.bits == 4 and codes.max() > 15:
            raise ValueError("the config says 4 bits, but the values need more")
        return self._pack(codes)


class SignedColumnPairs(IntCodes):
    """`w4afp8` and TensorRT-LLM's W4A8_CUSTOM: two's complement nibbles, paired along K."""

    def _packed_fields(self, n: int, k: int) -> dict[str, Field]:
        return {"codes": Field(("weight", ""), (n, k // 2), _BYTES)}

    def _codes(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Tensor:
        return tensors["codes"].view(torch.uint8) ^ 0x88

    def matrix_shape(self, stored: Mapping[str, StoredTensor]) -> tuple[int, int]:
        n, pairs = code_shape(stored)
        return n, 2 * pairs


class SignedRowPairs(IntCodes):
    """ModelOpt's AWQ: two's complement nibbles, paired along N."""

    def _packed_fields(self, n: int, k: int) -> dict[str, Field]:
        return {"codes": Field(("weight", ""), (-(-n // 2), k), _BYTES)}

    def _codes(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Tensor:
        return pack_nibbles(unpack_nibbles(tensors["codes"].view(torch.uint8).T ^ 0x88).T[:n])

    def matrix_shape(self, stored: Mapping[str, StoredTensor]) -> tuple[int, int]:
        pairs, k = code_shape(stored)
        return 2 * pairs, k
