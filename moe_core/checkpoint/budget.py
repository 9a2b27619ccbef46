"""Divides a model's `expert_memory`, so that each layer holds the same fraction of its experts."""

import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from moe_contracts import MoEProblem
from moe_core.comm.ranks import Ranks
from moe_core.config import ModelConfig
from moe_core.config.memory import AUTO, budget_bytes, check_budget, checked_amount
from moe_core.layer import ConfigurableMoE
from moe_core.layer.build import unit_setup
from moe_core.layer.caching import Footprint, footprint
from moe_core.resolution.plan import LayerSpec, plan
from moe_core.resolution.resolve import winner_of
from moe_core.store import ExpertOrigin
from moe_core.store.sharding import width_span
from moe_core.store.slots import SlotTable
from moe_core.tensors import as_current, concrete_device, without_autocast

_Create = Callable[[ModelConfig, Sequence[tuple[ExpertOrigin, int]]], ConfigurableMoE]


class ModelBudget:
    """Building it is a collective, which raises if the budget is too small for the model."""

    def __init__(
        self,
        config: ModelConfig,
        layers: Sequence[tuple[int, MoEProblem, ExpertOrigin]],
        device: torch.device,
        reserved: int = 0,
        packed: Sequence[ConfigurableMoE] = (),
    ) -> None:
        """`layers` start with their index, and are in the order of their loading.

        `reserved` bytes of the device are free now, but will be needed. The `packed` layers have
        taken their share already.
        """
        self._config, self.amount = config, amount_of(config)
        self._left: int | None = None
        if self.amount is None or device.type == "meta":
            return
        ranks = Ranks(config.mapping, device := concrete_device(device))
        hosts = ranks.gather("sharing memory", socket.gethostname())
        self._neighbours = hosts.count(socket.gethostname())
        sharers = self._neighbours if device.type == "cpu" else 1
        budget = budget_bytes(self.amount, device, sharers, reserved)
        held = 0 if self.amount == AUTO else sum(map(_bytes_of, packed))
        with ranks.all_or_none("sharing memory"):
            self._sizes = [
                _footprint(i, problem, config, ranks, device) for i, problem, _ in layers
            ]
            least = held + sum(size.least for size in self._sizes)
            check_budget(budget, least, "its experts in every layer")
        self._left, self._origins = budget - held, [origin for _, _, origin in layers]

    def spend(self, create: _Create) -> ConfigurableMoE:
        """The next layer, from its config and the copies that this host has yet to write."""
        if self._left is None:
            return create(self._config, ())
        own, *shares = _shares(self._left, self._sizes)
        later = zip(self._origins[1:], self._sizes[1:], shares, strict=True)
        to_come = [(o, size.whole * self._neighbours) for o, size, n in later if n < size.whole]
        layer = create(replace(self._config, expert_memory=own), to_come)
        self._left -= _bytes_of(layer)
        del self._sizes[0], self._origins[0]
        return layer


def amount_of(config: ModelConfig) -> int | str | None:
    """`expert_memory` as bytes, "auto" or None."""
    given = config.expert_memory
    return None if given is None else checked_amount("expert_memory", given)


def _shares(left: int, sizes: Sequence[Footprint]) -> Iterator[int]:
    """Each layer gets its minimum. The rest is divided in proportion to what each still needs."""
    spare = left - sum(size.least for size in sizes)
    lacking = sum(size.whole - size.least for size in sizes)
    for each, least, whole in sizes:
        more = spare * (whole - least) // lacking if lacking else 0
        yield least + more
        # What is too little for one more slot goes to the later layers.
        spare -= min(more - more % each, whole - least)
        lacking -= whole - least


def _footprint(
    layer_idx: int, problem: MoEProblem, config: ModelConfig, ranks: Ranks, device: torch.device
) -> Footprint:
    mapping, balancer = config.mapping, config.moe_load_balancer
    spec = LayerSpec(
        problem=problem,
        config=config,
        span=width_span(problem, mapping.moe_tp_size, mapping.moe_tp_rank),
        layer_idx=layer_idx,
        reduce_results=True,
    )
    slots = SlotTable(balancer, layer_idx, problem.num_experts, mapping, device, ranks.group)
    _, report = plan(spec, slots.num_local_slots, device, {})
    setup = unit_setup(layer_idx, report, ranks, slots.slot_start, device)
    with as_current(device), without_autocast(device):
        return footprint(winner_of(report), setup)


def _bytes_of(layer: ConfigurableMoE) -> int:
    return sum(tensor.nbytes for tensor in layer.backend.weights.values())
