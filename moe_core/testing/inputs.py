"""Seeded inputs, on the CPU. Shapes: T tokens, H hidden size, E experts, K experts per token."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moe_contracts import RoutingSpec
from moe_core.routing import TopKMoeRoutingMethod

from .case import Case
from .catalog import DTYPES, ROUTINGS

# Tokens for each expert, on both sides of the tile sizes in common use.
EDGE_COUNTS = (65, 0, 1, 8, 63, 64, 127, 129, 15, 16, 17, 31, 32, 33, 128, 257)


@dataclass(frozen=True)
class Batch:
    x: Tensor  # [T, H]
    ids: Tensor  # int32 [T, K]
    weights: Tensor  # fp32 [T, K]

    def __getitem__(self, rows: slice | list[int]) -> "Batch":
        return Batch(self.x[rows], self.ids[rows], self.weights[rows])

    def on(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Copies, so that a unit which writes to them cannot move the oracle too."""
        x, ids, weights = (t.to(device, copy=True) for t in (self.x, self.ids, self.weights))
        return x, ids, weights


def _generator(case: Case, stream: int) -> torch.Generator:
    return torch.Generator().manual_seed(case.seed * 7919 + (stream << 20))


def make_batch(case: Case) -> Batch:
    """Rows differ in size, and some weights are negative or above 1."""
    generator = _generator(case, 1)
    shape = (case.tokens, case.top_k)
    row_sizes = (2 * torch.rand(case.tokens, 1, generator=generator) - 1).exp2() * case.magnitude
    x = torch.randn(case.tokens, case.hidden, generator=generator) * row_sizes
    weights = 0.25 + torch.rand(shape, generator=generator)
    weights[torch.rand(shape, generator=generator) < 0.1] *= -1
    ids = _expert_ids(case, generator)
    weights[ids < 0] = torch.nan
    return Batch(x.to(DTYPES[case.dtype]), ids.int().contiguous(), weights)


def _expert_ids(case: Case, generator: torch.Generator) -> Tensor:
    shape = (case.tokens, case.top_k)
    ids = torch.rand(case.tokens, case.experts, generator=generator).argsort()[:, : case.top_k]
    holes = torch.rand(shape, generator=generator) < 0.3
    holes[2::5] = True
    if case.ids == "repeated":
        ids[:, -1] = ids[:, 0]
        ids[::3] = ids[::3, :1].clone()
    elif case.ids == "holes":
        ids[holes] = -1
    elif case.ids == "skewed":
        ids[:] = torch.arange(case.experts - case.top_k, case.experts)
    elif case.ids == "idle":  # no token chooses an even expert
        ids[ids % 2 == 0] = -1
    elif case.ids == "none":
        ids[:] = -1
    elif case.ids == "edges":
        counts = torch.tensor(EDGE_COUNTS[: case.experts])
        column = torch.arange(len(counts)).repeat_interleave(counts)[: case.tokens]
        ids[:] = -1
        ids[: len(column), 0] = column
        ids = ids[torch.randperm(case.tokens, generator=generator)]
    return ids


def make_logits(case: Case) -> Tensor:
    """fp32 [T, E] on a grid that bf16 holds too: many ties, and no two that sum to zero."""
    steps = (torch.randn(case.tokens, case.experts, generator=_generator(case, 2)) * 12).round()
    return steps.clamp(-48, 48) / 8 + 1 / 32


def make_router(case: Case) -> Tensor:
    """fp32 [E, H], for logits of order 1."""
    weight = torch.randn(case.experts, case.hidden, generator=_generator(case, 4))
    return weight.div(case.hidden**0.5 * case.magnitude)


def make_routing_spec(case: Case) -> RoutingSpec:
    spec = replace(ROUTINGS[case.routing or "softmax-renormalized"], top_k=case.top_k)
    if "biased" not in case.routing:
        return spec
    # Every biased score is negative, so a group that is masked with 0 would win.
    bias = torch.randn(case.experts, generator=_generator(case, 3)) / 4 - 4
    return replace(spec, selection_bias=bias)


def routing_method_for(spec: RoutingSpec) -> TopKMoeRoutingMethod:
    return TopKMoeRoutingMethod(
        spec.top_k,
        scoring=spec.scoring,
        renormalize=spec.renormalize,
        norm_epsilon=spec.norm_epsilon,
        norm_floor=spec.norm_floor,
        routed_scaling_factor=spec.scaling_factor,
        e_score_correction_bias=spec.selection_bias,
        n_group=spec.n_group,
        topk_group=spec.topk_group,
        group_score=spec.group_score,
    )
