"""The modules that take the place of transformers' experts."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from moe_contracts import UnquantizedFormat
from moe_core.dialects.encoding import PLAIN
from moe_core.dialects.experts import FusedLayout, StoredExperts
from moe_core.dialects.stored import in_memory
from moe_core.layer import ConfigurableMoE
from moe_core.tensors import without_autocast

_IS_PACKED = (
    "has been packed by moe_core, so no LoRA adapter can target it, and nothing can shard, offload "
    "or replace it. Merge any adapter before moe_core.hf.convert, or pass pack=False"
)


class _PackedParameterError(AttributeError, ValueError):
    """An AttributeError, so that `hasattr` works."""


class PackedExperts(nn.Module):
    """Called as transformers' experts are, and saved under their names where that is exact."""

    def __init__(
        self, layer: ConfigurableMoE, parameter_names: Iterable[str], layout: FusedLayout
    ) -> None:
        super().__init__()
        self.layer = layer
        self.layout = layout
        # PEFT silently skips a missing target. These placeholders make it raise, in __getattr__.
        for name in parameter_names:
            marker = torch.empty(0, dtype=layer.dtype, device=layer.device)
            self._parameters[name] = nn.Parameter(marker, requires_grad=False)

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("_parameters", ()):
            raise _PackedParameterError(f"{name} {_IS_PACKED}")
        return super().__getattr__(name)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        for name, marker in self._parameters.items():
            if marker is None or marker.numel():  # as functional_call leaves it
                raise RuntimeError(f"{name} {_IS_PACKED}")
        return self.layer.forward_routed(hidden_states, top_k_index, top_k_weights)

    @property
    def is_intact(self) -> bool:
        return all(
            marker is not None and not marker.numel() for marker in self._parameters.values()
        )

    @property
    def why_not_savable(self) -> str | None:
        """Why transformers' own tensors cannot be given back, if they cannot."""
        if self.layer.model_config.mapping.tp_size > 1:
            return "this rank holds only a part of the experts"
        weight_format = self.layer.problem.weight_format
        is_plain = weight_format == UnquantizedFormat()
        return None if is_plain else f"the experts are packed as {weight_format.name}"

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> Any:
        destination = {} if destination is None else destination
        if self.why_not_savable:
            return self.layer.state_dict(destination=destination, prefix=f"{prefix}layer.")
        with without_autocast(self.layer.device):
            destination.update({prefix + name: t for name, t in self._original_tensors().items()})
        return destination

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        """Restate transformers' tensors under the keys of the layer, which loads them next."""
        given = {
            name: in_memory(prefix + name, state_dict.pop(prefix + name))
            for name in self._parameters
            if prefix + name in state_dict
        }
        if not given:
            return
        if reason := self.why_not_savable:
            raise ValueError(f"{prefix}{next(iter(given))} cannot be loaded: {reason}")
        problem, state = self.layer.problem, self.layer.state_dict()
        experts = StoredExperts(given, problem, self.layout, lambda *_: PLAIN, prefix.rstrip("."))
        for expert in range(problem.num_experts):
            tensors = experts.read(expert, problem.weight_format)
            state.update({f"{expert}.{key}": tensor for key, tensor in tensors.items()})
        state_dict.update({f"{prefix}layer.{key}": tensor for key, tensor in state.items()})

    def _original_tensors(self) -> dict[str, Tensor]:
        problem, state = self.layer.problem, self.layer.state_dict()
        is_gated, tensors = problem.activation.is_gated, {}
        first = ("gate_up_proj", ("w1", "w3")) if is_gated else ("up_proj", ("w1",))
        for name, projections in (first, ("down_proj", ("w2",))):
            for suffix in ("weight", "bias") if problem.bias else ("weight",):
                parts = [
                    torch.stack([state[f"{e}.{p}.{suffix}"] for e in range(problem.num_experts)])
                    for p in projections
                ]
                joined = torch.stack(parts, dim=2 if self.layout.interleaved else 1).flatten(1, 2)
                if suffix == "bias":
                    tensors[f"{name}_bias"] = joined
                else:
                    tensors[name] = joined.mT.contiguous() if self.layout.transposed else joined
        return tensors


class InputWeightedBlock(nn.Module):
    """Llama4's block. Transformers' own sends every token through every expert."""

    def __init__(self, router: nn.Module, experts: PackedExperts, shared_expert: nn.Module) -> None:
        super().__init__()
        self.experts = experts
        self.router = router
        self.shared_expert = shared_expert

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        _, logits = self.router(tokens)
        return self.experts.layer(tokens, logits) + self.shared_expert(tokens), logits
