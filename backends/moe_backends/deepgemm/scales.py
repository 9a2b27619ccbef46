"""DeepGEMM's weights and scales. Hopper takes fp32 scales, Blackwell only their exponents."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import Fp8BlockFormat, MoEDeployment, MoEProblem
from moe_contracts.formats.fp8 import FP8_MAX

from ..shared.packing import Packing, Tensors, both_gemms, gate_up, stack, weights_and_biases
from ..shared.provider_limits import BLACKWELL
from ..shared.rearrange import TRANSPOSE, View, apply_steps

BLOCK = 128
_MANTISSA_BITS = 23


def packing(problem: MoEProblem, deployment: MoEDeployment) -> Packing:
    stored = weights_and_biases(problem, gate_up)
    if not isinstance(problem.weight_format, Fp8BlockFormat):
        return Packing(hidden_multiple=64, width_multiple=64, stored=stored)
    if deployment.env.sm not in BLACKWELL:
        stored |= both_gemms("scale", gate_up("weight_scale_inv", problem))
        return Packing(hidden_multiple=BLOCK, width_multiple=BLOCK, stored=stored)
    return Packing(
        hidden_multiple=BLOCK,
        width_multiple=BLOCK,
        stored=stored,
        derive=partial(_exponents, problem=problem),
        check=_check_powers_of_two,
    )


def quantize_rows_ue8m0(rows: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 codes, and a power of two for each 128 of them.

    DeepGEMM traps on any other scale, NaN included, so a bad row shows in its codes instead.
    """
    groups = rows.float().unflatten(1, (-1, BLOCK))
    exponents = (groups.abs().amax(dim=2) / FP8_MAX).log2().ceil().nan_to_num(0).clamp(-126, 127)
    scales = ((exponents.int() + 127) << _MANTISSA_BITS).view(torch.float32)
    return (groups / scales[:, :, None]).to(torch.float8_e4m3fn).flatten(1), scales


def _exponents(expert: Tensors, problem: MoEProblem) -> Tensors:
    # Given fp32 block scales, DeepGEMM would do this to every expert on every call.
    def per_row(scales: Tensor) -> Tensor:
        exponents = (scales.view(torch.int32) >> _MANTISSA_BITS).to(torch.uint8)
        exponents = F.pad(exponents, (0, -scales.shape[1] % 4)).repeat_interleave(BLOCK, dim=0)
        return apply_steps((View(torch.int32), TRANSPOSE), exponents)

    return {
        "exponents1": per_row(stack(expert, gate_up("weight_scale_inv", problem))),
        "exponents2": per_row(expert["w2.weight_scale_inv"]),
    }


def _check_powers_of_two(expert: Tensors) -> None:
    for key, scales in expert.items():
        if key.endswith("weight_scale_inv"):
            bits = scales.view(torch.int32)
            if ((bits < 0) | (bits % (1 << _MANTISSA_BITS) != 0)).any():
                raise ValueError(
                    f"{key} holds scales that are not powers of two, and DeepGEMM on Blackwell "
                    "takes no others. TRTLLM and TRITON take any"
                )
