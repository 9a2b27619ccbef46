"""Dividing one batch's tokens among replicas, so that the busiest rank has the least work."""

from collections import deque

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .arrays import as_loads, as_placement


def split_tokens(
    counts: Tensor | ArrayLike, placement: Tensor | ArrayLike, num_ranks: int
) -> Tensor:
    """The tokens of each slot, int64 [S], given those of each expert, [E].

    No other split into whole tokens leaves the busiest rank with fewer.

    >>> split_tokens([6, 4, 0], [0, 1, 0, 2], num_ranks=2).tolist()
    [1, 4, 5, 0]
    """
    given = as_loads(counts, "counts", ndim=1)
    tokens = given.astype(np.int64)
    if (tokens != given).any():
        raise ValueError("counts must be whole numbers of tokens")
    experts = as_placement(placement, "placement", len(tokens), num_ranks, ndim=1)
    slots_per_rank = len(experts) // num_ranks

    is_replicated = np.bincount(experts)[experts] > 1
    result = np.where(is_replicated, 0, tokens[experts])
    replica_slots = np.flatnonzero(is_replicated)
    # Replicas on one rank are interchangeable, so one of them takes that rank's share.
    slot_of: dict[int, dict[int, int]] = {}
    for slot, expert in zip(replica_slots.tolist(), experts[replica_slots].tolist(), strict=True):
        slot_of.setdefault(expert, {}).setdefault(slot // slots_per_rank, slot)

    flow = _Flow(result.reshape(num_ranks, -1).sum(axis=1).tolist(), int(tokens.sum()))
    pending = tokens.tolist()
    # Experts on the fewest ranks go first, so that fewer tokens have to be rerouted later.
    for expert in sorted(slot_of, key=lambda e: (len(slot_of[e]), -pending[e])):
        flow.assign(expert, list(slot_of[expert]), pending[expert])
    for rank, shares in enumerate(flow.shares):
        for expert, share in shares.items():
            result[slot_of[expert][rank]] = share
    return torch.from_numpy(result)


class _Flow:
    """Maximum flow from experts to ranks, under a load cap that rises only if no path is left."""

    def __init__(self, fixed_loads: list[int], total: int) -> None:
        self.loads = fixed_loads
        self.cap = max(-(-total // len(fixed_loads)), *fixed_loads)
        self.shares: list[dict[int, int]] = [{} for _ in fixed_loads]  # rank -> expert -> tokens
        self.holders: dict[int, list[int]] = {}

    def assign(self, expert: int, ranks: list[int], tokens: int) -> None:
        self.holders[expert] = ranks
        while tokens:
            for rank in sorted(ranks, key=self.loads.__getitem__):
                amount = min(tokens, self.cap - self.loads[rank])
                if not amount:
                    break
                self._add(rank, expert, amount)
                tokens -= amount
            if tokens:
                self._make_room(expert, tokens)

    def _make_room(self, expert: int, tokens: int) -> None:
        """Shift other experts' tokens off the full holders of `expert`, or else raise the cap."""
        came_from: dict[int, tuple[int, int] | None] = dict.fromkeys(self.holders[expert])
        queue, seen = deque(came_from), {expert}
        while queue:
            rank = queue.popleft()
            for other in self.shares[rank].keys() - seen:
                seen.add(other)
                for target in self.holders[other]:
                    if target not in came_from:
                        came_from[target] = (rank, other)
                        if self.loads[target] < self.cap:
                            return self._shift(came_from, target, tokens)
                        queue.append(target)
        # These ranks are full, and nothing that they hold can go elsewhere.
        self.cap += -(-tokens // len(came_from))

    def _shift(self, came_from: dict[int, tuple[int, int] | None], end: int, most: int) -> None:
        amount, path = min(most, self.cap - self.loads[end]), []
        while (step := came_from[end]) is not None:
            source, expert = step
            amount = min(amount, self.shares[source][expert])
            path.append((source, expert, end))
            end = source
        for source, expert, target in path:
            self._add(source, expert, -amount)
            self._add(target, expert, amount)

    def _add(self, rank: int, expert: int, amount: int) -> None:
        self.loads[rank] += amount
        if share := self.shares[rank].pop(expert, 0) + amount:
            self.shares[rank][expert] = share
