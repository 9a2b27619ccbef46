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
from moe_core.resolution import detect_environment, resolve
from moe_core.resolution.discovery import reference_unit
from moe_core.resolution.resolve import Unit, winner_of

from .blueprint import as_current, checked_dtype
from .call import checked_routing, checked_rows
from .opaque import define_op
from .probe import PROBED_DEVICE_TYPE, probe_borrowed
from .work import joined

_CHUNK = MoEDeployment.max_num_tokens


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
    problem = _problem_of(weights, ids.shape[-1], activation)
    rows = checked_rows(x, problem, device, x.dtype)
    ids, scores = checked_routing(ids, scores, x, problem.num_experts, device.type == "cpu")
    if not len(rows):
        return MoEExecutionContractMixin.traced_output(x, x.dtype)
    contexts = (
        MoERunContext(
            x=rows[start : start + _CHUNK],
            x_sf=None,
            slot_ids=ids[start : start + _CHUNK],
            weights=scores[start : start + _CHUNK],
            output_dtype=x.dtype,
        )
        for start in range(0, len(rows), _CHUNK)
    )
    with as_current(device):
        unit = _unit_for(problem, device)
        y = joined((unit.run_borrowed(problem, weights, ctx) for ctx in contexts), len(rows))
    return y.view(x.shape)


def _problem_of(weights: MoEBorrowedWeights, top_k: int, activation: Activation) -> MoEProblem:
    experts, width, hidden = weights.w1.shape
    gated, bias = activation.is_gated, weights.b1 is not None
    expected = {
        "w3": (weights.w3, (experts, width, hidden) if gated else None),
        "w2": (weights.w2, (experts, hidden, width)),
        "b1": (weights.b1, (experts, width) if bias else None),
        "b3": (weights.b3, (experts, width) if bias and gated else None),
        "b2": (weights.b2, (experts, hidden) if bias else None),
    }
    dtype, device = weights.w1.dtype, weights.w1.device
    for name, (tensor, shape) in expected.items():
        found = None if tensor is None else (tuple(tensor.shape), tensor.dtype, tensor.device)
        if found != (wanted := shape and (shape, dtype, device)):
            raise ValueError(f"{name} is {found}, but w1 and the activation call for {wanted}")
    return MoEProblem(
        num_experts=experts,
        top_k=top_k,
        hidden_size=hidden,
        intermediate_size=width,
        dtype=checked_dtype(dtype),
        activation=activation,
        bias=bias,
        borrowed_weights=True,
    )


@functools.cache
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
