"""Stands in for sgl-deep-gemm. Where 0.1.5.post1 and 0.2.5 differ, the stricter limit applies."""

from .boundary import methods_of, standing_in
from .deep_gemm_grouped import GroupedGemms
from .deep_gemm_mega import MegaKernels
from .streams import with_one_workspace


def installed(sm):
    entry_points = methods_of(GroupedGemms(sm)) | methods_of(MegaKernels(sm))
    for name in ("mega_moe_pre_dispatch_sm90", "mega_moe_pre_dispatch"):
        entry_points[name] = with_one_workspace(entry_points[name])
    return standing_in([], {"deep_gemm": entry_points})
