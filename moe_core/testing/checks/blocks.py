"""A unit's `bind_block`: a whole block in one call."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from moe_contracts import MoEBlockSpec, MoEImplBase, MoELinear, UnquantizedFormat
from moe_contracts.unit import build_unit
from moe_contracts.weight_owner import load_slots

from ..case import Case
from ..catalog import ROUTINGS
from ..inputs import Batch, make_routing_spec
from ..oracle import Expectation
from ..routing_oracle import expected_routing
from ..subject import Subject
from ..trial import Refused, Trial, check, require, same_bits
from ..weights import Experts, experts_for
from .driving import as_second_rank


def _cases(subject: Subject) -> Iterator[Case]:
    if subject.unit.bind_block is MoEImplBase.bind_block:
        return
    routings, tokens = itertools.cycle(ROUTINGS), itertools.cycle((1, 7, 3, 40))
    for variant in ("", "shared", "gated"):
        for base in (*subject.each_dtype, *subject.each_format):
            sizes = {"experts": 8, "top_k": min(base.top_k, 4), "tokens": next(tokens)}
            yield base.but(routing=next(routings), variant=variant, **sizes)
    yield subject.first[0].but(variant="ep", experts=4, tokens=7)


def _shared_expert(trial: Trial) -> Experts:
    problem = trial.problem
    plain = {"weight_format": UnquantizedFormat(), "activation_format": None}
    own = replace(problem, intermediate_size=problem.intermediate_size + 3, **plain)  # type: ignore[arg-type]
    return experts_for(own, trial.case.seed + 1, trial.case.magnitude, "plain")


def _describe(trial: Trial, case: Case) -> MoEBlockSpec:
    device = trial.device
    generator = torch.Generator().manual_seed(case.seed)

    def linear(outputs: int) -> MoELinear:
        weight = torch.randn(outputs, case.hidden, generator=generator) / case.hidden**0.5
        bias = torch.randn(outputs, generator=generator)
        return MoELinear((weight / case.magnitude).to(device), bias.to(device))

    routing = make_routing_spec(case)
    if routing.selection_bias is not None:
        routing = replace(routing, selection_bias=routing.selection_bias.to(device))
    stored = _shared_expert(trial).read(0) if case.variant else {}
    tensors = {key: tensor.to(device, copy=True).contiguous() for key, tensor in stored.items()}
    return MoEBlockSpec(
        router=linear(case.experts),
        routing=routing,
        shared={
            k[:2]: MoELinear(tensors[f"{k[:2]}.weight"], tensors.get(f"{k[:2]}.bias"))
            for k in tensors
        },
        shared_gate=linear(1) if case.variant == "gated" else None,
    )


def _project(linear: MoELinear, x: Tensor) -> Tensor:
    weight, bias = (torch.as_tensor(t).cpu().double() for t in (linear.weight, linear.bias))
    return x.double() @ weight.T + bias


def _with_shared(trial: Trial, spec: MoEBlockSpec, routed: Expectation) -> Expectation:
    x = trial.batch.x
    gates = _project(spec.shared_gate, x).sigmoid() if spec.shared_gate else torch.ones(len(x), 1)
    shared = _shared_expert(trial).oracle(x, torch.zeros(len(x), 1, dtype=torch.int32), gates)
    noise = np.hypot(routed.dtype_noise, shared.dtype_noise)
    return Expectation(routed.values + shared.values, noise, routed.quantized_noise)


def _on_second_rank(trial: Trial) -> None:
    unit, x, own = build_unit(trial.subject.unit, as_second_rank(trial)), trial.batch.x, trial.case
    load_slots(unit, trial.experts.read)
    spec = _describe(trial, own.but(experts=2 * own.experts, variant=""))
    if (call := unit.bind_block(spec)) is None:
        raise Refused("it leaves a rank's share of a block to the layer")
    routing = expected_routing(spec.routing, _project(spec.router, x))
    slots, rows = (routing.ids - own.experts).clamp(min=-1), routing.decided
    expected = trial.expect(Batch(x, slots, routing.weights), trial.experts)
    y, ids = call(x.to(trial.device), True)
    require(ids is not None and same_bits(ids[rows], routing.ids[rows]), "as rank 1: wrong ids")
    trial.verify(y[rows], expected[rows], "as rank 1 of 2")


@check("block", _cases)
def _block(trial: Trial) -> None:
    """rules 1, 3 and 7: one call gives the pipeline's answer, from the weights as they are now"""
    if trial.case.variant == "ep":
        return _on_second_rank(trial)
    spec, layer, x = _describe(trial, trial.case), trial.layer, trial.batch.x
    if (call := layer.backend.bind_block(spec)) is None:
        raise Refused("it leaves this block to the layer")
    experts, given = trial.experts, x.to(trial.device, copy=True)
    for when in ("at first", "after the router and the experts changed"):
        logits = _project(spec.router, x)
        routing = expected_routing(spec.routing, logits)
        rows = routing.decided
        expected = trial.expect(Batch(x, routing.ids, routing.weights), experts)
        by_steps = layer(given, logits.float().to(trial.device))
        trial.verify(by_steps[rows], expected[rows], f"through the pipeline, {when}")

        y, ids = call(given, True)
        require(same_bits(given, x), "it wrote to x")
        require(ids is not None and same_bits(ids[rows], routing.ids[rows]), f"{when}: wrong ids")
        expected = _with_shared(trial, spec, expected) if spec.shared else expected
        trial.verify(y[rows], expected[rows], when)
        stacked, _ = call(given[None], False)
        require(stacked.shape == (1, *x.shape), f"x [1, T, H] gave {list(stacked.shape)}")
        trial.verify(stacked[0, rows], expected[rows], f"without ids, {when}")

        torch.as_tensor(spec.router.weight).data.neg_()
        experts = trial.load(layer, seed_offset=2)


CHECKS = (_block,)
