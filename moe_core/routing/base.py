"""What every routing method shares. Shapes: T tokens, E experts, K experts per token."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_contracts import RoutingSpec
from moe_core.config.limits import MAX_EXPERTS, check_size
from moe_core.tensors import is_shared, moved_like, plain

TensorSource = Tensor | Callable[[], Tensor]


class BaseMoeRoutingMethod(nn.Module):
    """Turns router logits into expert ids and weights. Subclasses define `select`."""

    def __init__(self, top_k: int, output_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        check_size("top_k", top_k, MAX_EXPERTS)
        self.top_k = top_k
        self.output_dtype = output_dtype
        self._sources: dict[str, Callable[[], Tensor]] = {}
        self._held: set[str] = set()
        self._writable: set[str] = set()  # which of those a load may overwrite in place
        self._pinned: dict[tuple[str, torch.device], Tensor] = {}  # host tensors, for each GPU

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)

        def definer(*names: str) -> type:
            return next(base for base in cls.__mro__ if vars(base).keys() & names)

        if "_spec" not in vars(definer("apply", "select", "_spec")):
            # An inherited spec would let a kernel route as the parent class does.
            cls._spec = BaseMoeRoutingMethod._spec  # type: ignore[method-assign]
        if definer("apply") is not BaseMoeRoutingMethod:  # as TensorRT-LLM's methods are written
            cls.apply = _also_module_apply(cls.apply)  # type: ignore[method-assign]

    @property
    def experts_per_token(self) -> int:
        return self.top_k

    def select(self, logits: Tensor, input_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        """Ids and weights [T, K] from fp32 logits [T, E], which it must not write to."""
        raise NotImplementedError(f"{type(self).__name__} must define select")

    def _spec(self, device: torch.device) -> RoutingSpec | None:
        return None

    def _check_num_experts(self, num_experts: int) -> None:
        if self.top_k > num_experts:
            raise ValueError(f"top_k ({self.top_k}) exceeds the {num_experts} experts")

    def apply(self, router_logits: Any, input_ids: Tensor | None = None) -> Any:
        """int32 ids and their weights, both [..., K]. Given a function, it is `Module.apply`."""
        if callable(router_logits):
            return nn.Module.apply(self, router_logits)
        *leading, num_experts = router_logits.shape
        self._check_num_experts(num_experts)
        ids, weights = self.select(router_logits.reshape(-1, num_experts).float(), input_ids)
        if ids.dtype != torch.int32:
            ids = ids.long().clamp(-2, MAX_EXPERTS).int()  # a wild id must not wrap into range
        shape = (*leading, self.top_k)
        return ids.reshape(shape), weights.to(self.output_dtype).reshape(shape)

    def forward(self, router_logits: Tensor, input_ids: Tensor | None = None) -> Any:
        return self.apply(router_logits, input_ids)

    def hold(self, name: str, source: TensorSource | None) -> None:
        """Keep a tensor, uncopied, as state that is saved and never cast; or keep a callable."""
        if source is not None and not isinstance(source, Tensor):
            if not callable(source):
                raise TypeError(
                    f"{name} must be a tensor or a callable, got {type(source).__name__}"
                )
            self._sources[name] = source
            return
        self.register_buffer(name, source)
        if source is not None:
            self._held.add(name)
        if isinstance(source, nn.Parameter):  # it stays tied to its owner, as parameters do
            self._writable.add(name)

    def held(self, name: str, device: torch.device) -> Tensor | None:
        """The present value, in fp32 if it is floating point."""
        tensor: Tensor | None
        tensor = self._sources[name]() if name in self._sources else getattr(self, name)
        if tensor is None:
            return None
        if tensor.is_meta:
            raise RuntimeError(
                f"{name} was made on the meta device and has no values: load a state dict that "
                "has it, or give it as a callable"
            )
        tensor, dtype = plain(tensor), _state_dtype(tensor)
        if device.type == "cuda" and tensor.is_cpu and not torch.compiler.is_compiling():
            return self._upload(name, tensor.to(dtype), device)
        return tensor.to(device, dtype)

    def _upload(self, name: str, tensor: Tensor, device: torch.device) -> Tensor:
        """From pinned memory, so that the host does not wait, and a graph can capture the copy."""
        if tensor.requires_grad and torch.is_grad_enabled():
            return tensor.pin_memory().to(device, non_blocking=True)
        pinned = self._pinned.get((name, device))
        if pinned is None or (pinned.shape, pinned.dtype) != (tensor.shape, tensor.dtype):
            with torch.inference_mode(False):
                pinned = self._pinned[name, device] = tensor.detach().clone().pin_memory()
        elif not torch.equal(pinned, tensor):
            torch.cuda.synchronize(device)  # earlier calls may not have read the old values yet
            pinned.copy_(tensor)
        return pinned.to(device, non_blocking=True)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_pinned": {}}  # a copy would not be pinned

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # State follows the model to another device, but `.half()` must not round it.
        held = [getattr(self, name) for name in self._held]

        def move(tensor: Tensor) -> Tensor:
            is_held = any(tensor is other for other in held)
            if is_held and tensor.is_meta:  # empty memory would pass for a bias, and route wrongly
                return tensor
            moved = moved_like(tensor, fn)
            if is_held and isinstance(tensor, nn.Parameter) and not moved.is_meta:
                tensor.data = moved.data
                return tensor
            return moved

        if is_shared(fn(torch.empty(1, device="cpu"))):  # other processes must see later loads
            for name in self._held - self._writable:
                self._own(name, getattr(self, name).device)
        super()._apply(move, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (prefix + name for name in self._held):  # safetensors refuses shared memory
            destination[key] = destination[key].to(_state_dtype(destination[key]), copy=True)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in self._held:
            own, given = getattr(self, name), state_dict.get(prefix + name)
            is_writable = name in self._writable and not (own.is_meta or own.is_inference())
            if given is not None and given.shape == own.shape and not is_writable:
                self._own(name, given.device if own.is_meta else own.device)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _own(self, name: str, device: torch.device) -> None:
        """Copy a held tensor before writing to it: it is the caller's, and layers may share it."""
        held = getattr(self, name)
        with torch.inference_mode(False):
            own = torch.empty(held.shape, dtype=_state_dtype(held), device=device)
            self._buffers[name] = own if held.is_meta else own.copy_(held.detach())
        self._writable.add(name)

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}"


