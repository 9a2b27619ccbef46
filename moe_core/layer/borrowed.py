"""Experts whose weights belong to someone else, run in place and never copied."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_contracts import (
    Activation,
    ActivationType,
    MoEBorrowedWeights,
    MoEProblem,
    SimpleActivation,
    SiTuActivation,
    SwigluActivation,
    SwigluBiasActivation,
)
from moe_core.comm.ranks import Ranks
from moe_core.config import ModelConfig, QuantConfig
from moe_core.config.dtypes import checked_dtype
from moe_core.resolution.plan import LayerSpec
from moe_core.resolution.resolve import check_backend_name
from moe_core.runtime.batch import Batch
from moe_core.runtime.pipeline import Pipeline
from moe_core.store import BorrowedStore
from moe_core.store.slots import SlotTable
from moe_core.tensors import autocast_type

from .build import build
from .ops import (
    HOST_WAITS,
    blank_gradients,
    check_all_or_none_meta,
    in_places,
    is_traced,
    replayed_gradients,
)


class BorrowedConfig(NamedTuple):
    """The fields of a `ModelConfig` that apply to borrowed weights, in types that an op takes."""

    moe_backend: str = ModelConfig.moe_backend
    moe_max_num_tokens: int | None = None
    allow_backend_degradation: bool = False
    probe_backends: bool = True

    @classmethod
    def of(cls, config: ModelConfig) -> "BorrowedConfig":
        """Raises for a setting that would be ignored."""
        plain = QuantConfig()
        refused = {
            "mapping": config.mapping.world_size > 1,
            "quant_config": (config.quant_config or plain).formats() != plain.formats(),
            "moe_load_balancer": config.moe_load_balancer,
            "lora": config.lora,
            "communication_method": config.communication_method,
            "tuning_file": config.tuning_file,
            "expert_memory": config.expert_memory is not None,
        }
        for name in filter(refused.__getitem__, refused):
            raise ValueError(f"{name} needs packed experts, and these stay the model's own")
        check_backend_name(config.moe_backend)
        return cls(*(getattr(config, name) for name in cls._fields))


def run_borrowed(
    weights: MoEBorrowedWeights,
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: Activation,
    config: BorrowedConfig = BorrowedConfig(),  # noqa: B008
) -> Tensor:
    """As `forward_routed` on one rank."""
    if not (is_traced() or x.is_meta):
        batch = Batch(x, expert_ids=expert_ids, weights=expert_weights, borrowed=weights)
        return _run(batch, weights, activation, config)
    c, w = activation.constants, weights
    rows = x.to(w.w1.dtype) if torch.is_autocast_enabled(autocast_type(x.device)) else x
    inputs = (rows, expert_ids, expert_weights, w.w1, w.w3, w.w2, w.b1, w.b3, w.b2)
    y: Tensor = _op(*inputs, activation.kind.value, c.alpha, c.beta, c.limit, x.dtype, *config)
    return y


def _run(
    batch: Batch, weights: MoEBorrowedWeights, activation: Activation, config: BorrowedConfig
) -> Tensor:
    kinds = [None if t is None else (t.shape, t.dtype, t.device) for t in vars(weights).values()]
    pipeline = _pipeline_for(batch.expert_ids.shape[-1], activation, config, *kinds)
    store = BorrowedStore(pipeline.unit_class, pipeline.setup.problem, weights)
    return pipeline.run(store, batch)[0]


@functools.cache
def _pipeline_for(
    top_k: int, activation: Activation, config: BorrowedConfig, *kinds: Any
) -> Pipeline:
    """`kinds` has the shape, dtype and device of w1, w3, w2, b1, b3 and b2, or None."""
    ((experts, width, hidden), dtype, device), *others = kinds
    gated, bias = activation.is_gated, others[2] is not None
    shapes = {
        "w3": (experts, width, hidden) if gated else None,
        "w2": (experts, hidden, width),
        "b1": (experts, width) if bias else None,
        "b3": (experts, width) if bias and gated else None,
        "b2": (experts, hidden) if bias else None,
    }
    for (name, shape), found in zip(shapes.items(), others, strict=True):
        if found != (wanted := shape and (torch.Size(shape), dtype, device)):
            raise ValueError(f"{name} is {found}, but w1 and the activation call for {wanted}")
    problem = MoEProblem(
        num_experts=experts,
        top_k=top_k,
        hidden_size=hidden,
        intermediate_size=width,
        dtype=checked_dtype(dtype),
        activation=activation,
        bias=bias,
        borrowed_weights=True,
    )
    spec = LayerSpec(problem=problem, config=ModelConfig(**config._asdict()), span=range(width))
    # Experts are their own slots, so the table is never read. On a GPU it would be made inside the
    # first call, which a CUDA graph may be capturing, or warming up in its own memory pool.
    slots = SlotTable(None, 0, experts, spec.config.mapping, torch.device("cpu"), None)
    return build(spec, Ranks(spec.config.mapping), slots, device)[0]


# An exported program holds this signature, so arguments may only be added, with defaults.
def _run_op(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    w1: Tensor,
    w3: Tensor | None,
    w2: Tensor,
    b1: Tensor | None,
    b3: Tensor | None,
    b2: Tensor | None,
    kind: str,
    alpha: float,
    beta: float,
    limit: float,
    output_dtype: torch.dtype | None = None,
    backend: str = "AUTO",
    max_num_tokens: int | None = None,
    may_degrade: bool = False,
    probes: bool = True,
) -> Tensor:
    tensors = [x, ids, scores, w1, w3, w2, b1, b3, b2]
    config = BorrowedConfig(backend, max_num_tokens, may_degrade, probes)
    return _run_flat(tensors, kind, alpha, beta, limit, output_dtype, *config)


def _run_flat(tensors: list[Any], *settings: Any, is_replay: bool = False) -> Tensor:
    (x, ids, scores, w1, w3, w2, b1, b3, b2), activation = tensors, _activation(*settings[:4])
    weights = MoEBorrowedWeights(w1=w1, w3=w3, w2=w2, b1=b1, b3=b3, b2=b2)
    batch = Batch(x, expert_ids=ids, weights=scores, output_dtype=settings[4], borrowed=weights)
    return _run(batch.but(is_replay=is_replay), weights, activation, BorrowedConfig(*settings[5:]))


def _activation(kind: str, alpha: float, beta: float, limit: float) -> Activation:
    match ActivationType(kind):
        case ActivationType.Swiglu:
            return SwigluActivation(limit)
        case ActivationType.SwigluClampAfter:
            return SwigluActivation(limit, clamp_after_silu=True)
        case ActivationType.SwigluBias:
            return SwigluBiasActivation(alpha, beta, limit)
        case ActivationType.SiTu:
            return SiTuActivation(alpha, beta)
        case simple:
            return SimpleActivation(simple)


def _fake(x: Tensor, *arguments: Any) -> Tensor:
    output_dtype = next((a for a in arguments if isinstance(a, torch.dtype)), None)
    check_all_or_none_meta([x, *arguments])
    return x.new_empty(x.shape, dtype=output_dtype or x.dtype)


@torch.library.custom_op("moe_core::borrowed_backward", mutates_args=(), tags=HOST_WAITS)
def _backward_op(
    tensors: list[Tensor],
    is_given: list[bool],
    needs: list[bool],
    dy: Tensor,
    kind: str,
    alpha: float,
    beta: float,
    limit: float,
    output_dtype: torch.dtype | None,
    backend: str,
    max_num_tokens: int | None,
    may_degrade: bool,
    probes: bool,
) -> list[Tensor]:
    settings = kind, alpha, beta, limit, output_dtype, backend, max_num_tokens, may_degrade, probes

    def replay(leaves: list[Tensor]) -> list[Tensor]:
        return [_run_flat(in_places(leaves, is_given), *settings, is_replay=True)]

    return replayed_gradients(replay, tensors, needs, [dy])


@_backward_op.register_fake
def _(tensors: list[Tensor], is_given: list[bool], needs: list[bool], *_: Any) -> list[Tensor]:
    return blank_gradients(tensors, needs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.settings = inputs[9:]
    ctx.save_for_backward(*inputs[:9])


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad
    given = {place: tensor for place, tensor in enumerate(saved) if tensor is not None}
    is_given = [tensor is not None for tensor in saved]
    found = _backward_op([*given.values()], is_given, [needs[i] for i in given], dy, *ctx.settings)
    return tuple(in_places(found, needs))


_op = torch.library.custom_op("moe_core::borrowed", _run_op, mutates_args=())
_op.register_fake(_fake)
_op.register_autograd(_backward, setup_context=_save)
