"""Bringing one layer's experts to their new slots: staged first, and then written in place."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_core.layer import ConfigurableMoE, store_of
from moe_core.tensors import bytes_per_slot

from .channel import Channel, Message


class Transfer(NamedTuple):
    expert: int
    source_slot: int
    target_rank: int


def plan_transfers(
    old: Sequence[int], new: Sequence[int], slots_per_rank: int, ranks_per_node: int
) -> list[Transfer]:
    """One transfer for each expert that a rank must write into a slot.

    The source is the nearest holder, and among those the one that has sent least.

    >>> [tuple(t) for t in plan_transfers([0, 1, 2, 0], [1, 2, 2, 0], 2, 8)]
    [(1, 1, 0), (2, 2, 0)]
    """
    holders = defaultdict(list)
    for slot, expert in enumerate(old):
        holders[expert].append(slot)
    sent: Counter[int] = Counter()

    def cost(slot: int, target: int) -> tuple[bool, bool, int]:
        rank = slot // slots_per_rank
        return rank != target, rank // ranks_per_node != target // ranks_per_node, sent[rank]

    transfers = []
    needs = ((e, slot // slots_per_rank) for slot, e in enumerate(new) if e != old[slot])
    for expert, target in dict.fromkeys(needs):
        source = min((cost(slot, target), slot) for slot in holders[expert])[1]
        sent[source // slots_per_rank] += source // slots_per_rank != target
        transfers.append(Transfer(expert, source, target))
    return transfers


class Snapshot:
    """A layer as it was when a round began. The background thread reads only this."""

    def __init__(self, layer: ConfigurableMoE) -> None:
        self.layer, self.store = layer, store_of(layer)
        self.version, self.placement = self.store.guard.read(
            lambda: (self.store.version, self.store.slots.placement)
        )
        self.weights, self.device = self.store.slot_tensors, self.store.unit.setup.device
        self.mapping = layer.model_config.mapping
        self.num_experts = layer.problem.num_experts

    @property
    def is_stale(self) -> bool:
        return store_of(self.layer) is not self.store or self.store.version != self.version


class Move:
    """One layer's way to a new placement. Nothing that the layer reads changes until `commit`."""

    def __init__(self, snapshot: Snapshot, placement: list[int], channel: Channel) -> None:
        """Allocates the staging memory: only the experts that this rank writes."""
        snapshot.store.check_movable()
        self.snapshot, self.placement = snapshot, placement
        self._channel, self._carrier = channel, channel.carrier(snapshot.device)
        mapping = snapshot.mapping
        self._width = len(placement) // mapping.moe_ep_size
        self._rank = mapping.moe_ep_rank
        self._transfers = plan_transfers(
            snapshot.placement, placement, self._width, mapping.gpus_per_node
        )
        self._staged: dict[int, dict[str, Tensor]] = {
            transfer.expert: {
                name: torch.empty(tensor.shape[1:], dtype=tensor.dtype, device=self._carrier)
                for name, tensor in snapshot.weights.items()
            }
            for transfer in self._transfers
            if transfer.target_rank == self._rank
        }
        remote = [t for t in self._transfers if t.source_slot // self._width != t.target_rank]
        self.experts_moved = len(remote)
        expert_bytes = bytes_per_slot(snapshot.weights)
        self.bytes_received = expert_bytes * sum(t.target_rank == self._rank for t in remote)

    def stage(self) -> None:
        if self.experts_moved:
            self._channel.connect(self._carrier)
        self._channel.exchange(self._messages())

    def commit(self) -> None:
        self.snapshot.store.place(self.placement, self._staged)

    def _messages(self) -> Iterator[Message]:
        mapping = self.snapshot.mapping
        # Under tensor parallelism, ranks trade with those that hold the same shard.
        first_peer = mapping.moe_tp_rank * mapping.moe_ep_size
        for expert, source_slot, target in self._transfers:
            source, slot = divmod(source_slot, self._width)
            for name, stored in self.snapshot.weights.items():
                if source == target == self._rank:
                    self._staged[expert][name].copy_(stored[slot])
                elif source == self._rank:
                    yield Message(
                        first_peer + target, stored[slot].to(self._carrier), outgoing=True
                    )
                elif target == self._rank:
                    yield Message(first_peer + source, self._staged[expert][name], outgoing=False)
