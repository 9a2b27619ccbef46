"""Stands in for flashinfer-python 0.7.8."""

from .boundary import methods_of, standing_in
from .flashinfer_cute import CuteKernels
from .flashinfer_mega import moe_ep_attributes
from .flashinfer_sm120 import Sm120Kernels
from .flashinfer_trtllm import SfLayout, TrtllmKernels, nvfp4_quantize


def installed(sm):
    calls = []
    fused_moe = {}
    for kernels in (TrtllmKernels, CuteKernels, Sm120Kernels):
        fused_moe |= methods_of(kernels(sm))
    modules = {
        "flashinfer": {"SfLayout": SfLayout, "nvfp4_quantize": nvfp4_quantize},
        "flashinfer.fused_moe": fused_moe,
        "flashinfer.moe_ep": moe_ep_attributes(sm, calls),
    }
    return standing_in(calls, modules)
