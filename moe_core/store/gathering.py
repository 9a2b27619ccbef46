"""Brings whole experts from the ranks that hold them to the first rank."""

import torch
from torch import Tensor

from moe_contracts import MoEProblem
from moe_core.comm.ranks import Ranks

from .packed import PackedStore


class ExpertGatherer:
    """Building it and `read` are collectives. Nothing may write to the store meanwhile."""

    def __init__(self, store: PackedStore, ranks: Ranks) -> None:
        self._store, self._ranks, self.problem = store, ranks, store.unit.setup.problem
        own = (store.span.start, len(store.span), store.slots.local_experts)
        self._held = ranks.gather("listing its experts", own)
        # Whether the activations were calibrated. Without quantized ones, that has no effect.
        experts = (
            e for e in store.slots.local_experts if e >= 0 and self.problem.activation_format
        )
        is_calibrated = any(store.read_expert(e).get("w1.input_scale") for e in experts)
        self.has_input_scale = any(ranks.gather("looking for input scales", is_calibrated))

    def read(self, expert: int) -> dict[str, Tensor]:
        """Canonical tensors. Only on rank 0 do they have values."""
        ranks, problem = self._ranks, self.problem
        # A replica's rank, or with MoE tensor parallelism one rank for each part of the width.
        holders: dict[tuple[int, int], int] = {}
        for rank, (start, width, experts) in enumerate(self._held):
            if expert in experts:
                holders.setdefault((start, width), rank)
        own = self._store.read_expert(expert) if ranks.index in holders.values() else {}
        ranks.gather("gathering an expert")  # so that nobody sends to a rank that has failed
        parts = []
        for (_, width), rank in sorted(holders.items()):
            specs = problem.canonical_specs(width)
            parts.append(
                {key: ranks.to_first(rank, own.get(key), spec) for key, spec in specs.items()}
            )
        return _join(problem, parts)


def _join(problem: MoEProblem, parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The reverse of `shard_expert`. What is not cut along the width is the first part's."""
    whole = dict(parts[0])
    for name in problem.projections(problem.intermediate_size) if len(parts) > 1 else ():
        for suffix, tensor in problem.canonical_tensors(name).items():
            if tensor.k_block if name == "w2" else tensor.n_block:
                pieces = [part[f"{name}.{suffix}"] for part in parts]
                whole[f"{name}.{suffix}"] = torch.cat(pieces, dim=-1 if name == "w2" else 0)
    return whole
