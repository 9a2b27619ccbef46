"""The settings of expert-parallel load balancing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .files import FilePath, read_yaml, validate
from .limits import MAX_LAYERS, MAX_SLOTS, check_size


@dataclass(frozen=True)
class MoeLoadBalancerConfig:
    num_slots: int
    initial_global_assignments: Mapping[int, Sequence[int]] | None = None
    layer_updates_per_iter: int = 0

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    def __post_init__(self) -> None:
        check_size("num_slots", self.num_slots, MAX_SLOTS)
        check_size("layer_updates_per_iter", self.layer_updates_per_iter, MAX_LAYERS, least=0)

    @classmethod
    def from_dict(cls, data: object, source: FilePath) -> "MoeLoadBalancerConfig":
        return validate(cls, data, source)

    @classmethod
    def from_yaml(cls, path: FilePath) -> "MoeLoadBalancerConfig":
        return cls.from_dict(read_yaml(path), path)
