"""What every routing method shares. Shapes: T tokens, E experts, K experts per token."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_contracts import RoutingSpec
from moe_core.config.limits import MAX_EXPERTS, check_size

TensorSource = Tensor | Callable[[], Tensor]


@dataclass(frozen=True)
class _Borrowed:
    """Another module's parameter. Unlike a lambda, it follows that module through `deepcopy`."""

    parameter: Tensor

    def __call__(self) -> Tensor:
        return self.parameter


class BaseMoeRoutingMethod(nn.Module):
    """Turns router logits into expert ids and weights. Subclasses define `select`."""

    def __init__(self, top_k: int, output_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        check_size("top_k", top_k, MAX_EXPERTS)
        self.top_k = top_k
        self.output_dtype = output_dtype
        self._sources: dict[str, Callable[[], Tensor]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = cls.__dict__
        if "apply" in own:  # as TensorRT-LLM's methods are written
            cls.apply = _also_module_apply(own["apply"])  # type: ignore[method-assign]
        if "spec" not in own and ("apply" in own or "select" in own):
            # An inherited spec would let a kernel route as the parent class does.
            cls.spec = BaseMoeRoutingMethod.spec  # type: ignore[method-assign]

    @property
    def experts_per_token(self) -> int:
        return self.top_k

    def select(self, logits: Tensor, input_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        """Ids and weights [T, K] from fp32 logits [T, E], which it must not write to."""
        raise NotImplementedError(f"{type(self).__name__} must define select")

    def spec(self, device: torch.device) -> RoutingSpec | None:
        """This method as data that a unit may route from, if it can be put so."""
        return None

    def check_num_experts(self, num_experts: int) -> None:
        if self.top_k > num_experts:
            raise ValueError(f"top_k ({self.top_k}) exceeds the {num_experts} experts")

    def apply(self, router_logits: Any, input_ids: Tensor | None = None) -> Any:
        """int32 ids and their weights, both [..., K]. Given a function, it is `Module.apply`."""
        if callable(router_logits):
            return nn.Module.apply(self, router_logits)
        *leading, num_experts = router_logits.shape
        self.check_num_experts(num_experts)
        ids, weights = self.select(router_logits.reshape(-1, num_experts).float(), input_ids)
        if ids.dtype != torch.int32:
            ids = ids.long().clamp(-2, MAX_EXPERTS).int()  # a wild id must not wrap into range
        shape = (*leading, self.top_k)
        return ids.reshape(shape), weights.to(self.output_dtype).reshape(shape)

    def forward(self, router_logits: Tensor, input_ids: Tensor | None = None) -> Any:
        return self.apply(router_logits, input_ids)

    def hold(self, name: str, source: TensorSource | None) -> None:
        """Keep a tensor as this module's state. A parameter or a callable is read on each use."""
        if isinstance(source, nn.Parameter):
            source = _Borrowed(source)
        if source is None or isinstance(source, Tensor):
            is_float = source is not None and source.is_floating_point()
            self.register_buffer(name, source.detach().float() if is_float else source)
        else:
            self._sources[name] = source

    def held(self, name: str, device: torch.device) -> Tensor | None:
        tensor = self._sources[name]() if name in self._sources else self._buffers[name]
        if tensor is None:
            return None
        return tensor.to(device, torch.float32 if tensor.is_floating_point() else tensor.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # State follows the model to another device, but `.half()` must not round it.
        def move(tensor: Tensor) -> Tensor:
            device = fn(tensor.new_empty(0)).device
            return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)

        super()._apply(move, recurse)
        return self

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}"


def _also_module_apply(route: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(route)
    def apply(self: nn.Module, router_logits: Any, *args: Any, **kwargs: Any) -> Any:
        if callable(router_logits):
            return nn.Module.apply(self, router_logits)
        return route(self, router_logits, *args, **kwargs)

    return apply