def spec_of(method: BaseMoeRoutingMethod, device: torch.device) -> RoutingSpec | None:
    """The method as data that a unit may route from, if it can be put so."""
    return method._spec(device)


def check_num_experts(method: BaseMoeRoutingMethod, num_experts: int) -> None:
    method._check_num_experts(num_experts)


def settings_of(method: BaseMoeRoutingMethod) -> dict[str, object]:
    """What ranks compare. The values of tensors are left out: they may not be loaded yet."""
    return {
        "class": type(method).__name__,
        "tensors": sorted({*method._held, *method._sources}),
        **{
            name: str(value)
            for name, value in vars(method).items()
            if isinstance(value, bool | int | float | str | torch.dtype)
            and name != "training"
            and not name.startswith("_")
        },
    }


def tensors_of(method: BaseMoeRoutingMethod) -> list[Tensor]:
    """Every tensor that the method is known to use: its parameters, and all that it holds."""
    sources = (source() for source in method._sources.values())
    return [t for t in (*method.parameters(), *method.buffers(), *sources) if t is not None]


def _state_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype


def _also_module_apply(route: Callable[..., Any]) -> Callable[..., Any]:
    *leading, last = inspect.signature(route).parameters.values()
    takes_logits_only = len(leading) == 1 and last.kind is not last.VAR_POSITIONAL

    @functools.wraps(route)
    def apply(self: nn.Module, router_logits: Any, *args: Any, **kwargs: Any) -> Any:
        if callable(router_logits):
            return nn.Module.apply(self, router_logits)
        if takes_logits_only:  # the layer passes input_ids to every method
            return route(self, router_logits)
        return route(self, router_logits, *args, **kwargs)

    return apply
