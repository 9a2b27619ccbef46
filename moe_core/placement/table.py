"""One layer's map from experts to slots."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_core.config import Mapping, MoeLoadBalancerConfig


class SlotTable:
    """Slot j lives on expert-parallel rank j // L. An empty slot holds expert -1.

    7 experts on 3 ranks are placed as [0, 1, 2 | 3, 4, -1 | 5, 6, -1].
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
        if config is not None:
            raise ValueError("moe_load_balancer is not supported")
        ranks = mapping.moe_ep_size
        self.num_local_slots = -(-num_experts // ranks)
        self.slot_start = mapping.moe_ep_rank * self.num_local_slots
        self.placement: list[int] = []
        for share in torch.arange(num_experts, device="cpu").tensor_split(ranks):
            self.placement += share.tolist() + [-1] * (self.num_local_slots - len(share))
        self.is_identity = len(self.placement) == num_experts
        self.to(device)

    @property
    def local_experts(self) -> list[int]:
        return self.placement[self.slot_start : self.slot_start + self.num_local_slots]

    def to(self, device: torch.device) -> None:
        slots = [slot for slot, expert in enumerate(self.placement) if expert >= 0]
        self._slot_of_expert = torch.tensor([*slots, -1], dtype=torch.int32, device=device)

    def to_slots(self, expert_ids: Tensor) -> Tensor:
        """int32 ids in [-1, E) to global slots; -1 stays -1."""
        return expert_ids if self.is_identity else self._slot_of_expert[expert_ids]
