"""DeepGEMM's mega kernels: FP8 blocks on Hopper, MXFP4 weights by MXFP8 rows on Blackwell."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from moe_contracts import (
    Fp8BlockFormat,
    MoEDeployment,
    MoEInputRequirement,
    MoEProblem,
    MoERunContext,
    MoESchedulerKind,
)

from ..shared import provider_limits as limits
from ..shared.capabilities import BF16_ON_CUDA
from ..shared.choices import distinct_choices
from ..shared.fused_group import exchange_group, max_tokens_per_rank
from ..shared.packed_unit import PackedUnit
from ..shared.packing import Packing, Tensors, both_gemms, round_up, stack
from ..shared.rearrange import TRANSPOSE, Permute, View, interleave_halves
from ..shared.streams import SharedWorkspace

_PAIRS = interleave_halves(8)
# Four exponents to a word; rows 32 apart made neighbours for the copy to tensor memory; N-major.
_EXPONENTS = (View(torch.int32), Permute(rows=(-1, 4, 32), order=(0, 2, 1, 3)), TRANSPOSE)
# Its inverse times that of the least activation scale (1e-10 / 448) leaves fp32 room for sums of
# 1e10, and it changes no weight by more than 4e-13.
_LEAST_SCALE = 2.0**-50


def _invertible_scales(expert: Tensors) -> Tensors:
    """For many tokens, Hopper's kernel divides its running sum by each block's scale."""
    scales = {
        "scale1": stack(expert, ("w1.weight_scale_inv", "w3.weight_scale_inv")),
        "scale2": expert["w2.weight_scale_inv"],
    }
    return {name: s.masked_fill(s.abs() < _LEAST_SCALE, _LEAST_SCALE) for name, s in scales.items()}


# The multiples give each token's scales a multiple of 16 bytes in the exchange buffer.
_HOPPER = Packing(
    hidden_multiple=512,
    width_multiple=256,
    stored=both_gemms("weight", ("w1.weight", "w3.weight"), pairing=_PAIRS),
    derive=_invertible_scales,
)
_BLACKWELL = Packing(
    hidden_multiple=512,
    width_multiple=512,
    stored={
        **both_gemms("weight", ("w1.weight", "w3.weight"), View(torch.int8), pairing=_PAIRS),
        **both_gemms("scale", ("w1.weight_scale", "w3.weight_scale"), *_EXPONENTS, pairing=_PAIRS),
    },
)

# An exchange buffer can take gigabytes, so layers of one shape share it, and take turns.
_buffers: WeakValueDictionary[tuple[object, ...], Any] = WeakValueDictionary()
_WORKSPACE = SharedWorkspace()


class MegaMoEDeepGemm(PackedUnit):
    """Dispatch, both GEMMs and combine in one kernel, over symmetric memory."""

    family = "MEGAMOE_DEEPGEMM"
    providers = (limits.DEEP_GEMM,)
    scheduler_kind = MoESchedulerKind.FUSED_COMM
    input_requirement = MoEInputRequirement(fixed_top_k=True)
    capabilities = replace(
        BF16_ON_CUDA, weight_formats={"fp8_block", "mxfp4"}, supports_activation_clamp=True
    )

    @classmethod
    def _requirements(cls, problem: MoEProblem, deployment: MoEDeployment) -> limits.Verdicts:
        if isinstance(problem.weight_format, Fp8BlockFormat):
            yield limits.needs_sm(deployment, (90,), "the FP8 mega kernel")
            yield limits.needs_128_blocks(problem.weight_format)
            yield limits.quantizes_to(problem, "fp8")
            yield limits.at_most(4096, deployment.local_intermediate_size, "the expert width")
            yield limits.at_most(32, deployment.ep_size, "moe_ep_size")
        else:
            yield limits.needs_sm(deployment, limits.BLACKWELL, "the MXFP4 mega kernel")
            yield limits.quantizes_to(problem, "mxfp8")
            yield limits.at_most(72, deployment.ep_size, "moe_ep_size")
        yield limits.at_most(8192, problem.hidden_size, "hidden_size")
        yield limits.at_most(32, problem.top_k, "top_k")
        yield limits.at_most(512, deployment.num_local_slots, "the number of slots on one rank")
        yield limits.at_most(2048, deployment.num_slots, "the number of slots")

    @classmethod
    def _packing(cls, problem: MoEProblem, deployment: MoEDeployment) -> Packing:
        if not isinstance(problem.weight_format, Fp8BlockFormat):
            return _BLACKWELL
        # For many tokens, DeepGEMM 0.1 sums a row in 1, 7 or else 4 chunks, each a multiple of 256.
        hidden_size = round_up(problem.hidden_size, _HOPPER.hidden_multiple)
        if hidden_size < 1024 or hidden_size % 7 == 0:
            return _HOPPER
        return replace(_HOPPER, hidden_multiple=1024)

    def run_moe(self, ctx: MoERunContext) -> Tensor:
        import deep_gemm

        weights, limit = self.weights, self.setup.problem.activation.constants.limit
        if self._is_hopper:
            stage, kernel = deep_gemm.mega_moe_pre_dispatch_sm90, deep_gemm.fp8_mega_moe
            scales = weights["scale1"], weights["scale2"]
        else:
            stage, kernel = deep_gemm.mega_moe_pre_dispatch, deep_gemm.fp8_fp4_mega_moe
            scales = weights["scale1"].mT, weights["scale2"].mT
        x, ctx = self.quant_method.pad_rows(ctx.x), distinct_choices(ctx)
        y = torch.empty_like(x)
        with _WORKSPACE.use(x.device):
            buffer = self._buffer
            inputs = (buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights)
            stage(x, ctx.slot_ids, ctx.weights, *inputs, len(x))
            kernel(
                y,
                (weights["weight1"], scales[0]),
                (weights["weight2"], scales[1]),
                buffer,
                activation_clamp=None if math.isinf(limit) else limit,
            )
        return self.quant_method.trim_rows(y, ctx)

    @property
    def _is_hopper(self) -> bool:
        return isinstance(self.setup.problem.weight_format, Fp8BlockFormat)

    @cached_property
    def _buffer(self) -> Any:
        """Allocated by all ranks together, in their first call."""
        import deep_gemm

        setup, group = self.setup, exchange_group(self.setup)
        arguments = (
            group,
            setup.deployment.num_slots,
            max_tokens_per_rank(setup),
            setup.problem.top_k,
            self.quant_method.hidden_size,
            self.quant_method.width,
        )
        if self._is_hopper:
            allocate = deep_gemm.get_symm_buffer_for_sm90_mega_moe
        else:
            allocate = deep_gemm.get_symm_buffer_for_mega_moe
        key = (setup.device, allocate, *arguments)
        buffer = _buffers.get(key)
        # Allocation is collective: if any rank has garbage-collected its buffer, all make one.
        missing = torch.tensor([int(buffer is None)], device=setup.device)
        dist.all_reduce(missing, group=group)
        if missing:
            buffer = _buffers[key] = allocate(*arguments)
        return buffer
