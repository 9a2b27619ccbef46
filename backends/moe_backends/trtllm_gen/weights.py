"""The layouts of the TRTLLM-Gen kernels. Each has the up projection before the gate."""

from functools import partial

import torch

from moe_contracts import Fp8BlockFormat, MoEDeployment, MoEProblem, UnquantizedFormat

from ..shared.expert_scales import swiglu_constants
from ..shared.packing import Packing, Stored, both_gemms, up_gate
from ..shared.rearrange import SWIZZLE_128X4, Permute, Step, Upcast, View, interleave_halves

_PAIRS = interleave_halves(1)
# Within each 32 rows, row 4a + b goes to 8b + a: the order in which the epilogue holds them.
_SHUFFLE = Permute(rows=(-1, 8, 4), order=(0, 2, 1, 3))
# [N, K] to [K / 64, N, 64], which is 128 bytes of bf16.
_BLOCK_MAJOR_K = Permute(columns=(-1, 64), order=(1, 0, 2), merge=(1, 1, 1))


def packing(problem: MoEProblem, deployment: MoEDeployment) -> Packing:
    def shuffled(name: str, suffix: str, *then: Step) -> dict[str, Stored]:
        return both_gemms(name, up_gate(suffix, problem), _SHUFFLE, *then, pairing=_PAIRS)

    if isinstance(problem.weight_format, UnquantizedFormat):
        multiple, stored = 128, shuffled("weight", "weight", _BLOCK_MAJOR_K)
    elif isinstance(problem.weight_format, Fp8BlockFormat):
        multiple, stored = 128, both_gemms("weight", up_gate("weight", problem))
        stored |= both_gemms("scale", up_gate("weight_scale_inv", problem))
    else:
        # An odd multiple of 128 gives wrong results with NVFP4, and no error.
        multiple, stored = 256, shuffled("weight", "weight")
        stored |= shuffled("scale", "weight_scale", SWIZZLE_128X4, View(torch.float8_e4m3fn))
        if problem.bias:
            stored |= shuffled("bias", "bias", Upcast(torch.float32))
    return Packing(
        hidden_multiple=multiple,
        width_multiple=multiple,
        stored=stored,
        derive=partial(swiglu_constants, problem=problem),
    )
