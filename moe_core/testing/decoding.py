"""Canonical tensors to float64 matrices, from the formats' definitions and not from their code."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moe_contracts import BlockIntFormat, Fp8BlockFormat, IntFormat, WeightFormat

Array = NDArray[np.float64]


def _minifloat_table(exponent_bits: int, mantissa_bits: int) -> Array:
    """The value of each bit pattern of a float that has a sign, subnormals and no infinity."""
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    magnitudes = [
        (mantissa / steps + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(steps)
    ]
    return np.array(magnitudes + [-magnitude for magnitude in magnitudes])


_E2M1 = _minifloat_table(2, 1)
_E4M3 = _minifloat_table(4, 3)
_E4M3[[0x7F, 0xFF]] = np.nan
_NONLINEAR = np.cumsum([-127.0, 23, 21, 18, 16, 14, 13, 12, 11, 12, 12, 13, 15, 16, 20, 24])


def to_float64(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def _e4m3(codes: Tensor) -> Array:
    return np.asarray(_E4M3[codes.view(torch.uint8).numpy()])


def _e8m0(exponents: Tensor) -> Array:
    return np.exp2(to_float64(exponents) - 127)


def _nibbles(packed: Tensor) -> NDArray[np.uint8]:
    high, low = np.divmod(packed.numpy(), 16)
    return np.stack((low, high), axis=-1).reshape(len(packed), -1)


def _of_each_weight(per_block: Array, codes: Array, rows: int, columns: int) -> Array:
    n, k = codes.shape
    return per_block[np.arange(n) // rows][:, np.arange(k) // columns]


def _scaled(codes: Array, scales: Array, rows: int, columns: int) -> Array:
    return codes * _of_each_weight(scales, codes, rows, columns)


def _integers(weight_format: IntFormat, tensors: Mapping[str, Tensor]) -> Array:
    stored = tensors["weight_codes"]
    codes = _nibbles(stored).astype(np.float64) if weight_format.bits == 4 else to_float64(stored)
    group = weight_format.group_size or codes.shape[1]
    if weight_format.has_zero_point:
        codes = codes - _of_each_weight(to_float64(tensors["weight_zero"]), codes, 1, group)
    else:
        codes = codes - 2 ** (weight_format.bits - 1)
    matrix = _scaled(codes, to_float64(tensors["weight_scale"]), 1, group)
    if "input_order" in tensors:
        matrix[:, tensors["input_order"].numpy()] = matrix.copy()
    if "pre_quant_scale" in tensors:
        matrix *= to_float64(tensors["pre_quant_scale"])
    return matrix


def _block_integers(weight_format: BlockIntFormat, tensors: Mapping[str, Tensor]) -> Array:
    def bits_of(suffix: str, count: int) -> NDArray[np.uint8]:
        """[N, K, count], the lowest first."""
        bits = np.unpackbits(tensors[suffix].numpy(), axis=1, bitorder="little")
        return bits.reshape(len(bits), -1, count)

    def of_each(term: str) -> Array:
        group, coarse = weight_format.group_size, to_float64(tensors[f"weight_{term}"])
        values = _of_each_weight(coarse, levels, 1, weight_format.super_group or group)
        fine = tensors.get(f"weight_sub{term}")
        return values if fine is None else _scaled(values, to_float64(fine), 1, group)

    size, low = weight_format.bits, 4 if weight_format.bits >= 4 else 2
    planes = [
        bits_of("weight_codes", low),
        *([bits_of("weight_high", size - low)] if size > low else []),
    ]
    codes = np.concatenate(planes, axis=2) @ 2 ** np.arange(size)
    levels: Array = codes.astype(np.float64) - (0 if weight_format.has_offset else 2 ** (size - 1))
    if weight_format.is_nonlinear:
        levels = _NONLINEAR[codes]
    return levels * of_each("scale") + (of_each("offset") if weight_format.has_offset else 0)


_DECODERS: dict[str, Callable[[Mapping[str, Tensor]], Array]] = {
    "unquantized": lambda t: to_float64(t["weight"]),
    "fp8_tensor": lambda t: _e4m3(t["weight"]) * to_float64(t["weight_scale"]),
    "fp8_channel": lambda t: _e4m3(t["weight"]) * to_float64(t["weight_scale"])[:, None],
    "mxfp8": lambda t: _scaled(_e4m3(t["weight"]), _e8m0(t["weight_scale"]), 1, 32),
    "mxfp4": lambda t: _scaled(_E2M1[_nibbles(t["weight"])], _e8m0(t["weight_scale"]), 1, 32),
    "nvfp4": lambda t: (
        _scaled(_E2M1[_nibbles(t["weight"])], _e4m3(t["weight_scale"]), 1, 16)
        * to_float64(t["weight_scale_2"])
    ),
}


def decode(weight_format: WeightFormat, tensors: Mapping[str, Tensor]) -> Array:
    """The [N, K] matrix that one projection's CPU tensors stand for."""
    if isinstance(weight_format, IntFormat):
        return _integers(weight_format, tensors)
    if isinstance(weight_format, BlockIntFormat):
        return _block_integers(weight_format, tensors)
    if isinstance(weight_format, Fp8BlockFormat):
        scales = to_float64(tensors["weight_scale_inv"])
        return _scaled(_e4m3(tensors["weight"]), scales, *weight_format.block)
    return _DECODERS[weight_format.name](tensors)
