"""One rank's share of a job on many, with attention data parallelism and all-to-all.

Shapes: N ranks, T tokens on each, K experts per token, S slots, L slots on one rank.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..config import Mapping, MoeLoadBalancerConfig
from ..eplb import plan_placement
from ..store.slots import SlotTable
from .candidate import Batch
from .plan import Case, Group, Plan
from .report import Projection
from .weights import CheckpointWeights, ExpertWeights, Tensors
from .workload import random_rows

_PLANNING_TOKENS = 8192


class RankShare(CheckpointWeights):
    """A layer of L experts, which stands for one rank's slots."""

    def __init__(self, whole: ExpertWeights, local_slots: int) -> None:
        self._whole, problem = whole, whole.problem
        local = replace(problem, num_experts=local_slots, top_k=min(problem.top_k, local_slots))
        super().__init__(local, lambda layer, e: whole.canonical(layer, e % problem.num_experts))

    def dense(self, layer: int, expert: int) -> Tensors:
        return self._whole.dense(layer, expert % self._whole.problem.num_experts)


def imitate(
    plan: Plan, group: Group, case: Case, *, ranks: int, slots: int, eplb: bool
) -> tuple[Case, list[Batch]]:
    """For each layer, the rows that reach its busiest rank. The case gains the counted bytes."""
    problem, layers, device = group.problem, group.layers, plan.device
    draw = partial(plan.draw, case, token_ranks=ranks, ep_size=ranks)
    mapping, balancer = Mapping(ranks, tp_size=ranks, moe_ep_size=ranks), None
    batches, balances, link_rows = [], [], []
    for layer in layers:
        if eplb:
            # As in serving, the placement is planned on other batches than the timed one.
            earlier = range(1, 2 + _PLANNING_TOKENS // (ranks * case.tokens))
            seen = torch.cat([draw(layer, seed)[0] for seed in earlier])
            loads = seen.flatten().bincount(minlength=problem.num_experts)
            placement = plan_placement(loads[None], slots, ranks)[0].tolist()
            balancer = MoeLoadBalancerConfig(slots, {layer: placement})
        ids, weights = draw(layer, seed=0)
        table = SlotTable(balancer, layer, problem.num_experts, mapping, ids.device, None)
        slot_ids = table.to_slots(ids.int().contiguous()).long()
        targets = slot_ids // (slots // ranks)
        rank_loads = targets.flatten().bincount(minlength=ranks).double()
        balances.append(float(rank_loads.mean() / rank_loads.max()))
        link_rows.append(busiest_link_rows(targets, ranks))
        busiest = int(rank_loads.argmax())
        local_ids, local_weights = _rows_of_rank(slot_ids, weights, busiest, slots // ranks)
        batch = Batch(
            layer=layer,
            x=random_rows(len(local_ids), problem, device),
            ids=local_ids.to(device),
            weights=local_weights.to(device),
            pairs=float(rank_loads.max()),
            experts=len(local_ids[local_ids >= 0].unique()),
        )
        batches.append(batch)

    row_values = sum(link_rows) / len(layers) * problem.hidden_size
    combine_itemsize = 1 if plan.settings.use_low_precision_moe_combine else problem.dtype.itemsize
    projection = Projection(
        ranks=ranks,
        eplb=eplb,
        slots=slots,
        balance=sum(balances) / len(layers),
        dispatch_bytes=row_values * problem.dtype.itemsize,
        combine_bytes=row_values * combine_itemsize,
    )
    return replace(case, projection=projection), batches


def project(job: Projection, compute_ms: float, tokens: int, link_speed: float) -> Projection:
    """`link_speed` is in GB/s each way. Nothing overlaps, and a message has no latency."""
    ms = compute_ms + (job.dispatch_bytes + job.combine_bytes) / (link_speed * 1e6)
    return replace(job, ms=ms, tokens_per_s=1e3 * job.ranks * tokens / ms)


def busiest_link_rows(targets: Tensor, ranks: int) -> int:
    """The most rows that one rank sends or receives, given each pair's rank, [N * T, K].

    A token travels once to each other rank that it needs.
    """
    sources = (torch.arange(len(targets)) // (len(targets) // ranks))[:, None].expand_as(targets)
    targets = targets.sort(dim=1).values
    travels = (targets != sources) & (targets.diff(dim=1, prepend=targets[:, :1] - 1) != 0)
    return max(int(ends[travels].bincount(minlength=ranks).max()) for ends in (sources, targets))


def _rows_of_rank(
    slot_ids: Tensor, weights: Tensor, rank: int, local_slots: int
) -> tuple[Tensor, Tensor]:
    """The local ids of the tokens that reach `rank`, at most L each, and their weights."""
    is_here = slot_ids // local_slots == rank
    arrives = is_here.any(dim=1)
    local_ids = torch.where(is_here, slot_ids % local_slots, -1)[arrives]
    ids, positions = local_ids.topk(min(slot_ids.shape[1], local_slots))
    return ids.int(), weights[arrives].gather(1, positions)
