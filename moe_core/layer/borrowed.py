"""Experts whose weights belong to someone else, run in place and never copied."""

import functools
import logging

import torch
from torch import Tensor

from moe_contracts import (
    Activation,
    ActivationType,
    MoEBorrowedWeights,
    MoEDeployment,
    MoEExecutionContractMixin,
    MoEProblem,
    MoERunContext,
    SimpleActivation,
    SiTuActivation,
    SwigluActivation,
    SwigluBiasActivation,
)
from moe_core.config.dtypes import checked_dtype
from moe_core.resolution import detect_environment, resolve
from moe_core.resolution.discovery import reference_unit
from moe_core.resolution.resolve import Unit, winner_of

from .call import checked_routing, checked_rows
from .devices import as_current
from .opaque import define_op
from .probe import PROBED_DEVICE_TYPE, probe_borrowed
from .work import joined

_CHUNK = MoEDeployment.max_num_tokens
_Kind = tuple[torch.Size, torch.dtype, torch.device]


def run_borrowed(
    weights: MoEBorrowedWeights,
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: Activation,
) -> Tensor:
    """As `forward_routed` on one rank, with the unit that AUTO picks for borrowed weights."""
    w = weights
    tensors = (x, expert_ids, expert_weights, w.w1, w.w3, w.w2, w.b1, w.b3, w.b2)
    if torch.compiler.is_compiling() or (
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    ):
        c = activation.constants
        y: Tensor = _borrowed_op(*tensors, activation.kind.value, c.alpha, c.beta, c.limit)
        return y
    return _execute(weights, x, expert_ids, expert_weights, activation)


def _execute(
    weights: MoEBorrowedWeights, x: Tensor, ids: Tensor, scores: Tensor, activation: Activation
) -> Tensor:
    device = weights.w1.device
    if torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False):
            return _execute(weights, x, ids, scores, activation)
    tensors = (weights.w1, weights.w3, weights.w2, weights.b1, weights.b3, weights.b2)
    kinds = [None if t is None else (t.shape, t.dtype, t.device) for t in tensors]
    with as_current(device):
        problem, unit = _choose(ids.shape[-1], activation, *kinds)
        rows = checked_rows(x, problem, device, x.dtype)
        ids, scores = checked_routing(ids, scores, x, problem.num_experts, device.type == "cpu")

        def run(rows: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
            ctx = MoERunContext(
                x=rows, x_sf=None, slot_ids=ids, weights=scores, output_dtype=x.dtype
            )
            return unit.run_borrowed(problem, weights, ctx)

        if (tokens := rows.shape[0]) == 0:
            return MoEExecutionContractMixin.traced_output(x, x.dtype)
        if tokens <= _CHUNK:
            y = run(rows, ids, scores)
        else:
            y = joined(map(run, *(t.split(_CHUNK) for t in (rows, ids, scores))), tokens)
    return y if x.ndim == 2 else y.view(x.shape)


@functools.cache
def _choose(
    top_k: int, activation: Activation, w1: _Kind, *others: _Kind | None
) -> tuple[MoEProblem, Unit]:
    """`others` are w3, w2, b1, b3 and b2."""
    (experts, width, hidden), dtype, device = w1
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
    return problem, _unit_for(problem, device)


def _unit_for(problem: MoEProblem, device: torch.device) -> Unit:
    deployment = MoEDeployment(
        env=detect_environment(device),
        num_local_slots=problem.num_experts,
        local_intermediate_size=problem.intermediate_size,
    )
    failed_probes: dict[Unit, str] = {}
    while True:
        unit = winner_of(resolve(problem, deployment, failed_probes=failed_probes))
        should_probe = device.type == PROBED_DEVICE_TYPE and unit is not reference_unit()
        if not should_probe or (fault := probe_borrowed(unit, problem, device)) is None:
            return unit
        logging.getLogger(__name__).warning("%s is not used: %s", unit.__name__, fault)
        failed_probes[unit] = fault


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
) -> Tensor:
    activation: Activation
    match ActivationType(kind):
        case ActivationType.Swiglu:
            activation = SwigluActivation(limit)
        case ActivationType.SwigluClampAfter:
            activation = SwigluActivation(limit, clamp_after_silu=True)
        case ActivationType.SwigluBias:
            activation = SwigluBiasActivation(alpha, beta, limit)
        case ActivationType.SiTu:
            activation = SiTuActivation(alpha, beta)
        case simple:
            activation = SimpleActivation(simple)
    weights = MoEBorrowedWeights(w1=w1, w3=w3, w2=w2, b1=b1, b3=b3, b2=b2)
    return _execute(weights, x, ids, scores, activation)


_borrowed_op = define_op(
    "borrowed",
    _run_op,
    lambda x, *_: MoEExecutionContractMixin.traced_output(x, x.dtype),
    capturable=True,
)
