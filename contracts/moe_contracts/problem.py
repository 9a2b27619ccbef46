"""What is to be computed, and where: the arguments of `can_implement`."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from .activations import Activation, SwigluActivation
from .formats.base import CanonicalTensor, TensorSpec, UnquantizedFormat, WeightFormat

ActivationFormat = Literal["fp8", "mxfp8", "nvfp4", "mxfp4", "int8"]


@dataclass(frozen=True, kw_only=True)
class MoEProblem:
    """The whole layer, before any sharding."""

    num_experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    dtype: torch.dtype
    weight_format: WeightFormat = field(default_factory=UnquantizedFormat)
    # What a unit may quantize activations to. It may always run weight-only instead.
    activation_format: ActivationFormat | None = None
    activation: Activation = field(default_factory=SwigluActivation)
    bias: bool = False
    # The wrapper scales the rows itself, so a unit has nothing to do for this.
    apply_router_weight_on_input: bool = False
    # The weights stay the caller's, and arrive with each call to `run_borrowed`.
    borrowed_weights: bool = False

    def projections(self, width: int) -> dict[str, tuple[int, int]]:
        """(N, K) of w1 (gate), w3 (up, if gated) and w2 (down), for experts `width` wide."""
        first = ("w1", "w3") if self.activation.is_gated else ("w1",)
        return dict.fromkeys(first, (width, self.hidden_size)) | {"w2": (self.hidden_size, width)}

    def canonical_tensors(self, projection: str) -> dict[str, CanonicalTensor]:
        """The format's tensors for one projection, and its bias."""
        bias = {"bias": CanonicalTensor(dtype=self.dtype, n_block=1)} if self.bias else {}
        return self.weight_format.tensors(projection, self.dtype) | bias

    def canonical_specs(self, width: int) -> dict[str, TensorSpec]:
        """All tensors of one expert, under keys such as "w1.weight"."""
        return {
            f"{projection}.{suffix}": tensor.spec(n, k)
            for projection, (n, k) in self.projections(width).items()
            for suffix, tensor in self.canonical_tensors(projection).items()
        }


@dataclass(frozen=True, kw_only=True)
class MoEEnvironment:
    """The machine, as data. It may describe one that is not there."""

    device_type: str = "cpu"
    sm: int | None = None  # CUDA compute capability x 10
    # (module, version) of each installed provider; None assumes that all are installed.
    providers: tuple[tuple[str, str], ...] | None = None
    triton_interpreter: bool = False


@dataclass(frozen=True, kw_only=True)
class MoEDeployment:
    """One rank's share of the problem."""

    env: MoEEnvironment
    num_local_slots: int
    local_intermediate_size: int
    ep_size: int = 1
    tp_size: int = 1
    use_dp: bool = False  # each rank has tokens of its own
    eplb_enabled: bool = False
    external_comm_required: bool = False  # a setting asks for one of the wrapper's strategies
    max_num_tokens: int = 8192  # the most rows that one call to `run_moe` gets

    @property
    def num_slots(self) -> int:
        return self.num_local_slots * self.ep_size
