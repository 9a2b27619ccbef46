"""Recording the routing of a real run, and replaying it in a model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from moe_contracts import MoEProblem

from ..config.files import FilePath, check_format, write_whole
from ..eplb.layers import layers_of
from ..layer import ConfigurableMoE

_FORMAT = "moe-core routing"
_VERSION = "1"

_Routing = tuple[Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class LayerTrace:
    """One layer's calls, end to end."""

    num_experts: int
    ids: Tensor  # int32 [tokens, K], logical expert ids
    weights: Tensor  # fp32 [tokens, K]
    call_sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        if self.ids.dtype != torch.int32 or self.weights.dtype != torch.float32:
            raise ValueError("ids must be int32 and weights float32")
        if self.ids.ndim != 2 or self.ids.shape != self.weights.shape:
            raise ValueError("ids and weights must both be [tokens, top_k]")
        if sum(self.call_sizes) != len(self.ids) or min(self.call_sizes, default=0) < 0:
            raise ValueError(f"the call sizes do not add up to the {len(self.ids)} tokens")
        if ((self.ids < -1) | (self.ids >= self.num_experts)).any():
            raise ValueError(f"an id lies outside the {self.num_experts} experts")


@dataclass(frozen=True)
class RoutingTrace:
    """The routing of each layer, by `layer_idx`."""

    layers: dict[int, LayerTrace] = field(default_factory=dict)

    def save(self, path: FilePath) -> None:
        tensors: dict[str, Tensor] = {}
        for index, layer in self.layers.items():
            tensors |= {
                f"{index}.ids": layer.ids.clone(),  # layers may share a tensor
                f"{index}.weights": layer.weights.clone(),
                f"{index}.call_sizes": torch.tensor(layer.call_sizes, dtype=torch.int64),
                f"{index}.num_experts": torch.tensor(layer.num_experts),
            }
        write_whole(path, save(tensors, metadata={"format": _FORMAT, "version": _VERSION}))

    @classmethod
    def load(cls, path: FilePath) -> "RoutingTrace":
        try:
            with safe_open(path, "pt") as file:
                check_format("it", file.metadata() or {}, _FORMAT, _VERSION)
                names = file.keys()
                indices = sorted({int(name.partition(".")[0]) for name in names})
                return cls({index: _read_layer(file.get_tensor, index) for index in indices})
        except (SafetensorError, ValueError) as error:
            raise ValueError(f"cannot read the routing in {path}: {error}") from error


def recorded_layer(trace: RoutingTrace, index: int, problem: MoEProblem) -> LayerTrace:
    """The trace's layer `index`, if it fits the problem."""
    if index not in trace.layers:
        raise ValueError(f"the routing has no layer {index}, only {sorted(trace.layers)}")
    layer = trace.layers[index]
    if (layer.num_experts, layer.ids.shape[1]) != (problem.num_experts, problem.top_k):
        raise ValueError(
            f"layer {index} was recorded with {layer.ids.shape[1]} of {layer.num_experts} experts, "
            f"and this model takes {problem.top_k} of {problem.num_experts}"
        )
    return layer


@contextmanager
def record_routing(model: nn.Module) -> Iterator[RoutingTrace]:
    """Record every `ConfigurableMoE` in `model`. The trace is filled when the block ends."""
    layers = layers_of(model)
    calls: dict[int, list[_Routing]] = defaultdict(list)

    def record(index: int, ids: Tensor, weights: Tensor) -> None:
        calls[index].append((ids.to("cpu", copy=True), weights.detach().to("cpu", copy=True)))

    trace = RoutingTrace()
    with _hooked(layers, record):
        try:
            yield trace
        finally:
            for index, recorded in calls.items():
                trace.layers[index] = LayerTrace(
                    num_experts=layers[index].problem.num_experts,
                    ids=torch.cat([ids for ids, _ in recorded]).int(),
                    weights=torch.cat([weights for _, weights in recorded]).float(),
                    call_sizes=tuple(len(ids) for ids, _ in recorded),
                )


@contextmanager
def replay_routing(model: nn.Module, trace: RoutingTrace) -> Iterator[None]:
    """Give each layer's n-th call the recorded ids and weights of its n-th call."""
    layers = layers_of(model)
    remaining = {}
    for index, moe in layers.items():
        recorded = recorded_layer(trace, index, moe.problem)
        pieces = (t.split(list(recorded.call_sizes)) for t in (recorded.ids, recorded.weights))
        remaining[index] = enumerate(zip(*pieces, strict=True))

    def replay(index: int, ids: Tensor, weights: Tensor) -> _Routing:
        if (step := next(remaining[index], None)) is None:
            count = len(trace.layers[index].call_sizes)
            raise ValueError(f"layer {index} is called more often than the {count} times recorded")
        call, (recorded_ids, recorded_weights) = step
        if len(recorded_ids) != len(ids):
            raise ValueError(
                f"call {call} of layer {index} has {len(ids)} tokens, "
                f"and was recorded with {len(recorded_ids)}"
            )
        return recorded_ids.to(ids.device), recorded_weights.to(ids.device)

    with _hooked(layers, replay):
        yield


def _read_layer(read: Callable[[str], Tensor], index: int) -> LayerTrace:
    num_experts, call_sizes = read(f"{index}.num_experts"), read(f"{index}.call_sizes")
    if num_experts.ndim != 0 or call_sizes.ndim != 1 or call_sizes.dtype != torch.int64:
        raise ValueError(f"layer {index} has a misshapen num_experts or call_sizes")
    return LayerTrace(
        num_experts=int(num_experts),
        ids=read(f"{index}.ids").clone(),
        weights=read(f"{index}.weights").clone(),
        call_sizes=tuple(call_sizes.tolist()),
    )


@contextmanager
def _hooked(
    layers: Mapping[int, ConfigurableMoE], hook: Callable[[int, Tensor, Tensor], _Routing | None]
) -> Iterator[None]:
    with ExitStack() as hooks:
        for moe in layers.values():
            handle = moe.register_routing_hook(lambda m, ids, w: hook(m.layer_idx, ids, w))
            hooks.callback(handle.remove)
        yield
