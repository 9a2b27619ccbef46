"""A routing method as data, for units that route in a kernel."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class RoutingSpec:
    """Top-k routing, all in fp32, from logits z [T, E].

    1. s = scoring(z), over all E.
    2. key = z if there is neither a bias nor groups; otherwise s + selection_bias. NaN and -inf
       become the lowest finite value, and +inf the highest.
    3. With `n_group` > 1, the experts form that many contiguous groups, ranked by their best key
       or by the sum of their two best. Only the `topk_group` best groups stay in play.
    4. The `top_k` best keys win, best first. In every ranking, ties go to the lower id.
    5. w = s of the winners; if `renormalize`, w /= max(sum(w) + norm_epsilon, norm_floor);
       then w *= scaling_factor.

    These fields and their choices are final, so a `route` that reads them all stays right. A method
    that they cannot describe is never offered to a unit.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"]
    renormalize: bool
    norm_epsilon: float = 0.0
    norm_floor: float = 0.0
    scaling_factor: float = 1.0
    selection_bias: Tensor | None = None  # contiguous fp32 [E], on the device of the logits
    n_group: int = 1
    topk_group: int = 1
    group_score: Literal["top2_sum", "max"] = "top2_sum"
