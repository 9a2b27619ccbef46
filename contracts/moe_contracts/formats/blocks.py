"""Block arithmetic for the quantized formats. A block size of 0 spans the whole axis."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """uint8 [N, K] -> [N, K * bits / 8], with the first element in the lowest bits."""
    step = 8 // bits
    packed = codes[..., ::step].clone()
    for place in range(1, step):
        packed |= codes[..., place::step] << (place * bits)
    return packed


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    fields = [packed >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=-1).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    return pack_bits(codes, 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return unpack_bits(packed, 4)


def block_max(values: Tensor, n_block: int, k_block: int) -> Tensor:
    """The largest value of each block, or 0 if that is larger. Edge blocks may be ragged."""
    n, k = values.shape
    n_block, k_block = n_block or n, k_block or k
    padded = F.pad(values, (0, -k % k_block, 0, -n % n_block))
    blocks = padded.reshape(-(-n // n_block), n_block, -1, k_block)
    return blocks.amax(dim=(1, 3)).clamp(min=0)


def spread(per_block: Tensor, n_block: int, k_block: int, shape: torch.Size) -> Tensor:
    """Per-block values in a form that broadcasts against the [N, K] matrix."""
    for axis, block in enumerate((n_block, k_block)):
        if block > 1:
            per_block = per_block.repeat_interleave(block, axis).narrow(axis, 0, shape[axis])
    return per_block


def usable_scale(scale: Tensor) -> Tensor:
    """1 in place of 0, so that an all-zero block can be divided by its scale."""
    return torch.where(scale == 0, 1, scale)


def decode_e8m0(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


def apply_mx_scales(values: Tensor, exponents: Tensor) -> Tensor:
    """fp32 [N, K] values, times the E8M0 scale of each 32 inputs."""
    return values * spread(decode_e8m0(exponents), 1, 32, values.shape)


def extract_mx_scales(weight: Tensor, largest: float) -> tuple[Tensor, Tensor]:
    """The inverse of `apply_mx_scales`, with the smallest scales that keep within `largest`."""
    weight = weight.float()
    wanted = block_max(weight.abs(), 1, 32) / largest
    exponents = (wanted.log2().ceil() + 127).clamp(0, 254).to(torch.uint8)
    return weight / spread(decode_e8m0(exponents), 1, 32, weight.shape), exponents
