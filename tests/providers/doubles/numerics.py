"""The number formats and the routing loop that the doubles have in common."""

import torch
import torch.nn.functional as F

from .boundary import require

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP4_MAX = 6.0
HALVES = (torch.bfloat16, torch.float16)

_FP4_MAGNITUDES = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
FP4_VALUES = torch.cat([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])


def ceil_div(size, step):
    return -(-size // step)


def round_up(size, step):
    return ceil_div(size, step) * step


def as_bytes(tensor):
    """The bytes of each row, whatever the tensor's strides."""
    packed = tensor.reshape(-1).contiguous().view(torch.uint8)
    return packed.view(*tensor.shape[:-1], tensor.shape[-1] * tensor.element_size())


def nibbles(tensor):
    """The 4-bit fields of each row, least significant first."""
    packed = as_bytes(tensor)
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def from_fp4(tensor):
    return FP4_VALUES[nibbles(tensor).int()]


def from_e4m3(tensor):
    return as_bytes(tensor).view(FP8).float()


def from_ue8m0(tensor):
    return as_bytes(tensor).view(torch.float8_e8m0fnu).float()


def to_fp8(values):
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def to_fp4(values):
    """Packs two codes to a byte, rounding to the nearest value and ties to the even code."""
    midpoints = (_FP4_MAGNITUDES[1:] + _FP4_MAGNITUDES[:-1]) / 2
    magnitudes = values.abs().contiguous()
    down = torch.bucketize(magnitudes, midpoints)
    up = torch.bucketize(magnitudes, midpoints, right=True)
    codes = (torch.where(down % 2 == 0, down, up) + 8 * (values < 0)).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def scaled(values, scales, columns, rows=1):
    """Multiplies each block of rows x columns by its scale. The last blocks may be partial."""
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return values.float() * spread[..., : values.shape[-2], : values.shape[-1]]


def group_maxima(values, group):
    return values.float().unflatten(-1, (-1, group)).abs().amax(-1)


def quantize_fp8(values, group, *, floor, power_of_two=False):
    """Returns E4M3 codes and one scale per group, taken from a maximum of at least `floor`."""
    scales = group_maxima(values, group).clamp_min(floor) / FP8_MAX
    if power_of_two:
        scales = torch.exp2(torch.log2(scales.double()).ceil()).float()
    return to_fp8(scaled(values, 1 / scales, group)), scales


def through_fp8(values, group, *, floor, power_of_two=False):
    return scaled(*quantize_fp8(values, group, floor=floor, power_of_two=power_of_two), group)


def quantize_nvfp4(values, multiplier):
    """Returns E2M1 codes and E4M3 scales whose product is about `values * multiplier`."""
    values = values.float() * multiplier
    scales = to_fp8(group_maxima(values, 16) / FP4_MAX)
    inverses = torch.where(scales.float() > 0, 1 / scales.float(), 0)
    return to_fp4(scaled(values, inverses, 16)), scales


def through_nvfp4(values, multiplier):
    codes, scales = quantize_nvfp4(values, multiplier)
    return scaled(from_fp4(codes), scales.float(), 16)


def from_scale_tiles(scales, rows, columns):
    """Reads a matrix of one-byte scales from the 128 x 4 tiles that Blackwell's MMA takes."""
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    tile = row // 128 * ceil_div(columns, 4) + column // 4
    offset = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    return as_bytes(scales).flatten()[offset]


def nvfp4_matrix(codes, tiled_scales):
    """One expert's [N, C] weights, without their global scale."""
    values = from_fp4(codes)
    scales = from_scale_tiles(tiled_scales, len(values), values.shape[1] // 16)
    return scaled(values, from_e4m3(scales), 16)


def alternate_runs(values, run):
    """Splits the last axis into its even-numbered and its odd-numbered runs."""
    first, second = values.unflatten(-1, (-1, 2, run)).unbind(-2)
    return first.flatten(-2), second.flatten(-2)


def swiglu(gate, up, alpha=None, beta=None, limit=None):
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    gated = F.silu(gate) if alpha is None else gate * torch.sigmoid(alpha * gate)
    return gated * (up if beta is None else up + beta)


def entry(per_expert, expert, default=None):
    """One expert's value of an optional argument that may also be a single shared number."""
    if per_expert is None:
        return default
    return per_expert.reshape(()) if per_expert.numel() == 1 else per_expert[expert]


def require_distinct(ids_TK, experts):
    ordered = ids_TK.sort(-1).values
    later = ordered[:, 1:]
    repeated = (later == ordered[:, :-1]) & (later >= 0) & (later < experts)
    require(not repeated.any(), "a token names one expert twice, which the routing cannot place")


def route(ids_TK, weights_TK, experts, hidden, run_expert, accumulator=torch.float32):
    """Sums `run_expert(expert, tokens, weights)` by token. Ids outside the experts add nothing."""
    total_TH = torch.zeros(len(ids_TK), hidden, dtype=accumulator)
    for expert in ids_TK.unique().tolist():
        if 0 <= expert < experts:
            tokens, choices = torch.where(ids_TK == expert)
            weights_M1 = weights_TK[tokens, choices, None].float()
            total_TH.index_add_(0, tokens, run_expert(expert, tokens, weights_M1).to(accumulator))
    return total_TH
