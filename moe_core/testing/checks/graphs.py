"""Rules 9 and 10: autograd, torch.compile and CUDA graphs."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moe_core.layer import ConfigurableMoE

from .. import tolerance
from ..case import Case
from ..decoding import to_float64
from ..inputs import Batch, make_batch, make_logits
from ..subject import Subject
from ..trial import Broken, Refused, Skipped, Trial, check, must_raise, require, same_bits
from .routing import routed_expectation


def _backward_cases(subject: Subject) -> Iterator[Case]:
    kernels = subject.each_kernel if subject.unit.capabilities.supports_backward else []
    return (case.but(tokens=5) for case in subject.each_dtype[:2] + kernels)


@check("backward", _backward_cases)
def _backward(trial: Trial) -> None:
    """rule 10: a backward pass gives the right gradient or raises"""
    batch = trial.batch
    x, ids, weights = batch.on(trial.device)
    with torch.enable_grad():
        result = trial.layer.forward_routed(x.requires_grad_(), ids, weights.requires_grad_())
    trial.verify(result, trial.expected, "with autograd on")
    require(
        result.requires_grad, "the result is cut off from autograd, so a gradient would be lost"
    )
    other, direction = (make_batch(trial.case.but(seed=trial.case.seed + i)) for i in (1, 2))
    upstream = other.x.to(trial.device)
    if not trial.subject.unit.capabilities.supports_backward:
        with must_raise(RuntimeError, "a backward pass"):
            result.backward(upstream)
        return

    result.backward(upstream)
    if x.grad is None or weights.grad is None:
        raise Broken("x or the routing weights got no gradient")
    step = 1e-6
    along_x, along_weights = step * direction.x.double(), step * direction.weights.double()
    ahead, behind = (
        trial.expect(
            Batch(batch.x + sign * along_x, batch.ids, batch.weights + sign * along_weights)
        )
        for sign in (1, -1)
    )
    right = ((ahead.values - behind.values) / (2 * step) * to_float64(upstream)).sum(axis=1)
    gradient = to_float64(torch.cat((x.grad, weights.grad), dim=1))
    terms = gradient * to_float64(torch.cat((direction.x, direction.weights), dim=1))
    roundoff = tolerance.dtype_rounding(x.dtype, trial.case.width).roundoff
    allowed = tolerance.GRADIENT_MARGIN * roundoff * np.linalg.norm(terms, axis=1)
    got = terms.sum(axis=1)
    require((np.abs(got - right) <= allowed).all(), f"the slopes are {got}, expected {right}")


def _residual(layer: ConfigurableMoE, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    result = layer(x, logits)
    return result, x + result


@check("compile", lambda subject: subject.first)
def _compile(trial: Trial) -> None:
    """the layer works under torch.compile, in one graph for all token counts and layers"""
    # The layer is one opaque op, so on a CPU Inductor would only spend time on the addition.
    backend = torch._dynamo.lookup_backend(
        "inductor" if trial.device.type == "cuda" else "aot_eager"
    )
    graphs = []

    def counting(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
        graphs.append(graph)
        return backend(graph, inputs)

    def call(layer: ConfigurableMoE, tokens: int) -> None:
        part = Trial(trial.subject, trial.case.but(tokens=tokens))
        logits = make_logits(part.case)
        batch, decided = routed_expectation(part, logits)
        x = batch.x.to(trial.device, copy=True)
        result, total = compiled(layer, x, logits.to(trial.device))
        when = f"compiled, with {tokens} tokens"
        require(same_bits(x, batch.x), f"{when}: x was written to")
        require(torch.equal(total, x + result), f"{when}: the residual sum read something else")
        trial.verify(result[decided], trial.expect(batch, loaded[layer])[decided], when)

    second = trial.build()
    loaded = {trial.layer: trial.experts, second: trial.load(second, seed_offset=1)}
    torch.compiler.reset()
    compiled = torch.compile(_residual, backend=counting, fullgraph=True, dynamic=True)
    for tokens in (1, 7, 0):
        call(trial.layer, tokens)
    before = len(graphs)
    call(trial.layer, 11)
    require(len(graphs) == before, "another token count compiled the graph again")
    call(second, 7)
    require(len(graphs) == before, "another layer compiled the graph again")


def _capture_cases(subject: Subject) -> Iterator[Case]:
    for case in subject.each_kernel if subject.device.type == "cuda" else subject.first:
        yield case.but(tokens=4)
    if subject.device.type == "cuda":
        yield from (case.but(tokens=300) for case in subject.first)


def captured(run: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    run()  # kernels are compiled and workspaces made outside the capture
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    return graph, result


@check("capture", _capture_cases)
def _capture(trial: Trial) -> None:
    """rule 9: a CUDA graph of forward replays correctly"""
    if trial.device.type != "cuda":
        raise Skipped("it needs a CUDA device")
    if trial.subject.unit.capabilities.syncs_host:
        raise Refused("it declares syncs_host")
    case, layer = trial.case, trial.layer
    x, logits = trial.batch.x.to(trial.device), make_logits(case).to(trial.device)
    with torch.cuda.device(trial.device):
        graph, result = captured(lambda: layer(x, logits))

    # A workspace that grows here frees the one that the graph writes to; a guard then takes it.
    trial.run(make_batch(case.but(tokens=4096)))
    guards = [torch.ones(2**power, device=trial.device) for power in range(7, 22) for _ in range(4)]
    other = Trial(trial.subject, case.but(seed=case.seed + 1))
    other_logits = make_logits(other.case)
    batch, decided = routed_expectation(other, other_logits)
    x.copy_(batch.x)
    logits.copy_(other_logits)
    experts = trial.load(layer, seed_offset=1)
    graph.replay()
    when = "replayed with other inputs and weights, after a larger call"
    trial.verify(result[decided], trial.expect(batch, experts)[decided], when)
    require(all((guard == 1).all() for guard in guards), "the replay wrote to freed memory")


CHECKS = (_backward, _compile, _capture)
