"""The kernel, for the layers beside the experts. A linear layer is one expert's projection.

Each function returns None for tensors that the extension cannot read, and torch then does the work.
"""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from moe_contracts import ActivationFormat, IntFormat, MoELinear, WeightFormat
from moe_contracts.block import PackedMatrix

from . import _kernels
from ._kernels import Matrix, Operand
from .binding import BEST_PATH, FLOATS, linear_of, operand_of, packed_matrix, set_bias
from .encoding import WEIGHT_FORMATS, PanelLayout, choose_encoding, float_encoding
from .packing import ProjectionPacker

set_own_threads = _kernels.set_own_threads

# AMX has to transpose a model's own weights as it reads them, which pays only from this many rows.
_AMX_FROM_ROWS = 7
_LARGEST_SEARCH = 128  # as in csrc/quantize.h
_MANY_ROWS = {dtype: operand_of(BEST_PATH, float_encoding(dtype), dtype) for dtype in FLOATS}
_FEW_ROWS = {
    dtype: Operand.bf16 if operand is Operand.bf16x32 else operand
    for dtype, operand in _MANY_ROWS.items()
}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """As `F.linear`, on the weights where they lie."""
    dtype = x.dtype
    if not (dtype in FLOATS and (source := _address(x, dtype))):
        return None
    if not ((matrix := _address(weight, dtype)) and weight.ndim == 2):
        return None
    (*leading, inputs), (n, k) = x.shape or (0,), weight.shape
    offsets = 0 if bias is None else _vector(bias, n, dtype)
    if not (inputs == k > 0 and (offsets or bias is None)):
        return None
    rows, y = x.numel() // k, x.new_empty(*leading, n)
    operand = (_FEW_ROWS if rows < _AMX_FROM_ROWS else _MANY_ROWS)[dtype]
    _kernels.linear(
        BEST_PATH, operand, matrix, offsets, n, k,
        source, y.data_ptr(), FLOATS[dtype], rows, torch.get_num_threads(),
    )  # fmt: skip
    return y


def rms_norm(
    x: Tensor, weight: Tensor, epsilon: float, offset: float, rounds_twice: bool
) -> Tensor | None:
    """x / rms(x) * (offset + weight) in fp32. `rounds_twice` also rounds before the weight."""
    dtype, size = x.dtype, weight.numel()
    if not (dtype in FLOATS and (source := _address(x, dtype)) and x.shape[-1:] == (size,)):
        return None
    if not (scales := _vector(weight, size, dtype)):
        return None
    y = torch.empty_like(x)
    _kernels.rms_norm(
        BEST_PATH, scales, size, epsilon, offset, rounds_twice,
        source, y.data_ptr(), FLOATS[dtype], x.numel() // size, torch.get_num_threads(),
    )  # fmt: skip
    return y


def rotate(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor] | None:
    """x * cos + rotate_half(x) * sin, for both. The angles are [batch or 1, tokens, size].

    x is [batch, heads, tokens, size], as a view of [batch, tokens, heads, size].
    """
    dtype, shape = cos.dtype, cos.shape
    if not (dtype in FLOATS and len(shape) == 3 and shape[2] % 2 == 0 and sin.shape == shape):
        return None
    (sequences, tokens, size), cosines, sines = shape, _address(cos, dtype), _address(sin, dtype)
    results = []
    for x in (queries, keys):
        if not (cosines and sines and x.ndim == 4 and x.shape[2:] == shape[1:]):
            return None
        batch, heads, _, _ = x.shape
        source = _address(x if tokens == 1 else x.transpose(1, 2), dtype)
        if not (source and sequences in (1, batch)):
            return None
        results.append(y := torch.empty_like(x))  # with the same strides
        _kernels.rotate(
            BEST_PATH, cosines, sines, sequences * tokens, source, y.data_ptr(), FLOATS[dtype],
            batch * tokens, heads, size, torch.get_num_threads(),
        )  # fmt: skip
    return results[0], results[1]


