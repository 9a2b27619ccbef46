"""Stands in for flashinfer-python. Where 0.7.6.post1 and 0.7.8 differ, the stricter applies."""

from .autotuner import Autotuner
from .boundary import methods_of, standing_in
from .flashinfer_cute import CuteKernels
from .flashinfer_mega import moe_ep_attributes
from .flashinfer_sm120 import Sm120Kernels
from .flashinfer_trtllm import SfLayout, TrtllmKernels, nvfp4_quantize
from .streams import with_one_workspace


def installed(sm):
    calls, tuner = [], Autotuner()
    fused_moe = {}
    for kernels in (TrtllmKernels, CuteKernels, Sm120Kernels):
        fused_moe |= methods_of(kernels(sm))
    for name in fused_moe.keys() - {"b12x_fused_moe"}:
        fused_moe[name] = tuner.tuned(fused_moe[name])
    for name in ("b12x_fused_moe", "cute_dsl_fused_moe", "cute_dsl_fused_moe_bf16"):
        fused_moe[name] = with_one_workspace(fused_moe[name])
    modules = {
        "flashinfer": {
            "SfLayout": SfLayout,
            "nvfp4_quantize": nvfp4_quantize,
            "autotune": tuner.autotune,
            "fallbacks": tuner.fallbacks,
        },
        "flashinfer.fused_moe": fused_moe,
        "flashinfer.moe_ep": moe_ep_attributes(sm, calls, tuner),
    }
    return standing_in(calls, modules)
