"""What a balancer has seen and done, as data."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class LayerBalance:
    model: int  # its position among the balancer's models
    layer_idx: int
    expert_loads: list[float]  # tokens of all ranks, over the decaying window
    rank_loads: list[float]  # those, split evenly over the present replicas
    balance: float  # mean rank load / highest rank load


@dataclass(frozen=True, kw_only=True)
class BalancerReport:
    layers: list[LayerBalance]
    steps: int
    layer_updates: int
    experts_moved: int  # from one rank to another
    bytes_moved: int  # summed over the ranks
    failed_rounds: int
    background_seconds: float  # planning and staging, on the slowest rank
    blocking_seconds: float  # inside the balancer's own calls, on the slowest rank

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
