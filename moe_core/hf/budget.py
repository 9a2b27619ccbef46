"""Shares a model's `expert_memory` among its layers, so that each holds a like part of its own."""

import math
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from moe_contracts import MoEProblem
from moe_core.comm.ranks import Ranks
from moe_core.config import ModelConfig
from moe_core.config.memory import budget_bytes
from moe_core.layer import ConfigurableMoE


class ModelBudget:
    """Building it is a collective. `problems` are the layers', in the order of their loading."""

    def __init__(
        self,
        config: ModelConfig,
        problems: Sequence[MoEProblem],
        device: torch.device,
        reserved: int = 0,
    ) -> None:
        """`reserved` bytes of the device are free now, but will be needed."""
        self._config, self._sizes = config, [*map(_bytes_of, problems)]
        self._left: int | None = None
        if config.expert_memory is not None:
            hosts = Ranks(config.mapping, device).gather("sharing memory", socket.gethostname())
            neighbours = hosts.count(socket.gethostname())
            sharers = neighbours if device.type == "cpu" else 1
            self._left = budget_bytes(config.expert_memory, device, sharers, reserved)
            self._share_of_host = neighbours / len(hosts)

    def spend(self, create: Callable[[ModelConfig, int], ConfigurableMoE]) -> ConfigurableMoE:
        """The next layer, from its config and the bytes that this host has yet to load."""
        if self._left is None:
            return create(self._config, 0)
        own, *later = self._sizes
        config = replace(self._config, expert_memory=self._left * own // sum(self._sizes))
        layer = create(config, int(sum(later) * self._share_of_host))
        # What is too little for one more slot goes to the later layers.
        self._left -= sum(tensor.nbytes for tensor in layer.backend.weights.values())
        self._sizes = later
        return layer


def _bytes_of(problem: MoEProblem) -> int:
    specs = problem.canonical_specs(problem.intermediate_size).values()
    return problem.num_experts * sum(math.prod(s.shape) * s.dtype.itemsize for s in specs)
