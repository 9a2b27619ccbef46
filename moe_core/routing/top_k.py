"""Scored top-k routing: the torch twin of what `RoutingSpec` describes."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import RoutingSpec
from moe_core.config.limits import MAX_EXPERTS, check_size

from .base import BaseMoeRoutingMethod, TensorSource

_SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: F.softplus(logits).sqrt(),
}
_BIAS = "e_score_correction_bias"


class TopKMoeRoutingMethod(BaseMoeRoutingMethod):
    """The general method; `RoutingSpec` defines each setting.

    `is_fused=False` keeps routing out of the unit's kernels.
    """

    _unbiased_spec: RoutingSpec | None

    def __init__(
        self,
        top_k: int,
        *,
        scoring: Literal["softmax", "sigmoid", "sqrt_softplus"],
        renormalize: bool,
        norm_epsilon: float = 1e-20,
        norm_floor: float = 0.0,
        routed_scaling_factor: float = 1.0,
        e_score_correction_bias: TensorSource | None = None,
        n_group: int = 1,
        topk_group: int = 1,
        group_score: Literal["top2_sum", "max"] = "top2_sum",
        num_experts: int | None = None,
        output_dtype: torch.dtype = torch.float32,
        is_fused: bool = True,
    ) -> None:
        super().__init__(top_k, output_dtype)
        if scoring not in _SCORINGS:
            raise ValueError(f"scoring must be one of {', '.join(_SCORINGS)}, got {scoring!r}")
        if group_score not in ("top2_sum", "max"):
            raise ValueError(f"group_score must be top2_sum or max, got {group_score!r}")
        if not math.isfinite(routed_scaling_factor):
            raise ValueError(f"routed_scaling_factor must be finite, got {routed_scaling_factor}")
        if renormalize and not max(norm_epsilon, norm_floor) > 0:
            raise ValueError("renormalize needs a positive norm_epsilon or norm_floor")
        check_size("n_group", n_group, MAX_EXPERTS)
        check_size("topk_group", topk_group, n_group)
        self.scoring = scoring
        self.renormalize = renormalize
        self.norm_epsilon = norm_epsilon
        self.norm_floor = norm_floor
        self.routed_scaling_factor = float(routed_scaling_factor)
        self.n_group = n_group
        self.topk_group = topk_group
        self.group_score = group_score
        self.num_experts = num_experts
        self.is_fused = is_fused
        self.hold(_BIAS, e_score_correction_bias)

    def _check_num_experts(self, num_experts: int) -> None:
        super()._check_num_experts(num_experts)
        if self.num_experts not in (None, num_experts):
            raise ValueError(f"the routing is for {self.num_experts} experts, not {num_experts}")
        if (bias := self._buffers.get(_BIAS)) is not None:
            check_bias_size(bias, num_experts)
        group_size, rest = divmod(num_experts, self.n_group)
        if rest:
            raise ValueError(f"{num_experts} experts do not form {self.n_group} equal groups")
        if self.top_k > self.topk_group * group_size:
            raise ValueError(
                f"top_k ({self.top_k}) exceeds the {self.topk_group * group_size} experts in "
                f"{self.topk_group} of {self.n_group} groups"
            )
        if self.n_group > 1 and self.group_score == "top2_sum" and group_size < 2:
            raise ValueError("groups that are ranked by their two best need two experts each")

    def select(self, logits: Tensor, input_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        return route_in_torch(self._describe(logits.device), logits)

    def _spec(self, device: torch.device) -> RoutingSpec | None:
        if self._unbiased_spec is not None:
            return self._unbiased_spec
        if not self.is_fused or self.output_dtype != torch.float32:
            return None
        spec = self._describe(device)
        if spec.selection_bias is None and not self._sources:
            vars(self)["_unbiased_spec"] = spec  # making one is a tenth of a call's Python time
        return spec

    def hold(self, name: str, source: TensorSource | None) -> None:
        vars(self)["_unbiased_spec"] = None
        super().hold(name, source)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)["_unbiased_spec"] = None
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        groups = f", groups={self.topk_group} of {self.n_group}" if self.n_group > 1 else ""
        return (
            f"top_k={self.top_k}, scoring={self.scoring}, renormalize={self.renormalize}, "
            f"routed_scaling_factor={self.routed_scaling_factor}{groups}"
        )

    def _describe(self, device: torch.device) -> RoutingSpec:
        bias = self.held(_BIAS, device)
        return RoutingSpec(
            top_k=self.top_k,
            scoring=self.scoring,
            renormalize=self.renormalize,
            norm_epsilon=self.norm_epsilon,
            norm_floor=self.norm_floor,
            scaling_factor=self.routed_scaling_factor,
            selection_bias=None if bias is None else bias.detach().float().flatten().contiguous(),
            n_group=self.n_group,
            topk_group=self.topk_group,
            group_score=self.group_score,
        )


def check_bias_size(bias: Tensor, num_experts: int) -> None:
    if bias.numel() != num_experts:
        raise ValueError(f"{_BIAS} is {list(bias.shape)}, for {num_experts} experts")


def route_in_torch(spec: RoutingSpec, logits: Tensor) -> tuple[Tensor, Tensor]:
    scores = score(spec, logits)
    if spec.selection_bias is not None:
        check_bias_size(spec.selection_bias, logits.shape[-1])
        keys = scores + spec.selection_bias
    else:
        # Logits still differ where their scores have saturated.
        keys = logits if spec.n_group == 1 else scores
    keys = rankable(keys.detach())
    if spec.n_group > 1:
        keys = _drop_losing_groups(spec, keys)
    ids = _best(keys, spec.top_k)
    return ids.int(), weigh(spec, scores.gather(1, ids))


def score(spec: RoutingSpec, logits: Tensor) -> Tensor:
    return _SCORINGS[spec.scoring](logits)


def weigh(spec: RoutingSpec, winning_scores: Tensor) -> Tensor:
    if spec.renormalize:
        total = winning_scores.sum(dim=-1, keepdim=True) + spec.norm_epsilon
        winning_scores = winning_scores / total.clamp(min=spec.norm_floor)
    return winning_scores * spec.scaling_factor


def rankable(keys: Tensor) -> Tensor:
    """All finite, with NaN ranking last. That leaves -inf free to mean "out of play"."""
    return keys.nan_to_num(nan=torch.finfo(keys.dtype).min)


def _best(keys: Tensor, count: int) -> Tensor:
    # topk promises no order among equals; a stable sort gives ties to the lower id.
    return keys.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _drop_losing_groups(spec: RoutingSpec, keys: Tensor) -> Tensor:
    grouped = keys.reshape(len(keys), spec.n_group, keys.shape[1] // spec.n_group)
    group_keys = grouped.topk(2 if spec.group_score == "top2_sum" else 1).values.sum(dim=-1)
    winners = _best(group_keys, spec.topk_group)
    lost = torch.ones_like(group_keys, dtype=torch.bool).scatter(1, winners, False)
    return grouped.masked_fill(lost[..., None], -math.inf).flatten(1)
