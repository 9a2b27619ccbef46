"""What FlashInfer's kernels have in common."""

from torch import Tensor

from moe_contracts import ActivationType, MoEDeployment, MoEProblem, MoEUnitSetup

from .choices import choice_spread
from .packing import round_up
from .provider_limits import Verdicts, at_most
from .streams import SharedWorkspace

# The values of flashinfer.ActivationType. The variants of Swiglu differ only in their constants.
ACTIVATION_CODES = {
    ActivationType.Swiglu: 3,
    ActivationType.SwigluBias: 3,
    ActivationType.SiTu: 3,
    ActivationType.Relu2: 6,
    ActivationType.GegluTanh: 8,
}
# The CuTe DSL kernels keep scratch memory for the whole process, whatever the stream.
WORKSPACE = SharedWorkspace()
_MOST_SORTED_EXPERTS = 1024


def sorted_expert_count(setup: MoEUnitSetup) -> int:
    """FlashInfer's `num_experts`, of which our slots are the first. Its sort needs a multiple of 4
    above top-k, and its tuner draws choices from all of them, so the rest stand for ids of -1.
    """
    experts = min(setup.deployment.num_local_slots * choice_spread(setup), _MOST_SORTED_EXPERTS)
    return round_up(max(experts, setup.problem.top_k + 1), 4)


def sort_limits(problem: MoEProblem, deployment: MoEDeployment) -> Verdicts:
    yield at_most(32, problem.top_k, "top_k")
    yield at_most(
        _MOST_SORTED_EXPERTS, deployment.num_local_slots, "the number of slots on one rank"
    )


def mma_scale_view(scales: Tensor) -> Tensor:
    """Swizzled [L, N, K / 16] scales, as the strided six-axis view that CuTe DSL kernels take."""
    num_slots, rows, columns = scales.shape
    return scales.view(num_slots, rows // 128, columns // 4, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)
