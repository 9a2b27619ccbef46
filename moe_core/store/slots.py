"""One layer's map from experts to slots, and its count of each expert's tokens.

Shapes: T tokens, K experts per token, E experts, S slots, L slots on one rank.
"""

import copy
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_core.config import Mapping, MoeLoadBalancerConfig
from moe_core.placement.initial import initial_placement
from moe_core.placement.split import split_tokens
from moe_core.row_ops import TORCH_ROW_OPS, RowOps


class SlotTable:
    """Slot j lives on expert-parallel rank j // L.

    The tensors are only ever written in place, so a captured graph sees each new placement. Those
    indexed by expert have E + 1 entries: entry 0 is for the id -1, and entry e + 1 for expert e.
    """

    def __init__(
        self,
        config: MoeLoadBalancerConfig | None,
        layer_idx: int,
        num_experts: int,
        mapping: Mapping,
        device: torch.device,
        group: ProcessGroup | None,
    ) -> None:
        self._num_experts, self._num_ranks = num_experts, mapping.moe_ep_size
        self.placement = initial_placement(config, layer_idx, num_experts, self._num_ranks)
        self.num_local_slots = len(self.placement) // self._num_ranks
        self.slot_start = mapping.moe_ep_rank * self.num_local_slots
        self.counting = config is not None
        self.is_identity = config is None and len(self.placement) == num_experts
        self.syncs_host = bool(config and config.split_tokens and config.num_slots > num_experts)
        # Ranks that see the same tokens must pick the same replicas, so only others take turns.
        self._dp_group = group if mapping.dp_size > 1 else None
        self._dp_rank = mapping.tp_rank if mapping.dp_size > 1 else 0
        self.lookup_is_collective = self.syncs_host and self._dp_group is not None
        self._allocate(device)

    @property
    def local_experts(self) -> list[int]:
        return self.placement[self.slot_start : self.slot_start + self.num_local_slots]

    def on(self, device: torch.device) -> "SlotTable":
        """A table like this one, without the counts that have not been taken yet."""
        table = copy.copy(self)
        table._allocate(device)
        return table

    def _allocate(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._slots, self._first, self._replicas = (t.to(device) for t in self._tables())
            self._counts = torch.zeros(self._num_experts + 1, dtype=torch.int64, device=device)

    def place(self, placement: Sequence[int]) -> None:
        """Switch to a checked placement, whose weights are in their slots."""
        self.placement = list(placement)
        for own, new in zip(
            (self._slots, self._first, self._replicas), self._tables(), strict=True
        ):
            own.copy_(new, non_blocking=True)  # or the host would wait for the weights' transfer

    def take_counts(self) -> Tensor:
        """Each expert's tokens since the last call, int64 [E], on the layer's device."""
        counts = self._counts[1:].clone()
        self._counts.zero_()
        return counts

    def to_slots(
        self, expert_ids: Tensor, ops: RowOps = TORCH_ROW_OPS, is_counted: bool = True
    ) -> Tensor:
        """Count int32 [T, K] ids in [-1, E), and turn them into global slots; -1 stays -1."""
        if self.is_identity and not self.counting:
            return expert_ids
        if not (self.syncs_host and is_counted):
            table = self._slots, self._first, self._replicas
            counts = self._counts if self.counting and is_counted else None
            return ops.deal_slots(expert_ids, table, counts, self._dp_rank)
        entries, order = (expert_ids.view(-1) + 1).sort(stable=True)
        slots = self._split_by_load(entries)
        return torch.empty_like(slots).index_copy_(0, order, slots).view_as(expert_ids)

    def _split_by_load(self, entries: Tensor) -> Tensor:
        """Slots for sorted entries: this rank's part of what `split_tokens` gives for all."""
        own = entries.bincount(minlength=self._num_experts + 1)
        if self.counting:
            self._counts += own
        by_rank = own.new_empty(self._dp_group.size() if self._dp_group else 1, len(own))
        if self._dp_group:
            dist.all_gather(list(by_rank), own, group=self._dp_group)
        else:
            by_rank[0] = own
        by_rank, slots = by_rank.cpu(), self._slots.cpu()
        totals = by_rank.sum(dim=0)
        quotas = split_tokens(totals[1:], self.placement, self._num_ranks)
        quotas = torch.cat([totals[:1], quotas[slots[1:]]])
        # Line up all ranks' tokens by expert and then by rank. Each slot takes the next stretch.
        own_start = totals.cumsum(0) - by_rank[self._dp_rank :].sum(dim=0)
        stretch = torch.stack([own_start, own_start + by_rank[self._dp_rank]])
        start, stop = stretch.repeat_interleave(self._replicas.cpu(), dim=1)
        ends = quotas.cumsum(0)
        shares = (ends.minimum(stop) - (ends - quotas).maximum(start)).clamp(min=0)
        return slots.repeat_interleave(shares).to(entries.device)

    def _tables(self) -> tuple[Tensor, Tensor, Tensor]:
        """-1 and then the slots, grouped by expert; where each group starts; and its length."""
        experts = torch.tensor(self.placement, device="cpu")
        slots = experts.argsort(stable=True)[self.placement.count(-1) :]
        replicas = torch.cat([slots.new_ones(1), experts[slots].bincount()])
        slots = torch.cat([slots.new_full((1,), -1), slots])
        return slots.int(), (replicas.cumsum(0) - replicas).int(), replicas.int()
