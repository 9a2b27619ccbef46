"""Stands in for sgl-deep-gemm. Where 0.1.5.post1 and 0.2.5 differ, the stricter limit applies."""

from .boundary import methods_of, standing_in
from .deep_gemm_grouped import GroupedGemms
from .deep_gemm_mega import MegaKernels


def installed(sm):
    entry_points = methods_of(GroupedGemms(sm)) | methods_of(MegaKernels(sm))
    return standing_in([], {"deep_gemm": entry_points})
