"""What FlashInfer's kernels have in common."""

import threading

from torch import Tensor

from moe_contracts import ActivationType, MoEDeployment, MoEProblem

from .packing import round_up
from .provider_limits import Verdicts, at_most

# The values of flashinfer.ActivationType. The variants of Swiglu differ only in their constants.
ACTIVATION_CODES = {
    ActivationType.Swiglu: 3,
    ActivationType.SwigluBias: 3,
    ActivationType.SiTu: 3,
    ActivationType.Relu2: 6,
    ActivationType.GegluTanh: 8,
}
# The CuTe DSL kernels keep scratch memory for the whole process, so launches must not interleave.
SCRATCH_LOCK = threading.Lock()


def sorted_expert_count(problem: MoEProblem, deployment: MoEDeployment) -> int:
    """FlashInfer's sort needs a multiple of 4 above top-k. The padding experts get no tokens."""
    return round_up(max(deployment.num_local_slots, problem.top_k + 1), 4)


def sort_limits(problem: MoEProblem, deployment: MoEDeployment) -> Verdicts:
    yield at_most(32, problem.top_k, "top_k")
    yield at_most(1024, deployment.num_local_slots, "the number of slots on one rank")


def mma_scale_view(scales: Tensor) -> Tensor:
    """Swizzled [L, N, K / 16] scales, as the strided six-axis view that CuTe DSL kernels take."""
    num_slots, rows, columns = scales.shape
    return scales.view(num_slots, rows // 128, columns // 4, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)
