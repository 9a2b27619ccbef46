"""What the peers share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from moe_contracts import MoEProblem, SwigluActivation, SwigluBiasActivation, UnquantizedFormat

from ...config.dtypes import dtype_name
from ..candidate import Batch, Call, Candidate, CannotRunError
from ..weights import ExpertWeights

GPT_OSS_ACTIVATION = SwigluBiasActivation(1.702, 1.0, clamp=7.0)


@dataclass(frozen=True, kw_only=True, eq=False)
class PeerInput:
    """The unquantized experts that peers are built from."""

    weights: ExpertWeights
    layers: tuple[int, ...]
    device: torch.device
    max_tokens: int  # in one call
    vllm_library: Path | None = None
    ggml_library: Path | None = None
    kt_library: Path | None = None
    quantized: dict[str, ExpertWeights] = field(default_factory=dict)  # shared among peers
    _kept: dict[tuple[int, tuple[str, ...]], Tensor] = field(default_factory=dict)

    @property
    def problem(self) -> MoEProblem:
        return self.weights.problem

    def stack(self, layer: int, *keys: str) -> Tensor:
        """A new [E, ...] tensor: each expert's `keys`, joined along their rows."""
        problem = self.problem
        if problem.weight_format != UnquantizedFormat():
            raise ValueError(f"{problem.weight_format.name} weights cannot be stacked")
        shape = problem.canonical_specs(problem.intermediate_size)[keys[0]].shape
        stack = torch.empty(
            problem.num_experts, len(keys), *shape, dtype=problem.dtype, device=self.device
        )
        for expert in range(problem.num_experts):
            tensors = self.weights.canonical(layer, expert)
            for index, key in enumerate(keys):
                stack[expert, index].copy_(tensors[key])
        return stack.flatten(1, 2)

    def shared_stack(self, layer: int, *keys: str) -> Tensor:
        """The same, made once for all peers that read it as it is."""
        if (layer, keys) not in self._kept:
            self._kept[layer, keys] = self.stack(layer, *keys)
        return self._kept[layer, keys]

    def is_gpt_oss(self) -> bool:
        """Tell apart the two kinds of expert that peers are set up for, and refuse the rest."""
        kind = (self.problem.activation, self.problem.bias)
        is_known = kind in ((SwigluActivation(), False), (GPT_OSS_ACTIVATION, True))
        if not is_known or self.problem.apply_router_weight_on_input:
            raise CannotRunError("peers are set up for SwiGLU without biases and for gpt-oss only")
        return self.problem.bias

    def require_device(self, device_type: str) -> None:
        if self.device.type != device_type:
            raise CannotRunError(f"it runs on {device_type} only")

    def peer(self, name: str, bind: Callable[[Batch], Call]) -> "Peer":
        """A peer on these weights as they are, which binds each batch on its own."""
        return Peer(
            name=name,
            weights=self.weights,
            format_label=dtype_name(self.problem.dtype),
            bind=lambda batches: [bind(batch) for batch in batches],
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Peer(Candidate):
    bind: Callable[[Sequence[Batch]], list[Call]]

    def prepare(self, batches: Sequence[Batch]) -> list[Call]:
        return self.bind(batches)


def interleave(gate_then_up: Tensor) -> Tensor:
    """[E, 2I, ...] with the gate's rows first -> gate and up rows in turn."""
    return torch.stack(gate_then_up.chunk(2, dim=1), dim=2).flatten(1, 2)
