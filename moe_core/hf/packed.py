"""The modules that take the place of transformers' experts."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from moe_contracts import MoEProblem, UnquantizedFormat
from moe_core.dialects.encoding import PLAIN
from moe_core.dialects.experts import FusedLayout, StoredExperts
from moe_core.dialects.stored import in_memory
from moe_core.layer import ConfigurableMoE
from moe_core.layer.module import forward_with_own_adapters
from moe_core.runtime.gradients import without_derivative
from moe_core.store.adapters import Adapter
from moe_core.tensors import without_autocast

from .plugin import run_with_norm, uses_interface
from .routers import is_idle_hook

_IS_PACKED = (
    "has been packed by moe_core, so nothing can read, shard, offload or replace it. PEFT's LoRA "
    "can target it; for anything else, use moe_core.hf.convert with pack=False"
)
_IS_FROZEN = (
    "packed experts cannot be trained: call requires_grad_(False) on them, and use LoRA. To train "
    'their own weights, load with from_pretrained(..., experts_implementation="moe_core")'
)


class _PackedParameterError(AttributeError, ValueError):
    """An AttributeError, so that `hasattr` works."""


class PackedExperts(nn.Module):
    """Called as transformers' experts are, and saved under their names where that is exact."""

    def __init__(self, layer: ConfigurableMoE, original: nn.Module, layout: FusedLayout) -> None:
        super().__init__()
        self.layer = layer
        self.layout = layout
        self.model_budget: int | str | None = None  # the layer's own config has only its share
        self.is_tied = False  # it stands in several places of the model
        self._norm = None
        if uses_interface(original) and original.has_post_expert_norm:
            # The original's method will run on this module, so it gets what that may read.
            self._norm = cast(Any, type(original))._apply_post_expert_norm
            self._modules.update(original._modules)
            self._buffers.update(original._buffers)
            settings = vars(original).items()
            vars(self).update({k: v for k, v in settings if not k.startswith(("_", "has_"))})
        # By this PEFT tells a parameter's inputs from its outputs.
        self.is_transposed = uses_interface(original) and bool(original.is_transposed)
        # PEFT finds its targets by these placeholders. Any other tool raises, in __getattr__.
        for name, _ in original.named_parameters(recurse=False):
            marker = torch.empty(0, dtype=layer.dtype, device=layer.device)
            self._parameters[name] = nn.Parameter(marker, requires_grad=False)

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("_parameters", ()):
            raise _PackedParameterError(f"{name} {_IS_PACKED}")
        return super().__getattr__(name)

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        adapters: Sequence[Adapter] = (),
        adapter_ids: Tensor | None = None,
    ) -> Tensor:
        for name, marker in self._parameters.items():
            if marker is None or marker.numel():  # as functional_call leaves it
                raise RuntimeError(f"{name} {_IS_PACKED}")
        # PEFT's prepare_model_for_kbit_training makes all else fp32.
        x = (
            hidden_states
            if hidden_states.dtype is self.layer.dtype
            else hidden_states.to(self.layer.dtype)
        )
        routed = x, top_k_index, top_k_weights
        if self._norm is not None and adapter_ids is not None:  # each route is then a token
            adapter_ids = adapter_ids.repeat_interleave(top_k_index.shape[1])
        run: Callable[..., Tensor] = self.layer.forward_routed
        if adapters:
            run = partial(forward_with_own_adapters, self.layer, adapters, adapter_ids)
        if x is not hidden_states:
            run = partial(run, output_dtype=hidden_states.dtype)
        if self._norm is None:
            y = run(*routed)
        else:
            y = run_with_norm(run, partial(self._norm, self), *routed).to(hidden_states.dtype)
        if torch.is_grad_enabled() and (
            markers := [t for t in self._parameters.values() if t is not None and t.requires_grad]
        ):
            y = y + without_derivative(y.new_zeros(()), markers, _IS_FROZEN)
        return y

    @property
    def num_parameters(self) -> int:
        """Of the module that this one replaced."""
        problem = self.layer.problem
        sizes = problem.projections(problem.intermediate_size).values()
        return problem.num_experts * sum(n * (k + problem.bias) for n, k in sizes)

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
        for name, child in self.named_children():
            if child is not self.layer or self.why_not_savable:
                own = f"{prefix}{name}."
                child.state_dict(destination=destination, prefix=own, keep_vars=keep_vars)
        if not self.why_not_savable:
            state = self.layer.state_dict()

            def read(expert: int) -> dict[str, Tensor]:
                return {key: state[f"{expert}.{key}"] for key in keys}

            problem = self.layer.problem
            keys = problem.canonical_specs(problem.intermediate_size)
            with without_autocast(self.layer.device):
                fused = fused_tensors(problem, self.layout, read)
            destination.update({prefix + name: tensor for name, tensor in fused.items()})
        return destination

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Restate transformers' tensors under the keys of the layer, which loads them next."""
        unexpected_keys, known = rest[3], {*self._parameters, *self._modules, *self._buffers}
        local = (key.removeprefix(prefix) for key in state_dict if key.startswith(prefix))
        unexpected_keys += [prefix + key for key in local if key.partition(".")[0] not in known]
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


def fused_tensors(
    problem: MoEProblem, layout: FusedLayout, read: Callable[[int], Mapping[str, Tensor]]
) -> dict[str, Tensor]:
    """transformers' own parameters, from each unquantized expert's canonical tensors."""
    experts, tensors = [read(expert) for expert in range(problem.num_experts)], {}
    first = ("gate_up_proj", ("w1", "w3")) if problem.activation.is_gated else ("up_proj", ("w1",))
    for name, projections in (first, ("down_proj", ("w2",))):
        for suffix in ("weight", "bias") if problem.bias else ("weight",):
            parts = [torch.stack([one[f"{p}.{suffix}"] for one in experts]) for p in projections]
            joined = torch.stack(parts, dim=2 if layout.interleaved else 1).flatten(1, 2)
            if suffix == "bias":
                tensors[f"{name}_bias"] = joined
            else:
                tensors[name] = joined.mT.contiguous() if layout.transposed else joined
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
        router: Any = self.router
        scores, logits = router(tokens)
        top_k = router.top_k
        if len(tokens) and _may_choose_more(router):
            top_k = max(top_k, int(scores.count_nonzero(dim=1).max()))
        ids = scores.abs().topk(top_k, dim=1).indices
        weights = scores.gather(1, ids)
        routed = self.experts(tokens, ids.masked_fill(weights == 0, -1), weights)
        return routed + self.shared_expert(tokens), logits


def _may_choose_more(router: nn.Module) -> bool:
    """Counting the chosen experts waits for the device, so it is done only under a user's edit."""
    hooks = router._forward_hooks.values()
    return "forward" in router.__dict__ or not all(is_idle_hook(hook) for hook in hooks)
