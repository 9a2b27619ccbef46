"""Planning from recorded loads, and judging a placement by them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import yaml
from torch import nn

from moe_core.config import MoeLoadBalancerConfig
from moe_core.placement.arrays import Floats, Ints
from moe_core.placement.initial import initial_placement
from moe_core.placement.split import split_tokens

from .balancer import MoeLoadBalancer
from .loads_file import RecordedLoads
from .metrics import balance, rank_loads


@dataclass(frozen=True, kw_only=True)
class RecordingSummary:
    tokens: int
    batches: int
    layers: int
    experts: int


def record_loads(model: nn.Module, batches: Iterable[Callable[[], object]]) -> RecordedLoads:
    """Count each layer's load while each of `batches` runs the model."""
    totals = []
    with MoeLoadBalancer(model, decay=1) as balancer:
        for run in batches:
            run()
            balancer.step()
            layers = balancer.report().layers
            totals.append([layer.expert_loads for layer in layers])
    counts = np.diff(np.array(totals, dtype=np.int64), axis=0, prepend=0).astype(np.int64)
    return RecordedLoads([layer.layer_idx for layer in layers], counts)


def placement_of(
    config: MoeLoadBalancerConfig | None, loads: RecordedLoads, num_ranks: int
) -> Ints:
    """[layers, S]: what layers built with this config would start with."""
    num_experts = loads.counts.shape[2]
    return np.array(
        [initial_placement(config, i, num_experts, num_ranks) for i in loads.layer_indices]
    )


def placement_yaml(config: MoeLoadBalancerConfig, num_ranks: int) -> str:
    """A layer on each line. TensorRT-LLM knows every key but `split_tokens`."""
    settings: dict[str, object] = {
        "num_slots": config.num_slots,
        "layer_updates_per_iter": config.layer_updates_per_iter,
        "initial_global_assignments": config.initial_global_assignments,
    }
    if config.split_tokens:
        settings["split_tokens"] = True
    width = config.num_slots // num_ranks
    heading = f"# The expert of each slot, planned for {num_ranks} ranks of {width} slots.\n"
    return heading + yaml.safe_dump(settings, default_flow_style=None, sort_keys=False, width=2**30)


def split_balance(counts: Ints, placement: Ints, num_ranks: int) -> Floats:
    """[batches, layers]: the balance of each batch when `split_tokens` divides it."""
    by_slot = [
        [split_tokens(*layer, num_ranks).numpy() for layer in zip(batch, placement, strict=True)]
        for batch in counts
    ]
    return balance(np.reshape(by_slot, (*counts.shape[:2], num_ranks, -1)).sum(3, dtype=np.float64))


@dataclass(frozen=True, kw_only=True)
class LayerComparison:
    """Balance is mean rank load / highest rank load. "Before" has no balancer."""

    layer_idx: int
    before: float
    after: float
    # Means over the batches, each judged alone:
    batch_before: float
    batch_after: float
    batch_split: float
    expert_loads: list[float]
    rank_loads_before: list[float]
    rank_loads_after: list[float]


def compare(loads: RecordedLoads, placement: Ints, num_ranks: int) -> list[LayerComparison]:
    totals, plain = loads.totals, placement_of(None, loads, num_ranks)
    before, after = (rank_loads(totals, p, num_ranks) for p in (plain, placement))
    batches = loads.counts[loads.counts.any(axis=(1, 2))]
    batch_before, batch_after = (
        np.mean([balance(rank_loads(b.astype(np.float64), p, num_ranks)) for b in batches], axis=0)
        for p in (plain, placement)
    )
    batch_split = split_balance(batches, placement, num_ranks).mean(axis=0)
    return [
        LayerComparison(
            layer_idx=layer_idx,
            before=float(balance(before)[row]),
            after=float(balance(after)[row]),
            batch_before=float(batch_before[row]),
            batch_after=float(batch_after[row]),
            batch_split=float(batch_split[row]),
            expert_loads=totals[row].tolist(),
            rank_loads_before=before[row].tolist(),
            rank_loads_after=after[row].tolist(),
        )
        for row, layer_idx in enumerate(loads.layer_indices)
    ]
