"""Marlin's layouts, which put each value where the thread that needs it will load it.

vLLM repacks with a CUDA kernel in another library; these are the same orders in torch.
"""

import math
from functools import partial

import torch
from torch import Tensor

from moe_contracts import Int4Format, MoEDeployment, MoEProblem, Mxfp4Format
from moe_contracts.formats.blocks import usable_scale
from moe_contracts.formats.fp8 import FP8_MAX

from ..shared.packing import Packing, Stored, Tensors, both_gemms, gate_up, stack
from ..shared.rearrange import PackNibbles, Permute, Step, UnpackNibbles, View, apply_steps

# uint8 [N, K / 2] to int32 [K / 16, 2N]. A tile is 16 inputs by 64 outputs, for one warp.
_CODES = (
    UnpackNibbles(),
    Permute(
        rows=(-1, 4, 2, 8), columns=(-1, 2, 4, 2), order=(4, 0, 3, 6, 1, 7, 2, 5), merge=(1, 7)
    ),
    PackNibbles(),
    View(torch.int32),
)
# [N, groups] to [groups, N], for two groups or more.
_GROUP_SCALES = Permute(rows=(-1, 8, 8), order=(3, 0, 2, 1), merge=(1, 3))
_FP4_SCALES = (_GROUP_SCALES, Permute(columns=(-1, 2, 2), order=(0, 1, 3, 2)))
_ZEROS = (
    _GROUP_SCALES,
    Permute(columns=(-1, 4, 2), order=(0, 1, 3, 2)),
    PackNibbles(),
    View(torch.int32),
)
# The kernel reads an FP4 code as a tiny 16-bit float, and a block scale as 2 ** 7 times its value.
_GLOBAL_SCALE_BIAS = {torch.float16: 2.0 ** (14 - 7), torch.bfloat16: 2.0 ** (126 - 7)}


def packing(problem: MoEProblem, deployment: MoEDeployment) -> Packing:
    def both(name: str, suffix: str, *steps: Step) -> dict[str, Stored]:
        return both_gemms(name, gate_up(suffix, problem), *steps)

    weight_format = problem.weight_format
    stored = both("bias", "bias") if problem.bias else {}
    if isinstance(weight_format, Int4Format):
        stored |= both("weight", "weight_codes", *_CODES)
        return Packing(
            hidden_multiple=128,
            width_multiple=max(64, weight_format.group_size),
            stored=stored,
            derive=partial(_int4_groups, problem=problem),
            check=partial(_check_int4, dtype=problem.dtype),
        )
    stored |= both("weight", "weight", *_CODES)
    if isinstance(weight_format, Mxfp4Format):
        stored |= both("scale", "weight_scale", *_FP4_SCALES, View(torch.float8_e8m0fnu))
        return Packing(hidden_multiple=128, width_multiple=64, stored=stored)
    return Packing(
        hidden_multiple=128,
        width_multiple=64,
        stored=stored,
        derive=partial(_nvfp4_scales, problem=problem),
        check=_check_nvfp4,
    )


def _int4_groups(expert: Tensors, problem: MoEProblem) -> Tensors:
    """Scales and zero points. A single group is repeated as several.

    With one group, the kernel would round each sum to 16 bits before scaling it, and overflow fp16.
    """

    def per_group(suffix: str, gemm: int) -> Tensor:
        values = stack(expert, gate_up(suffix, problem) if gemm == 1 else (f"w2.{suffix}",))
        inputs = 2 * expert[f"w{gemm}.weight_codes"].shape[1]
        groups = inputs // math.gcd(inputs // 2, 128)
        return values.repeat(1, groups) if values.shape[1] == 1 else values

    derived = {}
    for gemm in (1, 2):
        scales = per_group("weight_scale", gemm).to(problem.dtype)
        derived[f"scale{gemm}"] = _GROUP_SCALES.apply(scales)
        if "w2.weight_zero" in expert:
            derived[f"zeros{gemm}"] = apply_steps(_ZEROS, per_group("weight_zero", gemm))
    return derived


def _check_int4(expert: Tensors, dtype: torch.dtype) -> None:
    for key, tensor in expert.items():
        if key.endswith("weight_zero") and tensor.max() > 15:
            raise ValueError(
                f"{key} holds {tensor.max().item()}, but Marlin's zero points are 0-15"
            )
        if key.endswith("weight_scale"):
            error = (tensor.to(dtype).float() - tensor.float()).abs().max()
            if error > torch.finfo(dtype).eps * tensor.float().abs().max():
                raise ValueError(f"{key} is beyond the range of {dtype}, in which Marlin reads it")


def _nvfp4_scales(expert: Tensors, problem: MoEProblem) -> Tensors:
    """The kernel has one global scale for each GEMM: the gate's. "rest1" restores up's own."""
    first = [_normalize_scales(expert, key) for key in gate_up("weight_scale", problem)]
    blocks2, global2 = _normalize_scales(expert, "w2.weight_scale")
    globals1 = torch.stack([global_scale for _, global_scale in first])
    global1, bias = usable_scale(globals1[0]), _GLOBAL_SCALE_BIAS[problem.dtype]
    return {
        "scale1": _encode_scales(torch.cat([blocks for blocks, _ in first])),
        "scale2": _encode_scales(blocks2),
        "global1": global1 * bias,
        "global2": global2 * bias,
        "rest1": globals1 / global1,
    }


def _normalize_scales(expert: Tensors, key: str) -> tuple[Tensor, Tensor]:
    """Move the largest power of two that fits from the global scale into the block scales."""
    blocks = expert[key].float()
    factor = (FP8_MAX / usable_scale(blocks.max())).log2().floor().exp2()
    return blocks * factor, expert[f"{key}_2"] / factor


def _encode_scales(scales: Tensor) -> Tensor:
    """Unsigned bytes with five exponent bits, of which the kernel needs the first to be set.

    A scale below 2 ** -6 has no such byte and becomes 0, as in vLLM. After `_normalize_scales`
    that is under 2 ** -13 of the largest in its matrix.
    """
    half = torch.where(scales < 2**-6, 0, scales * 2**7).to(torch.float16)
    encoded = (half.view(torch.int16) >> 7).to(torch.uint8)
    return apply_steps((*_FP4_SCALES, View(torch.float8_e4m3fn)), encoded)


def _check_nvfp4(expert: Tensors) -> None:
    for key, tensor in expert.items():
        if key.endswith("weight_scale") and (tensor.float() < 0).any():
            raise ValueError(f"{key} holds a negative scale, and Marlin's have no sign")