def quantize(
    weight: Tensor, weight_format: WeightFormat, path: str = BEST_PATH
) -> dict[str, Tensor] | None:
    """As the format's own `quantize`, for symmetric integers. See csrc/quantize.h."""
    if not (
        isinstance(weight_format, IntFormat) and weight_format.features == {weight_format.name}
    ):
        return None
    weight, (n, k) = weight.contiguous(), weight.shape
    if not (weight.dtype in FLOATS and _address(weight, weight.dtype)):
        return None
    group, scale_dtype = weight_format.group_size or k, weight_format.scale_dtype
    if weight_format.bits == 4 and (k % 2 or group > _LARGEST_SEARCH):
        return None
    codes = weight.new_empty(n, k // weight_format.input_multiple, dtype=torch.uint8)
    scales = weight.new_empty(n, -(-k // group), dtype=scale_dtype)
    is_finite = _kernels.quantize(
        path, weight.data_ptr(), FLOATS[weight.dtype], n, k, weight_format.bits, group,
        codes.data_ptr(), scales.data_ptr(), FLOATS[scale_dtype], torch.get_num_threads(),
    )  # fmt: skip
    return {"weight_codes": codes, "weight_scale": scales} if is_finite else None


def pack(
    tensors: Mapping[str, Tensor],
    shape: tuple[int, int],
    weight_format: WeightFormat,
    activation_format: ActivationFormat | None,
) -> PackedMatrix | None:
    """From a quantized projection's canonical tensors."""
    if not weight_format.features <= WEIGHT_FORMATS - {"unquantized", "mixed"}:
        return None
    encoding = choose_encoding(weight_format, torch.float32, activation_format)
    if encoding.group % encoding.line_inputs or 0 in shape:
        return None
    weight_format.check_values(tensors)
    specs = weight_format.tensors("w1", torch.float32)
    needed = {suffix: spec for suffix, spec in specs.items() if spec.default is None}
    packer = ProjectionPacker(needed, *shape, encoding)
    stored = packer.pack(
        {suffix: tensors[suffix].to(spec.dtype) for suffix, spec in needed.items()}
    )
    return PanelMatrix(weight_format, packer, stored)


def format_of(matrix: PackedMatrix) -> WeightFormat:
    return cast(PanelMatrix, matrix)._format


def unpack(matrix: PackedMatrix) -> dict[str, Tensor]:
    """The canonical tensors that `pack` was given."""
    own = cast(PanelMatrix, matrix)
    return own._packer.unpack(own._stored)


class PanelMatrix(PackedMatrix):
    def __init__(
        self, weight_format: WeightFormat, packer: ProjectionPacker, stored: Mapping[str, Tensor]
    ) -> None:
        self.shape, self.encoding = (packer.n, packer.k), packer.encoding
        self._format, self._packer = weight_format, packer
        self._stored = {suffix: _own_copy(tensor) for suffix, tensor in stored.items()}
        self._unbiased = bind_linear(MoELinear(self), torch.float32)

    def __reduce__(self) -> tuple[Any, ...]:
        return PanelMatrix, (self._format, self._packer, self._stored)  # the addresses will differ

    def bind(self) -> Matrix:
        slot = {suffix: tensor[None] for suffix, tensor in self._stored.items()}
        return packed_matrix(slot, *self.shape, self.encoding)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        dtype, (n, k) = x.dtype, self.shape
        if not (dtype in FLOATS and (source := _address(x, dtype))):
            return None
        *leading, inputs = x.shape or (0,)
        native = self._unbiased if bias is None else bind_linear(MoELinear(self, bias), dtype)
        if native is None or inputs != k:
            return None
        y = x.new_empty(*leading, n)
        native.run(source, y.data_ptr(), FLOATS[dtype], x.numel() // k, torch.get_num_threads())
        return y

    def dequantize(self, rows: Tensor | None = None) -> Tensor:
        if rows is not None and self._packer.can_take_rows:
            return self._format.dequantize(self._packer.take_rows(self._stored, rows))
        matrix = self._format.dequantize(self._packer.unpack(self._stored))
        return matrix if rows is None else matrix[rows]


def bind_matrix(linear: MoELinear) -> tuple[Matrix, PanelLayout] | None:
    """The caller keeps the tensors alive."""
    weight, bias = linear.weight, linear.bias
    n, k = weight.shape
    if isinstance(weight, PanelMatrix):
        matrix, encoding = weight.bind(), weight.encoding
    elif isinstance(weight, Tensor) and weight.dtype in FLOATS and _address(weight, weight.dtype):
        encoding, size = float_encoding(weight.dtype), weight.itemsize
        matrix = Matrix.borrowed(n, k, encoding.depth(k), (weight.data_ptr(), 0), k * size, size)
    else:
        return None
    if bias is not None:
        if not (bias.dtype in FLOATS and _vector(bias, n, bias.dtype)):
            return None
        set_bias(matrix, bias[None])
    return matrix, encoding


def bind_linear(linear: MoELinear, input_dtype: torch.dtype) -> _kernels.Linear | None:
    bound = bind_matrix(linear)
    return None if bound is None else linear_of(BEST_PATH, *bound, input_dtype)


def _own_copy(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        own = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    _kernels.prefer_huge_pages(own.data_ptr(), own.nbytes)
    return own.copy_(tensor)


def _vector(tensor: Tensor, size: int, dtype: torch.dtype) -> int:
    address = _address(tensor, dtype)
    return address if address and tensor.shape == (size,) else 0


def _address(tensor: Tensor, dtype: torch.dtype) -> int:
    """Where its values lie, in order; 0 if they do not, or if it has none."""
    try:
        is_plain = (
            tensor.dtype is dtype and tensor.is_cpu and tensor.numel() and not tensor.is_nested
        )
        return (
            tensor.data_ptr() if is_plain and tensor.is_contiguous() and not tensor.is_neg() else 0
        )
    except RuntimeError:  # it is sparse, or torch.func has wrapped it
        return 0
