"""The settings of expert-parallel load balancing."""

import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated

from .files import FilePath, read_yaml
from .limits import MAX_LAYERS, MAX_SLOTS
from .schema import between, check_fields, errors_about, parse


@dataclass(frozen=True)
class MoeLoadBalancerConfig:
    """How many slots a layer has over all ranks, and what is in them at first.

    `initial_global_assignments` maps each layer's index to the expert of each slot.
    `layer_updates_per_iter` is how many layers a `MoeLoadBalancer` may move at once; with 0 it
    moves none unasked. `split_tokens` divides each batch among replicas by the ranks' loads.
    """

    num_slots: Annotated[int, between(1, MAX_SLOTS)]
    initial_global_assignments: Mapping[int, Sequence[int]] | None = field(default=None, hash=False)
    layer_updates_per_iter: Annotated[int, between(0, MAX_LAYERS)] = 0
    _: KW_ONLY
    split_tokens: bool = False

    def __post_init__(self) -> None:
        check_fields(self, skip=["initial_global_assignments"])  # arrays are taken too
        if self.initial_global_assignments is not None:
            _check_distinct_layers(self.initial_global_assignments)
            assignments = {
                int(layer): checked_assignment(layer, experts, self.num_slots)
                for layer, experts in self.initial_global_assignments.items()
            }
            object.__setattr__(self, "initial_global_assignments", assignments)

    @classmethod
    def from_yaml(cls, path: FilePath) -> "MoeLoadBalancerConfig":
        return read_balancer(read_yaml(path), path)


def read_balancer(data: object, source: FilePath) -> MoeLoadBalancerConfig:
    """From parsed YAML or a caller's dict. `source` names it in errors."""
    if not isinstance(data, dict):
        raise ValueError(f"{source} holds no settings, such as `num_slots: 36`")
    # Some TensorRT-LLM planners write ep_size. It is ignored, since the Mapping sets it.
    data = {key: value for key, value in data.items() if key != "ep_size"}
    with errors_about(source):
        if isinstance(assignments := data.get("initial_global_assignments"), dict):
            _check_distinct_layers(assignments)
        config: MoeLoadBalancerConfig = parse("", data, MoeLoadBalancerConfig)
    return config


def _check_distinct_layers(layers: Iterable[object]) -> None:
    """3, "3" and "03" are one layer."""
    names = Counter(str(layer).strip().lstrip("0") or "0" for layer in layers)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"initial_global_assignments names layer {repeated[0]} twice")


def checked_assignment(
    layer: int, given: Sequence[int], num_slots: int, num_experts: int | None = None
) -> list[int]:
    """One layer's experts by slot. Without `num_experts`, the highest id is taken as the last."""
    try:
        experts = [operator.index(expert) for expert in given]
    except TypeError:
        raise ValueError(f"layer {layer}: the placement must be a list of expert ids") from None
    if len(experts) != num_slots:
        raise ValueError(f"layer {layer} lists {len(experts)} slots, but num_slots is {num_slots}")
    limit = num_experts or num_slots
    for slot, expert in enumerate(experts):
        if not 0 <= expert < limit:
            raise ValueError(f"layer {layer}, slot {slot}: there is no expert {expert}")
    if absent := sorted(set(range(num_experts or max(experts))) - set(experts)):
        names = ", ".join(map(str, absent[:8])) + (", ..." if len(absent) > 8 else "")
        raise ValueError(f"layer {layer} has no slot for expert {names}")
    return experts
