"""What the wrapper hands a unit: a setup once, and a context with each call.

Shapes: T tokens, H hidden size, I expert width, K experts per token, L slots on this rank.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .formats.base import TensorSpec
from .problem import ActivationFormat, MoEDeployment, MoEProblem


@dataclass(frozen=True, kw_only=True)
class MoEEplbBinding:
    """Which slots are this rank's. Experts move between slots; the binding never changes."""

    layer_idx: int
    num_experts: int
    num_slots: int
    slot_start: int
    slot_end: int


@dataclass(frozen=True, kw_only=True)
class MoEUnitSetup:
    """All that a unit is built from."""

    problem: MoEProblem
    deployment: MoEDeployment
    device: torch.device
    binding: MoEEplbBinding
    # What the unit's own `can_implement` said that it would quantize activations to.
    activation_format: ActivationFormat | None = None
    group: ProcessGroup | None = None  # for fused communication over several ranks
    # (most tokens, one of the unit's `tuning_choices`), ascending.
    tuning: tuple[tuple[int, str], ...] = ()

    @property
    def canonical_specs(self) -> dict[str, TensorSpec]:
        """One expert's canonical tensors, at this rank's width."""
        return self.problem.canonical_specs(self.deployment.local_intermediate_size)

    def tuned_choice(self, num_tokens: int) -> str | None:
        """The measured best choice for this many tokens; None leaves it to the unit."""
        return next((choice or None for most, choice in self.tuning if num_tokens <= most), None)


@dataclass(frozen=True, kw_only=True, slots=True)
class MoERunContext:
    """One call. Every tensor is contiguous, 2-D and read-only.

    K is anything from 1 to `top_k`. T is at least 1, except under fused communication.
    """

    x: Tensor  # [T, H], as `quantize_input` returned it
    x_sf: Tensor | None
    slot_ids: Tensor  # int32 [T, K], in [0, L) or -1 for "not here"; global if fused. May repeat
    weights: Tensor  # fp32 [T, K]; anything at all, NaN included, where the id is -1
    output_dtype: torch.dtype  # fp32, bf16 or fp16


@dataclass(frozen=True, kw_only=True)
class MoEBorrowedWeights:
    """Unquantized weights that someone else owns: views with any strides, good for one call."""

    w1: Tensor  # [E, I, H]
    w3: Tensor | None  # [E, I, H]
    w2: Tensor  # [E, H, I]
    b1: Tensor | None = None  # [E, I]
    b3: Tensor | None = None  # [E, I]
    b2: Tensor | None = None  # [E, H]
