"""A whole block, bound to one native call."""

import torch
from torch import Tensor

from moe_contracts import MoEBlockSpec, MoEProblem, MoEUnitSetup
from moe_contracts.block import BlockCall

from . import _kernels
from .binding import BEST_PATH, FLOATS, PackedExperts, bind_experts, bind_routing, linear_of
from .dense import bind_linear, bind_matrix


def bind_block(experts: PackedExperts, setup: MoEUnitSetup, spec: MoEBlockSpec) -> BlockCall | None:
    problem, first = setup.problem, setup.binding.slot_start
    dtype, size, top_k = problem.dtype, problem.hidden_size, spec.routing.top_k
    router = bind_linear(spec.router, dtype)
    routing = bind_routing(spec.routing, problem.num_experts)
    shared = _bind_shared(problem, spec) if spec.shared else None
    gate = None if spec.shared_gate is None else bind_linear(spec.shared_gate, dtype)
    if not (router and routing and spec.router.weight.shape == (problem.num_experts, size)):
        return None
    if (spec.shared and not shared) or (spec.shared_gate and not gate):
        return None
    if spec.shared_gate and spec.shared_gate.weight.shape != (1, size):
        return None
    native = _kernels.Block(experts.native, router, routing, shared, gate, first)
    scalar = FLOATS[dtype]

    def call(
        x: Tensor, with_ids: bool, _alive: object = (experts, spec)
    ) -> tuple[Tensor, Tensor | None]:
        tokens, y = x.numel() // size, torch.empty_like(x)
        ids = x.new_empty(tokens, top_k, dtype=torch.int32) if with_ids else None
        native.run(
            x.data_ptr(), y.data_ptr(), scalar, 0 if ids is None else ids.data_ptr(),
            tokens, torch.get_num_threads(),
        )  # fmt: skip
        return y, ids

    return call


def _bind_shared(problem: MoEProblem, spec: MoEBlockSpec) -> _kernels.Experts | None:
    """As experts of one slot."""
    shapes = {name: tuple(linear.weight.shape) for name, linear in spec.shared.items()}
    if "w1" not in shapes or shapes != problem.projections(shapes["w1"][0]):
        return None
    bound = {name: found for name, linear in spec.shared.items() if (found := bind_matrix(linear))}
    # The kernel cannot reorder the hidden rows.
    if len(bound) < len(shapes) or any(matrix.transforms_input() for matrix, _ in bound.values()):
        return None
    linears = {name: linear_of(BEST_PATH, *found, problem.dtype) for name, found in bound.items()}
    return bind_experts(problem.activation, 1, linears)
